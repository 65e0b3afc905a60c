"""``jm.ipw``: inverse-probability weighting."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jax import Array

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError, agreeing, listing
from jaxmiss.kernels.missing import weighting
from jaxmiss.kernels.missing.weighting import Weighted
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models.bootstrap import Resampler
from jaxmiss.models.multivariate import moments
from jaxmiss.models.multivariate.deletion import complete_rows
from jaxmiss.models.multivariate.moments import MomentsFit, MomentTerms
from jaxmiss.models.result import status_label
from jaxmiss.tables import frames
from jaxmiss.tables.frames import Columns, as_frame, kind, pad_rows, select

MAX_INFLUENCE_CELLS = 400_000_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class WeightedFit(MomentsFit):
    """Weighted moments of the complete rows. `effective_size` is Kish's."""

    effective_size: float
    _weights: np.ndarray
    _index: pd.Index

    @property
    def weights(self) -> pd.Series:
        """One over each complete row's estimated probability of being complete, and zero for the others."""
        return pd.Series(self._weights, index=self._index, name="weight", copy=True)

    def _facts(self) -> dict[str, Any]:
        return super()._facts() | {"effective size": round(self.effective_size, 1)}


@dataclass(frozen=True)
class _Weigh:
    """The kernel for a number of weighting classes, or for a logistic model if that is None."""

    classes: int | None

    def fit(self, rows: tuple[Any, ...]) -> Weighted:
        return weighting.ipw(*rows) if self.classes is None else weighting.weighting_class(*rows, count=self.classes)

    def __call__(self, rows: tuple[Array, ...], _: None) -> tuple[Array, Array]:
        result = self.fit(rows)
        return moments.pack(result.mean, result.cov), result.status


def _require_complete(frame: pd.DataFrame, names: list[Hashable]) -> None:
    if incomplete := [name for name in names if frame[name].isna().any()]:
        raise InputError(f"Weights can only depend on complete columns, but {agreeing(incomplete)} gaps.")


def _class_codes(frame: pd.DataFrame, names: list[Hashable], complete: np.ndarray) -> np.ndarray:
    _require_complete(frame, names)
    codes = np.unique([pd.factorize(frame[name])[0] for name in names], axis=1, return_inverse=True)[1].ravel()
    lacking = np.bincount(codes, complete)[codes] == 0
    if lacking.any():
        empty = frame.loc[lacking, names].drop_duplicates().to_dict("records")
        raise InputError(f"These classes have no complete row to stand for them: {listing(empty, 5)}. Merge classes.")
    return codes


def _design(frame: pd.DataFrame, real: np.ndarray, predictors: Columns) -> tuple[list[Hashable], np.ndarray]:
    """The logistic model's predictors, and their columns, with zeros outside the `real` rows."""
    known = frame.loc[real]
    if predictors is None:
        predictors = [name for name in known if known[name].notna().all() and kind(known[name]) != "other"]
        if not predictors:
            raise InputError("Weights need a complete column to depend on, and every column has gaps. Use jm.normal.")
    names = select(frame.columns, predictors)
    _require_complete(known, names)
    encoded = frames.predictors(known, names, moments.MAX_COLUMNS)[0]
    design = np.zeros((len(frame), encoded.shape[1]))
    design[real] = encoded
    return names, design


def ipw(data: Any, columns: Columns = None, *, predictors: Columns = None, classes: Columns = None) -> WeightedFit:
    """Means and covariances of `columns` (default: the numeric ones) from the complete rows, reweighted.

    Each is weighted by one over its probability of being complete. That comes from a logistic regression on
    `predictors` (default: every complete numeric or categorical column), or from the share of complete rows in
    each combination of the `classes` columns. Standard errors allow for the weights being estimated.
    """
    if predictors is not None and classes is not None:
        raise InputError("Give predictors or classes, not both.")
    frame = as_frame(data)
    numeric = [name for name in frame if kind(frame[name]) == "number"] if columns is None else []
    _, names, values = moments.read(frame, numeric or columns, moments.MAX_COLUMNS_WITH_ERRORS)
    if len(frame) * len(names) * (len(names) + 3) // 2 > MAX_INFLUENCE_CELLS:
        raise InputError(f"Rows times parameters exceed the limit of {MAX_INFLUENCE_CELLS:,}. Choose fewer `columns`.")
    count, x = complete_rows(values, names), pad_rows(values)
    # A row with nothing in it is not a unit that the weights could stand in for.
    real = frame.notna().any(axis=1).to_numpy()
    if classes is None:
        basis, design = _design(frame, real, predictors)
        weigh, source = _Weigh(None), "a logistic model on"
        rows: tuple[np.ndarray, ...] = x, pad_rows(design, 0), pad_rows(real, False)
    else:
        basis, codes = select(frame.columns, classes), np.full(len(frame), -1)
        codes[real] = _class_codes(frame.loc[real], basis, ~np.isnan(values[real]).any(1))
        weigh, source = _Weigh(frames.bucket(int(codes.max()) + 1)), "classes of"
        rows = x, pad_rows(codes, -1)
    result = call(_Weigh.fit, weigh, rows, hasty=is_small(x))
    notes = [f"{count} complete rows stand for {real.sum()}, with weights from {source} {listing(basis)}."]
    advice = {
        Status.UNRELIABLE: f"The weights leave only {result.effective:.1f} effective rows.",
        Status.NOT_CONVERGED: "The logistic model did not converge. Use fewer predictors.",
        Status.NOT_IDENTIFIED: "The predictors mark off rows of which none is complete. Use fewer, or jm.normal.",
    }
    notes += [advice[Status(int(result.status))]] if result.status else []
    terms = MomentTerms.of(names)
    take = terms.positions()
    return WeightedFit(
        title="Inverse-probability weighting",
        status=status_label(result.status, notes),
        notes=tuple(notes),
        nobs=count,
        effective_size=float(result.effective),
        _weights=np.asarray(result.weights)[: len(frame)],
        _index=frame.index,
        _covariance=np.asarray(result.cov_params)[np.ix_(take, take)],
        _df=float(result.effective) - 1,
        _resampler=Resampler(weigh, rows, None, len(frame), take),
        **terms.fields(np.asarray(result.mean), np.asarray(result.cov)),
    )
