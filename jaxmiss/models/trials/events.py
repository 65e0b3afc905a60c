"""Each subject's intercurrent event and strategy, and the deltas of the arms."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_choice, listing
from jaxmiss.kernels.trials.strategies import STRATEGIES
from jaxmiss.models.trials.grid import Grid, position, positions
from jaxmiss.tables.frames import LARGEST, with_text_names

WORDS = {
    "mar": "missing at random",
    "j2r": "jump to reference",
    "cr": "copy reference",
    "cir": "copy increments in reference",
}
UNSTATED = -1


def strategy_code(name: Any) -> int:
    """Letter case is free, and rbmi's JR is j2r."""
    if isinstance(name, str):
        name = {"jr": "j2r"}.get(name.strip().lower(), name.strip().lower())
    check_choice("strategy", name, STRATEGIES)
    return STRATEGIES.index(name)


class Events(NamedTuple):
    first: np.ndarray  # (N,): the first visit after the event, or L without one
    listed: np.ndarray  # (N,): whether the event takes a strategy; any other dropout is MAR
    stated: np.ndarray  # (N,): the strategy that the table gives, or `UNSTATED`

    def strategies(self, default: int, for_all: bool = False) -> np.ndarray:
        return self.listed * np.where(for_all | (self.stated == UNSTATED), default, self.stated)


def _found(what: str, values: list[Any], levels: Any) -> np.ndarray:
    found = positions(values, levels)
    if (found < 0).any():
        unknown = {repr(value): value for value, place in zip(values, found, strict=True) if place < 0}.values()
        raise InputError(
            f"The events name a {what} that has no place in the fit: {listing(unknown, 5)}. "
            f"It has {listing(levels, 8)}."
        )
    return found


def _blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _empty(rows: Any) -> bool:
    return not rows if isinstance(rows, list | tuple) else getattr(rows, "shape", ())[:1] == (0,)


def _refuse_misnamed_strategies(others: pd.DataFrame) -> None:
    for name, column in others.items():
        words = {str(value).strip().lower() for value in column.dropna()} - {""}
        if words and words <= {*STRATEGIES, "jr"}:
            raise InputError(f"The events' column {name!r} holds strategies. Name it 'strategy', or remove it.")


def read_events(grid: Grid, table: Any) -> Events:
    """Without a `table`, every dropout is an event."""
    first, stated = grid.dropout.copy(), np.full(len(grid.subjects), UNSTATED)
    if table is None:
        return Events(first, first < len(grid.visits), stated)
    listed = np.zeros(len(first), bool)
    if all(map(_empty, table.values() if isinstance(table, Mapping) else [table])):
        return Events(first, listed, stated)
    table, wanted = with_text_names(table), [*grid.subject, grid.visit, "strategy"]
    places = positions(wanted, table.columns)
    if (places[:-1] < 0).any():
        raise InputError(
            f"The events need the columns {listing(wanted[:-1])}, which give the subject and the first visit after "
            f"the event, and may have 'strategy'. They have {listing(table.columns)}."
        )
    if places[-1] < 0:
        _refuse_misnamed_strategies(table.drop(columns=table.columns[places[:-1]]))
    table = table.iloc[:, places[places >= 0]].astype(object).set_axis(wanted[: (places >= 0).sum()], axis=1)
    table = table.mask(table.map(_blank)).reindex(columns=wanted).dropna(how="all", subset=wanted[-2:])
    if (gaps := table[wanted[:-1]].isna()).any(axis=None):
        raise InputError(
            f"An event lacks its {listing(gaps.columns[gaps.any()])}, in row {gaps.any(axis=1).idxmax()!r}."
        )
    names = [key if len(key) > 1 else key[0] for key in table[grid.subject].itertuples(index=False, name=None)]
    subject = _found("subject", names, [*grid.subjects, *grid.left_out])
    if (twice := pd.Index(subject).duplicated()).any():
        repeated = listing(dict.fromkeys(name for name, flag in zip(names, twice, strict=True) if flag), 5)
        raise InputError(f"The events list {repeated} twice. Keep the one event that decides each subject's strategy.")
    visit, kept = _found(grid.visit, table[grid.visit].tolist(), grid.visits.tolist()), subject < len(first)
    codes = np.array([UNSTATED if pd.isna(name) else strategy_code(name) for name in table["strategy"]], int)
    first[subject[kept]], listed[subject[kept]], stated[subject[kept]] = visit[kept], True, codes[kept]
    return Events(first, listed, stated)


def read_delta(delta: Any, arms: pd.Index, reference: int, visits: pd.Index) -> np.ndarray:
    """(arms, L), from a number for the arms other than the reference, or {arm: a number, a list or {visit: number}}."""
    result = np.zeros((len(arms), len(visits)))
    if delta is None:
        return result
    if not isinstance(delta, Mapping):
        delta = {level: delta for j, level in enumerate(arms) if j != reference}
    for level, values in delta.items():
        arm = position("arm in delta", level, arms)
        if not isinstance(values, Mapping | pd.Series):
            shape = np.asarray(values, object).shape
            if shape not in ((), (len(visits),)):
                raise InputError(f"A list of deltas needs one for each of the visits {listing(visits)}.")
            values = dict(zip(visits, values if shape else [values] * len(visits), strict=True))
        for visit, value in values.items():
            result[arm, position("visit in delta", visit, visits)] = check_between("delta", value, -LARGEST, LARGEST)
    return result
