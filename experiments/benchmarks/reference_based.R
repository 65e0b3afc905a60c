# Conditional mean imputation with the jackknife, on mmrm's refits. Prints the seconds that the refits alone took.
#   reference_based.R INPUT OUTPUT [tight]
# INPUT has the columns id, visit, arm, base and y, and its first arm in sorted order is the reference.
suppressMessages(library(mmrm))
arguments <- commandArgs(TRUE)
given <- read.csv(arguments[1])
people <- unique(given[c("id", "arm", "base")])
visits <- sort(unique(given$visit))
last <- length(visits)
long <- merge(merge(people, data.frame(visit = visits)), given[c("id", "visit", "y")], all.x = TRUE)
long <- long[order(long$id, long$visit), ]
for (name in c("id", "visit", "arm")) long[[name]] <- factor(long[[name]])
control <- if (length(arguments) > 2) {
  mmrm_control(optimizer = "BFGS", optimizer_control = list(reltol = 1e-15, maxit = 1000))
} else {
  mmrm_control()
}

refit <- function(id) {
  fit <- mmrm(y ~ base * visit + arm * visit + us(visit | id), long[long$id != id, ], control = control)
  list(beta = coef(fit), cov = VarCorr(fit))
}
left_out <- c("nobody", levels(long$id))
seconds <- system.time(fits <- lapply(left_out, refit))[["elapsed"]]

own <- model.matrix(~ base * visit + arm * visit, long)
reference <- own
reference[, grepl("arm", colnames(own))] <- 0
y <- matrix(long$y, last)
final <- long[long$visit == visits[last], ]

effects <- function(fit, id, strategy) {
  means <- matrix(own %*% fit$beta[colnames(own)], last)
  references <- matrix(reference %*% fit$beta[colnames(own)], last)
  for (i in which(is.na(final$y))) {
    seen <- which(!is.na(y[, i]))
    gain <- means[, i] - references[, i]
    slopes <- solve(fit$cov[seen, seen], fit$cov[seen, last])
    before <- seq_len(max(seen))
    copied <- sum(solve(fit$cov[before, before], fit$cov[before, last]) * gain[before])
    kept <- switch(strategy, mar = gain[last], j2r = 0, cr = copied, cir = gain[max(seen)])
    final$y[i] <- references[last, i] + kept + sum(slopes * (y[seen, i] - means[seen, i]))
  }
  beta <- coef(lm(y ~ arm + base, final[final$id != id, ]))
  beta[grepl("arm", names(beta))]
}

tables <- lapply(c("mar", "j2r", "cr", "cir"), function(strategy) {
  each <- do.call(rbind, Map(effects, fits, left_out, strategy))
  n <- nrow(each) - 1
  error <- apply(each[-1, , drop = FALSE], 2, sd) * (n - 1) / sqrt(n)
  data.frame(strategy, term = colnames(each), estimate = each[1, ], std_error = error)
})
write.csv(do.call(rbind, tables), arguments[2], row.names = FALSE)
cat(seconds, "\n")
