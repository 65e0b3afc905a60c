"""``jm.mice``."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jaxmiss.errors import check_integer, check_seed
from jaxmiss.models.chained import running
from jaxmiss.models.chained.imputer import Imputer, Options
from jaxmiss.models.chained.log import event_table, judge
from jaxmiss.models.chained.problem import Problem
from jaxmiss.models.chained.result import ChainedImputations
from jaxmiss.models.pooling.imputations import MAX_IMPUTATIONS
from jaxmiss.models.result import status_label
from jaxmiss.tables.frames import Columns, as_frame

MAX_ITERATIONS = 1000


def mice(
    data: Any,
    m: int = 20,
    iterations: int | None = None,
    *,
    seed: int = 0,
    columns: Columns = None,
    methods: Mapping[Hashable, str] | str | None = None,
    predictors: Mapping[Hashable, Sequence[Hashable]] | None = None,
    bounds: Mapping[Hashable, tuple[float | None, float | None]] | None = None,
    derived: Mapping[Hashable, str] | None = None,
    delta: Mapping[Hashable, float | str] | None = None,
    cluster: Columns = None,
    analysis: str | None = None,
    donors: int = 5,
    progress: bool | None = None,
) -> ChainedImputations:
    """Draw `m` completed copies of `data` by chained equations, among `columns` (default: all that can take part).

    Each chain makes `iterations` sweeps; by default ten, and more while the imputations drift. These options are
    dicts by column:

    - `methods`: ``"pmm"`` (the default for numbers, from the nearest `donors`), ``"normal"``, ``"two_level"``,
      ``"logistic"``, ``"multinomial"`` or ``"ordinal"``. One name stands for every numeric column.
    - `predictors`: a list of columns, in place of all the others.
    - `bounds`: ``(low, high)``, with None for no limit.
    - `derived`: an expression such as ``"weight / height**2"``, worked out from the imputed values.
    - `delta`: a shift of the imputed values, or of a category's log odds. A number, or an expression such as
      ``"-2 * (arm == 'drug')"``.

    `cluster` names the column that groups the rows, and makes ``"two_level"`` the default for numbers. `analysis` is
    the formula of a linear or logistic regression, with which the imputations are then compatible: give it if
    the regression has interactions or curves. `progress` shows a bar on long work; by default, in a terminal or
    notebook.
    """
    effort = running.Effort(
        check_integer("m", m, 2, MAX_IMPUTATIONS),
        None if iterations is None else check_integer("iterations", iterations, 1, MAX_ITERATIONS),
        check_integer("donors", donors, 1, 1000),
        check_seed(seed),
        progress,
    )
    frame = as_frame(data).copy()
    problem = Problem(Imputer(frame, Options(columns, methods, predictors, bounds, derived, delta, cluster, analysis)))
    chains = running.run(problem, effort)
    events = event_table(problem, chains)
    status, notes = judge(problem, chains, events)
    return ChainedImputations(
        status=status_label(status, notes),
        notes=tuple(notes),
        events=events,
        _frame=frame,
        _problem=problem,
        _chains=chains,
        _effort=effort,
    )
