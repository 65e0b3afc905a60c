"""Plots of multiple imputations: the chains, the drawn values, and analyses side by side."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.fit_plots import INK, MOST_TERMS, literal
from jaxmiss.report.fonts import with_fallback_fonts

IMPUTED = "#d55e00"
MOST_PANELS, MOST_TRACES, MOST_CHAINS = 24, 12, 20
FEW_VALUES = 8
STATISTICS = {
    "mean": "Mean of the imputed",
    "sd": "Their standard deviation",
    "association": "Mean squared correlation",
}


def _grid(rows: int, columns: int, size: tuple[float, float], title: str, shown: int, of: int) -> tuple[Any, Any]:
    from matplotlib import pyplot

    figsize = max(5.0, size[0] * columns), size[1] * rows + 0.7
    figure, axes = pyplot.subplots(rows, columns, figsize=figsize, layout="constrained", squeeze=False)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title + f" (first {shown} of {of} columns)" * (shown < of))
    return figure, axes


def traces(trace: pd.DataFrame, rhat: pd.DataFrame) -> Any:
    """A row of panels for each column in `rhat`, with a line for each chain."""
    names = list(rhat.index[:MOST_TRACES])
    figure, axes = _grid(len(names), 3, (3.6, 1.7), "Chains of imputations", len(names), len(rhat))
    for row, name in zip(axes, names, strict=True):
        for ax, statistic in zip(row, STATISTICS, strict=True):
            lines = trace.xs(name)[statistic].unstack("imputation")
            ax.plot(lines.iloc[:, :MOST_CHAINS], linewidth=0.6, alpha=0.6)
            ax.plot(lines.mean(axis=1), color="black")
            ax.xaxis.get_major_locator().set_params(integer=True)
            if np.isfinite(value := rhat.loc[name, statistic]):
                ax.set_title(f"R-hat {value:.2f}", loc="right", fontsize=8, pad=2)
        row[0].set_ylabel(literal(name))
    for top, bottom, label in zip(axes[0], axes[-1], STATISTICS.values(), strict=True):
        top.set_title(label, loc="left", fontsize=10)
        bottom.set_xlabel("Sweep (black: mean of the chains)")
    return with_fallback_fonts(figure)


def _densities(ax: Any, observed: np.ndarray, drawn: list[np.ndarray]) -> None:
    """Kernel estimates with one bandwidth, so that the curves are equally smooth."""
    everything = np.concatenate([observed, *drawn])
    low, high = np.quantile(everything, [0.001, 0.999])
    spread = min(np.std(everything), np.subtract(*np.quantile(everything, [0.75, 0.25])) / 1.34) or np.std(everything)
    width = 1.06 * spread * max(len(drawn[0]), 10) ** -0.2
    edges = np.linspace(low - 2 * width, high + 2 * width, 301)
    centres = (edges[1:] + edges[:-1]) / 2
    kernel = np.exp(-(((centres[:, None] - centres) / width) ** 2) / 2)

    def curve(values: np.ndarray) -> np.ndarray:
        return kernel @ (np.histogram(values, edges)[0] / kernel.sum(0)) / (len(values) * (edges[1] - edges[0]))

    if len(observed):
        ax.fill_between(centres, curve(observed), color=INK, alpha=0.35, linewidth=0)
    ax.plot(centres, np.transpose([curve(values) for values in drawn]), color=IMPUTED, linewidth=0.5, alpha=0.4)
    ax.plot(centres, curve(np.concatenate(drawn)), color=IMPUTED, linewidth=2)
    ax.set(ylim=0, yticks=[], ylabel="Density")


def _shares(ax: Any, observed: pd.Series, drawn: list[pd.Series]) -> None:
    levels = list(pd.factorize(pd.concat([part for part in (observed, *drawn) if len(part)]), sort=True)[1])
    place = np.arange(len(levels))
    shares = np.array([[(part == level).mean() for level in levels] for part in (observed, *drawn)], float)
    ax.bar(place, shares[0], color=INK, alpha=0.35)
    ax.plot(
        place + np.linspace(-0.2, 0.2, len(drawn))[:, None], shares[1:], ".", color=IMPUTED, markersize=3, alpha=0.6
    )
    ax.hlines(shares[1:].mean(0), place - 0.3, place + 0.3, color=IMPUTED, linewidth=2)
    labels = [literal(f"{level:g}" if isinstance(level, float) else level)[:16] for level in levels]
    ax.set_xticks(place, labels, **({"rotation": 45, "ha": "right"} if len("".join(labels)) > 24 else {}))
    ax.set(ylim=0, ylabel="Share")


def distributions(data: pd.DataFrame, drawn: dict[Hashable, list[pd.Series]], of: int) -> Any:
    """A panel for each column in `drawn`, which holds each imputation's values."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    rows = -(-len(drawn) // 4)
    figure, axes = _grid(rows, -(-len(drawn) // rows), (3.3, 2.6), "Observed and imputed values", len(drawn), of)
    for ax, (name, copies) in zip(axes.flat, drawn.items(), strict=False):
        observed, kind = data[name].dropna(), pd.api.types.infer_dtype(copies[0])
        if kind in ("string", "categorical", "boolean") or pd.concat([observed, *copies]).nunique() <= FEW_VALUES:
            _shares(ax, observed, copies)
        else:
            _densities(ax, observed.to_numpy(float), [copy.to_numpy(float) for copy in copies])
        ax.set_title(f"{literal(name)} ({len(copies[0]):,} missing)", fontsize=10)
    for ax in axes.flat[len(drawn) :]:
        ax.remove()
    keys = [
        Patch(color=INK, alpha=0.35),
        Line2D([], [], color=IMPUTED, linewidth=2),
        Line2D([], [], color=IMPUTED, linewidth=0.5, marker="."),
    ]
    figure.legend(keys, ["Observed", "Imputed", "One imputation"], loc="outside lower center", ncols=3, frameon=False)
    return with_fallback_fonts(figure)


def side_by_side(title: str, tables: dict[str, pd.DataFrame], terms: list[str], ratios: bool) -> Any:
    """A forest plot with a line for each term and analysis. With `ratios`, the estimates are log odds."""
    from matplotlib import ticker

    shown = terms[:MOST_TERMS]
    figure, axes = _grid(1, 1, (7.5, 1.2 + 0.17 * len(shown) * (len(tables) + 1)), literal(title), 0, 0)
    ax, place = axes[0, 0], np.arange(len(shown))
    styles = zip(tables.items(), ["0.45", IMPUTED, INK], "soD", strict=False)
    for j, ((label, table), colour, marker) in enumerate(styles):
        values = table.reindex(shown)[["estimate", "conf_low", "conf_high"]].to_numpy().T
        values = np.where(np.isfinite(values).all(0), np.exp(np.clip(values, -50, 50)) if ratios else values, np.nan)
        y = place + (j - (len(tables) - 1) / 2) / (len(tables) + 1)
        ax.hlines(y, values[1], values[2], color=colour)
        ax.plot(values[0], y, marker, color=colour, markersize=5, label=label)
    if ratios:
        ax.set_xscale("log")
        if np.diff(np.log10(ax.get_xlim()))[0] < 3:
            narrow = np.diff(np.log10(ax.get_xlim()))[0] < 0.8
            ax.xaxis.set_major_locator(ticker.MaxNLocator(6) if narrow else ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_formatter=ticker.NullFormatter())
    ax.axvline(float(ratios), color="0.4", linewidth=0.8)
    ax.set_yticks(place, [literal(term) for term in shown])
    cut = f" (first {MOST_TERMS} terms)" * (len(shown) < len(terms))
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"{'Odds ratio' if ratios else 'Estimate'} and 95% interval{cut}")
    ax.grid(axis="x", color="0.9")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return with_fallback_fonts(figure)
