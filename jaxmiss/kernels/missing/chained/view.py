"""What an imputation method sees on a visit, and what it hands back."""

import math
from collections.abc import Callable
from enum import IntFlag
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.missing.chained.plan import Plan, Step

State = TypeVar("State")


class Event(IntFlag):
    ALIASED = 1  # predictors that are combinations of others were left out
    THIN = 2  # too few observed values, so the slopes got a ridge
    PRIOR = 4  # the prior holds a coefficient of a categorical model
    UNFINISHED = 8  # Newton's method ran out of steps
    EXACT = 16  # the predictors all but determine the column
    NOT_FINITE = 32  # a value was not finite, and the previous one stayed


def flag(condition: Array, event: Event) -> Array:
    return jnp.where(condition, int(event), 0).astype(jnp.int32)


class Gaps(NamedTuple):
    rows: Array  # (n rounded up to whole blocks,): the rows with a gap, and then others
    number: Array

    def loop(self, plan: Plan, body: Callable[[Array, Array, State], State], state: State) -> State:
        """Run ``body(rows, real, state)`` on each block of the gaps."""

        def turn(index: Array, state: State) -> State:
            start = index * plan.block
            real = start + jnp.arange(plan.block) < self.number
            return body(lax.dynamic_slice_in_dim(self.rows, start, plan.block), real, state)

        return lax.fori_loop(0, (self.number + plan.block - 1) // plan.block, turn, state)


class View(NamedTuple):
    plan: Plan
    step: Step
    design: Array  # (K, n)
    gram: Callable[[], Array]  # (K, K): the design's cross-products under `weight`
    weight: Array  # (n,): 1 in the rows to fit
    predictors: Array  # (K,)
    row: Array  # of the design, which holds a numeric column as (values - centre) / scale
    values: Array  # (n,)
    centre: Array
    scale: Array
    levels: Array
    bounds: Array | None
    delta: Array | None  # (n,)
    gaps: Gaps
    cluster: Array | None  # (n,)
    memory: Array  # what this visit left in the sweep before; zeros at first
    uniform: Array  # for the parameters


class Drawn(NamedTuple):
    """A model with its parameters drawn. ``sample(uniform, rows)`` draws values in `rows`, or for None in all."""

    sample: Callable[[Array, Array | None], Array]
    events: Array
    involved: Array  # (K,): the predictors behind the events
    memory: Array | None = None


def to_normal(uniform: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(jnp.clip(2 * uniform - 1, -1 + 2e-16, 1 - 2e-16))
