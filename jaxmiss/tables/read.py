"""``jm.read_table``."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmiss.errors import InputError, check_choice, check_integer, listing
from jaxmiss.tables import delimited, levels, typed_files
from jaxmiss.tables.cells import Marks
from jaxmiss.tables.column_types import code_notes, shown_type
from jaxmiss.tables.frames import as_frame, select
from jaxmiss.tables.typed_files import LABELLED, MAX_BYTES, PARQUET, SPREADSHEETS

ENCODING = "utf-8-sig"
MOST_NAMED = 30  # of each type, in the note


def _refuse_other_options(given: dict[str, Any], *usable: str) -> None:
    if unusable := [name for name, value in given.items() if value is not None and name not in usable]:
        raise InputError(f"The options {listing(unusable)} do not apply to this format.")


def _read(path: Path, given: dict[str, Any], missing: Marks, text: Iterable[str], levelled: list[Any]) -> pd.DataFrame:
    suffix = path.suffix.lower()
    if suffix in SPREADSHEETS:
        _refuse_other_options(given, "sheet", "skip", "decimal")
        content, dates, notes = typed_files.sheet_text(path, given["sheet"])
        frame = delimited.parse(content, "\t", given["skip"], given["decimal"], missing, text, levelled)
        for name, column in frame.select_dtypes("string").items():
            if name not in text and column.notna().any() and column.dropna().isin(dates).all():
                frame[name] = pd.to_datetime(column, format="ISO8601")
        frame.attrs["notes"] = notes + frame.attrs["notes"]
        return frame
    if suffix in PARQUET:
        _refuse_other_options(given)
        frame = typed_files.without_marks(as_frame(typed_files.parquet(path)), missing)
        frame.attrs["notes"] = []
    elif suffix in LABELLED:
        _refuse_other_options(given, "encoding", *["catalog"] * (suffix in (".sas7bdat", ".xpt")))
        frame = as_frame(typed_files.labelled(path, given["encoding"], given["catalog"], missing))
    else:
        _refuse_other_options(given, "separator", "decimal", "encoding", "skip")
        content = path.read_text(given["encoding"] or ENCODING).removeprefix("\N{BYTE ORDER MARK}")
        return delimited.parse(content, given["separator"], given["skip"], given["decimal"], missing, text, levelled)
    for name in select(frame.columns, text) if text else []:
        frame[name] = frame[name].convert_dtypes().astype("string")
    return frame


def _restore_levels(frame: pd.DataFrame, kept: dict[str, levels.Levels], source: str) -> None:
    names = [name for name in kept if name in frame]
    for name in names:
        frame[name] = levels.in_order(frame[name], kept[name].levels, source)
        frame[name] = frame[name] if kept[name].ordered else frame[name].cat.as_unordered()
    frame.attrs["notes"] += [f"Took the levels of {listing(names)} from {source}."] * bool(names)


def _spelling_notes(frame: pd.DataFrame, types: dict[Any, str]) -> list[str]:
    notes = []
    for name in (
        name for name, held in types.items() if held in ("binary", "category") and frame[name].dtype.kind == "O"
    ):
        levels = pd.Series(frame[name].dropna().unique()).astype(str)
        if len(alike := levels[levels.str.normalize("NFKC").str.casefold().str.rstrip(".").duplicated(keep=False)]):
            notes.append(f"Column {name!r} has levels that differ only in spelling: {listing(alike)}.")
    return notes


def read_table(
    path: str | Path,
    *,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str = ENCODING,
    skip: int | None = None,
    missing: Iterable[str | float] | Mapping[str | None, Any] = (),
    text: Iterable[str] = (),
    categories: Iterable[str] = (),
    ordered: Mapping[str, Sequence[Any]] | None = None,
    sheet: str | None = None,
    catalog: str | Path | None = None,
) -> pd.DataFrame:
    """Read a file into a pandas frame: by its ending Parquet, Excel, SAS, SPSS or Stata, and otherwise CSV or TSV.

    The separator, the decimal mark and title rows above the header are recognised; where the file is ambiguous,
    the error names the option that settles it. `skip` is the number of lines above the header. Empty cells, ``NA``,
    ``NaN``, ``N/A`` and a lone dot are missing, and `missing` adds other marks, such as -99. As a dict it gives
    each column its own, with those for every column under None.

    Columns of numbers become numeric unless listed in `text` or `categories`. `ordered` gives columns' levels from
    low to high. `sheet` names a workbook's sheet (default: the largest), and `catalog` is a SAS file of labels.
    ``frame.attrs["notes"]`` says what was skipped and which type each column has.
    """
    path = Path(path)
    if decimal is not None:
        check_choice("decimal mark", decimal, (".", ","))
    if separator is not None and (not isinstance(separator, str) or len(separator) != 1):
        raise InputError(f"separator must be one character, not {separator!r}.")
    if skip is not None:
        check_integer("skip", skip, 0, delimited.SAMPLE_ROWS // 2)
    if not isinstance(ordered := ordered or {}, Mapping):
        raise InputError(f"ordered must be a dict such as {{'pain': ['none', 'mild', 'severe']}}, not {ordered!r}.")
    categories, text = ([names] if isinstance(names, str) else list(names or ()) for names in (categories, text))
    given = {"separator": separator, "decimal": decimal, "skip": skip, "sheet": sheet, "catalog": catalog}
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"It is larger than the limit of {MAX_BYTES:,} bytes.")
        given["encoding"] = None if encoding == ENCODING else encoding
        kept = {name: own for name, own in levels.stored(path).items() if name not in [*categories, *ordered, *text]}
        frame = _read(path, given, Marks.of(missing), text, [*categories, *ordered, *kept])
        _restore_levels(frame, kept, levels.companion(path).name)
    except UnicodeError:
        raise InputError(
            f"{path} is not text in the encoding {encoding!r}. Save it as UTF-8 CSV, or give `encoding`, such as "
            "'cp1252', 'cp932' or 'utf-16'."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except InputError as error:
        error.args = (f"Cannot read {path}: {error}",)
        raise
    except (LookupError, csv.Error) as error:
        raise InputError(f"Cannot read {path}: {error}") from None
    for name in select(frame.columns, categories) if categories else []:
        frame[name] = frame[name].convert_dtypes().astype("category")
    for name, order in ordered.items():
        frame[name] = levels.in_order(frame[select(frame.columns, name)[0]], order)
    attrs, frame.attrs = frame.attrs, {}  # pandas would copy them with every column
    types, by_type = {name: shown_type(frame[name]) for name in frame}, dict[str, list[Any]]()
    for name, held in types.items():
        by_type.setdefault(held, []).append(name)
    shown = "; ".join(f"{held}: {listing(names, MOST_NAMED)}" for held, names in by_type.items())
    doubts = [*_spelling_notes(frame, types), *code_notes(frame, types)]
    frame.attrs = attrs | {"notes": [*attrs["notes"], *doubts, f"Column types. {shown}."]}
    return frame
