# Writes integrated.json and the data sets of jm.glmm and jm.nlmm. Run from this folder: Rscript make_integrated_reference.R
suppressMessages({library(lme4); library(nlme); library(jsonlite)})

toenail <- mice::toenail
toenail$month <- round(toenail$month, 4)
plain <- function(data) as.data.frame(lapply(data, function(column) if (is.factor(column)) as.character(column) else column))
sets <- lapply(list(cbpp = cbpp, toenail = toenail[1:4], verbagg = VerbAgg[c("Anger", "Gender", "item", "id", "btype", "situ", "r2")],
                    epil = MASS::epil[c("y", "trt", "base", "age", "subject", "period")], orange = Orange, theoph = Theoph), plain)
for (name in names(sets)) {
  folder <- if (name %in% c("toenail", "epil", "theoph")) "../../configs/data" else "../data"
  file <- if (name == "verbagg") xzfile("../data/verbagg.csv.xz") else sprintf("%s/%s.csv", folder, name)
  write.csv(sets[[name]], file, row.names = FALSE, quote = FALSE)
}

control <- glmerControl(optimizer = "bobyqa", tolPwrss = 1e-13, optCtrl = list(rhoend = 1e-9, maxfun = 1e5))
variances <- function(fit) with(as.data.frame(lme4::VarCorr(fit)), vcov[is.na(var2)])
general <- function(formula, data, family, nodes) glmer(formula, data, family, nAGQ = nodes, control = control)
# With more than one node, lme4 leaves the saturated model's log-likelihood out of its own.
answer <- function(fit, saturated = 0) {
  modes <- as.data.frame(lme4::ranef(fit))[1:3, ]
  list(estimate = unname(lme4::fixef(fit)), std_error = unname(sqrt(diag(as.matrix(vcov(fit))))), variances = variances(fit),
       llf = c(logLik(fit)) + saturated, groups = as.character(modes$grp), modes = modes$condval, mode_sd = modes$condsd)
}

herds <- cbind(incidence, size - incidence) ~ period + (1 | herd)
full <- with(cbpp, sum(dbinom(incidence, size, incidence / size, log = TRUE)))
nails <- outcome ~ treatment * month + (1 | ID)
seizures <- y ~ log(base) + trt + period + (1 | subject)
negative <- function(size) general(seizures, sets$epil, MASS::negative.binomial(size), 25)
saturated <- function(size) sum(dnbinom(sets$epil$y, size, mu = sets$epil$y, log = TRUE))
size <- optimize(function(size) c(logLik(negative(size))) + saturated(size), c(5, 10), maximum = TRUE, tol = 1e-4)$maximum

nonlinear <- function(fit) {
  if (inherits(fit, "nlme")) list(estimate = unname(fixef(fit)), std_error = unname(sqrt(diag(vcov(fit)))),
                                  variances = as.numeric(nlme::VarCorr(fit)[, 1]), llf = c(logLik(fit)))
  else list(estimate = unname(lme4::fixef(fit)), std_error = unname(sqrt(diag(as.matrix(vcov(fit))))),
            variances = variances(fit), llf = c(logLik(fit)))
}
tight <- nlmerControl(optimizer = "bobyqa", tolPwrss = 1e-13, optCtrl = list(maxfun = 1e5))
trees <- c(Asym = 200, xmid = 725, scal = 350)
oral <- deriv(~ Dose * exp(ka - v) * (exp(-exp(cl - v) * Time) - exp(-exp(ka) * Time)) / (exp(ka) - exp(cl - v)),
              c("ka", "cl", "v"), function(Dose, Time, ka, cl, v) NULL)
doses <- c(ka = 0.45, cl = -3.2, v = -0.78)

write_json(list(
  cbpp_1 = answer(general(herds, cbpp, binomial, 1)),
  cbpp_25 = answer(general(herds, cbpp, binomial, 25), full),
  cbpp_probit = answer(general(herds, cbpp, binomial("probit"), 25), full),
  cbpp_cloglog = answer(general(herds, cbpp, binomial("cloglog"), 25), full),
  toenail_1 = answer(general(nails, toenail, binomial, 1)),
  toenail_25 = answer(general(nails, toenail, binomial, 25)),
  verbagg = answer(general(r2 ~ Anger + Gender + btype + situ + (1 | id) + (1 | item), VerbAgg, binomial, 1)),
  epil_poisson = answer(general(seizures, sets$epil, poisson, 1)),
  epil_negative = c(answer(negative(size), saturated(size)), dispersion = 1 / size),
  orange_nlme = nonlinear(nlme(circumference ~ SSlogis(age, Asym, xmid, scal), Orange, Asym + xmid + scal ~ 1, Asym ~ 1 | Tree, start = trees)),
  orange_lme4 = nonlinear(nlmer(circumference ~ SSlogis(age, Asym, xmid, scal) ~ Asym | Tree, Orange, start = trees, control = tight)),
  theoph_nlme = nonlinear(nlme(conc ~ oral(Dose, Time, ka, cl, v), Theoph, ka + cl + v ~ 1, list(Subject = pdDiag(ka + cl + v ~ 1)), start = doses)),
  theoph_lme4 = nonlinear(nlmer(conc ~ oral(Dose, Time, ka, cl, v) ~ (0 + ka | Subject) + (0 + cl | Subject) + (0 + v | Subject),
                                Theoph, start = doses, control = tight))
), "integrated.json", digits = 9, auto_unbox = TRUE, pretty = TRUE)
