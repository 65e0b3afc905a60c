"""``jm.multiple_impute``: proper multiple imputation under the normal model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, overload

import jax
import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_integer, check_seed
from jaxmiss.kernels.missing import augmentation
from jaxmiss.kernels.missing.augmentation import MAX_SPACING
from jaxmiss.models import moments
from jaxmiss.models.filling import Task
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
        task, filled = self._task, {}
        draws = np.split(self._draws[index], np.cumsum(task.data.n - task.data.counts[task.data.fitted]))
        for target in task.targets:
            j = task.model_column(target)
            filled[task.sources[target]] = task.with_numbers(
                target, task.data.highest[target] if j is None else draws[j]
            )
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
    x = task.data.x
    positions, rows = np.nonzero(np.isnan(x[: task.data.n].T))
    if m * len(rows) > MAX_DRAWS:
        raise InputError(f"{m} imputations of {len(rows):,} gaps exceed the limit of {MAX_DRAWS:,} values. Lower m.")
    cells = pad_rows(rows * x.shape[1] + positions, 0)
    chain = jax.device_get(augmentation.multiple_impute(jax.random.key(seed), x, m, task.data.incomplete, cells))
    notes = task.notes + task.model_notes(chain.model)
    if chain.spacing == MAX_SPACING:
        notes.append(
            f"So much is missing that draws {MAX_SPACING} steps apart are still correlated. Use fewer columns."
        )
    draws, status = np.asarray(chain.completed)[:, : len(rows)], status_label(chain.status, notes)
    return Imputations(
        task, draws, status, tuple(notes), float(chain.model.em.rate), int(chain.burn_in), int(chain.spacing)
    )
