"""Linear algebra on stacks of small matrices, stored (d, d, ...) so that the long axis is last.

On a CPU, batched ``jnp.linalg`` makes one LAPACK call per matrix. Array arithmetic over the last axis is
several times faster for small d, but compiles slowly when unrolled, so each function chooses by size.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

UNROLL_UP_TO = 8
LAPACK_STACKS_ABOVE = 36
LAPACK_ABOVE = 128  # higher for one matrix, because a program that calls LAPACK cannot share the cores

State = TypeVar("State")


def materialise(value: State) -> State:
    """`value`, computed in full before anything reads it.

    On a CPU, XLA fuses arithmetic into the gather or reshape that reads it, and then repeats it per element
    in scalar code. It fuses across an optimisation barrier too, but not across a branch.
    """
    if jax.default_backend() != "cpu":
        return value
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, lambda v: v, lambda v: jax.tree.map(jnp.zeros_like, v), value)


def _over_pivots(d: int, step: Callable[[Array | int, State], State], state: State, unroll: bool) -> State:
    if d and not unroll:
        return lax.fori_loop(0, d, step, state)
    for k in range(d):
        state = step(k, state)
    return state


def _unrolled(a: Array) -> bool:
    """Unrolling repays its compile time only on a stack."""
    return a.ndim > 2 and a.shape[0] <= UNROLL_UP_TO


def _by_lapack(a: Array) -> bool:
    return a.shape[0] > (LAPACK_STACKS_ABOVE if a.ndim > 2 else LAPACK_ABOVE)


def _at(a: Array, k: Array | int) -> Array:
    return a[k] if isinstance(k, int) else lax.dynamic_index_in_dim(a, k, 0, keepdims=False)


def _positions(a: Array) -> np.ndarray:
    return np.arange(a.shape[0]).reshape((-1,) + (1,) * (a.ndim - 2))


def _lapack_cholesky(a: Array) -> Array:
    return jnp.linalg.cholesky(jnp.moveaxis(a, (0, 1), (-2, -1)))


@jax.jit
def inverse(a: Array) -> tuple[Array, Array]:
    """Inverse (d, d, ...) and log-determinant (...) of symmetric matrices, by the sweep operator.

    The log-determinant is not finite where a matrix is not positive definite.
    """
    d = a.shape[0]
    if _by_lapack(a):
        factor = _lapack_cholesky(a)
        identity = jnp.broadcast_to(jnp.eye(d), factor.shape)
        root = lax.linalg.triangular_solve(factor, identity, left_side=True, lower=True)
        logdet = 2 * jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)
        return jnp.moveaxis(root.mT @ root, (-2, -1), (0, 1)), logdet
    # A product of so few pivots cannot overflow, and saves all logarithms but one.
    multiply = d <= UNROLL_UP_TO

    def sweep(k: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, det = state
        here = _positions(a) == k
        row = _at(a, k)
        pivot = _at(row, k)
        v = jnp.where(here, -1.0, row)
        a = jnp.where(here[:, None] | here[None], 0.0, a) - v[:, None] * (v * (1 / pivot))[None]
        return a, det * jnp.maximum(pivot, 0.0) if multiply else det + jnp.log(pivot)

    swept, det = _over_pivots(d, sweep, (a, jnp.full(a.shape[2:], float(multiply))), _unrolled(a))
    return -swept, jnp.log(det) if multiply else det


def masked_inverse(a: Array, keep: Array) -> tuple[Array, Array]:
    """`inverse` of the submatrices that `keep` (d, G) picks from `a` (d, d, G or 1), padded with zeros."""
    pair = keep[:, None] & keep[None]
    result, logdet = inverse(jnp.where(pair, a, jnp.eye(a.shape[0])[:, :, None]))
    return jnp.where(pair, result, 0.0), logdet


def pattern_inverse(a: Array, keep: Array) -> tuple[Array, Array]:
    """`masked_inverse` of one matrix (d, d). If the 2^d masks are much fewer than the G wanted, each is done once."""
    d, count = keep.shape
    if d < 4 or 4 * 2**d > count:
        return masked_inverse(a[:, :, None], keep)
    bits = 1 << np.arange(d, dtype=np.int32)[:, None]
    table, logdet = masked_inverse(a[:, :, None], jnp.asarray(bits & np.arange(2**d) > 0))
    rows = materialise(jnp.vstack([table.reshape(d * d, -1), logdet]).T)
    found = materialise(rows.at[(keep * bits).sum(0, dtype=jnp.int32)].get(mode="promise_in_bounds").T)
    return found[:-1].reshape(d, d, count), found[-1]


@jax.jit
def cholesky(a: Array) -> Array:
    """Lower Cholesky factors (d, d, ...); NaN where a matrix is not positive definite."""
    d = a.shape[0]
    if _by_lapack(a):
        return jnp.moveaxis(_lapack_cholesky(a), (-2, -1), (0, 1))

    def eliminate(k: Array | int, a: Array) -> Array:
        position = _positions(a)
        row = _at(a, k)
        v = jnp.where(position >= k, row * lax.rsqrt(_at(row, k)), 0.0)
        return jnp.where((position == k)[:, None], v[None], a - v[:, None] * v[None])

    return jnp.swapaxes(_over_pivots(d, eliminate, a, _unrolled(a)), 0, 1)


def product(a: Array, b: Array) -> Array:
    """Matrix products of the stacks (i, j, ...) and (j, k, ...), which broadcast over the trailing axes."""
    if not 0 < a.shape[1] <= 2 * UNROLL_UP_TO:
        return jnp.einsum("ij...,jk...->ik...", a, b)
    total = a[:, 0, None] * b[None, 0]
    for j in range(1, a.shape[1]):
        total = total + a[:, j, None] * b[None, j]
    return total


def apply(a: Array, v: Array) -> Array:
    """Matrix-vector products of the stacks (i, j, ...) and (j, ...)."""
    return product(a, v[:, None])[:, 0]


def transform(a: Array, columns: Array) -> Array:
    """`a @ columns` for one matrix (i, j) and many columns (j, G)."""
    return apply(a[:, :, None], columns) if a.shape[1] <= UNROLL_UP_TO else a @ columns


def outer(a: Array, b: Array) -> Array:
    """The flattened outer products (i j, G) of the columns of (i, G) and (j, G)."""
    return (a[:, None] * b[None]).reshape(a.shape[0] * b.shape[0], a.shape[1])


def restrict(a: Array, free: Array) -> Array:
    """A symmetric matrix with the identity's rows and columns where `free` is false."""
    return jnp.where(free[:, None] & free, a, jnp.eye(a.shape[0]))


