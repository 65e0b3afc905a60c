"""A missingness mechanism by name, checked and turned into the amputation kernel's arrays."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmiss.errors import InputError, check_between, check_choice, listing
from jaxmiss.kernels.missing.ampute import MECHANISMS, driver_weights
from jaxmiss.tables.frames import Columns, select

MAX_STRENGTH = 100


class Mechanism(NamedTuple):
    rate: np.ndarray  # () or (q,)
    columns: np.ndarray  # (q,)
    weights: np.ndarray | None  # (q, p)
    strength: np.ndarray


def _rates(rate: Any, q: int, monotone: bool) -> np.ndarray:
    rates = np.asarray(rate, object)
    numeric = all(isinstance(r, int | float | np.number) and not isinstance(r, bool) for r in rates.flat)
    if not numeric or rates.shape not in ((), (q,)):
        raise InputError(f"rate must be one number, or one for each of the {q} amputed columns, not {rate!r}.")
    rates = rates.astype(float)
    if not ((rates >= 0) & (rates < 1)).all():
        raise InputError(f"rate is a share, at least 0 and below 1 (write 30% as 0.3), not {rate!r}.")
    if monotone and (np.diff(np.atleast_1d(rates)) < 0).any():
        raise InputError(f"Under dropout nobody returns, so rate cannot fall from column to column: {rate!r}.")
    return rates


def plan(
    names: list[Hashable],
    mechanism: str,
    rate: Any,
    columns: Columns,
    drivers: Columns,
    strength: float,
    monotone: bool = False,
) -> Mechanism:
    """Check a mechanism for a table with the columns `names`."""
    check_choice("mechanism", mechanism, MECHANISMS)
    check_between("strength", strength, -MAX_STRENGTH, MAX_STRENGTH)
    keeps_drivers = mechanism in ("mar", "dropout")
    driving = None if drivers is None else select(names, drivers, "driver")
    if columns is None and keeps_drivers:
        amputed = [name for name in names if name not in (driving or names[:1])]
    else:
        amputed = select(names, columns)
    if not amputed or (mechanism == "mar" and len(amputed) == len(names)):
        raise InputError(f"{mechanism!r} needs a column to ampute and another that stays observed to drive its gaps.")
    if keeps_drivers and (both := [name for name in driving or [] if name in amputed]):
        raise InputError(
            f"Under {mechanism!r} the drivers must stay observed, but {listing(both)} would be amputed too. "
            "Change `drivers` or `columns`, or use 'ni'."
        )
    positions = [names.index(name) for name in amputed]
    weights = driver_weights(mechanism, len(names), positions, [names.index(d) for d in driving] if driving else None)
    if isinstance(drivers, Mapping):
        for name, weight in drivers.items():
            weights[:, names.index(name)] *= check_between(f"The weight of {name!r}", weight, -1e6, 1e6)
    if mechanism == "ni" and not weights.any(1).all():
        raise InputError("Under 'ni' each amputed column needs a driver other than itself.")
    rates = _rates(rate, len(amputed), monotone or mechanism == "dropout")
    return Mechanism(
        rates,
        np.array(positions, np.int32),
        None if mechanism == "mcar" else weights,
        np.array(float(strength)),
    )
