"""CSV that a spreadsheet opens as data."""

from typing import Any

import pandas as pd


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula, behind the apostrophe that marks it as text."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def as_csv(table: pd.DataFrame) -> str:
    """`table` without its index."""
    safe = table.apply(lambda column: column if column.dtype.kind in "fiub" else column.map(_inert))
    return safe.rename(columns=_inert).to_csv(index=False, lineterminator="\n")
