"""Logistic regression under NI- missingness with no model for the covariates, by a pseudo-score.

The chance pi_j that variable j is observed is fitted among the rows that have all the others. Complete rows
oversample the covariates by q = sum_y f(y | x) prod_j pi_j(y, x). Each incomplete row i borrows its gaps from its
sqrt(complete rows) nearest complete rows k, with weights proportional to

    f(y_i | x_ik) P(row i's gaps | y_i, x_ik) / q(x_k),

and the weighted logistic score is solved by alternating new weights with one Newton step.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.em.driver import run_em
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.logistic import fit_logistic
from jaxmiss.kernels.regression.model import Basis, Data, Model

ROWS_PER_COEFFICIENT = 5
MAX_STEPS = 500


class PseudoScoreFit(NamedTuple):
    beta: Array
    complete_rows: Array
    status: Array
    iterations: Array


def _neighbours(model: Model, rows: Data, raw_z: Array, basis: Basis, complete: Array, most: int) -> Array:
    """The `most` complete rows nearest to each row (n, most), by its observed covariates in standard units."""
    n, own = len(rows.y), joint.own_features(model, rows)
    known = (own.T.astype(float) @ ~joint.observed(rows) == 0)[1:-1]
    values = joint.features(model, joint.filled(rows)._replace(z=raw_z), basis)[1:-1]
    values = jnp.nan_to_num(standardise(jnp.where(known & (rows.weight > 0), values, jnp.nan))[0])
    # Ties go to the earlier donor, so the donors stand in the order of a hash of their values, and not of the rows.
    order = jnp.argsort(jnp.sin(1e3 * (values + values**2).sum(0)))
    donors, barred = jnp.concatenate([values**2, values])[:, order], jnp.where(complete, 0.0, jnp.inf)[order]

    def nearest(recipient: Array) -> Array:
        distance = recipient[:-1] @ donors + recipient[-1] + barred + 2.0**-20  # so that float32 rounds ties alike
        return order[lax.top_k(-distance.astype(jnp.float32), most)[1]]

    recipients = jnp.vstack([known, -2 * values, (values**2).sum(0)]).T
    return map_in_batches(nearest, recipients, max(1, (1 << 20) // n))


@partial(jax.jit, static_argnames="model")
def fit_semiparametric(
    model: Model, data: Data, state: Any = None, keep: Array | None = None, penalty: ArrayLike = 0.0
) -> PseudoScoreFit:
    """Fit a logistic `model` whose response has no gaps. Weights must be 0 or 1.

    The estimate shrinks toward zero when complete rows are few: the status is ``UNRELIABLE`` below five per
    coefficient, and ``NOT_IDENTIFIED`` without any.
    """
    rows, basis, _ = joint.prepare(model, data, state, keep, penalty)
    seen, guess, real = joint.observed(rows), joint.filled(rows), rows.weight > 0
    complete, free, n = real & seen.all(0), basis.free, len(rows.y)
    features, allowed = joint.features(model, guess, basis), ~joint.own_features(model, rows)
    ridge = joint.missingness_penalty(len(features))

    def response_model(mask: Array, own: Array) -> Array:
        others = real & joint.others_observed(seen, own)
        return fit_logistic(features * mask[:, None], own.astype(float), others.astype(float), ridge).beta

    alpha = jax.vmap(response_model)(jnp.asarray(allowed), seen)

    most = math.isqrt(n - 1) + 1
    donor = _neighbours(model, rows, data.z, basis, complete, most).T.ravel()
    own = jax.tree.map(lambda a: jnp.tile(a, most), rows)
    borrowed = own._replace(
        x=jnp.where(jnp.isnan(own.x), guess.x[:, donor], own.x),
        codes=jnp.where(own.codes < 0, guess.codes[:, donor], own.codes),
    )
    matrix, donor_matrix = (
        jnp.where(own.weight > 0, joint.design(model, borrowed, basis), 0.0),
        joint.design(model, guess, basis),
    )
    near = jnp.arange(most)[:, None] < jnp.ceil(jnp.sqrt(complete.sum()))
    pattern = jnp.where(
        near, joint.log_pattern(model, borrowed, basis, alpha, jnp.tile(seen, most)).reshape(most, n), -jnp.inf
    )
    pattern, y = jnp.exp(pattern - pattern.max(0)), jnp.nan_to_num(own.y)
    stays = [
        jnp.exp(joint.log_pattern(model, guess._replace(y=jnp.full(n, value)), basis, alpha, jnp.array(True)))
        for value in (0.0, 1.0)
    ]

    def step(beta: Array) -> tuple[Array, Array]:
        """There is no likelihood to report, only whether the coefficients have run away."""
        chance, probability = jax.nn.sigmoid(beta @ donor_matrix), jax.nn.sigmoid(beta @ matrix)
        oversampling = (1 - chance) * stays[0] + chance * stays[1]
        weight = pattern * ((jnp.where(y == 1, probability, 1 - probability) + 1e-300) / oversampling[donor]).reshape(
            most, n
        )
        weight = jnp.where(real, weight / weight.sum(0), 0.0).ravel()
        score = matrix @ (weight * (y - probability)) - basis.penalty @ beta
        information = (matrix * (weight * probability * (1 - probability))) @ matrix.T + basis.penalty
        change = linalg.inverse(linalg.restrict(information, free))[0] @ score
        change /= jnp.maximum(jnp.abs(change).max(), 1.0)
        return jnp.where(beta @ beta < joint.RUNAWAY**2, 0.0, jnp.nan), beta + change

    found = run_em(step, jnp.zeros(len(free)), tolerance=1e-7, max_iterations=MAX_STEPS, accelerate=False)
    status = require(complete.sum() >= ROWS_PER_COEFFICIENT * free.sum(), Status.UNRELIABLE, found.status)
    status = require(complete.any(), Status.NOT_IDENTIFIED, status)
    return PseudoScoreFit(basis.transform @ found.params, complete.sum(), status, found.iterations)
