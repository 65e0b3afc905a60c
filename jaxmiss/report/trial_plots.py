"""The panels of a trial's sensitivity analysis."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.figures import COLOURS, literal

MOST_TICKS = 12


def _visit_axis(ax: Any, visits: pd.Index) -> np.ndarray:
    """Numbers keep their spacing."""
    place = visits.to_numpy(float) if visits.dtype.kind in "fiu" else np.arange(len(visits))
    shown = slice(None, None, -(-len(visits) // MOST_TICKS))
    labels = [literal(visit).removesuffix(" 00:00:00") for visit in visits[shown]]
    tilted = {"rotation": 40, "ha": "right"} if sum(map(len, labels)) > 40 else {}
    ax.set_xticks(place[shown], labels, **tilted)
    ax.set_xlabel(literal(visits.name))
    return place


def dropout(ax: Any, table: pd.DataFrame) -> None:
    """The share of each arm that has dropped out, from a table indexed by arm and visit."""
    for j, (arm, own) in enumerate(table.groupby(level=0, sort=False)):
        place, label = _visit_axis(ax, own.index.droplevel(0)), f" {table.index.names[0]}={arm}"
        label = literal(f"{label} (n = {own['subjects'].iloc[0]:,})")
        ax.plot(
            place, 100 * own["share_dropped_out"], "o-", color=COLOURS[j % len(COLOURS)], label=label, clip_on=False
        )
    ax.set(ylabel="Dropped out, %", ylim=(0, None))
    ax.legend(frameon=False)


def means(ax: Any, completed: pd.DataFrame, observed: pd.DataFrame, label: str) -> None:
    """Each arm's mean by visit, with and without the imputed outcomes."""
    place = _visit_axis(ax, completed.columns)
    for j, arm in enumerate(completed.index):
        ax.plot(place, completed.iloc[j], "o-", color=COLOURS[j % len(COLOURS)], label=" " + literal(arm))
        ax.plot(place, observed.iloc[j], ":", color=COLOURS[j % len(COLOURS)])
    ax.plot([], [], ":", color="0.3", label=" observed only")
    ax.set_ylabel(literal(f"Mean {label}"))
    ax.legend(frameon=False)


def tipping(ax: Any, grid: Any, measure: str) -> None:
    """A heat map of the grid's ``p_value`` or ``estimate``, with a line where the p-value crosses alpha."""
    from matplotlib import colors

    table, alpha = getattr(grid, measure), grid.alpha
    if measure == "p_value":
        bounds = [0, alpha / 50, alpha / 5, alpha, *(alpha + (1 - alpha) * np.array([1, 3, 9, 19]) / 19)]
        shades = ["#2171b5", "#6baed6", "#c6dbef", "#fee6ce", "#fdc38d", "#fd9e54", "#e6651d"]
        style: dict[str, Any] = {
            "cmap": colors.ListedColormap(shades),
            "norm": colors.BoundaryNorm(bounds, len(shades)),
        }
    else:
        style = {"cmap": "PuOr_r", "norm": colors.CenteredNorm()}
    image = ax.pcolormesh(table.columns, table.index, table.to_numpy(), shading="nearest", rasterized=True, **style)
    bar = {"label": "p-value", "format": "%.2g"} if measure == "p_value" else {"label": "Estimate"}
    ax.figure.colorbar(image, ax=ax, **bar)
    values, limits = grid.p_value.to_numpy(), {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}
    if min(values.shape) > 1 and values.min() < alpha < values.max():
        ax.contour(table.columns, table.index, values, [alpha], colors="black", linewidths=1.3)
        ax.plot([], [], color="black", linewidth=1.3, label=f"p = {alpha:g}")
    ax.plot(0, 0, "+", color="black", markersize=9, label="No delta")
    if table.columns[0] <= grid.point <= table.columns[-1]:
        ax.plot(grid.point, 0, "o", color="black", markerfacecolor="white", label=f"Tips at {grid.point:.3g}")
    ax.set(xlabel=literal(f"Delta for {grid.arms[1]}"), ylabel=literal(f"Delta for {grid.arms[0]}"), **limits)
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, fontsize=9, columnspacing=1, borderpad=0)


def association(ax: Any, table: pd.DataFrame, label: str) -> None:
    """An estimate with its interval along the last level of the index, with a line for each value of the others."""
    others = list(range(table.index.nlevels - 1))
    lines = table.groupby(level=others[0] if len(others) == 1 else others) if others else [("", table)]
    for j, (name, own) in enumerate(lines):
        place, colour = own.index.get_level_values(-1), COLOURS[j % len(COLOURS)]
        ax.plot(place, own["estimate"], ".-", color=colour, label=" " + literal(name))
        if "conf_low" in own:
            ax.fill_between(place, own["conf_low"], own["conf_high"], color=colour, alpha=0.15, linewidth=0)
    if "conf_low" in table:
        ax.axhline(0, color="0.4", linewidth=0.8)
    ax.set(xlabel=literal(f"Log odds of dropout per SD of the effect {table.index.names[-1]!r}"), ylabel=literal(label))
    if others:
        ax.legend(frameon=False, title=literal(", ".join(table.index.names[:-1])))
