"""A result made of tables, notes and figures, as text, CSV, JSON or HTML."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report import page, spreadsheet, text


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    return table.reset_index(allow_duplicates=True)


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
        def content(table: pd.DataFrame) -> dict[str, Any]:
            rows = _flat(table).astype(object).itertuples(index=False)
            return {
                "header": list(_flat(table)),
                "rows": [[text.number(v) if isinstance(v, float) else v for v in row] for row in rows],
            }

        tables = {title: content(table) for title, table in self.tables.items()}
        return page.render_template("document.html", document=self, tables=tables, images=map(page.image, self.figures))
