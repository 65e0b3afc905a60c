"""Multiple imputation by chained equations: one regression per incomplete column, visited in turn."""
