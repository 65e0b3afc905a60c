"""A linear mixed model bound to its data: checked, arranged for the kernels, and fitted."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxmiss.batch.effort import call
from jaxmiss.errors import InputError
from jaxmiss.kernels.mixed import components
from jaxmiss.kernels.mixed.components import Units
from jaxmiss.kernels.mixed.fitting import MixedFit, fit_lmm
from jaxmiss.kernels.mixed.model import Model, Rows
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.mixed.conditioning import condition, refuse_repeated_effects, same_groups, spans
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.layout import arrange

TOLERANCE = 1e-10
FEW = 40  # groups, below which the likelihood can have several maxima


class Estimate(NamedTuple):
    """The kernel's fit, and the variance components in the user's units and the model's order."""

    fit: Any
    components: np.ndarray
    errors: np.ndarray
    reml: bool


def fit_with_components(
    model: Model, rows: Rows, units: Units, reml: Any, start: Any, method: str, max_iterations: int
) -> tuple[MixedFit, Array, Array]:
    fit = fit_lmm(model, rows, reml, start, TOLERANCE, method=method, max_iterations=max_iterations)
    return fit, *components.estimate(model, units, fit)


class Problem:
    def __init__(self, data: Dataset) -> None:
        self.data = data
        if data.visits:
            data.visits.check_response(data.y)
        self.arrays, self.keep, self.basis = condition(data)
        self._refuse_the_unidentifiable()
        self.layout = arrange(self.arrays)
        effects = tuple(self.basis.random[j] for j in self.layout.order)
        self.units = Units(effects, np.float64(self.basis.scale**2 * self.basis.weight))
        self.notes = data.notes_with(self.keep) + (data.visits.notes if data.visits else [])

    def _refuse_the_unidentifiable(self) -> None:
        data = self.data
        refuse_repeated_effects(data, self.arrays)
        for term in data.terms:
            name, codes, count = term.grouping.name, term.grouping.codes, term.grouping.count
            if "Intercept" not in term.names:
                continue
            if count == data.n and (data.weight is None or np.ptp(data.weight) == 0) and data.visits is None:
                raise InputError(f"Each {name!r} has one row, so its variance cannot be told from the residual one.")
            kind = data.visits.term.kind if data.visits else ""
            if data.visits and kind in ("us", "cs", "toep") and same_groups(codes, data.visits.subjects.codes):
                raise InputError(
                    f"{kind} already holds the covariance that a random intercept for {name!r} would add, so the two "
                    "cannot be told apart. Keep one, or use ar1 or sp_exp beside the intercept."
                )

    def _starts(self, first: MixedFit) -> list[np.ndarray]:
        """Further starts, where the first may have led to a lower maximum or none."""
        model, few = self.layout.model, any(term.grouping.count < FEW for term in self.data.terms)
        if not model.terms or not (few or first.status == Status.NOT_CONVERGED) or self.layout.cells > 2e6:
            return []
        starts = [np.where(model.is_factor, size, 1.0) * model.start for size in (0.05, 20.0)]
        rng = np.random.default_rng(0)
        for _ in range(6 * (model.is_factor.sum() > 1)):
            starts.append(model.start.copy())
            for term, part in zip(model.terms, model.parts, strict=True):
                factor = rng.normal(size=(term.q, term.q)) * np.exp(1.5 * rng.normal(size=term.q))
                starts[-1][part] = linalg.vech(np.linalg.cholesky(factor @ factor.T + 1e-4 * np.eye(term.q)))
        return starts

    def fit(self, reml: bool, method: str, max_iterations: int, first: Estimate | None = None) -> Estimate:
        """`first` is the fit from the usual start, if a batch has made it."""

        def run(start: np.ndarray) -> Estimate:
            arguments = self.layout.model, self.layout.rows, self.units, np.float64(reml), start
            return Estimate._make([*call(fit_with_components, *arguments, method, max_iterations), reml])

        best = first or run(self.layout.model.start)
        for other in map(run, self._starts(best.fit)):
            settles = other.fit.status <= Status.BOUNDARY < best.fit.status
            if other.fit.llf > best.fit.llf + (-1e-6 if settles else 1e-6):
                best = other
        return best

    def llf(self, estimate: Estimate) -> float:
        """In the user's units."""
        jacobian = np.log(np.abs(np.diagonal(self.basis.fixed))).sum() * estimate.reml
        return float(estimate.fit.llf - self.data.n * np.log(self.basis.scale) + jacobian)

    def special_case(self, of: "Problem") -> tuple[bool, int]:
        """Apart from the columns, whether this is a special case `of` another, and how many variances that zeroes."""
        return spans(of.arrays.x, (self.data.encode().offset - of.data.encode().offset) * np.ones((1, self.data.n))), 0

    @cached_property
    def hypotheses(self) -> Hypotheses:
        return self.data.hypotheses(self.keep)

    @cached_property
    def component_names(self) -> list[str]:
        """In the model's order."""
        residual = self.data.visits.component_names() if self.data.visits else ["var[Residual]"]
        return self.data.component_names(self.layout.order) + residual

    @property
    def shown_components(self) -> list[str]:
        """In the formula's order."""
        first = self.data.component_names(list(range(len(self.data.terms))))
        return first + self.component_names[len(first) :]
