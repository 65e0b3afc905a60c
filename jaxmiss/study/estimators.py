"""A config's list of methods, each bound to a design as a kernel that also scores its answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.errors import InputError, check_choice, listing, suggestion
from jaxmiss.kernels.estimands import Coefficients, Estimates
from jaxmiss.kernels.numerics import links
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.kernels.numerics.status import Status, require
from jaxmiss.kernels.numerics.student import critical_value
from jaxmiss.study.method import Design, Method, Sample
from jaxmiss.study.methods import METHODS
from jaxmiss.study.schema import parse
from jaxmiss.study.user_code import Traced, describe, name_of


class Scores(NamedTuple):
    """One method's result on one replicate, per term. `covered` and `rejected` are -1 without an interval."""

    estimate: Array
    std_error: Array
    df: Array
    conf_low: Array
    conf_high: Array
    covered: Array
    rejected: Array
    status: Array
    accuracy: Array | None  # these two in a logistic study, the same for every term
    test_accuracy: Array | None


@dataclass(frozen=True)
class Scorer:
    """Runs a method, keeps the terms `take`, and compares their intervals with the truth and with zero."""

    method: Callable[[Array, Sample, Design], Estimates]
    design: Design
    take: tuple[int, ...]
    links: tuple[int, ...]
    level: float
    expects_errors: tuple[bool, ...] | bool = True
    coefficients: tuple[int, ...] | None = None  # where the method's answer has a logistic model's, if it has all

    def __call__(self, key: Array, sample: Sample, truth: Array) -> Scores:
        answer, take, scales = (
            self.method(key, sample, self.design),
            np.array(self.take),
            np.array(self.links),
        )
        estimate, nothing = answer.estimate[take], jnp.full(len(take), jnp.nan)
        error, df, low, high, finite = nothing, nothing, nothing, nothing, jnp.isfinite(estimate)
        if answer.std_error is not None:
            error, df = answer.std_error[take], jnp.broadcast_to(answer.df, answer.estimate.shape)[take]
            low, high = links.interval(estimate, error * critical_value(df, self.level), scales)
            if answer.draws is not None:
                low, high = jnp.quantile(answer.draws[take], (1 + np.array([-self.level, self.level])) / 2, axis=1)
            finite &= (jnp.isfinite(error) & (low <= high)) | ~np.array(self.expects_errors)
        covered = jnp.where(low <= high, (low <= truth) & (truth <= high), -1)
        rejected = jnp.where((low <= high) & (scales != Link.LOG), (low > 0) | (high < 0), -1)
        status = require(finite | (answer.status >= Status.NOT_CONVERGED), Status.NOT_IDENTIFIED, answer.status)
        flags = covered.astype(jnp.int8), rejected.astype(jnp.int8)
        accuracies = [self._accuracy(answer.estimate, rows) for rows in (sample.complete, sample.test)]
        return Scores(estimate, error, df, low, high, *flags, status, *accuracies)

    def _accuracy(self, estimate: Array, rows: Array | None) -> Array | None:
        estimands = self.design.estimands
        if rows is None or not isinstance(estimands, Coefficients):
            return None
        share = (
            jnp.nan if self.coefficients is None else estimands.accuracy(estimate[np.array(self.coefficients)], rows)
        )
        return jnp.full(len(self.take), share)


class _UserMethod:
    """``function(key, x, **options)``, which returns {term: estimate or (estimate, std_error[, df])}."""

    def __init__(self, label: str, function: Callable[..., Any], options: dict[str, Any], design: Design) -> None:
        def answer(key: Array, x: Array) -> Estimates:
            result = function(key, x, **options)
            usage = f"The function {label!r} must return a dict of term: estimate, or term: (estimate, std_error)"
            if not isinstance(result, dict) or not set(result) - {"status"}:
                raise InputError(f"{usage}, such as {{'mean[x1]': (estimate, std_error)}}.")
            entries = {
                term: v if isinstance(v, tuple | list) else (v,) for term, v in result.items() if term != "status"
            }
            if any(not 1 <= len(v) <= 3 or any(jnp.ndim(part) for part in v) for v in entries.values()):
                raise InputError(f"{usage}, where each is a single number.")
            self.terms, self.has_errors = list(entries), tuple(len(v) > 1 for v in entries.values())
            table = jnp.array([[*v, *(jnp.nan, jnp.inf)[len(v) - 1 :]] for v in entries.values()], float)
            status = jnp.clip(jnp.asarray(result.get("status", 0), int).reshape(()), 0, max(Status))
            return Estimates(table[:, 0], table[:, 1], table[:, 2], status)

        self.traced = Traced(label, answer, jax.ShapeDtypeStruct((design.n, design.p), float))

    def __call__(self, key: Array, sample: Sample, _: Design) -> Estimates:
        return self.traced(key, sample.observed)


