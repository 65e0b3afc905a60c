"""One cell of a study's grid, and the compiled programs that run a block of its replicates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import Blocked, block_size, stream
from jaxmiss.batch.runner import Program, on_cpu, program
from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.estimands import Estimands
from jaxmiss.kernels.missing.ampute import ampute
from jaxmiss.models import mechanism
from jaxmiss.study import schema
from jaxmiss.study.data_models import Source
from jaxmiss.study.estimators import Estimator, Scores
from jaxmiss.study.methods import Design, Sample
from jaxmiss.tables.frames import select


@dataclass(frozen=True)
class _Generate:
    generate: Callable[[Array, Any], Array]
    monotone: bool

    def __call__(self, key: Array, _: None, shared: tuple[Any, mechanism.Mechanism]) -> Sample:
        data_key, gap_key = jax.random.split(key)
        complete = self.generate(data_key, shared[0])
        return Sample(complete, ampute(gap_key, complete, *shared[1], monotone=self.monotone).x)


@partial(jax.jit, static_argnums=0)
def _true_values(estimands: Estimands, mean: Array, cov: Array) -> Array:
    return estimands.values(mean, cov)


def _estimands(columns: list[str], analysis: schema.Analysis) -> Estimands:
    """By default the regression is of the last column on all the others."""
    response = select(columns, analysis.response or columns[-1], "analysis.response")[0]
    predictors = [name for name in columns if name != response] if analysis.predictors is None else analysis.predictors
    if predictors and response in select(columns, predictors, "analysis.predictors"):
        raise InputError(f"analysis.predictors lists the response, {response!r}.")
    return Estimands(len(columns), columns.index(str(response)), tuple(map(columns.index, predictors)))


class Scenario:
    """Data, gaps and methods, checked and ready to compile."""

    def __init__(
        self,
        study: schema.StudyFile,
        settings: dict[str, Any],
        source: Source,
        missing: schema.Missing,
        analysis: schema.Analysis,
        estimators: list[Estimator],
    ) -> None:
        self.settings, self.source, self.missing, self.analysis = settings, source, missing, analysis
        self.estimators = estimators
        columns = source.columns
        try:
            gaps = mechanism.plan(list(columns), **missing.model_dump())
        except InputError as error:
            raise InputError(f"In [missing]: {error}") from None
        self.design = Design(
            source.n, len(columns), tuple(sorted(gaps.columns.tolist())), _estimands(columns, analysis)
        )
        self.names = self.design.estimands.names(columns)
        if len(set(self.names)) < len(self.names):
            raise InputError(f"The column names {listing(columns)} make two terms with one name. Rename a column.")
        self.terms = dict.fromkeys([*(self.names if source.moments else []), *source.truth], np.nan)
        self.methods = [estimator.bind(self.design, self.names, self.terms, analysis.level) for estimator in estimators]
        self.size = block_size(24 * source.n * len(columns))
        if not on_cpu():
            self.size = min(self.size, 1 << (study.replicates - 1).bit_length())
        self._generate = Blocked(_Generate(source.generate, missing.mechanism == "dropout"), self.size, self.size)
        self._shared = source.parameters, gaps
        self.values = {
            "data": source.values,
            "missing": [missing.mechanism, *(np.asarray(a).tolist() for a in gaps)],
        }
        self._data_stream = stream(study.seed, self.values)
        self._streams = [stream(study.seed, self.values, estimator.values) for estimator in estimators]

    @cached_property
    def truth(self) -> dict[str, float]:
        known = {}
        if self.source.moments is not None:
            values = np.asarray(_true_values(self.design.estimands, *self.source.moments))
            if not np.isfinite(values).all():
                raise InputError("The regression's predictors are collinear. Choose others with analysis.predictors.")
            known = dict(zip(self.names, values.tolist(), strict=True))
        return known | self.source.truth

    def _lanes(self, cells: int) -> int:
        return min(self.size, block_size(8 * cells))

    @property
    def bytes_estimate(self) -> int:
        """A guess at one block's memory that needs no compiling."""
        data = 4 * self.size * self.design.n * self.design.p
        return 8 * (data + max(self._lanes(method.cells) * method.cells for method in self.methods))

    @cached_property
    def _truths(self) -> list[np.ndarray]:
        return [np.array([self.truth[term] for term in method.terms]) for method in self.methods]

    @property
    def rows(self) -> dict[str, list[Any]]:
        """The method, term and truth of each column of the scores."""
        labelled = zip(self.estimators, self.methods, strict=True)
        labels, terms = zip(*((e.label, term) for e, method in labelled for term in method.terms), strict=True)
        return {"method": list(labels), "term": list(terms), "truth": [self.truth[term] for term in terms]}

    @cached_property
    def programs(self) -> list[Program]:
        """The generator, then each method. They are compiled apart, so none can change another's rounding."""
        start = np.int64(0)
        shape: Any = jax.ShapeDtypeStruct((self.size, self.design.n, self.design.p), float)
        result = [program(self._generate, self._data_stream, start, None, self._shared)]
        for method, key, truth in zip(self.methods, self._streams, self._truths, strict=True):
            blocked = Blocked(method.scorer, self.size, self._lanes(method.cells))
            result.append(program(blocked, key, start, Sample(shape, shape), truth))
        return result

    def samples(self, start: int) -> Sample:
        """The data of the block that begins at replicate `start`, a multiple of `size`."""
        return self.programs[0](self._data_stream, np.int64(start), None, self._shared)

    def run(self, start: int) -> Scores:
        """That block's scores (size, terms of all methods)."""
        samples = self.samples(start)
        parts = zip(self.programs[1:], self._streams, self._truths, strict=True)
        scores = [run(key, np.int64(start), samples, truth) for run, key, truth in parts]
        return jax.tree.map(lambda *fields: np.concatenate(fields, axis=1), *scores)

    @property
    def description(self) -> dict[str, Any]:
        """The columns that the defaults came to, for the record."""
        columns, estimands = self.source.columns, self.design.estimands
        return {
            "amputed": [columns[j] for j in self.design.amputed],
            "response": columns[estimands.response],
            "predictors": [columns[j] for j in estimands.predictors],
        }

    def featured_terms(self) -> list[str]:
        """One term of each kind, chosen to involve amputed columns."""
        columns, amputed = self.source.columns, self.design.amputed
        first = columns[amputed[0]]
        pair = sorted([*amputed, *self.design.kept.tolist()][:2])
        slopes = sorted(self.design.estimands.predictors, key=lambda j: j not in amputed)[:1]
        wanted = [f"mean[{first}]", f"var[{first}]", f"cor[{','.join(columns[j] for j in pair)}]"]
        wanted += [columns[j] for j in slopes]
        scored = [term for term in wanted if any(term in method.terms for method in self.methods)]
        return list(dict.fromkeys(scored + [m.terms[0] for m in self.methods if not set(m.terms) & set(scored)]))
