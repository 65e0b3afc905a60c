"""Sensitivity analysis for trials."""
