"""A result made of tables, notes and figures, as text, CSV, JSON, HTML or a workbook."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report import page, spreadsheet, text, workbook
from jaxmiss.report.files import Format


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    """With the index as columns, unless it only counts the rows."""
    if text.only_counts(table.index):
        return table.reset_index(drop=True)
    names = [name or table.columns.name or "row" for name in table.index.names]
    return table.reset_index(allow_duplicates=True, names=names)


def _plain(value: Any) -> Any:
    """`value` in JSON's types, which have no NaN or infinity."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    value = value.item() if isinstance(value, np.generic) else value
    if pd.isna(value) or value in (np.inf, -np.inf):
        return None
    return value if isinstance(value, bool | int | float) else str(value)


@dataclass(frozen=True, eq=False)
class Document:
    """The first line of `heading` is the title, and the first of `tables` the main one. `facts` go into JSON."""

    heading: Sequence[str]
    tables: dict[str, pd.DataFrame]
    notes: Sequence[str]
    facts: dict[str, Any] = field(default_factory=dict)
    figures: Sequence[Callable[..., Any]] = ()
    own_page: Callable[[], str] | None = None  # in place of the usual one

    def _parts(self, render: Callable[[Sequence[str], pd.DataFrame | None, Sequence[str]], str]) -> list[str]:
        if not self.tables:
            return [render(self.heading, None, self.notes)]
        last = len(self.tables) - 1
        return [
            render([title] if j else self.heading, table, self.notes if j == last else ())
            for j, (title, table) in enumerate(self.tables.items())
        ]

    def text(self) -> str:
        return "\n\n".join(self._parts(text.as_text))

    def fragment(self) -> str:
        """For a notebook."""
        return "".join(self._parts(text.as_html))

    def csv(self) -> str:
        """The main table alone."""
        return spreadsheet.as_csv(_flat(next(iter(self.tables.values()))))

    def json(self) -> str:
        tables = {
            title.lower().replace(" ", "_"): _flat(table).to_dict("records") for title, table in self.tables.items()
        }
        content = {"title": self.heading[0], **self.facts, **tables, "notes": list(self.notes)}
        return json.dumps(_plain(content), indent=1, ensure_ascii=False)

    def html(self) -> str:
        """The main table comes first, then the notes and the plots, then the other tables."""
        if self.own_page:
            return self.own_page()
        tables: list[tuple[str, Any]] = [(title, [_flat(table)]) for title, table in self.tables.items() if len(table)]
        middle = [("Notes", [list(self.notes)] * bool(self.notes)), ("Plots", self.figures)]
        sections: dict[str, Any] = {}
        for title, parts in [*tables[:1], *middle, *tables[1:]]:
            if parts:
                sections.setdefault(title, []).extend(parts)
        return page.render(self.heading[0], self.heading[1:], sections)

    def section(self) -> list[page.Part]:
        """In the same order, as one section of a longer page."""
        tables = [(title, _flat(table)) for title, table in self.tables.items() if len(table)]
        main, others = [table for _, table in tables[:1]], [part for titled in tables[1:] for part in titled]
        return [*self.heading, *main, *[list(self.notes)] * bool(self.notes), *self.figures, *others]

    def xlsx(self) -> bytes:
        """A sheet for each table, and one for the heading and the notes."""
        about = pd.DataFrame({self.heading[0]: [*self.heading[1:], *self.notes]})
        return workbook.as_xlsx([*((title, _flat(table)) for title, table in self.tables.items()), ("Notes", about)])

    def encoded(self, form: Format) -> bytes:
        """The contents of a file in that format."""
        content = getattr(self, form)()
        return content if isinstance(content, bytes) else content.rstrip("\n").encode() + b"\n"
