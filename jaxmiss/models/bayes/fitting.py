"""``jm.bayes``."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError, check_choice, check_flag, check_integer, check_seed
from jaxmiss.kernels.bayes.errors import LARGEST
from jaxmiss.kernels.bayes.mode import posterior_mode
from jaxmiss.kernels.bayes.problem import Data, Model, Priors
from jaxmiss.kernels.bayes.processes import CORRELATIONS
from jaxmiss.kernels.bayes.sampler import gibbs
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.bayes import diagnosis, posterior
from jaxmiss.models.bayes.encoding import Encoded
from jaxmiss.models.bayes.options import ERRORS, check_has_mode, model_and_priors
from jaxmiss.models.bayes.places import Time
from jaxmiss.models.bayes.result import BayesFit, ModeFit
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.result import status_label
from jaxmiss.tables.formula.grouped import grouped_formula
from jaxmiss.tables.frames import Columns, as_frame, select, with_text_names


@dataclass(frozen=True)
class _Refit:
    model: Model
    mode: bool

    def __call__(self, rows: Any, settings: tuple[Data, Priors]) -> tuple[Array, Array]:
        y, x, covariates = jax.tree.map(lambda a: a.T, rows)
        data, priors = settings[0]._replace(y=y, x=x, covariates=covariates), settings[1]
        if self.mode:
            found = posterior_mode(self.model, data, priors)
            return found.beta, found.status
        drawn = gibbs(jax.random.key(0), self.model, data, priors, warmup=200, draws=600)
        return drawn.draws.beta.mean((0, 1)), drawn.status


def _least_sigma(encoded: Encoded) -> float:
    """The standard deviation of rounding, if the response is so coarse that most of its values are ties.

    Heavy-tailed errors could otherwise fit one tied value exactly and call every other row an outlier.
    """
    values = np.unique(encoded.y[~np.isnan(encoded.y)])
    coarse = encoded.model.errors != "normal" and len(values) <= encoded.scored / 2
    return float(np.diff(values).min() / np.sqrt(12)) if coarse else 0.0


def _check_range(encoded: Encoded, scale: float | None) -> None:
    typical, largest = diagnosis.spread(encoded.y)
    if largest > 1e-12 * LARGEST * typical:
        raise InputError(f"The response's outliers lie more than {1e-12 * LARGEST:.0e} times its spread away.")
    if scale is not None and not 1e-8 < scale / typical < 1e8:
        raise InputError(f"scale = {scale:g} is out of all proportion to the response's spread, {typical:g}.")


def _shared_fields(encoded: Encoded, priors: Priors, mode: bool) -> dict[str, Any]:
    model, data, resampler = encoded.model, encoded.data, None
    if not model.groups and not model.processes:
        rows = jax.tree.map(np.transpose, (data.y, data.x, data.covariates))
        settings = Data(np.zeros(0), np.zeros(0), data.keep, state=data.state), priors
        take = np.where(encoded.keep, np.arange(len(encoded.keep)), -1)
        resampler = Resampler(_Refit(model, mode), rows, settings, encoded.n, take, cells=8 * data.x.size)
    errors = ERRORS[model.errors] + " errors" + ("" if model.prior == "flat" else f" and a {model.prior} prior")
    return {
        "title": f"{'Posterior mode' if mode else 'Bayesian regression'} of {encoded.formula.fixed.response_text} "
        f"with {errors}",
        "terms": encoded.terms,
        "nobs": encoded.scored,
        "formula": encoded.formula.text,
        "errors": model.errors,
        "_encoded": encoded,
        "_resampler": resampler,
    }


def _mode(encoded: Encoded, priors: Priors) -> ModeFit:
    model, keep = encoded.model, encoded.keep
    check_has_mode(model)
    mode = call(posterior_mode, model, encoded.data, priors, hasty=is_small(encoded.data.x.T, 10))
    components = {name: float(value) for name, value in posterior.components(encoded, priors, mode).items()}
    advice = diagnosis.sigma_advice(encoded, priors, components) or diagnosis.category_advice(encoded, mode.outlying)
    status = max(int(mode.status), Status.UNRELIABLE * bool(advice))
    advice += ["The objective was still changing. Use method='gibbs'."] * int(status == Status.NOT_CONVERGED)
    return ModeFit(
        **_shared_fields(encoded, priors, True),
        status=status_label(status, advice),
        notes=(*encoded.notes, *advice),
        llf=float(mode.llf),
        iterations=int(mode.iterations),
        _estimates=np.where(keep, mode.beta, np.nan),
        _covariance=np.where(np.outer(keep, keep), mode.cov, np.nan),
        _df=float(max(encoded.scored - keep.sum(), 1)),
        _free_parameters=int(keep.sum()) + len(components),
        _components=components,
        _outlying=mode.outlying,
        _fitted=mode.beta @ encoded.data.x,
    )


def _posterior(encoded: Encoded, priors: Priors, run: posterior.Run) -> BayesFit:
    keep, k = encoded.keep, len(encoded.terms)
    beta = run.beta.reshape(-1, k)
    status, advice = diagnosis.mixing_advice([*encoded.terms, *run.draws], run)
    with np.errstate(all="ignore"):
        doubts = diagnosis.sigma_advice(encoded, priors, run.draws)
        doubts = doubts or diagnosis.category_advice(encoded, run.means.outlying)
        doubts = doubts or (diagnosis.tail_advice(encoded.terms, beta) if encoded.model.prior == "flat" else [])
        beta = np.where(keep, beta, np.nan)
        covariance = np.atleast_2d(np.cov(beta.T))
    notes = encoded.notes + diagnosis.group_notes(encoded, run.means.outlying)
    for place in encoded.places:
        if isinstance(place, Time):
            notes.append(
                f"The level starts at the intercept, and sd[level] is per step of {place.step} in {place.names[0]!r}."
            )
    return BayesFit(
        **_shared_fields(encoded, priors, False),
        status=status_label(max(status, Status.UNRELIABLE * bool(doubts)), doubts + advice),
        notes=(*notes, *doubts, *advice),
        _estimates=beta.mean(0),
        _covariance=covariance,
        _columns={"median": np.median(beta, 0)} | {name: a[:k] for name, a in run.mixing._asdict().items()},
        _outlying=np.asarray(run.means.outlying),
        _fitted=np.asarray(run.means.fitted),
        _run=run,
    )


def bayes(
    formula: str,
    data: Any,
    *,
    errors: str = "eh",
    gamma: float | str | None = None,
    df: float | str | None = None,
    s: float | None = None,
    prior: str = "flat",
    spatial: Columns = None,
    correlation: str = "gaussian",
    time: str | None = None,
    method: str = "gibbs",
    chains: int = 4,
    warmup: int = 500,
    draws: int | None = None,
    seed: int = 0,
    scale: float | None = None,
    prior_sd: float = 2.5,
    sigma_prior: tuple[float, float] | None = None,
    s_prior: tuple[float, float] = (1, 1),
    gamma_prior: tuple[float, float] = (100, 100),
    progress: bool | None = None,
) -> Any:
    """Bayesian regression that ignores outliers in the response, and uses rows with gaps.

    `formula` may have random effects, as in ``y ~ t + (1 + t | id)``. `spatial` names the coordinate columns of a
    Gaussian process whose `correlation` is ``"gaussian"``, ``"matern"`` or ``"exponential"``, and `time` the column
    of a local level.

    `errors` is ``"eh"`` (with `gamma` 1 and the heavy share `s` estimated), ``"t"`` (with `df` estimated), ``"cauchy"``
    or ``"normal"``. `gamma` and `df` take a number or ``"estimate"``. The slopes' `prior` is ``"flat"``, ``"normal"``
    (with `prior_sd` per standard deviation of the column) or ``"horseshoe"``. All priors are in units of `scale`, by
    default the response's robust scale. sigma is half-Cauchy, unless `sigma_prior` gives an inverse gamma's shape and
    rate for its square; `s_prior` is a beta distribution's parameters, and `gamma_prior` a gamma's shape and rate.

    Each chain keeps `draws` draws: by default from 1,000 to 10,000, until R-hat is at most 1.01 and the effective
    sample size at least 400. The result is a `BayesFit`, or with ``method="mode"`` a `ModeFit`. `progress` shows a
    bar on long work; by default, in a terminal or notebook.
    """
    check_choice("correlation", correlation, CORRELATIONS)
    check_choice("method", method, ("gibbs", "mode"))
    model, priors = model_and_priors(errors, gamma, df, s, prior, scale, prior_sd, sigma_prior, s_prior, gamma_prior)
    effort = (
        check_seed(seed),
        check_integer("chains", chains, 1, 64),
        check_integer("warmup", warmup, 100, 1_000_000),
        None if draws is None else check_integer("draws", draws, 20, 1_000_000),
        None if progress is None else check_flag("progress", progress),
    )
    if spatial is None and correlation != "gaussian":
        raise InputError("correlation belongs to a spatial effect. Name its coordinates in spatial=.")
    given = as_frame(data)
    frame = with_text_names(given)
    coordinates = [] if spatial is None else [str(name) for name in select(given.columns, spatial, "spatial column")]
    times = [] if time is None else [str(name) for name in select(given.columns, [time], "time column")]
    try:  # a dot leaves out the places and times, unless the formula names them
        parsed = grouped_formula(formula, frame.drop(columns=coordinates + times))
    except InputError:
        parsed = grouped_formula(formula, frame)
    if parsed.repeated:
        raise InputError("jm.bayes has no residual structures. Use random effects or time=, or else jm.lmm.")
    processes = (correlation,) * bool(coordinates) + ("level",) * bool(times)
    model = replace(model, processes=processes)
    encoded = Encoded(parsed, frame, model, coordinates, times[0] if times else None)
    _check_range(encoded, scale)
    priors = priors._replace(least_sigma=_least_sigma(encoded))
    if method == "mode":
        return _mode(encoded, priors)
    return _posterior(encoded, priors, posterior.sample(encoded, priors, *effort))
