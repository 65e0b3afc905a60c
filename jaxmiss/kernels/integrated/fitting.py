"""Maximising an integrated likelihood by Newton's method, with more and more nodes until the answer stays.

A Hessian costs about as much as two gradients per parameter. So a search leads up to the maximum with one that is at
hand, from the rule before or a rough one, and the exact one is left to confirm it. Once a rule has not changed the
standard errors, the finer rules keep its Hessian for as long as they hardly move the estimates.
"""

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
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.optimize import Curvature, by_differences, newton
from jaxmiss.kernels.numerics.quadrature import Rule, hermite_rule
from jaxmiss.kernels.numerics.status import Status, require

BATCH_TOLERANCE = 1e-6  # the last step is taken unseen, so the error is about its square
RUNGS = (1, 3, 5, 7, 11, 17, 25, 37, 55, 81, 121, 181)
MOST_POINTS = 7000  # of a grid that is chosen by default
FEW_POINTS = 50  # above which Laplace's approximation leads up to a grid
LEADING_STEPS = 20
STILL = 0.005  # a move in standard errors, or of the log-likelihood, that no longer matters
ADRIFT = 0.1  # and one that makes the last rung unreliable
LARGEST = 1e4  # a standard deviation on the kernel's scale
DIFFERENCE = 2e-5  # the half step of central differences, on that scale
CELLS_AT_ONCE = 1 << 22


class Ladder(NamedTuple):
    """The rules to try in turn: the first `count` of `rules`, which are stacked."""

    rules: Rule
    count: Any
    judged: Any  # whether each is compared with the one before, or the others only lead up to the last


@lru_cache(maxsize=64)
def _ladder(rungs: Sequence[int], judged: bool) -> Ladder:
    rules = [hermite_rule(rungs[min(j, len(rungs) - 1)]) for j in range(len(RUNGS))]
    return Ladder(Rule(*map(np.stack, zip(*rules, strict=True))), np.int64(len(rungs)), np.bool_(judged))


def ladder(effects: int, nodes: int | None = None, bare: bool = False) -> Rule | Ladder:
    """Just `nodes`, or by default the rungs for so many effects per group.

    With `bare`, a single rule of few points comes as it is, which compiles less but shares no program with the default.
    """
    if nodes is None and effects:
        rungs = tuple(k for k in RUNGS[3 * (effects == 1) :] if k**effects <= MOST_POINTS)
        return _ladder(rungs, len(rungs) > 1)
    nodes = nodes or 1
    if effects > 1 and nodes**effects > FEW_POINTS:
        return _ladder((1, nodes), False)
    return hermite_rule(nodes) if bare else _ladder((nodes,), False)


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


