"""One mixed model on several completed frames, fitted as one batch."""

from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import over_items, stream
from jaxmiss.kernels.mixed.model import Model
from jaxmiss.models.mixed.problem import Estimate, Problem, _fit


@dataclass(frozen=True)
class _Each:
    model: Model
    method: str
    max_iterations: int

    def __call__(self, _: Array, own: Any, reml: Array) -> Any:
        return _fit(self.model, *own, reml, self.model.start, method=self.method, max_iterations=self.max_iterations)


def fit_together(problems: list[Problem], reml: bool, method: str, max_iterations: int) -> list[Estimate | None]:
    """Each problem's fit from its usual start. None for each if there is only one, or their groups differ."""
    layout, arrays = problems[0].layout, [(problem.layout.rows, problem.units) for problem in problems]
    if len(problems) == 1 or any(
        problem.layout.model != layout.model or jax.tree.map(np.shape, own) != jax.tree.map(np.shape, arrays[0])
        for problem, own in zip(problems, arrays, strict=True)
    ):
        return [None] * len(problems)
    kernel = _Each(layout.model, method, max_iterations)
    results = over_items(kernel, arrays.__getitem__, np.float64(reml), len(problems), stream(), 8 * layout.cells)
    return [Estimate._make([*jax.tree.map(itemgetter(i), results), reml]) for i in range(len(problems))]
