"""Incomplete rows laid out in blocks for Gaussian conditioning, whatever the number of patterns.

With many incomplete columns, rows are sorted by their number of gaps and each tier of blocks inverts matrices
only as wide as its rows need. Tiers have data-dependent lengths, so only an untiered layout supports
reverse-mode differentiation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmiss.kernels.numerics import gaussian, linalg
from jaxmiss.kernels.numerics.gaussian import Block, Gaussian

Carry = TypeVar("Carry")


class Rows(NamedTuple):
    blocks: Block  # each field has a leading axis over blocks
    incomplete: Array  # (q,)
    place: Array | None  # (n,): where each original row lies, if the rows were sorted
    needs: Array | None  # (blocks,): the most gaps in any row of each block


class Expected(NamedTuple):
    """An E step: sums over the non-empty rows, with r = x - mean."""

    loglik: Array
    total: Array  # (p,): E sum r
    cross: Array  # (p, p): E sum r r'


def incomplete_columns(incomplete: Array | None, p: int) -> Array:
    """The columns that may hold gaps: all by default, and never none, which keeps shapes non-empty."""
    if incomplete is None or len(incomplete) == p:
        return jnp.arange(p, dtype=jnp.int32)
    return jnp.asarray(incomplete if len(incomplete) else [0], dtype=jnp.int32)


def as_block(columns: Array, incomplete: Array, real: Array | None = None) -> Block:
    """`columns` (p, n) with NaN as one block. A NaN outside `incomplete` stays, and spoils the result.

    Rows count as empty if they are all NaN or, given `real` (n,), where that is false.
    """
    absent = jnp.isnan(columns)
    empty = absent.all(0) if real is None else ~real
    listed = (jnp.arange(columns.shape[0])[:, None] == incomplete).any(1)
    gaps = absent & listed[:, None] & ~empty
    return Block(jnp.where(gaps | empty, 0.0, columns), gaps, 1.0 - empty)


def _widths(n: int, q: int) -> list[int]:
    """The tiers' matrix sizes below q. Each costs compile time, so small tables get few."""
    if q <= 6 or n * q**3 <= 400_000:
        return []
    large = n >= 20_000 and n * q**3 > 300_000_000
    ladder = (3, 4, 5, 6, 8, 10, 14, 20, 28, 36, 48, 72, 110) if large else (4, 8, 16, 32, 64)
    return [width for width in ladder if width < q]


