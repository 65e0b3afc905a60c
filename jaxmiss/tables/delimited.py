"""Reading delimited text as people save it."""

import csv
import io
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.tables import misreadings
from jaxmiss.tables.cells import MISSING_MARKS, Marks, decimal_mark, is_number, parse_column
from jaxmiss.tables.frames import select
from jaxmiss.tables.misreadings import SAMPLE_ROWS

SEPARATORS = (",", ";", "\t", "|")
TEXT = pd.StringDtype("pyarrow")


class NoRows(InputError):
    """A file of nothing but its `header`."""

    header: list[str]


class _Layout(NamedTuple):
    separator: str
    header: list[str]
    header_line: int  # the line on which the header ends
    title_lines: int
    evidence: int  # how many sampled rows have the header's number of fields


def _layout(content: str, separator: str, skip: int | None) -> _Layout:
    """Find the header: the first row that has the usual number of fields and names every column in use."""
    reader = csv.reader(io.StringIO(content[:10_000_000]), delimiter=separator, skipinitialspace=True)
    filled = (([cell.strip() for cell in row], reader.line_num) for row in reader if "".join(row).strip())
    rows = list(islice(filled, SAMPLE_ROWS))
    if skip is not None:
        rows = [(row, line) for row, line in rows if line > skip]
        if rows:
            return _Layout(separator, *rows[0], 0, sum(len(row) == len(rows[0][0]) for row, _ in rows))
    if not rows:
        return _Layout(separator, [], 0, 0, 0)
    width, evidence = max(Counter(len(row) for row, _ in rows).items(), key=lambda item: item[::-1])
    used = np.any([[bool(cell) for cell in row] for row, _ in rows if len(row) == width], axis=0)
    # R and pandas leave the column of row labels unnamed.
    needed = np.flatnonzero(used[1:]) + 1
    for index, (row, line) in enumerate(rows):
        if len(row) == width and all(row[j] for j in needed):
            if any(is_number(cell) for above, _ in rows[:index] for cell in above) and any(map(is_number, row)):
                break
            return _Layout(separator, row, line, index, evidence)
    return _Layout(separator, [], 0, 0, evidence if width > 1 else 0)


def _choose_layout(content: str, separator: str | None, skip: int | None) -> _Layout:
    layouts = [_layout(content, choice, skip) for choice in ([separator] if separator else SEPARATORS)]

    def merit(layout: _Layout) -> tuple[bool, bool, int, bool]:
        # Decimal commas make a file look comma-separated too, but then its first row of numbers is the header.
        named = bool(layout.header) and not any(map(is_number, layout.header))
        return (
            len(layout.header) != 1 and layout.evidence > 1,
            named,
            layout.evidence,
            layout.separator != ",",
        )

    best = max(layouts, key=merit)
    names = [name for name in best.header if name]
    numeric = [name for name in names if is_number(name) or (name.casefold() in MISSING_MARKS and name != "Na")]
    if not names or (skip is None and (len(numeric) == len(names) or (numeric and best.title_lines))):
        raise InputError(
            "Found no header: a row above the data that names every column, with as many fields as the data rows. "
            "If its names are numbers, give `skip`, the number of lines above it."
        )
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"The header names {listing(repeated)} more than once. Rename one of each.")
    return best


def _regular_rows(content: str, layout: _Layout) -> pd.DataFrame | None:
    """`_any_rows` by Arrow, at a tenth of the cost. None unless each line is one whole row with plain quoting."""
    body = content.split("\n", layout.header_line)[-1].rstrip("\n")
    field = f'(?:"(?:[^"\n]|"")*"|[^"\n{layout.separator}]*)'
    plain = f"^{field}(?:[\n{layout.separator}]{field})*$"
    if layout.separator not in SEPARATORS or not pc.match_substring_regex(body, plain).as_py():
        return None
    names, end = [str(j) for j in range(len(layout.header))], content.rstrip("\n").count("\n") + 1
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(body.encode()),
            pyarrow.csv.ReadOptions(column_names=names),
            pyarrow.csv.ParseOptions(delimiter=layout.separator),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid:
        return None
    if layout.header_line + len(table) != end:
        return None
    return table.to_pandas(types_mapper=lambda _: TEXT).set_axis(range(layout.header_line + 1, end + 1))


def _any_rows(content: str, layout: _Layout) -> pd.DataFrame:
    """The text of each row below the header, indexed by line number."""
    reader = csv.reader(io.StringIO(content), delimiter=layout.separator, skipinitialspace=True, strict=True)
    rows, lines = [], []
    for _ in reader:
        if reader.line_num >= layout.header_line:
            break
    for row in reader:
        if len(row) == len(layout.header):
            rows.append(row)
            lines.append(reader.line_num)
        elif "".join(row).strip():
            raise InputError(
                f"Line {reader.line_num} has {len(row)} fields separated by {layout.separator!r}, but the header has "
                f"{len(layout.header)}. Remove or mend that line, or give `separator`."
            )
    return pd.DataFrame(rows, index=lines, columns=range(len(layout.header)), dtype=TEXT)


def parse(
    content: str,
    separator: str | None,
    skip: int | None,
    decimal: str | None,
    missing: Marks,
    text: Iterable[str],
    levelled: list[Any],
) -> pd.DataFrame:
    """The columns in `text` stay text, and those in `levelled` do if they are not all numbers."""
    layout = _choose_layout(content, separator, skip)
    cells = _regular_rows(content, layout)
    cells = (_any_rows(content, layout) if cells is None else cells).apply(lambda column: column.str.strip())
    filled = (cells != "").to_numpy(bool)
    if not filled.any():
        error = NoRows("There are no rows below the header.")
        error.header = layout.header
        raise error
    notes = [f"Skipped {counted(layout.title_lines, 'line')} above the header."] if layout.title_lines else []
    if not filled.any(1).all():
        notes.append(f"Skipped {counted(int((~filled.any(1)).sum()), 'row')} with nothing but separators.")
    for j, name in enumerate(layout.header):
        if not name and j > 0 and filled[:, j].any():
            raise InputError(f"Column {j + 1} holds values but has no name in the header.")
    cells = cells.set_axis(layout.header, axis=1).loc[filled.any(1)]
    labels = cells.iloc[:, 0].to_numpy() if not layout.header[0] and filled[:, 0].any() else None
    cells = cells.loc[:, [bool(name) for name in layout.header]]
    if cells.shape[1] > 1 and len(again := cells.index[(cells == cells.columns.tolist()).all(axis=1)]):
        raise InputError(f"Line {again[0]} repeats the header, as when files are joined. Remove it.")
    if skip is None:
        misreadings.refuse_data_as_header(cells, layout.header_line)
    if separator is None:
        misreadings.refuse_spaced(cells)
    as_text = select(cells.columns, text) if text else []
    mark = decimal or decimal_mark(cells.drop(columns=as_text), layout.separator)
    marks = missing.by_column(cells.columns)
    frame = pd.DataFrame(
        {name: parse_column(cells[name], mark, marks[name], name in as_text, name in levelled) for name in cells}
    )
    if skip is None:
        misreadings.refuse_header_as_data(cells, layout.header_line)
    misreadings.refuse_total(frame)
    misreadings.refuse_footnote(cells)
    frame.index = pd.RangeIndex(len(frame)) if labels is None else pd.Index(labels)
    frame.attrs["notes"] = notes
    return frame
