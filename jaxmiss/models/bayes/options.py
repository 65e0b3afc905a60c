"""The options that choose the errors and the priors, for ``jm.bayes`` and for studies."""

from typing import Any

import numpy as np

from jaxmiss.errors import InputError, check_between, check_choice
from jaxmiss.kernels.bayes.problem import DEFAULT_PRIORS, Model, Priors

ERRORS = {"eh": "EH", "t": "Student t", "cauchy": "Cauchy", "normal": "normal"}


def _pair(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise InputError(f"{name} must be a pair of positive numbers, not {value!r}.")
    return check_between(name, value[0], 0, 1e12), check_between(name, value[1], 0, 1e12)


def _tail(errors: str, gamma: Any, df: Any, s: Any) -> tuple[bool, float]:
    """Whether the tail's parameter is estimated, and its value if it is not."""
    for name, value, owner in (("gamma", gamma, "eh"), ("s", s, "eh"), ("df", df, "t")):
        if value is not None and errors != owner:
            raise InputError(f"{name} belongs to errors={owner!r}, not to errors={errors!r}.")
    name, value = ("df", "estimate" if df is None else df) if errors == "t" else ("gamma", gamma)
    if isinstance(value, str):
        check_choice(name, value, ["estimate"])
        return True, 1.0
    return False, 1.0 if value is None else check_between(name, value, 1 - 1e-12 if errors == "t" else 0, 1e6)


def model_and_priors(
    errors: str,
    gamma: Any,
    df: Any,
    s: Any,
    prior: str,
    scale: Any,
    prior_sd: Any,
    sigma_prior: Any,
    s_prior: Any,
    gamma_prior: Any,
) -> tuple[Model, Priors]:
    check_choice("errors", errors, ERRORS)
    check_choice("prior", prior, ("flat", "normal", "horseshoe"))
    estimate_tail, tail = _tail(errors, gamma, df, s)
    priors = Priors(
        scale=np.nan if scale is None else check_between("scale", scale, 1e-60, 1e60),
        sigma=(np.nan, np.nan) if sigma_prior is None else _pair("sigma_prior", sigma_prior),
        share=_pair("s_prior", s_prior),
        fixed_share=np.nan if s is None else check_between("s", s, 0, 1),
        tail=tail,
        gamma=_pair("gamma_prior", gamma_prior),
        coefficients=check_between("prior_sd", prior_sd, 1e-12, 1e12),
    )
    unused = {
        "prior_sd needs prior='normal'": prior != "normal" and priors.coefficients != DEFAULT_PRIORS.coefficients,
        "s_prior needs errors='eh' with s estimated": (errors != "eh" or s is not None)
        and priors.share != DEFAULT_PRIORS.share,
        "gamma_prior needs gamma='estimate'": gamma != "estimate" and priors.gamma != DEFAULT_PRIORS.gamma,
    }
    if found := [message for message, present in unused.items() if present]:
        raise InputError(f"{found[0]}, and would have no effect here.")
    return Model(errors, estimate_tail, prior), priors


def check_has_mode(model: Model) -> None:
    """Refuse a model whose joint mode would be degenerate, or is not computed."""
    obstacles = {
        "random effects": model.groups,
        "a spatial effect or a level": model.processes,
        "missing covariates": model.covariates,
        "the horseshoe prior": model.prior == "horseshoe",
        "an estimated gamma or df": model.estimate_tail,
    }
    if found := [name for name, present in obstacles.items() if present]:
        raise InputError(f"The posterior mode cannot have {' or '.join(found)}. Sample the posterior instead.")