def derivatives(
    model: Model, x: Array, rows: Any, rule: Rule, guess: Array, wanted: Any
) -> tuple[Array, Array, Array, Array]:
    """The log-likelihood, its gradient, minus its Hessian if that is `wanted`, and the modes."""
    d = len(x)

    def loglik(x: Array, guess: Array) -> tuple[Array, Array]:
        return model.loglik(x, rows, rule, guess)

    if model.differenced:
        return by_differences(loglik, x, DIFFERENCE, guess, central=True, wanted=wanted)

    def slope_at(x: Array) -> tuple[Array, Any]:
        found, slope = jax.value_and_grad(loglik, has_aux=True)(x, guess)
        return slope, (*found, slope)

    at_once = max(1, CELLS_AT_ONCE // model.cells(rows))
    if at_once >= d and wanted is True:
        hessian, (value, modes, slope) = jax.jacfwd(slope_at, has_aux=True)(x)
    else:
        _, along, (value, modes, slope) = jax.linearize(slope_at, x, has_aux=True)
        hessian = lax.cond(wanted, lambda eye: map_in_batches(along, eye, at_once), jnp.zeros_like, jnp.eye(d))
    return value, slope, -(hessian + hessian.T) / 2, modes


def _maximise(
    model: Model,
    rows: Any,
    start: Array,
    rule: Rule,
    prior: Any,
    tolerance: ArrayLike,
    max_iterations: Any,
    exact: Any = True,
    known: Any = None,
    modes: Any = None,
) -> IntegratedFit:
    """Unless `exact`, the steps take the model's rough information, or else the `known` one."""
    spreads, pivots = model.roles(len(start))
    floor = 0.02 * (rows.weight > 0).any(0).sum()
    zero = jnp.zeros(model.shape(rows))

    def evaluate(x: Array, best: tuple[Array, Array]) -> Curvature:
        guess = best[1] if model.concave else zero
        value, gradient, information, modes = derivatives(model, x, rows, rule, guess, exact)
        if model.rough_information and exact is not True:
            # The second term keeps a standard deviation that is too large from overshooting zero.
            brake = jnp.where(spreads & pivots & (gradient * x < 0), -gradient / x, 0.0)
            information = jnp.where(exact, information, model.rough_information(x, rows, modes) + jnp.diag(brake))
        pull, information = (0.0, information) if prior is None else (prior @ x, information + prior)
        information = information if known is None else jnp.where(exact, information, known)
        metric = jnp.diag(jnp.abs(jnp.diagonal(information)) + floor)
        return Curvature(value - (pull * x).sum() / 2, gradient - pull, information, metric, (value, modes))

    def hopeless(x: Array, step: Array, squared: Array) -> Array:
        return (jnp.abs(x * spreads) > LARGEST).any() | ((squared < 1e-6) & model.runs_away(rows, step))

    extra = jnp.zeros(()), zero if modes is None else modes
    found = newton(
        evaluate, start, hopeless, tolerance=tolerance, max_evaluations=max_iterations, damping=0.0, extra=extra
    )
    x, curvature = found.x + jnp.where(found.converged, found.step, 0.0), jnp.diagonal(found.at.information)
    vanishes = spreads & (x * x * curvature < 1e-7)
    boundary = (vanishes & pivots).any()
    status = require(found.converged, Status.NOT_CONVERGED, require(~boundary, Status.BOUNDARY))
    distinct = ~found.converged | (jnp.diagonal(found.cov) * curvature < (1e7 if model.differenced else 1e10)).all()
    status = require((~found.abandoned | ~jnp.isfinite(found.at.value)) & distinct, Status.NOT_IDENTIFIED, status)
    x, (llf, modes) = jnp.where(vanishes & boundary & found.converged, 0.0, x), found.at.extra
    llf = jnp.where(jnp.isfinite(found.at.value), llf, jnp.nan)
    return IntegratedFit(x, found.cov, llf, modes, found.step, rule.nodes, jnp.array(0.0), found.evaluations, status)


class _Climb(NamedTuple):
    fit: IntegratedFit  # of the last rung finished
    x: Array  # where the next search starts
    modes: Array
    rung: Array
    exact: Any  # whether it takes the exact Hessian
    steady: Array  # whether the last rung left the standard errors as they were
    done: Array
    evaluations: Array


def _climb(
    model: Model, rows: Any, start: Array, rules: Ladder, prior: Any, tolerance: Any, max_iterations: Any, cov: Any
) -> IntegratedFit:
    """Each turn is one search, so that the likelihood compiles once."""
    spreads, rough = model.roles(len(start))[0], model.rough_information is not None
    refit = cov is not None
    # A move in standard errors that leaves the Hessian as it was. Its scale is one group's error, not that of all.
    slight = STILL * max(4, np.sqrt(model.count(rows)) / 4)
    leads = refit or model.differenced or sum(model.terms) > 1  # elsewhere, that would not repay its compiling

    def search(state: _Climb) -> _Climb:
        last, exact = state.fit, state.exact if leads else True
        rule = Rule(*(a[state.rung] for a in rules.rules))
        known = linalg.inverse(last.cov)[0] if leads and not rough else None
        # The last step is taken unseen, and gains as many digits as the information has right.
        near = tolerance * jnp.where(exact, 1, jnp.where(state.steady, 1e4, 10))
        steps = jnp.where(exact, max_iterations, jnp.minimum(max_iterations, LEADING_STEPS))
        fit = _maximise(model, rows, state.x, rule, prior, near, steps, exact, known, state.modes)
        errors, before = (jnp.sqrt(jnp.diagonal(f.cov)) for f in (fit, last))
        shift = jnp.where(spreads, jnp.abs(fit.x) - jnp.abs(last.x), fit.x - last.x)
        changes = (jnp.abs(jnp.stack([shift, (errors - before) * ~spreads])) / errors).max(1)
        changes = jnp.where(jnp.maximum(fit.status, last.status) <= Status.BOUNDARY, changes, jnp.inf)
        steady = (changes[0] < slight) & (changes[1] < STILL) & (fit.status == last.status)
        failed = (jnp.minimum(fit.status, last.status) > Status.BOUNDARY) & (state.rung > 0)
        done = failed | ((changes.max() < STILL) & (jnp.abs(fit.llf - last.llf) < STILL))
        fit, evaluations = fit._replace(moved=changes.max()), state.evaluations + fit.evaluations
        # A variance of zero is always a stationary point, so the next rung must not start there.
        found = fit.status <= Status.BOUNDARY
        x = jnp.where(found, jnp.where(spreads & (fit.x == 0), 0.05 * start, fit.x), start)
        modes = jnp.where(found, fit.modes, 0.0)
        finished = _Climb(fit, x, modes, state.rung + 1, ~found, steady, done, evaluations)
        x = jnp.where((fit.status < Status.NOT_IDENTIFIED) & jnp.isfinite(fit.llf), fit.x, state.x)
        led = state._replace(x=x, modes=modes, exact=True, evaluations=evaluations)
        return jax.tree.map(partial(jnp.where, exact | (state.steady & steady) | (refit & found)), finished, led)

    d, nan, zero, no = len(start), jnp.array(jnp.nan), jnp.array(0), jnp.array(False)
    modes, failure = jnp.zeros(model.shape(rows)), require(False, Status.NOT_CONVERGED)
    blank = IntegratedFit(start, cov if refit else jnp.eye(d), nan, modes, start, zero, nan, zero, failure)
    first = _Climb(blank, start, modes, refit * (rules.count - 1), jnp.array(not (rough or refit)), no, no, zero)
    end = lax.while_loop(lambda state: (state.rung < rules.count) & ~state.done, search, first)
    moved = jnp.where(rules.judged, end.fit.moved, 0.0)
    status = require(moved < ADRIFT, Status.UNRELIABLE, end.fit.status)
    return end.fit._replace(moved=moved, evaluations=end.evaluations, status=status)


@partial(jax.jit, static_argnames="model")
def fit_integrated(
    model: Model,
    rows: Any,
    start: Array,
    rules: Rule | Ladder,
    prior: Array | None = None,
    tolerance: ArrayLike = 1e-10,
    max_iterations: ArrayLike = 200,
    cov: Array | None = None,
) -> IntegratedFit:
    """Fit from x = `start` until the squared Newton step in standard errors is below `tolerance`.

    With a `Ladder`, each rule starts from the answer of the one before, until a rung moves neither the estimates,
    nor their errors, nor the log-likelihood. `prior` (d, d) is the precision of a normal penalty on x.
    A refit that needs only its estimates may give a `Ladder` the `cov` of the fit to the original data, to step by.
    """
    search: Any = partial(_maximise if isinstance(rules, Rule) else _climb, model)
    more = () if isinstance(rules, Rule) else (cov,)
    # On a CPU, fits that need different numbers of steps are quicker one by one than side by side.
    search = sequential_vmap(search) if jax.default_backend() == "cpu" else search
    return search(rows, start, rules, prior, tolerance, max_iterations, *more)


def estimate_components(model: Model, units: Units, x: Array, cov: Array) -> tuple[Array, Array]:
    """The variance components, with their standard errors by the delta method."""
    jacobian, values = jax.jacfwd(lambda x: (model.components(units, x),) * 2, has_aux=True)(x)
    return values, jnp.sqrt((jacobian @ cov * jacobian).sum(1))
