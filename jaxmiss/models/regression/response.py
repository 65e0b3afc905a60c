"""A regression's response as numbers."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.tables.formula.model_frame import Binder, Formula


def encode_response(formula: Formula, frame: pd.DataFrame, linear: bool, event: Any) -> tuple[np.ndarray, Any]:
    """The response, NaN where it is missing, and for a logistic model the value that counts as the event."""
    node, text, names = formula.response, formula.response_text, formula.response.columns
    binder = Binder.of(frame, names)
    columns = binder.columns
    seen = ~np.isnan(sum(columns.values()))
    labels = binder.coder.levels.get(node.value) if node.kind == "column" else None
    if not seen.any():
        raise InputError(f"The response {text!r} has no observed value.")
    if linear and labels is not None:
        raise InputError(
            f"The response {text!r} is not numeric: it holds {listing(labels, 3)}. Use jm.logistic for two labels."
        )
    if linear and node.kind == "column":
        return columns[node.value], None
    bound = node if labels is not None else binder.bind(node, text, outermost=False)
    y = np.full(len(frame), np.nan)
    y[seen] = binder.observed(bound, text)
    if linear:
        return y, None
    values = np.unique(y[seen])
    levels = list(labels) if labels is not None else [int(v) if v % 1 == 0 else float(v) for v in values]
    if len(levels) != 2:
        raise InputError(
            f"A logistic response needs two different values, but {text!r} has {len(levels)}: {listing(levels, 5)}."
        )
    if event is not None:
        check_choice("event", event, levels)
    index = 1 if event is None else levels.index(event)
    return np.where(seen, y == values[index], np.nan), levels[index]
