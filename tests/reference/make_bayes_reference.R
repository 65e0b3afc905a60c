# Writes bayes.json and ../data/{nile,stackloss,topo}.csv. Run from this folder: Rscript make_bayes_reference.R
library(nlme)

write.csv(data.frame(year = 1871:1970, flow = c(Nile)), "../data/nile.csv", row.names = FALSE)
write.csv(setNames(stackloss, c("air", "water", "acid", "loss")), "../data/stackloss.csv", row.names = FALSE)
write.csv(MASS::topo, "../data/topo.csv", row.names = FALSE)

level <- StructTS(Nile, "level")
# nlme's Gaussian correlation is exp(-(d / range)^2), and its nugget is the errors' share of the variance.
space <- gls(z ~ 1, MASS::topo, correlation = corGaus(c(2, 0.05), ~ x + y, nugget = TRUE))
shape <- coef(space$modelStruct$corStruct, unconstrained = FALSE)
ols <- lm(stack.loss ~ ., stackloss)

jsonlite::write_json(
  list(
    versions = list(R = R.version.string, nlme = format(packageVersion("nlme"))),
    nile = list(sd = sqrt(level$coef[["level"]]), sigma = sqrt(level$coef[["epsilon"]]), smooth = c(tsSmooth(level))),
    topo = list(
      intercept = coef(space)[[1]], range = shape[["range"]] / sqrt(2),
      sd = space$sigma * sqrt(1 - shape[["nugget"]]), sigma = space$sigma * sqrt(shape[["nugget"]])
    ),
    stackloss = list(estimate = unname(coef(ols)), std_error = unname(sqrt(diag(vcov(ols)))))
  ),
  "bayes.json", auto_unbox = TRUE, digits = 8
)
