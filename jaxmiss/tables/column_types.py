"""What a column holds, in the words that descriptions show and that choose its imputation method."""

import re
from collections.abc import Hashable
from typing import Literal

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.tables.frames import FEW_LEVELS, kind

ColumnType = Literal["number", "binary", "ordered", "category", "constant", "empty", "identifier", "date", "text"]
MODELLED = ("number", "binary", "ordered", "category")
CODE_NOTE = "looks like a code for a gap. If it is, read the file with it in `missing`."

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(?:\d{4}[-/.年]\d{1,2}[-/.月]\d{1,2}日?|\d{1,2}[-/.]\d{1,2}[-/.](?:\d\d){1,2}"
    rf"|\d{{1,2}}[-. ]*{_MONTH}[-, ]*(?:\d\d){{1,2}}|{_MONTH} \d{{1,2}},? \d{{4}})(?:[T :,]+\d{{1,2}}:\d\d.*)?",
    re.IGNORECASE,
)
_IDENTIFIER = re.compile(
    r"(?i:(?:^|[^a-z])(?:id|u?subjid|pid|seqn|mrn)$|^id[^a-z]|^(?:patient|subject|participant|record)(?:.?(?:id|no\.?))?$)"
    r"|[a-z]I[Dd]$|(?:番号|编号|編號)$"
)
_REMARK = re.compile(r"(?i)(?:^|[^a-z])(?:comment|note|remark)s?$|備考|备注|備註")
_TIME = re.compile(r"(?i)^t$|time|hour|day|week|month|year|visit|period|wave|rank|dose|[時时日週周月年]")


def _is_date(column: pd.Series) -> bool:
    values = column.cat.categories if isinstance(column.dtype, pd.CategoricalDtype) else column.dropna()
    inferred = pd.api.types.infer_dtype(values)
    if inferred == "string":
        return all(_DATE.fullmatch(value.strip()) for value in values.unique()[:1000])
    return inferred.startswith(("date", "time", "period"))


def _is_packed_date(values: np.ndarray) -> bool:
    """As in 20240131."""
    if not ((values > 1900_00_00) & (values < 2100_00_00) & (values % 1 == 0)).all():
        return False
    return pd.to_datetime(np.unique(values).astype(int).astype(str), format="%Y%m%d", errors="coerce").notna().all()


def _is_identifier(column: pd.Series, values: np.ndarray | None, distinct: int) -> bool:
    """By name or as row numbers. `values` are those of a numeric column. Few values make a group, whatever its name."""
    name, count = str(column.name), column.count()
    if values is not None and (values % 1).any():
        return False
    if _IDENTIFIER.search(name):
        return distinct > FEW_LEVELS or 2 * distinct > count
    numbered = values is not None and distinct == count >= 10 and values.min() in (0, 1) and np.ptp(values) < count
    return numbered and not _TIME.search(name)


def column_type(column: pd.Series) -> ColumnType:
    """The column's type. A column of numbers with a stray cell of text is refused."""
    if column.isna().all():
        return "empty"
    if column.dtype.kind not in "fiub" and _is_date(column):
        return "date"
    held = kind(column)
    values = column.dropna().to_numpy(float) if held == "number" else None
    if values is not None and np.isfinite(values).all() and _is_packed_date(values):
        return "date"
    inferred = pd.api.types.infer_dtype(column, skipna=True)
    if held == "other" and inferred not in ("string", "categorical"):
        return "text"
    distinct = column.nunique()
    if inferred == "string" and (_REMARK.search(str(column.name)) or distinct == column.count() <= 2 < len(column) / 2):
        return "text"
    if distinct <= 2:
        return "binary" if distinct == 2 else "constant"
    if getattr(column.dtype, "ordered", False):
        return "ordered"
    with np.errstate(invalid="ignore"):
        if _is_identifier(column, values, distinct):
            return "identifier"
    declared = isinstance(column.dtype, pd.CategoricalDtype) and distinct <= FEW_LEVELS and distinct < column.count()
    return "number" if held == "number" else "category" if held == "category" or declared else "text"


def shown_type(column: pd.Series) -> str:
    """`column_type`, or ``"mixed"`` for a column that it refuses."""
    try:
        return column_type(column)
    except InputError:
        return "mixed"


def code_notes(frame: pd.DataFrame, types: dict[Hashable, str]) -> list[str]:
    """On values such as -99 or 999 that lie far from a column's other numbers, or stand among its words."""
    notes = []
    for name, held in types.items():
        if held in ("binary", "category") and pd.api.types.infer_dtype(frame[name]) == "string":
            levels = [level for level in frame[name].dropna().unique() if level.lstrip("-").isdigit()]
            if len(levels) == 1 and re.fullmatch("-9+|99+", levels[0]):
                notes.append(f"In {name!r}, {levels[0]} {CODE_NOTE}")
        if held != "number":
            continue
        values, counts = np.unique(frame[name].dropna().to_numpy(float), return_counts=True)
        for end, rest in ((values[0], values[1:]), (values[-1], values[:-1])):
            apart = np.abs(rest - end).min() > np.ptp(rest) or (end < 0 <= rest[0] and rest[0] - end > 4)
            if apart and set(f"{abs(end):.12g}") == {"9"} and (end != 9 or counts[-1] > 1):
                notes.append(f"In {name!r}, {end:g} {CODE_NOTE}")
    return notes
