"""Running an analysis on every imputation: as one batch where it can be, and otherwise frame by frame."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import FitWarning, InputError, check_choice, counted
from jaxmiss.models.integrated import linear_form
from jaxmiss.models.pooling import congeniality
from jaxmiss.models.pooling.congeniality import Scope
from jaxmiss.models.pooling.fits import pool_fits
from jaxmiss.models.pooling.pooled import PooledFit
from jaxmiss.models.regression.fitting import linear, logistic
from jaxmiss.models.regression.imputed import fit_imputations
from jaxmiss.models.result import status_label, worst
from jaxmiss.report.progress import tracked
from jaxmiss.tables.formula.grouped import GroupedFormula, grouped_formula
from jaxmiss.tables.formula.model_frame import frozen_bases

REGRESSIONS = (linear, logistic)


class Source(NamedTuple):
    m: int
    incomplete: pd.DataFrame
    completed: Callable[[int, list[Hashable] | None], pd.DataFrame]  # an imputation, in some columns or all
    scope: Scope
    status: str
    notes: tuple[str, ...]
    uneven: frozenset[Hashable]  # the columns whose remaining gaps differ between imputations


def parsed(
    model: Callable[..., Any], arguments: tuple[Any, ...], data: pd.DataFrame, options: dict[str, Any] | None = None
) -> GroupedFormula | None:
    """The formula, if this is a call of one of the package's own models with one."""
    if (
        not str(getattr(model, "__module__", "")).startswith("jaxmiss.")
        or len(arguments) != 1
        or "~" not in str(arguments[0])
    ):
        return None
    frame = data.rename(columns=str)
    return grouped_formula(linear_form(model.__name__, arguments[0], frame, options or {}), frame)


def is_bayes(model: Callable[..., Any]) -> bool:
    return getattr(model, "__module__", None) == "jaxmiss.models.bayes.fitting"


def formula_columns(formula: GroupedFormula, data: pd.DataFrame, options: dict[str, Any]) -> list[Hashable]:
    """The columns that a model reads: its formula's, and any that an option names."""
    names = {*formula.fixed.response.columns, *formula.covariates, *formula.labels}
    for value in options.values():
        names |= {str(item) for item in (value if isinstance(value, list | tuple) else [value]) if np.isscalar(item)}
    return [name for name in data if str(name) in names]


def _fitted(result: Any) -> Any:
    return result.fit() if not hasattr(result, "params") and callable(getattr(result, "fit", None)) else result


def _statuses(labels: Iterable[str]) -> list[str]:
    counts = Counter(labels)
    return [
        f"The analysis had status {label} in {count} of {counts.total()} imputations."
        for label, count in counts.items()
        if label != "ok"
    ]


def _as_batch(
    model: Callable[..., Any], text: str, frame: Callable[[int], pd.DataFrame], m: int, options: dict[str, Any]
) -> tuple[PooledFit, list[str]] | None:
    call = inspect.signature(model).bind(text, None, **options)
    call.apply_defaults()
    if model in REGRESSIONS:
        return fit_imputations(model is linear, text, frame, m, options)
    if model.__name__ != "lmm":
        return None
    from jaxmiss.models.mixed.fitting import lmm_each  # slow to import

    return pool_fits(lmm_each(text, map(frame, range(m)), **call.kwargs))


def _check_call(model: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    """Refuse what the model could not be called with, once the frame is added."""
    try:
        signature = inspect.signature(model)
    except ValueError:  # a builtin that does not name its arguments
        return
    name, known = getattr(model, "__name__", "the analysis"), signature.parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in known.values()):
        for option in options:
            check_choice(f"option of {name}:", option, list(known)[len(arguments) + 1 :] or known)
    try:
        signature.bind(*arguments, None, **options)
    except TypeError:
        raise InputError(
            f"Cannot call {name} with {counted(len(arguments), 'argument')} and then the frame. Give what it takes "
            "before the frame by position and the rest by name, as in fit(jm.glmm, 'y ~ x + (1 | id)', nodes=1)."
        ) from None


def fit(
    source: Source,
    model: Callable[..., Any],
    arguments: tuple[Any, ...],
    options: dict[str, Any],
    progress: bool | None,
) -> PooledFit:
    _check_call(model, arguments, options)
    options = options | ({"progress": False} if is_bayes(model) else {})  # one bar counts the fits
    formula = parsed(model, arguments, source.incomplete, options)
    names = None if formula is None else formula_columns(formula, source.incomplete, options)

    def frame(index: int) -> pd.DataFrame:
        return source.completed(index, names)

    with warnings.catch_warnings(), frozen_bases() if formula else nullcontext():
        warnings.simplefilter("ignore", FitWarning)  # one warning below stands for all
        alike = names is not None and source.uneven.isdisjoint(names)
        result = _as_batch(model, arguments[0], frame, source.m, options) if alike else None
        with tracked("Fits", range(source.m), progress) as indices:
            pooled, statuses = result or pool_fits(_fitted(model(*arguments, frame(i), **options)) for i in indices)
    own = [*_statuses(statuses), *pooled.notes]
    status_label(worst(pooled.status), own)
    if is_bayes(model) and options.get("errors") != "normal":
        own.append("Imputation models do not resist outliers. If there are any, fit this model to the data with gaps.")
    if pooled.imputations_needed > 1.5 * source.m:
        own.append(
            f"Another seed could change these figures noticeably: use about {pooled.imputations_needed} imputations."
        )
    return replace(
        pooled,
        status=worst(pooled.status, source.status).label,
        notes=(*own, *(congeniality.notes(source.scope, formula) if formula else ()), *source.notes),
    )
