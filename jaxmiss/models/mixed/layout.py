"""Rows in the order given, arranged as the mixed kernels' blocks."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxmiss.errors import InputError
from jaxmiss.kernels.mixed.model import Cells, Model, Rows, Term
from jaxmiss.models.mixed.visits import Schedule
from jaxmiss.tables.formula.grouped import parents
from jaxmiss.tables.frames import bucket

MAX_OUTER = 8000
MAX_PARAMETERS = 2000
MAX_CELLS = 200_000_000


class Arrays(NamedTuple):
    """n rows without gaps."""

    x: np.ndarray  # (p, n)
    y: np.ndarray
    weight: np.ndarray | None
    z: list[np.ndarray]  # (q, n) for each random term
    codes: list[np.ndarray]  # its groups, numbered from zero without a hole
    schedule: Schedule | None = None


class Layout(NamedTuple):
    model: Model
    rows: Rows
    order: list[int]  # the `Arrays`' terms, in the model's order
    place: Any  # of each row in the flattened (L, S)
    homes: list[tuple[np.ndarray, np.ndarray]]  # for each inner term, each group's block and number within it

    @property
    def cells(self) -> int:
        """About how many numbers a fit holds at a time."""
        model, (length, stacks) = self.model, self.rows.y.shape
        c, d = model.m + len(self.rows.x) + 1, length if model.residual else model.q
        own = (len(self.rows.x) + 1 if self.rows.cells else c) + d * (model.k if self.rows.visit is not None else 2)
        pairs = d * len(self.rows.cells.first) if self.rows.cells else 0
        return 4 * length * stacks + 2 * own * d * (model.blocks or stacks) + (model.k + 2) * c * c + pairs


def rounded(count: int, smallest: int, steps: int) -> int:
    """`count` rounded up to one of `steps` sizes per doubling, so that similar data share compiled code."""
    step = max(smallest, (1 << count.bit_length() - 1) // steps)
    return -(-count // step) * step


@lru_cache(maxsize=256)
def _shared(model: Model) -> Model:
    """The first of equal models, whose cached properties are then worked out once."""
    return model


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """On a 64-byte boundary, where JAX uses an array in place rather than copy it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def ranks(owner: np.ndarray) -> np.ndarray:
    """Each item's number among those with the same owner."""
    order, counts, ranks = np.argsort(owner, kind="stable"), np.bincount(owner), np.empty(len(owner), int)
    ranks[order] = np.arange(len(owner)) - np.repeat(np.cumsum(counts) - counts, counts)
    return ranks


def _choose_blocks(arrays: Arrays) -> tuple[np.ndarray, dict[int, np.ndarray]]:
    """The grouping whose blocks make the least work, and for each inner term, the blocks of its groups."""
    n, p = len(arrays.y), len(arrays.x)
    candidates = [arrays.schedule.subject] if arrays.schedule else {id(c): c for c in arrays.codes}.values()
    options: list[tuple[float, int, np.ndarray, dict[int, np.ndarray]]] = []
    for block in candidates or [np.zeros(n, int)]:
        nested = {j: found for j, codes in enumerate(arrays.codes) if (found := parents(codes, block)) is not None}
        copies, count = {j: int(np.bincount(found).max()) for j, found in nested.items()}, int(block.max()) + 1
        for most in {1, *copies.values()}:
            inner = {j: found for j, found in nested.items() if copies[j] <= most}
            q = sum(len(arrays.z[j]) * copies[j] for j in inner)
            m = sum(len(z) * (int(arrays.codes[j].max()) + 1) for j, z in enumerate(arrays.z) if j not in inner)
            options.append(((n + 20 * count * q) * q * (q + p) + m**3 + 1e6 * (m > 0), len(options), block, inner))
    return min(options)[2:]


def is_sparse(m: int, blocks: int, pairs: int) -> bool:
    """A pair of sparse cells costs about as much as 200 dense products."""
    return m * blocks >= 20_000 and pairs <= min(m * m * blocks / 200, MAX_CELLS)


def _cells(model: Model, block: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, Cells] | None:
    """The cell of each outer entry (effects, n), and the cells with a spare one last, unless dense is quicker."""
    keys, of_entry = np.unique(block * model.m + columns, return_inverse=True)
    owner, column = np.divmod(keys, model.m)
    later = np.cumsum(np.bincount(owner))[owner] - np.arange(1, len(keys) + 1)
    pairs = int(later.sum())
    if not is_sparse(model.m, int(block.max()) + 1, pairs):
        return None
    first = np.repeat(np.arange(len(keys), dtype=np.int32), later)
    second = np.arange(pairs, dtype=np.int32) + np.repeat(np.arange(1, len(keys) + 1) + later - np.cumsum(later), later)

    def padded(values: np.ndarray, fill: int) -> np.ndarray:
        return np.pad(values.astype(np.int32), (0, bucket(len(values) + 1) - len(values)), constant_values=fill)

    lists = padded(owner, 0), padded(column, 0), padded(first, len(keys)), padded(second, len(keys))
    return of_entry.reshape(columns.shape).astype(np.int32), Cells(None, *lists)


