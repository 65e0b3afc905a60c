"""Generalised and nonlinear mixed models on frames."""

from collections.abc import Mapping
from typing import Any


def linear_form(model: str, text: str, frame: Any, options: Mapping[str, Any]) -> str:
    """A linear formula with the columns and groups that a call of `model` reads. For other models it is their own."""
    if model not in ("glmm", "nlmm"):
        return text
    from jaxmiss.models.integrated import response, specification  # slow to import

    if model == "glmm":
        return response.linear_form(text)
    return specification.specify(text, *map(options.get, ("mean", "start", "covariates", "log"))).linear(frame)
