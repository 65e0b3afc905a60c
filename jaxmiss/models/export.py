"""``jm.export``: results and frames as a workbook, a page, CSV, JSON or text."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.report import page
from jaxmiss.report.document import Document
from jaxmiss.report.files import Format, atomic

MOST_OUTLIERS = 20  # for reading; a file of data holds them all


def document_of(result: Any, form: Format) -> Document:
    """A result's own document, with any odds ratios and outliers. For data, the tables have every column and row."""
    if isinstance(result, pd.DataFrame | pd.Series):
        return Document(["Table"], {"Table": pd.DataFrame(result)}, [])
    if not hasattr(result, "_document"):
        raise InputError(f"Cannot export a {type(result).__name__}. Give a result, a pandas frame, or a dict of them.")
    document, as_data = result._document(), form not in (Format.text, Format.html)
    tables = dict(document.tables)
    if as_data and hasattr(result, "tidy"):
        tables = {"Estimates": result.tidy()} | {title: own for title, own in tables.items() if title != "Estimates"}
    if as_data and "Components" in tables:
        tables["Components"] = result.components
    if getattr(getattr(result, "_pooled", result), "_log_odds", False):
        ratios = result.odds_ratios()[["odds_ratio", "conf_low", "conf_high", "p_value"]]
        if as_data:
            names = {"conf_low": "odds_ratio_low", "conf_high": "odds_ratio_high"}
            tables["Estimates"] = tables["Estimates"].join(ratios.drop(columns="p_value").rename(columns=names))
        elif len(ratios):
            tables = {"Estimates": tables["Estimates"], "Odds ratios": ratios} | tables
    if (chance := getattr(result, "outlier_probability", None)) is not None and (chance > 0.5).any():
        likely = chance[chance > 0.5].sort_values(ascending=False, kind="stable")
        shown = likely if as_data else likely.iloc[:MOST_OUTLIERS]
        title = "Likely outliers" + f" ({len(shown)} of {len(likely):,})" * (len(shown) < len(likely))
        tables[title] = shown.rename_axis([name or "row" for name in shown.index.names]).to_frame("outlier_probability")
    return replace(document, tables=tables)


def _part(result: Any, form: Format) -> Document:
    """Among several, a frame needs no heading beside its name."""
    document = document_of(result, form)
    return replace(document, heading=[]) if isinstance(result, pd.DataFrame | pd.Series) else document


def _joined(title: str, documents: dict[str, Document]) -> Document:
    """A page has a section for each. Elsewhere its main table takes its name, and its heading joins the notes."""
    tables, notes = dict[str, pd.DataFrame](), list[str]()
    for name, document in documents.items():
        tables |= {f"{name}: {own}" if j else name: table for j, (own, table) in enumerate(document.tables.items())}
        notes += [f"{name}: {line}" for line in ["; ".join(document.heading), *document.notes] if line]
    sections = {name: document.section() for name, document in documents.items()}
    return Document([title], tables, notes, own_page=lambda: page.render(title, [], sections))


def export(results: Any, path: str | Path) -> None:
    """Write a result, a frame, or a dict of them by title. The ending of `path` chooses the format.

    A workbook (``.xlsx``) has a sheet for each table and one for the notes. ``.html`` adds the plots, ``.csv`` holds
    one table, and there are ``.json`` and ``.txt``. Text stays text, also where it looks like a formula. A file of
    that name is replaced, once the new one is whole.
    """
    form = Format.of(path := Path(path))
    if not isinstance(results, Mapping):
        document = document_of(results, form)
    else:
        document = _joined(path.stem, {str(name): _part(result, form) for name, result in results.items()})
    if form is Format.csv and (not document.tables or (isinstance(results, Mapping) and len(results) > 1)):
        raise InputError("A CSV file holds exactly one table. Export to .xlsx, or each result to its own file.")
    content = document.encoded(form)
    try:
        with atomic(path) as file:
            file.write(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
