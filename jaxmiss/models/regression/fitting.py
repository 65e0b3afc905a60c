"""``jm.linear`` and ``jm.logistic``."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_choice, check_integer, check_seed, listing
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.kernels.regression.semiparametric import ROWS_PER_COEFFICIENT
from jaxmiss.models.fit import MAX_ITERATIONS, status_label
from jaxmiss.models.regression.estimation import Estimation, Request
from jaxmiss.models.regression.response import encode_response
from jaxmiss.models.regression.result import LinearFit, LogisticFit
from jaxmiss.tables.formula.model_frame import Formula
from jaxmiss.tables.frames import Columns, as_frame, kind, select

METHODS = {
    "auto": "",
    "exact": "exact likelihood",
    "saem": "SAEM",
    "complete_case": "complete cases",
    "semiparametric": "the semiparametric pseudo-score",
}


def make_request(
    text: str,
    data: Any,
    *,
    linear: bool,
    method: str = "auto",
    mechanism: str = "mar",
    auxiliary: Columns = None,
    event: Any = None,
    penalty: bool | float = False,
    seed: int = 0,
    tolerance: float = 0.03,
    max_iterations: int = 20_000,
) -> tuple[Request, Any]:
    """The checked arguments, and a logistic model's event."""
    if not isinstance(text, str):
        raise InputError(f"The formula comes first, as text such as 'y ~ x + z', not {type(text).__name__}.")
    check_choice("method", method, list(METHODS)[: -1 if linear else None])
    check_choice("mechanism", mechanism, ("mar", "ni"))
    frame = as_frame(as_frame(data).rename(columns=str))
    extra = (
        []
        if auxiliary is None
        else [str(name) for name in select(as_frame(data).columns, auxiliary, "auxiliary column")]
    )
    formula = Formula(text, frame, extra)
    if both := [name for name in extra if name in formula.covariates + formula.response.columns]:
        raise InputError(f"{listing(both)} is in the formula, so it cannot be auxiliary too.")
    if unusable := [name for name in extra if kind(frame[name]) == "other"]:
        raise InputError(f"The auxiliary columns {listing(unusable)} are neither numeric nor categorical.")
    if method in ("complete_case", "semiparametric") and extra:
        raise InputError(f"method={method!r} has no covariate model for auxiliary columns to inform.")
    if mechanism == "ni" and (extra or method == "complete_case"):
        raise InputError("mechanism='ni' goes with neither auxiliary columns nor complete cases.")
    y, event = encode_response(formula, frame, linear, event)
    request = Request(
        formula,
        frame[formula.covariates].copy(),
        y,
        frame[extra].copy(),
        linear,
        method,
        mechanism == "ni" and method != "semiparametric",
        float(penalty) if penalty in (True, False) else check_between("penalty", penalty, 0, 1e6),
        check_seed(seed),
        check_between("tolerance", tolerance, 0, 1),
        check_integer("max_iterations", max_iterations, 200, MAX_ITERATIONS),
    )
    return request, event


def _advice(estimation: Estimation, raw: Any, status: int) -> list[str]:
    """What a bad status means here, and what to do."""
    request, encoding = estimation.request, estimation.encoding
    remedy = "Use fewer terms" + ("." if request.linear or request.penalty else ", or penalty=True.")
    if estimation.method == "semiparametric" and raw.complete_rows < ROWS_PER_COEFFICIENT * encoding.keep.sum():
        return [f"With only {raw.complete_rows} complete rows, the estimate is biased toward zero. Use method='saem'."]
    if status <= Status.BOUNDARY:
        return []
    if status == Status.UNRELIABLE:
        return [
            f"The covariates almost determine the response, and the data barely fix the coefficients' size. {remedy}"
        ]
    if estimation.method == "exact" and raw.runaway.any():
        speed = np.abs(raw.runaway) * encoding.spread
        running = [
            column.name for column, fast in zip(encoding.columns, speed > 0.05 * speed.max(), strict=True) if fast
        ]
        return [f"The likelihood has no maximum: {listing(running)} separate the outcomes. {remedy}"]
    if request.linear and raw.variance < 1e-18 * np.nanvar(request.y) + 1e-300:
        return ["The terms fit the response perfectly, so there are no standard errors."]
    causes = (
        "the outcomes are separated, or " * (not request.linear)
        + "incomplete covariates are collinear or too rarely seen together"
    )
    if status == Status.NOT_CONVERGED and estimation.method == "saem":
        return [
            f"SAEM had not settled after {raw.iterations} sweeps; see plot().",
            f"Raise max_iterations, unless {causes}. {remedy}",
        ]
    return [f"No proper maximum was found: perhaps {causes}. {remedy}"]


