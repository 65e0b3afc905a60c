"""The generalised and nonlinear fits for plain arrays: G groups of L rows, with NaN in y for a gap."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmiss.kernels.integrated import glmm, nlmm
from jaxmiss.kernels.integrated.curves import Curve
from jaxmiss.kernels.integrated.families import FAMILIES
from jaxmiss.kernels.integrated.fitting import fit_integrated, ladder
from jaxmiss.kernels.integrated.saem import chains_for, fit_nlmm_saem
from jaxmiss.kernels.mixed.components import Units


class ArrayFit(NamedTuple):
    beta: Array
    cov: Array
    components: Array  # the effects' variances, their correlations row by row, and the dispersion or error variances
    status: Array


def _stacked(columns: ArrayLike, shape: tuple[int, ...]) -> Array:
    """(k, L, G) from an array that broadcasts to (G, L, k)."""
    return jnp.broadcast_to(columns, (*shape, jnp.shape(columns)[-1])).T.astype(float)


def fit_glmm(
    x: ArrayLike,
    y: Array,
    z: ArrayLike,
    family: str = "binomial",
    link: str | None = None,
    *,
    nodes: int | None = None,
    trials: ArrayLike = 1.0,
    offset: ArrayLike = 0.0,
) -> ArrayFit:
    """Fit y (G, L) on x (G, L, p), with correlated effects on z (G, L, q). Columns should be of moderate size."""
    links, seen = FAMILIES[family], ~jnp.isnan(y.T)
    more = (jnp.broadcast_to(a, y.shape).T for a in (trials, offset))
    rows = glmm.Rows(_stacked(x, y.shape), _stacked(z, y.shape), jnp.where(seen, y.T, 0.0), 1.0 * seen, *more)
    model, p = glmm.GLMM(terms=(len(rows.z),), family=links[link or next(iter(links))]), len(rows.x)
    fit = fit_integrated(model, rows, model.start(rows), ladder(len(rows.z), nodes, True))
    return ArrayFit(fit.x[:p], fit.cov[:p, :p], model.components(Units((np.eye(len(rows.z)),), 1.0), fit.x), fit.status)


def fit_nlmm(
    mean: Callable[..., Any],
    inputs: ArrayLike,
    y: Array,
    start: ArrayLike,
    random: Sequence[int],
    *,
    error: str = "additive",
    nodes: int | None = None,
    key: Array | None = None,
) -> ArrayFit:
    """Fit y (G, L) by ``mean(*inputs, *parameters)`` from the parameters `start`, where `inputs` is (G, L, k).

    The parameters whose places are in `random` have correlated effects. Given a `key`, the method is SAEM.
    """
    r, seen = len(jnp.asarray(start)), ~jnp.isnan(y.T)
    shape: dict[str, Any] = {"logged": (False,) * r, "fixed": tuple(range(r)), "random": tuple(random)}
    model = nlmm.NLMM(terms=(len(random),), curve=Curve(mean, mean, (), ()), error=error, **shape)
    rows = nlmm.Rows(jnp.ones((r, 1, len(y))), _stacked(inputs, y.shape), jnp.where(seen, y.T, 0.0), 1.0 * seen)
    rows, first = nlmm.prepare(model, rows, jnp.asarray(start, float))
    if key is None:
        x, cov, *_, status = fit_integrated(model, rows, first, ladder(len(random), nodes, True))
    else:
        x, cov, *_, status = fit_nlmm_saem(key, model, rows, first, chains=chains_for(len(y)))
    units = jnp.outer(rows.unit, rows.unit)
    return ArrayFit(x[:r] * rows.unit, cov[:r, :r] * units, model.components(model.units(rows), x), status)
