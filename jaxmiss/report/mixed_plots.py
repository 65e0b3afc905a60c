"""The panels of a mixed model's ``plot()``, drawn from the fit's public methods."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.figures import ACCENT, INK, Panel, literal
from jaxmiss.report.fit_plots import correlations

MOST_POINTS = 5000
MOST_LABELS = 40
MOST_EFFECTS = 9


def _label(value: Any) -> str:
    return literal(":".join(map(str, value)) if isinstance(value, tuple) else value, 30)


def _thinned(values: np.ndarray) -> np.ndarray:
    """The places of at most about `MOST_POINTS` values, in rising order and with the extremes."""
    order = np.argsort(values)
    rank = np.arange(len(order))
    return order[(rank % (1 + len(order) // MOST_POINTS) == 0) | (rank < 100) | (rank >= len(order) - 100)]


def quantiles(ax: Any, values: pd.Series, label: str) -> None:
    """A normal Q-Q plot, with the line through the quartiles."""
    from scipy.special import ndtri

    ranked = np.sort(values.dropna().to_numpy())
    scores, shown = ndtri((np.arange(len(ranked)) + 0.5) / len(ranked)), _thinned(ranked)
    low, high = np.quantile(ranked, [0.25, 0.75])
    ax.plot(scores[shown], ranked[shown], ".", color=INK)
    ax.axline((0, (low + high) / 2), slope=(high - low) / (2 * ndtri(0.75)), color="0.4", linewidth=0.8)
    ax.set(xlabel="Normal quantile", ylabel=literal(label))


def against_fitted(ax: Any, fitted: pd.Series, values: pd.Series, label: str, centre: float) -> None:
    """A scatter with the means of bins of equal count, and the line they should follow."""
    x, y = (series.to_numpy()[values.notna().to_numpy()] for series in (fitted, values))
    bins, shown = np.array_split(np.argsort(x), int(np.clip(len(x) // 20, 2, 20))), _thinned(y)
    ax.plot(x[shown], y[shown], ".", color=INK, alpha=0.6 if len(x) < 1000 else 0.25, markeredgewidth=0)
    ax.plot([x[b].mean() for b in bins], [y[b].mean() for b in bins], color=ACCENT)
    ax.axhline(centre, color="0.4", linewidth=0.8)
    ax.set(xlabel="Fitted value", ylabel=label)


def lag_plot(ax: Any, table: pd.DataFrame) -> None:
    band = 1.96 / np.sqrt(table["pairs"].to_numpy(float))
    ax.bar(table.index, 2 * band, 1.0, table["expected"].to_numpy(float) - band, color="0.9")
    ax.vlines(table.index, 0, table["autocorrelation"].to_numpy(float), color=INK)
    ax.plot(table.index, table["autocorrelation"], "o", color=INK)
    ax.axhline(0, color="0.4", linewidth=0.8)
    ax.set(xlabel="Lag, in rows within a group (grey: as the model expects)", ylabel="Residual autocorrelation")
    ax.xaxis.get_major_locator().set_params(integer=True)


def caterpillar(ax: Any, effects: pd.Series, variances: pd.Series, grouping: str) -> None:
    shown = _thinned(effects.to_numpy())
    value, half = effects.to_numpy()[shown], 1.96 * np.sqrt(variances.to_numpy()[shown])
    place, few = effects.rank(method="first").to_numpy()[shown], len(effects) <= MOST_LABELS
    ax.hlines(place, value - half, value + half, color=INK, linewidth=1 if few else 0.3, alpha=1 if few else 0.5)
    ax.plot(value, place, "o" if few else ".", color=INK, markersize=4 if few else 2)
    ax.axvline(0, color="0.4", linewidth=0.8)
    if few:
        ax.set_yticks(place, [_label(group) for group in effects.index[shown]], fontsize=7)
    ax.set(
        xlabel=literal(f"{effects.name}: prediction and 95% interval"),
        ylabel=literal(grouping + ", ranked" * (not few)),
    )


def influence(ax: Any, distances: pd.Series, unit: str) -> None:
    """Cook's distances in the order given, with the three largest named."""
    values = distances.fillna(0).to_numpy()
    shown = _thinned(values)
    ax.vlines(shown, 0, values[shown], color=INK)
    for j in shown[-3:]:
        ax.annotate(_label(distances.index[j]), (j, values[j]), ha="center", va="bottom", fontsize=8)
    ax.set(xlabel=literal(unit), ylabel=f"Cook's distance, {distances.name} effects", xticks=[], ylim=(0, None))


def _effects(fit: Any, grouping: str | None, draw: Callable[[str, pd.Series], Panel]) -> list[Panel]:
    names = [grouping] if grouping else fit._with_effects or [None]
    return [draw(name, column) for name in names for _, column in fit.random_effects(name).items()][:MOST_EFFECTS]


def _influence(fit: Any, grouping: str | None) -> list[Panel]:
    units = [None, *([grouping] if grouping else list(fit.groups)[:1])]
    tables = {unit or "Row": fit.cooks_distance(unit).dropna(axis=1, how="all") for unit in units}
    return [
        partial(influence, distances=column, unit=unit) for unit, table in tables.items() for _, column in table.items()
    ]


def _scatter(fit: Any, transform: Callable[[pd.Series], pd.Series], label: str, centre: float) -> list[Panel]:
    values = transform(fit.residuals("normalized"))
    return [partial(against_fitted, fitted=fit.fittedvalues, values=values, label=label, centre=centre)]


KINDS: dict[str, Callable[[Any, str | None], list[Panel]]] = {
    "coefficients": lambda fit, _: [fit._forest()],
    "residuals": lambda fit, _: _scatter(fit, lambda r: r, "Normalized residual", 0.0),
    "scale": lambda fit, _: _scatter(fit, lambda r: r.abs() ** 0.5, "Root of |normalized residual|", 0.822),
    "qq": lambda fit, _: [partial(quantiles, values=fit.residuals("normalized"), label="Normalized residual")],
    "autocorrelation": lambda fit, grouping: [partial(lag_plot, table=fit.autocorrelation(grouping))],
    "effects_qq": lambda fit, grouping: _effects(
        fit, grouping, lambda name, column: partial(quantiles, values=column, label=f"{name}: {column.name}")
    ),
    "caterpillar": lambda fit, grouping: _effects(
        fit,
        grouping,
        lambda name, column: partial(
            caterpillar, effects=column, variances=fit.conditional_variances(name)[column.name], grouping=name
        ),
    ),
    "influence": _influence,
}


def overview(fit: Any) -> list[Panel]:
    kinds = ["coefficients", "residuals", "scale", "qq", *["autocorrelation"] * bool(fit.groups)]
    panels = [panel for kind in kinds for panel in KINDS[kind](fit, None)]
    if fit._with_effects:
        return panels + KINDS["effects_qq"](fit, None)[:2] + KINDS["caterpillar"](fit, None)[:2]
    visits = fit._problem.data.visits
    if visits is not None and visits.arms is None and visits.visits.count <= 100:
        cov = fit.residual_cov()
        panels.append(partial(correlations, matrix=cov / np.sqrt(np.outer(np.diagonal(cov), np.diagonal(cov)))))
    return panels
