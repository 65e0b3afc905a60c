"""``jm.bayes``: Bayesian regression that is robust to outliers and gaps."""
