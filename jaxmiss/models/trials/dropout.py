"""``jm.dropout``: who is in which arm, and when they left."""

from typing import Any

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, counted, listing
from jaxmiss.models.trials.grid import Grid, as_typed
from jaxmiss.tables import frames

MAX_ARMS = 20


def arms_of(grid: Grid, arm: str) -> tuple[pd.Index, np.ndarray]:
    """The arms, and each subject's place among them."""
    codes, values, constant = grid.column(arm)
    used, arm_of = np.unique(codes[0], return_inverse=True)
    arms = pd.Index(np.asarray(values, object)[used].tolist(), name=arm)
    if not constant or not 2 <= len(used) <= MAX_ARMS:
        cause = f"{arm!r} has {counted(len(used), 'value')}" if constant else grid.changes(arm)
        raise InputError(f"{cause}. It must give each subject's randomised arm, out of 2 to {MAX_ARMS}.")
    if (alike := pd.Index(map(as_typed, arms)).duplicated(keep=False)).any():
        raise InputError(f"{arm!r} spells an arm in several ways: {listing(arms[alike])}. Choose one.")
    return arms, arm_of


def counts(grid: Grid, arms: pd.Index, arm_of: np.ndarray) -> pd.DataFrame:
    member, gone = 1 * (arm_of == np.arange(len(arms))[:, None]), np.arange(len(grid.visits))[:, None] >= grid.dropout
    flags = {"subjects": np.ones_like(gone), "observed": grid.seen, "intermittent": ~grid.seen & ~gone}
    columns = {name: (member @ flag.T).ravel() for name, flag in (flags | {"dropped_out": gone}).items()}
    table = pd.DataFrame(columns, pd.MultiIndex.from_product([arms, grid.visits]))
    return table.assign(share_dropped_out=table["dropped_out"] / table["subjects"])


def dropout(data: Any, outcome: str, subject: str, visit: str, arm: str) -> pd.DataFrame:
    """How many subjects of each arm have an outcome at each visit, have an intermittent gap, or have dropped out.

    `data` has a row per subject and visit, and a missed visit needs none.
    """
    frame = frames.with_text_names(data)
    frames.select(frame.columns, [outcome, subject, visit, arm])
    grid = Grid(frame, np.where(frame[outcome].isna(), np.nan, 0.0), [subject], visit, [arm])
    if len(grid.left_out):
        raise InputError(f"Subjects {listing(grid.left_out, 5)} have no {arm!r}. Fill it in, or remove their rows.")
    return counts(grid, *arms_of(grid, arm))
