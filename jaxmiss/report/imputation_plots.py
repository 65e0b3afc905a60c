"""Plots of multiple imputations: the chains, the drawn values, and analyses side by side."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.figures import ACCENT, INK, figure, literal
from jaxmiss.report.fit_plots import LONGEST_TERM, MOST_TERMS

MOST_PANELS, MOST_TRACES, MOST_CHAINS = 24, 12, 20
FEW_VALUES = 8
STATISTICS = {
    "mean": "Mean of the imputed",
    "sd": "Their standard deviation",
    "association": "Mean squared correlation",
}


def _title(title: str, shown: int, of: int) -> str:
    return title + f" (first {shown} of {of} columns)" * (shown < of)


def traces(trace: pd.DataFrame, rhat: pd.DataFrame) -> Any:
    """A row of panels for each column in `rhat`, with a line for each chain."""
    names = list(rhat.index[:MOST_TRACES])

    def panel(ax: Any, name: Hashable, statistic: str) -> None:
        lines = trace.xs(name)[statistic].unstack("imputation")
        ax.plot(lines.iloc[:, :MOST_CHAINS], linewidth=0.6, alpha=0.6)
        ax.plot(lines.mean(axis=1), color="black")
        ax.xaxis.get_major_locator().set_params(integer=True)
        if np.isfinite(value := rhat.loc[name, statistic]):
            ax.set_title(f"R-hat {value:.2f}", loc="right", fontsize=8, pad=2)
        ax.set_title(STATISTICS[statistic] * (name == names[0]), loc="left", fontsize=10)
        ax.set_ylabel(literal(name, 20) * (statistic == "mean"))
        ax.set_xlabel("Sweep (black: mean of the chains)" * (name == names[-1]))

    panels = [partial(panel, name=name, statistic=statistic) for name in names for statistic in STATISTICS]
    return figure(_title("Chains of imputations", len(names), len(rhat)), panels, 1.8, 3.6)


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
    ax.plot(centres, np.transpose([curve(values) for values in drawn]), color=ACCENT, linewidth=0.5, alpha=0.4)
    ax.plot(centres, curve(np.concatenate(drawn)), color=ACCENT, linewidth=2)
    ax.set(ylim=0, yticks=[], ylabel="Density")


def _shares(ax: Any, observed: pd.Series, drawn: list[pd.Series]) -> None:
    levels = list(pd.factorize(pd.concat([part for part in (observed, *drawn) if len(part)]), sort=True)[1])
    place = np.arange(len(levels))
    shares = np.array([[(part == level).mean() for level in levels] for part in (observed, *drawn)], float)
    ax.bar(place, shares[0], color=INK, alpha=0.35)
    ax.plot(place + np.linspace(-0.2, 0.2, len(drawn))[:, None], shares[1:], ".", color=ACCENT, markersize=3, alpha=0.6)
    ax.hlines(shares[1:].mean(0), place - 0.3, place + 0.3, color=ACCENT, linewidth=2)
    labels = [literal(f"{level:g}" if isinstance(level, float) else level, 16) for level in levels]
    ax.set_xticks(place, labels, **({"rotation": 45, "ha": "right"} if len("".join(labels)) > 24 else {}))
    ax.set(ylim=0, ylabel="Share")


def distributions(data: pd.DataFrame, drawn: dict[Hashable, list[pd.Series]], of: int) -> Any:
    """A panel for each column in `drawn`, which holds each imputation's values."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    def panel(ax: Any, name: Hashable) -> None:
        observed, copies = data[name].dropna(), drawn[name]
        levelled = pd.api.types.infer_dtype(copies[0]) in ("string", "categorical", "boolean")
        if levelled or pd.concat([observed, *copies]).nunique() <= FEW_VALUES:
            _shares(ax, observed, copies)
        else:
            _densities(ax, observed.to_numpy(float), [copy.to_numpy(float) for copy in copies])
        ax.set_title(f"{literal(name, 24)} ({len(copies[0]):,} missing)", fontsize=10)

    panels = [partial(panel, name=name) for name in drawn]
    result = figure(_title("Observed and imputed values", len(drawn), of), panels, 2.8, 3.3, 4)
    keys = [
        Patch(color=INK, alpha=0.35),
        Line2D([], [], color=ACCENT, linewidth=2),
        Line2D([], [], color=ACCENT, linewidth=0.5, marker="."),
    ]
    result.legend(keys, ["Observed", "Imputed", "One imputation"], loc="outside lower center", ncols=3, frameon=False)
    return result


def _analyses(ax: Any, tables: dict[str, pd.DataFrame], terms: list[str], ratios: bool) -> None:
    from matplotlib import ticker

    shown = terms[:MOST_TERMS]
    place = np.arange(len(shown))
    styles = zip(tables.items(), ["0.45", ACCENT, INK], "soD", strict=False)
    for j, ((label, table), colour, marker) in enumerate(styles):
        values = table.reindex(shown)[["estimate", "conf_low", "conf_high"]].to_numpy().T
        values = np.where(np.isfinite(values).all(0), np.exp(np.clip(values, -50, 50)) if ratios else values, np.nan)
        y = place + (j - (len(tables) - 1) / 2) / (len(tables) + 1)
        ax.hlines(y, values[1], values[2], color=colour)
        ax.plot(values[0], y, marker, color=colour, markersize=5, label=label)
    if ratios:
        ax.set_xscale("log")
        ax.update_datalim([(1, 0)])
        ax.autoscale_view()
        if (decades := np.diff(np.log10(ax.get_xlim()))[0]) < 3:
            even = ticker.MaxNLocator(6, steps=[1, 2, 5, 10])  # these steps put a tick at 1
            ax.xaxis.set_major_locator(even if decades < 0.8 else ticker.LogLocator(subs=(1, 2, 5)))
        ax.xaxis.set(major_formatter=ticker.FormatStrFormatter("%g"), minor_formatter=ticker.NullFormatter())
    ax.axvline(float(ratios), color="0.4", linewidth=0.8)
    ax.set_yticks(place, [literal(term, LONGEST_TERM) for term in shown])
    cut = f" (first {MOST_TERMS} terms)" * (len(shown) < len(terms))
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"{'Odds ratio' if ratios else 'Estimate'} and 95% interval{cut}")
    ax.grid(axis="x", color="0.9")
    ax.figure.legend(loc="outside lower center", ncols=3, frameon=False)


def side_by_side(title: str, tables: dict[str, pd.DataFrame], terms: list[str], ratios: bool) -> Any:
    """A forest plot with a line for each term and analysis. With `ratios`, the estimates are log odds."""
    height = 1.5 + 0.17 * min(len(terms), MOST_TERMS) * (len(tables) + 1)
    return figure(title, [partial(_analyses, tables=tables, terms=terms, ratios=ratios)], height, 8.0)