def _by_subject(schedule: Schedule, alone: bool) -> tuple[tuple[int, int], np.ndarray, np.ndarray, bool]:
    """(L, S), each row's place, each subject's stack, and whether row l is visit l."""
    structure, subject, visit, arm = schedule
    longest, visits = int(np.bincount(subject).max()), len(structure.positions)
    if alone and 0 < visits <= 2 * longest:
        arms = parents(subject, arm)
        assert arms is not None
        width = rounded(int(np.bincount(arms).max()), 16, 8)
        stack = arms * width + ranks(arms)
        return (visits, structure.arms * width), visit * structure.arms * width + stack[subject], stack, True
    count = int(subject.max()) + 1
    stacks = rounded(count, 16 if longest < 50 else 1, 8)
    return (longest, stacks), ranks(subject) * stacks + subject, np.arange(count), False


def _check_size(layout: Layout) -> None:
    model = layout.model
    if model.k >= MAX_PARAMETERS:
        raise InputError(f"The model has {model.k + 1:,} covariance parameters; the limit is {MAX_PARAMETERS:,}.")
    if model.m > MAX_OUTER:
        raise InputError(
            f"Beside its largest grouping, the model has about {model.m:,} random effects; the limit is {MAX_OUTER:,}."
        )
    if layout.cells > 3 * MAX_CELLS:
        raise InputError(
            f"The fit would hold {layout.cells:,} numbers at once; the limit is {3 * MAX_CELLS:,}. "
            "Choose a simpler covariance, or fewer visits or coefficients."
        )


def arrange(arrays: Arrays) -> Layout:
    n, schedule = len(arrays.y), arrays.schedule
    block, inner = _choose_blocks(arrays)
    order = [*inner, *(j for j in range(len(arrays.z)) if j not in inner)]
    place: Any = slice(n)
    shape, shared = (1, bucket(n)), True
    if schedule:
        shape, place, stack, shared = _by_subject(schedule, not inner)
        block = stack[block]
    if shape[0] * shape[1] * (len(arrays.x) + 1) > MAX_CELLS:
        raise InputError(
            f"With {shape[0]:,} rows for each of {shape[1]:,} stacks, the data exceed {MAX_CELLS:,} cells."
        )

    def laid(values: np.ndarray) -> np.ndarray:
        result = _zeros((*values.shape[:-1], shape[0] * shape[1]), np.int32 if values.dtype == int else values.dtype)
        result[..., place] = values
        return result.reshape(*values.shape[:-1], *shape)

    homes = [
        (found, ranks(found) if found.max() + 1 < len(found) else np.zeros_like(found)) for found in inner.values()
    ]
    terms = [Term(len(arrays.z[j]), int(copy.max()) + 1) for j, (_, copy) in zip(inner, homes, strict=True)]
    groups = [laid(copy[arrays.codes[j]]) if copy.any() else None for j, (_, copy) in zip(inner, homes, strict=True)]
    outer = order[len(inner) :]
    model = Model(
        tuple(terms),
        tuple(Term(len(arrays.z[j]), rounded(int(arrays.codes[j].max()) + 1, 8, 16)) for j in outer),
        schedule.structure if schedule else None,
        0 if schedule else rounded(int(block.max()) + 1, 32, 8),
    )
    weight = laid(np.ones(n, bool) if arrays.weight is None else arrays.weight)
    group = (*groups, *(laid(arrays.codes[j]) for j in outer))
    rows = Rows(laid(arrays.x), laid(arrays.y), weight, tuple(laid(arrays.z[j]) for j in order), group)
    if schedule is None:
        rows = rows._replace(block=laid(block)[0])
    elif not shared:
        rows = rows._replace(visit=laid(schedule.visit), arm=laid(schedule.arm)[0])
    if outer and model.m <= MAX_OUTER:
        spans = zip(outer, model.outer, model.spans, strict=True)
        columns = np.vstack([s.start + t.groups * np.arange(t.q)[:, None] + arrays.codes[j] for j, t, s in spans])
        if sparse := _cells(model, block, columns):
            rows = rows._replace(cells=sparse[1]._replace(of_entry=laid(sparse[0])))
    layout = Layout(_shared(model), rows, order, place, homes)
    _check_size(layout)
    return layout
