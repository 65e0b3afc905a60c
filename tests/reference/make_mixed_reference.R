# Writes mixed.json and the mixed models' data sets. Run from this folder: Rscript make_mixed_reference.R
suppressMessages({library(lmerTest); library(mmrm); library(emmeans); library(nlme); library(jsonlite)})
emm_options(lmer.df = "satterthwaite")

orthodont <- transform(as.data.frame(Orthodont), Subject = as.character(Subject), Sex = as.character(Sex))
fev <- transform(fev_data[c("USUBJID", "AVISIT", "ARMCD", "RACE", "SEX", "FEV1_BL", "FEV1", "WEIGHT", "VISITN")],
                 RACE = factor(as.character(RACE)), SEX = factor(as.character(SEX)))
fev[c("FEV1_BL", "FEV1", "WEIGHT")] <- round(fev[c("FEV1_BL", "FEV1", "WEIGHT")], 4)
fev$DAY <- c(0, 7, 21, 42)[fev$VISITN] + as.integer(fev$USUBJID) %% 3 * fev$VISITN
sets <- list(sleepstudy = sleepstudy, dyestuff = Dyestuff, dyestuff2 = Dyestuff2, pastes = Pastes[1:3],
             penicillin = Penicillin, orthodont = orthodont, fev = fev)
for (name in names(sets)) {
  folder <- if (name %in% c("sleepstudy", "fev")) "../../configs/data" else "../data"
  write.csv(sets[[name]], sprintf("%s/%s.csv", folder, name), row.names = FALSE, quote = FALSE)
}
instructors <- InstEval[c("s", "d", "dept", "service", "y")]
write.csv(instructors, xzfile("../data/insteval.csv.xz"), row.names = FALSE, quote = FALSE)

control <- lmerControl(optimizer = "bobyqa", optCtrl = list(rhoend = 1e-12), check.conv.singular = "ignore")
coefficients <- function(table) list(estimate = unname(table[, 1]), std_error = unname(table[, 2]), df = unname(table[, 3]))
tests <- function(table) list(statistic = table$`F value`, df = table$DenDF)
means <- function(grid) with(as.data.frame(grid), list(estimate = as.data.frame(grid)[[attr(summary(grid), "estName")]], std_error = SE, df = df))

mixed <- function(formula, data, reml = TRUE, small = TRUE, weighted = FALSE) {
  fit <- do.call(lmer, list(as.formula(formula), data, REML = reml, control = control, weights = if (weighted) data$WEIGHT))
  table <- as.data.frame(VarCorr(fit))
  result <- list(formula = formula, reml = reml, llf = c(logLik(fit)), aic = AIC(fit), bic = BIC(fit),
                 satterthwaite = coefficients(coef(summary(fit))), variances = table$vcov[is.na(table$var2)])
  if (small && reml && !weighted) result$kenward_roger <- coefficients(coef(summary(fit, ddf = "Kenward-Roger")))
  structure(result, fit = fit)
}

