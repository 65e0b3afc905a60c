# lme4's binomial fit. Prints the seconds taken at its defaults, and writes the table of a tight tolerance.
#   glmer.R FORMULA INPUT OUTPUT
suppressMessages(library(lme4))
arguments <- commandArgs(TRUE)
formula <- as.formula(arguments[1])
data <- read.csv(arguments[2], stringsAsFactors = TRUE)
seconds <- system.time(summary(fit <- glmer(formula, data, binomial)))[["elapsed"]]
tight <- update(fit, start = getME(fit, c("theta", "fixef")), control = glmerControl("bobyqa", tolPwrss = 1e-13))
write.csv(coef(summary(tight)), arguments[3])
cat(seconds, "\n")
