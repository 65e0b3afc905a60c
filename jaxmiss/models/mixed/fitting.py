"""``jm.lmm``."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, check_flag, check_integer, counted, listing
from jaxmiss.kernels.mixed.fitting import METHODS, runs_away
from jaxmiss.kernels.mixed.inference import DEGREES_OF_FREEDOM
from jaxmiss.kernels.mixed.structures import BY_VISIT
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.aliasing import with_aliased
from jaxmiss.models.fit import MAX_ITERATIONS
from jaxmiss.models.mixed import simulation
from jaxmiss.models.mixed.dataset import Dataset
from jaxmiss.models.mixed.grouped_fit import boundary_note
from jaxmiss.models.mixed.inference import ClusterRobust, KenwardRoger, Satterthwaite
from jaxmiss.models.mixed.problem import Estimate, Problem
from jaxmiss.models.mixed.result import LinearMixedFit
from jaxmiss.models.mixed.together import fit_together
from jaxmiss.models.regression.response import encode_response
from jaxmiss.models.result import status_label
from jaxmiss.tables.formula.grouped import GroupedFormula, Grouping, grouped_formula
from jaxmiss.tables.formula.lifting import STRUCTURES
from jaxmiss.tables.frames import Columns, select, with_text_names


def _unseen(problem: Problem) -> str:
    """A sentence on a visit, or a pair of them, that the residual structure needs and no subject of an arm has."""
    visits = problem.data.visits
    if visits is None or visits.term.kind not in BY_VISIT:
        return ""
    _, subject, visit, arm = visits.schedule
    seen = np.zeros((arm.max() + 1, visits.subjects.count, visits.visits.count))
    seen[arm, subject, visit] = 1
    levels = visits.visits.levels.tolist()
    for label, pairs in zip(visits.arm_labels, seen.mT @ seen == 0, strict=True):
        who = f"No subject{f' of {label}' if label else ''} has"
        if pairs.diagonal().any():
            return f"{who} the visits {listing(levels[j] for j in np.flatnonzero(pairs.diagonal()))}."
        if pairs.any() and visits.term.kind == "us":
            return (
                f"{who} both the visits {listing(((levels[a], levels[b]) for a, b in np.argwhere(np.triu(pairs))), 5)}."
            )
    return ""


def _advice(problem: Problem, estimate: Estimate, method: str) -> list[str]:
    """What the status means for this fit."""
    status, names = estimate.fit.status, problem.component_names
    simpler = "Choose a simpler covariance" + (", or list some in `fallback`." if problem.data.visits else ".")
    if status == Status.BOUNDARY:
        return [boundary_note(names, estimate.components)]
    if status <= Status.UNRELIABLE:
        return []
    if unseen := _unseen(problem):
        return [f"{unseen} {simpler}"]
    if bool(runs_away(problem.layout.model, estimate.fit.theta)) or estimate.fit.variance < 1e-8:
        return ["The residual variance runs to zero: the effects fit the response all but exactly. " + simpler]
    if status == Status.NOT_IDENTIFIED:
        return [f"The data cannot tell the covariance parameters apart. {simpler}"]
    hint = " The default method is quicker." if method != "profiled" else ""
    return [
        f"No maximum was found in {counted(estimate.fit.evaluations, 'step')}. Either max_iterations is too low, "
        f"or the covariance tends to a singular one. {simpler}{hint}"
    ]


def _clusters(robust: Any, data: Dataset, frame: pd.DataFrame) -> Grouping:
    if robust is True:
        return data.grouping(min(data.groupings, key=lambda name: data.groupings[name].count, default=None))
    names = [str(name) for name in select(frame.columns, robust, "cluster column")]
    rows = frame.loc[data.used, names]
    if rows.isna().any(axis=None):
        raise InputError(f"The cluster column {listing(names)} has gaps in rows that the model uses.")
    return Grouping(rows, names)


def _candidates(formula: GroupedFormula, fallback: Sequence[str] | str) -> list[GroupedFormula]:
    """The formula, and then with each residual structure of the fallback."""
    kinds, candidates = (
        [] if fallback is None or not np.size(fallback) else select(STRUCTURES, fallback, "fallback structure"),
        [formula],
    )
    for kind in kinds:
        if formula.repeated is None:
            raise InputError("fallback lists residual structures, but the formula has none, such as us(visit | id).")
        candidates.append(copy(formula))
        candidates[-1].repeated = formula.repeated._replace(kind=str(kind))
    return candidates


def label(problem: Problem, estimate: Estimate, inference: Satterthwaite, notes: list[str]) -> LinearMixedFit:
    data, keep, fit, (shift, fixed, *_) = problem.data, problem.keep, estimate.fit, problem.basis
    cov, df = np.full(fixed.shape, np.nan), np.full(len(fixed), np.nan)
    if fit.status <= Status.UNRELIABLE:
        cov, df = fixed @ inference.cov @ fixed.T, inference.df(fixed)
    structure = data.visits.term.kind if data.visits else None
    model = "Linear mixed model" if data.terms or not structure else "Mixed model for repeated measures"
    return LinearMixedFit(
        title=f"{model} by {'REML' if estimate.reml else 'ML'}",
        terms=tuple(column.name for column in data.columns),
        status=status_label(fit.status, notes),
        notes=tuple(notes),
        nobs=data.n,
        llf=problem.llf(estimate),
        formula=data.formula.text,
        reml=estimate.reml,
        structure=structure,
        iterations=int(fit.evaluations),
        _estimates=with_aliased(keep, shift + fixed @ fit.beta),
        _covariance=with_aliased(keep, cov),
        _df=with_aliased(keep, df),
        _free_parameters=len(shift) + problem.layout.model.k + 1,
        _resampler=simulation.resampler(problem, estimate),
        _problem=problem,
        _estimate=estimate,
        _inference=inference,
    )


def lmm(
    formula: str,
    data: Any,
    *,
    reml: bool = True,
    df: str = "satterthwaite",
    robust: bool | Columns = False,
    weights: Any = None,
    fallback: Sequence[str] | str = (),
    method: str = "profiled",
    max_iterations: int | None = None,
) -> LinearMixedFit:
    """A linear mixed model, such as ``y ~ t*arm + (t | id)`` or ``y ~ base + arm*visit + us(visit | id)``.

    `df` is ``"satterthwaite"`` or ``"kenward_roger"``. `robust` gives cluster-robust (CR2) errors: by the largest
    groups if true, or by the columns it names. `weights`, a column or an array, divide the residual variance.
    `fallback` lists residual structures to try, in order, if the formula's cannot be fitted. `method` is
    ``"profiled"``, ``"newton"``, ``"fisher"`` or ``"em"``, with `max_iterations` of 200, or 5,000 for the last two.
    """
    return lmm_each(formula, [data], reml, df, robust, weights, fallback, method, max_iterations)[0]


def lmm_each(
    formula: str,
    tables: Iterable[Any],
    reml: bool,
    df: str,
    robust: Any,
    weights: Any,
    fallback: Sequence[str] | str,
    method: str,
    max_iterations: int | None,
) -> list[LinearMixedFit]:
    """`lmm` on each of several tables, such as imputations, as one batch."""
    reml = check_flag("reml", reml)
    check_choice("df", df, DEGREES_OF_FREEDOM)
    check_choice("method", method, METHODS)
    default = 5000 if method in ("fisher", "em") else 200
    steps = check_integer("max_iterations", default if max_iterations is None else max_iterations, 1, MAX_ITERATIONS)
    robust = (bool(robust) or None) if isinstance(robust, bool | np.bool_) else robust
    if df == "kenward_roger" and (not reml or robust is not None):
        raise InputError("Kenward and Roger's method needs reml=True, and does not go with robust errors.")
    frames, choices = list(map(with_text_names, tables)), []
    for frame in frames:
        candidates = _candidates(grouped_formula(formula, frame), fallback)
        y = encode_response(candidates[0].fixed, frame, True, None)[0]
        # A fallback that could never be used is refused now, rather than on the day that it is needed.
        choices.append([Problem(Dataset(candidate, frame, y, weights)) for candidate in candidates])
    firsts = fit_together([problems[0] for problems in choices], reml, method, steps)
    return [_finish(*own, reml, df, robust, method, steps) for own in zip(frames, choices, firsts, strict=True)]


def _finish(
    frame: pd.DataFrame,
    problems: list[Problem],
    first: Estimate | None,
    reml: bool,
    df: str,
    robust: Any,
    method: str,
    steps: int,
) -> LinearMixedFit:
    tried = []
    for problem in problems:
        estimate = problem.fit(reml, method, steps, first if problem is problems[0] else None)
        if estimate.fit.status <= Status.UNRELIABLE or problem is problems[-1]:
            break
        tried.append(f"{problem.data.formula.repeated.kind} ({Status(int(estimate.fit.status)).label})")  # type: ignore[union-attr]
    notes = problem.notes + _advice(problem, estimate, method)
    if tried and problem.data.visits:
        notes.append(f"Fell back to {problem.data.visits.term.kind}, after {', '.join(tried)}.")
    inference = Satterthwaite(estimate.fit)
    if estimate.fit.status <= Status.UNRELIABLE and df == "kenward_roger":
        inference = KenwardRoger(problem, estimate.fit)
    elif estimate.fit.status <= Status.UNRELIABLE and robust is not None:
        clusters = _clusters(robust, problem.data, frame)
        inference = ClusterRobust(problem, estimate.fit, clusters.name, clusters.codes)
    return label(problem, estimate, inference, notes)
