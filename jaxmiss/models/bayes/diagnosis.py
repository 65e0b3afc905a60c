"""Why a Bayesian fit should not be trusted, in words with a remedy."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import listing
from jaxmiss.kernels.bayes import diagnostics
from jaxmiss.kernels.bayes.problem import Priors
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.bayes import posterior
from jaxmiss.models.bayes.encoding import Encoded
from jaxmiss.models.hypotheses import categories

HEAVY_TAIL = 2.0  # a posterior standard deviation over what a normal with the same 95% interval would have
SURE = 0.9  # an outlier probability


def spread(y: np.ndarray) -> tuple[float, float]:
    """A typical deviation from the median, and the largest."""
    deviations = np.abs(y - np.nanmedian(y))
    return float(np.median(deviations[deviations > 0])), float(np.nanmax(deviations))


def sigma_advice(encoded: Encoded, priors: Priors, components: dict[str, Any]) -> list[str]:
    sigma, share = components["sigma"], np.median(components.get("s", 0.0))
    if priors.least_sigma != 0 and share > 0.8:
        return [
            "The response has so many ties that the fit clings to them, and counts the other rows as outliers. "
            "Use errors='normal'."
        ]
    if priors.least_sigma != 0 and np.mean(sigma <= priors.least_sigma * (1 + 1e-9)) > 0.05:
        return ["The response has so many ties that sigma rests on its floor, the rounding error. Use errors='normal'."]
    if np.median(sigma) < 1e-9 * spread(encoded.y)[0]:
        return ["Many rows fit exactly, so sigma fell to zero and every other row counts as an outlier."]
    return []


def mixing_advice(names: list[str], run: posterior.Run) -> tuple[int, list[str]]:
    (r_hat, ess, tail), chains = run.mixing, len(run.beta)
    if not (np.isfinite(run.beta).all() and np.isfinite(run.draws["sigma"]).all()):
        return Status.NOT_CONVERGED, ["The sampler met numbers beyond floating point. Use errors='eh', or rescale."]
    ess = np.fmin(ess, tail)
    status = int(diagnostics.status(r_hat, ess, chains, ~np.isnan(r_hat)))
    if not status:
        return status, []
    worst, slowest = np.nanargmax(r_hat), np.nanargmin(ess)
    return status, [
        f"The chains have not mixed: R-hat is {r_hat[worst]:.3f} for {names[worst]!r}, and the effective sample size "
        f"is {ess[slowest]:.0f} for {names[slowest]!r}. Look at plot_traces(), and raise warmup and draws."
    ]


def tail_advice(terms: tuple[str, ...], beta: np.ndarray) -> list[str]:
    low, high = np.quantile(beta, [0.025, 0.975], axis=0)
    heavy = beta.std(0) > HEAVY_TAIL * (high - low) / 3.92
    return [
        f"So few rows inform {listing(np.array(terms, object)[heavy])} that the posterior is heavy-tailed, "
        "and its mean is unstable. Use the median and the interval, or prior='normal'."
    ] * int(heavy.any())


def _outlying_rows(encoded: Encoded, chance: np.ndarray) -> pd.Series:
    """Which of the rows used are surely outliers; NaN without a response, or without heavy tails to discount them."""
    return pd.Series(1.0 * (chance[: encoded.n] > SURE)).where(
        ~np.isnan(encoded.y) & (encoded.model.errors != "normal")
    )


def category_advice(encoded: Encoded, chance: np.ndarray) -> list[str]:
    """A category whose rows disagree has a mode for each side, and all chains may stay in one."""
    sure, split = _outlying_rows(encoded, chance), []
    if not sure.any():
        return []
    rows, categorical = encoded.frame.loc[encoded.used].reset_index(drop=True), categories(encoded.fixed.design)
    for name in encoded.fixed.needed:
        if name in categorical or rows[name].nunique() == 2:
            shares = sure.groupby(rows[name], observed=True, sort=False).mean()
            split += [f"{name} = {level}" for level in shares.index[shares >= 0.5]]
    return [
        f"At least half of the rows with {listing(split)} count as outliers. The fit could as well follow them, "
        "and its intervals may miss that. Check those rows, or merge categories."
    ] * bool(split)


def group_notes(encoded: Encoded, chance: np.ndarray) -> list[str]:
    sure, notes = _outlying_rows(encoded, chance), []
    for grouping in (factor.grouping for factor in encoded.factors):
        within = sure.groupby(grouping.codes)
        if len(lost := grouping.levels[((within.min() == 1) & (within.count() >= 3)).to_numpy()]):
            notes.append(
                f"Every row of {grouping.name} {listing(lost.tolist())} counts as an outlier, so such a group's "
                "effect is near zero. If it truly differs, give it a fixed effect."
            )
    return notes
