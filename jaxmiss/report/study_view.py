"""A study's summary arranged for display: one grid key along the axis, and the others as facets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report import text

MOST_FACETS = 24


def settings_label(settings: dict[str, Any]) -> str:
    """Grid values in words, such as ``mar, rate 0.3``."""
    named = {key.partition(".")[2]: value for key, value in settings.items()}
    return ", ".join(
        str(value).upper().replace("NI", "NI-") if key == "mechanism" else f"{key} {value}"
        for key, value in named.items()
    )


@dataclass(frozen=True, eq=False)
class StudyView:
    record: dict[str, Any]
    summary: pd.DataFrame
    timing: Callable[[], pd.DataFrame]  # opens every chunk, and only the report needs it
    scenarios: pd.DataFrame
    intervals: Callable[[int, list[str]], pd.DataFrame]
    complete: bool

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @property
    def featured(self) -> list[str]:
        return self.config["report"]["terms"]

    @property
    def methods(self) -> list[str]:
        return [method["label"] for method in self.config["methods"]]

    @property
    def level(self) -> float:
        return self.config["analysis"]["level"]

    @property
    def caveats(self) -> list[str]:
        return [] if self.complete else ["The study is unfinished: these are the replicates done so far."]

    @cached_property
    def axis(self) -> str | None:
        """The missing rate if it varies; otherwise the last numeric key, or the last key."""
        keys = list(self.scenarios.columns)
        numeric = [key for key in keys if self.scenarios[key].dtype.kind in "if"]
        varies = [key for key in keys if self.scenarios[key].nunique() > 1]
        return max(reversed(keys), key=lambda k: (k in varies, k == "missing.rate", k in numeric), default=None)

    def title(self, term: str) -> str:
        """A term in words, where its name alone would not say what it is."""
        design = self.record["designs"][0]
        return f"Coefficient of {term} for {design['response']}" if term in design["predictors"] else term

    def facets(self) -> list[dict[str, Any]]:
        """Each combination of the other keys' values."""
        others = self.scenarios.drop(columns=self.axis or [])
        return others.drop_duplicates().to_dict("records") if others.shape[1] else [{}]

    def rows(self, term: str, facet: dict[str, Any]) -> pd.DataFrame:
        rows = self.summary[self.summary["term"] == term]
        return rows[np.all([rows[key] == value for key, value in facet.items()], axis=0)] if facet else rows

    def failures(self) -> pd.DataFrame:
        """Per scenario and method, the most replicates with each status other than ok over the terms."""
        counts = ["n_failed", "n_not_converged", "n_not_identified", "n_unreliable", "n_boundary"]
        table = self.summary.groupby([*self.scenarios.columns, "method"], sort=False)[counts].max()
        return table[table.any(axis=1)].reset_index()

    def text_table(self, term: str) -> str:
        """Bias and coverage of `term`: a line per facet and method, and a column per value on the axis."""
        everywhere, facets = self.rows(term, {}), self.facets()
        error = everywhere["bias_mcse"].median()
        digits = int(np.clip(np.ceil(-np.log10(error)), 0, 12)) if error > 0 else 3
        blocks = []
        for facet in facets[:MOST_FACETS]:
            lines: dict[str, dict[str, str]] = {}
            for row in self.rows(term, facet).to_dict("records"):
                form = f".{digits}f" if abs(row["bias"]) < 1e9 else ".3g"
                cell = format(round(row["bias"], digits) + 0.0, form) if row["n_ok"] else "failed"
                cell += "" if np.isnan(row["coverage"]) else f" {row['coverage']:4.0%}"
                cell += f" [{row['n_failed']}]" if row["n_failed"] else ""
                column = settings_label({self.axis: row[self.axis]}) if self.axis else "bias, coverage"
                lines.setdefault(row["method"], {})[column] = cell
            if lines:
                table = pd.DataFrame.from_dict(lines, orient="index").rename_axis(columns=settings_label(facet))
                blocks.append(text.aligned(table, col_space=14, line_width=120))
        truth = f" (true value {everywhere['truth'].iloc[0]:.4g})" if everywhere["truth"].nunique() == 1 else ""
        counts = everywhere["n_ok"] + everywhere["n_failed"]
        done = " to ".join(dict.fromkeys([f"{counts.min():,}", f"{counts.max():,}"]))
        interval = f"the {100 * self.level:.4g}% interval"
        heading = f"{self.title(term)}{truth}: bias and coverage of {interval}, {done} replicates"
        footer = [f"The typical Monte Carlo error of a bias is {error:.2g}."] if error > 0 else []
        footer += ["[k] counts the replicates that failed, and are left out."] if everywhere["n_failed"].any() else []
        footer += [f"Only the first {MOST_FACETS} of {len(facets)} blocks are shown."] * (len(facets) > MOST_FACETS)
        return text.printable("\n\n".join([heading, *blocks, "\n".join(footer + self.caveats)]).rstrip())
