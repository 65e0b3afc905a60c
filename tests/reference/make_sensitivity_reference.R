# Writes tests/data/milk.csv and sensitivity.csv. Run it from the repository's root.
milk <- as.data.frame(nlme::Milk)
first <- milk[milk$Time == 1, ]
milk <- milk[milk$Time %in% c(12, 15, 17, 19), ]
milk <- with(milk, data.frame(id = Cow, visit = Time, arm = Diet, base = first$protein[match(Cow, first$Cow)], y = protein))
write.csv(milk, "tests/data/milk.csv", row.names = FALSE, quote = FALSE)
system2("Rscript", c("experiments/benchmarks/reference_based.R", "tests/data/milk.csv", "tests/reference/sensitivity.csv", "tight"))
