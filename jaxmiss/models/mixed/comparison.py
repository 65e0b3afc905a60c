"""Comparing mixed models by AIC, BIC and the likelihood ratio."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from jaxmiss.errors import InputError
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.mixed.conditioning import same_groups, spans
from jaxmiss.models.mixed.grouped_fit import GroupedFit
from jaxmiss.models.mixed.problem import Problem
from jaxmiss.models.mixed.result import LinearMixedFit
from jaxmiss.models.result import Result, status_label
from jaxmiss.models.significance import TestResult
from jaxmiss.report.document import Document
from jaxmiss.tables.formula.grouped import Grouping, parents

MOST_SIDES = 50
SPECIAL_CASES = {
    "us": ("cs", "csh", "ar1", "ar1h", "toep", "toeph", "ad", "adh", "sp_exp"),
    "csh": ("cs",),
    "ar1h": ("ar1",),
    "toep": ("cs", "ar1"),
    "toeph": ("cs", "csh", "ar1", "ar1h", "toep"),
    "ad": ("ar1", "sp_exp"),
    "adh": ("ar1", "ar1h", "ad", "sp_exp"),
}


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """A `table` of the fits from the fewest parameters to the most, each tested against the last one nested in it."""

    title: str
    table: pd.DataFrame
    status: str
    notes: tuple[str, ...]

    def tidy(self) -> pd.DataFrame:
        return self.table.copy()

    def _document(self) -> Document:
        shown = self.table.assign(**{name: self.table[name].map("{:.2f}".format) for name in ("llf", "aic", "bic")})
        return Document([self.title], {"Models": shown}, self.notes)


def _same_fixed(first: Problem, second: Problem) -> bool:
    """Whether the restricted likelihoods are of the same contrasts of y, on the same scale."""
    sizes = [np.log(np.abs(np.diagonal(p.basis.fixed)) / p.basis.scale).sum() for p in (first, second)]
    nested = first.special_case(second)[0] and spans(second.arrays.x, first.arrays.x)
    return nested and len(first.arrays.x) == len(second.arrays.x) and bool(np.isclose(*sizes))


def _regrouped(grouping: Grouping, z: np.ndarray, codes: np.ndarray, large: Problem) -> tuple[np.ndarray, np.ndarray]:
    """A term of `id:side` as one of `id` with its effects for each side, if `large` has only the latter groups."""
    theirs = large.data.groupings.values()
    outer = next((other for other in theirs if set(other.factors) < set(grouping.factors)), None)
    if outer is None or any(same_groups(grouping.codes, other.codes) for other in theirs):
        return z, codes
    side, sides = pd.factorize(grouping.levels.droplevel(list(outer.factors)))
    if len(sides) > MOST_SIDES:
        return z, codes
    return np.vstack([z * (side[codes] == j) for j in range(len(sides))]), np.resize(outer.codes, len(codes))


def _covariance_nested(small: Problem, large: Problem) -> tuple[bool, int]:
    """Whether the first covariance is a special case of the second, and how many variances that sets to zero."""
    own, other, zeros = small.arrays.schedule, large.arrays.schedule, sum(map(len, large.arrays.z))
    if own is not None:
        if other is None or not same_groups(own.subject, other.subject) or parents(other.arm, own.arm) is None:
            return False, 0
        kinds, visits = (
            (own.structure.kind, other.structure.kind),
            [pd.factorize(s.visit, sort=True)[0] for s in (own, other)],
        )
        if not np.array_equal(*visits) or not (kinds[0] == kinds[1] or kinds[0] in SPECIAL_CASES.get(kinds[1], ())):
            return False, 0
    for term, *given in zip(small.data.terms, small.arrays.z, small.arrays.codes, strict=True):
        z, codes = _regrouped(term.grouping, given[0], given[1], large)
        terms = zip(large.arrays.z, large.arrays.codes, strict=True)
        if any(same_groups(codes, theirs) and spans(wider, z) for wider, theirs in terms):
            zeros -= len(z)
        elif other is None or not same_groups(codes, other.subject):
            return False, 0
        elif other.structure.kind == "us":
            if not np.allclose(z, z[:, np.unique(other.visit, return_index=True)[1][other.visit]]):
                return False, 0
        elif own is not None or other.structure.family not in ("cs", "toep") or np.ptp(z, axis=1).max() > 1e-9:
            return False, 0
    return True, max(zeros, 0) + (own is None and other is not None and other.structure.kind == "sp_exp")


def _nested(small: GroupedFit, large: GroupedFit) -> int | None:
    """How many variances the first model sets to zero, if it is a special case of the second."""
    first, second = small._problem, large._problem
    otherwise, more = first.special_case(second)
    if not otherwise or small._free_parameters >= large._free_parameters or not spans(second.arrays.x, first.arrays.x):
        return None
    nested, zeros = _covariance_nested(first, second)
    return zeros + more if nested else None


def _linear(fits: list[Any]) -> tuple[str, list[Any], list[str]]:
    """The likelihood that all the fits can be compared by, their estimates by it, and what that took."""
    reml = all(fit.reml and _same_fixed(fit._problem, fits[0]._problem) for fit in fits)
    estimates = [fit._estimate if fit.reml == reml else fit._problem.fit(False, "profiled", 200) for fit in fits]
    note = "Refitted by ML, since REML compares only fits with the same fixed effects."
    return "REML" if reml else "ML", estimates, [note] * (not reml and any(fit.reml for fit in fits))


def _integrated(fits: list[Any]) -> tuple[str, list[Any], list[str]]:
    if any(fit._problem.penalty for fit in fits):
        raise InputError("A penalised fit is not the maximum of its likelihood, so it cannot be compared.")
    if len({tuple(getattr(fit._problem, "trials", ())) for fit in fits}) > 1:
        raise InputError("The fits have different numbers of trials, so their likelihoods cannot be compared.")
    laplace = any(fit.nodes == 1 and fit.groups for fit in fits)
    estimates = [fit._problem.fit(1) if laplace and fit.nodes > 1 else fit._estimate for fit in fits]
    note = "Refitted by Laplace's approximation, so that its error does not pass for a difference between the models."
    return "ML", estimates, [note] * (laplace and any(fit.nodes > 1 for fit in fits))


def _check(fits: tuple[Any, ...]) -> None:
    if len(fits) < 2 or not all(isinstance(fit, GroupedFit) and type(fit) is type(fits[0]) for fit in fits):
        raise InputError(
            "Give two or more fits, all of jm.lmm, of jm.glmm or of jm.nlmm. Each also fits a model without groups, as "
            "in jm.lmm('y ~ x', data)."
        )
    first = fits[0]._problem.data
    for data in (fit._problem.data for fit in fits[1:]):
        if not np.array_equal(data.y, first.y):
            if np.array_equal(np.sort(data.y), np.sort(first.y)):
                raise InputError("The fits seem to have the same rows in different orders. Fit both to one table.")
            raise InputError(
                f"The fits are to different rows or responses ({first.n:,} and {data.n:,} rows), so their likelihoods "
                "cannot be compared. Fit both to one table, from which the rows that either drops are removed."
            )
        if not np.all((1 if first.weight is None else first.weight) == (1 if data.weight is None else data.weight)):
            raise InputError("The fits have different weights, so neither is a special case of the other.")


def compare(*fits: GroupedFit) -> Comparison:
    """AIC, BIC and likelihood-ratio tests of mixed models' fits to the same rows.

    Linear models are refitted by ML unless all are by REML with the same fixed effects. If one likelihood is Laplace's
    approximation, so are all. A test that sets a variance to zero takes an equal mixture of chi-squares on df - 1 and
    df degrees of freedom.
    """
    _check(fits)
    ranked, rows = sorted(fits, key=lambda fit: fit._free_parameters), []
    how, estimates, notes = (_linear if isinstance(fits[0], LinearMixedFit) else _integrated)(ranked)
    llf = [fit._problem.llf(estimate) for fit, estimate in zip(ranked, estimates, strict=True)]
    for j, fit in enumerate(ranked):
        size, test = fit._free_parameters, (np.nan, np.nan, np.nan, "")
        nested = {i: zeros for i, small in enumerate(ranked[:j]) if (zeros := _nested(small, fit)) is not None}
        if nested:
            i = max(nested)
            statistic, df = max(0.0, 2 * (llf[j] - llf[i])), size - ranked[i]._free_parameters
            tails = [chdtrc(d, statistic) if d else 0.0 for d in (df, df - (nested[i] > 0))]
            test = statistic, df, float(np.mean(tails)) if statistic > 1e-8 else 1.0, str(i + 1)
            mixture = (
                f"The test of {j + 1} against {i + 1} is at a boundary, and mixes chi-squares on {df - 1} and {df} df."
            )
            notes += [mixture + " With several variances that errs on the safe side." * (nested[i] > 1)] * (
                nested[i] > 0
            )
        elif j:
            notes.append(f"No smaller model is known to be nested in {j + 1}, so only AIC and BIC compare.")
        rows.append((size, llf[j], 2 * (size - llf[j]), size * np.log(fit.nobs or 1) - 2 * llf[j], *test))
    worst = max(int(estimate.fit.status) for estimate in estimates)
    notes += ["Some fit is not a proper maximum."] * (worst > Status.BOUNDARY)
    names = [f"{j + 1}: {fit._model}" for j, fit in enumerate(ranked)]
    table = pd.DataFrame(rows, names, ["parameters", "llf", "aic", "bic", "statistic", "df", "p_value", "against"])
    return Comparison(f"Models compared by {how}", table, status_label(worst, notes), tuple(notes))


def lr_test(first: GroupedFit, second: GroupedFit) -> TestResult:
    result = compare(first, second)
    statistic, df, pvalue = result.table.iloc[1][["statistic", "df", "p_value"]]
    if np.isnan(pvalue):
        raise InputError("Neither model is a special case of the other. Use jm.compare for their AIC and BIC.")
    return TestResult("Likelihood-ratio test", statistic, int(df), pvalue, result.status, result.notes)
