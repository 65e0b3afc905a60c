"""Chained equations as a study method."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from jaxmiss.errors import InputError
from jaxmiss.kernels.estimands import Coefficients, Estimates, pooled
from jaxmiss.kernels.missing.chained.chain import Table, gap_block, run_chains
from jaxmiss.kernels.missing.chained.plan import Column, Outcome, Visit, arrange
from jaxmiss.study.families.regression import Regression, Terms
from jaxmiss.study.method import Design, Method, Sample


@dataclass(frozen=True)
class _Analysis:
    """The outcome's design: a constant, and then a `formula` or the columns `used` themselves."""

    used: tuple[int, ...]
    formula: Terms | None

    def __call__(self, column: Column, _: Any) -> Array:
        terms = [self.formula.matrix(column)] if self.formula else map(column, self.used)
        return jnp.vstack([jnp.ones_like(column(0)), *terms])


def _levels(design: Design, p: int) -> list[int]:
    estimands = design.estimands
    if isinstance(estimands, Regression):
        return list(estimands.levels)
    binary = (estimands.response, *estimands.binary) if isinstance(estimands, Coefficients) else ()
    return [2 * (j in binary) for j in range(p)]


class Mice(Method):
    """`method` is that of the numeric columns. Categories get their own by type."""

    name = "mice"
    families = (*Method.families, "regression", "generalised")
    m: Annotated[int, Field(ge=2, le=10_000)] = 20
    iterations: Annotated[int, Field(ge=1, le=1000)] = 10
    method: Literal["pmm", "normal", "two_level"] | None = None
    donors: Annotated[int, Field(ge=1, le=1000)] = 5
    compatible: bool = False

    def _cluster_size(self, design: Design) -> int | None:
        return design.estimands.cluster_size if isinstance(design.estimands, Regression) else None

    def terms(self, design: Design) -> list[str] | None:
        clustered = self._cluster_size(design) is not None
        if self.method == "two_level" and not clustered:
            raise InputError("The two-level method needs clusters: data.model = 'regression' with data.cluster_size.")
        if self.method == "normal" and design.family == "generalised":
            raise InputError("Binary and count responses need method = 'pmm', which imputes values that occur.")
        if self.compatible and (design.family not in ("regression", "logistic") or clustered or self.method == "pmm"):
            raise InputError("compatible = true needs a regression or logistic study, without clusters or matching.")
        return super().terms(design)

    def _visits(self, design: Design, levels: list[int], used: tuple[int, ...]) -> list[Visit]:
        y, everything = design.estimands.response, set(range(len(levels)))
        ordered = design.estimands.ordered if isinstance(design.estimands, Regression) else ()
        default = "two_level" if self._cluster_size(design) else "pmm"

        def visit(j: int) -> Visit:
            numeric = self.method or ("normal" if j in used else default)
            method = "ordinal" if j in ordered else "multinomial" if levels[j] else numeric
            return Visit(j, method, everything - {y} if j in used else everything, j in used)

        if not self.compatible:
            return list(map(visit, design.amputed))
        outcome = Visit(y, "outcome", everything - set(used))
        weighed, others = ([visit(j) for j in design.amputed if j != y and (j in used) == own] for own in (True, False))
        return [outcome, *weighed, *[outcome] * (y in design.amputed), *others]

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        x, estimands, size = design.visible(sample.observed), design.estimands, self._cluster_size(design)
        levels, table, outcome, used = (
            _levels(design, x.shape[1]),
            Table(x.T, jnp.ones(design.n)),
            None,
            tuple[int, ...](),
        )
        if self.compatible:
            formula = estimands.formula if isinstance(estimands, Regression) else None
            used = tuple(formula.used) if formula else estimands.predictors
            table = table._replace(
                terms=jnp.asarray(formula.beside_constant if formula else np.ones(1 + len(used), bool))
            )
            outcome = Outcome(
                estimands.response, not levels[estimands.response], _Analysis(used, formula), len(table.terms)
            )
        if size:
            table = table._replace(cluster=jnp.arange(design.n) // size)
        options: dict[str, Any] = {"iterations": self.iterations, "donors": self.donors, "outcome": outcome}
        visits, clusters = self._visits(design, levels, used), design.n // size if size else 0
        chains = run_chains(
            key, *arrange(levels, visits, gap_block(design.n), clusters=clusters, **options), table, self.m
        )
        each = jax.vmap(estimands.analyse)(chains.completed)
        return pooled(each, estimands.links[: each.estimate.shape[1]], chains.status)

    def cells(self, design: Design) -> int:
        # On a CPU the chains already run side by side, and replicates differ in their numbers of gaps.
        own = self.m * design.n * (8 * sum(max(1, count) for count in _levels(design, design.p)) + 60 * self.compatible)
        return max(own, (1 << 19) * (jax.default_backend() == "cpu"))
