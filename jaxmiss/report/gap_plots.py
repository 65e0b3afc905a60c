"""Plots of where a table's gaps are."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.report.figures import ACCENT, INK, literal, with_fallback_fonts

KINDS = ("matrix", "patterns")
MOST_COLUMNS, MOST_BANDS, MOST_PATTERNS = 60, 500, 20
OBSERVED = "#e4edf3"


def _cells(ax: Any, shares: np.ndarray, labels: list[str], rows: int) -> None:
    from matplotlib.colors import LinearSegmentedColormap

    colours = LinearSegmentedColormap.from_list("gaps", [OBSERVED, ACCENT])
    extent = -0.5, len(labels) - 0.5, rows + 0.5, 0.5
    ax.imshow(shares, aspect="auto", interpolation="none", cmap=colours, vmin=0, vmax=1, extent=extent)
    ax.vlines(np.arange(len(labels) - 1) + 0.5, 0.5, rows + 0.5, color="white", linewidth=1)
    ax.set_xticks(range(len(labels)), labels, rotation=50, ha="right", rotation_mode="anchor", fontsize=9)
    ax.spines[:].set_visible(False)


def _label(name: Any) -> str:
    return literal(name, 24)


def _matrix(figure: Any, gaps: pd.DataFrame, of: int) -> None:
    """Rows in their order. A long table is drawn in bands, each as dark as its share of gaps."""
    ax, n = figure.subplots(), len(gaps)
    edges = np.linspace(0, n, min(n, MOST_BANDS) + 1).astype(int)
    shares = np.add.reduceat(gaps.to_numpy(), edges[:-1], dtype=np.int32) / np.diff(edges)[:, None]
    percent = [f" ({'<1%' if 0 < share < 0.005 else format(share, '.0%')})" if share else "" for share in gaps.mean()]
    _cells(ax, shares, [_label(name) + share for name, share in zip(gaps, percent, strict=True)], n)
    ax.set_ylabel("Row" + " (darker: more gaps)" * (n > MOST_BANDS))
    ax.yaxis.get_major_locator().set_params(integer=True)
    figure.suptitle("Gaps, in orange" + f" (the {gaps.shape[1]} of {of} columns with most)" * (gaps.shape[1] < of))


def _patterns(figure: Any, gaps: pd.DataFrame, patterns: pd.DataFrame) -> None:
    shown, counts = patterns.iloc[:MOST_PATTERNS], gaps.sum().sort_values(ascending=False, kind="stable")
    names, place = list(counts.index[counts > 0] if counts.any() else counts.index), np.arange(1, len(shown) + 1)
    grid, bars = figure.subplots(1, 2, sharey=True, width_ratios=[max(len(names), 5), 4 + len(names) / 5])
    _cells(
        grid,
        np.array([[name in missing for name in names] for missing in shown["missing"]]),
        list(map(_label, names)),
        len(shown),
    )
    grid.hlines(place[:-1] + 0.5, -0.5, len(names) - 0.5, color="white", linewidth=1)
    bars.bar_label(bars.barh(place, shown["rows"], color=INK), fmt="{:,.0f}", padding=2, fontsize=8)
    bars.set(xlim=(0, 1.25 * shown["rows"].max()), ylim=(len(shown) + 0.5, 0.5), xticks=[], yticks=[], xlabel="Rows")
    bars.spines[["top", "right", "bottom"]].set_visible(False)
    part = f" ({len(shown)} of {len(patterns):,}, with {shown['share'].sum():.0%} of the rows)"
    figure.suptitle("Patterns of gaps" + part * (len(shown) < len(patterns)))


def figure(gaps: pd.DataFrame, patterns: pd.DataFrame, kinds: Sequence[str]) -> Any:
    """One panel of each of `kinds`, side by side if the table is narrow."""
    from matplotlib import pyplot

    shown = gaps.iloc[:, np.sort(np.argsort(-gaps.sum().to_numpy(), kind="stable")[:MOST_COLUMNS])]
    rows, columns = (1, len(kinds)) if shown.shape[1] <= 16 else (len(kinds), 1)
    result = pyplot.figure(figsize=(columns * max(5.5, 2.5 + 0.2 * shown.shape[1]), 5 * rows), layout="constrained")
    for kind, part in zip(kinds, result.subfigures(rows, columns, squeeze=False).flat, strict=True):
        if kind == "matrix":
            _matrix(part, shown, gaps.shape[1])
        else:
            _patterns(part, shown, patterns)
    return with_fallback_fonts(result)
