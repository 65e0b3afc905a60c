"""``jm.impute``: one completed frame."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import check_choice, check_integer, check_seed
from jaxmiss.kernels.em.mixture import Components, membership
from jaxmiss.kernels.em.normal import NormalEM
from jaxmiss.kernels.missing.hot_deck import hot_deck_sources
from jaxmiss.kernels.missing.impute import mean_impute, regression_impute
from jaxmiss.kernels.missing.ridge import imputation_model
from jaxmiss.models.multivariate import moments
from jaxmiss.models.multivariate.filling import Task
from jaxmiss.models.result import status_label
from jaxmiss.tables.frames import Columns, level_codes

METHODS = ("mean", "regression", "stochastic_regression", "hot_deck")


def _draw_levels(task: Task, name: Hashable, em: NormalEM, key: Array) -> Any:
    """A category's gaps, drawn from its levels' probabilities given the rest of the row.

    No single score can tell three levels apart. The normal model's regression of the other columns on the
    indicators is a discriminant analysis, which can.
    """
    codes, count = level_codes(task.frame[name])
    own, mean, cov = np.array([source == name for source in task.data.names]), np.asarray(em.mean), np.asarray(em.cov)
    shares = np.maximum(np.r_[1 - mean[own].sum(), mean[own]], 0.5 / len(codes))
    chances = np.tile(shares / shares.sum(), (len(codes), 1))
    if not own.all():
        slopes = np.linalg.solve(cov[np.ix_(own, own)], cov[np.ix_(own, ~own)])
        centres = mean[~own] + (np.eye(count)[:, 1:] - mean[own]) @ slopes
        within = np.tile(cov[np.ix_(~own, ~own)] - cov[np.ix_(~own, own)] @ slopes, (count, 1, 1))
        components, others = Components._make([chances[0], centres, within]), task.data.x[:, ~own]
        chances = call(membership, components, others, hasty=is_small(others))[: len(codes)]
    drawn = (chances.cumsum(1)[:, :-1] < np.asarray(jax.random.uniform(key, (len(codes), 1)))).sum(1)
    donors = np.array([np.argmax(codes == level) for level in range(count)])
    return task.frame[name].array.take(np.where(codes < 0, donors[drawn], np.arange(len(codes))))


def impute(data: Any, method: str, *, seed: int = 0, columns: Columns = None, donors: int = 5) -> pd.DataFrame:
    """A copy of `data` with the gaps in `columns` (default: all) filled once.

    ``"mean"`` uses the column's mean; ``"regression"`` the prediction from the rest of the row, under the normal
    model fitted by EM; ``"stochastic_regression"`` adds that model's noise; ``"hot_deck"`` copies the value of one
    of the `donors` most similar rows, and also fills categories. ``result.attrs["notes"]`` holds the notes.

    An analysis of the result treats the filled values as data, so its standard errors are too small. For
    inference use `multiple_impute` or `normal`.
    """
    check_choice("method", method, METHODS)
    donors = check_integer("donors", donors, 1, 1000)
    key = jax.random.key(check_seed(seed))
    task = Task.of(data, columns, categories=method == "hot_deck", limit=moments.MAX_COLUMNS)
    x, incomplete, notes, output = task.data.x, task.data.incomplete, task.notes, np.empty(0)
    if task.needs_model and method == "mean":
        output = call(mean_impute, x, hasty=is_small(x))
    elif task.needs_model:
        fitted = call(imputation_model, x, incomplete, hasty=is_small(x))
        em, notes = fitted.em, notes + task.model_notes(fitted)
        status_label(fitted.status, notes)
        if method == "hot_deck":
            hasty = is_small(x, len(incomplete))
            output = call(hot_deck_sources, key, x, em.mean, em.cov, incomplete, donors, hasty=hasty)
        else:
            noise = None if method == "regression" else key
            output = call(regression_impute, x, em.mean, em.cov, incomplete, noise, hasty=is_small(x))
    filled = {}
    for target in task.targets:
        name, j, gaps = task.sources[target], task.model_column(target), task.gaps(target)
        if task.sources.count(name) > 1:  # more than two levels
            if name not in filled:
                filled[name] = _draw_levels(task, name, em, jax.random.fold_in(key, target))
        elif method == "hot_deck":
            rows = np.arange(len(task.frame))
            rows[gaps] = np.nanargmax(task.values[:, target]) if j is None else output[gaps, j]
            filled[name] = task.frame[name].array.take(rows)
        else:
            filled[name] = task.with_numbers(target, task.data.highest[target] if j is None else output[gaps, j])
    return task.completed(filled, notes)
