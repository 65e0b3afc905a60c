"""What every kind of multiple imputation returns: a sequence of completed frames to analyse and pool."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, SupportsIndex, overload

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.models.pooling import analyses
from jaxmiss.models.pooling.congeniality import Scope
from jaxmiss.models.pooling.pooled import PooledFit
from jaxmiss.models.pooling.side_by_side import Comparison, compare
from jaxmiss.models.result import Result
from jaxmiss.report import imputation_plots
from jaxmiss.tables import frames
from jaxmiss.tables.frames import Columns, select

MAX_IMPUTATIONS = 10_000
MAX_DRAWS = 500_000_000
MOST_PLOTTED = 20
LONG_COLUMNS = [".imp", ".id"]


def refuse_long(frame: pd.DataFrame) -> None:
    if taken := [name for name in LONG_COLUMNS if name in frame]:
        raise InputError(f"The table already has the columns {listing(taken)}. Rename them, or impute the original.")


def check_draws(m: int, values: int) -> None:
    if m * values > MAX_DRAWS:
        raise InputError(f"{m} imputations of {values:,} values each exceed the limit of {MAX_DRAWS:,}. Lower m.")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Imputations(Result, Sequence[pd.DataFrame]):
    """A sequence of m completed frames. Only the drawn values are stored, and a frame is built when it is asked for."""

    status: str
    notes: tuple[str, ...]
    _frame: pd.DataFrame  # as it was given
    _unfilled: tuple[Hashable, ...] = ()

    def _filled(self, index: int, names: list[Hashable]) -> dict[Hashable, Any]:
        """Those of the columns `names` that imputation `index` changes."""
        raise NotImplementedError

    @property
    def _scope(self) -> Scope:
        raise NotImplementedError

    @property
    def _incomplete(self) -> pd.DataFrame:
        """The data with their gaps, in all the columns that a completed frame has."""
        return self._frame

    @property
    def _uneven(self) -> frozenset[Hashable]:
        return frozenset()

    def _completed(self, index: int, names: list[Hashable] | None = None) -> pd.DataFrame:
        names = list(self._incomplete) if names is None else names
        result = self._incomplete[names].copy()
        for name, values in self._filled(index, [name for name in names if name not in self._unfilled]).items():
            result[name] = pd.Series(values, result.index, object if values.dtype.name == "object" else None)
        result.attrs = self._frame.attrs | {"notes": list(self.notes)}
        return result

    def _title(self, how: str) -> str:
        return f"{len(self)} imputations of {counted(len(self._frame), 'row')} {how}"

    @overload
    def __getitem__(self, index: int) -> pd.DataFrame: ...
    @overload
    def __getitem__(self, index: slice) -> list[pd.DataFrame]: ...
    def __getitem__(self, index: int | slice) -> pd.DataFrame | list[pd.DataFrame]:
        if not isinstance(index, SupportsIndex | slice):
            raise InputError(f"Choose an imputation by its number, and then its column, as in [0][{index!r}].")
        chosen = range(len(self))[index]
        return self._completed(chosen) if isinstance(chosen, int) else [self._completed(i) for i in chosen]

    def with_gaps(self, columns: Columns) -> Self:
        """These imputations with the gaps of `columns` put back, as for a response that the analysis can do without."""
        names = select(self._incomplete.columns, columns)
        note = f"The gaps in {listing(names)} were put back after imputation."
        return replace(self, _unfilled=(*self._unfilled, *names), notes=(*self.notes, note))

    def fit(
        self, analysis: Callable[..., Any], *arguments: Any, progress: bool | None = None, **options: Any
    ) -> PooledFit:
        """Run ``analysis(*arguments, frame, **options)`` on each completed frame, and pool by Rubin's rules.

        `analysis` is a jaxmiss model, or any function that returns a fit with ``params`` and ``cov_params()``, as
        statsmodels' do. A statsmodels model that is not yet fitted, as from ``smf.ols``, is fitted with its defaults.
        """
        if not callable(analysis):
            raise InputError(
                "The analysis comes first, and must be a model such as jm.linear or a function of a frame."
            )
        if not arguments and "formula" in options:
            arguments = (options.pop("formula"),)
        scope = self._scope
        for name in self._unfilled:
            scope.predictors.pop(str(name), None)
        source = analyses.Source(
            len(self), self._incomplete, self._completed, scope, self.status, self.notes, self._uneven
        )
        return analyses.fit(source, analysis, arguments, options, progress)

    def compare(
        self, model: Callable[..., Any], formula: str, *, progress: bool | None = None, **options: Any
    ) -> Comparison:
        """A regression on the complete cases, pooled over these imputations, and by likelihood on every row."""
        pooled = self.fit(model, formula, progress=progress, **options)
        options |= {"progress": progress} if analyses.is_bayes(model) else {}
        return compare(pooled, self._incomplete, model, formula, options)

    def _long_parts(self) -> Iterator[pd.DataFrame]:
        refuse_long(self._frame)
        # Integers that were imputed as floats are floats throughout.
        filled = self._filled(0, list(self._incomplete))
        dtypes = {name: pd.Series(values[:0]).dtype for name, values in filled.items() if values.dtype.kind == "f"}
        for number in range(len(self) + 1):
            part = (self._completed(number - 1) if number else self._incomplete).astype(dtypes)
            part = part.reset_index(drop=True)
            part.insert(0, ".id", np.arange(1, len(part) + 1))
            part.insert(0, ".imp", number)
            yield part

    def long(self) -> pd.DataFrame:
        """The data and then each completed frame, stacked as R's ``as.mids`` reads them.

        ``.imp`` is 0 for the data and counts the imputations from 1. ``.id`` counts the rows from 1.
        """
        if (cells := (len(self) + 1) * self._frame.size) > frames.MAX_CELLS:
            raise InputError(f"The long table would have {cells:,} cells; the limit is {frames.MAX_CELLS:,}.")
        return pd.concat(self._long_parts(), ignore_index=True)

    def plot(self, columns: Columns = None) -> Any:
        """A matplotlib figure of each imputed column's observed values against the imputed ones.

        Under MAR they may rightly differ. Look for values that are impossible, and differences you cannot explain.
        """
        data = self._incomplete
        imputed = list(self._filled(0, list(data)))
        if not imputed:
            raise InputError("Nothing was imputed, so there is nothing to plot.")
        names = select(imputed, columns, "imputed column")
        copies = [self._filled(i, names[: imputation_plots.MOST_PANELS]) for i in range(min(len(self), MOST_PLOTTED))]
        drawn = {name: [pd.Series(copy[name][data[name].isna().to_numpy()]) for copy in copies] for name in copies[0]}
        return imputation_plots.distributions(data, drawn, len(names))
