"""Pooling whole fits, of jaxmiss or statsmodels, so that contrasts and joint tests carry over."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmiss.errors import InputError
from jaxmiss.models.contrasts import FormulaFit
from jaxmiss.models.fit import Fit
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.pooling.pool import by_term, square
from jaxmiss.models.pooling.pooled import PooledFit
from jaxmiss.models.result import worst

STACKED_CELLS = 10_000_000


def stackable(first: Hypotheses) -> int:
    """How many imputations' rows the covariates' means are taken over."""
    return max(1, STACKED_CELLS // (first.n * len(first.columns)))


def stacked(parts: list[Hypotheses]) -> Hypotheses:
    """The first of `parts`, over the rows of all."""
    rows = {name: np.concatenate([part.values[name] for part in parts]) for name in parts[0].values}
    return replace(parts[0], values=rows, n=sum(part.n for part in parts))


def _is_log_odds(fit: Any) -> bool:
    model = getattr(fit, "model", None)
    link = getattr(getattr(model, "family", None), "link", None)
    return getattr(fit, "_log_odds", False) or "Logit" in (type(model).__name__, type(link).__name__)


def _flat(fit: Any) -> tuple[pd.Series, Any]:
    """A fit's coefficients and their covariance. A multinomial model's come as a table, with a column per level."""
    if not (hasattr(fit, "params") and hasattr(fit, "cov_params")):
        raise InputError(f"The analysis returned {type(fit).__name__}, not a fit with params and cov_params().")
    if np.ndim(fit.params) < 2:
        params, names = pd.Series(fit.params), getattr(getattr(fit, "model", None), "exog_names", None) or ()
        unnamed = isinstance(fit.params, np.ndarray) and len(names) == len(params)  # as from a Cox model
        return params.set_axis(names) if unnamed else params, fit.cov_params()
    table, cov = pd.DataFrame(fit.params).unstack(), fit.cov_params()
    labels = cov.index if isinstance(cov, pd.DataFrame) else table.index
    return table.set_axis([f"{term}[{level}]" for level, term in labels]), np.asarray(cov)


def _same_coding(parts: list[Hypotheses]) -> bool:
    first, *others = (jax.tree.leaves([part.state, part.keep]) for part in parts)
    return all(len(own) == len(first) and all(map(np.array_equal, own, first)) for own in others)


def pool_fits(fits: Iterable[Any]) -> tuple[PooledFit, list[str]]:
    """Pool jaxmiss or statsmodels fits, one per imputation, and list their statuses."""
    estimates, dfs, statuses, terms, within = [], [], [], None, np.zeros(())
    whole, formulas, notes = list[FormulaFit](), list[Hypotheses](), dict[str, str]()
    components = []
    for fit in fits:
        params, covariance = _flat(fit)
        terms = terms or list(params.index)
        estimates.append(np.asarray(by_term(params, terms), float))
        within = within + np.asarray(square(covariance, terms), float)
        if isinstance(fit, Fit):
            dfs.append(np.asarray(by_term(pd.Series(fit._df, list(fit.terms)), terms)))
            statuses.append(fit.status)
            for note in fit.notes:  # those that differ only in a number are said once
                notes.setdefault(re.sub(r"\b\d[\d.,]*", "", note), note)
        else:
            dfs.append(np.asarray(fit.df_resid if getattr(fit, "use_t", False) else np.inf))
        if isinstance(fit, FormulaFit):
            if (table := getattr(fit, "components", None)) is not None:
                components.append(table["estimate"])
            whole += [fit] * (type(fit)._combine is not FormulaFit._combine)
            formulas += [fit._hypotheses] * (len(formulas) < max(2, stackable(fit._hypotheses)))
    assert terms is not None
    m, nobs = len(estimates), getattr(fit, "nobs", None)
    fields: dict[str, Any] = (
        {"title": f"{fit.title}, pooled over {m} imputations", "_links": fit._links} if statuses else {}
    )
    if components:
        fields["_components"] = pd.concat(components, axis=1).mean(axis=1).to_frame("estimate")
    if formulas and _same_coding(formulas):
        fields |= {"_fits": tuple(whole), "_formula": stacked(formulas)}
    elif formulas:
        notes[""] = (
            "Centres, knots or aliased columns differ between imputations. fit(model, formula) fixes the first two."
        )
    pooled = PooledFit.of(
        terms,
        np.array(estimates),
        within / m,
        np.mean(dfs, axis=0),
        status=worst(*statuses).label,
        notes=tuple(notes.values()),
        nobs=None if nobs is None else int(nobs),
        _log_odds=_is_log_odds(fit),
        **fields,
    )
    return pooled, statuses
