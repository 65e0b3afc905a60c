"""Maximum likelihood for a multivariate normal with values missing at random, by EM.

    E step: the expected sum and cross-product of r = x - mean, given each row's observed values.
    M step: mean += E[r];  cov = (E[r r'] - E[r] E[r]') with divisor n.

The fit runs on standardised columns. A ridge of v rows with variances D adds the log prior
-v (log det cov + tr(D inv(cov))) / 2 there, as if v more rows had shown uncorrelated columns.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.em import information, patterns, rows
from jaxmiss.kernels.em.driver import run_em
from jaxmiss.kernels.numerics import gaussian, linalg
from jaxmiss.kernels.numerics.gaussian import Block, Gaussian
from jaxmiss.kernels.numerics.scaling import standardise
from jaxmiss.kernels.numerics.status import Status, require

COLLINEAR = 1e-7  # of 1 - R^2; the information's condition number is its inverse square
THIN = 15  # observed values beyond the number of columns; with fewer, intervals cover well under 90%


class Ridge(NamedTuple):
    rows: Array
    variances: Array  # (p,)


class NormalEM(NamedTuple):
    mean: Array  # (p,)
    cov: Array  # (p, p), with divisor n
    cov_params: Array | None  # of (mean, vech cov), from the observed information
    rate: Array | None  # EM's rate of convergence on the non-empty rows
    llf: Array
    trace: Array  # penalised, if there is a ridge
    iterations: Array
    nobs: Array  # non-empty rows
    pairs: Array  # (p, p): how often two columns are observed together
    unexplained: Array  # (p,): 1 - R^2 of each column on the others
    status: Array


@jax.jit
def loglik(mean: Array, cov: Array, x: Array) -> Array:
    """The log density of the observed values of `x` (n, p)."""
    scale = lax.stop_gradient(jnp.sqrt(jnp.diagonal(cov)))
    model = Gaussian.of(jnp.zeros_like(mean), (cov + cov.T) / (2 * jnp.outer(scale, scale)))
    seen = ~jnp.isnan(x)
    columns = jnp.where(seen, (jnp.where(seen, x, 0.0) - mean) / scale, jnp.nan).T
    layout = rows.arrange(columns, rows.incomplete_columns(None, x.shape[1]), tiered=False)
    return rows.expect(layout, model).loglik - seen.sum(0) @ jnp.log(scale)


def thin_columns(pairs: Array, nobs: Array) -> Array:
    """The incomplete columns (p,) with too few values for large-sample standard errors."""
    return (pairs.diagonal() < nobs) & (pairs.diagonal() < len(pairs) + THIN)


def _information_sums(columns: Array, incomplete: Array, mean: Array, cov: Array) -> Array:
    p, n = columns.shape
    length = max(rows.block_length(n, 2 * p * p), min(n, 256))
    blocks = jax.tree.map(lambda a: rows.split(a, length), rows.as_block(columns, incomplete))

    def add(sums: Array, block: Block) -> tuple[Array, None]:
        return sums + information.accumulate(patterns.row_scores(block, mean, cov)), None

    size = p * (p + 1) // 2
    return lax.scan(add, jnp.zeros((size, 1 + p + size)), blocks)[0]


@partial(jax.jit, static_argnames=("max_iterations", "accelerate", "standard_errors"))
def normal_em(
    x: Array,
    incomplete: Array | None = None,
    *,
    start: tuple[Array, Array] | None = None,
    ridge: Ridge | None = None,
    tolerance: ArrayLike = 1e-9,
    max_iterations: int = 1000,
    accelerate: bool = True,
    empty_rows: ArrayLike = 0,
    standard_errors: bool = True,
) -> NormalEM:
    """Fit the mean and covariance of `x` (n, p), which holds NaN in its gaps.

    `incomplete` lists the columns that may hold gaps (default: all); listing fewer is faster. `tolerance`
    bounds the last step in standard deviations. Rows without any value are skipped, so they can pad `x`;
    textbook EM imputes them too, which changes its steps but not its limit, and `empty_rows` says how many to
    treat so. Without `standard_errors`, ``cov_params`` and ``rate`` are None.
    """
    n, p = x.shape
    incomplete = rows.incomplete_columns(incomplete, p)
    columns, scaling = standardise(x.T)
    table = layout = None
    if patterns.worthwhile(n, p, incomplete.shape[0]):
        table = patterns.tabulate(columns, incomplete)
        nobs, (pairs, products) = table.size.sum(), patterns.pair_sums(table)
    else:
        layout = rows.arrange(columns, incomplete)
        nobs, (pairs, products) = layout.blocks.weight.sum(), rows.pair_sums(layout)
    # Pairwise correlations start EM close to its limit. They need not be positive definite, hence the shrinking.
    guess = jnp.where(jnp.eye(p, dtype=bool), 1.0, products / (pairs + p))

    def penalty(model: Gaussian) -> Array | float:
        return (
            0.0 if ridge is None else -(model.logdet + jnp.diagonal(model.precision) @ ridge.variances) * ridge.rows / 2
        )

    def step(theta: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        mean, cov = theta
        model = Gaussian.of(mean, cov)
        if layout is not None:
            sums = rows.expect(layout, model)
        else:
            assert table is not None
            sums = patterns.expect(table, mean, cov)
        count = nobs + empty_rows
        shift = sums.total / count
        scatter = (sums.cross + sums.cross.T) / 2 + empty_rows * cov - count * jnp.outer(shift, shift)
        updated = (
            scatter / count
            if ridge is None
            else (scatter + jnp.diag(ridge.rows * ridge.variances)) / (count + ridge.rows)
        )
        return sums.loglik + penalty(model), (mean + shift, updated)

    units = jnp.outer(scaling.scale, scaling.scale)
    first = (jnp.zeros(p), jnp.eye(p))
    if start is not None:
        first = ((start[0] - scaling.centre) / scaling.scale, start[1] / units)
    em = run_em(
        step,
        first,
        guess=(first[0], guess) if start is None else None,
        tolerance=tolerance,
        max_iterations=max_iterations,
        accelerate=accelerate,
    )
    mean, cov = em.params
    model = Gaussian.of(mean, cov)
    unexplained = gaussian.unexplained(cov, model.precision)
    informed = (scaling.varies.all() & (pairs > 0).all()) | (ridge is not None and ridge.rows > 0)
    status = require(informed & (unexplained > COLLINEAR).all(), Status.NOT_IDENTIFIED, em.status)

    cov_params = rate = None
    if standard_errors:
        if table is not None:
            sums = information.accumulate(patterns.scores(table, mean, cov)[1])
        else:
            sums = _information_sums(columns, incomplete, mean, cov)
        if ridge is not None:
            sums = sums + information.ridge_sums(model.precision, *ridge)
        observed = information.assemble(sums, p)
        identity = jnp.eye(observed.shape[0])
        rate = linalg.dominant_eigenvalue(identity - gaussian.sampling_cov(cov, nobs) @ observed)
        # A covariance that no row informs has a zero row here, and must not spoil the others.
        inverse, logdet = linalg.inverse(observed + identity * (jnp.diagonal(observed) == 0))
        status = require(jnp.isfinite(logdet) | (em.status > 0), Status.NOT_IDENTIFIED, status)
        status = require(~thin_columns(pairs, nobs).any(), Status.UNRELIABLE, status)
        factor = jnp.concatenate([scaling.scale, linalg.vech(units)])
        cov_params = jnp.where(jnp.isfinite(logdet), inverse * jnp.outer(factor, factor), jnp.nan)

    jacobian = jnp.diagonal(pairs) @ jnp.log(scaling.scale)
    return NormalEM(
        mean=scaling.centre + scaling.scale * mean,
        cov=cov * units,
        cov_params=cov_params,
        rate=rate,
        llf=em.llf - penalty(model) - jacobian,
        trace=em.trace - jacobian,
        iterations=em.iterations,
        nobs=nobs,
        pairs=pairs,
        unexplained=unexplained,
        status=status,
    )
