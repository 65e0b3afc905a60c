"""A fit as the command line shows it."""

from dataclasses import replace
from typing import Any

from jaxmiss.models.bayes.result import BayesFit
from jaxmiss.models.side_by_side import Comparison
from jaxmiss.report.document import Document


def of_fit(result: Any, file_notes: list[str], full: bool) -> Document:
    """A fit or a comparison. A `full` table has every column of ``tidy()``, and the odds ratios among them."""
    document = result._document()
    tables = document.tables | ({"Estimates": result.tidy()} if full else {})
    if getattr(result._pooled if isinstance(result, Comparison) else result, "_log_odds", False):
        ratios = result.odds_ratios()[["odds_ratio", "conf_low", "conf_high", "p_value"]]
        if full:
            names = {"conf_low": "odds_ratio_low", "conf_high": "odds_ratio_high"}
            tables["Estimates"] = tables["Estimates"].join(ratios.drop(columns="p_value").rename(columns=names))
        elif len(ratios):
            tables = {"Estimates": tables["Estimates"], "Odds ratios": ratios} | tables
    if full and isinstance(result, BayesFit):
        tables["Components"] = result.components
    return replace(document, tables=tables, notes=[*result.notes, *file_notes])
