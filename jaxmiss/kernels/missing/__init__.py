"""Missingness mechanisms, deletion, weighting, imputation and pooling."""
