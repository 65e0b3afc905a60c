"""What the sampler is given: the model's structure, the data and the priors.

    y_i = x_i' beta + (group, spatial and level effects)_i + sigma e_i,     e_i ~ N(0, 1 / w_i)

The error distribution is that of the weights w. Inside the sampler y is divided by its robust scale and the columns
of the model matrix are standardised, so that no prior and no starting value depends on units.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.numerics.scaling import whiten
from jaxmiss.kernels.regression import model as joint


@dataclass(frozen=True)
class Grouping:
    """The random effects of one grouping factor."""

    size: int  # at least the number of groups
    blocks: tuple[int, ...] = (0,)  # per effect, a label; effects with equal labels are correlated
    sources: tuple[int, ...] = ()  # per effect, the column of the model matrix to rebuild it from, or -1
    intercept: bool = True  # whether the first effect is a random intercept


class Nesting(NamedTuple):
    """An effect that a grouping shares with another whose groups lie inside its own."""

    outer: int
    inner: int
    outer_effect: int
    inner_effect: int


class Shared(NamedTuple):
    """The incomplete covariates that are constant within the groups of one grouping."""

    grouping: int
    continuous: tuple[int, ...]
    categorical: tuple[int, ...]


@dataclass(frozen=True)
class Model:
    """What is fixed at compile time."""

    errors: str = "eh"  # "eh", "t", "cauchy" or "normal"
    estimate_tail: bool = False  # gamma, or the degrees of freedom
    prior: str = "flat"  # "flat", "normal" or "horseshoe"
    intercept: bool = True  # whether the first column is the constant, whose prior is always flat
    groups: tuple[Grouping, ...] = ()
    nested: tuple[Nesting, ...] = ()
    processes: tuple[str, ...] = ()  # "level", or the name of a spatial correlation function
    covariates: joint.Model | None = None  # the model of the incomplete covariates
    shared: Shared | None = None
    linear_in_gaps: bool = False


class Groups(NamedTuple):
    of_row: Any  # (n,)
    z: Any  # (effects, n)


class Sites(NamedTuple):
    """The distinct places or times of a process."""

    of_row: Any  # (n,)
    position: Any  # (dimensions, sites), or for a level the (sites,) steps in time, of which the first is 0


class Data(NamedTuple):
    """Rows along the last axis."""

    y: Any  # (n,), NaN where missing and in padding
    x: Any  # (k, n): the model matrix, with any finite value in the gaps
    keep: Any = None  # (k,): the coefficients to estimate; by default all
    groups: tuple[Groups, ...] = ()
    sites: tuple[Sites, ...] = ()
    covariates: joint.Data | None = None
    state: Any = None  # of the covariates' design


class Priors(NamedTuple):
    scale: ArrayLike = np.nan  # the unit of every prior; NaN for the response's robust scale
    sigma: tuple[ArrayLike, ArrayLike] = (np.nan, np.nan)  # inverse gamma of (sigma / scale)^2; NaN for half-Cauchy
    least_sigma: ArrayLike = 0.0  # in the data's units
    share: tuple[ArrayLike, ArrayLike] = (1.0, 1.0)  # beta distribution of s
    fixed_share: ArrayLike = np.nan
    tail: ArrayLike = 1.0  # gamma or the degrees of freedom, where not estimated
    gamma: tuple[ArrayLike, ArrayLike] = (100.0, 100.0)  # shape and rate, where estimated
    coefficients: ArrayLike = 2.5  # the normal prior's standard deviation, per standard deviation of a column


DEFAULT_PRIORS = Priors()


class Standard(NamedTuple):
    """The data in the sampler's units. The formula's coefficients are ``scale * transform @ beta``."""

    y: Array  # zero where missing
    seen: Array  # 1 where y is observed
    x: Array
    scale: Array
    transform: Array
    start: Array  # coefficients that predict the median everywhere
    spread: Array  # the robust scale of y in these units
    n: Array  # observed responses
    least_variance: Array
    identified: Array

    @property
    def free(self) -> Array:
        return (self.transform != 0).any(0)


class Conditions(NamedTuple):
    """What the coefficients and one latent effect are drawn from."""

    columns: Array  # (k + 1, n): the model matrix, then the residual that still holds this effect
    weight: Array  # (n,), zero where y is missing
    variance: Array
    variance_prior: tuple[Array, Array]  # inverse gamma, given everything but the response
    data: Standard


def robust_scale(y: Array) -> tuple[Array, Array]:
    """The median of the observed `y`, and the scaled median of the deviations from it that are not zero."""

    def middle(values: Array) -> Array:
        ordered, count = jnp.sort(values), (~jnp.isnan(values)).sum()
        return ordered[(count - 1) // 2] / 2 + ordered[count // 2] / 2

    median = middle(y)
    return median, 1.4826 * middle(jnp.where(y == median, jnp.nan, jnp.abs(y - median)))


def column_scaling(x: Array, share: Array, centred: np.ndarray) -> Array:
    """T (k, k) such that the rows of T' `x` have mean square 1. Those `centred` first lose a multiple of row 0."""
    mean = jnp.where(centred, x @ share, 0.0)
    size = jnp.sqrt((x - mean[:, None]) ** 2 @ share)
    return jnp.eye(len(x)).at[0].add(-mean) * jnp.where(size > 0, 1 / size, 0.0)


