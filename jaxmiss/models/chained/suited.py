"""The options of ``jm.mice`` that suit one analysis."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.models.analyses import parsed
from jaxmiss.models.congeniality import curved_terms


def suited_options(model: Callable[..., Any], text: str, frame: pd.DataFrame) -> dict[str, Any]:
    """The formula's groups as the cluster, or the formula as the analysis if it has interactions or curves."""
    formula = parsed(model, (text,), frame)
    if formula is None:
        raise InputError(f"A formula needs one response, a tilde and the terms, as in 'y ~ x + z'; got {text[:200]!r}.")
    if formula.labels:
        return {"cluster": list(formula.repeated.subject if formula.repeated else formula.random[0].factors)}
    response = formula.fixed.response
    is_plain = response.kind == "column" or (response.kind.startswith(("log", "sqrt")) and len(response.columns) == 1)
    return {"analysis": text} if is_plain and (curved_terms(formula.fixed) or response.kind != "column") else {}
