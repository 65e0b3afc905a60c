"""``jm.ampute``: making values missing on purpose."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError, agreeing, check_seed
from jaxmiss.kernels.missing import ampute as kernel
from jaxmiss.models.gaps.mechanism import plan
from jaxmiss.tables.frames import Columns, as_frame, kind, level_codes, numbers, pad_rows, select


def _driver_values(frame: pd.DataFrame, name: Hashable) -> np.ndarray:
    """A driver as numbers. Two levels, or ordered ones, count 0, 1, ..."""
    column = frame[name]
    if kind(column) == "category" and (column.nunique() <= 2 or getattr(column.dtype, "ordered", False)):
        return level_codes(column)[0]
    if kind(column) != "number":
        raise InputError(f"Column {name!r} cannot drive gaps: it needs numbers, two levels or ordered levels.")
    return numbers(frame, [name])[:, 0]


def _with_gaps(column: pd.Series, gaps: np.ndarray) -> pd.Series:
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
        column = column.convert_dtypes()
    return column.mask(gaps)


def ampute(
    data: Any,
    mechanism: str = "mcar",
    *,
    rate: float | list[float] = 0.3,
    seed: int = 0,
    columns: Columns = None,
    drivers: Columns = None,
    strength: float = 1.0,
) -> pd.DataFrame:
    """A copy of `data` with gaps in `columns`, of which a share `rate` is expected to be missing.

    `mechanism` says what the gaps depend on: ``"mcar"`` nothing, ``"mar"`` columns that stay observed, ``"mnar"``
    the value itself, ``"ni"`` every column but itself. Under ``"dropout"`` a row that leaves lacks all later
    columns, and leaving depends on the previous one; as the shares must then rise, one `rate` is their average.
    A list gives each column its own rate. `strength` is the log odds ratio of being missing per standard
    deviation of the `drivers`' sum, in which a dict gives each a weight.
    ``result.attrs["missing_rate"]`` holds the realised shares.
    """
    frame = as_frame(data)
    listed = [name for given in (columns, drivers) if given is not None for name in select(frame.columns, given)]
    names = [name for name in frame if name in listed or kind(frame[name]) == "number"]
    if not names:
        raise InputError("The table has no numeric column. Name the ones to ampute with `columns`.")
    if columns is None and drivers is not None and mechanism not in ("mar", "dropout"):
        columns = [name for name in names if kind(frame[name]) == "number"]
    spec = plan(names, mechanism, rate, columns, drivers, strength)
    driving = np.zeros(len(names), bool) if spec.weights is None else np.asarray(spec.weights.any(0))
    real = frame.notna().any(axis=1).to_numpy()
    involved = [name for j, name in enumerate(names) if driving[j] or j in spec.columns]
    if incomplete := [name for name in involved if frame[name][real].isna().any()]:
        raise InputError(
            f"{agreeing(incomplete)} gaps already, so neither the rate nor the mechanism would hold. "
            "Drop their incomplete rows, or choose other `columns` and `drivers`."
        )
    x = np.zeros((len(frame), len(names)))
    for j in np.flatnonzero(driving):
        x[:, j] = _driver_values(frame, names[j])
    x[~real] = np.nan
    key = jax.random.key(check_seed(seed))
    amputed = call(kernel.ampute, key, pad_rows(x), *spec, monotone=mechanism == "dropout", hasty=is_small(x))
    gaps = np.isnan(amputed.x[: len(frame)])
    result, notes = frame.copy(), []
    for k, j in enumerate(spec.columns):
        result[names[j]] = _with_gaps(frame[names[j]], gaps[:, j]).array
        chances = amputed.probability[: len(frame), k]
        if spec.weights is not None and strength and chances.any() and np.ptp(chances[chances > 0]) == 0:
            notes.append(f"The drivers of {names[j]!r} do not vary, so its gaps are completely at random.")
    result.attrs = {
        "missing_rate": {names[j]: float(gaps[real, j].mean()) for j in spec.columns},
        "notes": notes,
    }
    return result
