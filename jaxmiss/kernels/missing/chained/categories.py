"""Logistic, multinomial and proportional-odds imputation.

The coefficients are drawn from the normal approximation at their posterior mode. A weak normal prior keeps the mode
finite when the predictors separate the levels. Each visit starts Newton's method at the last one's mode, so a large
table needs about one step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.missing.chained.linear import inverse_root
from jaxmiss.kernels.missing.chained.view import Drawn, Event, View, flag, to_normal
from jaxmiss.kernels.numerics.sums import sum_over_rows, take
from jaxmiss.kernels.regression import categorical

SLOPE_PRECISION, INTERCEPT_PRECISION = 2.5**-2, 10.0**-2
PRIOR_MATTERS = 0.3  # the share of a coefficient's prior variance that the data leave
MAX_STEPS = 60
FAR = 100.0  # the log odds that stand for a level that cannot occur

Derivatives = tuple[Array, Array, Array]  # the log-likelihood, the score and the information


class Posterior(NamedTuple):
    mode: Array
    draw: Array
    events: Array
    held: Array  # the coefficients that the prior holds


def _posterior(
    derivatives: Callable[[Array], Derivatives],
    drift: Callable[[Array], Array],
    start: Array,
    prior: Array,
    free: Array,
    uniform: Array,
) -> Posterior:
    """``drift(step)`` is what a step adds to each fitted row's log odds. `prior` is a precision matrix."""

    def turn(state: tuple[Array, ...]) -> tuple[Array, ...]:
        theta, best, step, root, _, count = state
        trial = theta + step
        value, score, information = derivatives(trial)
        pull = prior @ (trial * free)
        value = value - (trial * free) @ pull / 2
        new_root = inverse_root(information + prior, free)[0]
        rotated = new_root @ (score - pull)
        new_step = rotated @ new_root
        # After a step, the squared error in standard errors is below the sum of drift^4 / 16.
        close = ((drift(new_step) ** 4).sum() < 5) | (rotated @ rotated < 0.01)
        accepted = value >= best - 1e-9
        moved, stayed = (trial, value, new_step, new_root, close), (theta, best, step / 4, root, jnp.array(False))
        return (*(jnp.where(accepted, a, b) for a, b in zip(moved, stayed, strict=True)), count + 1)

    first = start, jnp.array(-jnp.inf), jnp.zeros_like(start), jnp.zeros_like(prior), jnp.array(False), jnp.array(0)
    state: tuple[Array, ...] = lax.while_loop(lambda s: ~s[4] & (s[5] < MAX_STEPS), turn, first)
    theta, _, step, root, close, _ = state
    mode = theta + step * close
    held = (root * root).sum(0) * jnp.diagonal(prior) > PRIOR_MATTERS
    events = flag(held.any(), Event.PRIOR) | flag(~close, Event.UNFINISHED)
    return Posterior(mode, mode + to_normal(uniform[: len(start)]) @ root, events, held)


def _precisions(k: int) -> Array:
    return jnp.where(jnp.arange(k) == 0, INTERCEPT_PRECISION, SLOPE_PRECISION)


