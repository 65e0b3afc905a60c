"""Coefficients whose columns are combinations of earlier ones. `keep` marks the others."""

from collections.abc import Sequence

import numpy as np

from jaxmiss.errors import listing
from jaxmiss.tables.formula.model_frame import Column


def aliased_note(columns: Sequence[Column], keep: np.ndarray) -> list[str]:
    aliased = [column.name for column, kept in zip(columns, keep, strict=True) if not kept]
    return [f"Aliased with earlier terms, and not estimated: {listing(aliased)}."] if aliased else []


def with_aliased(keep: np.ndarray, values: np.ndarray) -> np.ndarray:
    """A vector or square matrix over the coefficients kept, as one over all: NaN for those aliased."""
    result = np.full(keep.shape * values.ndim, np.nan)
    result[keep if values.ndim == 1 else keep[:, None] & keep] = values.ravel()
    return result


def kept_places(keep: np.ndarray) -> np.ndarray:
    """Each coefficient's place among those kept, or -1."""
    return np.where(keep, keep.cumsum() - 1, -1)
