"""Tables as the sheets of an Excel workbook, in which text stays text."""

import io
import math
import numbers
import re
from collections.abc import Iterable
from typing import Any

import pandas as pd

from jaxmiss.errors import InputError

MAX_ROWS, MAX_COLUMNS, MAX_NAME = 1_048_575, 16_384, 31  # Excel's own limits
WIDEST = 500  # pixels


def _sheet_name(title: str, taken: Iterable[str]) -> str:
    name, taken = re.sub(r"[\[\]:*?/\\'\s\x00-\x1f]+", " ", title).strip() or "Table", {t.lower() for t in taken}
    endings = (f" {count}" if count > 1 else "" for count in range(1, len(taken) + 2))
    return next(found for end in endings if (found := name[: MAX_NAME - len(end)] + end).lower() not in taken)


def _write(sheet: Any, row: int, column: int, value: Any) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, numbers.Real) and math.isfinite(value):
        sheet.write_number(row, column, value)
    elif pd.isna(value) is True:
        return
    elif (text := str(value)).startswith("<r>"):  # XlsxWriter would take it for its own markup
        sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    else:
        sheet.write_string(row, column, text)


def as_xlsx(tables: Iterable[tuple[str, pd.DataFrame]]) -> bytes:
    """A sheet for each titled table, without its index."""
    import xlsxwriter

    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as book:
        bold = book.add_format({"bold": True})
        for title, table in tables:
            if len(table) > MAX_ROWS or table.shape[1] > MAX_COLUMNS:
                raise InputError(
                    f"A sheet holds {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns. Write {title!r} as CSV."
                )
            sheet = book.add_worksheet(_sheet_name(title, book.sheetnames))
            sheet.set_row(0, None, bold)
            sheet.freeze_panes(1, 0)
            for j, (name, column) in enumerate(table.items()):
                for i, value in enumerate([str(name), *column.tolist()]):
                    _write(sheet, i, j, value)
            sheet.autofit(WIDEST)
    return buffer.getvalue()