def vech_indices(p: int) -> tuple[np.ndarray, np.ndarray]:
    """Row and column of each entry of a packed symmetric matrix: the lower triangle, row by row."""
    rows, columns = np.tril_indices(p)
    return rows, columns


def vech_position(i: Any, j: Any, xp: Any = jnp) -> Any:
    """Where entry (i, j) of a symmetric matrix lies in its packed form."""
    high = xp.maximum(i, j)
    return high * (high + 1) // 2 + xp.minimum(i, j)


def vech(a: Any) -> Any:
    """Pack symmetric matrices (p, p, ...) into (p (p + 1) / 2, ...)."""
    return a[vech_indices(a.shape[0])]


def unvech(packed: Array, p: int) -> Array:
    """Undo `vech`."""
    index = np.arange(p)
    return packed[vech_position(index[:, None], index[None], np)]


def dominant_eigenvalue(a: Array) -> Array:
    """The eigenvalue of largest size of a matrix whose eigenvalues are real, by power iteration."""

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        v, value, _, count = state
        image = a @ v
        size = jnp.sqrt(image @ image)
        return image / jnp.maximum(size, 1e-300), size, value, count + 1

    def moving(state: tuple[Array, ...]) -> Array:
        _, value, previous, count = state
        return (jnp.abs(value - previous) > 1e-9) & (count < 300)

    # An irregular start, so that no symmetry of the problem makes it orthogonal to the answer.
    start = 1.5 + np.sin(np.arange(1.0, a.shape[0] + 1) ** 2)
    state: tuple[Array, ...] = (
        jnp.asarray(start / np.linalg.norm(start)),
        jnp.array(2.0),
        jnp.array(3.0),
        jnp.array(0),
    )
    return lax.while_loop(moving, step, state)[1]
