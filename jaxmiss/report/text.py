"""Tables as text and as HTML fragments."""

from collections.abc import Iterable
from html import escape
from typing import Any

import pandas as pd

# A terminal would obey these.
_CONTROLS = {code: "?" for code in [*range(32), *range(127, 160)] if code != ord("\n")}


def number(value: Any) -> str:
    """A number to four significant digits, and blank if there is none."""
    if pd.isna(value):
        return ""
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _unnamed(table: pd.DataFrame) -> pd.DataFrame:
    return table.rename_axis([None] * table.index.nlevels)


def as_text(heading: Iterable[str], table: pd.DataFrame | None, notes: Iterable[str]) -> str:
    """A heading, a table and notes, for a terminal."""
    lines, remarks = list(heading), [f"Note: {note}" for note in notes]
    if table is not None:
        with pd.option_context("display.unicode.east_asian_width", True):
            lines += ["", _unnamed(table).to_string(float_format=number, na_rep=""), *[""] * bool(remarks)]
    return "\n".join(lines + remarks).translate(_CONTROLS)


def as_html(heading: Iterable[str], table: pd.DataFrame | None, notes: Iterable[str]) -> str:
    """A heading, a table and notes, for a notebook."""
    top = "<br>".join(escape(line) for line in heading)
    remarks = "".join(f"<li>{escape(note)}</li>" for note in notes)
    body = "" if table is None else _unnamed(table).to_html(float_format=number, na_rep="", escape=True, border=0)
    return f"<div><p>{top}</p>{body}<ul>{remarks}</ul></div>"


class Summary(str):
    """Text that shows as it prints, at a prompt too."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)
