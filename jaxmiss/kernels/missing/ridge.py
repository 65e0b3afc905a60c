"""Fitting the normal model for imputation, which must give values even where its likelihood has no maximum.

The fit is tried without a ridge, then with a slight one that cures collinearity, then with two strong ones. A strong
ridge is scaled to each column's residual variance, so that it does not blur the relations that the data do determine.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.em.normal import COLLINEAR, NormalEM, Ridge, normal_em
from jaxmiss.kernels.numerics.status import Status, require, usable

MAX_ITERATIONS = 2000


class Fitted(NamedTuple):
    em: NormalEM
    ridge: Ridge
    unexplained: Array  # of the fit without a ridge, which tells why one was needed
    result: Any
    status: Array  # UNRELIABLE with a strong ridge


def with_weakest_ridge(
    x: Array, incomplete: Array | None, use: Callable[[NormalEM, Ridge, Array], tuple[Any, Array]] | None = None
) -> Fitted:
    """Fit `x` (n, p) and run ``use(em, ridge, valid) -> (result, status)``, with the weakest ridge both accept."""
    n, p = (~jnp.isnan(x)).any(1).sum(), x.shape[1]
    ladder = jnp.stack([0.0, 1e-5 * n, jnp.maximum(1.0, 0.01 * n), jnp.maximum(p + 2.0, 0.1 * n)])

    @jax.jit
    def attempt(rung: Array, unexplained: Array) -> Fitted:
        ridge = Ridge(ladder[rung], jnp.where((rung > 1) & (unexplained > COLLINEAR), unexplained, 1.0))
        em = normal_em(
            x, incomplete, ridge=ridge, tolerance=1e-8, max_iterations=MAX_ITERATIONS, standard_errors=use is not None
        )
        # A slight ridge leaves a covariance that no row informs as free as before.
        valid = usable(em.status) & ((rung != 1) | (em.pairs > 0).all())
        result, status = (None, 0) if use is None else use(em, ridge, valid)
        status = require(valid, Status.NOT_IDENTIFIED, require(rung < 2, Status.UNRELIABLE, status))
        return Fitted(em, ridge, jnp.where(rung == 0, em.unexplained, unexplained), result, status)

    def climb(state: tuple[Array, Fitted]) -> tuple[Array, Fitted]:
        return state[0] + 1, attempt(state[0], state[1].unexplained)

    zero = jnp.zeros((), int)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, zero, jnp.zeros(p)))
    first = zero, blank._replace(status=require(False, Status.NOT_IDENTIFIED))
    return lax.while_loop(lambda state: ~usable(state[1].status) & (state[0] < len(ladder)), climb, first)[1]


imputation_model = jax.jit(partial(with_weakest_ridge, use=None))
