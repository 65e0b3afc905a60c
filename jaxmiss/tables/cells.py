"""Turning a file's columns of text into numbers. Each column is indexed by line number."""

import re
from collections.abc import Hashable, Mapping
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.tables.frames import select, stray_text

MISSING_MARKS = ("", "na", "nan", "n/a", "#n/a", ".")
_SPELLINGS = {"".join(letters) for mark in MISSING_MARKS for letters in product(*zip(mark, mark.upper(), strict=True))}
_NUMBER = r"[+-]?(?:[0-9]+(?:{0}[0-9]*)?|{0}[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COULD_BE_THOUSANDS = r"[+-]?[1-9][0-9]{{0,2}}[{0}][0-9]{{3}}"
# A number dressed for display: currency, grouped thousands, either decimal mark, per cent, a minus behind.
_FORMATTED = "[(+$€£¥-]* ?(?:[0-9]+|[0-9]{1,3}(?:[.,' \xa0\u202f][0-9]{3})+)(?:[.,][0-9]+)? ?[%€)-]?"
_IDENTIFIER = r"0[0-9]+|[0-9]{16,18}"  # leading zeros, or more digits than a float keeps
_TO_ASCII = {ord("\N{MINUS SIGN}"): "-"} | {ord(sign) + 0xFEE0: sign for sign in "0123456789+-.,"}  # from full width


class Marks(NamedTuple):
    """The user's marks for a gap: those of every column, and those of single columns."""

    shared: list[str]
    own: dict[Hashable, list[str]]

    @classmethod
    def of(cls, missing: Any) -> "Marks":
        def listed(marks: Any) -> list[str]:
            return [] if marks is None else list(map(str, marks if pd.api.types.is_list_like(marks) else [marks]))

        if not isinstance(missing, Mapping):
            return cls(listed(missing), {})
        own = {name: listed(marks) for name, marks in missing.items()}
        return cls(own.pop(None, []), own)

    def by_column(self, columns: pd.Index) -> dict[Hashable, list[str]]:
        if self.own:
            select(columns, list(self.own))
        return {name: self.shared + self.own.get(name, []) for name in columns}


def _pattern(mark: str) -> str:
    return _NUMBER.format(f"[{mark}]")


def is_number(cell: str) -> bool:
    return re.fullmatch(_pattern(".,"), cell) is not None


def numeric_marks(missing: list[str]) -> list[float]:
    return [float(code.replace(",", ".")) for code in missing if is_number(code)]


def decimal_mark(cells: pd.DataFrame, separator: str) -> str:
    """The file's decimal mark. A value such as 1,234 settles nothing; if there is no other, it is refused."""
    doubtful = None
    for mark in ".,":
        for name, column in cells.items():
            marked = column[column.str.contains(mark, regex=False)]
            marked = marked[marked.str.fullmatch(_pattern(mark))]
            unclear = marked.str.fullmatch(_COULD_BE_THOUSANDS.format(mark))
            # Where fields are not split by semicolons, nobody groups thousands with a point.
            if not unclear.all() or (len(marked) and mark == "." and separator != ";"):
                return mark
            if len(marked):
                doubtful = f"{marked.iloc[0]!r} in column {name!r}, line {marked.index[0]}"
    if doubtful:
        raise InputError(
            f"The mark in {doubtful}, could be a decimal mark or group thousands. Give `decimal` if it is the "
            "first, or save the file without thousands separators."
        )
    return "."


def _all_match(cells: pd.Series, pattern: str) -> bool:
    """Most columns that do not, show it in their first cells."""
    return all(part.str.fullmatch(pattern).all() for part in (cells.iloc[:100], cells))


def parse_column(column: pd.Series, mark: str, missing: list[str], as_text: bool, as_levels: bool) -> pd.Series:
    """A column as integers, floats or text, with missing marks turned into gaps. Levels may mix numbers and text."""
    column = column.mask(column.isin([*_SPELLINGS, *missing]))
    cells = column.dropna()
    if as_text or (_all_match(cells, "[0-9]+") and cells.str.fullmatch(_IDENTIFIER).any()):
        return column
    numeric = cells.str.fullmatch(_pattern(mark))
    if cells[~numeric].str.contains(f"[{''.join(map(chr, _TO_ASCII))}]").any():
        cells = cells.str.translate(_TO_ASCII)
        numeric = cells.str.fullmatch(_pattern(mark))
    if numeric.all():
        pointed = cells if mark == "." else cells.str.replace(mark, ".")
        values = pointed.astype("float64[pyarrow]").astype(float).reindex(column.index)
        values = values.mask(values.isin(numeric_marks(missing)))
        whole = values.notna().all() and _all_match(cells, "[+-]?[0-9]{1,15}")
        return values.astype(int) if whole else values
    if as_levels:
        return column
    stray = stray_text(cells.str.replace(mark, ".").where(numeric, cells))
    measured = _all_match(cells, _pattern(".,") + " [^0-9 ]{1,6}") and cells.nunique() > 10  # 39.1 mm
    if len(stray) or measured or (numeric | cells.str.fullmatch(_FORMATTED)).mean() > 0.5:
        line = cells.index[~numeric][0]
        if line == column.index[0] and not any(map(str.isdigit, cells[line])) and numeric.iloc[1:].all():
            raise InputError(
                f"Column {column.name!r} holds numbers, but line {line} has {cells[line]!r}. If that line is the "
                f"header, give skip={line - 1}; if it holds units, remove it; otherwise correct the cell, or list it "
                "in `missing`."
            )
        raise InputError(
            f"Column {column.name!r} holds numbers, but line {line} has {cells[line]!r} (the decimal mark is "
            f"{mark!r}). Correct the cell, list it in `missing`, or list the column in `text`."
        )
    return column
