"""Why a regression has no proper fit, in words that name the columns."""

import itertools
from typing import Any

import numpy as np

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import agreeing, counted, listing
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.regression.logistic import fit_logistic
from jaxmiss.kernels.regression.model import observed
from jaxmiss.kernels.regression.semiparametric import ROWS_PER_COEFFICIENT
from jaxmiss.models.regression.estimation import Estimation
from jaxmiss.tables.formula.model_frame import independent_of_constant


def _unseen(estimation: Estimation) -> list[str]:
    """Parts of the covariates' model that no row informs. An optimiser can stop anywhere on such a ridge."""
    data, encoding = estimation.arrays.data, estimation.encoding
    names = encoding.rebuild.modelled
    seen = dict(zip(names, np.asarray(observed(data, np)) & (np.asarray(data.weight) > 0), strict=False))
    notes = []
    if apart := [(a, b) for a, b in itertools.combinations(names, 2) if not (seen[a] & seen[b]).any()]:
        notes.append(f"Never observed together, so their effects cannot be told apart: {listing(apart)}.")
    for name, rows in seen.items():
        varies = independent_of_constant(np.asarray(data.z)[:, rows])
        if not varies.all():
            fixed = listing(itertools.compress(encoding.regressor_names, ~varies))
            notes.append(
                f"{name!r} is never observed where {fixed} would inform it, as in a group that lacks it wholly."
            )
    return [*notes, "Leave out a column, or the rows concerned."] if notes else []


def _runaway(estimation: Estimation, raw: Any) -> np.ndarray:
    """The direction in which the coefficients grow without bound, or zeros."""
    if estimation.method == "exact":
        return raw.runaway
    # A chain cannot tell, but terms that separate the outcomes also do so with typical values in the gaps.
    encoding, y = estimation.encoding, estimation.y
    matrix, direction = encoding.guess[encoding.keep], np.zeros(len(encoding.keep))
    orthonormal = np.linalg.qr(matrix.T)[0].T * np.sqrt(matrix.shape[1])
    drift = call(fit_logistic, orthonormal, y[~np.isnan(y)], np.ones(matrix.shape[1]), hasty=is_small(matrix.T)).drift
    if np.abs(drift).max() > 0.5:
        direction[encoding.keep] = np.linalg.lstsq(matrix.T, drift)[0]
    return direction


def diagnose(estimation: Estimation, raw: Any) -> tuple[int, list[str]]:
    """The fit's status, and what it means here with a remedy."""
    request, encoding, status = estimation.request, estimation.encoding, int(raw.status)
    remedy = "Use fewer terms" + ("." if request.linear or request.penalty else ", or penalty=True.")
    if unseen := _unseen(estimation):
        return Status.NOT_IDENTIFIED, unseen
    if estimation.method == "semiparametric" and raw.complete_rows < ROWS_PER_COEFFICIENT * encoding.keep.sum():
        return status, [
            f"With only {counted(raw.complete_rows, 'complete row')}, the estimate is biased toward zero. Use SAEM."
        ]
    if status <= Status.BOUNDARY:
        return status, []
    if (
        not (request.linear or request.penalty)
        and (speed := np.abs(_runaway(estimation, raw)) * encoding.guess.std(1)).any()
    ):
        running = [*itertools.compress((column.name for column in encoding.columns), speed > 0.05 * speed.max())]
        cause = f"{agreeing(running, 'separates', 'separate')} the outcomes"
        return Status.NOT_IDENTIFIED, [f"The likelihood has no maximum: {cause}. {remedy}"]
    if status == Status.UNRELIABLE:
        thin = "Too few rows have the covariates that matter to fix the error variance."
        sharp = "The covariates almost determine the response, and the data barely fix the coefficients' size."
        return status, [thin if request.linear else sharp, remedy]
    if request.linear and raw.variance < 1e-18 * np.nanvar(request.y) + 1e-300:
        where = f" in the rows that have {listing(encoding.incomplete)}" if encoding.incomplete else ""
        return status, [f"The terms fit the response perfectly{where}, so there are no standard errors."]
    causes = "the outcomes are separated, or " * (not request.linear) + "the covariates are too rarely seen together"
    if status == Status.NOT_CONVERGED and estimation.method == "saem":
        unsettled = f"SAEM had not settled after {raw.iterations} sweeps; see plot()."
        return status, [unsettled, f"Raise max_iterations, unless {causes}. {remedy}"]
    return status, [f"No proper maximum was found: perhaps {causes}. {remedy}"]
