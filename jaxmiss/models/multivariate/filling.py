"""What single and multiple imputation share: which columns take part, the model, and writing values back."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, agreeing, listing, warn
from jaxmiss.kernels.missing.ridge import Fitted
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.multivariate.normal_model import NormalData, ridge_note
from jaxmiss.tables import frames
from jaxmiss.tables.frames import Columns, as_frame, kind, select


class Task(NamedTuple):
    """A frame to complete, and its columns as numbers."""

    frame: pd.DataFrame
    sources: list[Hashable]  # the frame's column behind each encoded one
    values: np.ndarray  # (n, encoded columns)
    data: NormalData
    targets: list[int]  # the encoded columns that have both gaps and values
    notes: list[str]

    @classmethod
    def of(cls, data: Any, columns: Columns, *, categories: bool, limit: int) -> "Task":
        """Encode `data`. Incomplete categorical columns are refused unless `categories` is set."""
        frame = as_frame(data)
        kinds = {name: kind(frame[name]) for name in select(frame.columns, columns)}
        gaps = frame[list(kinds)].isna()
        present = ~gaps.all(axis=1)
        partial = [name for name in kinds if kinds[name] == "category" and gaps.loc[present, name].any()]
        if partial and not categories:
            raise InputError(
                f"The categorical {agreeing(partial)} gaps, which this method would fill with numbers. "
                "Use jm.mice, or jm.impute(data, 'hot_deck'), or leave them out with `columns`."
            )
        unused = [name for name in kinds if kinds[name] == "other"]
        values, sources = frames.predictors(frame, [name for name in kinds if name not in unused], limit)
        if not sources:
            raise InputError("The table has no numeric or categorical column to impute from.")
        prepared = NormalData.of(values, sources)
        notes = list(prepared.notes)
        if unused:
            notes.append(f"Passed through unused, as identifiers, dates or free text: {listing(unused)}.")
        if left := [name for name in kinds if gaps[name].all() or (name in unused and gaps[name].any())]:
            notes.append(f"Gaps remain in {listing(left)}, which cannot be imputed.")
            warn(notes[-1])
        targets = np.flatnonzero((prepared.counts > 0) & (prepared.counts < len(frame))).tolist()
        if not categories and (empty := [name for name in kinds if kinds[name] == "category" and gaps[name].any()]):
            notes.append(f"In rows without any value, the categories {listing(empty)} stay missing.")
            targets = [target for target in targets if sources[target] not in empty]
        return cls(frame, sources, values, prepared, targets, notes)

    @property
    def needs_model(self) -> bool:
        return len(self.data.incomplete) > 0

    def model_column(self, target: int) -> int | None:
        """The position in `data.x` of an encoded column, or None if it is constant."""
        return int(self.data.fitted[:target].sum()) if self.data.fitted[target] else None

    def gaps(self, target: int) -> np.ndarray:
        return np.flatnonzero(np.isnan(self.values[:, target]))

    def model_notes(self, fitted: Fitted) -> list[str]:
        """Why the model needed a ridge, if it did. Refuses one that no ridge could save."""
        if fitted.status > Status.UNRELIABLE:
            raise InputError("The normal model could not be fitted, even with a ridge. Choose fewer `columns`.")
        if not fitted.ridge.rows:
            return []
        causes = self.data.apart_note(fitted.em) + self.data.singular_note(fitted.unexplained)
        return [
            *(causes or ["The observed values are too few to pin down the normal model."]),
            ridge_note(float(fitted.ridge.rows)),
        ]

    def completed(self, filled: dict[Hashable, Any], notes: list[str] | tuple[str, ...]) -> pd.DataFrame:
        """A copy of the frame with the columns in `filled` replaced."""
        result = self.frame.copy()
        for name, values in filled.items():
            result[name] = values
        result.attrs = {"notes": list(notes)}
        return result

    def with_numbers(self, target: int, numbers: np.ndarray | float) -> Any:
        """A column with `numbers` in its gaps. It keeps a floating dtype, and otherwise becomes one."""
        column, values = self.frame[self.sources[target]], self.values[:, target]
        column = column if column.dtype.kind in "fiu" else pd.Series(values)
        return frames.with_numbers(column, np.isnan(values), numbers)
