"""Maximising an integrated likelihood by Newton's method, with more and more nodes until the answer stays."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap
from jax.typing import ArrayLike

from jaxmiss.kernels.integrated.model import Model
from jaxmiss.kernels.mixed.components import Units
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.optimize import Curvature, newton
from jaxmiss.kernels.numerics.quadrature import Rule, hermite_rule
from jaxmiss.kernels.numerics.status import Status, require

BATCH_TOLERANCE = 1e-6  # the last step is taken unseen, so the error is about its square
RUNGS = (1, 3, 5, 7, 11, 17, 25, 37, 55, 81, 121, 181)
MOST_POINTS = 7000  # of a grid that is chosen by default
STILL = 0.005  # a move in standard errors, or of the log-likelihood, that no longer matters
ADRIFT = 0.1  # and one that makes the last rung unreliable
LARGEST = 1e4  # a standard deviation on the kernel's scale
DIFFERENCE = 2e-5  # the half step of central differences, on that scale
CELLS_AT_ONCE = 1 << 22


class Ladder(NamedTuple):
    """The rules to try in turn: the first `count` of `rules`, which are stacked."""

    rules: Rule
    count: Any


@lru_cache(maxsize=64)
def _ladder(rungs: Sequence[int]) -> Ladder:
    rules = [hermite_rule(rungs[min(j, len(rungs) - 1)]) for j in range(len(RUNGS))]
    return Ladder(Rule(*map(np.stack, zip(*rules, strict=True))), np.int64(len(rungs)))


def ladder(effects: int, nodes: int | None = None, bare: bool = False) -> Rule | Ladder:
    """Just `nodes`, or by default the rungs for so many effects per group.

    With `bare`, a single rule comes as it is, which compiles less but shares no program with the default.
    """
    if nodes is not None or not effects:
        return hermite_rule(nodes or 1) if bare else _ladder((nodes or 1,))
    return _ladder(tuple(k for k in RUNGS[3 * (effects == 1) :] if k**effects <= MOST_POINTS))


class IntegratedFit(NamedTuple):
    x: Array
    cov: Array  # of x, from the observed information
    llf: Array
    modes: Array
    step: Array  # the next Newton step, which points where the estimates run if there is no maximum
    nodes: Array
    moved: Array  # how far the last rung moved the estimates, in standard errors, or their errors, as a share
    evaluations: Array
    status: Array


def derivatives(model: Model, x: Array, rows: Any, rule: Rule) -> tuple[Array, Array, Array, Array]:
    """The log-likelihood, its gradient, minus its Hessian, and the modes."""
    gradient, d, zero = jax.value_and_grad(model.loglik, has_aux=True), len(x), jnp.zeros(model.shape(rows))
    if model.differenced:

        def nearby(guess: Array, shift: Array) -> tuple[Array, tuple[Array, Array]]:
            (value, modes), slope = gradient(x + DIFFERENCE * shift, rows, rule, guess)
            return jnp.where(shift.any(), guess, modes), (value, slope)

        shifts = jnp.asarray(np.vstack([np.zeros(d), np.eye(d), -np.eye(d)]))
        modes, found = lax.scan(nearby, zero, shifts)
        values, slopes = found
        hessian = (slopes[1 : d + 1] - slopes[d + 1 :]) / (2 * DIFFERENCE)
        return values[0], slopes[0], -(hessian + hessian.T) / 2, modes

    def slope_at(x: Array) -> tuple[Array, Any]:
        found, slope = gradient(x, rows, rule, zero)
        return slope, (*found, slope)

    at_once = max(1, CELLS_AT_ONCE // model.cells(rows))
    if at_once >= d:
        hessian, (value, modes, slope) = jax.jacfwd(slope_at, has_aux=True)(x)
    else:
        _, along, (value, modes, slope) = jax.linearize(slope_at, x, has_aux=True)
        hessian = map_in_batches(along, jnp.eye(d), at_once)
    return value, slope, -(hessian + hessian.T) / 2, modes


def _maximise(
    model: Model, rows: Any, start: Array, rule: Rule, prior: Any, tolerance: ArrayLike, max_iterations: Any
) -> IntegratedFit:
    spreads, pivots = model.roles(len(start))
    floor = 0.02 * (rows.weight > 0).any(0).sum()

    def evaluate(x: Array) -> Curvature:
        value, gradient, information, modes = derivatives(model, x, rows, rule)
        pull, information = (0.0, information) if prior is None else (prior @ x, information + prior)
        metric = jnp.diag(jnp.abs(jnp.diagonal(information)) + floor)
        return Curvature(value - (pull * x).sum() / 2, gradient - pull, information, metric, (value, modes))

    def hopeless(x: Array, step: Array, squared: Array) -> Array:
        return (jnp.abs(x * spreads) > LARGEST).any() | ((squared < 1e-6) & model.runs_away(rows, step))

    found = newton(evaluate, start, hopeless, tolerance=tolerance, max_evaluations=max_iterations, damping=0.0)
    x, curvature = found.x + jnp.where(found.converged, found.step, 0.0), jnp.diagonal(found.at.information)
    vanishes = spreads & (x * x * curvature < 1e-7)
    boundary = (vanishes & pivots).any()
    status = require(found.converged, Status.NOT_CONVERGED, require(~boundary, Status.BOUNDARY))
    distinct = ~found.converged | (jnp.diagonal(found.cov) * curvature < (1e7 if model.differenced else 1e10)).all()
    status = require((~found.abandoned | ~jnp.isfinite(found.at.value)) & distinct, Status.NOT_IDENTIFIED, status)
    x, (llf, modes) = jnp.where(vanishes & boundary & found.converged, 0.0, x), found.at.extra
    llf = jnp.where(jnp.isfinite(found.at.value), llf, jnp.nan)
    return IntegratedFit(x, found.cov, llf, modes, found.step, rule.nodes, jnp.array(0.0), found.evaluations, status)


def _climb(
    model: Model, rows: Any, start: Array, rules: Ladder, prior: Any, tolerance: ArrayLike, max_iterations: Any
) -> IntegratedFit:
    spreads = model.roles(len(start))[0]

    def climb(state: tuple[IntegratedFit, Array, Array]) -> tuple[IntegratedFit, Array, Array]:
        last, rung, _ = state
        # A variance of zero is always a stationary point, so the search must not start there.
        x = jnp.where(last.status <= Status.BOUNDARY, jnp.where(spreads & (last.x == 0), 0.05 * start, last.x), start)
        fit = _maximise(model, rows, x, Rule(*(a[rung] for a in rules.rules)), prior, tolerance, max_iterations)
        errors, before = (jnp.sqrt(jnp.diagonal(f.cov)) for f in (fit, last))
        shift = jnp.where(spreads, jnp.abs(fit.x) - jnp.abs(last.x), fit.x - last.x)
        moved = (jnp.maximum(jnp.abs(shift), jnp.abs(errors - before) * ~spreads) / errors).max()
        moved = jnp.where(jnp.maximum(fit.status, last.status) <= Status.BOUNDARY, moved, jnp.inf)
        failed = (jnp.minimum(fit.status, last.status) > Status.BOUNDARY) & (rung > 0)
        done = failed | ((moved < STILL) & (jnp.abs(fit.llf - last.llf) < STILL))
        return fit._replace(moved=moved, evaluations=fit.evaluations + last.evaluations), rung + 1, done

    d, nan, zero = len(start), jnp.array(jnp.nan), jnp.array(0)
    modes, failure = jnp.zeros(model.shape(rows)), require(False, Status.NOT_CONVERGED)
    first = IntegratedFit(start, jnp.eye(d), nan, modes, start, zero, nan, zero, failure), zero, jnp.array(False)
    fit = lax.while_loop(lambda state: (state[1] < rules.count) & ~state[2], climb, first)[0]
    moved = jnp.where(rules.count > 1, fit.moved, 0.0)
    return fit._replace(moved=moved, status=require(moved < ADRIFT, Status.UNRELIABLE, fit.status))


@partial(jax.jit, static_argnames="model")
def fit_integrated(
    model: Model,
    rows: Any,
    start: Array,
    rules: Rule | Ladder,
    prior: Array | None = None,
    tolerance: ArrayLike = 1e-10,
    max_iterations: ArrayLike = 200,
) -> IntegratedFit:
    """Fit from x = `start` until the squared Newton step in standard errors is below `tolerance`.

    With a `Ladder`, each rule starts from the answer of the one before, until a rung moves neither the estimates,
    nor their errors, nor the log-likelihood. `prior` (d, d) is the precision of a normal penalty on x.
    """
    search: Any = partial(_maximise if isinstance(rules, Rule) else _climb, model)
    # On a CPU, fits that need different numbers of steps are quicker one by one than side by side.
    search = sequential_vmap(search) if jax.default_backend() == "cpu" else search
    return search(rows, start, rules, prior, tolerance, max_iterations)


def estimate_components(model: Model, units: Units, x: Array, cov: Array) -> tuple[Array, Array]:
    """The variance components, with their standard errors by the delta method."""
    jacobian, values = jax.jacfwd(lambda x: (model.components(units, x),) * 2, has_aux=True)(x)
    return values, jnp.sqrt((jacobian @ cov * jacobian).sum(1))
