"""Sums over rows, which lie along the last axis: by group, and in blocks that stay in a CPU's cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
BLOCK_CELLS = 1 << 18


def take(values: Array, index: Array | None) -> Array:
    """`values` (..., n) at `index`, or for None all of them."""
    return values if index is None else jnp.asarray(values).at[..., index].get(**IN_BOUNDS)


def by_group(values: Array, group: Array | None, groups: int) -> Array:
    """The sums (..., groups) of `values`, whose last axes are those of `group`. For None, each is its own group."""
    if group is None:
        return values
    return jnp.zeros((*values.shape[: values.ndim - group.ndim], groups)).at[..., group].add(values, **IN_BOUNDS)


def group_means(values: Array, group: Array, groups: int) -> Array:
    return by_group(values, group, groups) / jnp.maximum(by_group(jnp.ones(len(group)), group, groups), 1)


def sum_over_rows(function: Callable[..., Any], arrays: tuple[Array, ...], cells_per_row: int) -> Any:
    """The sums that `function` takes over the last axis of `arrays`, a block at a time."""
    n = arrays[0].shape[-1]
    budget = BLOCK_CELLS if jax.default_backend() == "cpu" else 256 * BLOCK_CELLS
    block = math.gcd(n, 1 << max(7, (budget // cells_per_row).bit_length() - 1))
    if n * cells_per_row <= 2 * budget or block < 64:
        return function(*arrays)

    def add(index: Array, total: Any) -> Any:
        part = function(*(lax.dynamic_slice_in_dim(a, index * block, block, -1) for a in arrays))
        return jax.tree.map(jnp.add, total, part)

    return lax.fori_loop(0, n // block, add, jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arrays)))


def cross_products(design: Array, weight: Array) -> Array:
    return sum_over_rows(lambda x, w: (x * w) @ x.T, (design, weight), 2 * len(design))
