"""``jm.impute``: one completed frame."""

from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmiss.errors import check_choice, check_integer, check_seed
from jaxmiss.kernels.missing.hot_deck import hot_deck_sources
from jaxmiss.kernels.missing.impute import mean_impute, regression_impute
from jaxmiss.models import moments
from jaxmiss.models.filling import Task
from jaxmiss.tables.frames import Columns

METHODS = ("mean", "regression", "stochastic_regression", "hot_deck")


def impute(data: Any, method: str, *, seed: int = 0, columns: Columns = None, donors: int = 5) -> pd.DataFrame:
    """A copy of `data` with the gaps in `columns` (default: all) filled once.

    ``"mean"`` uses the column's mean; ``"regression"`` the prediction from the rest of the row, under the normal
    model fitted by EM; ``"stochastic_regression"`` adds that model's noise; ``"hot_deck"`` copies the value of one
    of the `donors` most similar rows, and also fills categories. ``result.attrs["notes"]`` holds the notes.

    An analysis of the result treats the filled values as data, so its standard errors are too small. For
    inference use `multiple_impute` or `normal`.
    """
    check_choice("method", method, METHODS)
    check_integer("donors", donors, 1, 1000)
    key = jax.random.key(check_seed(seed))
    task = Task.of(data, columns, categories=method == "hot_deck", limit=moments.MAX_COLUMNS)
    x, incomplete, notes, output = task.data.x, task.data.incomplete, task.notes, np.empty(0)
    if task.needs_model and method == "mean":
        output = np.asarray(mean_impute(x))
    elif task.needs_model:
        em, remarks = task.fit_model()
        notes = notes + remarks
        if method == "hot_deck":
            output = np.asarray(hot_deck_sources(key, x, em.mean, em.cov, incomplete, donors))
        else:
            output = np.asarray(
                regression_impute(x, em.mean, em.cov, incomplete, None if method == "regression" else key)
            )
    filled = {}
    for target in task.targets:
        name, j, gaps = task.sources[target], task.model_column(target), task.gaps(target)
        if method == "hot_deck":
            rows = np.arange(len(task.frame))
            rows[gaps] = np.nanargmax(task.values[:, target]) if j is None else output[gaps, j]
            filled[name] = task.frame[name].array.take(rows)
        else:
            filled[name] = task.with_numbers(target, task.data.highest[target] if j is None else output[gaps, j])
    return task.completed(filled, notes)
