"""A package, so that `tests.oracles` wins over any installed package of the same name."""
