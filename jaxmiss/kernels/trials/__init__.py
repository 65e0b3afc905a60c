"""Trials with dropout that may not be at random: reference-based imputation and a shared-parameter model."""
