"""Formulas, compiled into one function from raw columns to the model matrix."""
