"""A fit as the command line shows it."""

from typing import Any

from jaxmiss.models.bayes.result import BayesFit
from jaxmiss.models.regression.result import LogisticFit
from jaxmiss.models.side_by_side import Comparison
from jaxmiss.report.document import Document


def of_fit(result: Any, file_notes: list[str], full: bool) -> Document:
    """A fit or a comparison. A `full` table has every column of ``tidy()``, and the odds ratios among them."""
    main = result.fits["imputed"] if isinstance(result, Comparison) else result
    tables = {"Estimates": result.tidy() if full else result._table()}
    if isinstance(main, LogisticFit) or getattr(main, "_log_odds", False):
        ratios = result.odds_ratios()[["odds_ratio", "conf_low", "conf_high", "p_value"]]
        if full:
            names = {"conf_low": "odds_ratio_low", "conf_high": "odds_ratio_high"}
            tables["Estimates"] = tables["Estimates"].join(ratios.drop(columns="p_value").rename(columns=names))
        elif len(ratios):
            tables["Odds ratios"] = ratios
    if main is result:
        for table in result._more_tables():
            kind = "component" if table.index.name == "term" else table.index.name or "further term"
            tables[f"{kind}s".capitalize()] = table
    if full and isinstance(result, BayesFit):
        tables["Components"] = result.components
    facts = {"status": main.status} | {
        name.lower().replace(" ", "_").replace("-", "_"): v for name, v in main._facts().items()
    }
    return Document(result._heading(), tables, [*result.notes, *file_notes], facts, [result.plot])
