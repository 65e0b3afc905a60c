# The peers of B6, S5 and S6. Fits each data set in a CSV file, writes the last table, and prints the seconds taken.
#   mixed.R lme4|satterthwaite|kenward_roger FORMULA INPUT OUTPUT
arguments <- commandArgs(TRUE)
formula <- as.formula(arguments[2])
data <- read.csv(arguments[3], stringsAsFactors = TRUE)
if (arguments[1] == "lme4") {
  suppressMessages(library(lme4))
  fit <- function(d) lmer(formula, d)
} else {
  suppressMessages(library(mmrm))
  data[c("id", "visit")] <- lapply(data[c("id", "visit")], factor)
  adjusted <- list(method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")
  fit <- function(d) do.call(mmrm, c(list(formula, d), if (arguments[1] == "kenward_roger") adjusted))
}
sets <- split(data, data$set)
if (length(sets) > 1) invisible(fit(sets[[1]]))
seconds <- system.time(for (d in sets) table <- coef(summary(fit(d))))[["elapsed"]]
write.csv(table, arguments[4])
cat(seconds, "\n")
