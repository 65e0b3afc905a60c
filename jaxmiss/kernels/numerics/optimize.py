"""Minimisers as compiled loops: BFGS, and a driver for any optax optimiser."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.numerics.status import Status, require


class Minimum(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    evaluations: Array
    status: Array


class _Search(NamedTuple):
    best: Minimum
    metric: Array  # the estimate of the inverse Hessian
    direction: Array
    length: Array  # of the next trial step


def _unstarted(start: Array) -> Minimum:
    return Minimum(start, jnp.array(jnp.inf), jnp.zeros_like(start), jnp.array(0), require(False, Status.NOT_CONVERGED))


def bfgs(
    objective: Callable[[Array], Array],
    start: Array,
    *,
    tolerance: ArrayLike = 1e-12,
    max_evaluations: ArrayLike = 1000,
) -> Minimum:
    """Minimise `objective` of a vector by BFGS with backtracking.

    It stops when the expected further fall, g' inv(H) g / 2, is below `tolerance`. The first step assumes
    unit curvature, so scale the problem to match. Each turn of the loop evaluates the objective once, whether
    it ends a line search or continues one: the objective compiles once, and members of a batch never wait
    for each other's line searches.
    """

    def turn(state: _Search) -> _Search:
        best, metric = state.best, state.metric
        s = state.length * state.direction
        value, gradient = jax.value_and_grad(objective)(best.x + s)
        slope = best.gradient @ s
        # Close to the minimum, values differ by rounding only, and the slope along the step decides.
        flatter = (value <= best.value + 1e-14 * jnp.abs(value)) & (jnp.abs(gradient @ s) <= -0.9 * slope)
        finite = jnp.isfinite(value) & jnp.isfinite(gradient).all()
        accepted = finite & ((value < best.value + 1e-4 * slope) | flatter)
        y = gradient - best.gradient
        sy, hy = s @ y, metric @ y
        change = (1 + y @ hy / sy) * jnp.outer(s, s) - jnp.outer(hy, s) - jnp.outer(s, hy)
        curved = accepted & (sy > 1e-10 * jnp.sqrt((s @ s) * (y @ y)))
        metric = jnp.where(curved, metric + change / sy, metric)
        direction = -metric @ gradient
        parabola = -slope / (2 * (value - best.value - slope))
        shrink = jnp.where(finite, jnp.clip(parabola, 0.1, 0.5), 0.1)
        # Without positive curvature along the step, nothing was learnt, so try a longer one.
        fresh = jnp.where(curved | (best.evaluations == 0), 1.0, 2 * state.length)
        status = require(accepted & (-gradient @ direction <= 2 * tolerance), Status.NOT_CONVERGED)
        moved = _Search(Minimum(best.x + s, value, gradient, best.evaluations, status), metric, direction, fresh)
        stayed = state._replace(length=jnp.where(best.evaluations == 0, 0.0, state.length * shrink))
        state = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), moved, stayed)
        return state._replace(best=state.best._replace(evaluations=best.evaluations + 1))

    def active(state: _Search) -> Array:
        return (state.best.status > 0) & (state.best.evaluations < max_evaluations) & (state.length > 1e-20)

    first = _Search(_unstarted(start), jnp.eye(start.size), jnp.zeros_like(start), jnp.array(1.0))
    return lax.while_loop(active, turn, first).best


def descend(
    objective: Callable[[Array], Array],
    start: Array,
    optimizer: Any,
    *,
    tolerance: ArrayLike = 1e-12,
    max_evaluations: ArrayLike = 1000,
) -> Minimum:
    """Minimise with an optax optimiser until g' g / 2 is below `tolerance`, and return the best point seen."""
    import optax

    optimizer = optax.with_extra_args_support(optimizer)

    def turn(carry: tuple[Minimum, Array, Any]) -> tuple[Minimum, Array, Any]:
        best, x, state = carry
        value, gradient = jax.value_and_grad(objective)(x)
        status = require(gradient @ gradient <= 2 * tolerance, Status.NOT_CONVERGED)
        here = Minimum(x, value, gradient, best.evaluations, status)
        better = jnp.isfinite(value) & (value <= best.value)
        best = jax.tree.map(lambda a, b: jnp.where(better, a, b), here, best)
        updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=objective)
        return best._replace(evaluations=best.evaluations + 1), x + updates, state

    def active(carry: tuple[Minimum, Array, Any]) -> Array:
        best, x, _ = carry
        return (best.status > 0) & (best.evaluations < max_evaluations) & jnp.isfinite(x).all()

    return lax.while_loop(active, turn, (_unstarted(start), start, optimizer.init(start)))[0]
