"""Clusters of rows, and the columns that are constant within them."""

from typing import NamedTuple

import numpy as np
import pandas as pd

EVIDENCE = 5  # how many disagreements within clusters chance alone would have shown


class Clusters(NamedTuple):
    codes: np.ndarray  # (n,)
    leaders: np.ndarray  # (n,): the first row of each row's cluster

    @classmethod
    def of(cls, labels: pd.DataFrame) -> "Clusters":
        """Rows with the same `labels` form a cluster, and a row that lacks one is a cluster of its own."""
        groups = labels.reset_index(drop=True).groupby(list(labels), observed=True, sort=False).ngroup().to_numpy(float)
        groups = np.where(groups >= 0, groups, -1.0 - np.arange(len(groups)))
        _, first, codes = np.unique(groups, return_index=True, return_inverse=True)
        return cls(codes, first[codes])

    def known(self, values: np.ndarray) -> np.ndarray:
        """`values` with each gap filled from its own cluster, where that has a value."""
        own = np.full(self.codes.max() + 1, np.nan)
        np.fmax.at(own, self.codes, values)
        return np.where(np.isnan(values), own[self.codes], values)

    def is_constant_within(self, values: np.ndarray) -> bool:
        seen = ~np.isnan(values)
        codes, values = self.codes[seen], values[seen]
        _, first, position = np.unique(codes, return_index=True, return_inverse=True)
        differ = 1 - ((np.unique(values, return_counts=True)[1] / len(values)) ** 2).sum()
        return bool((values == values[first][position]).all() and (len(values) - len(first)) * differ >= EVIDENCE)
