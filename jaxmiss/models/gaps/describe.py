"""``jm.describe``: where a table's gaps are, and what goes with them."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import FitWarning, InputError, check_choice, counted, listing
from jaxmiss.models.gaps import missingness
from jaxmiss.models.gaps.little import little_test
from jaxmiss.models.regression.encoding import MAX_LEVELS
from jaxmiss.models.result import Result
from jaxmiss.models.significance import TestResult
from jaxmiss.report import gap_plots, text
from jaxmiss.report.document import Document
from jaxmiss.tables import frames
from jaxmiss.tables.column_types import CODE_NOTE, MODELLED, code_notes, column_type
from jaxmiss.tables.frames import Columns, as_frame, select

MOST_PATTERNS, MOST_PREDICTORS, MOST_VALUES = 10, 3, 4  # in the summary
MOST_TESTED = 500  # columns, since every pair is tested
MOST_IN_LITTLE, LITTLE_WORK = 100, 40_000_000  # columns, and rows times their square


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Description(Result):
    """A table's gaps.

    `columns` has each column's type, gaps and values, and `rows` each row's number of gaps. `patterns` counts the rows
    by their set of missing columns. `predictors` tests each column's gaps against each other column's values.
    `little` is Little's test, or None with a note that says why.
    """

    columns: pd.DataFrame
    rows: pd.Series
    patterns: pd.DataFrame
    predictors: pd.DataFrame
    little: TestResult | None
    notes: tuple[str, ...]
    status: str = "ok"
    _gaps: pd.DataFrame

    def plot(self, kind: str | None = None) -> Any:
        """A matplotlib figure of the ``"matrix"`` of gaps, of their ``"patterns"``, or by default of both."""
        check_choice("kind of plot", kind, (None, *gap_plots.KINDS))
        return gap_plots.figure(self._gaps, self.patterns, [kind] if kind else gap_plots.KINDS)

    def _document(self) -> Document:
        n, gaps, complete = len(self.rows), self.rows.sum(), (self.rows == 0).sum()
        heading = [
            f"{counted(n, 'row')} and {counted(len(self.columns), 'column')}",
            f"{counted(gaps, 'gap')} ({gaps / self._gaps.size:.1%} of the cells), "
            f"{counted(complete, 'complete row')} ({complete / n:.1%}), {counted(len(self.patterns), 'pattern')}",
        ]
        tables, facts = {"Columns": self.columns}, dict[str, Any](rows=n, gaps=gaps, complete_rows=complete)
        if gaps:
            counts = self.rows.value_counts().sort_index()
            tables["Rows by their number of gaps"] = pd.DataFrame({"rows": counts, "share": counts / n})
            common = self.patterns.iloc[:MOST_PATTERNS]
            names = [", ".join(map(str, missing)) or "(none)" for missing in common["missing"]]
            tables["Commonest patterns"] = common.drop(columns="missing").set_axis(pd.Index(names, name="missing"))
            clear = (
                self.predictors[self.predictors["p_holm"] < 0.05]
                .groupby(level="column", sort=False)
                .head(MOST_PREDICTORS)
            )
            if len(clear):
                tables["What predicts the gaps"] = clear[["strength", "direction", "p_holm"]].rename(
                    columns={"direction": "more gaps at"}
                )
            else:
                heading.append("No column's values clearly predict another's gaps.")
        if self.little is not None:
            heading.append(self.little._line)
            facts["little"] = {name: getattr(self.little, name) for name in ("statistic", "df", "pvalue", "status")}
        return Document(heading, tables, self.notes, facts, [self.plot] if gaps else [])


def _values(column: pd.Series, held: str) -> str:
    """The range of a column's numbers, or its first levels. Identifiers and free text are not quoted."""
    if held == "number":
        values = column.dropna().to_numpy(float)
        return f"{text.number(values.min())} to {text.number(values.max())}"
    if held not in (*MODELLED, "constant"):
        return ""
    levels = [text.number(v) if isinstance(v, float) else str(v)[:20] for v in pd.factorize(column, sort=True)[1]]
    return (" < " if held == "ordered" else ", ").join(levels[:MOST_VALUES] + ["..."] * (len(levels) > MOST_VALUES))


