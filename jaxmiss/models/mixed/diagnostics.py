"""Influence, residual autocorrelation and Hausman's test for a linear mixed model, at its fitted variances."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmiss.errors import InputError
from jaxmiss.models.mixed.equations import Equations, Split, indicators, row_products
from jaxmiss.models.significance import TestResult, chi_squared_test
from jaxmiss.tables.formula.grouped import Grouping, parents

ROWS_AT_ONCE = 256
MAX_GROUP = 6000
SINGULAR = 1e-10  # 1 - leverage, where a coefficient rests on the deleted rows alone


def _distances(equations: Equations, rows: Any) -> np.ndarray:
    """Cook's distances (rows, 2) for the fixed and the random effects, which change by (W'W + D)^-1 times a row."""
    (inner, rest), c, outer, explained = equations.split(rows), equations.c, equations.is_outer, equations.explained
    changes = rest @ c[:, ~outer]
    fixed = (changes @ np.linalg.inv(equations.fixed_cov) * changes).sum(1) / changes.shape[1]
    direct, through = inner @ equations.block_inverse, (explained.T @ explained).toarray() + np.diag(outer)
    random = direct.power(2).sum(1) - 2 * row_products((direct @ explained).tocsr(), c, rest)
    random += row_products(rest, c @ through @ c, rest)
    effects = sum(len(factor) for factor in equations.factors) or np.nan
    return np.column_stack([fixed, np.maximum(random, 0) / effects]) / equations.variance


def row_influence(equations: Equations) -> np.ndarray:
    whitener = equations.whitener
    rows, precision = (whitener.T @ equations.w).tocsr(), whitener.power(2).sum(0)
    left = precision - equations.leverages(rows)
    pull = np.where(left > SINGULAR * precision, whitener.T @ equations.residuals, np.nan) / np.maximum(left, 1e-300)
    return _distances(equations, rows) * pull[:, None] ** 2


def _deleted(equations: Equations, rows: Any, residuals: np.ndarray, same: Any) -> np.ndarray:
    """(I - H)^-1 residuals, for the hat matrix H within the groups that the mask `same` marks."""
    hat = equations.hat(rows)
    return np.linalg.solve((1 + SINGULAR) * np.eye(len(hat)) - hat * same, residuals)


def _large_group(equations: Equations, rows: Any, residuals: np.ndarray) -> np.ndarray:
    """`_deleted` for one group, through the columns that it touches if those are fewer than its rows."""
    touched = np.unique(rows.indices)
    if min(len(touched), len(residuals)) > MAX_GROUP:
        raise InputError(f"A group has over {MAX_GROUP:,} rows and as many effects, too many for Cook's distance.")
    if len(touched) >= len(residuals):
        return _deleted(equations, rows, residuals, True)
    cov, own = equations.hat(sparse.eye_array(equations.width, format="csr")[touched]), rows[:, touched]
    system = (1 + SINGULAR) * np.eye(len(cov)) - cov @ (own.T @ own)
    return residuals + own @ np.linalg.solve(system, cov @ (own.T @ residuals))


def group_influence(equations: Equations, grouping: Grouping) -> np.ndarray:
    codes, schedule = grouping.codes, equations.problem.arrays.schedule
    if schedule is not None and parents(schedule.subject, codes) is None:
        raise InputError(f"Deleting a {grouping.name!r} would split subjects. Choose a grouping that holds them whole.")
    order, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
    starts, large = np.cumsum(counts) - counts, counts > ROWS_AT_ONCE
    cuts = large | np.roll(large, 1) | (np.diff(starts // ROWS_AT_ONCE, prepend=-1) > 0)
    pulls = np.empty(len(codes))
    for part in np.split(order, starts[cuts][1:]):
        rows, residuals, own = equations.w[part], equations.residuals[part], codes[part]
        if large[own[0]]:
            pulls[part] = _large_group(equations, rows, residuals)
        else:
            pulls[part] = _deleted(equations, rows, residuals, own[:, None] == own)
    return _distances(equations, indicators(codes, pulls) @ equations.w)


def autocorrelation(equations: Equations, codes: np.ndarray, time: np.ndarray, lags: int) -> pd.DataFrame:
    """Of residuals so many rows apart within a group, beside what fitting the effects leads one to expect."""
    order, (inner, rest), table = np.lexsort((time, codes)), equations.split(equations.w), {}
    residuals = equations.residuals / np.sqrt(np.mean(equations.residuals**2))
    for lag in range(1, min(lags + 1, np.bincount(codes).max())):
        same = codes[order[lag:]] == codes[order[:-lag]]
        first, second = order[:-lag][same], order[lag:][same]
        hat = equations.products(Split(inner[first], rest[first]), Split(inner[second], rest[second])).mean()
        expected = -hat * equations.variance / np.mean(equations.residuals**2)
        table[lag] = (residuals[first] * residuals[second]).mean(), expected, len(first)
    return pd.DataFrame(list(table.values()), pd.Index(table, name="lag"), ["autocorrelation", "expected", "pairs"])


def hausman(equations: Equations, fit: Any, status: str) -> TestResult:
    """The within-group estimate against the fitted one, both at the fitted variances, so the statistic is positive.

    In coordinates where the fit's information is I, the within information has eigenvalues s, and the within score
    at the fitted coefficients has variances s (1 - s).
    """
    if not equations.factors:
        raise InputError("Hausman's test compares random with fixed group effects, and this model has none.")
    # A variance this large leaves the effects as good as fixed, and each further pass squares what remains of them.
    free = Equations(equations.problem, fit, [1e3 * np.eye(len(factor)) for factor in equations.factors])
    x = equations.x @ np.linalg.cholesky(equations.fixed_cov)
    within = free.less_random(free.less_random(free.less_random(x)))
    shares, vectors = np.linalg.eigh(within.T @ within)
    score = (equations.y - equations.x @ equations.effects[equations.random :]) @ within @ vectors
    variances = shares * (1 - shares)
    used = variances > 1e-7
    if not used.any():
        raise InputError(
            "Hausman's test has nothing to compare here. It needs a covariate without a random slope of its own, that "
            "varies both within and between groups."
        )
    statistic, df = float((score[used] ** 2 / variances[used]).sum() / equations.variance), int(used.sum())
    note = "A small p-value suggests that the random effects are correlated with the covariates."
    return chi_squared_test("Hausman's test", statistic, df, status, [note])
