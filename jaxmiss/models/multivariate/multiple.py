"""``jm.multiple_impute``: proper multiple imputation under the normal model."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxmiss.batch.effort import call, is_small
from jaxmiss.errors import check_integer, check_seed
from jaxmiss.kernels.missing import augmentation
from jaxmiss.kernels.missing.augmentation import MAX_SPACING
from jaxmiss.models.multivariate import moments
from jaxmiss.models.multivariate.filling import Task
from jaxmiss.models.pooling.congeniality import Scope
from jaxmiss.models.pooling.imputations import MAX_IMPUTATIONS, Imputations, check_draws
from jaxmiss.models.result import status_label
from jaxmiss.report.document import Document
from jaxmiss.tables.frames import Columns, pad_rows


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NormalImputations(Imputations):
    """`rate` is the largest fraction of missing information."""

    rate: float = 0.0
    burn_in: int = 0
    spacing: int = 0
    _task: Task
    _draws: np.ndarray  # (m, gaps of the model's columns, column by column)

    def __len__(self) -> int:
        return len(self._draws)

    def _filled(self, index: int, names: list[Hashable]) -> dict[Hashable, Any]:
        task, filled = self._task, {}
        draws = np.split(self._draws[index], np.cumsum(task.data.n - task.data.counts[task.data.fitted]))
        for target in task.targets:
            if (name := task.sources[target]) in names:
                j = task.model_column(target)
                filled[name] = task.with_numbers(target, task.data.highest[target] if j is None else draws[j])
        return filled

    @property
    def _scope(self) -> Scope:
        task = self._task
        return Scope(
            {str(task.sources[target]): set(map(str, task.sources)) for target in task.targets}, {}, set(), set()
        )

    def _document(self) -> Document:
        chain = f"missing information {self.rate:.3f}, burn-in {self.burn_in}, spacing {self.spacing}"
        heading = [self._title("under the normal model"), f"status {self.status}, {chain}"]
        return Document(heading, {}, self.notes, figures=[self.plot] * bool(self._task.targets))


def multiple_impute(data: Any, m: int = 20, *, seed: int = 0, columns: Columns = None) -> NormalImputations:
    """Draw `m` completed copies of `data` from the multivariate normal model of `columns` (default: all).

    The parameters are drawn too, so pooled intervals are valid under MAR for analyses that are linear in the
    columns. Complete categorical columns serve as predictors. Burn-in and spacing follow EM's convergence rate.
    """
    m, seed = check_integer("m", m, 2, MAX_IMPUTATIONS), check_seed(seed)
    task = Task.of(data, columns, categories=False, limit=moments.MAX_COLUMNS_WITH_ERRORS)
    task = task._replace(frame=task.frame.copy())
    if not task.needs_model:
        return NormalImputations(
            status="ok", notes=tuple(task.notes), _frame=task.frame, _task=task, _draws=np.empty((m, 0))
        )
    x = task.data.x
    positions, rows = np.nonzero(np.isnan(x[: task.data.n].T))
    check_draws(m, len(rows))
    cells = pad_rows(rows * x.shape[1] + positions, 0)
    key, hasty = jax.random.key(seed), is_small(x, m / 5)
    chain = call(augmentation.multiple_impute, key, x, m, task.data.incomplete, cells, hasty=hasty)
    notes = task.notes + task.model_notes(chain.model)
    if chain.spacing == MAX_SPACING:
        notes.append(
            f"So much is missing that draws {MAX_SPACING} steps apart are still correlated. Use fewer columns."
        )
    draws, status = np.asarray(chain.completed)[:, : len(rows)], status_label(chain.status, notes)
    figures: dict[str, Any] = {
        "rate": float(chain.model.em.rate),
        "burn_in": int(chain.burn_in),
        "spacing": int(chain.spacing),
    }
    return NormalImputations(status=status, notes=tuple(notes), _frame=task.frame, _task=task, _draws=draws, **figures)
