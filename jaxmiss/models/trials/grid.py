"""A long table as visits by subjects, with the rows that are absent filled in."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.models.aliasing import kept_places
from jaxmiss.models.mixed.visits import in_visit_order
from jaxmiss.tables import frames
from jaxmiss.tables.formula.grouped import Grouping
from jaxmiss.tables.formula.model_frame import Formula

MAX_VISITS = 100
LEAST_STAYING = 0.1  # the share of subjects that go on to a last visit, below which it looks unscheduled


def as_typed(value: Any) -> Any:
    text = str(value).strip().casefold()
    try:
        return float(text)
    except ValueError:
        return text.removesuffix(" 00:00:00")


def positions(values: Iterable[Any], levels: Iterable[Any]) -> np.ndarray:
    """Each value's place among `levels`, or -1. Without an exact match, letter case and the type of a number may
    differ, as they do between two files or on a command line.
    """

    def typed(value: Any) -> Any:
        return tuple(map(as_typed, value)) if isinstance(value, tuple) else as_typed(value)

    exact, loose = {level: j for j, level in enumerate(levels)}, dict[Any, int]()
    for level, j in exact.items():
        loose[typed(level)] = -1 if typed(level) in loose else j
    values = (value if isinstance(value, Hashable) else str(value) for value in values)
    return np.array([exact.get(value, loose.get(typed(value), -1)) for value in values], int)


def position(what: str, value: Any, levels: pd.Index) -> int:
    found = -1 if np.ndim(value) or isinstance(value, dict | set) else positions([value], levels)[0]
    if found < 0:
        raise InputError(f"Unknown {what} {value!r}. Choose from {listing(levels.tolist(), 20)}.")
    return int(found)


def spread(codes: np.ndarray, key: np.ndarray) -> np.ndarray | None:
    """The table of `codes` by `key`, with -1 for none, if cells with the same key never differ."""
    key, known = np.broadcast_to(key, codes.shape), codes >= 0
    table = np.full(key.max() + 1, -1)
    table[key[known]] = codes[known]
    return table if np.array_equal(table[key[known]], codes[known]) else None


def padded(values: np.ndarray, size: int = 0) -> np.ndarray:
    """With zeros along the last axis, to `size` or to a size that similar trials share."""
    result = np.zeros((*values.shape[:-1], size or frames.bucket(values.shape[-1])), values.dtype)
    result[..., : values.shape[-1]] = values
    return result


class Grid:
    """`y` (L, N) holds the outcomes, and `row` the place in `frame` of each cell, or -1.

    The visits are those with an outcome. Subjects that have no value of a column `needed` are left out.
    """

    def __init__(
        self, frame: pd.DataFrame, y: np.ndarray, subject: Sequence[str], visit: str, needed: Sequence[str] = ()
    ) -> None:
        self.frame, self.subject, self.visit, self.notes = frame, list(subject), visit, list[str]()
        for name in *subject, visit:
            if (lost := ~np.isnan(y) & frame[name].isna().to_numpy()).any():
                raise InputError(
                    f"Row {frame.index[lost].tolist()[0]!r} has an outcome but no {name!r}, so its subject could pass "
                    "for a dropout. Fill it in, or remove the row."
                )
        self._rows, self._owner = self._choose_subjects(needed)
        self.row = self._place(y, self._choose_visits(y))
        self.y = np.where(self.row >= 0, y[self.row], np.nan)
        self.seen = ~np.isnan(self.y)
        self.dropout = (self.seen * np.arange(1, len(self.visits) + 1)[:, None]).max(0)  # L for a completer
        self._columns: dict[str, tuple[np.ndarray, Any, bool]] = {}
        self._check_schedule()

    def _choose_subjects(self, needed: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The places of their rows in the frame, and each one's subject."""
        frame = self.frame
        known = np.all([frame[name].notna().to_numpy() for name in self.subject], axis=0)
        rows = np.flatnonzero(known)
        subjects = Grouping(frame if known.all() else frame.iloc[rows], self.subject)
        has = {name: np.bincount(subjects.codes, frame[name].notna().to_numpy()[rows]) > 0 for name in needed}
        kept = np.all([np.ones(subjects.count, bool), *has.values()], axis=0)
        self.subjects, self.left_out = subjects.levels[kept], subjects.levels[~kept]
        if not kept.all():
            lacking = listing(name for name, flags in has.items() if not flags.all())
            who = counted(len(self.left_out), "subject")
            self.notes.append(f"Left out {who} without {lacking}: {listing(self.left_out, 5)}.")
        own = kept[subjects.codes]
        return rows[own], kept_places(kept)[subjects.codes[own]]

    def _choose_visits(self, y: np.ndarray) -> np.ndarray:
        """The visit of each of the subjects' rows, or -1."""
        schedule = in_visit_order(self.frame[self.visit])
        codes, levels = pd.factorize(schedule.iloc[self._rows], sort=True)
        held = np.bincount(codes[~np.isnan(y[self._rows])], minlength=len(levels)) > 0
        self.visits = pd.Index(np.asarray(levels, object)[held].tolist(), name=self.visit)
        self._check_visits(schedule)
        if not held.all():
            empty = self.named(*np.asarray(levels, object)[~held])
            self.notes.append(f"Nobody has an outcome at {empty}, which is left out.")
        return np.append(kept_places(held), -1)[codes]

    def _place(self, y: np.ndarray, visit: np.ndarray) -> np.ndarray:
        """Each cell's row. One with an outcome takes the place of one without."""
        rows, row = self._rows, np.full((len(self.visits), len(self.subjects)), -1)
        seen = (visit >= 0) & ~np.isnan(y[rows])
        for part in (visit >= 0) & ~seen, seen:
            row[visit[part], self._owner[part]] = rows[part]
        if len(twice := rows[seen & (row[visit, self._owner] != rows)]):
            pairs = self.frame.iloc[twice][[*self.subject, self.visit]].drop_duplicates().astype(object)
            raise InputError(
                f"The same subject has the same {self.visit!r} twice: {listing(map(tuple, pairs.to_numpy()), 5)}. If "
                f"identifiers repeat across sites, group by site:{':'.join(self.subject)}; otherwise remove the "
                "extra rows."
            )
        return row

    def named(self, *visits: Any) -> str:
        """Visits in words: with their column's name, unless their labels have words of their own."""
        shown = ", ".join(map(str, visits[:12])) + ", ..." * (len(visits) > 12)
        return shown if shown[:1].isalpha() else f"{self.visit} {shown}"

    def _check_visits(self, column: pd.Series) -> None:
        name = self.visit
        ordered = isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
        ordered |= pd.to_numeric(self.visits.astype(str), errors="coerce").notna().all()
        if not (ordered or column.dtype.kind in "Mm"):
            raise InputError(
                f"Dropout depends on the order of the visits, which {listing(self.visits, 4)} do not show. Number "
                f"them, or declare it: data[{name!r}] = pd.Categorical(data[{name!r}], [...], ordered=True)."
            )
        if not 2 <= len(self.visits) <= MAX_VISITS:
            raise InputError(
                f"{name!r} has {counted(len(self.visits), 'value')} with an outcome; it must name from 2 to "
                f"{MAX_VISITS} scheduled visits."
            )

    def _check_schedule(self) -> None:
        """Actual times, or a stray late visit, would make dropouts of the subjects who completed."""
        name, (gone_on, reached) = self.visit, ((self.dropout > len(self.visits) - j).sum() for j in (1, 2))
        if isinstance(self.frame[name].dtype, pd.CategoricalDtype) and self.frame[name].cat.ordered:
            return
        if self.dropout.sum() > 2 * self.seen.sum():
            cause = f"Subjects miss most of its {len(self.visits)} values before their last outcome"
        elif gone_on < LEAST_STAYING * reached:
            cause = (
                f"Only {gone_on:,} of the {reached:,} subjects who reach {self.visits[-2]} go on to {self.visits[-1]}"
            )
        else:
            return
        raise InputError(
            f"{name!r} must hold the scheduled visits, since they define dropout. {cause}. Give each row its "
            "scheduled visit, or if these are the ones, declare them as an ordered categorical."
        )

    def column(self, name: str) -> tuple[np.ndarray, Any, bool]:
        """Codes (L, N), the values that they index, and whether each subject keeps one value.

        Gaps are filled if the column is constant within subjects or within visits. Others stay -1.
        """
        if name not in self._columns:
            codes, values = pd.factorize(self.frame[name], sort=True)
            if (table := spread(codes[self._rows], self._owner)) is not None:
                self._columns[name] = np.broadcast_to(table, self.row.shape), values, True
            else:
                codes, visits = np.where(self.row >= 0, codes[self.row], -1), np.arange(len(self.visits))[:, None]
                table = spread(codes, visits)
                self._columns[name] = codes if table is None else table[visits] + 0 * codes, values, False
        return self._columns[name]

    def changes(self, name: str) -> str:
        """Words that name the subjects in whom a column is not constant."""
        counts = self.frame[name].iloc[self._rows].groupby(self._owner).nunique().to_numpy()
        return f"{name!r} changes within subjects ({listing(self.subjects[counts > 1].tolist(), 3)})"

    def refuse_gaps(self, name: str, gaps: np.ndarray) -> None:
        if gaps.any():
            visit, subject = np.argwhere(gaps)[0]
            raise InputError(
                f"{self.changes(name)}, and is unknown for {self.subjects.tolist()[subject]!r} at "
                f"{self.named(self.visits[visit])}. Correct it, add rows that give it at the visits missed, "
                "or leave it out."
            )

    def table(self, names: Iterable[str], cells: np.ndarray) -> pd.DataFrame:
        """The columns `names` at the `cells` (L, N), with a subject's gap as a missing value."""
        columns = {}
        for name in names:
            codes, values, constant = self.column(name)
            if not constant:
                self.refuse_gaps(name, cells & (codes < 0))
            columns[name] = pd.Series(values).reindex(codes[cells]).array
        return pd.DataFrame(columns, range(cells.sum()))

    def baseline_terms(self, formula: Formula, skip: Sequence[str] = ()) -> list[str]:
        """The formula's terms, without their factors that change within subjects or use the columns `skip`."""
        names = {name for name in formula.covariates if name not in skip and self.column(name)[2]}
        constant = {factor for factor, node in formula.factors.items() if names.issuperset(node.columns)}
        terms = (":".join(factor.typed for factor in term if factor in constant) for term in formula.terms)
        return [term for term in dict.fromkeys(terms) if term]
