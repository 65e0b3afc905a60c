"""The EM loop that every EM model runs on.

A model supplies ``step(theta) -> (loglik(theta), F(theta))``, one E and M step. The driver extrapolates from
the last few steps (Anderson acceleration), keeps an extrapolated point only if the likelihood does not fall
there, and otherwise takes the plain step, which cannot lower it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike

from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.status import Status, require

MEMORY = 4
SCAN_LENGTH = 2  # under vmap, the batch stops within this many steps of its slowest member
ROUNDING = 1e-13  # a smaller relative fall in the log-likelihood is rounding error


class EMResult(NamedTuple):
    params: Any
    llf: Array
    trace: Array  # (max_iterations + 1,): the log-likelihood at the start and after each step, then NaN
    iterations: Array
    status: Array


class _State(NamedTuple):
    theta: Array  # the best point so far
    image: Array  # F(theta)
    llf: Array
    candidate: Array  # the next point to evaluate
    plain: Array  # whether the candidate is the image
    residual_changes: Array  # (MEMORY, d): differences of F(theta) - theta, newest first
    image_changes: Array  # (MEMORY, d)
    evaluations: Array
    converged: Array
    degenerate: Array


def _extrapolate(image: Array, residual: Array, residual_changes: Array, image_changes: Array) -> Array:
    """The mix of recent images whose residuals most nearly cancel."""
    gram = (residual_changes[:, None] * residual_changes[None]).sum(-1)
    gram = gram + jnp.eye(MEMORY) * (1e-9 * gram + 1e-300)
    weights = linalg.apply(linalg.inverse(gram)[0], (residual_changes * residual).sum(-1))
    return image - (weights[:, None] * image_changes).sum(0)


def run_em(
    step: Callable[[Any], tuple[Array, Any]],
    start: Any,
    *,
    tolerance: ArrayLike = 1e-9,
    max_iterations: int = 1000,
    accelerate: bool = True,
    guess: Any = None,
) -> EMResult:
    """Iterate `step` from the pytree `start` until no parameter moves by more than `tolerance`.

    `step` returns a log-likelihood that is not finite outside the parameter space. If a plain step lands
    there, the likelihood has no maximum and the status is ``NOT_IDENTIFIED``. `guess` is a better start that
    may be invalid; it is tried first.
    """
    first, unravel = ravel_pytree(start)

    def active(state: _State) -> Array:
        return ~(state.converged | state.degenerate) & (state.evaluations <= max_iterations)

    def advance(state: _State) -> _State:
        llf, image = step(unravel(state.candidate))
        image = ravel_pytree(image)[0]
        valid = jnp.isfinite(llf) & jnp.isfinite(image).all()
        level = llf >= state.llf - ROUNDING * jnp.abs(llf)
        accepted = valid & (state.plain | level)
        residual = image - state.candidate
        # An unbounded likelihood keeps rising while the parameters settle, so both must have stopped.
        settled = (jnp.abs(residual).max() <= tolerance) & (llf - state.llf <= 1e-2 + 1e-9 * jnp.abs(llf))
        remember = accepted & jnp.isfinite(state.llf)

        def push(history: Array, change: Array) -> Array:
            return jnp.where(remember, jnp.concatenate([change[None], history[:-1]]), 0.0)

        residual_changes = push(state.residual_changes, residual - (state.image - state.theta))
        image_changes = push(state.image_changes, image - state.image)
        image = jnp.where(accepted, image, state.image)
        candidate = image
        if accelerate:
            leap = _extrapolate(image, residual, residual_changes, image_changes)
            candidate = jnp.where(remember, leap, image)
        return _State(
            theta=jnp.where(accepted, state.candidate, state.theta),
            image=image,
            llf=jnp.where(accepted, jnp.where(level, jnp.maximum(llf, state.llf), llf), state.llf),
            candidate=candidate,
            plain=~(remember & accelerate),
            residual_changes=residual_changes,
            image_changes=image_changes,
            evaluations=state.evaluations + 1,
            converged=accepted & settled,
            degenerate=state.plain & ~valid,
        )

    def scan_step(state: _State, _: None) -> tuple[_State, Array]:
        running = active(state)
        state = lax.cond(running, advance, lambda frozen: frozen, state)
        return state, jnp.where(running, state.llf, jnp.nan)

    def scan_block(carry: tuple[_State, Array, Array]) -> tuple[_State, Array, Array]:
        state, trace, block = carry
        state, values = lax.scan(scan_step, state, length=SCAN_LENGTH)
        return state, lax.dynamic_update_index_in_dim(trace, values, block, 0), block + 1

    history = jnp.zeros((MEMORY, first.size))
    candidate = first if guess is None else ravel_pytree(guess)[0]
    no, zero = jnp.array(False), jnp.array(0)
    state = _State(
        first, first, jnp.array(-jnp.inf), candidate, jnp.array(guess is None), history, history, zero, no, no
    )
    trace = jnp.full((max_iterations // SCAN_LENGTH + 1, SCAN_LENGTH), jnp.nan)
    state, trace, _ = lax.while_loop(lambda carry: active(carry[0]), scan_block, (state, trace, zero))
    status = require(state.converged, Status.NOT_CONVERGED, require(~state.degenerate, Status.NOT_IDENTIFIED))
    trace = trace.reshape(-1)[: max_iterations + 1]
    return EMResult(unravel(state.theta), state.llf, trace, state.evaluations - 1, status)
