"""EM for a linear mixed model, with the random effects and the residuals as the missing data.

By Fisher's identity, the expected outer product of m vectors with covariance G, given y, is
m G + 2 G (d loglik / d G) G. So the E step is a gradient. Under REML the fixed effects are missing data too.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.em.driver import run_em
from jaxmiss.kernels.mixed.derivatives import Point
from jaxmiss.kernels.mixed.model import Model, Rows
from jaxmiss.kernels.mixed.reduction import Blocks
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.optimize import bfgs


def _residual_step(point: Point, pull: Array) -> tuple[Array, Array]:
    """The structure's parameters and the factor on sigma^2 that best fit the residuals' expected outer products."""
    model, rows, cov, observed = point.model, point.rows, point.cov.residual, point.blocks.observed
    assert model.residual is not None and cov is not None and observed is not None
    structure, observed = model.residual, observed.reshape(len(observed), cov.shape[2], -1)
    pull = pull.reshape(*cov.shape, -1).sum(-1)
    count, used = observed.any(0).sum(-1), observed.any(-1)
    products = count * cov + 2 * linalg.product(cov, linalg.product(pull, cov))

    def deviance(x: Array) -> Array:
        parameters = model.residual_parameters(x[:-1])
        inverse, logdet = linalg.masked_inverse(jnp.exp(x[-1]) * structure.cov(parameters, rows.visit, rows.arm), used)
        value = ((count * logdet).sum() + (inverse * products).sum()) / point.blocks.n
        return jnp.where(structure.valid(parameters), value, jnp.inf)

    best = bfgs(deviance, jnp.append(point.theta[model.residual_part], 0.0), tolerance=1e-20, max_evaluations=200).x
    return best[:-1], jnp.exp(best[-1])


def iterate(
    model: Model, rows: Rows, blocks: Blocks, reml: ArrayLike, start: Array, max_iterations: int
) -> tuple[Array, Array]:
    """(theta, log sigma^2) where EM settles, and the number of steps."""

    def step(x: Array) -> tuple[Array, Array]:
        point = Point(model, rows, blocks, x[:-1])
        at = point.derivatives(reml, jnp.exp(x[-1]))
        factors, own = [], at.gradient[-1]
        for j, (term, part, f) in enumerate(zip(model.terms, model.parts, model.factors(x), strict=True)):
            count = term.groups * (blocks.dense.shape[-1] if j < len(model.inner) else 1)
            twice = f.T @ (linalg.unvech(at.gradient[part], term.q) * (1 + np.eye(term.q))) @ f
            factors.append(f @ linalg.cholesky(np.eye(term.q) + twice / count))
            own -= jnp.trace(twice) / 2
        if model.residual is None:
            residual, growth = jnp.zeros(0), 1 + 2 * own / blocks.n
        else:
            residual, growth = _residual_step(point, point.pull(reml, at.variance))
        pieces = [linalg.vech(f) / jnp.sqrt(growth) for f in factors]
        pieces.insert(len(model.inner), residual)
        return at.value, jnp.append(jnp.concatenate(pieces), x[-1] + jnp.log(growth))

    result = run_em(step, start, tolerance=1e-11, max_iterations=max_iterations)
    return result.params, result.iterations
