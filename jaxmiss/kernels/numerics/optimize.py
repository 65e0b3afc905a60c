"""Optimisers as compiled loops: BFGS, a driver for any optax optimiser, and damped Newton steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.status import Status, require

LEAPS = 6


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


def by_differences(
    objective: Callable[[Array, Any], tuple[Array, Any]],
    x: Array,
    step: float,
    guess: Any = None,
    *,
    central: bool = False,
    wanted: ArrayLike = True,
) -> tuple[Array, Array, Array, Any]:
    """The value, its gradient, and minus the Hessian by differences of the gradient, which is compiled only once.

    ``objective(x, guess)`` also returns a better guess. That from x serves its neighbours, and is returned last.
    Unless the Hessian is `wanted`, only x is visited.
    """
    d = len(x)
    shifts = step * np.vstack([np.zeros(d), np.eye(d), -np.eye(d)[: d * central]])

    def visit(k: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
        found, slope = jax.value_and_grad(objective, has_aux=True)(x + jnp.asarray(shifts)[k], state[0][1])
        return jax.tree.map(lambda new, old: jnp.where(k == 0, new, old), found, state[0]), state[1].at[k].set(slope)

    first = (jnp.zeros(()), guess), jnp.zeros(shifts.shape)
    (value, guess), slopes = lax.fori_loop(0, 1 + wanted * (len(shifts) - 1), visit, first)
    change = ((slopes[d + 1 :] if central else slopes[0]) - slopes[1 : d + 1]) / ((1 + central) * step)
    return value, slopes[0], (change + change.T) / 2, guess


class Curvature(NamedTuple):
    """An objective to maximise, at one point."""

    value: Array
    gradient: Array
    information: Array  # minus the Hessian
    metric: Array  # a positive definite stand-in for it, which damps the steps
    extra: Any = None
    leap: Array | None = None  # a step that beats Newton's far from the maximum
    rounding: Array | None = None  # the error of `value`, if cancellation makes it large


class Maximum(NamedTuple):
    x: Array
    at: Curvature
    step: Array  # the next Newton step
    cov: Array  # the inverse information, if the search converged
    damping: Array
    evaluations: Array
    converged: Array
    abandoned: Array
    leaping: Array


def newton(
    evaluate: Callable[..., Curvature],
    start: Array,
    hopeless: Callable[[Array, Array, Array], Any] = lambda *_: False,
    *,
    tolerance: ArrayLike = 1e-10,
    max_evaluations: int = 100,
    damping: float = 2.0,
    extra: Any = None,
) -> Maximum:
    """Maximise by Newton's method with Levenberg's damping, until the squared step in standard errors is small.

    ``hopeless(x, step, squared_step)`` abandons the search early. Each turn of the loop evaluates once.
    The first few turns take the objective's `leap`, if it has one, while the maximum is over a standard error away.
    Given a first `extra`, `evaluate` also gets that of the best point so far, to start an inner search from.
    """

    def turn(state: Maximum) -> Maximum:
        trial = evaluate(state.x + state.step, *[state.at.extra] * warm)
        slack = 1e-13 * jnp.abs(trial.value) + (0.0 if state.at.rounding is None else state.at.rounding)
        level = trial.value >= state.at.value - slack
        accepted = level & jnp.isfinite(trial.value) & jnp.isfinite(trial.information).all()
        x, at = jax.tree.map(lambda a, b: jnp.where(accepted, a, b), (state.x + state.step, trial), (state.x, state.at))

        def raised(damping: Array) -> Array:
            return jnp.maximum(4 * damping, 0.03)

        def invert(attempt: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            damping = attempt[0]
            cov, logdet = linalg.inverse(at.information + damping * at.metric)
            return jnp.where(jnp.isfinite(logdet), damping, raised(damping)), cov, jnp.isfinite(logdet)

        lowered = jnp.where(state.damping > 0.05, state.damping / 8, 0.0)
        attempt = (
            jnp.where(state.leaping, 0.0, jnp.where(accepted, lowered, raised(state.damping))),
            state.cov,
            jnp.array(False),
        )
        damping, cov, definite = lax.while_loop(lambda a: ~a[2] & (a[0] < 1e8), invert, attempt)
        step = cov @ at.gradient
        squared = step @ at.gradient
        # A flat gradient where the information stays indefinite is a ridge or a saddle.
        stuck = ~definite | ((damping > 0) & (damping >= state.damping) & (squared * (1 + damping) < tolerance / 100))
        abandoned = stuck | ~jnp.isfinite(at.value) | hopeless(x, step, squared)
        converged = (damping == 0) & (squared < tolerance) & ~abandoned
        leaping = state.leaping
        if at.leap is not None:
            far = (damping > 0) | (squared > 1)
            leaping = far & (state.evaluations < LEAPS) & jnp.isfinite(at.leap).all() & (accepted | state.leaping)
            step = jnp.where(leaping, jnp.where(accepted, at.leap, 0.6 * state.step), step)
        return Maximum(x, at, step, cov, damping, state.evaluations + 1, converged, abandoned, leaping)

    def active(state: Maximum) -> Array:
        return ~(state.converged | state.abandoned) & (state.evaluations < max_evaluations)

    evaluate = jax.jit(evaluate)  # traced once, for its shapes and for the loop
    warm = extra is not None
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(evaluate, start, *[extra] * warm))
    blank = blank._replace(value=jnp.array(-jnp.inf), extra=extra if warm else blank.extra)
    no = jnp.array(False)
    first = Maximum(
        start, blank, jnp.zeros_like(start), blank.information, jnp.array(damping), jnp.array(0), no, no, no
    )
    return lax.while_loop(active, turn, first)
