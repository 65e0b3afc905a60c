"""BLUPs, predictions and covariance summaries of a linear mixed model, in the user's units."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxmiss.errors import InputError, check_choice
from jaxmiss.models.mixed.conditioning import same_groups
from jaxmiss.models.mixed.equations import Equations, between, indicators
from jaxmiss.models.mixed.visits import MAX_VISITS, Schedule


def _terms_of(equations: Equations, name: str | None) -> tuple[list[int], list[str], pd.Index, np.ndarray]:
    """A grouping's terms, effects and groups, and the matrix that makes its effects from the unknowns."""
    from scipy.linalg import block_diag

    problem = equations.problem
    grouping = problem.data.grouping(name)
    own = [j for j, term in enumerate(problem.data.terms) if term.grouping.name == grouping.name]
    if not own:
        raise InputError(f"{grouping.name!r} has no random effects.")
    names = [effect for j in own for effect in problem.data.terms[j].names]
    return own, names, grouping.levels, block_diag(*(problem.basis.random[j] @ equations.factors[j] for j in own))


def effects(equations: Equations, name: str | None) -> pd.DataFrame:
    own, names, levels, factor = _terms_of(equations, name)
    return pd.DataFrame(equations.effects[np.hstack([equations.index[j] for j in own])] @ factor.T, levels, names)


def effects_cov(equations: Equations, name: str | None) -> pd.DataFrame:
    _, names, _, factor = _terms_of(equations, name)
    return pd.DataFrame(equations.variance * factor @ factor.T, names, names)


def conditional_cov(equations: Equations, name: str | None) -> np.ndarray:
    """(groups, q, q): of each group's effects given the data, at the fitted parameters."""
    own, _, _, factor = _terms_of(equations, name)
    identity, c = sparse.eye_array(equations.width, format="csr"), equations.given_fixed
    units = [equations.split(identity[column]) for j in own for column in equations.index[j].T]
    spherical = np.array([[equations.products(a, b, c) for b in units] for a in units])
    return equations.variance * factor @ np.moveaxis(spherical, 2, 0) @ factor.T


def residual_cov(equations: Equations, arm: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """In units of sigma^2."""
    schedule = equations.problem.arrays.schedule
    assert schedule is not None
    return np.asarray(between(schedule.structure, equations.residual, first, second, arm))


def visit_cov(equations: Equations, arm: Any) -> pd.DataFrame:
    visits = equations.problem.data.visits
    if visits is None or visits.visits.count > MAX_VISITS:
        raise InputError(f"The model has no residual structure, or one over more than {MAX_VISITS:,} times.")
    arms = visits.arms.levels.tolist() if visits.arms else [None]
    check_choice("arm", arm, arms)
    visit, levels = np.unique(visits.schedule.visit), visits.visits.levels
    cov = residual_cov(equations, np.array(arms.index(arm)), visit[:, None], visit)
    return pd.DataFrame(cov * equations.variance * equations.problem.units.residual, levels, levels)


def _borrowed(equations: Equations, new: Schedule, lends: np.ndarray) -> sparse.csr_array:
    """The covariances of new rows' residuals with the whitened ones, for visits that a known subject lacks."""
    arrays = equations.problem.arrays
    assert arrays.schedule is not None
    members = equations.members[new.subject]
    visits = arrays.schedule.visit[members]
    lends = lends & (new.subject >= 0) & ~((visits == new.visit[:, None]) & (members >= 0)).any(1)
    cov = residual_cov(equations, arrays.schedule.arm[members[:, :1]], np.nan_to_num(new.visit)[:, None], visits)
    row, place = np.nonzero(lends[:, None] & (members >= 0))
    values = cov[row, place] / (1.0 if arrays.weight is None else np.sqrt(arrays.weight[members[row, place]]))
    return sparse.csr_array((values, (row, members[row, place])), (len(members), len(arrays.y))) @ equations.whitener.T


def predict(
    equations: Equations, frame: pd.DataFrame, population: bool, weight: np.ndarray, errors: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each row's mean, that mean's variance, the residual's variance around it, and its fixed columns (n, p).

    A new group's mean is the population's, and its variance includes that between groups.
    """
    problem, n = equations.problem, len(frame)
    data, basis = problem.data, problem.basis
    for grouping in () if population else data.groupings.values():
        grouping.require(frame)
    (x, z, offset), known = data.encode_frame(frame)
    z = [b.T @ own / basis.scale for b, own in zip(basis.random, z, strict=True)]
    known &= problem.hypotheses.estimable(x.T)
    codes = [np.full(n, -1) if population else term.grouping.find(frame) for term in data.terms]
    fixed = basis.fixed.T @ x[problem.keep] / basis.scale
    rows, borrowed, noise = equations.rows(fixed, z, codes), np.zeros(n), basis.weight / weight
    unexplained = [
        ((f.T @ own) ** 2).sum(0) * (code < 0) for f, own, code in zip(equations.factors, z, codes, strict=True)
    ]
    spread = sum(unexplained, np.zeros(n))
    if data.visits:
        new = data.visits.find(frame)
        placed = ~np.isnan(new.visit) if data.visits.term.kind == "sp_exp" else new.visit >= 0
        lent = sparse.diags_array(np.sqrt(noise)) @ _borrowed(equations, new, placed & (not population))
        rows, borrowed = rows - lent @ equations.w, lent @ equations.y
        visit = np.where(placed, new.visit, 0)
        whole = (placed | (new.structure.variances == 1)) & (new.arm >= 0)
        noise = np.where(whole, noise * residual_cov(equations, new.arm, visit, visit), np.nan) - lent.power(2).sum(1)
    mean = offset + basis.shift @ x[problem.keep] + basis.scale * (rows @ equations.effects + borrowed)
    variance = equations.leverages(rows) if errors else np.zeros(n)
    variance, noise = (variance, noise + spread) if population else (variance + spread, noise)
    unit = np.where(known, equations.variance * basis.scale**2, np.nan)
    return np.where(known, mean, np.nan), unit * variance, unit * noise, fixed.T


def clustering(equations: Equations) -> tuple[dict[str, float], float]:
    """Each grouping's share of the variance of a row, averaged over the rows; and the effective sample size."""
    problem, shares, summed = equations.problem, dict.fromkeys(equations.problem.data.groupings, 0.0), 0.0
    arrays, data = problem.arrays, problem.data
    for term, factor, z in zip(data.terms, equations.factors, arrays.z, strict=True):
        shares[term.grouping.name] += float(((factor.T @ z) ** 2).sum(0).mean())
        summed += ((indicators(term.grouping.codes) @ (z.T @ factor)) ** 2).sum()
    sd = np.ones(data.n) if arrays.weight is None else arrays.weight**-0.5
    total = sum(shares.values()) + (own := float((sd * sd).mean()))
    if arrays.schedule is None or data.visits is None:
        summed += own * data.n
    else:
        members, (_, subject, visit, arm) = equations.members, arrays.schedule
        sd = sd[members] * (members >= 0)
        cov = residual_cov(equations, arm[members[:, :1, None]], visit[members][:, :, None], visit[members][:, None])
        cov = cov * sd[:, :, None] * sd[:, None]
        diagonal, counts = np.einsum("gii->", cov), np.bincount(subject)
        total, summed = total - own + diagonal / data.n, summed + cov.sum()
        name = next(name for name, grouping in data.groupings.items() if same_groups(grouping.codes, subject))
        shares[name] += (cov.sum() - diagonal) / (counts @ (counts - 1))
    return {name: share / total for name, share in shares.items()}, data.n**2 * total / summed
