"""A study's report: one HTML file that needs no other."""

import json
from collections.abc import Callable
from pathlib import PurePath
from typing import Any

import pandas as pd

from jaxmiss.report import page, study_plots, text
from jaxmiss.report.study_view import StudyView

FACETS_PER_FIGURE, MOST_FACETS = 4, 12
ZIPS_PER_FIGURE, MOST_ZIPS = 12, 24
MOST_TABLE_ROWS = 10_000
SHOWN = ["bias", "empirical_se", "model_se", "rmse", "coverage", "power", "relative_error", "accuracy", "test_accuracy"]


def _image(draw: Callable[..., Any], *arguments: Any) -> str:
    from matplotlib.figure import Figure

    return page.image(lambda: draw(Figure(), *arguments))


def _measures_table(view: StudyView, rows: pd.DataFrame) -> dict[str, Any]:
    labels = [*view.scenarios.columns, "method"]
    shown = [name for name in SHOWN if name in rows]

    def cells(row: dict[str, Any]) -> list[str]:
        measures = ["" if pd.isna(row[name]) else f"{row[name]:.3g} ({row[name + '_mcse']:.1g})" for name in shown]
        return [
            *(str(row[name]) for name in labels),
            text.number(row["truth"]),
            row["n_ok"],
            row["n_failed"],
            *measures,
        ]

    return {
        "header": [*labels, "truth", "scored", "failed", *shown],
        "rows": map(cells, rows.to_dict("records")),
    }


def _groups(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


def render(view: StudyView) -> str:
    """The page."""
    facets, scenarios = view.facets(), list(view.scenarios.index[:MOST_ZIPS])
    intervals = {index: view.intervals(index, view.featured) for index in scenarios}
    sections = [
        {
            "term": term,
            "curves": [
                _image(study_plots.curves, view, term, group)
                for group in _groups(facets[:MOST_FACETS], FACETS_PER_FIGURE)
            ],
            "zips": [
                _image(study_plots.zips, view, term, {index: intervals[index] for index in group})
                for group in _groups(scenarios, ZIPS_PER_FIGURE)
            ],
        }
        for term in view.featured
    ]
    shown = view.summary
    if len(shown) > MOST_TABLE_ROWS:
        shown = shown[shown["term"].isin(view.featured)].iloc[:MOST_TABLE_ROWS]
    config = json.loads(json.dumps(view.config))
    if config["data"].get("path"):  # a report gets passed on, and the author's folders are nobody's business
        config["data"]["path"] = PurePath(config["data"]["path"]).name
    failures, designs = view.failures(), view.record["designs"]
    return page.render_template(
        "study_page.html",
        view=view,
        config=config,
        config_text=json.dumps(config, indent=2, ensure_ascii=False),
        design={key: value for key, value in designs[0].items() if all(other[key] == value for other in designs)},
        sections=sections,
        cut_plots=len(facets) > MOST_FACETS or len(view.scenarios) > MOST_ZIPS,
        cut_tables=len(shown) < len(view.summary),
        failures={
            "header": [name.removeprefix("n_") for name in failures],
            "rows": failures.to_numpy().tolist()[:MOST_TABLE_ROWS],
        },
        timing={
            "header": [*view.scenarios.columns, "method", "ms"],
            "rows": [
                [*row[:-1], text.number(1000 * row[-1])] for row in view.timing().to_numpy().tolist()[:MOST_TABLE_ROWS]
            ],
        },
        tables={term: _measures_table(view, rows) for term, rows in shown.groupby("term", sort=False)},
    )
