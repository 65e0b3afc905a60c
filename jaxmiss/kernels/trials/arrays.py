"""The analyses of dropout for plain arrays: N subjects at L visits, with NaN in y for a gap."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.mixed.components import Units
from jaxmiss.kernels.mixed.fitting import BATCH_TOLERANCE, fit_lmm
from jaxmiss.kernels.mixed.model import Model, Rows, Term
from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics.quadrature import hermite_rule
from jaxmiss.kernels.trials import shared
from jaxmiss.kernels.trials.reference_based import Effect, arm_effect, around_fit


def fit_reference_based(
    y: Array,
    arm: ArrayLike,
    covariates: ArrayLike,
    strategy: str = "j2r",
    *,
    visit: int = -1,
    delta: ArrayLike = 0.0,
    key: Array | None = None,
    m: int = 50,
) -> Effect:
    """The effect at `visit` of arm 1 against arm 0, the reference, adjusted for `covariates` (N, c) of moderate size.

    An unstructured MMRM with its own coefficients at each visit imputes y (N, L) from each dropout on, and `delta`,
    a number or (N,), is added there. Inference is by the jackknife, or given a `key`, from `m` imputations.
    """
    n, length = y.shape
    columns = jnp.column_stack([arm, covariates, jnp.ones(n)]).T
    x = np.eye(length * len(columns)).reshape(-1, length, len(columns))
    rows = Rows(x @ columns, jnp.nan_to_num(y.T), ~jnp.isnan(y.T))
    structure = Residual("us", tuple(range(length)))
    fit, maps = fit_lmm(Model(residual=structure), rows), (x, x * (np.arange(len(columns)) > 0))
    model, events = around_fit(fit, rows, maps, columns, jnp.zeros(n, int), np.arange(length), strategy, 2**length)
    return arm_effect(key, structure, fit, model, events, visit % length, columns, delta, 0 if key is None else m)


class JointFit(NamedTuple):
    beta: Array
    cov: Array
    components: Array  # the effects' variances, their correlations row by row, and the residual variance
    association: Array  # the log odds of leaving, per standard deviation of each effect
    status: Array


def fit_shared_parameter(
    x: ArrayLike, y: Array, z: ArrayLike, w: ArrayLike, association: ArrayLike = np.nan, *, nodes: int = shared.NODES
) -> JointFit:
    """Fit y (N, L) on x (N, L, p), with correlated effects on z (N, L, q) that also move the hazard of dropping out.

    The hazard has a constant for each visit, and the covariates w (N, L, h). Columns should be centred and of moderate
    size. `association`, a number or (q,), is NaN where it is to be estimated.
    """
    x, z, w = (jnp.broadcast_to(a, (*y.shape, jnp.shape(a)[-1])).T.astype(float) for a in (x, z, w))
    seen, q = ~jnp.isnan(y.T), len(z)
    subjects = shared.Subjects(x, z, jnp.nan_to_num(y.T), seen, w, *shared.risk(seen))
    options = Units((np.eye(q),), 1.0), hermite_rule(nodes), jnp.full(q, association, float), BATCH_TOLERANCE
    beta, cov, fit = shared.fit_unscaled(Model((Term(q),)), subjects, *options)
    return JointFit(beta, cov, fit.components, fit.association, fit.status)
