"""Files whose cells have types: Parquet, spreadsheets, and those of SAS, SPSS and Stata."""

import csv
import datetime
import io
import zipfile
from collections import Counter
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.extras import optional
from jaxmiss.tables.cells import MISSING_MARKS, Marks, numeric_marks
from jaxmiss.tables.frames import MAX_CELLS

PARQUET = (".parquet", ".pq")
SPREADSHEETS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
LABELLED = {".sav": "sav", ".zsav": "sav", ".por": "por", ".dta": "dta", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
MAX_BYTES = 2_000_000_000


def _check_size(rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS:
        raise InputError(f"It has {rows * columns:,} cells; the limit is {MAX_CELLS:,}.")


def without_marks(frame: pd.DataFrame, marks: Marks) -> pd.DataFrame:
    """`frame` with gaps for the usual marks in its text, and for the user's anywhere."""
    for name, missing in marks.by_column(frame.columns).items():
        column = frame[name]
        if column.dtype.kind in "fiu":
            marked = column.isin(numeric_marks(missing))
        elif pd.api.types.infer_dtype(column) in ("string", "categorical"):
            cells = column.astype("string").str.strip()
            marked = cells.str.lower().isin(MISSING_MARKS) | cells.isin(missing)
        else:
            continue
        if marked.any():
            frame[name] = column.mask(marked.to_numpy(bool))
    return frame


def parquet(path: Path) -> pd.DataFrame:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            _check_size(file.metadata.num_rows, file.metadata.num_columns)
            return file.read().to_pandas()
    except pyarrow.ArrowException as error:
        raise InputError(f"It is not a valid Parquet file ({error}).") from None


def _cell_text(cell: Any) -> str:
    cell = getattr(cell, "value", cell)  # of an error, such as #DIV/0!
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 1e15 else str(cell)


def sheet_text(path: Path, sheet: str | None) -> tuple[str, set[str], list[str]]:
    """The largest sheet as text, so that titles and totals are found as in any table; its dates; and notes."""
    calamine = optional("python_calamine", "files", "A spreadsheet")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                    raise InputError(f"Unpacked, it is larger than the limit of {MAX_BYTES:,} bytes.")
        with path.open("rb") as file:
            book = calamine.CalamineWorkbook.from_filelike(file)
        names = [s.name for s in book.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
        if sheet is not None:
            check_choice("sheet", sheet, book.sheet_names)
        sheets = (
            book.get_sheet_by_name(name, load_merged_cells=False) for name in (names if sheet is None else [sheet])
        )
        chosen = max(sheets, key=lambda candidate: candidate.height * candidate.width, default=None)
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"It is not a spreadsheet that can be opened ({error}).") from None
    if chosen is None or not chosen.height:
        raise InputError("The sheet is empty.")
    _check_size(chosen.total_height + 1, chosen.total_width + 1)
    rows, buffer = chosen.to_python(skip_empty_area=False, preserve_errors=True), io.StringIO()
    csv.writer(buffer, delimiter="\t", lineterminator="\n").writerows(
        map(_cell_text, row[chosen.start[1] :]) for row in rows
    )
    dates = {str(cell) for row in rows for cell in row if isinstance(cell, datetime.date)}
    others = [name for name in names if name != chosen.name and sheet is None]
    return (
        buffer.getvalue(),
        dates,
        [f"Read the sheet {chosen.name!r}. `sheet` can choose {listing(others)}."] * bool(others),
    )


def _categorical(column: pd.Series, labels: dict[Any, str], ordered: bool) -> pd.Series:
    """The labels of the codes that occur, in the order of the codes."""
    codes, values = pd.factorize(column, sort=True)
    uses = Counter(labels[value] for value in values)
    names = [
        labels[value] if uses[labels[value]] == 1 else f"{labels[value]} ({_cell_text(value)})" for value in values
    ]
    return pd.Series(pd.Categorical.from_codes(codes, names, ordered=ordered), column.index)


def labelled(path: Path, encoding: str | None, catalog: Path | None, marks: Marks) -> pd.DataFrame:
    """The format's own missing codes become gaps, and a column whose every value has a label becomes categorical."""
    library, kind = optional("pyreadstat", "files", "A SAS, SPSS or Stata file"), LABELLED[path.suffix.lower()]
    read, options = (
        getattr(library, f"read_{kind}"),
        {} if encoding is None or kind == "por" else {"encoding": encoding},
    )
    try:
        heading = read(path, metadataonly=True, **options)[1]
        _check_size(heading.number_rows or 0, heading.number_columns)
        frame, meta = read(path, **options)
        formats = {} if catalog is None else library.read_sas7bcat(catalog, **options)[1].value_labels
    except (library.ReadstatError, library.PyreadstatError, UnicodeError) as error:
        raise InputError(
            f"It is damaged, is not a {path.suffix} file, or needs another `encoding` ({error})."
        ) from None
    frame, notes = without_marks(frame, marks), []
    for name, missing in marks.by_column(frame.columns).items():
        labels = meta.variable_value_labels.get(name) or formats.get(meta.variable_to_label.get(name), {})
        gaps = [code for code, label in labels.items() if label in missing or label.lower() in MISSING_MARKS[1:]]
        column = frame[name].mask(frame[name].isin(gaps))
        if not labels and pd.api.types.infer_dtype(column) == "string":
            column = column.str.strip()
        values = column.dropna().unique() if labels else []
        named = {_cell_text(value): labels[value] for value in values if value in labels}
        if named and len(named) == len(values):
            column = _categorical(column, labels, meta.variable_measure.get(name) == "ordinal")
        elif named:
            pairs = listing((f"{value} = {label}" for value, label in named.items()), 5)
            notes.append(
                f"Column {name!r} keeps its codes, as only some have labels: {pairs}. List any gaps in `missing`."
            )
        if column.dtype.kind == "f" and ((column % 1 == 0) & (column.abs() < 1e15)).all():
            column = column.astype(int)
        frame[name] = column
    frame.attrs = {
        "notes": notes,
        "labels": {name: label for name, label in meta.column_names_to_labels.items() if label},
    }
    return frame