def standardise(model: Model, data: Data, priors: Priors) -> Standard:
    k, seen = len(data.x), 1.0 * ~jnp.isnan(data.y)
    median, spread = robust_scale(data.y)
    scale, share = jnp.where(jnp.isnan(priors.scale), spread, priors.scale), seen / seen.sum()
    if model.prior == "flat":
        transform = whiten(data.x, seen, data.keep)
    else:  # a shrinkage prior is diagonal only if the columns are not mixed
        transform = column_scaling(data.x, share, model.intercept & (np.arange(k) > 0))
        transform *= 1.0 if data.keep is None else data.keep
    x = transform.T @ data.x
    constant = x @ share if model.prior == "flat" else jnp.eye(k)[0] * model.intercept
    y = jnp.where(seen > 0, data.y / scale, 0.0)
    identified = spread > 0
    if model.prior == "flat":  # a column that is a combination of others cannot be given mean square 1
        wanted = jnp.ones(k, bool) if data.keep is None else data.keep
        identified &= (~wanted | ((x * x) @ share > 0.9)).all() & (seen.sum() > wanted.sum())
    start, least = constant * median / scale, jnp.square(priors.least_sigma / scale)
    return Standard(y, seen, x, scale, transform, start, spread / scale, seen.sum(), least, identified)


def bayes_problem(
    x: Array, y: Array, group: Array | None = None, groups: int = 0, incomplete: tuple[int, ...] = (), **options: Any
) -> tuple[Model, Data]:
    """The regression of `y` (n,), which may hold NaN, on a constant and the columns of `x` (n, p).

    The columns `incomplete` may hold NaN too. `group` (n,) numbers each row's group, of which there are `groups`, for a
    random intercept. `options` are `Model`'s ``errors``, ``estimate_tail`` and ``prior``.
    """
    x, y = jnp.asarray(x, float), jnp.asarray(y, float)
    matrix = jnp.vstack([jnp.ones(len(y)), jnp.where(jnp.isnan(x), jnp.nanmean(x, 0), x).T if incomplete else x.T])
    model, data = Model(**options), Data(y, matrix)
    if group is not None:
        model, data = replace(model, groups=(Grouping(groups),)), data._replace(groups=(Groups(group, matrix[:1]),))
    if incomplete:
        covariates, rows = joint.main_effects(x, y, incomplete, linear=True)
        model, data = replace(model, covariates=covariates, linear_in_gaps=True), data._replace(covariates=rows)
    return model, data
