"""The rows reduced, once, to one small matrix per block.

With W = [Z_outer, X, y] of c columns and the rows scaled by their weights' roots, block g keeps D_g (c, d). That is
W_g' Z_g, beside S_g = Z_g' Z_g and the total W' W; or with a residual structure, W_g' itself. All that the
likelihood needs of the D_g is `gram`, `spread` and `along`. Their outer part can be sparse.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmiss.kernels.mixed.model import Cells, Model, Rows
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.sums import IN_BOUNDS, take

STACKS_AT_ONCE = 2048


class Sparse(NamedTuple):
    cells: Cells
    values: Array  # (d, E)
    target: Array  # (pairs,): the place of each pair's columns in the flattened (c, c) matrix


class Blocks(NamedTuple):
    dense: Array  # (c, d, G), or without the outer columns if they are `sparse`
    sparse: Sparse | None
    c: int
    z: Array  # S (q, q, G), or with a residual structure Z' (q, L, G)
    total: Array | None  # (c, c)
    observed: Array | None  # (L, G), with a residual structure
    n: Array
    log_weight: Array  # summed over the rows

    def gram(self, a: Array) -> Array:
        """The sum (c, c) of D_g a_g D_g', for symmetric `a` (d, d, G)."""
        weighted = linalg.product(self.dense, a)
        result = jnp.tensordot(weighted, self.dense, ((1, 2), (1, 2)))
        if self.sparse is None:
            return result
        (cells, values, target), c, m = self.sparse, self.c, self.c - len(result)
        pulled = linalg.materialise(linalg.apply(take(a, cells.block), values))
        pairs = linalg.materialise((take(pulled, cells.first) * take(values, cells.second)).sum(0))
        half = jnp.zeros(c * c).at[target].add(pairs, **IN_BOUNDS)
        half = half.at[cells.column * (c + 1)].add((pulled * values).sum(0) / 2).reshape(c, c)
        side = jnp.zeros((m, c - m)).at[cells.column].add(linalg.apply(take(weighted, cells.block), values).T)
        half = half.at[:, m:].set(jnp.vstack([side, result / 2]))
        return half + half.T

    def along(self, v: Array) -> Array:
        """v' D_g (r, d, G) for vectors (c, r)."""
        result = jnp.tensordot(v[self.c - len(self.dense) :], self.dense, (0, 0))
        if self.sparse is None:
            return result
        cells, values, _ = self.sparse
        return result.at[:, :, cells.block].add(v[cells.column].T[:, None] * values)

    def spread(self, matrix: Array) -> Array:
        """D_g' `matrix` D_g (d, d, G), for a symmetric matrix (c, c)."""
        m = self.c - len(self.dense)
        result = linalg.product(self.dense.swapaxes(0, 1), jnp.tensordot(matrix[m:, m:], self.dense, 1))
        if self.sparse is None:
            return result
        cells, values, target = self.sparse
        pairs = linalg.materialise(take(matrix.reshape(-1), target) * take(values, cells.second))
        met = (jnp.diagonal(matrix)[cells.column] * values / 2).at[:, cells.first].add(pairs, **IN_BOUNDS)
        met += (matrix[cells.column, m:].T[:, None] * take(self.dense, cells.block)).sum(0)
        half = jnp.zeros_like(result).at[:, :, cells.block].add(values[:, None] * met)
        return result + half + half.swapaxes(0, 1)


def inner_columns(model: Model, rows: Rows) -> Array:
    """Z_inner (q, L, S), with a column for each effect of each group in the block."""
    parts = [jnp.zeros((0, *rows.y.shape))]
    for term, z, group in zip(model.inner, rows.z, rows.group, strict=False):
        own = z[:, None] * (True if group is None else group == np.arange(term.groups)[:, None, None])
        parts.append(own.reshape(-1, *rows.y.shape))
    return jnp.concatenate(parts)


