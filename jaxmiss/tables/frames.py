"""Users' tables as pandas frames, and their numeric columns as padded arrays."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, listing

MAX_CELLS = 200_000_000
FEW_LEVELS = 30
_BELOW_LIMIT = r"(?i)[<>≤≥]=? ?[0-9.,]+|n\.?d\.?|<? ?(?:blq|bql|bdl|l?lo[dq])"  # a laboratory's marks
LARGEST = 1e60  # fourth powers of the values must stay within float64

Kind = Literal["number", "category", "other"]
Columns = Hashable | Iterable[Hashable] | None


class Picked:
    """Some columns in place of their frame, whose every lookup builds a Series: a third of a small fit's time."""

    def __init__(self, columns: dict[str, pd.Series], index: pd.Index) -> None:
        self.columns, self.index = columns, index

    def __getitem__(self, name: str) -> pd.Series:
        return self.columns[name]

    def __len__(self) -> int:
        return len(self.index)


def as_frame(data: Any) -> pd.DataFrame:
    """A pandas, Polars or Arrow table, a series, a dict of columns or an array as a pandas frame."""
    if isinstance(data, pd.DataFrame):
        frame = data
    elif isinstance(data, pd.Series):
        frame = data.to_frame("x1" if data.name is None else data.name)
    elif isinstance(data, Mapping | list | tuple) or (hasattr(data, "ndim") and hasattr(data, "__array__")):
        try:
            frame = pd.DataFrame(data if isinstance(data, Mapping | list | tuple) else np.asanyarray(data))
        except ValueError as error:
            raise InputError(f"The data do not form a table: {error}") from None
        if isinstance(frame.columns, pd.RangeIndex):
            frame.columns = [f"x{j + 1}" for j in range(frame.shape[1])]
    else:
        import narwhals

        wrapped = narwhals.from_native(data, eager_only=True, allow_series=True, pass_through=True)
        if wrapped is data:
            hint = " Read a file with jm.read_table." if isinstance(data, str) or hasattr(data, "stem") else ""
            if isinstance(data, str) and "~" in data[1:]:
                hint = " A model that takes a formula takes it first, and then the table."
            raise InputError(f"Expected a pandas, Polars or Arrow table, not {type(data).__name__}.{hint}")
        return as_frame(wrapped.to_pandas())
    if not frame.columns.is_unique:
        raise InputError(f"Columns {listing(frame.columns[frame.columns.duplicated()])} appear twice. Rename them.")
    if 0 in frame.shape:
        raise InputError(f"The table is empty: it has no {'columns' if len(frame) else 'rows'}.")
    return frame


def with_text_names(data: Any) -> pd.DataFrame:
    """`as_frame`, with the columns named as a formula names them."""
    frame = as_frame(data)
    return frame if frame.columns.inferred_type == "string" else as_frame(frame.rename(columns=str))


def select(available: Iterable[Hashable], columns: Columns, what: str = "column") -> list[Hashable]:
    """The names `columns` (one or several; None for all), checked against those `available`."""
    available = list(available)
    if columns is None:
        return available
    names = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else list(columns)
    for name in names:
        if not isinstance(name, Hashable) or name not in available:
            check_choice(what, name, available)
    if len(set(names)) < len(names) or not names:
        raise InputError(f"List at least one {what}, and each only once: got {names!r}.")
    return names


def stray_text(column: pd.Series) -> pd.Series:
    """The cells that are not numbers in a column of text that is mostly numbers. Otherwise nothing."""
    cells = column.dropna()
    codes, distinct = pd.factorize(cells)
    distinct = pd.Series(distinct.astype(str), dtype=object)
    is_number = pd.to_numeric(distinct, errors="coerce").notna().to_numpy()
    measured = is_number | (is_number.any() and distinct.str.fullmatch(_BELOW_LIMIT).to_numpy(bool))
    mostly = measured[codes].sum() * 2 > len(cells) or measured.sum() * 2 > len(distinct)
    return cells[~is_number[codes] & mostly]


def kind(column: pd.Series) -> Kind:
    """Whether a column holds numbers, a few categories, or neither (identifiers, free text, dates)."""
    inferred = pd.api.types.infer_dtype(column, skipna=True)
    if inferred in ("integer", "floating", "mixed-integer-float", "decimal") or column.isna().all():
        return "number"
    if inferred in ("string", "mixed", "mixed-integer"):
        stray = stray_text(column.astype(str).where(column.notna()))
        if len(stray):
            row = stray.index[:1].tolist()[0]
            raise InputError(
                f"Column {column.name!r} is mostly numbers, but row {row!r} holds {stray.iloc[0]!r}. "
                "Replace such cells by a number or NaN, or make the column categorical."
            )
    if inferred in ("string", "boolean", "categorical"):
        levels = column.nunique()
        if levels <= 2 or levels <= column.count() / (2 if levels <= FEW_LEVELS or inferred == "categorical" else 4):
            return "category"
    return "other"


