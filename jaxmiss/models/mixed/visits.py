"""The subjects, visits and arms of a residual structure."""

import re
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, listing
from jaxmiss.kernels.mixed.structures import BY_VISIT, Residual
from jaxmiss.tables import frames
from jaxmiss.tables.formula.grouped import Grouping, parents
from jaxmiss.tables.formula.lifting import Repeated

MAX_VISITS = 1000
MAX_LAG = 10_000
_NUMBERED = re.compile(r"(\D*?)((?:(?<!\w)-)?\d+(?:\.\d+)?)(\D*)")


class Schedule(NamedTuple):
    """Each row's subject, visit and arm, as codes. For ``sp_exp`` the visit is a time."""

    structure: Residual
    subject: np.ndarray
    visit: np.ndarray
    arm: np.ndarray


def in_visit_order(column: pd.Series) -> pd.Series:
    """Labels that differ only in a number as an ordered categorical, and any other column as it is."""
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    if column.dtype.kind in "fiubMm" or (categorical and column.cat.ordered):
        return column
    labels = list(column.cat.categories if categorical else column.dropna().unique())
    matches = [_NUMBERED.fullmatch(str(label)) for label in labels]
    if not all(matches) or len({(match[1], match[3]) for match in matches if match}) > 1:
        return column
    numbers = np.array([float(match[2]) for match in matches if match])
    # Bare numerals that are unevenly spaced are as ambiguous as numbers.
    ordered = len(labels) < 3 or np.ptp(np.diff(np.sort(numbers))) == 0 or any(m and m[1] + m[3] for m in matches)
    return column.astype(object).astype(pd.CategoricalDtype([labels[j] for j in np.argsort(numbers)], bool(ordered)))


def _times(column: pd.Series, origin: Any) -> np.ndarray:
    """Since `origin`: numbers as they are, and dates or durations in days."""
    try:
        if isinstance(origin, Real):
            return frames.numbers(column.to_frame(), [column.name])[:, 0] - float(origin)
        if column.dtype.kind != "m":
            column, origin = (pd.to_datetime(value, format="ISO8601") for value in (column, origin))
        return ((column - origin) / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan)
    except (TypeError, ValueError):
        raise InputError(
            f"{column.name!r} must hold times of one kind: numbers, or dates such as 2020-01-31. It holds "
            f"{column.iloc[:1].tolist()[0]!r}. Convert it, for example with pd.to_datetime."
        ) from None


def _positions(column: pd.Series, levels: pd.Index, kind: str) -> np.ndarray:
    """The places of the visits that occur in their whole sequence."""
    family, name = kind.removesuffix("h"), column.name
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    example = f"data[{name!r}] = pd.Categorical(data[{name!r}], [...], ordered=True)"
    if family in ("us", "cs"):
        return np.arange(len(levels))
    if declared and column.cat.ordered:
        return np.arange(len(levels)) if family == "ad" else column.cat.categories.get_indexer(levels)
    if column.dtype.kind not in "Mm" and frames.kind(column) != "number":
        raise InputError(
            f"{kind} depends on the order of the visits, which {listing(levels, 4)} do not show. Declare it: {example}."
        )
    steps = np.diff(_times(pd.Series(levels, name=name), levels[0]))
    if family != "ad" and np.ptp(steps) > 1e-6 * steps.max():
        raise InputError(
            f"The visits {listing(levels, 6)} are unevenly spaced, so the lags of {kind} are ambiguous. To count "
            f"visits, declare them: {example}. To measure time, use sp_exp({name} | ...)."
        )
    return np.arange(len(levels))


