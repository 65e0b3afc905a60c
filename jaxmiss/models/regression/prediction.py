"""A regression's predictions, averaged over each row's gaps."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.regression.exact import predict_exact
from jaxmiss.kernels.regression.importance import predict_by_sampling
from jaxmiss.models.regression.estimation import Estimation, copies_of, few_copies

DRAWS = 4000


def _integrate(estimation: Estimation, fit: Any, beta: np.ndarray, frame: pd.DataFrame) -> np.ndarray:
    """Predictions with the coefficients `beta` and the covariate model of `fit`."""
    encoding, model, basis = estimation.encoding, estimation.kernel.model, fit.basis
    auxiliary = encoding.auxiliary(frame)
    data = encoding.data(encoding.read(frame), np.zeros(len(frame)), auxiliary)
    theta = fit.parameters
    if beta is not fit.beta:
        keep, gamma = encoding.keep, np.zeros(len(beta))
        gamma[keep] = np.linalg.solve(basis.transform[np.ix_(keep, keep)], beta[keep] / basis.y_scale)
        theta = theta._replace(beta=gamma)
    exact = estimation.method == "exact" or (not model.ni and encoding.is_linear_in_gaps(estimation.arrays.data))
    if exact and np.isnan(auxiliary).all() and few_copies(data, model.levels):
        means = predict_exact(model, data, theta, basis, copies_of(data, model.levels))
    else:
        means = predict_by_sampling(jax.random.key(estimation.request.seed), model, data, theta, basis, DRAWS)
    return np.asarray(means)[: len(frame)]


def _unmodelled(estimation: Estimation) -> list[str]:
    """The covariates whose gaps the fit has no model of."""
    modelled = [] if estimation.method == "semiparametric" else estimation.encoding.incomplete
    return [name for name in estimation.encoding.needed if name not in modelled]


def predict(estimation: Estimation, fit: Any, frame: pd.DataFrame) -> np.ndarray:
    """The response's mean in each row of `frame`, given that row's observed covariates."""
    encoding, request, ni = estimation.encoding, estimation.request, estimation.kernel.model.ni
    eta = fit.beta @ encoding.matrix(encoding.read(frame), len(frame))
    means = eta if request.linear else np.exp(-np.logaddexp(0, -eta))
    gaps = frame[encoding.needed].isna()
    unmodelled = gaps[_unmodelled(estimation)]
    new = unmodelled.any(axis=1).to_numpy()
    known = (gaps.any(axis=1).to_numpy() | ni) & ~new
    informed = ~np.isnan(encoding.auxiliary(frame)).all(0)  # these rows need draws, where the others may be exact
    for rows in filter(np.any, (known & informed, known & ~informed)):
        means[rows] = _integrate(estimation, fit, fit.beta, frame.loc[rows])
    if new.any():
        names = list(unmodelled.columns[unmodelled.any()])
        if ni:
            raise InputError(
                f"{listing(names)} had no gaps in the fit, so the model of missingness does not cover them."
            )
        # The fit has no model for these covariates, so one is fitted now. Its coefficients are not used.
        wider = Estimation(replace(request, method="auto", ni=False, modelled=frozenset(gaps.columns[gaps.any()])))
        helper = wider.run()
        if helper.status > Status.UNRELIABLE or wider.encoding.columns != encoding.columns:
            raise InputError(f"No model for the gaps in {listing(names)} could be fitted to the original rows.")
        means[new] = _integrate(wider, helper, fit.beta, frame.loc[new])
    return means


def own_rows(estimation: Estimation, fit: Any, only_scored: bool = False) -> np.ndarray:
    """`predict` in the rows given to the fit, or in only those whose response it used. NaN elsewhere."""
    request, used, scored = estimation.request, estimation.used, ~np.isnan(estimation.request.y)
    frame = pd.concat([request.frame, request.auxiliary], axis=1) if request.auxiliary.shape[1] else request.frame
    means, rows = np.full(len(frame), np.nan), used & scored if only_scored else used
    means[rows] = predict(estimation, fit, frame.loc[rows])
    # An empty row is not worth fitting a model of further covariates.
    rows = ~used & (scored | frame.notna().any(axis=1).to_numpy() | (not _unmodelled(estimation)))
    if rows.any() and not only_scored:
        with suppress(InputError):  # the dropped rows may hold levels or gaps that the fit never saw
            means[rows] = predict(estimation, fit, frame.loc[rows])
    return means
