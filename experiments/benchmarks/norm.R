# The peer of B1 and S1. Prints the seconds taken.
#   norm.R replicates COUNT        generate and fit COUNT of B1's data sets
#   norm.R fit INPUT OUTPUT TIMES  fit a CSV file, and write the mean and covariance
suppressMessages(library(norm))
arguments <- commandArgs(TRUE)

fit <- function(x) {
  s <- prelim.norm(x)
  getparam.norm(s, em.norm(s, showits = FALSE, criterion = 1e-6))
}

if (arguments[1] == "replicates") {
  root <- chol(0.5 + 0.5 * diag(5))
  seconds <- system.time(for (i in seq_len(as.integer(arguments[2]))) {
    x <- matrix(rnorm(2500), 500) %*% root
    x[runif(2500) < 0.3] <- NA
    fit(x)
  })[["elapsed"]]
} else {
  x <- as.matrix(read.csv(arguments[2]))
  seconds <- median(replicate(as.integer(arguments[4]), system.time(result <<- fit(x))[["elapsed"]]))
  write.table(rbind(result$mu, result$sigma), arguments[3], row.names = FALSE, col.names = FALSE)
}
cat(seconds, "\n")
