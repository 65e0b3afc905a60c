"""The panels of a generalised or nonlinear mixed model's ``plot()``. Grey bands hold 95% of simulated data sets."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from jaxmiss.report import fit_plots, mixed_plots
from jaxmiss.report.figures import ACCENT, INK, Panel, literal

MOST_POINTS = 3000
MOST_COUNTS = 25
MOST_PANELS = 9


class Simulated(NamedTuple):
    """The first column is the data, and the others are data sets drawn from the fit."""

    rows: np.ndarray  # (n,), among the rows used
    values: np.ndarray  # (n, data sets)
    quantiles: np.ndarray  # of each value among those of its row
    means: np.ndarray  # (n,), of the population


class Curves(NamedTuple):
    names: tuple[str, str]
    x: np.ndarray  # (rows used,)
    y: np.ndarray
    codes: np.ndarray
    chosen: np.ndarray  # the groups that are drawn
    grid: np.ndarray
    lines: np.ndarray  # (chosen, grid)


def _banded(ax: Any, x: np.ndarray, values: np.ndarray, style: str = "-", color: str = ACCENT) -> None:
    ax.fill_between(x, *np.quantile(values[:, 1:], [0.025, 0.975], axis=1), color="0.5", alpha=0.25, linewidth=0)
    ax.plot(x, values[:, 0], style, color=color, markersize=4)


def _dots(ax: Any, x: np.ndarray, y: np.ndarray) -> None:
    alpha = 0.6 if len(x) < 500 else 0.25
    ax.plot(x[:MOST_POINTS], y[:MOST_POINTS], ".", color=INK, alpha=alpha, markeredgewidth=0)


def _bins(x: np.ndarray, rows_per_bin: int) -> list[np.ndarray]:
    """Of about equal count, with ties kept together."""
    count = int(np.clip(len(x) // rows_per_bin, 2, 12))
    which = np.searchsorted(np.unique(np.quantile(x, np.arange(1, count) / count)), x)
    which = np.unique(x, return_inverse=True)[1] if len(np.unique(x)) <= 1.5 * count else which
    return [np.flatnonzero(which == j) for j in np.unique(which)]


def _binned(ax: Any, x: np.ndarray, values: np.ndarray, levels: list[float], rows_per_bin: int) -> None:
    bins = _bins(x, rows_per_bin)
    _dots(ax, x, values[:, 0])
    for level in levels:
        lines = np.array([np.quantile(values[own], level, axis=0) for own in bins])
        _banded(ax, np.array([x[own].mean() for own in bins]), lines, ".-" if level == 0.5 else ".--")


def uniform_quantiles(ax: Any, simulated: Simulated) -> None:
    ranked = np.sort(simulated.quantiles, axis=0)
    shown = np.unique(np.linspace(0, len(ranked) - 1, 300).astype(int))
    ax.axline((0, 0), slope=1, color="0.4", linewidth=0.8)
    _banded(ax, (shown + 0.5) / len(ranked), ranked[shown], ".", INK)
    ax.set(xlabel="Uniform quantile (grey: 95% of simulations)", ylabel="Quantile residual")


def against_means(ax: Any, simulated: Simulated) -> None:
    _, which, counts = np.unique(simulated.means, return_inverse=True, return_counts=True)
    rank = (np.cumsum(counts) - counts / 2)[which] / len(which)
    _binned(ax, rank, simulated.quantiles, [0.25, 0.5, 0.75], 60)
    ax.set(xlabel="Population mean, as a rank (grey: 95% of simulations)", ylabel="Quantile residual, with quartiles")


def frequencies(ax: Any, simulated: Simulated) -> None:
    """How often each count occurs, or each range of counts. Zero always stands alone."""
    values = simulated.values
    low, high = np.quantile(values[:, 0], [0.01, 0.97]).astype(int)
    width = 1 + (high - low) // MOST_COUNTS
    starts = np.r_[0, np.arange(max(low, 1), max(high, 1) + width, width)]
    places = np.searchsorted(starts, values, "right") - 1
    if low > 1:  # the first range holds all below
        starts, places = starts[1:], np.maximum(places - 1, 0)
    _banded(ax, starts, np.transpose([np.bincount(own, minlength=len(starts)) for own in places.T]), "o")
    what = "Count" if width == 1 else f"Counts{' above zero' * bool(low <= 1)} in ranges of {width}"
    ax.set(xlabel=f"{what}, the last with all above\n(grey: 95% of simulations)", ylabel="Rows", ylim=(0, None))
    ax.xaxis.get_major_locator().set_params(integer=True)


def fitted_curves(ax: Any, curves: Curves) -> None:
    for group, line in zip(curves.chosen, curves.lines, strict=True):
        own, drawn = np.flatnonzero(curves.codes == group)[:MOST_POINTS], ax.plot(curves.grid, line, linewidth=1)[0]
        ax.plot(curves.x[own], curves.y[own], ".", color=drawn.get_color())
    some = f" ({len(curves.chosen)} of the groups)" * bool(len(curves.chosen) <= curves.codes.max())
    ax.set(xlabel=literal(curves.names[0]), ylabel=literal(f"{curves.names[1]} and fitted curves{some}"))


def predictive(ax: Any, simulated: Simulated, curves: Curves) -> None:
    """A visual predictive check."""
    _binned(ax, curves.x[simulated.rows], simulated.values, [0.1, 0.5, 0.9], 6 if len(simulated.rows) < 60 else 12)
    ax.set(
        xlabel=literal(f"{curves.names[0]} (grey: 95% of simulations)"),
        ylabel=literal(f"{curves.names[1]}: 10th, 50th and 90th percentiles"),
    )


def _pearson(fit: Any, _: str | None) -> list[Panel]:
    values = fit.residuals("pearson")
    return [
        partial(mixed_plots.against_fitted, fitted=fit.fittedvalues, values=values, label="Pearson residual", centre=0)
    ]


def _trace(fit: Any, _: str | None) -> list[Panel]:
    draws = (fit.trace - fit.params) / fit.bse.fillna(fit.trace.std())
    return [partial(fit_plots.paths, draws=draws, burn_in=fit._burn_in)]


KINDS: dict[str, Callable[[Any, str | None], list[Panel]]] = {
    **{kind: mixed_plots.KINDS[kind] for kind in ("coefficients", "effects_qq", "caterpillar")},
    "qq": lambda fit, _: [partial(uniform_quantiles, simulated=fit._simulated)],
    "residuals": lambda fit, _: [partial(against_means, simulated=fit._simulated)],
    "counts": lambda fit, _: [partial(frequencies, simulated=fit._simulated)],
    "curves": lambda fit, _: [partial(fitted_curves, curves=fit._curves())],
    "predictive": lambda fit, _: [partial(predictive, simulated=fit._simulated, curves=fit._curves())],
    "pearson": _pearson,
    "trace": _trace,
}


def overview(fit: Any, kinds: list[str]) -> list[Panel]:
    return [panel for kind in kinds for panel in KINDS[kind](fit, None)[:3]][:MOST_PANELS]
