"""Chained imputation with the options that suit one analysis."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.models.chained.mice import mice
from jaxmiss.models.pooling.analyses import parsed
from jaxmiss.models.pooling.congeniality import curved_terms
from jaxmiss.models.pooling.imputations import Imputations


def mice_for(model: Callable[..., Any], text: str, frame: pd.DataFrame, m: int, **options: Any) -> Imputations:
    """Compatible with a regression's interactions and curves, or clustered by a mixed model's groups.

    A mixed model's likelihood handles missing responses with all its terms, so they are left to it.
    """
    formula = parsed(model, (text,), frame)
    if formula is None:
        raise InputError(f"A formula needs one response, a tilde and the terms, as in 'y ~ x + z'; got {text[:200]!r}.")
    response = formula.fixed.response
    if formula.labels:
        cluster = list(formula.repeated.subject if formula.repeated else formula.random[0].factors)
        imputations, gappy = mice(frame, m, cluster=cluster, **options), frame[response.columns].isna().any(axis=None)
        return imputations.with_gaps(response.columns) if gappy else imputations
    is_plain = response.kind == "column" or (response.kind.startswith(("log", "sqrt")) and len(response.columns) == 1)
    is_curved = response.kind != "column" or curved_terms(formula.fixed)
    return mice(frame, m, analysis=text if is_plain and is_curved else None, **options)
