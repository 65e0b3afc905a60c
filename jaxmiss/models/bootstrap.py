"""The bootstrap of any fit: its kernel again, under vmap, on resampled or simulated rows."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import replicate, stream
from jaxmiss.errors import InputError, check_integer, check_seed, warn
from jaxmiss.kernels.numerics.random import resampling_index
from jaxmiss.kernels.numerics.status import usable
from jaxmiss.report.progress import long_work

MAX_DRAWS = 1_000_000
MAX_VALUES = 200_000_000

Statistic = Callable[[Any, Any], tuple[Array, Array]]
Draw = Callable[[Array, Any, Any], Any]


@dataclass(frozen=True)
class _Refit:
    statistic: Statistic
    draw: Draw | None

    def __call__(self, key: Array, _: None, shared: tuple[Any, Any, Array]) -> tuple[Array, Array]:
        rows, settings, n = shared
        if self.draw is None:
            index = resampling_index(key, jax.tree.leaves(rows)[0].shape[0], n)
            rows = jax.tree.map(lambda a: a[index], rows)
        else:
            rows = self.draw(key, rows, settings)
        values, status = self.statistic(rows, settings)
        return values, usable(status)


@dataclass(frozen=True, eq=False)
class Resampler:
    """``statistic(rows, settings) -> (values, status)`` with the padded `rows` it was fitted to, `n` of them real.

    The fit's terms are ``values[take]``, except that those with a negative `take` stay at `fixed`.
    """

    statistic: Statistic
    rows: Any
    settings: Any
    n: int
    take: np.ndarray
    fixed: np.ndarray | float = np.nan
    cells: int = 0  # about how many numbers a refit holds, if not just a few copies of the rows
    draw: Draw | None = None  # (key, rows, settings) -> new rows, for a parametric bootstrap

    def run(self, count: int, seed: int, progress: bool | None = False) -> tuple[np.ndarray, int]:
        """The refitted estimates (count, terms), and how many refits failed."""
        check_integer("n", count, 1, MAX_DRAWS)
        if count * len(self.take) > MAX_VALUES:
            raise InputError(f"{count:,} draws of {len(self.take):,} terms exceed the limit of {MAX_VALUES:,} values.")
        size = 8 * (self.cells or sum(a.nbytes for a in jax.tree.leaves(self.rows)))
        shared = jax.tree.map(np.asarray, (self.rows, self.settings, self.n))
        kernel, key = _Refit(self.statistic, self.draw), stream("bootstrap", check_seed(seed))
        with long_work("Refits", count, progress) as advance:
            values, good = replicate(kernel, shared, count, key, size, advance=advance)
        draws = np.where(self.take >= 0, values[:, self.take], self.fixed)
        return np.where(good[:, None], draws, np.nan), int((~good).sum())


def refitted(resampler: Resampler, count: int, seed: int, progress: bool | None = False) -> np.ndarray:
    """The resampler's draws, with a warning if some failed."""
    draws, failed = resampler.run(count, seed, progress)
    if failed:
        warn(f"{failed} of {count} bootstrap refits failed, and gave no estimates.")
    return draws
