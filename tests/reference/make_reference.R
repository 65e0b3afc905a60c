# Writes the data in tests/data and the frozen answers in normal.json. Run from the project's root:
#   Rscript tests/reference/make_reference.R
suppressMessages({
  library(norm); library(lavaan); library(naniar); library(mice); library(survival); library(jsonlite)
})
write.csv(airquality, "tests/data/airquality.csv", row.names = FALSE)
write.csv(faithful, "tests/data/faithful.csv", row.names = FALSE)
write.csv(data.frame(time = aml$time, event = aml$status), "tests/data/aml.csv", row.names = FALSE)

air <- airquality[1:4]
s <- prelim.norm(as.matrix(air))
theta <- em.norm(s, showits = FALSE, criterion = 1e-13)
em <- getparam.norm(s, theta)

# lavaan is fitted to rescaled columns, where its optimiser and numerical Hessian are accurate.
units <- sapply(air, sd, na.rm = TRUE)
pairs <- which(upper.tri(diag(4), diag = TRUE), arr.ind = TRUE)
model <- paste(c(paste(names(air), "~ 1"), paste(names(air)[pairs[, 1]], "~~", names(air)[pairs[, 2]])), collapse = "\n")
saturated <- lavaan(model, as.data.frame(scale(air, FALSE, units)), missing = "ml", information = "observed",
                    control = list(rel.tol = 1e-14))
table <- parameterEstimates(saturated)
terms <- with(table, ifelse(op == "~1", sprintf("mean[%s]", lhs),
                            ifelse(lhs == rhs, sprintf("var[%s]", lhs), sprintf("cov[%s,%s]", lhs, rhs))))
errors <- with(table, se * units[lhs] * ifelse(op == "~1", 1, units[rhs]))

rngseed(1)
drawn <- replicate(4000, {
  theta <<- da.norm(s, theta, steps = 5)
  colMeans(imp.norm(s, theta, as.matrix(air)))
})

imputed <- mice(air, m = 5, seed = 1, printFlag = FALSE)
fits <- with(imputed, lm(Ozone ~ Wind + Temp))
pooled <- pool(fits)$pooled

lifetimes <- survreg(Surv(time, status) ~ 1, aml, dist = "exponential", control = survreg.control(rel.tolerance = 1e-13))

complete <- complete.cases(air)
weights <- complete / fitted(glm(complete ~ Wind + Temp, binomial, air, control = glm.control(1e-14)))

# A two-component mixture, by direct maximisation.
mixture <- function(p) -sum(log(p[1] * dnorm(faithful$waiting, p[2], sqrt(p[3])) +
                                (1 - p[1]) * dnorm(faithful$waiting, p[4], sqrt(p[5]))))
found <- optim(c(0.4, 55, 35, 80, 35), mixture, method = "BFGS",
               control = list(reltol = 1e-16, maxit = 1000, parscale = c(0.03, 0.7, 6, 0.5, 5)))

packages <- c("base", "norm", "lavaan", "naniar", "mice", "survival")
write_json(list(
  versions = lapply(setNames(packages, packages), function(p) as.character(packageVersion(p))),
  norm = list(mean = unname(em$mu), cov = unname(em$sigma)),
  norm_imputed_means = list(mean = rowMeans(drawn), between = apply(drawn, 1, var), m = ncol(drawn)),
  lavaan = list(std_error = as.list(setNames(errors, terms)),
                llf = as.numeric(logLik(saturated)) - sum(colSums(!is.na(air)) * log(units))),
  naniar = as.list(mcar_test(airquality)),
  listwise = list(mean = colMeans(air[complete, ]), cov = cov(air, use = "complete.obs")),
  pairwise = list(cov = cov(air, use = "pairwise"), cor = cor(air, use = "pairwise")),
  ipw = list(weights = unname(weights), cov = cov.wt(air[complete, ], weights[complete])$cov,
             mean = cov.wt(air[complete, ], weights[complete])$center),
  mice = list(estimates = t(sapply(fits$analyses, coef)), variances = t(sapply(fits$analyses, function(f) diag(vcov(f)))),
              df_complete = pooled$dfcom[1], estimate = pooled$estimate, total = pooled$t, df = pooled$df, fmi = pooled$fmi),
  survreg = list(log_mean = unname(coef(lifetimes)), std_error = sqrt(vcov(lifetimes))[1], llf = lifetimes$loglik[1]),
  optim_mixture = list(estimate = found$par, llf = -found$value,
                       std_error = sqrt(diag(solve(optimHess(found$par, mixture, control = list(ndeps = c(1e-4, rep(3e-3, 4))))))))
), "tests/reference/normal.json", digits = NA, auto_unbox = TRUE, pretty = TRUE)
