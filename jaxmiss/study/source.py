"""What a data model hands to a study, and the settings that several data models share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from jaxmiss.errors import InputError
from jaxmiss.study import schema
from jaxmiss.study.method import Targets


class Source(NamedTuple):
    """A data model with its settings filled in."""

    generate: Callable[[Array, Any], Array]  # (key, parameters) -> (n, p); equal ones share compiled code
    parameters: Any
    n: int
    columns: list[str]
    moments: tuple[np.ndarray, np.ndarray] | None  # the true mean and covariance, if they are known
    truth: dict[str, float]  # stated by the user
    values: dict[str, Any]  # what the random streams depend on
    resolved: dict[str, Any]  # the section with its defaults, for the record
    fingerprint: str = ""
    beta: np.ndarray | None = None  # of the logistic model
    binary: tuple[int, ...] = ()  # columns that are known to be 0 or 1
    table: np.ndarray | None = None
    targets: Targets | None = None  # of a data model with terms of its own, whose values are in `truth`


def column_names(given: list[str] | None, p: int) -> list[str]:
    if p > schema.MAX_COLUMNS:
        raise InputError(f"The data have {p} columns; a study's limit is {schema.MAX_COLUMNS}.")
    if given is not None and (len(given) != p or len(set(given)) != p):
        raise InputError(f"data.columns must hold {p} different names, one for each column, not {given!r}.")
    return given or [f"x{j + 1}" for j in range(p)]


def decaying(p: int, rho: float) -> list[list[float]]:
    """The correlations of an AR(1)."""
    return (rho ** np.abs(np.subtract.outer(range(p), range(p)))).tolist()


def covariance(p: int, sd: float | list[float], given: float | list[list[float]]) -> np.ndarray:
    """The covariance of p columns from a config's data.sd and data.correlation."""
    if isinstance(sd, list) and len(sd) != p:
        raise InputError(f"data.sd has {len(sd)} values but there are {p} columns. Give one, or one per column.")
    if isinstance(given, list) and (len(given) != p or any(len(row) != p for row in given)):
        raise InputError(f"data.correlation must be one number or a {p} x {p} matrix, to match the columns.")
    correlation = np.array(given) if isinstance(given, list) else np.where(np.eye(p), 1.0, given)
    if np.abs(correlation - correlation.T).max() > 1e-12 or np.abs(np.diagonal(correlation) - 1).max() > 1e-12:
        raise InputError("data.correlation must be symmetric, with ones on its diagonal.")
    if np.linalg.eigvalsh(correlation)[0] < 1e-7:
        hint = "Weaken it." if isinstance(given, list) else f"Choose one above {-1 / (p - 1):.3g} and below 1."
        raise InputError(f"No {p} columns can have data.correlation = {given}: it is not positive definite. {hint}")
    return correlation * np.outer(np.broadcast_to(sd, p), np.broadcast_to(sd, p))
