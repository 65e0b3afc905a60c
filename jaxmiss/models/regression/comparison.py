"""Comparing a regression with its submodels, which keep its rows and its model for the covariates."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, counted
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.fit import Fit
from jaxmiss.models.regression.estimation import Estimation
from jaxmiss.models.result import Result, status_label, worst
from jaxmiss.models.significance import TestResult, chi_squared_test
from jaxmiss.report.document import Document
from jaxmiss.tables.frames import Columns, select

EXHAUSTIVE_UP_TO = 10


def _require_likelihood(estimation: Estimation) -> None:
    if estimation.method == "semiparametric" or estimation.request.penalty:
        raise InputError("Comparing models needs a plain likelihood: no penalty, and not the semiparametric method.")


def lr_test(estimation: Estimation, llf: float, status: str, terms: Columns) -> TestResult:
    if isinstance(terms, Fit):
        raise InputError("Name the terms to test, as in lr_test(['x', 'z']). The smaller model then keeps these rows.")
    _require_likelihood(estimation)
    columns, keep = estimation.encoding.columns, estimation.encoding.keep
    known = dict.fromkeys([*(column.term for column in columns), *(column.name for column in columns)])
    tested = [term for term in known if term != "Intercept"] if terms is None else select(known, terms, "term")
    kept = keep & [column.term not in tested and column.name not in tested for column in columns]
    df = int(keep.sum() - kept.sum())
    if not df or not kept.any():
        raise InputError("The test must drop at least one estimated coefficient, and keep at least one.")
    restricted = estimation.kernel.fit(estimation.arrays._replace(keep=kept))
    statistic = max(0.0, 2 * (llf - float(restricted.llf)))
    notes = ["The statistic has Monte Carlo error; try another seed to see how much."] * (estimation.method == "saem")
    code = max(int(restricted.status), worst(status))
    notes += ["One of the two fits is not a proper maximum."] * (code > Status.BOUNDARY)
    title = f"Likelihood-ratio test of {'all terms' if terms is None else ', '.join(map(str, tested))}"
    return chi_squared_test(title, statistic, df, status_label(code, notes), notes)


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Result):
    """The best `formula`, its `terms`, and a `table` of every candidate that was fitted, best first."""

    formula: str
    terms: tuple[str, ...]
    table: pd.DataFrame
    status: str
    notes: tuple[str, ...]

    def tidy(self) -> pd.DataFrame:
        return self.table.copy()

    def _document(self) -> Document:
        return Document([f"Selected {self.formula}"], {"Candidates": self.table.head(10)}, self.notes)


def _search(count: int, valid: Callable[[frozenset[int]], bool], score: Callable[[list[frozenset[int]]], Any]) -> None:
    """Score every valid subset of `count` terms or, if they are many, step down from the full model and back."""
    if count <= EXHAUSTIVE_UP_TO:
        subsets = (frozenset(s) for size in range(count + 1) for s in itertools.combinations(range(count), size))
        score(list(filter(valid, subsets)))
        return
    best, previous = frozenset(range(count)), None
    while best != previous:
        candidates = [best, *filter(valid, (best ^ {j} for j in range(count)))]
        best, previous = candidates[np.argmin(score(candidates))], best


def select_terms(estimation: Estimation, criterion: str, always: Columns) -> Selection:
    _require_likelihood(estimation)
    check_choice("criterion", criterion, ("bic", "aic"))
    formula, encoding = estimation.request.formula, estimation.encoding
    terms = {":".join(factor.text for factor in term): term for term in formula.terms if term}
    forced = [] if always is None else select(terms, always, "term")
    labels, weight = list(terms), np.log(estimation.scored) if criterion == "bic" else 2.0
    rows: dict[frozenset[int], tuple[Any, ...]] = {}

    def keep(subset: frozenset[int]) -> np.ndarray:
        chosen = {"Intercept", *(labels[j] for j in subset)}
        return encoding.keep & [column.term in chosen for column in encoding.columns]

    def valid(subset: frozenset[int]) -> bool:
        """An interaction needs its lower-order terms."""
        absent = [set(terms[label]) for j, label in enumerate(labels) if j not in subset]
        nested = not any(lower < set(terms[labels[j]]) for j in subset for lower in absent)
        return nested and all(labels.index(str(label)) in subset for label in forced) and bool(keep(subset).any())

    def score(subsets: list[frozenset[int]]) -> list[float]:
        if new := [subset for subset in subsets if subset not in rows]:
            keeps = np.array([keep(subset) for subset in new])
            llf, status = estimation.submodels(keeps)
            size = keeps.sum(1) + estimation.request.linear
            values = np.where(status <= Status.UNRELIABLE, -2 * llf + weight * size, np.inf)
            rows.update(
                zip(new, zip(values, size, llf, (Status(code).label for code in status), strict=True), strict=True)
            )
        return [rows[subset][0] for subset in subsets]

    _search(len(labels), valid, score)
    ranked = sorted(rows, key=lambda subset: (rows[subset][0], len(subset)))
    if np.isinf(rows[ranked[0]][0]):
        raise InputError("None of the candidate models could be fitted.")
    typed = [":".join(factor.typed for factor in term) for term in terms.values()]
    sides = [" + ".join(["0"] * (() not in formula.terms) + [typed[j] for j in sorted(s)]) or "1" for s in ranked]
    table = pd.DataFrame([rows[s] for s in ranked], sides, [criterion, "parameters", "conditional_llf", "status"])
    table.insert(1, "difference", table[criterion] - table[criterion].iloc[0])
    search = "An exhaustive" if len(labels) <= EXHAUSTIVE_UP_TO else "A stepwise"
    notes = [f"{search} search fitted {counted(len(table), 'candidate')}. A refit's intervals do not allow for it."]
    if encoding.incomplete:
        notes.append("Every candidate uses all the covariates to inform the gaps, so a refit's criterion can differ.")
    if failed := int(np.isinf(table[criterion]).sum()):
        notes.append(f"{failed} of them had no proper maximum, and came last.")
    chosen = tuple(labels[j] for j in sorted(ranked[0]))
    best = f"{formula.text.partition('~')[0].strip()} ~ {sides[0]}"
    return Selection(best, chosen, table, table["status"].iloc[0], tuple(notes))
