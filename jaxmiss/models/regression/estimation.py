"""Choosing a regression's rows and method, and running its kernel: once, over resamples, or over submodels."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.effort import call
from jaxmiss.batch.replicates import replicate, stream
from jaxmiss.errors import InputError, counted
from jaxmiss.kernels.regression.exact import Copies, fit_exact
from jaxmiss.kernels.regression.model import Data, Model
from jaxmiss.kernels.regression.saem import fit_saem
from jaxmiss.kernels.regression.semiparametric import fit_semiparametric
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.regression.encoding import Encoding
from jaxmiss.tables.formula.model_frame import Formula
from jaxmiss.tables.frames import pad_rows

MAX_PARAMETERS = 3000
MAX_SCORE_CELLS = 200_000_000
MAX_SEMIPARAMETRIC_ROWS = 20_000
COPIES_PER_ROW, FEW_COPIES = 10, 200_000
HASTY_CELLS = 400_000


@dataclass(frozen=True, eq=False)
class Request:
    """What the user asked for. `frame` holds only the formula's covariates."""

    formula: Formula
    frame: pd.DataFrame
    y: np.ndarray
    auxiliary: pd.DataFrame
    linear: bool
    method: str
    ni: bool
    penalty: float
    seed: int
    tolerance: float
    max_iterations: int
    modelled: frozenset[str] = field(default_factory=frozenset)


class Arrays(NamedTuple):
    data: Data
    state: Any
    keep: Any
    penalty: Any
    copies: Copies | None
    key: Any
    tolerance: Any


@dataclass(frozen=True)
class Kernel:
    """A method with what is fixed at compile time."""

    method: str
    model: Model
    max_iterations: int
    draws: int

    def fit(self, arrays: Arrays) -> Any:
        if self.method == "saem":
            options: dict[str, Any] = {
                "tolerance": arrays.tolerance,
                "max_iterations": self.max_iterations,
                "draws": self.draws,
            }
            return fit_saem(
                jax.random.wrap_key_data(arrays.key, impl="threefry2x32"), self.model, *arrays[:4], **options
            )
        if self.method == "semiparametric":
            return fit_semiparametric(self.model, *arrays[:4])
        return fit_exact(self.model, *arrays[:5])


@dataclass(frozen=True)
class _Resampled:
    kernel: Kernel

    def __call__(self, index: Array, arrays: Arrays) -> tuple[Array, Array]:
        data = arrays.data
        if arrays.copies is None:
            data = jax.tree.map(lambda a: a[..., index], data)
        else:  # as weights, so that the copies still belong to their rows
            data = data._replace(weight=data.weight * jnp.zeros_like(data.weight).at[index].add(1.0))
        fit = self.kernel.fit(arrays._replace(data=data))
        return fit.beta, fit.status


@dataclass(frozen=True)
class _Submodel:
    kernel: Kernel

    def __call__(self, _: Array, keep: Array, arrays: Arrays) -> tuple[Array, Array]:
        fit = self.kernel.fit(arrays._replace(keep=keep))  # with one key for all, so that much of the noise cancels
        return fit.conditional_llf, fit.status


def copy_count(data: Data, levels: tuple[int, ...]) -> float:
    """How many ways there are to fill the rows' categorical gaps, over all rows."""
    return float(data.weight @ np.where(data.codes < 0, np.array(levels, float)[:, None], 1).prod(0))


def few_copies(data: Data, levels: tuple[int, ...]) -> bool:
    return copy_count(data, levels) <= max(FEW_COPIES, COPIES_PER_ROW * len(data.y))


def copies_of(data: Data, levels: tuple[int, ...]) -> Copies | None:
    """Those ways, listed."""
    if not levels:
        return None
    row = np.flatnonzero(data.weight)
    codes = np.asarray(data.codes)[:, row]
    for j, size in enumerate(levels):
        counts = np.where(codes[j] < 0, size, 1)
        row, codes = np.repeat(row, counts), np.repeat(codes, counts, axis=1)
        codes[j] = np.where(codes[j] < 0, np.arange(len(row)) - np.repeat(counts.cumsum() - counts, counts), codes[j])
    return Copies._make([pad_rows(row, 0), pad_rows(codes.T, 0).T, pad_rows(np.ones(len(row), bool), False)])


def informative(seen: np.ndarray, scored: np.ndarray, modelled: Any = False) -> np.ndarray:
    """The rows without a response that can inform the covariates' model, given which covariates (n, p) are `seen`."""
    complete = seen[scored].all(0) & np.logical_not(modelled)
    return ~scored & seen[:, complete].all(1) & seen[:, ~complete].any(1)


def _choose_rows(request: Request) -> tuple[np.ndarray, list[str]]:
    seen, scored, n = request.frame.notna().to_numpy(), ~np.isnan(request.y), len(request.y)
    if request.method == "complete_case":
        used = scored & seen.all(1)
        if not used.any():
            raise InputError("No row is complete. Use method='auto', which takes every row.")
        return used, [f"Dropped {n - used.sum()} of {n} rows for their gaps."] if not used.all() else []
    helps = informative(seen, scored, request.frame.columns.isin(request.modelled))
    # Not if that model involves the response.
    helps &= not (request.ni or request.auxiliary.shape[1] or request.method == "semiparametric")
    notes, dropped = [], (~scored & ~helps).sum()
    if helps.any():
        notes.append(f"The covariates' model also uses {counted(helps.sum(), 'row')} without a response.")
    return scored | helps, notes + [f"Dropped {dropped} of {n} rows that lack the response."] * int(dropped > 0)


