"""Refusing a file that would be read without an error, but wrongly. Each table is indexed by line number."""

import re

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, listing
from jaxmiss.tables.cells import MISSING_MARKS, is_number

TOTAL_LABELS = ("total", "totals", "grand total", "sum", "mean", "average", "合計", "合计", "总计")
SAMPLE_ROWS = 500


def refuse_total(frame: pd.DataFrame) -> None:
    """A spreadsheet's row of totals would pass for one more, very large, observation."""
    numbers, words = frame.select_dtypes("number"), frame.select_dtypes(exclude="number")
    labelled = [column.index[column.str.lower().str.rstrip(":").isin(TOTAL_LABELS)] for _, column in words.items()]
    named = [lines[0] for lines in labelled if len(lines) == 1]
    for line in [*named, frame.index[-1]]:
        row, others = numbers.loc[line].dropna(), numbers.drop(line)
        sums, means = (np.isclose(row, figure[row.index], rtol=1e-3) for figure in (others.sum(), others.mean()))
        unnamed_total = len(frame) > 5 and len(row) > 1 and row.max() > 1 and sums.all()
        if unnamed_total or (line in named and len(row) and (sums | means).mean() >= 0.5):
            raise InputError(f"Line {line} looks like a row of totals, not an observation. Remove it.")


def _shape(cell: str) -> str:
    return re.sub("[0-9]+", "0", cell)


def refuse_header_as_data(cells: pd.DataFrame, line: int) -> None:
    """Under a title as wide as the table, the header of a file of text would pass for its first row.

    It is a row of different words, each unlike all below it, where those repeat.
    """
    first = cells.iloc[0]
    if len(cells) < 4 or not first.is_unique or any(is_number(c) or c.lower() in MISSING_MARKS for c in first):
        return
    below = [column[1:SAMPLE_ROWS].map(_shape).value_counts() for _, column in cells.items()]
    if any(_shape(cell) in counts for cell, counts in zip(first, below, strict=True)):
        return
    repeats = any(4 * (counts == 1).sum() <= counts.sum() + 1 for counts in below)
    if repeats and not (cells.iloc[1:] == first.tolist()).any(axis=None):
        raise InputError(
            f"Line {first.name} ({listing(first, 4)}) looks like the header, and line {line} like a title. If so, give "
            f"skip={line}; if it holds units, remove it; if it is data, give skip={line - 1}."
        )


def refuse_data_as_header(cells: pd.DataFrame, line: int) -> None:
    """Without a header, the first row would be lost. Its numbers stand beside text like that below it."""
    words = [name for name in cells if not is_number(name)]
    if len(words) < cells.shape[1] and any(_shape(name) in map(_shape, cells[name][:SAMPLE_ROWS]) for name in words):
        raise InputError(
            f"Line {line} looks like data, so there is no header. Add a row of names; or if it is one, give "
            f"skip={line - 1}."
        )


def refuse_spaced(cells: pd.DataFrame) -> None:
    """Numbers separated by spaces would pass for one column of text."""
    if cells.shape[1] == 1 and (width := len(cells.columns[0].split())) > 1:
        rows = [cell.split() for cell in cells.iloc[:SAMPLE_ROWS, 0]]
        if all(len(row) == width for row in rows) and any(map(is_number, rows[0])):
            raise InputError("Its fields seem to be separated by spaces. If so, give ' ' as `separator`.")


def refuse_footnote(cells: pd.DataFrame) -> None:
    """A sentence below a column of labels would pass for one more observation, with every value missing."""
    alone = (cells.iloc[:, 1:] == "").to_numpy(bool).all(1)
    end = len(cells) - np.argmin(alone[::-1])
    prose = cells.iloc[:, 0].str.contains("[ :*\N{FULLWIDTH COLON}※]").to_numpy(bool)
    if prose[end:].any() and not prose[:end].any():
        raise InputError(f"Line {cells.index[prose][0]} looks like a footnote, not an observation. Remove it.")
