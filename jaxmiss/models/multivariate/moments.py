"""Fits whose parameters are a mean vector and a covariance matrix."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.errors import InputError
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.models.fit import Fit
from jaxmiss.report import figures, fit_plots
from jaxmiss.tables.frames import Columns, as_frame, numbers, select

MAX_COLUMNS = 500
MAX_COLUMNS_WITH_ERRORS = 100


def check_width(p: int, limit: int, remedy: str = "Choose fewer with `columns`.") -> None:
    if p > limit:
        raise InputError(f"The model has {p} columns; the limit is {limit}. {remedy}")


def read(data: Any, columns: Columns, limit: int = MAX_COLUMNS) -> tuple[pd.DataFrame, list[Hashable], np.ndarray]:
    """The frame, the names of its `columns`, and their values (n, p)."""
    frame = as_frame(data)
    names = select(frame.columns, columns)
    check_width(len(names), limit)
    return frame, names, numbers(frame, names, ", or leave it out with `columns`")


def pack(mean: Array, cov: Array) -> Array:
    """(mean, vech cov), the order in which kernels hold these parameters."""
    return jnp.concatenate([mean, linalg.vech(cov)])


class MomentTerms(NamedTuple):
    """The terms in the order shown: means, variances, then covariances. `i` and `j` index the last two kinds."""

    names: list[Hashable]
    i: np.ndarray
    j: np.ndarray

    @classmethod
    def of(cls, names: list[Hashable]) -> "MomentTerms":
        upper, diagonal = np.triu_indices(len(names), 1), np.arange(len(names))
        return cls(names, np.r_[diagonal, upper[0]], np.r_[diagonal, upper[1]])

    def labels(self, prefix: str = "") -> list[str]:
        pairs = ((self.names[i], self.names[j], i == j) for i, j in zip(self.i, self.j, strict=True))
        second = [f"var{prefix}[{a}]" if same else f"cov{prefix}[{a},{b}]" for a, b, same in pairs]
        return [f"mean{prefix}[{name}]" for name in self.names] + second

    def values(self, mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
        return np.r_[mean, cov[self.i, self.j]]

    def links(self) -> np.ndarray:
        return np.r_[np.zeros(len(self.names), int), np.where(self.i == self.j, Link.LOG, Link.IDENTITY)]

    def positions(self, fitted: np.ndarray | None = None) -> np.ndarray:
        """Where each term lies in `pack` of the columns marked `fitted`, or -1."""
        fitted = np.ones(len(self.names), bool) if fitted is None else fitted
        rank = np.cumsum(fitted) - 1
        second = fitted.sum() + rank[self.j] * (rank[self.j] + 1) // 2 + rank[self.i]
        return np.r_[np.where(fitted, rank, -1), np.where(fitted[self.i] & fitted[self.j], second, -1)]

    def fields(self, mean: np.ndarray, cov: np.ndarray) -> dict[str, Any]:
        """The arguments of `MomentsFit` that follow from the estimates."""
        return {
            "columns": tuple(self.names),
            "terms": tuple(self.labels()),
            "_estimates": self.values(mean, cov),
            "_links": self.links(),
        }


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MomentsFit(Fit):
    """Estimates of the `mean`, `cov` and `corr` of `columns`."""

    columns: tuple[Hashable, ...]

    def _frame(self, matrix: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(matrix, index=list(self.columns), columns=list(self.columns), copy=True)

    @property
    def mean(self) -> pd.Series:
        return pd.Series(self._estimates[: len(self.columns)], index=list(self.columns), name="mean", copy=True)

    @property
    def cov(self) -> pd.DataFrame:
        p, terms = len(self.columns), MomentTerms.of(list(self.columns))
        matrix = np.empty((p, p))
        matrix[terms.i, terms.j] = matrix[terms.j, terms.i] = self._estimates[p:]
        return self._frame(matrix)

    @property
    def corr(self) -> pd.DataFrame:
        sd = np.sqrt(np.diagonal(self.cov))
        return self.cov / np.outer(sd, sd)

    def _panels(self) -> dict[str, figures.Panel]:
        panels: dict[str, figures.Panel] = {
            "means": partial(fit_plots.forest, table=self.tidy().iloc[: len(self.columns)])
        }
        if len(self.columns) > 1:
            panels["correlations"] = partial(fit_plots.correlations, matrix=self.corr)
        return panels
