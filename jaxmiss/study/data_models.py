"""Where a study's complete data come from: a built-in model, a table to resample, or a user's function."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.study import schema
from jaxmiss.study.config import plain
from jaxmiss.study.families.contaminated import contaminated
from jaxmiss.study.families.generalised import generalised
from jaxmiss.study.families.logistic import logistic
from jaxmiss.study.families.longitudinal import longitudinal
from jaxmiss.study.families.nonlinear import nonlinear
from jaxmiss.study.families.normal import normal
from jaxmiss.study.families.regression import regression
from jaxmiss.study.schema import parse
from jaxmiss.study.source import Source, column_names
from jaxmiss.study.user_code import Traced, describe, name_of
from jaxmiss.tables.frames import as_frame, kind, numbers, select
from jaxmiss.tables.read import read_table

MODELS: dict[str, Callable[[dict[str, Any]], Source]] = {
    build.__name__: build
    for build in (normal, logistic, longitudinal, contaminated, regression, generalised, nonlinear)
}
Tables = dict[str, tuple[np.ndarray, list[str], str]]  # by their settings: the values, columns and a hash


@dataclass(frozen=True)
class _Resample:
    n: int

    def __call__(self, key: Array, table: Array) -> Array:
        return table[(jax.random.uniform(key, (self.n,)) * len(table)).astype(int)]


class Sources:
    """Builds each scenario's `Source`, reading a table or tracing a function only once per study."""

    def __init__(self, folder: Path, tables: Tables) -> None:
        self._folder, self.tables = folder, tables
        self._on_device: dict[str, Array] = {}
        self._functions: dict[str, Traced] = {}

    def build(self, values: dict[str, Any]) -> Source:
        model = values.get("model", "normal")
        if callable(model):
            return self._function(parse(schema.FunctionData, values, "data."))
        builders = MODELS | {"table": self._table}
        check_choice("data.model", model, builders)
        return builders[model](values | {"model": model})

    def _load(self, section: schema.TableData) -> tuple[np.ndarray, list[str], str]:
        if (section.path is None) == (section.frame is None):
            raise InputError("A table needs data.path (a CSV file) or, from Python, data.frame, and not both.")
        if section.path is None:
            frame = as_frame(section.frame).rename(columns=str).dropna(how="all")
        else:
            options = section.model_dump(include={"separator", "decimal", "encoding", "skip", "text"})
            frame = read_table(self._folder / section.path, **options)
        usable = section.columns or [name for name in frame if kind(frame[name]) == "number"]
        if not usable:
            raise InputError(f"The table has no numeric column among {listing(frame.columns)}.")
        names = select(frame.columns, usable)
        table = np.ascontiguousarray(numbers(frame, names))
        columns = column_names([str(name) for name in names], len(names))
        if gaps := [name for name, column in zip(names, table.T, strict=True) if np.isnan(column).any()]:
            raise InputError(
                f"The table must be complete, since it is the truth, but {listing(gaps)} have gaps. "
                "Drop those rows, or leave the columns out of data.columns."
            )
        if constant := [name for name, column in zip(names, table.T, strict=True) if np.ptp(column) == 0]:
            raise InputError(f"Columns {listing(constant)} of the table are constant. Leave them out of data.columns.")
        return table, columns, hashlib.sha256(table.tobytes()).hexdigest()

    def _table(self, values: dict[str, Any]) -> Source:
        section = parse(schema.TableData, values, "data.")
        name = repr(section.model_dump(exclude={"n", "frame", "truth"}))
        if name not in self._on_device:
            self.tables[name] = self.tables.get(name) or self._load(section)
            self._on_device[name] = jax.device_put(self.tables[name][0])
        on_device, (table, columns, digest) = self._on_device[name], self.tables[name]
        n = section.n or len(table)
        # The table is the population, so its covariance has divisor N.
        moments = table.mean(0), np.atleast_2d(np.cov(table.T, bias=True))
        path = section.path and str((self._folder / section.path).resolve())
        resolved = section.model_dump(exclude={"frame"}) | {"path": path, "n": n, "columns": columns}
        binary = tuple(np.flatnonzero(np.isin(table, (0, 1)).all(0)).tolist())
        identity = {"model": "table", "n": n, "table": digest}
        return Source(
            _Resample(n), on_device, n, columns, moments, section.truth, identity, resolved, binary=binary, table=table
        )

    def _function(self, section: schema.FunctionData) -> Source:
        settings, name = section.model_extra or {}, name_of(section.model)
        # Floats are traced, so that a grid over them compiles once.
        traced = {key: np.array(value) for key, value in settings.items() if _is_float(value)}
        fixed = {key: value for key, value in settings.items() if key not in traced}
        signature = repr((section.n, describe(fixed), {key: value.shape for key, value in traced.items()}))
        if signature not in self._functions:

            def generate(key: Array, parameters: dict[str, Array]) -> Array:
                x = jnp.asarray(section.model(key, section.n, **parameters, **fixed), float)
                # The truth is that of complete data, so a replicate that is not finite fails for every method.
                return jnp.where(jnp.isfinite(x).all(), x, jnp.nan)

            self._functions[signature] = Traced(name, generate, traced)
        function = self._functions[signature]
        if len(function.output.shape) != 2 or function.output.shape[0] != section.n:
            raise InputError(
                f"The function {name!r} must return an array of shape (n, p), not {function.output.shape}."
            )
        columns = column_names(section.columns, function.output.shape[1])
        try:
            stated = plain(section.truth(**settings) if callable(section.truth) else section.truth)
        except TypeError as error:
            raise InputError(f"data.truth must be a function of the settings {listing(settings)}: {error}.") from error
        truth = parse(schema.Data, {"model": name, "truth": stated}, "data.").truth
        identity = {"model": "function", "n": section.n} | describe(settings)
        resolved = identity | {"function": name, "columns": columns, "truth": truth}
        return Source(function, traced, section.n, columns, None, truth, identity, resolved, function.fingerprint)


def _is_float(value: Any) -> bool:
    """Whether a setting is a float, or an array or nested list of numbers with floats among them."""
    try:
        return np.asarray(value).dtype.kind == "f"
    except ValueError:
        return False
