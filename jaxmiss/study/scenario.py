"""One cell of a study's grid, and the compiled programs that run a block of its replicates."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.batch.replicates import Blocked, block_size, halved, no_wider_than, stream
from jaxmiss.batch.runner import Program, program
from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.kernels.estimands import Coefficients, Estimands
from jaxmiss.kernels.missing.ampute import ampute
from jaxmiss.kernels.numerics.status import usable
from jaxmiss.models.gaps import mechanism
from jaxmiss.study import schema
from jaxmiss.study.estimators import Estimator, Scores
from jaxmiss.study.folder import Chunk
from jaxmiss.study.method import Design, Sample, Targets, plan_gaps
from jaxmiss.study.source import Source
from jaxmiss.tables.frames import select

Block = tuple[Scores, np.ndarray]


def joined(blocks: list[Block]) -> Block:
    scores, seconds = zip(*blocks, strict=True)
    return jax.tree.map(lambda *fields: np.concatenate(fields), *scores), np.mean(seconds, axis=0)


@dataclass(frozen=True)
class _Generate:
    generate: Callable[[Array, Any], Array]
    monotone: bool
    test: bool
    hidden: tuple[int, ...]

    def __call__(self, key: Array, _: None, shared: tuple[Any, mechanism.Mechanism]) -> Sample:
        data_key, gap_key = jax.random.split(key)
        complete = self.generate(data_key, shared[0])
        test = self.generate(jax.random.fold_in(data_key, 1), shared[0]) if self.test else None
        observed = ampute(gap_key, complete, *shared[1], monotone=self.monotone).x
        if self.hidden:
            observed = jnp.where(np.isin(np.arange(complete.shape[1]), self.hidden), jnp.nan, observed)
        return Sample(complete, observed, test)


@partial(jax.jit, static_argnums=0)
def _true_values(estimands: Estimands, mean: Array, cov: Array) -> Array:
    return estimands.values(mean, cov)


@partial(jax.jit, static_argnums=0)
def _table_coefficients(estimands: Coefficients, table: Array) -> Array:
    fit = estimands.analyse(table)
    return jnp.where(usable(fit.status), fit.estimate, jnp.nan)


def _estimands(source: Source, analysis: schema.Analysis) -> Estimands | Coefficients | Targets:
    """By default the regression is of the last column on all the others."""
    if source.targets is not None:
        if analysis.model_dump(exclude={"level"}, exclude_none=True):
            raise InputError(f"A {source.targets.family} study has its own terms, so [analysis] can only set level.")
        return source.targets
    columns = source.columns
    response = select(columns, analysis.response or columns[-1], "analysis.response")[0]
    if source.beta is not None or analysis.family == "logistic":
        index = columns.index(str(response))
        if analysis.predictors is not None or (
            source.beta is not None and (response != "y" or analysis.family == "normal")
        ):
            raise InputError(
                "A logistic study regresses its 0/1 response on all other columns, so [analysis] cannot change that."
            )
        if len(columns) < 2 or (source.moments is not None and index not in source.binary):
            raise InputError(f"A logistic study needs covariates and a response of 0 and 1, which {response!r} is not.")
        return Coefficients(len(columns), index, tuple(j for j in source.binary if j != index))
    predictors = [name for name in columns if name != response] if analysis.predictors is None else analysis.predictors
    if predictors and response in select(columns, predictors, "analysis.predictors"):
        raise InputError(f"analysis.predictors lists the response, {response!r}.")
    return Estimands(len(columns), columns.index(str(response)), tuple(map(columns.index, predictors)))


def _gaps(
    columns: list[str], missing: schema.Missing, estimands: Estimands | Coefficients | Targets
) -> tuple[mechanism.Mechanism, bool]:
    """The mechanism, and whether it is monotone. A logistic study only removes covariates."""
    if isinstance(estimands, Targets):
        return estimands.gaps(columns, missing)
    if not isinstance(estimands, Coefficients):
        return plan_gaps(columns, missing, None)
    covariates = [columns[j] for j in estimands.predictors]
    gaps, monotone = plan_gaps(columns, missing, covariates)
    if estimands.response in gaps.columns:
        raise InputError("the columns list the response. A logistic study only removes covariates.")
    return gaps, monotone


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
        columns, estimands = source.columns, _estimands(source, analysis)
        logistic = isinstance(estimands, Coefficients)
        try:
            gaps, monotone = _gaps(columns, missing, estimands)
        except InputError as error:
            raise InputError(f"In [missing]: {error}") from None
        hidden = source.targets.hidden if source.targets else ()
        amputed = tuple(sorted(gaps.columns.tolist()))
        drivers = tuple(
            j for j, name in enumerate(columns) if j not in amputed + hidden and name in (missing.drivers or columns)
        )
        self.design = Design(source.n, len(columns), amputed, drivers, estimands, monotone)
        self.names = self.design.estimands.names(columns)
        if len(set(self.names)) < len(self.names):
            raise InputError(f"The column names {listing(columns)} make two terms with one name. Rename a column.")
        for term in source.truth:
            if term.partition("[")[0] in ("mean", "var", "cor"):
                check_choice("term in data.truth", term, self.names)
        self.terms = dict.fromkeys(
            [*(self.names if source.moments or source.beta is not None else []), *source.truth], np.nan
        )
        self.methods = [estimator.bind(self.design, self.names, self.terms, analysis.level) for estimator in estimators]
        self.size = no_wider_than(study.replicates, block_size(24 * source.n * len(columns)))
        self._generate = _Generate(source.generate, monotone, logistic, hidden)
        self._narrowing = 1
        self._shared = source.parameters, gaps
        self.values = {
            "data": source.values,
            "missing": ["dropout" if monotone else missing.mechanism, *(np.asarray(a).tolist() for a in gaps)],
        }
        self._data_stream = stream(study.seed, self.values)
        self._streams = [stream(study.seed, self.values, estimator.values) for estimator in estimators]

    @cached_property
    def truth(self) -> dict[str, float]:
        source, estimands = self.source, self.design.estimands
        values = source.beta
        if isinstance(estimands, Coefficients) and source.table is not None:
            values = np.asarray(_table_coefficients(estimands, source.table))
        elif source.moments is not None:
            values = np.asarray(_true_values(estimands, *source.moments))
        if values is not None and not np.isfinite(values).all():
            raise InputError(
                "The regression has no true value: its predictors are collinear, or separate the response."
            )
        return ({} if values is None else dict(zip(self.names, values.tolist(), strict=True))) | source.truth

    @property
    def span(self) -> int:
        """The replicates of one call: a block of `size` for each device."""
        return self.size * jax.local_device_count()

    def shrink(self) -> None:
        """Halve the widest batch, after running out of memory."""
        self.size = halved(self.size)
        self._narrowing *= 2
        self.__dict__.pop("programs", None)

    def _lanes(self, cells: int) -> int:
        return min(self.size, block_size(8 * cells * self._narrowing))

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
        shape: Any = jax.ShapeDtypeStruct((self.span, self.design.n, self.design.p), float)
        result = [program(Blocked(self._generate, self.size, self.size), self._data_stream, start, None, self._shared)]
        for method, key, truth in zip(self.methods, self._streams, self._truths, strict=True):
            blocked = Blocked(method.scorer, self.size, self._lanes(method.cells))
            result.append(
                program(
                    blocked,
                    key,
                    start,
                    Sample(shape, shape, shape if self.design.family == "logistic" else None),
                    truth,
                )
            )
        return result

    def samples(self, start: int) -> Sample:
        """The data of the block that begins at replicate `start`, a multiple of `span`."""
        return self.programs[0](self._data_stream, np.int64(start), None, self._shared)

    def run(self, start: int) -> Block:
        """That block's scores (span, terms of all methods), and each method's seconds per replicate."""
        samples, scores, clock = self.samples(start), [], []
        for run, key, truth in zip(self.programs[1:], self._streams, self._truths, strict=True):
            clock.append(time.perf_counter())
            scores.append(run(key, np.int64(start), samples, truth))
        seconds = np.diff([*clock, time.perf_counter()]) / self.size
        return jax.tree.map(lambda *fields: np.concatenate(fields, axis=1), *scores), seconds

    def starts(self, chunk: Chunk) -> range:
        return range(chunk.start // self.span * self.span, chunk.stop, self.span)

    def within(self, chunk: Chunk, start: int) -> Block:
        """`run`, cut to the chunk's replicates."""
        scores, seconds = self.run(start)
        return jax.tree.map(lambda field: field[max(0, chunk.start - start) : chunk.stop - start], scores), seconds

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
        wanted += [columns[j] for j in slopes] if self.design.family == "normal" else [first, *self.names[:6]]
        wanted = self.source.targets.featured if self.source.targets else wanted
        scored = [term for term in wanted if any(term in method.terms for method in self.methods)]
        return list(dict.fromkeys(scored + [m.terms[0] for m in self.methods if not set(m.terms) & set(scored)]))