def draw_multinomial(
    uniform: Array, design: Array, use: Array, codes: Array, weight: Array, possible: Array, start: Array
) -> Posterior:
    """Flattened coefficients (levels - 1, k) against the first level. `possible` (levels - 1,) marks the padding."""
    count, k = len(possible), len(design)

    def derivatives(theta: Array) -> Derivatives:
        def block(x: Array, y: Array, w: Array) -> Derivatives:
            scores, information = categorical.derivatives(theta.reshape(count, k), x, y, w)
            return categorical.log_likelihood(theta.reshape(count, k), x, y) @ w, scores @ w, information

        return sum_over_rows(block, (design, codes, weight), k * (1 + count * (count + 1) // 2) // 2)

    # Every contrast between two levels has the same prior, so it does not matter which comes first.
    prior = jnp.kron(2 * (jnp.eye(count) - 1 / (possible.sum() + 1)), jnp.diag(_precisions(k)))
    start = jnp.where(possible[:, None], start[: count * k].reshape(count, k), -FAR * (jnp.arange(k) == 0)).ravel()
    free = (possible[:, None] & use).ravel()
    return _posterior(derivatives, lambda step: step.reshape(count, k) @ design * weight, start, prior, free, uniform)


def _predictors(view: View) -> tuple[Array, Array, Callable[[Array], Array]]:
    """The design's rows to work on, which of them count, and a function that puts flags back in their places."""
    if view.step.width == len(view.design):
        return view.design, view.predictors, lambda flags: flags
    order = jnp.argsort(~view.predictors)[: view.step.width]
    return view.design[order], view.predictors[order], jnp.zeros_like(view.predictors).at[order].set


def _drawn(view: View, below: Array, posterior: Posterior, involved: Array) -> Drawn:
    """`below` (levels - 1, n) holds the probabilities of the levels up to each."""

    def sample(uniform: Array, rows: Array | None) -> Array:
        codes = (take(below, rows) <= uniform[..., None, :]).sum(-2)
        return jnp.minimum(codes, view.levels - 1).astype(float)

    return Drawn(sample, posterior.events, involved, posterior.mode)


def multinomial(view: View) -> Drawn:
    design, use, restore = _predictors(view)
    possible = jnp.arange(1, view.step.levels) < view.levels
    posterior = draw_multinomial(view.uniform, design, use, view.values, view.weight, possible, view.memory)
    eta = posterior.draw.reshape(len(possible), -1) @ design + (0.0 if view.delta is None else view.delta)
    if len(possible) == 1:
        below = jax.nn.sigmoid(-eta)
    else:
        below = jnp.tri(len(eta), len(eta) + 1) @ jax.nn.softmax(jnp.vstack([jnp.zeros_like(eta[:1]), eta]), 0)
    return _drawn(view, below, posterior, restore(posterior.held.reshape(len(possible), -1).any(0)))


def _ordinal_derivatives(theta: Array, possible: Array, x: Array, y: Array, w: Array) -> Derivatives:
    """P(y <= c) = expit(cut_c - x' beta), so P(y) = expit(a) expit(-b) (1 - exp(b - a)) between its cuts b < a."""
    count = len(possible)
    cuts, eta, place = theta[:count], theta[count:] @ x, jnp.arange(count)[:, None]
    upper, lower = 1.0 * ((y == place) & possible[:, None]), 1.0 * (y == place + 1)
    a = jnp.where(upper.sum(0) > 0, cuts @ upper - eta, FAR)
    b = jnp.where(y > 0, cuts @ lower - eta, -FAR)
    above, beneath, h = jax.nn.sigmoid(-a), jax.nn.sigmoid(b), 1 / jnp.expm1(a - b)
    logs = jax.nn.log_sigmoid(a) + jax.nn.log_sigmoid(-b) - jnp.log1p(h)
    wa, wb, both = w * above * (1 - above), w * beneath * (1 - beneath), upper - lower
    score = jnp.concatenate([upper @ (w * (above + h)) - lower @ (w * (beneath + h)), x @ (w * (beneath - above))])
    spread = upper * wa + lower * wb
    own, cross = jnp.diag(spread.sum(1)) + (both * (w * h * (1 + h))) @ both.T, -spread @ x.T
    return jnp.where(w > 0, logs, 0.0) @ w, score, jnp.block([[own, cross], [cross.T, (x * (wa + wb)) @ x.T]])


def ordinal(view: View) -> Drawn:
    design, use, restore = _predictors(view)
    count, k = view.step.levels - 1, len(design)
    place = jnp.arange(count)
    possible = place + 1 < view.levels

    def derivatives(theta: Array) -> Derivatives:
        arrays = design, view.values, view.weight
        return sum_over_rows(lambda *block: _ordinal_derivatives(theta, possible, *block), arrays, 2 * k)

    def drift(step: Array) -> Array:
        return (jnp.abs(step[count:] @ design) + jnp.abs(step[:count]).max()) * view.weight

    shares = ((view.values <= place[:, None]) @ view.weight + (place + 1) / 2) / (view.weight.sum() + (count + 1) / 2)
    last = view.memory[: count + k]
    usable = last.any() & ((jnp.diff(last[:count]) > 0) | ~possible[1:]).all()
    start = jnp.where(usable, last, jnp.concatenate([jnp.log(shares / (1 - shares)), jnp.zeros(k)]))
    prior = jnp.diag(jnp.concatenate([jnp.full(count, INTERCEPT_PRECISION), _precisions(k)]))
    free = jnp.concatenate([possible, use & (jnp.arange(k) > 0)])
    posterior = _posterior(derivatives, drift, start, prior, free, view.uniform)
    eta = posterior.draw[count:] @ design + (0.0 if view.delta is None else view.delta)
    # Counting the cuts that a draw exceeds gives a level even if the drawn cuts have crossed.
    below = jnp.where(possible[:, None], jax.nn.sigmoid(posterior.draw[:count, None] - eta), 1.0)
    return _drawn(view, below, posterior, restore(posterior.held[count:]))
