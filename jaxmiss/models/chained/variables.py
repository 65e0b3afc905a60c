"""The columns that take part in chained imputation: each one's method, and its way to numbers and back."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.kernels.missing.chained.plan import CATEGORICAL, METHODS
from jaxmiss.models.regression.encoding import MAX_LEVELS
from jaxmiss.models.regression.scales import Scale
from jaxmiss.tables import frames
from jaxmiss.tables.column_types import ColumnType

DEFAULTS = {"binary": "logistic", "ordered": "ordinal", "category": "multinomial"}
PASSED_THROUGH = {"identifier": "identifiers", "date": "dates", "text": "free text"}


@dataclass(frozen=True, eq=False)
class Variable:
    name: Hashable
    type: ColumnType
    method: str  # one of METHODS, or "outcome", "derived" or "constant"
    levels: pd.Series | None = None  # one cell of each, in their order
    scale: Scale = field(default_factory=Scale)
    compatible: bool = False
    between: bool = False

    @property
    def count(self) -> int:
        return 0 if self.levels is None else len(self.levels)

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        """The column as codes, or as numbers on its model's scale, with NaN in the gaps."""
        if self.levels is None:
            with np.errstate(all="ignore"):
                values = self.scale.forward(frames.numbers(frame, [self.name])[:, 0])
            if (~np.isfinite(values) & frame[self.name].notna().to_numpy()).any():
                raise InputError(
                    f"Column {self.name!r} has values of which the analysis cannot take the {self.scale.kind}."
                )
            return values
        codes, unseen = frames.codes_among(frame[self.name], self.levels.tolist())
        if unseen:
            raise InputError(f"Column {self.name!r} has {listing(unseen)}, which the imputer never saw.")
        return codes

    def decode(self, column: pd.Series, drawn: np.ndarray, whole: bool) -> Any:
        """`column` with `drawn` in its gaps. Integers stay integers if every imputation drew `whole` numbers."""
        gaps = column.isna().to_numpy()
        if self.levels is None:
            return frames.with_numbers(column, gaps, self.scale.backward(drawn, np), whole)
        if column.dtype != self.levels.dtype:  # as in new rows, where a column of nothing but gaps is a float
            codes = self.encode(column.to_frame(self.name))
            codes[gaps] = drawn
            return self.levels.array.take(codes.astype(int))
        result = column.array.copy()
        result[gaps] = self.levels.array.take(drawn.astype(int))
        return result


def levels_of(column: pd.Series) -> pd.Series:
    codes, count = frames.level_codes(column)
    return column.iloc[np.unique(codes, return_index=True)[1][-count:]].reset_index(drop=True)


def check_method(column: pd.Series, held: ColumnType, method: Any, clustered: bool) -> None:
    """Refuse a method that cannot impute this column."""
    check_choice(f"method for {column.name!r}:", method, METHODS)
    numeric, count = frames.kind(column) == "number", column.nunique()
    if method == "two_level" and not clustered:
        raise InputError(f"The two-level method for {column.name!r} needs `cluster`, the column that names the groups.")
    if method == "logistic" and count > 2:
        problem = f"it has {count} different values. Use 'multinomial' or 'ordinal'"
    elif method in CATEGORICAL and count > MAX_LEVELS:
        problem = f"it has {count} different values, and the limit is {MAX_LEVELS}"
    elif method == "ordinal" and not numeric and held not in ("ordered", "binary"):
        problem = "its levels have no order. Make it an ordered categorical"
    elif method not in CATEGORICAL and not numeric and (method, held) != ("pmm", "binary"):
        problem = f"it is not numeric. Use {DEFAULTS.get(held, 'multinomial')!r}"
    else:
        return
    raise InputError(f"Method {method!r} cannot impute {column.name!r}, because {problem}.")


def choose(
    frame: pd.DataFrame, types: dict[Hashable, ColumnType], named: set[Hashable]
) -> tuple[dict[Hashable, ColumnType], list[str]]:
    """The columns that take part, with notes on the others. One that an option has `named` takes part if it can."""
    used, left = dict[Hashable, ColumnType](), dict[str, list[Hashable]]()
    for name, held in types.items():
        column = frame[name]
        if held in ("identifier", "date") and name in named and frames.kind(column) == "number":
            held = "number"
        elif held in PASSED_THROUGH and name in named and pd.api.types.infer_dtype(column) in ("string", "categorical"):
            held = "category" if column.nunique() < column.count() else held
        many = held in DEFAULTS and column.nunique() > MAX_LEVELS and (name not in named or column.hasnans)
        if many or held in PASSED_THROUGH:
            left.setdefault(f"having over {MAX_LEVELS} levels" if many else PASSED_THROUGH[held], []).append(name)
        elif held == "constant" and column.hasnans:  # as likely a tick box, whose blanks mean no
            left.setdefault("having only one value", []).append(name)
        elif held != "empty":
            used[name] = held
    notes = [f"Passed through untouched, as {reason}: {listing(names)}." for reason, names in left.items()]
    return used, notes
