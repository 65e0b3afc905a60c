"""Rows in the order given, arranged in stacks that each lie within one group."""

from typing import NamedTuple

import numpy as np

from jaxmiss.errors import InputError
from jaxmiss.models.mixed.layout import ranks, rounded

LONGEST = 128
MAX_CELLS = 100_000_000


class Stacks(NamedTuple):
    source: np.ndarray  # (L, S): the row in each cell. Padding repeats the first row of its stack
    real: np.ndarray  # (L, S)
    place: np.ndarray  # of each row in the flattened (L, S)
    owner: np.ndarray | None  # (S,), unless each stack is a group
    groups: int  # with padding, or zero if each stack is a group


def stack(codes: np.ndarray | None, n: int, columns: int) -> Stacks:
    """One stack per group, unless groups are so long or unequal that cutting them up saves much padding."""
    codes = np.arange(n) // 4 if codes is None else codes
    sizes, rank = np.bincount(codes), ranks(codes)
    groups, length, owner = rounded(len(sizes), 8, 8), rounded(int(sizes.max()), 1, 4), None
    if length <= LONGEST and length * groups <= 2 * n + 2048:
        stacks, column = groups, codes
    else:
        length = min(LONGEST // 4, 1 << max(0, (n // len(sizes)).bit_length() - 2))
        each = -(-sizes // length)
        stacks, column = rounded(int(each.sum()), 32, 8), (np.cumsum(each) - each)[codes] + rank // length
        owner, rank = np.zeros(stacks, np.int32), rank % length
        owner[column] = codes
    if length * stacks * columns > MAX_CELLS:
        raise InputError(f"{n:,} rows of {columns} columns exceed this model's limit of {MAX_CELLS:,} cells.")
    source, place = np.full((length, stacks), -1), rank * stacks + column
    source.ravel()[place] = np.arange(n)
    padded = np.where(source < 0, np.maximum(source[0], 0), source)
    return Stacks(padded, source >= 0, place, owner, 0 if owner is None else groups)
