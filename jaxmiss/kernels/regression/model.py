"""The joint model behind regression with missing covariates.

Given the complete covariates z, with incomplete categorical covariates c and incomplete continuous ones x:

    c_j | z, c_<j  ~  multinomial logit
    x   | z, c     ~  N(B w, cov),           w = (1, z, indicators of c)
    y   | z, c, x  ~  logistic or normal, in the formula's terms
    R_j | the rest ~  logistic in (w, x, y) without the j-th variable itself      (only under NI-)

Auxiliary columns are the last entries of x. Their means also depend on y, which makes them consequences of the
regression's variables: they say something about the gaps, and leave the meaning of its coefficients alone.

Kernels work in a `Basis` where every block of regressors is orthonormal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.scaling import Scaling, standardise, whiten
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.regression import categorical
from jaxmiss.kernels.regression.logistic import fit_logistic

CATEGORY_PENALTY = 1 / 25  # a normal prior with standard deviation 5 keeps an empty cell's log odds finite
MISSINGNESS_PENALTY = 1.0
RUNAWAY = 60.0  # the root mean square of the log odds at which an iteration is given up
PERFECT_FIT = -46.0  # the log of an error variance 1e-20 times the response's


class Data(NamedTuple):
    """Rows along the last axis."""

    y: Array  # (n,), NaN where missing
    weight: Array  # (n,), zero in padding
    x: Array  # (q, n), NaN in the gaps
    codes: Array  # (categorical covariates, n), -1 in the gaps
    z: Array  # (r, n): regressors of the covariate model, without the constant
    fixed: Array  # (v, n): whatever else the design reads


@dataclass(frozen=True)
class Model:
    """What is fixed at compile time. ``design(x, codes, fixed, state)`` is the model matrix (k, n)."""

    design: Callable[[Array, Array, Array, Any], Array]
    linear: bool = False
    levels: tuple[int, ...] = ()
    auxiliary: int = 0
    ni: bool = False


class Basis(NamedTuple):
    x: Scaling
    z_centre: Array
    z_transform: Array
    y_centre: Array
    y_scale: Array
    transform: Array  # (k, k): the formula's coefficients are y_scale * transform @ beta
    penalty: Array  # (k, k)
    state: Any  # of the design

    @property
    def free(self) -> Array:
        """Which coefficients (k,) are estimated."""
        return (self.transform != 0).any(0)


class Parameters(NamedTuple):
    beta: Array  # (k,)
    log_variance: Array  # (1,) for a linear model, else (0,)
    slopes: Array  # (q, regressors): B
    cov: Array  # vech
    categories: tuple[Array, ...]
    missingness: Array  # (incomplete variables, features) under NI-, else (0, features)


class RegressionFit(NamedTuple):
    beta: Array  # (k,), in the formula's terms and the data's units
    cov: Array  # (k, k)
    df: Array  # of t tests; infinite for a logistic model
    variance: Array  # of a linear model's errors, by maximum likelihood
    llf: Array  # of the response and the observed part of the incomplete covariates
    conditional_llf: Array  # of the response given the observed covariates
    runaway: Array  # (k,): where the coefficients were heading, if the likelihood has no maximum
    iterations: Array
    status: Array
    parameters: Parameters
    basis: Basis
    mc_error: Array | None = None  # (k,)
    trace: Array | None = None  # (iterations allowed, k), then NaN


def standard_rows(data: Data, basis: Basis) -> Data:
    """`data` in the units of `basis`. A linear response is only scaled, since the design may lack a constant."""
    x = (data.x - basis.x.centre[:, None]) / basis.x.scale[:, None]
    z = basis.z_transform.T @ (data.z - basis.z_centre[:, None])
    return data._replace(x=x, z=z, y=data.y / basis.y_scale)


def design(model: Model, rows: Data, basis: Basis) -> Array:
    """The orthonormal model matrix (k, n) of standardised `rows` that have no gaps."""
    return linalg.transform(
        basis.transform.T, model.design(basis.x.restore(rows.x).T, rows.codes, rows.fixed, basis.state)
    )


def regressors(model: Model, rows: Data, count: int | None = None) -> Array:
    """(1, z, indicators of the first `count` categorical covariates); by default of all."""
    levels = model.levels[:count]
    dummies = [categorical.indicators(rows.codes[j], size) for j, size in enumerate(levels)]
    return jnp.concatenate([jnp.ones_like(rows.y)[None], rows.z, *dummies])


def _centred_response(rows: Data, basis: Basis) -> Array:
    return jnp.nan_to_num(rows.y - basis.y_centre)[None]


def mean_regressors(model: Model, rows: Data, basis: Basis) -> Array:
    """The regressors of x's mean: w, then y if there are auxiliary columns."""
    return jnp.concatenate([regressors(model, rows), *([_centred_response(rows, basis)] if model.auxiliary else [])])