unbalanced <- "FEV1 ~ RACE + ARMCD * AVISIT + (VISITN | USUBJID)"
lme4 <- list(
  sleepstudy = mixed("Reaction ~ Days + (Days | Subject)", sleepstudy),
  `sleepstudy ML` = mixed("Reaction ~ Days + (Days | Subject)", sleepstudy, FALSE),
  `sleepstudy uncorrelated` = mixed("Reaction ~ Days + (Days || Subject)", sleepstudy),
  dyestuff = mixed("Yield ~ 1 + (1 | Batch)", Dyestuff),
  dyestuff2 = mixed("Yield ~ 1 + (1 | Batch)", Dyestuff2),
  pastes = mixed("strength ~ 1 + (1 | batch/cask)", Pastes),
  penicillin = mixed("diameter ~ 1 + (1 | plate) + (1 | sample)", Penicillin),
  orthodont = mixed("distance ~ age + (age | Subject)", orthodont),
  fev = mixed(unbalanced, fev),
  `fev weighted` = mixed(paste(unbalanced, "+ offset(FEV1_BL / 10)"), fev, weighted = TRUE),
  insteval = mixed("y ~ service + (1 | s) + (1 | d) + (1 | dept)", instructors, small = FALSE)
)
sleepy <- attr(lme4$sleepstudy, "fit")
effects <- ranef(sleepy, condVar = TRUE)$Subject
crossed <- ranef(attr(lme4$penicillin, "fit"), condVar = TRUE)$sample
uneven <- attr(lme4$fev, "fit")
ratio <- anova(lmer(Reaction ~ Days + (Days | Subject), sleepstudy), lmer(Reaction ~ 1 + (Days | Subject), sleepstudy))
extras <- list(
  effects = unname(as.matrix(effects)), conditional_cov = attr(effects, "postVar")[, , 1],
  crossed_effects = crossed[[1]], crossed_variances = c(attr(crossed, "postVar")),
  profile = unname(confint(attr(lme4$`sleepstudy ML`, "fit"), "theta_", quiet = TRUE)),
  anova = tests(anova(uneven)), anova_kenward_roger = tests(anova(uneven, ddf = "Kenward-Roger")),
  means = means(emmeans(uneven, ~ ARMCD | AVISIT)), likelihood_ratio = ratio$Chisq[2]
)

repeated <- function(term, ...) mmrm(as.formula(paste("FEV1 ~ RACE + SEX + FEV1_BL + ARMCD * AVISIT +", term)), fev,
                                     optimizer = "BFGS", optimizer_control = list(reltol = 1e-15, maxit = 5000), ...)
kinds <- c("us", "cs", "csh", "ar1", "ar1h", "toep", "toeph", "ad", "adh")
terms <- c(sprintf("%s(AVISIT | USUBJID)", kinds), "sp_exp(DAY | USUBJID)", "us(AVISIT | ARMCD / USUBJID)")
structures <- sapply(terms, simplify = FALSE, function(term) {
  fit <- repeated(term)
  adjusted <- repeated(term, method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")
  list(llf = c(logLik(fit)), satterthwaite = coefficients(coef(summary(fit))),
       kenward_roger = coefficients(coef(summary(adjusted))))
})
plain <- repeated(terms[1])
adjusted <- repeated(terms[1], method = "Kenward-Roger", vcov = "Kenward-Roger-Linear")
robust <- repeated(terms[1], vcov = "Empirical-Bias-Reduced")
weighted <- repeated(terms[1], weights = fev$WEIGHT, reml = FALSE)
interaction <- diag(12)[10:12, ]
trial <- list(
  cov = unname(VarCorr(plain)), robust = coefficients(coef(summary(robust))),
  weighted = c(list(llf = c(logLik(weighted))), coefficients(coef(summary(weighted)))),
  joint = df_md(plain, interaction), joint_kenward_roger = df_md(adjusted, interaction),
  equal = means(emmeans(adjusted, ~ ARMCD | AVISIT)),
  proportional = means(emmeans(adjusted, ~ ARMCD | AVISIT, weights = "proportional")),
  differences = means(pairs(emmeans(adjusted, ~ ARMCD | AVISIT), reverse = TRUE))
)

serial <- lme(Reaction ~ Days, sleepstudy, ~ 1 | Subject, corAR1(form = ~ Days),
              control = lmeControl(msTol = 1e-14, tolerance = 1e-12, niterEM = 100))
both <- list(llf = c(logLik(serial)), estimate = unname(fixef(serial)), std_error = unname(sqrt(diag(vcov(serial)))),
             normalized = unname(c(resid(serial, type = "normalized")))[1:10])

packages <- c("lme4", "lmerTest", "pbkrtest", "mmrm", "emmeans", "nlme")
versions <- c(R = as.character(getRversion()), sapply(packages, function(p) as.character(packageVersion(p))))
answers <- list(versions = as.list(versions), lme4 = lapply(lme4, function(x) x[names(x)]), extras = extras,
                structures = structures, trial = trial, nlme = both)
writeLines(gsub('("[^"]+":[[{]"?[a-zA-Z])', "\n\\1", toJSON(answers, digits = I(11), auto_unbox = TRUE)), "mixed.json")
