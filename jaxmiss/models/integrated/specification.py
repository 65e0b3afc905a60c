"""A nonlinear mixed model as the user states it: the formula, the curve, and each parameter's covariates."""

import hashlib
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_between, check_choice, listing, suggestion
from jaxmiss.kernels.integrated.curves import CURVES, Curve
from jaxmiss.models.integrated.problem import MAX_EFFECTS
from jaxmiss.tables.formula.arguments import arguments
from jaxmiss.tables.formula.lifting import lift
from jaxmiss.tables.formula.model_frame import Formula
from jaxmiss.tables.frames import LARGEST, select

EXAMPLE = "'conc ~ one_compartment(dose, time) + (ka + cl | id)'"
MAX_PARAMETERS = 30


def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", text.strip()))


class Specification(NamedTuple):
    text: str
    response: str
    curve: Curve
    inputs: list[str]  # the expressions that the curve takes
    logged: tuple[bool, ...]
    covariates: list[str]  # for each parameter, the right side of a formula
    factors: tuple[str, ...]  # the columns that name the groups
    terms: list[tuple[int, ...]]  # each random term's parameters
    start: np.ndarray | None

    def linear(self, frame: pd.DataFrame) -> str:
        """A linear formula that reads the same columns."""
        sides = [Formula(f"{self.response} ~ {text}", frame) for text in self.covariates]
        parts = ["1", *(f"`{name}`" for side in sides for name in side.covariates)]
        parts += [f"offset({text})" for text in self.inputs if not is_number(text)]
        parts += ["(1 | " + ":".join(f"`{name}`" for name in self.factors) + ")"] * bool(self.terms)
        return f"{self.response} ~ {' + '.join(parts)}"

    @property
    def labels(self) -> list[str]:
        return [f"log({name})" if log else name for name, log in zip(self.curve.parameters, self.logged, strict=True)]


@dataclass(frozen=True)
class _ByName:
    """The user's function, with its last arguments passed by name, so that others keep their defaults."""

    function: Callable[..., Any]
    names: tuple[str, ...]

    def __call__(self, *values: Any) -> Any:
        cut = len(values) - len(self.names)
        return 1.0 * self.function(*values[:cut], **dict(zip(self.names, values[cut:], strict=True)))


def users_curve(function: Any, count: int, started: Any) -> Curve:
    """The curve whose first `count` arguments are inputs. One with a default is a parameter only if `started`."""
    if not callable(function):
        raise InputError(f"mean must be a function, not {function!r}. Name a built-in curve in the formula: {EXAMPLE}.")
    try:
        given = list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin that does not name its arguments
        given = []
    names = tuple(a.name for a in given[count:] if a.default is a.empty or a.name in started)
    if any(a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in given) or not 0 < len(names) <= MAX_PARAMETERS:
        raise InputError(
            f"mean must take the formula's {count} input(s), and then from 1 to {MAX_PARAMETERS} parameters by name, "
            "as in def emax(dose, e0, emax, ed50)."
        )
    wrapped = _ByName(function, names)
    try:
        # A new lambda defeats JAX's cache of traces, which would miss a change in a global that the function reads.
        traced = jax.make_jaxpr(lambda *values: wrapped(*values))(*np.ones(count + len(names)))
    except Exception as error:  # whatever the user's code raises
        raise InputError(
            "JAX cannot trace `mean` on single numbers. Write it with jax.numpy, and with jnp.where in place of `if`. "
            f"The cause: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
        ) from error
    if [a.shape for a in traced.out_avals] != [()]:
        raise InputError("mean must return one number for one row's inputs and parameters.")
    digest = hashlib.sha256(b"".join([str(traced).encode(), *(np.asarray(c).tobytes() for c in traced.consts)]))
    return Curve(digest.hexdigest(), wrapped, tuple(a.name for a in given[:count]), names)


def _start(curve: Curve, logged: tuple[bool, ...], start: Mapping[str, Any]) -> np.ndarray | None:
    if not start and curve.guess is not None:
        return None
    for name in start:
        check_choice("parameter in start", name, curve.parameters)
    if absent := [name for name in curve.parameters if name not in start]:
        raise InputError(f"start lacks {listing(absent)}. Give rough values, as in start={{{absent[0]!r}: 1.0}}.")
    lowest = np.where(logged, 0.0, -LARGEST)
    pairs = zip(curve.parameters, lowest, strict=True)
    return np.array([check_between(f"The start of {name!r}", start[name], low, LARGEST) for name, low in pairs])


def specify(formula: Any, mean: Any, start: Any, covariates: Any, log: Any) -> Specification:
    if not isinstance(formula, str):
        raise InputError(f"The formula comes first, as text such as {EXAMPLE}, not {type(formula).__name__}.")
    for what, given, example in (
        ("start", start, "{'cl': 2.5}"),
        ("covariates", covariates, "{'cl': 'log(wt) + sex'}"),
    ):
        if not (given is None or isinstance(given, Mapping)):
            raise InputError(f"{what} must be a dict such as {example}, not {given!r}.")
    lifted, start, covariates = lift(formula), start or {}, covariates or {}
    call = re.fullmatch(r"(\w+)\s*\((.*)\)", lifted.fixed, re.DOTALL)
    inputs = arguments(call[2]) if call else []
    if not call or not inputs or lifted.offsets or lifted.repeated:
        raise InputError(f"The formula must hold one curve and its random effects, as in {EXAMPLE}. See `covariates`.")
    if mean is None and call[1] not in CURVES:
        raise InputError(f"Unknown curve {call[1]!r}. {suggestion(call[1], CURVES)} Pass your own function as `mean`.")
    curve = CURVES[call[1]] if mean is None else users_curve(mean, len(inputs), start)
    if len(inputs) != len(curve.inputs):
        raise InputError(f"{call[1]} takes {listing(curve.inputs)}, but the formula gives it {len(inputs)} input(s).")
    if not (log is None or isinstance(log, Collection)):
        raise InputError(f"log must name parameters among {listing(curve.parameters)}, not {log!r}.")
    chosen = curve.positive if log is None else select(curve.parameters, log, "parameter") if len(log) else ()
    logged, terms = tuple(name in chosen for name in curve.parameters), list[tuple[int, ...]]()
    for name, text in covariates.items():
        check_choice("parameter in covariates", name, curve.parameters)
        if not isinstance(text, str) or "~" in text:
            raise InputError(f"The covariates of {name!r} must be text such as 'log(wt) + sex', not {text!r}.")
    for term in lifted.random:
        names = select(curve.parameters, [name.strip() for name in term.effects.split("+")], "parameter")
        own = tuple(sorted(map(curve.parameters.index, names)))
        terms += [own] if term.correlated else [(j,) for j in own]
    effects, groupings = [j for term in terms for j in term], {term.factors for term in lifted.random}
    if len(groupings) > 1:
        raise InputError(f"A nonlinear model has one grouping, not {listing(sorted(map(':'.join, groupings)))}.")
    if len(set(effects)) < len(effects) or len(effects) > MAX_EFFECTS:
        raise InputError(f"Give each parameter at most one random effect, and at most {MAX_EFFECTS} in all.")
    sides, factors = [covariates.get(name, "1") for name in curve.parameters], next(iter(groupings), ())
    values = _start(curve, logged, start)
    return Specification(formula, lifted.response, curve, inputs, logged, sides, factors, sorted(terms), values)