def features(model: Model, rows: Data, basis: Basis) -> Array:
    """What missingness may depend on: (w, x, y)."""
    return jnp.concatenate([regressors(model, rows), rows.x, _centred_response(rows, basis)])


def own_features(model: Model, data: Data) -> np.ndarray:
    """(incomplete variables, features): the features that each categorical, then each continuous, variable makes."""
    sizes = [1 + data.z.shape[0], *(size - 1 for size in model.levels), *[1] * data.x.shape[0], 1]
    return np.repeat(np.arange(len(sizes)), sizes) == np.arange(1, len(sizes) - 1)[:, None]


def observed(data: Data, xp: Any = jnp) -> Array:
    """(incomplete variables, n), in the order of `own_features`."""
    return xp.concatenate([data.codes >= 0, ~xp.isnan(data.x)])


def others_observed(seen: Array, own: Array) -> Array:
    """The rows (n,) that have every variable of `seen`, except perhaps the one whose indicator is `own`."""
    return (~seen).sum(0) == ~own


def log_pattern(model: Model, rows: Data, basis: Basis, missingness: Array, seen: Array) -> Array:
    """The log probability (n,) that completed `rows` show just the variables `seen`, under NI-."""
    eta = missingness @ features(model, rows, basis)
    return jax.nn.log_sigmoid(jnp.where(seen, eta, -eta)).sum(0)


def missingness_penalty(size: int) -> Array:
    """The penalty on one indicator's `size` coefficients, which leaves the intercept all but free."""
    return jnp.diag(jnp.full(size, MISSINGNESS_PENALTY).at[0].set(1e-6))


def filled(rows: Data) -> Data:
    """Standardised `rows` with means in the continuous gaps, and the levels in turn in the categorical ones."""
    turn = jnp.arange(rows.y.shape[0]) % (rows.codes.max(1, keepdims=True, initial=0) + 1)
    return rows._replace(x=jnp.nan_to_num(rows.x), codes=jnp.where(rows.codes < 0, turn, rows.codes))


def prepare(
    model: Model, data: Data, state: Any, keep: Array | None, penalty: ArrayLike
) -> tuple[Data, Basis, Parameters]:
    """Standardised rows, their basis, and starting values from a fit with the gaps filled by means.

    The coefficients that `keep` leaves out are held at zero. `penalty` is the prior precision of each
    coefficient per standard deviation of its column.
    """
    real, share = data.weight > 0, data.weight / data.weight.sum()
    scored = data.weight * ~jnp.isnan(data.y)
    y_scaling = standardise(jnp.where(real, data.y, jnp.nan)[None])[1]
    y_scale = y_scaling.scale[0] if model.linear else jnp.array(1.0)
    z_centre = data.z @ share
    basis = Basis(
        x=standardise(jnp.where(real, data.x, jnp.nan))[1],
        z_centre=z_centre,
        z_transform=whiten(data.z - z_centre[:, None], data.weight) if len(z_centre) else jnp.eye(0),
        y_centre=y_scaling.centre[0] / y_scale,
        y_scale=y_scale,
        transform=jnp.eye(0),
        penalty=jnp.eye(0),
        state=state,
    )
    rows = standard_rows(data, basis)
    guess = filled(rows)
    raw = jnp.where(scored > 0, model.design(basis.x.restore(guess.x).T, guess.codes, guess.fixed, state), 0.0)
    transform, share = whiten(raw, scored, keep), scored / scored.sum()
    spread = jnp.sqrt((raw - (raw @ share)[:, None]) ** 2 @ share)[:, None] * transform
    basis = basis._replace(transform=transform, penalty=penalty * spread.T @ spread)

    matrix, y, q = transform.T @ raw, jnp.nan_to_num(rows.y), data.x.shape[0]
    if model.linear:
        beta = matrix @ (share * y)
        beta = beta + matrix @ (share * (y - beta @ matrix))  # a second pass, for a response far from zero
        log_variance = jnp.log(share @ (y - beta @ matrix) ** 2 + 1e-30)[None]
    else:
        beta, log_variance = fit_logistic(matrix, y, scored, basis.penalty, steps=4).beta, jnp.zeros(0)
    w = mean_regressors(model, guess, basis)
    seen, values = data.weight * ~jnp.isnan(rows.x), guess.x
    slopes = (
        jnp.zeros((q, len(w))).at[:, 1 : 1 + len(z_centre)].set((data.weight * values) @ rows.z.T / data.weight.sum())
    )
    residual = jnp.where(seen > 0, values - slopes @ w, 0.0)
    # Correlations with zeros in the gaps are too weak, but unlike pairwise ones they are positive definite.
    cov = (data.weight * residual) @ residual.T / jnp.sqrt(jnp.outer(seen.sum(1), seen.sum(1))) + 1e-3 * jnp.eye(q)
    categories = tuple(jnp.zeros((size - 1, len(regressors(model, guess, j)))) for j, size in enumerate(model.levels))
    missingness = jnp.zeros(own_features(model, data)[: None if model.ni else 0].shape)
    if model.ni:
        rate = jnp.clip(observed(data) @ data.weight / data.weight.sum(), 1e-6, 1 - 1e-6)
        missingness = missingness.at[:, 0].set(jnp.log(rate / (1 - rate)))
    return rows, basis, Parameters(beta, log_variance, slopes, linalg.vech(cov), categories, missingness)