def _fields(estimation: Estimation, bootstrap: int = 0) -> dict[str, Any]:
    """Run the fit, and label it."""
    request, keep, raw = estimation.request, estimation.encoding.keep, estimation.run()
    status, notes, resampler = int(raw.status), list(estimation.notes), estimation.resampler()
    notes += _advice(estimation, raw, status)
    covariance, columns = getattr(raw, "cov", np.full((len(keep), len(keep)), np.nan)), {}
    if estimation.method == "semiparametric" and bootstrap and status <= Status.UNRELIABLE:
        draws, failed = resampler.run(bootstrap, request.seed)
        covariance = pd.DataFrame(draws).cov().to_numpy()
        notes.append(f"Standard errors are from {bootstrap - failed} bootstrap refits; {failed} more failed.")
        status = max(status, Status.UNRELIABLE * (failed > 0.1 * bootstrap))
    if estimation.method == "saem":
        columns["mc_error"] = np.where(keep, raw.mc_error, np.nan)
        noise = np.max(raw.mc_error[keep] / np.sqrt(np.diagonal(covariance)[keep]))
        if noise > 1.1 * request.tolerance:
            notes.append(
                f"The sweeps ran out with a Monte Carlo error of {noise:.2g} standard errors. Raise max_iterations."
            )
    if estimation.kernel.model.ni:
        notes.append("Each covariate's gaps are modelled as logistic in the response and the other covariates.")
    if request.penalty:
        notes.append(f"Penalised: each standardised slope has a normal prior with variance {1 / request.penalty:g}.")
    method = "complete_case" if request.method == "complete_case" else estimation.method
    ordinary = method == "exact" and not estimation.encoding.incomplete
    how = ("least squares" if request.linear else "maximum likelihood") if ordinary else METHODS[method]
    return {
        "title": f"{'Linear' if request.linear else 'Logistic'} regression of {request.formula.response_text} by {how}",
        "terms": tuple(column.name for column in estimation.encoding.columns),
        "status": status_label(status, notes),
        "notes": tuple(notes),
        "nobs": estimation.scored,
        "llf": float(getattr(raw, "llf", np.nan)),
        "conditional_llf": float(getattr(raw, "conditional_llf", np.nan)),
        "method": method,
        "_estimates": np.where(keep, raw.beta, np.nan),
        "_covariance": np.where(np.outer(keep, keep) & (status <= Status.UNRELIABLE), covariance, np.nan),
        "_free_parameters": int(keep.sum()) + request.linear,
        "_columns": columns,
        "_resampler": resampler,
        "_estimation": estimation,
        "_raw": raw,
    }


def linear(
    formula: str,
    data: Any,
    *,
    method: str = "auto",
    mechanism: str = "mar",
    auxiliary: Columns = None,
    seed: int = 0,
    tolerance: float = 0.03,
    max_iterations: int = 20_000,
) -> LinearFit:
    """Linear regression by maximum likelihood on every row, whatever covariates it lacks.

    Standard errors carry the factor n / (n - k) and tests have n - k degrees of freedom, so without gaps this is
    least squares. The arguments are those of `logistic`.
    """
    options: dict[str, Any] = {"seed": seed, "tolerance": tolerance, "max_iterations": max_iterations}
    request, _ = make_request(
        formula, data, linear=True, method=method, mechanism=mechanism, auxiliary=auxiliary, **options
    )
    estimation = Estimation(request)
    fields, df = _fields(estimation), float(estimation.scored - estimation.encoding.keep.sum())
    return LinearFit(scale=float(fields["_raw"].variance) * estimation.scored / df, _df=df, **fields)


def logistic(
    formula: str,
    data: Any,
    *,
    method: str = "auto",
    mechanism: str = "mar",
    auxiliary: Columns = None,
    event: Any = None,
    penalty: bool | float = False,
    seed: int = 0,
    tolerance: float = 0.03,
    max_iterations: int = 20_000,
    bootstrap: int = 200,
) -> LogisticFit:
    """Logistic regression on every row, whatever covariates it lacks.

    `method` is ``"exact"``, ``"saem"``, ``"semiparametric"`` (with `bootstrap` refits for standard errors),
    ``"complete_case"``, or ``"auto"``: exact where that applies, and otherwise SAEM. ``mechanism="ni"`` also models the
    gaps, which may then depend on other missing covariates. `auxiliary` columns inform the gaps without entering the
    regression. `event` is the response's value whose probability is modelled; by default 1, true or the second level.
    ``penalty=True`` gives standardised slopes a standard normal prior, and a number sets its precision. SAEM runs until
    its Monte Carlo error is `tolerance` standard errors, or for `max_iterations` sweeps.
    """
    options: dict[str, Any] = {
        "seed": seed,
        "tolerance": tolerance,
        "max_iterations": max_iterations,
        "penalty": penalty,
    }
    request, event = make_request(
        formula, data, linear=False, method=method, mechanism=mechanism, auxiliary=auxiliary, event=event, **options
    )
    estimation = Estimation(request)
    estimation.notes.insert(0, f"The event is {request.formula.response_text} = {event!r}.")
    return LogisticFit(event=event, **_fields(estimation, check_integer("bootstrap", bootstrap, 0, 100_000)))