class Visits:
    """A residual structure bound to the rows of a frame."""

    def __init__(self, term: Repeated, frame: pd.DataFrame) -> None:
        self.term, self.subjects, column = term, Grouping(frame, term.subject), frame[term.visit]
        self.arms = Grouping(frame, term.by) if term.by else None
        self.visits, subject = Grouping(frame, [term.visit]), self.subjects.codes
        self._refuse_repeats(frame)
        count = self.visits.count
        if count < 2 or self.subjects.count == len(frame):
            raise InputError(f"No {self.subjects.name!r} has two visits, so {term.kind} has no covariance to estimate.")
        if self.arms and parents(subject, self.arms.codes) is None:
            raise InputError(f"Each {self.subjects.name!r} must keep one {self.arms.name!r} for its own covariance.")
        self.unit, positions = 1.0, np.zeros(1, int)
        if term.kind == "sp_exp":
            times = _times(column, self.visits.levels[0])
            order = np.lexsort((times, subject))
            self.unit = float(np.median(np.diff(times[order])[np.diff(subject[order]) == 0]))
        else:
            positions = _positions(column, self.visits.levels, term.kind)
            if count > MAX_VISITS or np.ptp(positions) > MAX_LAG:
                raise InputError(
                    f"{term.visit!r} has {count:,} visits; the limit is {MAX_VISITS:,}, within {MAX_LAG:,} declared "
                    "ones. For times that differ between subjects, use sp_exp."
                )
        places = tuple((positions - positions[0]).tolist()) if term.kind != "sp_exp" else ()
        structure = Residual(term.kind, places, self.arms.count if self.arms else 1)
        self.notes = []
        if structure.family in ("ar1", "toep", "ad") and isinstance(column.dtype, pd.CategoricalDtype):
            self.notes.append(f"{term.kind} takes these as successive visits: {listing(column.cat.categories)}.")
        visit = times / self.unit if term.kind == "sp_exp" else self.visits.codes
        self.schedule = Schedule(structure, subject, visit, self.arms.codes if self.arms else np.zeros_like(subject))

    def _refuse_repeats(self, frame: pd.DataFrame) -> None:
        repeated = pd.Index(self.subjects.codes * self.visits.count + self.visits.codes).duplicated()
        if repeated.any():
            columns = [*self.term.subject, self.term.visit]
            pairs = (
                pd.DataFrame({name: frame[name].array[repeated] for name in columns}).drop_duplicates().astype(object)
            )
            raise InputError(
                f"The same {self.subjects.name!r} has the same {self.term.visit!r} twice: "
                f"{listing(map(tuple, pairs.to_numpy().tolist()), 5)}. If identifiers repeat across sites, write "
                f"{self.term.kind}({self.term.visit} | site:{self.subjects.name}); otherwise remove the extra rows."
            )

    def check_response(self, y: np.ndarray) -> None:
        """Name a visit at which every subject has one value, as a change from baseline has at the baseline."""
        codes = self.visits.codes
        some = np.zeros(self.visits.count)
        some[codes] = y
        constant = (np.bincount(codes, y != some[codes]) == 0) & (np.bincount(codes) >= max(3, self.subjects.count / 2))
        if constant.any():
            where = f"{self.term.visit} {listing(self.visits.levels[constant])}"
            message = f"The response is the same for everyone at {where}. Leave those rows out."
            if self.term.kind in BY_VISIT:
                raise InputError(message)
            self.notes.append(message)

    def find(self, frame: pd.DataFrame) -> Schedule:
        """The codes of another frame's rows: -1 for what is new or absent, and NaN for an absent time."""
        if self.term.kind != "sp_exp":
            visit = self.visits.find(frame)
        elif self.term.visit in frame:
            visit = _times(frame[self.term.visit], self.visits.levels[0]) / self.unit
        else:
            visit = np.full(len(frame), np.nan)
        arm = self.arms.find(frame) if self.arms else np.zeros(len(frame), int)
        return Schedule(self.schedule.structure, self.subjects.find(frame), visit, arm)

    @property
    def arm_labels(self) -> list[str]:
        return [f"{self.arms.name}={level}" for level in self.arms.levels] if self.arms else [""]

    def component_names(self) -> list[str]:
        structure, levels, names = self.schedule.structure, self.visits.levels, []
        if structure.family in ("us", "ad"):
            correlations = [f"{levels[i]}, {levels[j]}" for i, j in structure.pairs]
        elif structure.family == "toep":
            correlations = [f"lag {structure.lags[pair]}" for pair in structure.pairs]
        else:
            correlations = ["" if structure.family == "cs" else f"lag {self.unit:.6g}"]
        for arm in self.arm_labels:
            owner = f"Residual {arm}".strip()
            for kind, labels in (("var", levels if structure.kind in BY_VISIT else [""]), ("cor", correlations)):
                names += [
                    f"{kind}[{owner}{'' if isinstance(label, str) and not label else f': {label}'}]" for label in labels
                ]
        return names
