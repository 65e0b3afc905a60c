"""Tables as files, with CSV that a spreadsheet opens as data."""

import re
from collections.abc import Hashable, Iterable
from typing import Any, BinaryIO

import pandas as pd

# Signs alone, as in the grades - and ++, and a signed number are no formula.
_FORMULA = re.compile(r"\s*(?![-+/ ]*$|[-+][\d.]+$)[-+=@]")


def inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula, behind the apostrophe that marks it as text."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _formulas(column: pd.Series) -> bool:
    if column.dtype.kind not in "OU":
        return False
    cells = column.astype("string")
    return any(inert(cell) is not cell for cell in cells[cells.str.contains("^[^0-9A-Za-z]", na=False)].unique())


def marked_columns(table: pd.DataFrame) -> list[Hashable]:
    """The columns whose name or text gets an apostrophe in CSV."""
    return [name for name, column in table.items() if inert(name) is not name or _formulas(column)]


def _safe(table: pd.DataFrame) -> pd.DataFrame:
    table = table.rename(columns=inert)
    for j, (_, column) in enumerate(table.items()):
        if _formulas(column):
            table.isetitem(j, column.astype(object).map(inert))
    return table


def unmarked(table: pd.DataFrame) -> pd.DataFrame:
    """A table read from CSV, without the apostrophes that writing it added."""

    def plain(cell: Any) -> Any:
        return cell[1:] if isinstance(cell, str) and cell != cell[1:] and inert(cell[1:]) == cell else cell

    table = table.rename(columns=plain)
    for name, column in table.select_dtypes("string").items():
        if column.str.startswith("'").any():
            table[name] = column.map(plain).astype(column.dtype)
    for name, column in table.select_dtypes("category").items():
        table[name] = column.cat.rename_categories(plain)
    return table


def as_csv(table: pd.DataFrame) -> str:
    """`table` without its index."""
    return _safe(table).to_csv(index=False, lineterminator="\n")


def write_csv(parts: Iterable[pd.DataFrame], file: BinaryIO, separator: str) -> None:
    """Tables with the same columns, stacked. Gaps in text are NA, since R takes an empty cell for a level."""
    import pyarrow
    from pyarrow import csv

    for number, part in enumerate(map(_safe, parts)):
        for name in part.select_dtypes(exclude="number"):
            part[name] = part[name].astype("string").fillna("NA")
        options = csv.WriteOptions(include_header=not number, delimiter=separator)
        csv.write_csv(pyarrow.Table.from_pandas(part, preserve_index=False), file, options)


def write_parquet(parts: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    import pyarrow
    from pyarrow import parquet

    tables = (pyarrow.Table.from_pandas(part, preserve_index=False) for part in parts)
    first = next(tables)
    with parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))
