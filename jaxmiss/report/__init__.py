"""Text tables, plots and HTML."""
