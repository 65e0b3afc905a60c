"""Which columns a chain visits and how: a hashable `Plan` for the compiler, and `Settings` that are plain arrays.

The chain holds the table twice: as values (p, n), with categories as codes, and as one design (K, n) of a constant,
the standardised numbers and the categories' indicators. Every regression takes its predictors from that design by
a mask, so one compiled step serves all the columns that share a method.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax import Array

CATEGORICAL = ("logistic", "multinomial", "ordinal")
METHODS = ("pmm", "normal", "two_level", *CATEGORICAL)
CANDIDATES = 24  # values that a compatible step weighs for each gap

Column = Callable[[int], Array]
Expression = Callable[[Column, Any], Array]  # of the columns' values and `Settings.state`


class Visit(NamedTuple):
    """One regression in a sweep. Besides the `METHODS` there are ``"outcome"`` and ``"derived"``."""

    column: int
    method: str
    predictors: Collection[int] = ()
    compatible: bool = False  # weigh the draws by the outcome model, which the sweep's first visit fits
    between: bool = False  # the column is constant within clusters
    bounds: tuple[float, float] = (-np.inf, np.inf)
    delta: np.ndarray | None = None  # (n,)
    only: np.ndarray | None = None  # (n,): the rows whose gaps this visit fills


class Outcome(NamedTuple):
    column: int
    linear: bool
    design: Expression  # (terms, n), beginning with a constant
    terms: int


class Step(NamedTuple):
    """What visits that share compiled code have in common."""

    method: str
    compatible: bool
    between: bool
    levels: int  # the most that any of them has
    width: int  # of the design that a categorical model works on
    column: int  # of a derived step

    @property
    def parameters(self) -> int:
        """How many coefficients a categorical model has."""
        if self.method not in CATEGORICAL:
            return 0
        return self.width + self.levels - 1 if self.method == "ordinal" else self.width * (self.levels - 1)


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    span: int  # the most design rows that a visited column has
    block: int  # gaps are handled this many at a time
    iterations: int
    donors: int
    clusters: int
    derived: tuple[tuple[int, Expression], ...]
    outcome: Outcome | None


class Visits(NamedTuple):
    """One entry per visit."""

    column: Any
    step: Any
    levels: Any
    first: Any  # the column's first row in the design
    predictors: Any  # (visits, K)
    bounds: Any  # (visits, 2), or None
    delta: Any  # a row of `Settings.deltas`
    only: Any  # a row of `Settings.masks`


class Settings(NamedTuple):
    owner: Any  # (K,): the column behind each design row; -1 for the constant
    level: Any  # (K,): the code that it indicates; -1 for a number
    visits: Visits
    deltas: Any  # (tables, n), or None
    masks: Any
    state: Any  # of the expressions


def _shared_step(visit: Visit, levels: int) -> Step:
    """Categories of similar size share a step, and are padded to the largest."""
    size = max(2, (levels - 1).bit_length()) if visit.method in CATEGORICAL and levels > 2 else 0
    method = "multinomial" if visit.method in CATEGORICAL and levels == 2 else visit.method
    return Step(method, visit.compatible, visit.between, size, 0, visit.column if method == "derived" else -1)


def _table(rows: list[np.ndarray | None], default: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """An index into a table of the `rows` that are given, whose first row is all `default`."""
    given = [row for row in rows if row is not None]
    index = np.cumsum([row is not None for row in rows]) * [row is not None for row in rows]
    return index, np.stack([np.full_like(given[0], default), *given]) if given else None


def arrange(
    levels: Sequence[int],
    visits: Sequence[Visit],
    block: int,
    *,
    iterations: int = 10,
    donors: int = 5,
    clusters: int = 0,
    derived: tuple[tuple[int, Expression], ...] = (),
    outcome: Outcome | None = None,
    state: Any = None,
) -> tuple[Plan, Settings]:
    """The sweep `visits` over columns with these numbers of `levels` (0 for a numeric column)."""
    widths = [max(1, count - 1) for count in levels]
    owner = np.r_[-1, np.repeat(np.arange(len(levels)), widths)]
    level = np.concatenate([[-1], *(np.arange(1, count) if count > 1 else [-1] for count in levels)])
    predictors = np.array([np.isin(owner, [-1, *visit.predictors]) & (owner != visit.column) for visit in visits])
    columns = np.array([visit.column for visit in visits])
    counts = np.array(levels)[columns]
    shared = [_shared_step(visit, int(count)) for visit, count in zip(visits, counts, strict=True)]
    kinds = list(dict.fromkeys(shared))
    index, steps = np.array([kinds.index(step) for step in shared]), []
    for number, step in enumerate(kinds):
        width = int(predictors[index == number].sum(1).max())
        # Picking out the predictors copies the design, which pays only if it drops many rows.
        width = width if step.method in CATEGORICAL and width < len(owner) - 8 else len(owner)
        most = int(counts[index == number].max()) if step.method in CATEGORICAL else 0
        steps.append(step._replace(levels=most, width=width))
    bounds = np.array([visit.bounds for visit in visits], float)
    (delta, deltas), (only, masks) = _table([v.delta for v in visits], 0), _table([v.only for v in visits], True)
    first = np.searchsorted(owner, columns)
    each = Visits(columns, index, counts, first, predictors, bounds if np.isfinite(bounds).any() else None, delta, only)
    span = max(widths[column] for column in columns)
    plan = Plan(tuple(steps), span, block, iterations, donors, clusters, derived, outcome)
    return plan, Settings(owner, level, each, deltas, masks, state)
