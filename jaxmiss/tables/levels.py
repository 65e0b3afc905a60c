"""Columns' levels: putting them in order, and keeping them beside a text file, which cannot hold them."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from jaxmiss.errors import InputError, listing


class Levels(NamedTuple):
    levels: list[str]
    ordered: bool


def in_order(column: pd.Series, levels: Sequence[Any], where: str = "the order") -> pd.Categorical:
    """Levels of a numeric column may be given as text, as on a command line."""
    if isinstance(levels, str) or len(set(levels)) < max(2, len(levels)):
        raise InputError(
            f"The order of {column.name!r} must be a list of two or more different levels, not {levels!r}."
        )
    if column.dtype.kind in "fiu":
        column, levels = column.convert_dtypes(), pd.to_numeric(pd.Series(levels), errors="coerce").dropna().tolist()
    codes = pd.Index(levels, dtype=object).get_indexer(column.astype(object))
    if len(unknown := column[(codes < 0) & column.notna().to_numpy()].unique()):
        raise InputError(
            f"Column {column.name!r} also holds {listing(unknown.tolist())}. Add it to {where}, or to `missing`."
        )
    return pd.Categorical.from_codes(codes, levels, ordered=True)


def companion(path: Path) -> Path:
    return path.with_name(f"{path.name}.levels.json")


def encoded(frame: pd.DataFrame, written: Callable[[str], str]) -> bytes:
    """The contents of a `companion`, or nothing if no column needs one. `written` spells text as the table does."""
    content = {
        written(str(name)): Levels([written(str(v)) for v in column.cat.categories], column.cat.ordered)._asdict()
        for name, column in frame.select_dtypes("category").items()
        if len(column.cat.categories) > 1
    }
    return json.dumps(content, indent=1, ensure_ascii=False).encode() if content else b""


def stored(path: Path) -> dict[str, Levels]:
    """Those in the `companion` of `path`, if it has one."""
    if not (file := companion(path)).is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
        return {name: Levels(list(map(str, own["levels"])), bool(own["ordered"])) for name, own in content.items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{file.name}, which gives its levels, is damaged. Mend or delete it.") from None
