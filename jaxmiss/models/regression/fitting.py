"""``jm.linear`` and ``jm.logistic``."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, agreeing, check_between, check_choice, check_integer, check_seed
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.fit import MAX_ITERATIONS
from jaxmiss.models.penalty import check_penalty, penalty_note
from jaxmiss.models.regression.diagnosis import diagnose
from jaxmiss.models.regression.estimation import Estimation, Request
from jaxmiss.models.regression.response import encode_response
from jaxmiss.models.regression.result import LinearFit, LogisticFit
from jaxmiss.models.result import status_label
from jaxmiss.tables.formula.model_frame import Formula
from jaxmiss.tables.frames import Columns, as_frame, kind, select, with_text_names

TOLERANCE, SWEEPS = 0.03, 20_000  # SAEM's defaults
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
    linear: bool | None,
    method: str = "auto",
    mechanism: str = "mar",
    auxiliary: Columns = None,
    event: Any = None,
    penalty: bool | float = False,
    seed: int = 0,
    tolerance: float = TOLERANCE,
    max_iterations: int = SWEEPS,
) -> tuple[Request, Any]:
    """The checked arguments, and a logistic model's event. With `linear` None, a response of two values is logistic."""
    if not isinstance(text, str):
        raise InputError(f"The formula comes first, as text such as 'y ~ x + z', not {type(text).__name__}.")
    check_choice("method", method, list(METHODS)[: -1 if linear else None])
    check_choice("mechanism", mechanism, ("mar", "ni"))
    given = as_frame(data)
    frame = with_text_names(given)
    extra = [] if auxiliary is None else [str(name) for name in select(given.columns, auxiliary, "auxiliary column")]
    formula = Formula(text, frame, extra)
    if both := [name for name in extra if name in formula.covariates + formula.response.columns]:
        raise InputError(f"{agreeing(both, 'is', 'are')} in the formula, and cannot be auxiliary too.")
    if unusable := [name for name in extra if kind(frame[name]) == "other"]:
        raise InputError(f"The auxiliary {agreeing(unusable, 'is', 'are')} neither numeric nor categorical.")
    if method in ("complete_case", "semiparametric") and extra:
        raise InputError(f"method={method!r} has no covariate model for auxiliary columns to inform.")
    if mechanism == "ni" and (extra or method == "complete_case"):
        raise InputError("mechanism='ni' goes with neither auxiliary columns nor complete cases.")
    if linear is None:
        linear = len(frame[formula.response.columns].dropna().drop_duplicates()) != 2
    y, event = encode_response(formula, frame, linear, event)
    request = Request(
        formula,
        frame[formula.covariates].copy(),
        y,
        frame[extra].copy(),
        linear,
        method,
        mechanism == "ni" and method != "semiparametric",
        check_penalty(penalty),
        check_seed(seed),
        check_between("tolerance", tolerance, 0, 1),
        check_integer("max_iterations", max_iterations, 200, MAX_ITERATIONS),
    )
    return request, event


def _fields(estimation: Estimation, bootstrap: int = 0) -> dict[str, Any]:
    """Run the fit, and label it."""
    request, keep, raw = estimation.request, estimation.encoding.keep, estimation.run()
    status, advice = diagnose(estimation, raw)
    notes, resampler = estimation.notes + advice, estimation.resampler()
    covariance, columns = getattr(raw, "cov", np.full((len(keep), len(keep)), np.nan)), {}
    if estimation.method == "semiparametric" and bootstrap and status <= Status.UNRELIABLE:
        draws, failed = resampler.run(bootstrap, request.seed)
        covariance = pd.DataFrame(draws).cov().to_numpy()
        notes.append(f"Standard errors are from {bootstrap - failed} bootstrap refits; {failed} more failed.")
        status = max(status, Status.UNRELIABLE * (failed > 0.1 * bootstrap or bootstrap - failed < 10))
    if estimation.method == "saem":
        columns["mc_error"] = np.where(keep, raw.mc_error, np.nan)
        noise = np.max(raw.mc_error[keep] / np.sqrt(np.diagonal(covariance)[keep]))
        if noise > 1.1 * request.tolerance:
            status = max(status, Status.UNRELIABLE * int(noise > 0.1))
            notes.append(
                f"The sweeps ran out with a Monte Carlo error of {noise:.2g} standard errors. Raise max_iterations."
            )
    if estimation.kernel.model.ni:
        notes.append("Each covariate's gaps are modelled as logistic in the response and the other covariates.")
    notes += penalty_note(request.penalty)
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
        "formula": request.formula.text,
        "method": method,
        "_log_odds": not request.linear,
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
    tolerance: float = TOLERANCE,
    max_iterations: int = SWEEPS,
) -> LinearFit:
    """Linear regression by maximum likelihood on every row, whatever covariates it lacks.

    The covariance carries the factor n / (n - k) and tests have n - k degrees of freedom, where n is the number of
    complete rows that would fix the error variance as well. Without gaps this is least squares. The arguments are
    those of `logistic`.
    """
    options: dict[str, Any] = {"seed": seed, "tolerance": tolerance, "max_iterations": max_iterations}
    request, _ = make_request(
        formula, data, linear=True, method=method, mechanism=mechanism, auxiliary=auxiliary, **options
    )
    fields = _fields(Estimation(request))
    df, k = float(fields["_raw"].df), fields["_free_parameters"] - 1
    return LinearFit(scale=float(fields["_raw"].variance) * (df + k) / df, _df=df, **fields)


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
    tolerance: float = TOLERANCE,
    max_iterations: int = SWEEPS,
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
