"""Generalised and nonlinear mixed models on frames."""