def too_few_rows(rows: int, coefficients: int) -> str:
    return f"The rows with a response ({rows}) are too few for {counted(coefficients, 'coefficient')}."


class Estimation:
    """A request, encoded and ready to run."""

    def __init__(self, request: Request) -> None:
        self.request = request
        used, self.notes = _choose_rows(request)
        frame, y, auxiliary = request.frame.loc[used], request.y[used], request.auxiliary.loc[used]
        self.encoding = encoding = Encoding(
            request.formula, frame, y, auxiliary, request.modelled, request.method == "semiparametric"
        )
        self.used, self.y = used, y
        self.n, self.scored = len(y), int((~np.isnan(y)).sum())
        if self.scored <= encoding.keep.sum() and (request.linear or not request.penalty):
            raise InputError(too_few_rows(self.scored, len(encoding.keep)))
        if not request.linear and np.nanmin(y) == np.nanmax(y):
            raise InputError("The response has only one value in the rows used.")
        data = encoding.data(encoding.values, y, encoding.auxiliary(auxiliary))
        model = encoding.model(request.linear, request.ni)
        self.method = self._choose_method(model, data)
        self.notes += encoding.notes + (encoding.scale_notes() if self.method != "semiparametric" else [])
        copies = copies_of(data, model.levels) if self.method == "exact" else None
        draws = 2 * int(np.clip(2e6 / len(data.y), 100, 2000))
        self.kernel = Kernel(self.method, model, request.max_iterations, draws)
        key, tolerance = stream("saem", request.seed), np.array(request.tolerance)
        self.arrays = Arrays(data, encoding.state, encoding.keep, np.array(request.penalty), copies, key, tolerance)
        self._check_size()

    def _choose_method(self, model: Model, data: Data) -> str:
        asked = self.request.method
        if not self.encoding.incomplete:
            if asked in ("saem", "semiparametric") or self.request.ni or self.request.auxiliary.shape[1]:
                self.notes.append("No covariate has gaps, so this is the ordinary complete-data fit.")
            return "exact"
        if asked not in ("auto", "exact"):
            return asked
        obstacle = None
        if model.ni:
            obstacle = "the missingness is modelled"
        elif not self.encoding.is_linear_in_gaps(data):
            obstacle = "an incomplete continuous covariate is transformed or in an interaction"
        elif not few_copies(data, model.levels):
            obstacle = "the missing categories have too many combinations"
        if obstacle and asked == "exact":
            raise InputError(f"The exact method does not apply, because {obstacle}. Use method='saem'.")
        if asked == "auto":
            self.notes.append(f"Chose SAEM, because {obstacle}." if obstacle else "Chose the exact likelihood.")
        return "saem" if obstacle else "exact"

    @cached_property
    def parameters(self) -> int:
        """About how many the joint model has."""
        (q, _), model = self.arrays.data.x.shape, self.kernel.model
        regressors, incomplete = 2 + len(self.arrays.data.z) + sum(model.levels), q + len(model.levels)
        covariates = (q + sum(model.levels)) * regressors + q * (q + 1) // 2
        return len(self.encoding.keep) + covariates + model.ni * incomplete * (regressors + q)

    @property
    def _cells(self) -> int:
        """About how many numbers one fit holds."""
        n = len(self.arrays.data.y)
        if self.method == "semiparametric":
            return 4 * int(n**1.5) * len(self.encoding.keep)
        return (n if self.arrays.copies is None else len(self.arrays.copies.row)) * self.parameters * 4

    def _check_size(self) -> None:
        if self.parameters > MAX_PARAMETERS:
            raise InputError(
                f"The joint model has about {self.parameters:,} parameters; the limit is {MAX_PARAMETERS:,}."
            )
        if self.method == "semiparametric" and (self.n > MAX_SEMIPARAMETRIC_ROWS or self._cells > 2 * MAX_SCORE_CELLS):
            raise InputError(
                f"The semiparametric method takes at most {MAX_SEMIPARAMETRIC_ROWS:,} rows, and fewer with many terms."
            )
        if (self.method == "saem" or self.kernel.model.levels) and self.n * self.parameters > MAX_SCORE_CELLS:
            raise InputError(
                f"Rows times parameters ({self.n:,} x {self.parameters:,}) exceed the limit of {MAX_SCORE_CELLS:,}."
            )

    def run(self) -> Any:
        return call(Kernel.fit, self.kernel, self.arrays, hasty=self.method != "saem" and self._cells < HASTY_CELLS)

    def resampler(self) -> Resampler:
        keep = self.encoding.keep
        # A refit's own noise adds to the bootstrap's variance, by 1% at this tolerance.
        arrays = self.arrays._replace(tolerance=np.array(max(0.1, self.request.tolerance)))
        kernel = replace(self.kernel, draws=0, max_iterations=min(self.kernel.max_iterations, 2000))
        take = np.where(keep, np.arange(len(keep)), -1)
        return Resampler(_Resampled(kernel), np.arange(len(arrays.data.y)), arrays, self.n, take, cells=self._cells)

    def submodels(self, keeps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The conditional log-likelihood and the status with only the coefficients `keeps` (count, k)."""
        return replicate(_Submodel(self.kernel), self.arrays, len(keeps), self.arrays.key, 8 * self._cells, keeps)
