"""A regression's predictions, averaged over each row's gaps."""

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
    data = encoding.data(encoding.read(frame), np.zeros(len(frame)))
    theta = fit.parameters
    if beta is not fit.beta:
        keep, gamma = encoding.keep, np.zeros(len(beta))
        gamma[keep] = np.linalg.solve(basis.transform[np.ix_(keep, keep)], beta[keep] / basis.y_scale)
        theta = theta._replace(beta=gamma)
    exact = estimation.method == "exact" or (not model.ni and encoding.is_linear_in_gaps(estimation.arrays.data))
    if exact and few_copies(data, model.levels):
        means = predict_exact(model, data, theta, basis, copies_of(data, model.levels))
    else:
        means = predict_by_sampling(jax.random.key(estimation.request.seed), model, data, theta, basis, DRAWS)
    return np.asarray(means)[: len(frame)]


def predict(estimation: Estimation, fit: Any, frame: pd.DataFrame) -> np.ndarray:
    """The response's mean in each row of `frame`, given that row's observed covariates."""
    encoding, request, ni = estimation.encoding, estimation.request, estimation.kernel.model.ni
    eta = fit.beta @ encoding.matrix(encoding.read(frame), len(frame))
    means = eta if request.linear else np.exp(-np.logaddexp(0, -eta))
    gaps = frame[encoding.needed].isna()
    modelled = [] if estimation.method == "semiparametric" else encoding.incomplete
    unmodelled = gaps.drop(columns=modelled)
    new = unmodelled.any(axis=1).to_numpy()
    known = (gaps.any(axis=1).to_numpy() | ni) & ~new
    if known.any():
        means[known] = _integrate(estimation, fit, fit.beta, frame.loc[known])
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