def block_length(n: int, cells_per_row: int) -> int:
    """Rows per block: about 1 MB of work space on a CPU and 256 MB elsewhere, in blocks of equal length."""
    budget = 1 << 17 if jax.default_backend() == "cpu" else 1 << 25
    count = -(-n // max(32, budget // cells_per_row))
    return -(-n // count)


def split(a: Array, length: int) -> Array:
    """(..., n) as (blocks, ..., length), padded with zeros."""
    a = jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, -a.shape[-1] % length)])
    return jnp.moveaxis(a.reshape(*a.shape[:-1], a.shape[-1] // length, length), -2, 0)


def _slots(gaps: Array, width: int) -> Array:
    """The first `width` gaps' positions in each row of `gaps` (q, G), as `Block.slots`."""
    q = gaps.shape[0]
    index = jnp.arange(q, dtype=jnp.int32)[:, None]

    def following(previous: Array, _: None) -> tuple[Array, Array]:
        found = jnp.where(gaps & (index > previous), index, q).min(0)
        return found, found

    slots = lax.scan(following, jnp.full(gaps.shape[1], -1, jnp.int32), length=width)[1]
    return jnp.where(slots < q, slots, q + jnp.arange(width, dtype=jnp.int32)[:, None])


def arrange(columns: Array, incomplete: Array, real: Array | None = None, *, tiered: bool = True) -> Rows:
    """Lay out `columns` (p, n), which hold NaN only in the columns `incomplete` or in empty rows."""
    (p, n), q = columns.shape, incomplete.shape[0]
    widths = _widths(n, q) if tiered else []
    if not widths:
        length = block_length(n, q * q + 2 * p)
        blocks = jax.tree.map(lambda a: split(a, length), as_block(columns, incomplete, real))
        return Rows(blocks, incomplete, None, None)
    length = block_length(n, 12 * q)
    if jax.default_backend() == "cpu":  # a block is as wide as its widest row, so there must be several
        length = min(length, max(32, n // 8))
    real = ~jnp.isnan(columns).all(0) if real is None else real
    counts = real * jnp.isnan(columns).sum(0, dtype=jnp.int32)
    keys = jnp.sort(counts.astype(jnp.int64) * n + jnp.arange(n))
    order = keys % n
    padded = jnp.pad(order, (0, -n % length), constant_values=n).reshape(-1, length)

    def gather(index: Array) -> Block:
        block = as_block(columns.T.at[index].get(mode="clip").T, incomplete, (index < n) & real[index])
        return block._replace(slots=_slots(block.gaps[incomplete], widths[-1]))

    place = jnp.zeros(n, int).at[order].set(jnp.arange(n), unique_indices=True)
    return Rows(lax.map(gather, padded), incomplete, place, split(keys // n, length).max(1))


def arrange_for_one_pass(columns: Array, incomplete: Array | None) -> Rows:
    """`arrange`, with tiers only if a single pass would repay compiling them."""
    listed = incomplete_columns(incomplete, len(columns))
    return arrange(columns, listed, tiered=columns.shape[1] * len(listed) ** 3 > 2_000_000_000)


def _tiers(rows: Rows) -> list[tuple[Array | int, Array | int, int | None]]:
    """The first block, the end and the slots' width of each tier. The last works on all q columns."""
    widths = [] if rows.place is None else _widths(rows.place.shape[0], rows.incomplete.shape[0])
    ends = [] if rows.needs is None else [(rows.needs <= width).sum() for width in widths]
    return list(zip([0, *ends], [*ends, rows.blocks.values.shape[0]], [*widths, None], strict=True))


def _fold(
    rows: Rows, tier: tuple[Any, Any, int | None], visit: Callable[[Carry, Block, Array], Carry], carry: Carry
) -> Carry:
    """Run ``carry = visit(carry, block, index)`` over one tier's blocks."""
    first, end, width = tier

    def run(index: Array, carry: Carry) -> Carry:
        block = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, 0, False), rows.blocks)
        block = block._replace(slots=block.slots[:width] if width else None)
        return visit(carry, linalg.materialise(block) if len(rows.blocks.values) > 1 else block, index)

    if rows.place is not None:
        return lax.fori_loop(first, end, run, carry)
    return run(jnp.array(0), carry) if end == 1 else lax.fori_loop(0, end, jax.checkpoint(run), carry)


def pair_sums(rows: Rows) -> tuple[Array, Array]:
    """How often each pair of columns is observed together, and the sum of their products there."""

    def add(sums: Array, block: Block) -> tuple[Array, None]:
        both = jnp.stack([~block.gaps * block.weight, block.values])
        return sums + both @ both.mT, None

    p = rows.blocks.values.shape[1]
    counts, products = lax.scan(add, jnp.zeros((2, p, p)), rows.blocks)[0]
    return counts, products


def expect(rows: Rows, model: Gaussian) -> Expected:
    """The E step."""
    p = model.mean.shape[0]

    def visit(sums: Expected, block: Block, _: Array) -> Expected:
        given = gaussian.condition(model, block, rows.incomplete)
        residual = given.residual * block.weight
        cross = residual @ residual.T + gaussian.total_cov(given, block.weight, rows.incomplete)
        return jax.tree.map(jnp.add, sums, Expected((given.log_density * block.weight).sum(), residual.sum(1), cross))

    # Each tier starts from zero, so that none has to wait for another.
    zeros = Expected(jnp.zeros(()), jnp.zeros(p), jnp.zeros((p, p)))
    return jax.tree.map(lambda *parts: sum(parts), *(_fold(rows, tier, visit, zeros) for tier in _tiers(rows)))


def fill(rows: Rows, model: Gaussian, noise: Array | None = None) -> tuple[Array, Array]:
    """Residuals (blocks, p, G) with the gaps filled, and log densities (blocks, 1, G). Both are zero in empty rows.

    `noise` (blocks, q, G) gives draws in place of means; see `gaussian.condition`.
    """

    def visit(filled: tuple[Array, Array], block: Block, index: Array) -> tuple[Array, Array]:
        part = None if noise is None else lax.dynamic_index_in_dim(noise, index, 0, keepdims=False)
        given = gaussian.condition(model, block, rows.incomplete, part)
        new = given.residual * block.weight, given.log_density[None] * block.weight
        return jax.tree.map(lambda whole, a: lax.dynamic_update_index_in_dim(whole, a, index, 0), filled, new)

    filled = jnp.zeros_like(rows.blocks.values), jnp.zeros_like(rows.blocks.weight)[:, None]
    for tier in _tiers(rows):
        filled = _fold(rows, tier, visit, filled)
    return filled


def lay_out(rows: Rows, values: Array) -> Array:
    """Per-row values (k, n) in the blocks' order, (blocks, k, G): the reverse of `join`."""
    if rows.place is not None:
        values = jnp.zeros_like(values).at[:, rows.place].set(values, unique_indices=True)
    return split(values, rows.blocks.values.shape[-1])


def join(rows: Rows, blocks: Array, n: int) -> Array:
    """Per-row values (blocks, k, G) as (k, n) in the original row order."""
    joined = jnp.moveaxis(blocks, 0, 1).reshape(blocks.shape[1], -1)
    return joined[:, :n] if rows.place is None else joined[:, rows.place]