def outer_entries(model: Model, rows: Rows) -> tuple[Array, Array]:
    """The columns and values (outer effects, L, S) of each row's entries in Z_outer."""
    count = len(model.inner)
    columns = [
        span.start + term.groups * np.arange(term.q)[:, None, None] + group
        for term, span, group in zip(model.outer, model.spans, rows.group[count:], strict=True)
    ]
    return jnp.concatenate(columns), jnp.concatenate(rows.z[count:])


def _products(model: Model, rows: Rows) -> tuple[Array, Array]:
    """Each stack's [W, Z]' Z (c + q, q, S), and the total W' W, without the outer columns."""
    w, z = jnp.concatenate([rows.x, rows.y[None]]), inner_columns(model, rows)
    own = linalg.product(jnp.concatenate([w, z]), (z * rows.weight).swapaxes(0, 1))
    return own, jnp.tensordot(w * rows.weight, w, ((1, 2), (1, 2)))


def _block_products(model: Model, rows: Rows) -> tuple[Array, Array]:
    """`_products` by block, a few stacks at a time so that they stay in the cache."""
    if rows.block is None:
        return _products(model, rows)
    stacks, c = len(rows.block), len(rows.x) + 1
    size = math.gcd(stacks, STACKS_AT_ONCE) if stacks % 256 == 0 else stacks

    def add(piece: Array | int, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        part = jax.tree.map(
            lambda a: lax.dynamic_slice_in_dim(a, piece * size, size, a.ndim - 1), rows._replace(cells=None)
        )
        own, total = linalg.materialise(_products(model, part))
        return sums[0].at[part.block].add(own.reshape(-1, size).T, **IN_BOUNDS), sums[1] + total

    sums = jnp.zeros((model.blocks, (c + model.q) * model.q)), jnp.zeros((c, c))
    own, total = lax.fori_loop(0, stacks // size, add, sums) if stacks > size else add(0, sums)
    return own.T.reshape(c + model.q, model.q, model.blocks), total


def reduce(model: Model, rows: Rows) -> Blocks:
    weight, (length, stacks) = rows.weight, rows.y.shape
    w, z, m = jnp.concatenate([rows.x, rows.y[None]]), inner_columns(model, rows), model.m
    observed, c, weighted = weight > 0, m + len(w), z * weight
    log_weight = jnp.zeros(()) if weight.dtype == bool else jnp.log(jnp.where(observed, weight, 1.0)).sum()
    if model.residual is None:
        own, total = _block_products(model, rows)
        dense, z = own[: len(w)], own[len(w) :]
    else:
        weight = jnp.sqrt(weight.astype(float))
        dense, z, total = w * weight, z * weight, None
    n = observed.sum(dtype=jnp.int32).astype(float)
    blocks = Blocks(dense, None, c, z, total, observed if total is None else None, n, log_weight)
    if not model.outer:
        return blocks
    column, value = outer_entries(model, rows)
    d, block = dense.shape[1], jnp.arange(stacks) if rows.block is None else rows.block
    if total is None:
        place, entries = np.arange(length)[:, None], value * weight
    else:
        place, entries = np.arange(d)[:, None, None, None], weighted[:, None] * value
        among = jnp.zeros((m, m)).at[column[:, None], column].add(value[:, None] * value * weight)
        side = jnp.zeros((m, len(w))).at[column].add((value * weight)[..., None] * jnp.moveaxis(w, 0, -1))
        blocks = blocks._replace(total=jnp.block([[among, side], [side.T, total]]))
    if rows.cells is None:
        outer = jnp.zeros((m, *dense.shape[1:])).at[column, place, block].add(entries)
        return blocks._replace(dense=jnp.concatenate([outer, dense]))
    cells = rows.cells
    values = jnp.zeros((d, len(cells.block))).at[place, cells.of_entry].add(entries)
    target = take(cells.column, cells.first) * c + take(cells.column, cells.second)
    return blocks._replace(sparse=Sparse(cells, values, target))
