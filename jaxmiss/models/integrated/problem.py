"""A generalised or nonlinear mixed model bound to its data."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxmiss.batch.effort import call
from jaxmiss.errors import InputError, check_integer, listing
from jaxmiss.kernels.integrated.fitting import RUNGS, STILL, IntegratedFit, estimate_components, fit_integrated, ladder
from jaxmiss.kernels.integrated.model import Model, Moments
from jaxmiss.kernels.mixed.components import Units
from jaxmiss.kernels.numerics.quadrature import MAX_NODES
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.integrated.stacks import Stacks
from jaxmiss.models.mixed.conditioning import Basis
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.layout import Arrays

MAX_POINTS = 1_000_000
MAX_EFFECTS = 12  # per group of the largest grouping
LITTLE_WORK = 400_000  # cells times parameters times points, below which compiling takes far longer than fitting


class Arranged(NamedTuple):
    model: Any
    rows: Any
    stacks: Stacks


class Estimate(NamedTuple):
    """The kernel's fit, and the variance components in the user's units and the model's order."""

    fit: Any
    components: Any
    errors: Any


def _fit(model: Model, rows: Any, units: Units, start: Any, *options: Any) -> tuple[IntegratedFit, Array, Array]:
    fit = fit_integrated(model, rows, model.start(rows) if start is None else start, *options)  # type: ignore[attr-defined]
    return fit, *estimate_components(model, units, fit.x, fit.cov)


def _moments(model: Model, x: Array, rows: Any, u: Array) -> Moments:
    return model.moments(x, rows, u)


class Problem:
    """Each row has r linear predictors phi: the one of a generalised model, or the parameters of a curve."""

    data: Dataset
    keep: np.ndarray  # which of the coefficients are not aliased
    basis: Basis
    order: list[int]  # the formula's terms, in the model's order
    arranged: Arranged
    units: Units
    arrays: Arrays  # the columns, orthonormal in the mean, that say which models are special cases of this one
    targets: tuple[np.ndarray, list[np.ndarray]]  # the predictor of each coefficient, and of each term's effects
    steps: np.ndarray  # (r,): a change of moderate size in each predictor
    extra_names: list[str]
    start: np.ndarray | None = None
    penalty = 0.0
    discrete = False

    @property
    def model(self) -> Any:
        return self.arranged.model

    @property
    def size(self) -> int:
        """How many parameters there are."""
        return int(self.keep.sum()) + self.model.covariance.k + len(self.model.extras)

    @property
    def prior(self) -> np.ndarray:
        return np.zeros((self.size, self.size))

    @property
    def notes(self) -> list[str]:
        return self.data.notes_with(self.keep)

    @property
    def resampled(self) -> Arranged:
        """The rows as independent responses."""
        return self.arranged

    @property
    def observed(self) -> np.ndarray:
        """The response on the scale of the predictions."""
        return self.data.y

    def centre(self, phi: np.ndarray, loadings: np.ndarray, inputs: Any) -> np.ndarray:
        """The link of the mean (n,), averaged over phi (r, n) plus `loadings` (r, k, n) times standard normals."""
        raise NotImplementedError

    def mean(self, centre: np.ndarray) -> np.ndarray:
        """The inverse of the link."""
        return centre

    def special_case(self, of: Any) -> tuple[bool, int]:
        """Apart from the columns, whether this is a special case `of` another, and how many variances that zeroes."""
        raise NotImplementedError

    def check_nodes(self, nodes: Any) -> int | None:
        effects = sum(self.model.terms)
        if nodes is None:
            return 1 if len(self.data.groupings) > 1 else None
        if check_integer("nodes", nodes, 1, MAX_NODES) > 1 and len(self.data.groupings) > 1:
            raise InputError(
                f"Quadrature needs one grouping, and the formula has {listing(self.data.groupings)}. Leave nodes out "
                "for Laplace's approximation."
            )
        if int(nodes) ** effects > MAX_POINTS:
            raise InputError(
                f"{nodes} nodes for each of {effects} effects make {int(nodes) ** effects:,} points; the limit is "
                f"{MAX_POINTS:,}."
            )
        return int(nodes)

    def hasty(self) -> bool:
        """Whether to compile in haste. It does not depend on the nodes, so that all rules share one program."""
        points = 4 ** sum(self.model.terms) if len(self.data.groupings) == 1 else 8
        return self.arranged.rows.y.size * self.size * points < LITTLE_WORK

    def fit(self, nodes: int | None, max_iterations: int = 200) -> Estimate:
        (model, rows, _), rules = self.arranged, ladder(sum(self.model.terms), nodes)
        options = rules, self.prior, np.float64(1e-10), np.int64(max_iterations)
        return Estimate(*call(_fit, model, rows, self.units, self.start, *options, hasty=self.hasty()))

    def llf(self, estimate: Estimate) -> float:
        return float(estimate.fit.llf)

    def moments(self, estimate: Estimate) -> Moments:
        """Of the rows used, at the modes."""
        model, rows, stacks = self.arranged
        found = call(_moments, model, estimate.fit.x, rows, estimate.fit.modes, hasty=True)
        return Moments(*(np.asarray(a).ravel()[stacks.place] for a in found))

    def factors(self, x: np.ndarray) -> list[np.ndarray]:
        """In the formula's order."""
        own = self.model.split(x)[1]
        return [own[self.order.index(j)] for j in range(len(own))]

    def modes(self, u: np.ndarray) -> list[np.ndarray]:
        """Each term's u (groups, q), in the formula's order."""
        parts = np.split(u, np.cumsum(self.model.terms))
        return [own.T[: term.grouping.count] for own, term in zip(parts, self.data.terms, strict=False)]

    @cached_property
    def component_names(self) -> list[str]:
        """In the model's order."""
        return self.data.component_names(self.order) + self.extra_names

    @property
    def shown_components(self) -> list[str]:
        """In the formula's order."""
        return self.data.component_names(sorted(self.order)) + self.extra_names

    def accuracy(self, estimate: Estimate) -> list[str]:
        """What to say if the default rules ran out before the answer stopped moving."""
        fit = estimate.fit
        if fit.status > Status.UNRELIABLE or fit.moved < STILL:
            return []
        shift = f"by {fit.moved:.2g} standard errors" if np.isfinite(fit.moved) else "from a fit that failed"
        remedy = "Try more `nodes`." if fit.nodes < RUNGS[-1] else "A variance may be too large for any grid."
        return [f"The last increase of the nodes, to {fit.nodes}, still moved the answer {shift}. {remedy}"]
