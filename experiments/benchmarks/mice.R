# The peer of B2 and S2. Prints the seconds taken.
#   mice.R replicates COUNT     generate, impute and analyse COUNT of B2's data sets
#   mice.R fit INPUT OUTPUT M   impute a CSV file M times, regress its last column, and write the pooled table
suppressMessages(library(mice))
arguments <- commandArgs(TRUE)

fit <- function(x, m) {
  model <- reformulate(head(names(x), -1), tail(names(x), 1))
  imputed <- mice(x, m = m, maxit = 10, method = "pmm", printFlag = FALSE)
  pool(lapply(complete(imputed, "all"), function(frame) lm(model, frame)))$pooled
}

if (arguments[1] == "replicates") {
  root <- chol(0.5 + 0.5 * diag(5))
  one <- function() {
    x <- matrix(rnorm(2500), 500) %*% root
    x[runif(2500) < 0.3] <- NA
    fit(as.data.frame(x), 20)
  }
  invisible(one())
  seconds <- system.time(for (i in seq_len(as.integer(arguments[2]))) one())[["elapsed"]]
} else {
  x <- read.csv(arguments[2])
  seconds <- system.time(result <- fit(x, as.integer(arguments[4])))[["elapsed"]]
  write.table(result[c("estimate", "t", "b")], arguments[3], row.names = FALSE, col.names = FALSE)
}
cat(seconds, "\n")
