"""The panels of ``Fit.plot()``."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.figures import INK, literal

MOST_TERMS = 60
LONGEST_TERM = 50
UNLIKE = 25  # a ratio of coefficients' sizes at which the smaller is no more than a dot


def forest(ax: Any, table: pd.DataFrame, label: str = "Estimate and 95% interval", zero: bool = False) -> None:
    """Estimates with their intervals, one per line."""
    if len(table) > MOST_TERMS:
        table, label = table.iloc[:MOST_TERMS], f"{label} (first {MOST_TERMS} terms)"
    place = np.arange(len(table))
    ax.hlines(place, table["conf_low"], table["conf_high"], color=INK)
    ax.plot(table["estimate"], place, "o", color=INK)
    ax.set_yticks(place, [literal(term, LONGEST_TERM) for term in table.index])
    ax.set(xlabel=label, ylim=(len(table) - 0.5, -0.5))
    ax.grid(axis="x", color="0.9")
    if zero:
        ax.axvline(0, color="0.4", linewidth=0.8)


def slopes(ax: Any, table: pd.DataFrame) -> None:
    """A `forest` of coefficients. Where their units would make some vanish, each has its own scale and its figures."""
    figures = table[["estimate", "conf_low", "conf_high"]].iloc[:MOST_TERMS]
    reach = figures.abs().max(axis=1)
    if not reach.max() > UNLIKE * reach[reach > 0].min():
        return forest(ax, table, zero=True)
    scaled = table[figures.columns].div(table[figures.columns].abs().max(axis=1), axis=0)
    forest(ax, scaled, "Estimate and 95% interval, each on its own scale", zero=True)
    labels = ["" if np.isnan(row).any() else "{:.3g} ({:.3g}, {:.3g})".format(*row) for row in figures.to_numpy()]
    right = ax.secondary_yaxis("right")
    right.set_yticks(range(len(labels)), labels, fontsize=8)
    right.tick_params(length=0)
    right.spines[:].set_visible(False)
    ax.set_xticks([0])


def profiles(ax: Any, table: pd.DataFrame, labels: pd.DataFrame, zero: bool) -> None:
    """Estimates with their intervals along the last column of `labels`, with a line for each value of the others."""
    place, ticks = pd.factorize(labels.iloc[:, -1])
    line, names = pd.factorize(labels.iloc[:, :-1].astype(str).agg(", ".join, axis=1))
    for j, name in enumerate(names):
        own, x = table[line == j], place[line == j] + 0.3 * (j - (len(names) - 1) / 2) / len(names)
        drawn = ax.plot(x, own["estimate"], "o-", label=" " + literal(name))[0]
        ax.vlines(x, own["conf_low"], own["conf_high"], color=drawn.get_color())
    ax.set_xticks(range(len(ticks)), [literal(tick) for tick in ticks])
    ax.set(xlabel=literal(labels.columns[-1]), ylabel="Estimate and 95% interval")
    ax.legend(frameon=False, title=literal(", ".join(labels.columns[:-1])))
    if zero:
        ax.axhline(0, color="0.4", linewidth=0.8)


def trace(ax: Any, values: np.ndarray) -> None:
    """The log-likelihood at each EM step."""
    ax.plot(values, ".-", color=INK)
    ax.set(xlabel="EM step", ylabel="Log-likelihood")
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.xaxis.get_major_locator().set_params(integer=True)


def paths(ax: Any, draws: pd.DataFrame, burn_in: int) -> None:
    """SAEM's coefficients at each sweep, in standard errors from their estimates."""
    shown = draws.iloc[:, :10]
    ax.plot(shown.to_numpy(), linewidth=0.6, label=[" " + literal(name, 30) for name in shown])
    ax.axvline(burn_in, color="0.5", linestyle="--", linewidth=0.8)
    ax.set(xlabel="SAEM sweep (dashed: end of burn-in)", ylabel="Standard errors from the estimate")
    ax.legend(frameon=False, fontsize=8, ncols=2)


def correlations(ax: Any, matrix: pd.DataFrame) -> None:
    """A heat map of a correlation matrix."""
    image = ax.imshow(matrix, vmin=-1, vmax=1, cmap="RdBu_r")
    names = [literal(name, 24) for name in matrix.columns]
    if len(names) <= 30:
        ax.set_xticks(range(len(names)), names, rotation=45, ha="right")
        ax.set_yticks(range(len(names)), names)
    if len(names) <= 8:
        for (i, j), value in np.ndenumerate(matrix.to_numpy()):
            ax.text(j, i, f"{value:.2f}", ha="center", va="center", color="white" if abs(value) > 0.6 else "black")
    ax.figure.colorbar(image, ax=ax, label="Correlation", shrink=0.8)


def survival(ax: Any, time: np.ndarray, event: np.ndarray, mean: float) -> None:
    """The fitted exponential curve against Kaplan and Meier's."""
    order = np.lexsort((~event, time))
    steps = np.cumprod(1 - event[order] / np.arange(len(time), 0, -1))
    grid = np.linspace(0, time.max(), 200)
    ax.step(np.r_[0, time[order]], np.r_[1, steps], where="post", color="0.3", label="Kaplan-Meier")
    ax.plot(grid, np.exp(-grid / mean), color=INK, label="Exponential")
    ax.set(xlabel="Time", ylabel="Share surviving", ylim=(0, 1.02))
    ax.legend(frameon=False)


def densities(ax: Any, values: pd.Series, weights: np.ndarray, means: np.ndarray, sds: np.ndarray) -> None:
    """One column's histogram under a mixture's components."""
    values = values.dropna()
    grid = np.linspace(values.min(), values.max(), 300)[:, None]
    curves = weights * np.exp(-(((grid - means) / sds) ** 2) / 2) / (sds * np.sqrt(2 * np.pi))
    ax.hist(values, bins=min(60, max(10, int(2 * np.sqrt(len(values))))), density=True, color="0.85")
    ax.plot(grid, curves, label=[f"Component {k + 1}" for k in range(len(weights))])
    ax.plot(grid, curves.sum(1), "k--", linewidth=1, label="Mixture")
    ax.set(xlabel=literal(values.name), ylabel="Density")
    ax.legend(frameon=False)
