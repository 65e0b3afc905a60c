"""The package's error and warning, and the argument checks that raise the error."""

import difflib
import inspect
import numbers
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

PACKAGE = str(Path(__file__).parent)


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class FitWarning(UserWarning):
    """A fit whose status is ``unreliable``, ``not_converged`` or ``not_identified``."""


def warn(message: str) -> None:
    """Issue a `FitWarning` at the user's own line."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def counted(count: Any, one: str, several: str | None = None) -> str:
    """The count, and the words that agree with it. `several` is by default `one` with an s."""
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def listing(names: Iterable[Any], most: int = 12) -> str:
    """Quoted names for a message, cut after `most`."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def agreeing(names: Iterable[Any], one: str = "has", several: str = "have") -> str:
    """A `listing`, and the verb that agrees with it."""
    names = list(names)
    return f"{listing(names)} {one if len(names) == 1 else several}"


def suggestion(value: Any, choices: Iterable[Any]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them all."""
    choices = list(choices)
    folded = {str(choice).casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(value).casefold()[:200], folded, n=1)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"Choose from {listing(choices, 20)}."


def check_choice(what: str, value: Any, choices: Iterable[Any]) -> None:
    """Refuse a value that is not one of `choices`."""
    choices = list(choices)
    if not any(isinstance(value == choice, bool | np.bool_) and value == choice for choice in choices):
        raise InputError(f"Unknown {what} {value!r}. {suggestion(value, choices)}")


def check_flag(name: str, value: Any) -> bool:
    """Return `value` if it is true or false. Text such as "no" would otherwise count as true."""
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise InputError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_integer(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` if it is a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return int(value)


def check_between(name: str, value: Any, low: float, high: float) -> float:
    """Return `value` if it is a number strictly between `low` and `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low < float(value) < high:
        raise InputError(f"{name} must be a number above {low:g} and below {high:g}, not {value!r}.")
    return float(value)


def check_seed(seed: Any) -> int:
    """Return `seed` if it can seed a JAX key."""
    return check_integer("seed", seed, 0, 2**63 - 1)