def numbers(frame: pd.DataFrame, names: list[Hashable], remedy: str = "") -> np.ndarray:
    """The columns `names` as float64 (n, p), with NaN in the gaps. Booleans count as 0 and 1."""
    if len(frame) * len(names) > MAX_CELLS:
        raise InputError(f"The table has {len(frame) * len(names):,} cells; the limit is {MAX_CELLS:,}.")
    values = np.empty((len(names), len(frame)))
    for row, name in zip(values, names, strict=True):
        column = frame[name]
        if column.dtype.kind in "fiub":
            row[:] = column.to_numpy(float, na_value=np.nan)
        elif kind(column) == "number" or pd.api.types.infer_dtype(column, skipna=True) == "boolean":
            row[:] = column.astype(object).where(column.notna(), np.nan).to_numpy(float)
        else:
            raise InputError(
                f"Column {name!r} is not numeric (it holds {column.dropna().iloc[:1].tolist()[0]!r}). "
                f"Convert it to numbers{remedy}."
            )
        size = max(np.fmax.reduce(row), -np.fmin.reduce(row))
        if np.isinf(size):
            label = frame.index[np.isinf(row)][:1].tolist()[0]
            raise InputError(f"Column {name!r} is infinite in row {label!r}. Use NaN for a missing value.")
        if size > LARGEST or 0 < size < 1 / LARGEST:
            raise InputError(f"Column {name!r} has values of size {size:.0e}. Rescale it to within 1e-60 to 1e60.")
    return values.T


def level_codes(column: pd.Series) -> tuple[np.ndarray, int]:
    """Codes of the levels that occur, in their declared or sorted order (-1 in gaps), and their number."""
    codes, levels = pd.factorize(column, sort=True)
    return codes, len(levels)


def codes_among(column: pd.Series, levels: Iterable[Any]) -> tuple[np.ndarray, list[Any]]:
    """Each value's place among `levels`, NaN for a gap or another value; and those other values."""
    (codes, found), known = pd.factorize(column.array), {level: j for j, level in enumerate(levels)}
    places = np.array([*(known.get(level, np.nan) for level in found.tolist()), np.nan])
    return places[codes], [level for level in found.tolist() if level not in known]


def with_numbers(column: pd.Series, rows: np.ndarray, numbers: Any, whole: bool = False) -> Any:
    """`column` with `numbers` in the `rows` marked. It keeps its dtype if that can hold them, as integers can if they
    are all `whole`.
    """
    dtype = column.dtype
    if not (dtype.kind == "f" or dtype == np.dtype(object) or (dtype.kind in "iub" and whole)):
        if dtype.kind in "iu" and (column.abs() >= 2**53).any():
            raise InputError(f"Column {column.name!r} has integers too large for floats. Leave it out with `columns`.")
        column = column.astype("Float64" if dtype.kind in "iub" else float)
    result = column.array.copy()
    result[rows] = pd.Series(np.broadcast_to(numbers, rows.sum())).astype(column.dtype).array
    return result


def predictors(
    frame: pd.DataFrame, names: list[Hashable], limit: int, like: pd.DataFrame | None = None
) -> tuple[np.ndarray, list[Hashable]]:
    """Numbers as they are and categories as indicators, NaN in the gaps, with the name behind each column.

    With `like`, the categories and their levels are that frame's, and any other level is a gap.
    """
    like = frame if like is None else like
    levels = {name: pd.factorize(like[name], sort=True)[1].tolist() for name in names if kind(like[name]) == "category"}
    widths = {name: max(1, len(levels[name]) - 1) if name in levels else 1 for name in names}
    if sum(widths.values()) > limit:
        widest = max(widths, key=widths.__getitem__)
        cause = f", of which {widest!r} makes {widths[widest]} with its levels" if widths[widest] > 1 else ""
        raise InputError(f"The model has {sum(widths.values())} columns{cause}; the limit is {limit}. Choose fewer.")
    parts = [np.empty((len(frame), 0))]
    for name in names:
        if name in levels:
            codes = codes_among(frame[name], levels[name])[0][:, None]
            parts.append(np.where(np.isnan(codes), np.nan, codes == 1 + np.arange(widths[name])))
        else:
            parts.append(numbers(frame, [name]))
    return np.hstack(parts), [name for name in names for _ in range(widths[name])]


def bucket(n: int) -> int:
    """The padded length for n rows. Tables of nearly equal length share one, and with it their compiled code."""
    step = 1 << max(8, n.bit_length() - (3 if n < 1 << 14 else 4))
    return max(1, -(-n // step)) * step


def pad_rows(values: np.ndarray, fill: Any = np.nan) -> np.ndarray:
    """`values` extended to `bucket` rows, in C order."""
    padded = np.empty((bucket(len(values)), *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    padded[len(values) :] = fill
    return padded


def repeat_last(values: np.ndarray) -> np.ndarray:
    """`values` extended to `bucket` rows along their last axis by copies of the last, which suits any formula."""
    n = values.shape[-1]
    return values.take(np.arange(bucket(n)), -1, mode="clip")
