"""Regression kernels."""
