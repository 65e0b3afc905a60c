"""A study's figures. Each function draws on the matplotlib figure it is given, and returns it."""

import textwrap
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.figures import COLOURS, literal
from jaxmiss.report.study_view import StudyView, settings_label

MARKERS = "osD^v<>PX*h."
MEASURES = {"bias": "Bias", "rmse": "RMSE", "coverage": "Coverage"}
ZIP_HEIGHT, ZIP_WIDTH, ZIP_GAP = 100, 121, 10
COVERS, MISSES, BLANK = (158, 202, 225), (213, 94, 0), (246, 246, 246)


def _measure(ax: Any, view: StudyView, rows: pd.DataFrame, measure: str) -> None:
    """One panel: a line with its band per method, or points with bars where the axis is not numeric."""
    values = [None] if view.axis is None else list(view.scenarios[view.axis].unique())
    numeric = view.axis is not None and view.scenarios[view.axis].dtype.kind in "if" and len(values) > 1
    ax.axhline(view.level if measure == "coverage" else 0, color="0.6", linewidth=0.8, linestyle="--")
    for method, own in rows.sort_values(view.axis if numeric else [], kind="stable").groupby("method", sort=False):
        k = view.methods.index(method)
        colour = COLOURS[k % len(COLOURS)]
        y, band = own[measure].to_numpy(), 1.96 * own[f"{measure}_mcse"].to_numpy()
        low, high = np.clip([y - band, y + band], *((0, 1) if measure == "coverage" else (-np.inf, np.inf)))
        if numeric:
            x = own[view.axis].to_numpy()
            ax.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)
        else:
            place = np.array([values.index(v) for v in own[view.axis]] if view.axis else [0])
            x = place + 0.8 * ((k + 0.5) / len(view.methods) - 0.5)
            ax.vlines(x, low, high, color=colour)
        style = {"color": colour, "marker": MARKERS[k % len(MARKERS)], "linestyle": "-" if numeric else ""}
        ax.plot(x, y, markersize=4, linewidth=1.2, label=" " + literal(method, 40), **style)
    if not numeric:
        ax.set_xticks(range(len(values)), ["" if value is None else literal(value) for value in values])
        ax.set_xlim(-0.5, len(values) - 0.5)
        ax.tick_params(axis="x", length=0)
    elif len(values) <= 6:
        ax.set_xticks(values)
    ax.locator_params(axis="y", nbins=5)
    ax.spines[["top", "right"]].set_visible(False)


def curves(figure: Any, view: StudyView, term: str, facets: list[dict[str, Any]]) -> Any:
    """Bias, RMSE and coverage along the axis, with 95% Monte Carlo bands: a column of panels per facet."""
    measures = [measure for measure in MEASURES if view.rows(term, {})[measure].notna().any()] or ["bias"]
    legend = 0.9 + 0.075 * min(40, max(map(len, view.methods)))
    width, height = 0.9 + legend + max(4.0, 2.8 * len(facets)), 1.1 + 2.2 * len(measures)
    figure.set_size_inches(width, height)
    margins = {
        "left": 0.9 / width,
        "right": 1 - legend / width,
        "bottom": 0.55 / height,
        "top": 1 - 0.7 / height,
    }
    axes = figure.subplots(
        len(measures),
        len(facets),
        sharex=True,
        sharey="row",
        squeeze=False,
        gridspec_kw=margins | {"wspace": 0.1, "hspace": 0.12},
    )
    for column, facet in zip(axes.T, facets, strict=True):
        rows = view.rows(term, facet)
        for ax, measure in zip(column, measures, strict=True):
            _measure(ax, view, rows, measure)
        column[0].set_title(literal(textwrap.fill(settings_label(facet), 36)), fontsize=10)
        column[-1].set_xlabel(literal((view.axis or "").replace(".", " ").removeprefix("data ")))
    for ax, measure in zip(axes[:, 0], measures, strict=True):
        ax.set_ylabel(MEASURES[measure])
    lines = {line.get_label(): line for ax in axes[0] for line in ax.lines[1:]}
    figure.legend(lines.values(), lines.keys(), loc="center right", frameon=False, fontsize=9)
    figure.suptitle(literal(view.title(term)))
    return figure


