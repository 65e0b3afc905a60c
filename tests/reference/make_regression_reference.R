# Writes pima.csv and the frozen answers in regression.json. Run from the project's root:
#   Rscript tests/reference/make_regression_reference.R
suppressMessages({library(lavaan); library(MASS); library(jsonlite)})
write.csv(Pima.tr2, "tests/data/pima.csv", row.names = FALSE)

# Full-information maximum likelihood, on rescaled columns as in make_reference.R.
air <- airquality[1:4]
units <- sapply(air, sd, na.rm = TRUE)
fiml <- sem("Ozone ~ Solar.R + Wind + Temp", as.data.frame(scale(air, FALSE, units)), missing = "ml", fixed.x = FALSE,
            information = "observed", baseline = FALSE, control = list(rel.tol = 1e-13))
table <- parameterEstimates(fiml)
rows <- c(which(table$lhs == "Ozone" & table$op == "~1"), which(table$op == "~"))
factor <- units[1] / c(1, units[2:4])

complete <- na.omit(Pima.tr2)
full <- glm(type ~ ., binomial, complete, control = glm.control(1e-14))
reduced <- update(full, . ~ . - bp - skin)

write_json(list(
  versions = list(R = as.character(getRversion()), lavaan = as.character(packageVersion("lavaan"))),
  lavaan = list(estimate = unname(table$est[rows] * factor), std_error = unname(table$se[rows] * factor)),
  glm = list(estimate = unname(coef(full)), std_error = unname(sqrt(diag(vcov(full)))), bic = BIC(full),
             lr_bp_skin = deviance(reduced) - deviance(full))
), "tests/reference/regression.json", digits = NA, auto_unbox = TRUE, pretty = TRUE)
