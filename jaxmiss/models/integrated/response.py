"""A generalised linear mixed model's response: successes out of trials, or counts."""

import re
from copy import copy
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice
from jaxmiss.models.mixed.dataset import row_weights
from jaxmiss.models.regression.response import encode_response
from jaxmiss.tables.formula.arguments import arguments
from jaxmiss.tables.formula.grouped import GroupedFormula, grouped_formula
from jaxmiss.tables.formula.model_frame import Formula

LARGEST_COUNT = 1e9


class Response(NamedTuple):
    """For every row given."""

    formula: GroupedFormula
    y: np.ndarray  # NaN where it is missing
    trials: np.ndarray | None
    weights: Any
    event: Any = None


def _whole(values: np.ndarray, frame: pd.DataFrame, what: str, hint: str = "") -> np.ndarray:
    near = np.round(values)
    if (bad := (np.abs(values - near) > 1e-6) | (near < 0) | (near > LARGEST_COUNT)).any():
        row = frame.index[bad][:1].tolist()[0]
        raise InputError(
            f"{what} must be whole numbers from 0 to a billion, but row {row!r} has {values[bad][0]:g}.{hint}"
        )
    return near


def _numbers(formula: Formula, frame: pd.DataFrame) -> np.ndarray:
    try:
        return encode_response(formula, frame, True, None)[0]
    except InputError as error:
        raise InputError(str(error).replace("jm.logistic", "family='binomial', without trials,")) from None


def _successes(shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A rounded share stands for the one count that rounds to it."""
    counts, seen = shares * sizes, shares[~np.isnan(shares)]
    unit = next((10.0**-digits for digits in range(2, 7) if np.abs(seen.round(digits) - seen).max() < 1e-12), 1e-6)
    exact = np.abs(counts - counts.round()) <= np.where(sizes * unit < 1, sizes * unit / 2, 0) + 1e-6
    if (bad := ~exact & ~np.isnan(counts)).any():
        raise InputError(
            f"A share of {shares[bad][0]:g} in {sizes[bad][0]:g} trials is not one whole number of successes. "
            "Write the response as cbind(successes, failures)."
        )
    return counts.round()


def _given_trials(trials: Any, frame: pd.DataFrame) -> np.ndarray:
    if isinstance(trials, str):
        check_choice("trials column", trials, frame.columns)
    try:
        return row_weights(
            np.full(len(frame), trials) if isinstance(trials, int | float | np.number) else trials, frame
        )
    except InputError as error:
        raise InputError(re.sub(r"\bweights?\b", "trials", str(error))) from None


def _out_of(formula: GroupedFormula, y: np.ndarray, trials: np.ndarray, frame: pd.DataFrame, weights: Any) -> Response:
    y, trials = (
        _whole(y, frame, "The successes", " For a share, give the trials as `weights`."),
        _whole(trials, frame, "The trials"),
    )
    if (over := y > trials).any():
        row = frame.index[over][:1].tolist()[0]
        raise InputError(f"Row {row!r} has {y[over][0]:g} successes out of {trials[over][0]:g} trials.")
    y = np.where(trials > 0, y, np.nan)
    if not (y > 0).any() or not (y < trials).any():
        raise InputError("The response needs both successes and failures.")
    return Response(formula, y, trials, weights)


def _pair(text: Any) -> tuple[str, str] | None:
    """If the response is cbind(successes, failures): a formula for the successes, and the model's for the trials."""
    pair = re.match(r"\s*cbind\s*\(([^~]*)\)\s*~(.*)", text, re.DOTALL) if isinstance(text, str) else None
    if pair and len(sides := arguments(pair[1])) != 2:
        raise InputError("Write the response as cbind(successes, failures).")
    return (f"I({sides[0]}) ~ 1", f"I(({sides[0]}) + ({sides[1]})) ~ {pair[2]}") if pair else None


def linear_form(text: str) -> str:
    """A linear model's formula that reads the same columns."""
    return pair[1] if (pair := _pair(text)) else text


def _refuse_ratio(text: Any) -> None:
    """In a formula, a slash nests terms."""
    if isinstance(text, str) and (ratio := re.match(r"\s*([\w.]+)\s*/\s*([\w.]+)\s*~", text)):
        a, b = ratio.groups()
        raise InputError(
            f"For successes out of trials, write the response as cbind({a}, {b} - {a}), or as {a} with "
            f"trials={b!r}. For a rate, write {a} ~ ... + offset(log({b})) with family='poisson'."
        )


def read_response(text: Any, frame: pd.DataFrame, binomial: bool, trials: Any, weights: Any, event: Any) -> Response:
    _refuse_ratio(text)
    pair = _pair(text)
    if not binomial and (pair or trials is not None or event is not None):
        raise InputError("cbind, trials and event are for family='binomial'.")
    if event is not None and (pair or trials is not None):
        raise InputError("event is for a response with two values, not for successes out of trials.")
    if pair:
        if trials is not None:
            raise InputError("Write the response as cbind(successes, failures), or give trials, but not both.")
        formula = copy(grouped_formula(pair[1], frame))
        formula.text, successes = text, _numbers(Formula(pair[0], frame), frame)
        return _out_of(formula, successes, _numbers(formula.fixed, frame), frame, weights)
    formula = grouped_formula(text, frame)
    name = f"The response {formula.fixed.response_text!r}"
    if trials is not None:
        return _out_of(formula, _numbers(formula.fixed, frame), _given_trials(trials, frame), frame, weights)
    if not binomial:
        y = _whole(_numbers(formula.fixed, frame), frame, f"{name} holds counts, which", " For a rate, use an offset.")
        if not (y > 0).any():
            raise InputError(f"{name} is zero in every row.")
        return Response(formula, y, None, weights)
    if all(pd.api.types.is_numeric_dtype(frame[column]) for column in formula.fixed.response.columns):
        y = _numbers(formula.fixed, frame)
        share, many = np.nanmin(y) >= 0 and np.nanmax(y) <= 1 and (y % 1 > 0).any(), len(np.unique(y[~np.isnan(y)])) > 2
        if share and event is None:
            if weights is None:
                raise InputError(f"{name} holds shares. Give each row's number of trials as `weights`.")
            sizes = row_weights(weights, frame)
            return _out_of(formula, _successes(y, sizes), sizes, frame, None)
        if many and event is not None:
            raise InputError(f"{name} has more than two values, so `event` cannot choose one.")
        if many:
            raise InputError(
                f"{name} has more than two values. For successes out of trials, write cbind(successes, failures) or "
                "give `trials`. For counts, choose family='poisson' or 'negative_binomial'."
            )
    y, event = encode_response(formula.fixed, frame, False, event)
    return Response(formula, y, None, weights, event)
