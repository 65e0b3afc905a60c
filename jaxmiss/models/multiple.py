"""``jm.multiple_impute``: proper multiple imputation under the normal model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import jax
import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_integer, check_seed
from jaxmiss.kernels.missing.augmentation import MAX_SPACING, Imputed, augment
from jaxmiss.kernels.numerics.status import Status
from jaxmiss.models import moments
from jaxmiss.models.filling import EM_OPTIONS, Task
from jaxmiss.models.fit import Fit, status_label
from jaxmiss.models.pool import pool_fits
from jaxmiss.tables.frames import Columns, pad_rows

MAX_IMPUTATIONS = 10_000
MAX_DRAWS = 500_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Imputations(Sequence[pd.DataFrame]):
    """A sequence of m completed frames. `rate` is the largest fraction of missing information."""

    _task: Task
    _draws: np.ndarray  # (m, gaps of the model's columns, column by column)
    status: str
    notes: tuple[str, ...]
    rate: float
    burn_in: int
    spacing: int

    def __len__(self) -> int:
        return len(self._draws)

    @overload
    def __getitem__(self, index: int) -> pd.DataFrame: ...
    @overload
    def __getitem__(self, index: slice) -> list[pd.DataFrame]: ...
    def __getitem__(self, index: int | slice) -> pd.DataFrame | list[pd.DataFrame]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        task, draws, filled = self._task, self._draws[index], {}
        for target in task.targets:
            numbers = task.data.highest[target]
            if task.model_column(target) is not None:
                numbers, draws = np.split(draws, [len(task.gaps(target))])
            filled[task.sources[target]] = task.with_numbers(target, numbers)
        return task.completed(filled, self.notes)

    def fit(self, analysis: Callable[..., Any], *arguments: Any, **options: Any) -> Fit:
        """Run ``analysis(*arguments, frame, **options)`` on each completed frame, and pool by Rubin's rules.

        `analysis` returns a jaxmiss or statsmodels fit: anything with ``params`` and ``cov_params()``.
        """
        if not callable(analysis):
            raise InputError("The analysis must be a function of a frame, such as jm.listwise.")
        return pool_fits((analysis(*arguments, frame, **options) for frame in self), self.notes, self.status)

    def __repr__(self) -> str:
        heading = (
            f"{len(self)} imputations of {len(self._task.frame)} rows under the normal model\nstatus {self.status}, "
            f"missing information {self.rate:.3f}, burn-in {self.burn_in}, spacing {self.spacing}"
        )
        return "\n".join([heading, *(f"Note: {note}" for note in self.notes)])


def _draw(task: Task, m: int, seed: int) -> tuple[Imputed, float, list[str]]:
    """Run the chain with the weakest ridge under which it mixes and stays proper."""
    data, fits = task.data, []
    columns, rows = np.nonzero(np.isnan(data.x[: data.n].T))
    if m * len(rows) > MAX_DRAWS:
        raise InputError(f"{m} imputations of {len(rows):,} gaps exceed the limit of {MAX_DRAWS:,} values. Lower m.")
    cells, ridges = pad_rows(rows * data.x.shape[1] + columns, 0), list(data.ridges())
    for ridge in ridges:
        em = data.fit(ridge, **EM_OPTIONS)
        fits.append(em)
        # A slight ridge cures collinearity, but leaves a covariance that no row informs as free as before.
        if em.status != Status.OK or (ridge == ridges[1] and (em.pairs == 0).any()):
            continue
        chain = jax.device_get(augment(jax.random.key(seed), data.x, em, m, data.incomplete, ridge, cells))
        if chain.status <= Status.UNRELIABLE:
            chain = chain._replace(completed=chain.completed[:, : len(rows)])
            return chain, float(np.asarray(em.rate)), task.ridge_notes(fits[0], ridge)
    raise InputError("The normal model could not be fitted, even with a ridge. Choose fewer `columns`.")


def multiple_impute(data: Any, m: int = 20, *, seed: int = 0, columns: Columns = None) -> Imputations:
    """Draw `m` completed copies of `data` from the multivariate normal model of `columns` (default: all).

    The parameters are drawn too, so pooled intervals are valid under MAR for analyses that are linear in the
    columns. Complete categorical columns serve as predictors. Burn-in and spacing follow EM's convergence rate.
    """
    m, seed = check_integer("m", m, 2, MAX_IMPUTATIONS), check_seed(seed)
    task = Task.of(data, columns, categories=False, limit=moments.MAX_COLUMNS_WITH_ERRORS)
    task = task._replace(frame=task.frame.copy())
    if not task.needs_model:
        return Imputations(task, np.empty((m, 0)), "ok", tuple(task.notes), 0.0, 0, 0)
    chain, rate, remarks = _draw(task, m, seed)
    notes = task.notes + remarks
    if chain.status:
        notes.append(
            f"So much is missing that draws {MAX_SPACING} steps apart are still correlated. Use fewer columns."
        )
    status = status_label(chain.status, notes)
    return Imputations(
        task, np.asarray(chain.completed), status, tuple(notes), rate, int(chain.burn_in), int(chain.spacing)
    )