class Bound(NamedTuple):
    """An estimator in one scenario."""

    scorer: Scorer
    terms: list[str]
    cells: int
    fingerprint: str = ""


class Estimator:
    """One entry of a config's `methods`: a name, a function, or a table of either with options."""

    def __init__(self, entry: Any) -> None:
        options = dict(entry) if isinstance(entry, dict) else {"function" if callable(entry) else "name": entry}
        self._function, label = options.pop("function", None), options.pop("label", None)
        self.name = options.pop("name", None) or (self._function and name_of(self._function))
        self._builtin: Method | None = None
        self._user: dict[tuple[int, int], _UserMethod] = {}
        self.given = dict(options)
        if self.name is None:
            raise InputError(
                f"Each table in methods needs a name, such as {{name = 'multiple', m = 50}}; got {entry!r}."
            )
        if self._function is None:
            check_choice("method", self.name, METHODS)
            self._builtin = parse(METHODS[self.name], options, f"methods.{self.name}.")
            options = self._builtin.model_dump()
        elif not callable(self._function):
            raise InputError(
                f"The function of method {self.name!r} must be a Python function; pass the config as a dict."
            )
        self.options, self.label, self.labelled = options, label or self.name, label is not None
        if not isinstance(self.label, str) or not isinstance(self.name, str):
            raise InputError(f"A method's name and label must be text, not {self.label!r}.")

    @property
    def values(self) -> dict[str, Any]:
        """What the method's random stream depends on."""
        return {"name": self.name} | describe(self.options)

    def bind(self, design: Design, names: list[str], truth: dict[str, float], level: float) -> Bound:
        """The kernel for a scenario whose built-in terms are `names`, scored on those that have a `truth`."""
        scales = dict(zip(names, design.estimands.links.tolist(), strict=True))
        if self._builtin is not None:
            if design.family not in self._builtin.families:
                others = [name for name, method in METHODS.items() if design.family in method.families]
                raise InputError(
                    f"Method {self.name!r} does not apply to a {design.family} study. Choose from {listing(others)}."
                )
            names = self._builtin.terms(design) or names
            take = tuple(index for index, name in enumerate(names) if name in truth)
            if not take:
                raise InputError(f"data.truth names none of the terms that {self.label!r} estimates: {listing(names)}.")
            scorer = Scorer(
                self._builtin,
                design,
                take,
                tuple(scales.get(names[i], 0) for i in take),
                level,
                True,
                tuple(range(len(names))),
            )
            return Bound(scorer, [names[i] for i in take], self._builtin.cells(design))
        if (design.n, design.p) not in self._user:
            self._user[design.n, design.p] = _UserMethod(self.label, self._function, self.options, design)
        user = self._user[design.n, design.p]
        for term in user.terms:
            if term not in truth:
                raise InputError(
                    f"Method {self.label!r} estimates {term!r}, whose true value is not known. "
                    f"{suggestion(term, truth)} Or state it in data.truth."
                )
        coefficients = tuple(map(user.terms.index, names)) if set(names) <= set(user.terms) else None
        used = tuple(scales.get(term, 0) for term in user.terms)
        scorer = Scorer(user, design, tuple(range(len(used))), used, level, user.has_errors, coefficients)
        return Bound(scorer, user.terms, 6 * design.n * design.p, user.traced.fingerprint)


def estimators(entries: list[Any]) -> list[Estimator]:
    """The config's methods. One that is listed twice is told apart by its options."""
    result = [Estimator(entry) for entry in entries]
    labels = [estimator.label for estimator in result]
    for estimator in result:
        if labels.count(estimator.label) > 1 and estimator.given and not estimator.labelled:
            estimator.label += f"({', '.join(f'{key}={estimator.values[key]}' for key in estimator.given)})"
    labels = [estimator.label for estimator in result]
    if repeated := {label for label in labels if labels.count(label) > 1}:
        raise InputError(f"methods lists {listing(sorted(repeated))} twice. Remove one, or give each a label.")
    return result
