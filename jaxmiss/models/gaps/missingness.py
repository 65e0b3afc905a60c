"""Which columns' values go with each column's gaps, one pair at a time."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.models.significance import holm
from jaxmiss.tables import frames

COLUMNS = ["strength", "direction", "rows", "statistic", "df", "p_value"]
FEWEST = 5  # rows with a gap, and without, for the chi-squared approximation


def _numeric(gaps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, list[str], int]:
    """The squared correlation of each row of `gaps` with the ranks of `values`, and its direction."""
    ranks = pd.Series(values).rank().to_numpy() - (len(values) + 1) / 2
    count, sums = gaps.sum(1), gaps @ ranks
    squared = sums**2 / (ranks @ ranks * count * (1 - count / len(values)))
    return squared, ["higher values" if total > 0 else "lower values" for total in sums], 1


def _categorical(gaps: np.ndarray, column: pd.Series) -> tuple[np.ndarray, list[str], int]:
    """The square of Cramér's V, and the level with the greatest excess of gaps."""
    codes, levels = pd.factorize(column, sort=True)
    sizes, share = np.bincount(codes), gaps.mean(1, keepdims=True)
    observed = np.array([np.bincount(codes, row, len(sizes)) for row in gaps])
    excess = (observed - share * sizes) / np.sqrt(sizes * share * (1 - share))
    return (excess**2).sum(1) / len(codes), [str(levels[j]) for j in np.nan_to_num(excess).argmax(1)], len(sizes) - 1


def predictors(frame: pd.DataFrame, gaps: pd.DataFrame, types: dict[Hashable, str]) -> pd.DataFrame:
    """A score test of each column of `gaps` against each of `types`, in the rows that have the latter."""
    from scipy.special import chdtrc

    indicators, rows = gaps.to_numpy().T, dict[tuple[Any, Any], tuple[Any, ...]]()
    for name, held in types.items() if len(indicators) else ():
        seen = frame[name].notna().to_numpy()
        own, n = indicators[:, seen].astype(float), int(seen.sum())
        with np.errstate(all="ignore"):
            if held == "number":
                squared, directions, df = _numeric(own, frames.numbers(frame, [name])[seen, 0])
            else:
                squared, directions, df = _categorical(own, frame[name][seen])
        fewer = np.minimum(own.sum(1), n - own.sum(1))
        for j in np.flatnonzero(fewer > 0):
            p = chdtrc(df, n * squared[j]) if fewer[j] >= max(FEWEST, df) else np.nan
            rows[gaps.columns[j], name] = np.sqrt(squared[j]), directions[j], n, n * squared[j], df, p
    place = {name: j for j, name in enumerate(gaps)}
    pairs = sorted(rows, key=lambda pair: (place[pair[0]], -rows[pair][0]))
    index = pd.MultiIndex.from_arrays([[pair[j] for pair in pairs] for j in (0, 1)], names=["column", "predictor"])
    table = pd.DataFrame([rows[pair] for pair in pairs], index, COLUMNS)
    return table.assign(p_holm=holm(table["p_value"].to_numpy(float)))
