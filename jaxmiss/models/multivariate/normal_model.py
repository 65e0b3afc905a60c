"""The normal model behind EM, imputation and Little's test: which columns it takes, and when it needs a ridge."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.em.normal import COLLINEAR, NormalEM, Ridge, normal_em
from jaxmiss.tables.frames import pad_rows

SLIGHT_RIDGE = 1e-6  # per row: enough to invert the covariance of collinear columns


class NormalData(NamedTuple):
    """The columns that vary, ready for a kernel, and what is known of the others."""

    x: np.ndarray  # (padded rows, fitted columns)
    incomplete: np.ndarray  # positions in x
    names: list[Hashable]  # of x's columns
    n: int
    fitted: np.ndarray  # (p,): which of the given columns x holds
    counts: np.ndarray  # (p,): observed values
    highest: np.ndarray  # (p,): the largest value, which is the only one of a column that is not fitted
    notes: list[str]

    @classmethod
    def of(cls, values: np.ndarray, names: list[Hashable]) -> "NormalData":
        counts = len(values) - np.isnan(values).sum(0)
        highest, lowest = np.fmax.reduce(values), np.fmin.reduce(values)
        fitted = highest - lowest > 1e-14 * np.abs(highest)
        labels = np.fromiter(names, object)
        left_out = {
            "no observed value": counts == 0,
            "only one observed value": counts == 1,
            "a constant value": ~fitted & (counts > 1),
        }
        notes = [
            f"Left out of the model, with {reason}: {listing(labels[which])}."
            for reason, which in left_out.items()
            if which.any()
        ]
        x = pad_rows(values if fitted.all() else values[:, fitted])
        incomplete = np.flatnonzero(counts[fitted] < len(values)).astype(np.int32)
        return cls(x, incomplete, list(labels[fitted]), len(values), fitted, counts, highest, notes)

    def require_columns(self) -> None:
        if not self.names:
            raise InputError(" ".join(["No column has two different observed values.", *self.notes]))

    def ridge(self, rows: float) -> Ridge:
        return Ridge._make([np.array(float(rows)), np.ones(len(self.names))])

    def fit(self, ridge: float, **options: Any) -> NormalEM:
        """Run EM, and fetch the result."""
        if ridge:  # a covariance this close to singular leaves more rounding error than the usual tolerance
            options["tolerance"] = max(options.get("tolerance", 0.0), 1e-8)
        return call(normal_em, self.x, self.incomplete, ridge=self.ridge(ridge), hasty=is_small(self.x), **options)

    def apart_note(self, em: NormalEM) -> list[str]:
        """Names the pairs of columns that are never observed together, if any."""
        pairs = [(self.names[i], self.names[j]) for i, j in np.argwhere(np.triu(em.pairs == 0))]
        return [f"Never observed together, so their covariance is not identified: {listing(pairs)}."] if pairs else []

    def singular_note(self, unexplained: Any) -> list[str]:
        """Names the columns that make the covariance singular, if any."""
        names = dict.fromkeys(
            name for name, share in zip(self.names, unexplained, strict=True) if not share > COLLINEAR
        )
        return [f"Columns {listing(names)} are collinear, or are too rarely observed together."] if names else []


def ridge_note(ridge: float) -> str:
    return f"The model has a ridge prior worth {ridge:.3g} rows, which shrinks correlations toward zero."
