"""``jm.from_long``: imputations that were made earlier, or by other software."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, listing
from jaxmiss.models.pooling.congeniality import Scope
from jaxmiss.models.pooling.imputations import LONG_COLUMNS, Imputations
from jaxmiss.report.document import Document
from jaxmiss.tables.frames import as_frame, numbers


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredImputations(Imputations):
    _long: pd.DataFrame  # the imputed columns
    _rows: np.ndarray  # (m, n): where each imputation lies in them

    def __len__(self) -> int:
        return len(self._rows)

    def _filled(self, index: int, names: list[Hashable]) -> dict[Hashable, Any]:
        return {name: self._long[name].array.take(self._rows[index]) for name in self._long if name in names}

    @property
    def _scope(self) -> Scope:
        return Scope({}, {}, set(), set())

    @property
    def _uneven(self) -> frozenset[Hashable]:
        gaps = self._long.isna().to_numpy(bool)[self._rows]
        return frozenset(self._long.columns[(gaps != gaps[0]).any((0, 1))])

    def _document(self) -> Document:
        figures = [self.plot] * bool(self._long.shape[1])
        return Document([self._title(f"from a long table, in {listing(self._long)}")], {}, self.notes, figures=figures)


def from_long(data: Any) -> StoredImputations:
    """The imputations in a table like that of `Imputations.long`, or of R's ``complete(imp, "long", TRUE)``."""
    frame = as_frame(data)
    if not set(LONG_COLUMNS) <= set(frame.columns) or frame[LONG_COLUMNS].isna().any(axis=None):
        raise InputError(
            "A long table needs the complete columns '.imp', 0 for the data and from 1 for imputations, and '.id'."
        )
    number, (row, labels) = numbers(frame, [".imp"])[:, 0], pd.factorize(frame[".id"])
    order, count = np.lexsort((row, number)), len(np.unique(number))
    if count * len(labels) != len(frame) or frame.duplicated(LONG_COLUMNS).any():
        raise InputError("In a long table, every value of '.imp' must have each '.id' once.")
    if number.min() != 0 or count < 3:
        raise InputError("A long table needs the data with their gaps, as '.imp' 0, and at least two imputations.")
    rows, frame = order.reshape(count, -1), frame.drop(columns=LONG_COLUMNS)
    original = frame.iloc[rows[0]].reset_index(drop=True)
    changed = [
        name
        for name in frame
        if not frame[name].array.take(rows[1:].ravel()).equals(frame[name].array.take(np.tile(rows[0], count - 1)))
    ]
    return StoredImputations(status="ok", notes=(), _frame=original, _long=frame[changed].copy(), _rows=rows[1:])
