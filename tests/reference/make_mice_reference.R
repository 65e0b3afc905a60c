# Writes mice.json, and nhanes2.csv, nhanes2.sas7bdat and mice_long.csv in tests/data. Run from the repository's root.
suppressMessages({
  library(mice)
  library(emmeans)
})
write.csv(nhanes2, "tests/data/nhanes2.csv", row.names = FALSE)
haven::write_sas(read.csv("tests/data/nhanes2.csv"), "tests/data/nhanes2.sas7bdat")

pooled <- function(fits) as.list(pool(fits)$pooled[c("estimate", "ubar", "b", "t", "df", "fmi")])
many <- function(data, formula) {
  frames <- complete(mice(data, m = 1000, maxit = 10, seed = 1, printFlag = FALSE), "all")
  pooled(lapply(frames, function(frame) lm(formula, frame)))
}

few <- mice(nhanes2, m = 6, seed = 1, printFlag = FALSE)
write.csv(complete(few, "long", include = TRUE), "tests/data/mice_long.csv", row.names = FALSE)
full <- with(few, lm(chl ~ age + bmi))
without <- with(few, lm(chl ~ bmi))
joint <- function(dfcom) as.numeric(D1(full, without, dfcom = dfcom)$result)
large <- mitml::testModels(full$analyses, without$analyses, method = "D1")$test
means <- as.data.frame(emmeans(full, "age", at = list(bmi = 25)))

jsonlite::write_json(
  list(
    versions = list(R = R.version.string, mice = format(packageVersion("mice"))),
    nhanes2 = many(nhanes2, chl ~ age + bmi + hyp),
    airquality = many(airquality[1:4], Ozone ~ Solar.R + Wind + Temp),
    long = list(pooled = pooled(full), d1 = joint(21), d1_large = as.numeric(large), means = as.list(means[2:4]))
  ),
  "tests/reference/mice.json",
  digits = NA, auto_unbox = TRUE, pretty = TRUE
)