def _zip_panel(rows: pd.DataFrame, reach: float) -> np.ndarray:
    """Intervals as lines of pixels, around the truth. The furthest from covering are on top."""
    panel = np.full((ZIP_HEIGHT, ZIP_WIDTH, 3), BLANK, np.uint8)
    if len(rows):
        estimate, low, high = (
            rows[name].to_numpy() - rows["truth"].to_numpy() for name in ("estimate", "conf_low", "conf_high")
        )
        with np.errstate(all="ignore"):
            miss = np.abs(estimate) / np.where(estimate > 0, estimate - low, high - estimate)
        chosen = np.argsort(-miss)[((np.arange(ZIP_HEIGHT) + 0.5) * len(rows) / ZIP_HEIGHT).astype(int)]
        x, pixel = np.linspace(-reach, reach, ZIP_WIDTH), reach / ZIP_WIDTH
        low, high = np.minimum(low[chosen, None], reach), np.maximum(high[chosen, None], -reach)
        colour = np.where(((low <= 0) & (high >= 0))[..., None], COVERS, MISSES)
        panel[:] = np.where(((low - pixel <= x) & (x <= high + pixel))[..., None], colour, panel)
    return panel


def zips(figure: Any, view: StudyView, term: str, intervals: dict[int, pd.DataFrame]) -> Any:
    """Zip plots: a row per method and a column per scenario, painted as one image since there are so many."""
    intervals = {index: rows[rows["term"] == term] for index, rows in intervals.items()}
    pooled = pd.concat(intervals)
    methods = [method for method in view.methods if (pooled["method"] == method).any()]
    if not methods:
        figure.set_size_inches(6, 0.6)
        figure.text(0.5, 0.5, "No method gave intervals for this term.", ha="center", va="center")
        return figure
    ends = pooled[["conf_low", "conf_high"]].sub(pooled["truth"], axis=0).abs().max(axis=1).astype(float)
    reaches = ends.groupby(level=0).quantile(0.97).reindex(list(intervals)).fillna(1.0).clip(1e-300, 1e300).tolist()
    high, wide = ZIP_HEIGHT + ZIP_GAP, ZIP_WIDTH + ZIP_GAP
    image = np.full((high * len(methods), wide * len(intervals), 3), 255, np.uint8)
    for j, rows in enumerate(intervals.values()):
        for i, method in enumerate(methods):
            panel = image[i * high : i * high + ZIP_HEIGHT, j * wide : j * wide + ZIP_WIDTH]
            panel[:] = _zip_panel(rows[rows["method"] == method], reaches[j])
    cell = min(2.0, 9.6 / len(intervals))
    settings = view.scenarios.loc[list(intervals)]
    same = settings.columns[settings.nunique() == 1]
    labels = [
        "\n".join(
            textwrap.fill(settings_label({key: settings.at[index, key]}), int(16 * cell))
            for key in settings.columns.drop(same)
        )
        for index in intervals
    ]
    top = 0.66 + 0.14 * max(label.count("\n") for label in labels)
    left = 0.4 + 0.07 * min(40, max(map(len, methods)))
    width, height = max(7.0, left + 0.1 + cell * len(intervals)), top + 0.45 + 0.85 * cell * len(methods)
    figure.set_size_inches(width, height)
    ax = figure.add_axes((left / width, 0.45 / height, cell * len(intervals) / width, 1 - (top + 0.45) / height))
    ax.imshow(image, aspect="auto", interpolation="none")
    ax.autoscale(False)
    ax.vlines(wide * np.arange(len(intervals)) + ZIP_WIDTH // 2, 0, len(image) - ZIP_GAP, "0.15", linewidth=0.5)
    nominal = high * np.arange(len(methods)) + (1 - view.level) * ZIP_HEIGHT - 0.5
    ax.hlines(nominal, 0, image.shape[1] - ZIP_GAP, "0.15", linewidth=0.5, linestyles="dashed")
    ax.set_xticks(wide * np.arange(len(labels)) + ZIP_WIDTH / 2, list(map(literal, labels)), fontsize=8)
    ax.set_yticks(
        high * np.arange(len(methods)) + ZIP_HEIGHT / 2, [literal(method, 40) for method in methods], fontsize=9
    )
    ax.tick_params(length=0, labeltop=True, labelbottom=False)
    ax.spines[:].set_visible(False)
    for j, reach in enumerate(reaches):
        ax.text(wide * j + ZIP_WIDTH / 2, len(image), f"±{reach:.2g}", ha="center", va="top", fontsize=8)
    caption = "Panels are centred on the truth. Orange intervals miss it, and should end at the dashed line."
    figure.text(0.5, 0.08 / height, caption, ha="center", fontsize=9)
    shared = settings_label({key: settings[key].iloc[0] for key in same})
    figure.suptitle(literal(view.title(term) + f" ({shared})" * bool(shared)), y=1 - 0.1 / height)
    return figure
