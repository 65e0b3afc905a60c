"""The tipping-point grid: one treatment effect as the deltas of its two arms vary."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_integer
from jaxmiss.kernels.trials.ancova import Ancova
from jaxmiss.models.result import Plotted
from jaxmiss.report import figures, text, trial_plots
from jaxmiss.report.document import Document
from jaxmiss.tables.frames import LARGEST

MAX_POINTS = 2000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Tipping(Plotted):
    """Each frame has a row per delta of the reference arm, and a column per delta of the other arm.

    `boundary` gives, for each delta of the reference arm, the other arm's delta at which the p-value is `alpha`
    with the effect's sign unchanged. It is solved exactly, so it can lie outside the grid, and is NaN if there is
    none. `point` is its value when the reference arm has no delta.
    """

    title: str
    arms: tuple[str, str]  # the labels of the reference and of the other arm
    alpha: float
    estimate: pd.DataFrame
    std_error: pd.DataFrame
    df: pd.DataFrame
    p_value: pd.DataFrame
    boundary: pd.Series
    point: float
    significant: bool  # without deltas
    status: str
    notes: tuple[str, ...] = ()
    _height = 4.4

    def tidy(self) -> pd.DataFrame:
        """One row per pair of deltas."""
        from scipy.special import stdtrit

        index = pd.MultiIndex.from_product(self.estimate.axes)
        names = "estimate", "std_error", "df", "p_value"
        table = pd.DataFrame({name: getattr(self, name).to_numpy().ravel() for name in names}, index)
        half = table["std_error"] * stdtrit(table["df"], 1 - self.alpha / 2)
        return table.assign(conf_low=table["estimate"] - half, conf_high=table["estimate"] + half)

    @property
    def conclusion(self) -> str:
        """The tipping point in words."""
        state = f"The effect is {'' if self.significant else 'not '}significant at {self.alpha:g} without deltas"
        if np.isnan(self.point):
            return f"{state}, and no delta for {self.arms[1]} alone changes that."
        change = "ceases to be" if self.significant else "becomes so"
        return (
            f"{state}. It {change} when {text.number(self.point)} is added to the imputed outcomes of {self.arms[1]}."
        )

    def _document(self) -> Document:
        shown = self.boundary.iloc[np.unique(np.linspace(0, len(self.boundary) - 1, 11).round().astype(int))]
        table = pd.DataFrame([shown.to_numpy()], [f"boundary for {self.arms[1]}"], map(text.number, shown.index))
        heading = [self.title, *[f"status {self.status}"] * (self.status != "ok"), self.conclusion]
        tables = {"Boundary": table.rename_axis(columns=f"delta for {self.arms[0]}")}
        return Document(heading, tables, self.notes, figures=[self.plot])

    def _panels(self) -> dict[str, figures.Panel]:
        """Heat maps, with the boundary."""
        return {name: partial(trial_plots.tipping, grid=self, measure=name) for name in ("p_value", "estimate")}


class Surface:
    """A `contrast` (q,) as a function of the deltas of the arms `pair`, with the other arms' held at `delta`."""

    def __init__(self, ancova: Ancova, contrast: np.ndarray, delta: np.ndarray, pair: tuple[int, int]) -> None:
        self._ancova, self._contrast = ancova, contrast
        moves = np.eye(len(delta))[list(pair)]
        weights = np.c_[[1.0, 0.0, 0.0], np.vstack([delta * (1 - moves.sum(0)), moves])]
        self._slopes = weights @ ancova.coefficients @ contrast
        self._cov = weights @ np.einsum("i,aibj,j->ab", contrast, ancova.total, contrast) @ weights.T

    def at(self, reference: Any, other: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The estimate, its variance and its degrees of freedom."""
        weights = np.stack(np.broadcast_arrays(1.0, reference, other), -1)
        variance = (weights @ self._cov * weights).sum(-1)
        return weights @ self._slopes, variance, self._ancova.freedom(self._contrast, variance, np)

    def boundary(self, reference: np.ndarray, alpha: float) -> np.ndarray:
        """The root nearest zero of estimate^2 = t^2 variance, which is a quadratic once t has settled."""
        from scipy.special import stdtrit

        (estimate, variance, df), slope, cov = self.at(reference, 0.0), self._slopes[2], self._cov
        with np.errstate(all="ignore"):
            for _ in range(1 if self._ancova.each is None else 12):
                t2 = stdtrit(df, 1 - alpha / 2) ** 2
                a, b = slope**2 - t2 * cov[2, 2], slope * estimate - t2 * (cov[0, 2] + reference * cov[1, 2])
                roots = (-b + np.array([[-1], [1]]) * np.sqrt(b * b - a * (estimate**2 - t2 * variance))) / a
                roots = np.where((estimate + slope * roots) * self._slopes[0] > 0, roots, np.inf)
                root = np.take_along_axis(roots, np.abs(roots).argmin(0)[None], 0)[0]
                df = self.at(reference, np.where(np.isfinite(root), root, 0.0))[2]
        return np.where(np.isfinite(root), root, np.nan)


def read_grid(name: str, values: Any, most: int = MAX_POINTS) -> np.ndarray:
    """Distinct numbers in rising order."""
    try:
        grid = np.unique(np.atleast_1d(np.asarray(values, float)))
    except (TypeError, ValueError):
        grid = np.zeros(0)
    if not 0 < len(grid) <= most or not (np.abs(grid) < LARGEST).all():
        raise InputError(f"{name} must list from 1 to {most:,} finite numbers, such as np.linspace(-5, 5, 21).")
    return grid


def tipping(surface: Surface, deltas: tuple[Any, Any], points: int, alpha: float, sd: float, **labels: Any) -> Tipping:
    """`deltas` are the reference's and the other arm's. The default spans the tipping point and the outcome's `sd`."""
    from scipy.special import stdtr

    alpha, points = check_between("alpha", alpha, 0, 1), check_integer("points", points, 2, MAX_POINTS)
    point = surface.boundary(np.zeros(1), alpha)[0]
    reach = np.clip(1.5 * np.nan_to_num(np.abs(point)), sd, 20 * sd)
    unit = 10 ** np.floor(np.log10(reach)) / 2
    other = np.linspace(-1, 1, points) * unit * np.ceil(reach / unit)
    other = other if deltas[1] is None else read_grid("delta", deltas[1])
    reference = other if deltas[0] is None else read_grid("reference_delta", deltas[0])
    index, columns = pd.Index(reference, name="reference_delta"), pd.Index(other, name="delta")

    def measures(estimate: np.ndarray, variance: np.ndarray, df: np.ndarray) -> dict[str, np.ndarray]:
        error = np.sqrt(variance)
        return {"estimate": estimate, "std_error": error, "df": df, "p_value": 2 * stdtr(df, -np.abs(estimate / error))}

    grid = measures(*surface.at(reference[:, None], other))
    return Tipping(
        **labels,
        alpha=alpha,
        boundary=pd.Series(surface.boundary(reference, alpha), index, name="delta"),
        point=float(point),
        significant=bool(measures(*surface.at(0.0, 0.0))["p_value"] < alpha),
        **{name: pd.DataFrame(values, index, columns) for name, values in grid.items()},
    )
