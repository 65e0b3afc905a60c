"""The package's error and warning, and the argument checks that raise the error."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Input that cannot be used. The message names the cause and the remedy."""


class FitWarning(UserWarning):
    """A fit whose status is ``unreliable``, ``not_converged`` or ``not_identified``."""


def listing(names: Iterable[Any], most: int = 12) -> str:
    """Quoted names for a message, cut after `most`."""
    shown = [repr(name) for name in names]
    rest = f" and {len(shown) - most} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def suggestion(value: Any, choices: Iterable[Any]) -> str:
    """A sentence that offers the nearest of `choices`, or lists them all."""
    choices = list(choices)
    folded = {str(choice).casefold(): choice for choice in choices}
    close = difflib.get_close_matches(str(value).casefold()[:200], folded, n=1)
    return f"Did you mean {folded[close[0]]!r}?" if close else f"Choose from {listing(choices, 20)}."


def check_choice(what: str, value: Any, choices: Iterable[Any]) -> None:
    """Refuse a value that is not one of `choices`."""
    choices = list(choices)
    if not any(type(value == choice) is bool and value == choice for choice in choices):
        raise InputError(f"Unknown {what} {value!r}. {suggestion(value, choices)}")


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
