"""Tables as text and as HTML fragments."""

from collections.abc import Iterable
from html import escape
from typing import Any

import pandas as pd

# A terminal would obey these, and SVG forbids them.
_CONTROLS = {code: "?" for code in [*range(32), *range(127, 160)] if code != ord("\n")}


def number(value: Any) -> str:
    """A number to four significant digits, and blank if there is none."""
    if pd.isna(value):
        return ""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def aligned(table: pd.DataFrame, **options: Any) -> str:
    """`table` in columns, which wide characters do not shift."""
    with pd.option_context("display.unicode.east_asian_width", True):
        return table.to_string(float_format=number, na_rep="", **options)


def only_counts(index: pd.Index) -> bool:
    return isinstance(index, pd.RangeIndex) and index.name is None


def _unnamed(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename_axis([None] * table.index.nlevels)


def as_text(heading: Iterable[str], table: pd.DataFrame | None, notes: Iterable[str]) -> str:
    """A heading, a table and notes, for a terminal."""
    lines, remarks = list(heading), [f"Note: {note}" for note in notes]
    if table is not None:
        lines += ["", aligned(_unnamed(table), index=not only_counts(table.index)), *[""] * bool(remarks)]
    return printable("\n".join(lines + remarks))


def as_html(heading: Iterable[str], table: pd.DataFrame | None, notes: Iterable[str]) -> str:
    """A heading, a table and notes, for a notebook, which must not typeset a name with dollar signs."""
    top = "<br>".join(escape(line) for line in heading)
    remarks = "".join(f"<li>{escape(note)}</li>" for note in notes)
    body = "" if table is None else _unnamed(table).to_html(float_format=number, na_rep="", escape=True, border=0)
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{top}</p>{body}<ul>{remarks}</ul></div>'


class Summary(str):
    """Text that shows as it prints, at a prompt too."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
