"""A study's report: one HTML file that needs no other."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import PurePath
from typing import Any

import pandas as pd

from jaxmiss.errors import counted
from jaxmiss.report import page, study_plots
from jaxmiss.report.page import Folded, Part
from jaxmiss.report.study_view import StudyView

FACETS_PER_FIGURE, MOST_FACETS = 4, 12
ZIPS_PER_FIGURE, MOST_ZIPS = 12, 24
MOST_TABLE_ROWS = 10_000
SHOWN = ["bias", "empirical_se", "model_se", "rmse", "coverage", "power", "relative_error", "accuracy", "test_accuracy"]


def _listed(values: Any) -> str:
    return ", ".join(map(str, values))


def _outline(view: StudyView, config: dict[str, Any]) -> dict[str, str]:
    """What all scenarios share, and the grid."""
    designs, data, missing, count = view.record["designs"], config["data"], config["missing"], len(view.scenarios)
    design = {key: value for key, value in designs[0].items() if all(other[key] == value for other in designs)}

    def stated(*parts: tuple[str, Any]) -> str:
        return "; ".join(form.format(_listed(v) if isinstance(v, list) else v) for form, v in parts if v)

    model = data.get("function") or data.get("path") or data.get("model")
    gaps = ("{}", design.get("amputed")), ("{}", missing.get("mechanism", "").upper()), ("rate {}", missing.get("rate"))
    lines = {
        "Size": f"{counted(count, 'scenario')} of {config['replicates']:,} replicates, seed {config['seed']}",
        "Data": stated(("{}", model), ("n = {}", data.get("n")), ("columns {}", data.get("columns"))),
        "Gaps in": "" if missing.get("rate") == 0 else stated(*gaps),
        "Regression": design.get("predictors") and f"{design.get('response')} on {_listed(design['predictors'])}",
        **{key: _listed(values) for key, values in config["grid"].items()},
        "Methods": _listed(view.methods),
    }
    return {name: line for name, line in lines.items() if line}


def _plots(view: StudyView) -> dict[str, list[Part]]:
    from matplotlib.figure import Figure

    def draw(plot: Callable[..., Any], term: str, shown: Any) -> Any:
        return plot(Figure(), view, term, shown)

    def groups(items: list[Any], size: int) -> list[list[Any]]:
        return [items[start : start + size] for start in range(0, len(items), size)]

    intervals = [(index, view.intervals(index, view.featured)) for index in view.scenarios.index[:MOST_ZIPS]]
    figures: list[tuple[Callable[..., Any], Any]] = [
        *((study_plots.curves, group) for group in groups(view.facets()[:MOST_FACETS], FACETS_PER_FIGURE)),
        *((study_plots.zips, dict(group)) for group in groups(intervals, ZIPS_PER_FIGURE)),
    ]
    return {view.title(term): [partial(draw, plot, term, shown) for plot, shown in figures] for term in view.featured}


def _failures(view: StudyView) -> list[Part]:
    table = view.failures()
    if table.empty:
        return ["None: every method had status ok in every replicate."]
    return [
        f"Replicates, out of {view.config['replicates']:,}, for the term worst affected. Failed ones (not converged or "
        "not identified) are left out of every measure. Unreliable and boundary fits are scored. Methods not listed "
        "had status ok throughout.",
        table.iloc[:MOST_TABLE_ROWS].rename(columns=lambda name: name.removeprefix("n_")),
    ]


def _measures(view: StudyView) -> list[Part]:
    rows = view.summary
    if len(rows) > MOST_TABLE_ROWS:
        rows = rows[rows["term"].isin(view.featured)].iloc[:MOST_TABLE_ROWS]
    table = rows[[*view.scenarios.columns, "method", "truth"]].assign(scored=rows["n_ok"], failed=rows["n_failed"])
    for name in (name for name in SHOWN if name in rows):
        pairs = zip(rows[name], rows[f"{name}_mcse"], strict=True)
        table[name] = ["" if pd.isna(v) else f"{v:.3g} ({error:.1g})".removesuffix(" (nan)") for v, error in pairs]
    rest = "the rows left out here, and " * (len(rows) < len(view.summary))
    return [
        f"Monte Carlo errors are in parentheses. summary.csv holds {rest}full precision.",
        *(Folded(term, own) for term, own in table.groupby(rows["term"], sort=False)),
    ]


def _record(view: StudyView, config: dict[str, Any]) -> list[Part]:
    versions, timing = view.record["versions"], view.timing().iloc[:MOST_TABLE_ROWS]
    return [
        f"{_listed(f'{name} {number}' for name, number in versions.items())}, device {view.record['device']}.",
        Folded("Run time per replicate", timing.drop(columns="seconds").assign(ms=1000 * timing["seconds"])),
        Folded("Resolved config", json.dumps(config, indent=2, ensure_ascii=False)),
    ]


def render(view: StudyView) -> str:
    """The page."""
    config = json.loads(json.dumps(view.config))
    if config["data"].get("path"):  # a report gets passed on, and the author's folders are nobody's business
        config["data"]["path"] = PurePath(config["data"]["path"]).name
    cut = len(view.facets()) > MOST_FACETS or len(view.scenarios) > MOST_ZIPS
    key = (
        "Bands and bars reach 1.96 Monte Carlo errors either side. A zip plot stacks one scenario's "
        f"{100 * view.level:.4g}% intervals, with those furthest from the truth on top."
        + " The plots show only the first scenarios of this large grid."
        * cut
    )
    rest = {"Failures": _failures(view), "All measures": _measures(view), "Record": _record(view, config)}
    plots = {title + " " * (title in rest): parts for title, parts in _plots(view).items()}
    return page.render("Monte Carlo study", [_outline(view, config), *view.caveats, key], plots | rest)