def free_parameters(model: Model, data: Data, basis: Basis, like: Parameters) -> Parameters:
    """Which parameters are estimated; the others stay at zero."""
    free = jax.tree.map(lambda a: jnp.ones(a.shape, bool), like)
    slopes = free.slopes.at[: -model.auxiliary, -1].set(False) if model.auxiliary else free.slopes
    missingness = jnp.asarray(~own_features(model, data)) if model.ni else free.missingness
    return free._replace(beta=basis.free, slopes=slopes, missingness=missingness)


def prior_precision(basis: Basis, like: Parameters) -> Array:
    """The penalty on the flattened parameters, as a matrix."""
    zeros = jax.tree.map(jnp.zeros_like, like)
    categories = tuple(a + CATEGORY_PENALTY for a in zeros.categories)
    diagonal = zeros._replace(categories=categories, missingness=zeros.missingness.at[:, 1:].set(MISSINGNESS_PENALTY))
    k = len(like.beta)
    return jnp.diag(jnp.concatenate([a.ravel() for a in jax.tree.leaves(diagonal)])).at[:k, :k].set(basis.penalty)


def log_units(rows: Data, basis: Basis) -> tuple[Array, Array]:
    """What standardising adds to the log density of the response, and to that of the observed x."""
    return rows.weight @ ~jnp.isnan(rows.y) * jnp.log(basis.y_scale), ~jnp.isnan(rows.x) @ rows.weight @ jnp.log(
        basis.x.scale
    )


def coefficients(model: Model, rows: Data, basis: Basis, beta: Array, cov: Array, status: Array) -> tuple[Array, ...]:
    """The coefficients, their covariance, the degrees of freedom and the status, from `cov` of all parameters.

    A linear model's covariance gains the factor n / (n - k), where n complete rows would fix the error variance as
    well, which gives least squares when nothing is missing. A logistic one is unreliable when the outcome is almost
    determined and the data barely fix how sharply.
    """
    free, k, df = basis.free, len(beta), jnp.array(jnp.inf)
    own = jnp.where(free[:, None] & free, cov[:k, :k], 0.0)
    if model.linear:
        n = rows.weight @ ~jnp.isnan(rows.y)
        n = jnp.fmin(n, 2 / cov[k, k]) if len(rows.x) or model.levels else n
        df, status = jnp.maximum(n - free.sum(), 1.0), require(n >= free.sum() + 1, Status.UNRELIABLE, status)
        own = own * (df + free.sum()) / df
    else:
        square = beta @ beta  # the mean square of the linear predictor
        status = require((square < 25) | (beta @ own @ beta < 0.25 * square**2), Status.UNRELIABLE, status)
    transform = basis.y_scale * basis.transform
    return transform @ beta, transform @ own @ transform.T, df, status


@dataclass(frozen=True)
class MainEffects:
    """The design (1, columns), where `order` gives each column's place in (x, codes, fixed)."""

    order: tuple[int, ...]

    def __call__(self, x: Array, codes: Array, fixed: Array, _: Any) -> Array:
        stacked = [*x, *codes.astype(float), *fixed]
        return jnp.stack([jnp.ones(x.shape[1]), *(stacked[j] for j in self.order)])


def main_effects(
    x: Array, y: Array, incomplete: tuple[int, ...] | None = None, binary: tuple[int, ...] = (), **options: bool
) -> tuple[Model, Data]:
    """The regression of `y` (n,) on a constant and the columns of `x` (n, p), both of which may hold NaN.

    `incomplete` lists the columns that may have gaps (default: all), and `binary` those that are 0 or 1.
    `options` are `Model`'s ``linear`` and ``ni``.
    """
    columns = range(x.shape[1])
    gappy = [j for j in columns if incomplete is None or j in incomplete]
    groups = (
        [j for j in gappy if j not in binary],
        [j for j in gappy if j in binary],
        [j for j in columns if j not in gappy],
    )
    continuous, codes, z = (x.T[np.array(group, int)] for group in groups)
    order = tuple(np.argsort([j for group in groups for j in group]).tolist())
    data = Data(jnp.asarray(y, float), jnp.ones(len(y)), continuous, jnp.nan_to_num(codes, nan=-1).astype(int), z, z)
    return Model(MainEffects(order), levels=(2,) * len(groups[1]), **options), data
