"""One mixed model on several completed frames, fitted as one batch."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import over_items, stream
from jaxmiss.kernels.mixed.model import Model
from jaxmiss.models.mixed.problem import Estimate, Problem, fit_with_components

HASTY_CELLS = 1_000_000


@dataclass(frozen=True)
class _Each:
    model: Model
    method: str
    max_iterations: int

    def __call__(self, _: Array, own: Any, reml: Array) -> Any:
        rows, units = own
        return fit_with_components(self.model, rows, units, reml, self.model.start, self.method, self.max_iterations)


def fit_together(problems: list[Problem], reml: bool, method: str, max_iterations: int) -> list[Estimate | None]:
    """Each problem's fit from its usual start. None for each if there is only one, or their groups differ."""
    layout, arrays = problems[0].layout, [(problem.layout.rows, problem.units) for problem in problems]
    if len(problems) == 1 or any(
        problem.layout.model != layout.model or jax.tree.map(np.shape, own) != jax.tree.map(np.shape, arrays[0])
        for problem, own in zip(problems, arrays, strict=True)
    ):
        return [None] * len(problems)
    kernel, hasty = _Each(layout.model, method, max_iterations), len(problems) * layout.cells < HASTY_CELLS
    results = over_items(
        kernel, arrays.__getitem__, np.float64(reml), len(problems), stream(), 8 * layout.cells, hasty=hasty
    )
    return [Estimate._make([*jax.tree.map(itemgetter(i), results), reml]) for i in range(len(problems))]
