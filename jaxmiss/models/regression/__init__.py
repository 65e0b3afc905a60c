"""Linear and logistic regression with missing covariates."""
