"""A generalised linear mixed model bound to its data: checked, and arranged for the kernels."""

from functools import cached_property
from typing import Any

import numpy as np

from jaxmiss.errors import InputError
from jaxmiss.kernels.integrated.crossed import Crossed, Outer
from jaxmiss.kernels.integrated.families import FAMILIES
from jaxmiss.kernels.integrated.glmm import GLMM, Rows
from jaxmiss.kernels.mixed.components import Units
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.integrated import links
from jaxmiss.models.integrated.problem import MAX_EFFECTS, Arranged, Estimate, Problem
from jaxmiss.models.integrated.stacks import stack
from jaxmiss.models.mixed.conditioning import Basis, orthonormal, random_bases, refuse_repeated_effects, spans
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.layout import Arrays, ranks, rounded
from jaxmiss.tables.formula.grouped import Grouping, parents

MAX_OUTER = 4000
MAX_DENSE = 20_000_000
MAX_REPEATED = 5_000_000


class Generalised(Problem):
    discrete = True

    def __init__(self, data: Dataset, family: str, link: str, trials: np.ndarray | None, penalty: float) -> None:
        self.data, self.family, self.link, self.penalty = data, family, link, penalty
        self.trials, encoded = np.ones(data.n) if trials is None else trials[data.used], data.encode()
        self.keep, fixed = orthonormal(encoded.x)
        if not self.keep.any():
            raise InputError("Every fixed term of the formula is zero in the rows used.")
        columns, bases = encoded.x[self.keep], random_bases(data, encoded)
        self.basis, self.spreads = Basis(np.zeros(len(fixed)), fixed, tuple(bases), 1.0, 1.0), columns.std(1)
        z, codes = [b.T @ own for b, own in zip(bases, encoded.z, strict=True)], [t.grouping.codes for t in data.terms]
        self.arrays, self.offset = Arrays(fixed.T @ columns, data.y, data.weight, z, codes), encoded.offset
        self.targets, self.steps = (np.zeros(len(fixed), int), [np.zeros(len(own), int) for own in z]), np.ones(1)
        self.extra_names = ["dispersion"] * FAMILIES[family][link].dispersed
        self.binary = family == "binomial" and bool((self.trials == 1).all())
        self._refuse_the_unidentifiable()
        self._choose_inner()
        self.units = Units(tuple(bases[j] for j in self.order), np.float64(1))
        self.arranged = self._arrange(np.arange(data.n), data.weight)

    def _refuse_the_unidentifiable(self) -> None:
        data = self.data
        if not data.y.any() or (self.family == "binomial" and (data.y == self.trials).all()):
            outcome = "a success" if data.y.any() else "a failure" if self.family == "binomial" else "zero"
            raise InputError(" ".join([f"The response is {outcome} in all {data.n:,} rows used.", *data.notes]))
        refuse_repeated_effects(data, self.arrays)
        for name, grouping in data.groupings.items():
            if self.binary and grouping.count == data.n:
                raise InputError(f"Each {name!r} has one row, and one binary response cannot show a variance.")

    def _choose_inner(self) -> None:
        terms, widths = self.data.terms, dict.fromkeys(self.data.groupings, 0)
        for term in terms:
            widths[term.grouping.name] += len(term.names)
        name = max(widths, key=lambda name: widths[name] * self.data.groupings[name].count, default="")
        self.inner, self.q = self.data.groupings.get(name), widths.get(name, 0)
        if self.q > MAX_EFFECTS:
            raise InputError(f"{name!r} has {self.q} random effects; the limit is {MAX_EFFECTS}.")
        self.order = sorted(range(len(terms)), key=lambda j: terms[j].grouping.name != name)
        outer = [j for j in self.order if terms[j].grouping.name != name]
        if outer and self.inner:
            self._place_outer(self.inner, outer)

    def _place_outer(self, inner: Grouping, outer: list[int]) -> None:
        """The clusters, and each outer term's first place (groups,) in its cluster, with the least work."""
        codes, options = self.arrays.codes, list[tuple[Any, ...]]()
        for top in [np.zeros(self.data.n, int), *(codes[j] for j in outer)]:
            cluster, homes = parents(inner.codes, top), [parents(codes[j], top) for j in outer]
            if cluster is None or any(home is None for home in homes):
                continue
            places, m, whole = {}, 0, not top.any()
            for j, home in zip(outer, homes, strict=True):
                assert home is not None
                places[j] = m + ranks(home) * len(self.arrays.z[j]), home
                m += int(np.bincount(home).max()) * len(self.arrays.z[j])
            m = rounded(m, 8, 16) if whole else m
            cells = m * inner.count * (self.q if whole else max(m, self.q))
            work = m * m * inner.count * self.q * (1 if whole else 30)
            options.append((cells > MAX_DENSE, work, len(options), m, cluster, places))
        too_many, _, _, self.m, self.cluster, self.places = min(options)
        if too_many or self.m > MAX_OUTER:
            raise InputError(
                f"The model crosses {inner.count * self.q:,} effects of {inner.name!r} with about {self.m:,} others. "
                f"The limits are {MAX_OUTER:,} others, and {MAX_DENSE:,} for the product."
            )

    def _arrange(self, take: np.ndarray, weight: np.ndarray | None) -> Arranged:
        arrays, terms = self.arrays, tuple(len(self.arrays.z[j]) for j in self.order)
        stacks = stack(self.inner.codes[take] if self.inner else None, len(take), len(arrays.x) + sum(terms) ** 2)
        source = take[stacks.source]
        z = np.vstack([np.zeros((0, self.data.n)), *(arrays.z[j] for j in self.order)])
        parts = arrays.x, z, arrays.y, np.ones(self.data.n) if weight is None else weight, self.trials
        rows = Rows(*(a.take(source, -1) for a in (*parts, self.offset * np.ones(self.data.n))))
        rows = rows._replace(weight=rows.weight * stacks.real, owner=stacks.owner)
        shape: dict[str, Any] = {"terms": terms, "groups": stacks.groups, "family": FAMILIES[self.family][self.link]}
        if sum(terms) == self.q:
            return Arranged(GLMM(**shape), rows, stacks._replace(source=source))
        model = Crossed(**shape, q=self.q, m=self.m, clusters=int(self.cluster.max()) + 1)
        columns = [
            first[arrays.codes[j]] + np.arange(len(arrays.z[j]))[:, None] for j, (first, _) in self.places.items()
        ]
        cluster = np.pad(self.cluster, (0, model.count(rows) - len(self.cluster)))
        outer = Outer(np.vstack(columns).take(source, -1).astype(np.int32), cluster.astype(np.int32))
        return Arranged(model, rows._replace(outer=outer), stacks._replace(source=source))

    @cached_property
    def resampled(self) -> Arranged:
        """A row of weight w stands for w rows of its group."""
        weight = self.data.weight
        if weight is None or (weight == 1).all():
            return self.arranged
        if (weight % 1).any() or weight.sum() > MAX_REPEATED:
            raise InputError(
                "To simulate a whole data set, each weight must be a whole number of rows, with at most "
                f"{MAX_REPEATED:,} in all."
            )
        return self._arrange(np.repeat(np.arange(self.data.n), weight.astype(int)), None)

    @property
    def prior(self) -> np.ndarray:
        slopes = self.spreads[:, None] * self.basis.fixed
        return np.pad(self.penalty * slopes.T @ slopes, (0, self.size - len(slopes)))

    @property
    def observed(self) -> np.ndarray:
        return self.data.y / self.trials

    def centre(self, phi: np.ndarray, loadings: np.ndarray, inputs: Any) -> np.ndarray:
        return links.averaged(self.link, phi[0] + inputs, (loadings[0] ** 2).sum(0))

    def mean(self, centre: np.ndarray) -> np.ndarray:
        return links.MEANS[self.link](centre)

    def special_case(self, of: Any) -> tuple[bool, int]:
        wider = (self.family, of.family) == ("poisson", "negative_binomial")
        offset = (self.offset - of.offset) * np.ones((1, self.data.n))
        return self.link == of.link and (wider or self.family == of.family) and spans(of.arrays.x, offset), int(wider)

    def llf(self, estimate: Estimate) -> float:
        """With the term in y alone, so that every family and number of nodes is on one scale."""
        from scipy.special import gammaln

        y, n = self.data.y, self.trials
        if self.binary:
            return float(estimate.fit.llf)
        own = (gammaln(n + 1) - gammaln(n - y + 1) if self.family == "binomial" else 0) - gammaln(y + 1)
        return float(estimate.fit.llf + np.sum(own if self.data.weight is None else own * self.data.weight))

    def modes(self, u: np.ndarray) -> list[np.ndarray]:
        if not isinstance(self.model, Crossed):
            return super().modes(u)
        (inner, outer), found = self.model.halves(u), {}
        for j, own in zip(self.order, np.split(inner, np.cumsum(self.model.terms)), strict=False):
            if j in self.places:
                first, home = self.places[j]
                found[j] = outer[first[:, None] + np.arange(len(self.arrays.z[j])), home[:, None]]
            else:
                found[j] = own.T[: self.data.terms[j].grouping.count]
        return [found[j] for j in sorted(found)]

    @cached_property
    def hypotheses(self) -> Hypotheses:
        return self.data.hypotheses(self.keep)
