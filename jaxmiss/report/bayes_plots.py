"""The panels of a Bayesian regression's plots."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.figures import INK, literal

MOST_POINTS = 5000  # the likeliest outliers are always among them


def _shown(chance: np.ndarray) -> np.ndarray:
    """The rows to draw, with the likeliest outliers last."""
    order = np.argsort(chance)[: np.isfinite(chance).sum()]
    if len(order) <= MOST_POINTS:
        return order
    rest, top = order[: -MOST_POINTS // 5], order[-MOST_POINTS // 5 :]
    return np.r_[rest[:: -(-len(rest) // (MOST_POINTS - len(top)))], top]


def _points(ax: Any, x: Any, y: Any, chance: np.ndarray, marker: str = "o") -> Any:
    size = 18 if len(chance) < 1000 else 6
    return ax.scatter(x, y, size, chance, marker=marker, cmap="coolwarm", vmin=0, vmax=1, edgecolors="0.4", lw=0.3)


def curve(ax: Any, x: pd.Series, y: pd.Series, chance: np.ndarray, band: pd.DataFrame) -> None:
    """The rows, coloured by their outlier probability, with the `band`'s prediction and limits along its index.

    Outliers so remote that they would flatten the rest stand at the edge, as triangles.
    """
    shown = _shown(chance)
    across, values, chance = x.to_numpy()[shown], y.to_numpy()[shown], chance[shown]
    band = band[band["prediction"].notna()]
    ends = np.r_[np.quantile(values, [0.25, 0.75]), band.drop(columns="interval", errors="ignore").to_numpy().ravel()]
    low, high = ends.min() - 4 * np.ptp(ends), ends.max() + 4 * np.ptp(ends)
    inside = np.r_[values[(values >= low) & (values <= high)], ends]
    edges = inside.min() - 0.1 * np.ptp(inside), inside.max() + 0.1 * np.ptp(inside)
    if "low" in band:
        label = f"Predictive interval ({band['interval'].iloc[0]})"
        ax.fill_between(band.index, band["low"], band["high"], color=INK, alpha=0.15, lw=0, label=label)
        ax.legend(frameon=False, fontsize=8, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    for marker, own in (("v", values < low), ("^", values > high), ("o", (values >= low) & (values <= high))):
        points = _points(ax, across[own], np.clip(values[own], *edges), chance[own], marker)
    ax.plot(band.index, band["prediction"], color="0.15", linewidth=1.2)
    beyond = " (triangles: off the scale)" * int(((values < low) | (values > high)).any())
    ax.set(xlabel=literal(x.name), ylabel=literal(y.name) + beyond)
    if x.dtype.kind != "M":
        ax.locator_params(axis="x", nbins=6)
    else:
        from matplotlib.dates import ConciseDateFormatter

        ax.xaxis.set_major_formatter(ConciseDateFormatter(ax.xaxis.get_major_locator()))
    ax.figure.colorbar(points, ax=ax, shrink=0.7).ax.set_title("Outlier\nprobability", fontsize=8)


def outliers(ax: Any, chance: pd.Series) -> None:
    """Each row's outlier probability, with the labels of the few above 0.9."""
    values = chance.to_numpy()
    shown = _shown(values)
    _points(ax, shown, values[shown], values[shown])
    if len(likely := np.flatnonzero(values > 0.9)) <= 12:
        for turn, row in enumerate(likely):
            crowd = (row - likely[:turn] < len(values) / 12).sum()  # labels of nearby rows are stacked
            place = {"xytext": (0, -11 - 9 * crowd), "textcoords": "offset points", "ha": "center"}
            ax.annotate(literal(chance.index[row], 16), (row, values[row]), fontsize=7, **place)
    ax.set(xlabel="Row", ylabel="Outlier probability", ylim=(-0.03, 1.08))


def trace(ax: Any, draws: np.ndarray, title: str) -> None:
    """One parameter's chains (chains, draws)."""
    step = -(-draws.shape[1] // 2000)
    ax.plot(np.arange(draws.shape[1])[::step], draws.T[::step], linewidth=0.5, alpha=0.7)
    ax.set_title(literal(title), fontsize=9)
    ax.set(xlabel="Draw")


def surface(ax: Any, effect: pd.Series) -> None:
    """The spatial effect at its places, along the first two coordinates."""
    x, *others = (effect.index.get_level_values(j) for j in range(effect.index.nlevels))
    ax.set(xlabel=literal(x.name), ylabel=literal(others[0].name) if others else "Spatial effect")
    if not others:
        ax.plot(x, effect, ".-", color=INK)
        return
    limit = effect.abs().max()
    points = ax.scatter(x, others[0], 24, effect, cmap="PuOr_r", vmin=-limit, vmax=limit, edgecolors="0.4", lw=0.3)
    ax.set_aspect("equal", adjustable="datalim")
    ax.locator_params(nbins=4)
    ax.figure.colorbar(points, ax=ax, label="Spatial effect", shrink=0.8)
