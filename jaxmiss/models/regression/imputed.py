"""A linear or logistic regression on every completed frame, encoded once and fitted as one batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.replicates import over_items
from jaxmiss.errors import InputError
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.penalty import penalty_note
from jaxmiss.models.pooling.fits import stackable, stacked
from jaxmiss.models.pooling.pooled import PooledFit
from jaxmiss.models.regression import fitting
from jaxmiss.models.regression.estimation import Arrays, Estimation, Kernel
from jaxmiss.models.regression.response import encode_response
from jaxmiss.tables.frames import with_text_names

HASTY_BYTES = 1 << 22  # below which optimising would take longer than the fits


@dataclass(frozen=True)
class _Completed:
    kernel: Kernel

    def __call__(self, _: Array, own: tuple[Array, Array], arrays: Arrays) -> tuple[Array, ...]:
        fit = self.kernel.fit(arrays._replace(data=arrays.data._replace(y=own[0], fixed=own[1])))
        return fit.beta, fit.cov, fit.df, fit.status


def fit_imputations(
    linear: bool, text: str, frame: Callable[[int], pd.DataFrame], m: int, options: dict[str, Any]
) -> tuple[PooledFit, list[str]] | None:
    """The pooled fit and each imputation's status; None if covariates still have gaps, which need a model each time.

    Levels, centres and knots are frozen on the first frame.
    """
    model: Callable[..., Any] = fitting.linear if linear else fitting.logistic
    settings = {name: value for name, value in options.items() if name != "bootstrap"}
    request, event = fitting.make_request(text, frame(0), linear=linear, **settings)
    estimation = Estimation(request)
    encoding, used = estimation.encoding, estimation.used
    if encoding.incomplete:
        return None

    hypotheses: dict[int, Hypotheses] = {}

    def item(index: int) -> tuple[Any, Any]:
        own = with_text_names(frame(index))
        own = own if used.all() else own.loc[used]
        try:
            columns, y = encoding.read(own), encode_response(request.formula, own, linear, event)[0]
        except InputError as error:
            raise InputError(f"In imputation {index}: {error} `bounds` keeps imputed values in range.") from None
        if index < stackable(rows := encoding.hypotheses(columns, len(y))):
            hypotheses[index] = rows
        data = encoding.data(columns, y)
        return data.y, data.fixed

    arrays, keep = estimation.arrays, encoding.keep
    size = 64 * len(arrays.data.y) * len(keep)
    beta, cov, df, status = over_items(
        _Completed(estimation.kernel), item, arrays, m, arrays.key, size, hasty=size < HASTY_BYTES
    )
    notes = [f"The event is {request.formula.response_text} = {event!r}."] * (not linear) + estimation.notes
    notes += penalty_note(request.penalty)
    if (worst := Status(status.max())) > Status.BOUNDARY:
        notes += [note for note in model(text, frame(int(status.argmax())), **options).notes if note not in notes]
    pooled = PooledFit.of(
        [column.name for column in encoding.columns],
        np.where(keep, beta, np.nan),
        np.where(np.outer(keep, keep) & (worst <= Status.UNRELIABLE), cov.mean(0), np.nan),
        df.mean(),
        title=f"{model.__name__.title()} regression of {request.formula.response_text}, pooled over {m} imputations",
        status=worst.label,
        notes=tuple(notes),
        nobs=estimation.scored,
        _formula=stacked([hypotheses[i] for i in sorted(hypotheses)]),
        _log_odds=not linear,
    )
    return pooled, [Status(code).label for code in status]