def _patterns(gaps: pd.DataFrame) -> pd.DataFrame:
    packed = np.ascontiguousarray(np.packbits(gaps.to_numpy(), axis=1))
    _, first, counts = np.unique(packed.view(f"V{packed.shape[1]}"), return_index=True, return_counts=True)
    order, names = np.argsort(-counts, kind="stable"), np.fromiter(gaps.columns, object)
    missing = [tuple(names[row]) for row in gaps.to_numpy()[first[order]]]
    return pd.DataFrame({"missing": missing, "rows": counts[order], "share": counts[order] / len(gaps)}).rename_axis(
        "pattern"
    )


def _little(frame: pd.DataFrame, types: dict[Hashable, str]) -> tuple[TestResult | None, list[str]]:
    """On the numbers, and the codes of binary and ordered columns."""
    used = [name for name, held in types.items() if held != "category"]
    table = pd.DataFrame(index=range(len(frame)))
    if not 2 <= len(used) <= MOST_IN_LITTLE or not frame[used].isna().any(axis=None):
        return None, [f"Little's test needs gaps among 2 to {MOST_IN_LITTLE} numeric, binary or ordered columns."]
    for name in used:
        codes = None if types[name] == "number" else frames.level_codes(frame[name])[0]
        table[name] = frames.numbers(frame, [name])[:, 0] if codes is None else np.where(codes < 0, np.nan, codes)
    unordered = [name for name in types if name not in used]
    notes = [f"Little's test leaves out the unordered categories {listing(unordered)}."] * bool(unordered)
    if len(table) > (most := LITTLE_WORK // len(used) ** 2):
        table = table.sample(most, random_state=0)
        notes.append(f"Little's test used a random {most:,} rows. jm.little_test takes them all.")
    try:
        with warnings.catch_warnings(action="ignore", category=FitWarning):  # its status is shown
            result = little_test(table)
    except InputError as error:
        return None, [f"Little's test was not made. {error}"]
    return result, [*notes, *result.notes]


def describe(data: Any, columns: Columns = None) -> Description:
    """Count the gaps in `columns` (default: all) by column, row and pattern, and test what goes with them."""
    given = as_frame(data)
    frame = given[select(given.columns, columns)]
    labels, frame.attrs = given.attrs.get("labels", {}), {}
    redone = ("Column types", CODE_NOTE)
    notes = [note for note in given.attrs.get("notes", ()) if not any(part in str(note) for part in redone)]
    if frame.size > frames.MAX_CELLS:
        raise InputError(f"The table has {frame.size:,} cells; the limit is {frames.MAX_CELLS:,}.")
    gaps, types = frame.isna(), dict[Hashable, str]()
    for name in frame:
        try:
            types[name] = column_type(frame[name])
        except InputError as error:
            types[name] = "mixed"
            notes.append(str(error))
    notes += code_notes(frame, types)
    table = pd.DataFrame({"type": types.values(), "gaps": gaps.sum().array, "share": gaps.mean().array}, frame.columns)
    table["distinct"] = [
        frame[name].dropna().astype(str).nunique() if held == "text" else frame[name].nunique()
        for name, held in types.items()
    ]
    table["values"] = [_values(frame[name], held) for name, held in types.items()]
    if any(name in labels for name in frame):
        table["label"] = [labels.get(name, "") for name in frame]
    many = (table["type"] != "number") & (table["distinct"] > MAX_LEVELS)
    tested = {name: held for name, held in types.items() if held in MODELLED and not many[name]}
    partial = gaps.loc[:, (gaps.any() & ~gaps.all()).to_numpy()]
    if max(len(tested), partial.shape[1]) > MOST_TESTED:
        notes.append(f"With over {MOST_TESTED} columns, predictors of the gaps are not tested. Choose some `columns`.")
        partial = partial.iloc[:, :0]
    little, remarks = _little(frame, tested) if gaps.any(axis=None) else (None, [])
    return Description(
        columns=table.rename_axis("column"),
        rows=gaps.sum(axis=1).rename("gaps"),
        patterns=_patterns(gaps),
        predictors=missingness.predictors(frame, partial, tested),
        little=little,
        notes=(*notes, *remarks),
        _gaps=gaps,
    )
