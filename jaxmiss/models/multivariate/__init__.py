"""Means and covariances of incomplete columns, and imputation under the normal model."""
