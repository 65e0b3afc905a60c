"""A nonlinear mixed model bound to its data: checked, and arranged for the kernels."""

import itertools
from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from jax import Array, lax

from jaxmiss.batch.effort import call
from jaxmiss.errors import InputError
from jaxmiss.kernels.integrated.nlmm import ERRORS, NLMM, Rows, prepare
from jaxmiss.kernels.numerics.quadrature import hermite_rule
from jaxmiss.models.hypotheses import Hypotheses
from jaxmiss.models.integrated.problem import Arranged, Problem
from jaxmiss.models.integrated.specification import Specification, is_number
from jaxmiss.models.integrated.stacks import stack
from jaxmiss.models.mixed.conditioning import Basis, orthonormal
from jaxmiss.models.mixed.dataset import Dataset, Encoded
from jaxmiss.models.mixed.layout import Arrays
from jaxmiss.models.regression.response import encode_response
from jaxmiss.tables.formula.design import evaluate
from jaxmiss.tables.formula.grouped import grouped_formula
from jaxmiss.tables.formula.model_frame import Binder, Formula, bind
from jaxmiss.tables.frames import repeat_last

MOST_POINTS = 4096  # of an average over the population


def block_diagonal(blocks: list[np.ndarray]) -> np.ndarray:
    return np.block(
        [[a if i == j else np.zeros((len(a), b.shape[1])) for j, b in enumerate(blocks)] for i, a in enumerate(blocks)]
    )


def _term(label: str, name: str) -> str:
    return label if name == "Intercept" else f"{label}:{name}"


class CurveData(Dataset):
    """Its fixed columns are those of each parameter in turn, and its offset is the curve's inputs."""

    def __init__(self, stated: Specification, frame: pd.DataFrame, weights: Any) -> None:
        sides = [Formula(f"{stated.response} ~ {text}", frame) for text in stated.covariates]
        formula = copy(grouped_formula(stated.linear(frame), frame))  # it chooses the rows and codes the columns
        formula.text = stated.text
        super().__init__(formula, frame, encode_response(formula.fixed, frame, True, None)[0], weights)
        binder = Binder(self.coder, self.values, self.frame.dtypes)
        self.inputs = [
            float(text) if is_number(text) else binder.bind(formula.offsets[text], text, outermost=False)
            for text in stated.inputs
        ]
        self.parameters, self.state = [(side, *bind(side, binder)) for side in sides], binder.state
        self.columns = [
            column._replace(name=_term(label, column.name), term=_term(label, column.term))
            for label, (_, _, columns) in zip(stated.labels, self.parameters, strict=True)
            for column in columns
        ]
        self.terms = [self.terms[0]._replace(names=tuple(stated.labels[j] for j in own)) for own in stated.terms]

    def encode(self, values: dict[str, np.ndarray] | None = None, n: int = 0) -> Encoded:
        values, n = (self.values, self.n) if values is None else (values, n)
        with np.errstate(all="ignore"):
            x = np.vstack([design.matrix(values, n, self.state) for _, design, _ in self.parameters])
            inputs = np.array(
                [
                    np.full(n, node) if isinstance(node, float) else evaluate(node, values, self.state, np)
                    for node in self.inputs
                ]
            )
        return Encoded(x, [np.ones((len(term.names), n)) for term in self.terms], inputs)


@dataclass(frozen=True, eq=False)
class _Hypotheses(Hypotheses):
    """Those of each parameter's formula, side by side."""

    parts: dict[str, Hypotheses]

    @cached_property
    def _aliases(self) -> np.ndarray:
        return block_diagonal([part._aliases for part in self.parts.values()])

    def type_three(self) -> dict[str, np.ndarray]:
        tests, before = dict[str, np.ndarray](), 0
        for label, part in self.parts.items():
            sides = (0, 0), (before, len(self.keep) - before - len(part.keep))
            tests |= {f"{label}:{term}": np.pad(rows, sides) for term, rows in part.type_three().items()}
            before += len(part.keep)
        return tests

    def means(self, *_: Any, **__: Any) -> Any:
        raise InputError("A nonlinear model has no least-squares means. Use contrast(), or predict(population=True).")


@lru_cache(maxsize=16)
def _population(effects: int) -> tuple[np.ndarray, np.ndarray]:
    """Points (K, effects) and weights for a standard normal: a product grid, or whitened antithetic draws."""
    nodes = min(31, int(MOST_POINTS ** (1 / max(effects, 1)) + 1e-9))
    if nodes < 4:
        half = np.linalg.qr(np.random.default_rng(0).normal(size=(MOST_POINTS // 2, effects)))[0]
        return np.vstack([half, -half]) * np.sqrt(len(half)), np.full(MOST_POINTS, 1 / MOST_POINTS)
    rule, digits = hermite_rule(nodes), np.array(list(itertools.product(range(nodes), repeat=effects)), int)
    return rule.points[digits], np.exp((rule.log_weights - rule.points**2 / 2)[digits].sum(1))


def _average(model: NLMM, phi: Array, loadings: Array, inputs: Array, points: Array, weights: Array) -> Array:
    def add(total: Array, node: tuple[Array, Array]) -> tuple[Array, None]:
        return total + node[1] * model.mean(phi + (loadings * node[0][:, None]).sum(1), inputs), None

    return lax.scan(add, 0 * phi[0], (points, weights))[0]


def _prepare(model: NLMM, rows: Rows, values: Any) -> tuple[Array, ...]:
    rows, start = prepare(model, rows, values)
    return rows.unit, rows.noise, start, model.mean(model.local(start, rows)[0], rows.inputs)


class Nonlinear(Problem):
    data: CurveData

    def __init__(self, data: CurveData, stated: Specification, error: str) -> None:
        self.data, self.stated, self.order, encoded = data, stated, list(range(len(data.terms))), data.encode()
        cuts = np.cumsum([len(columns) for _, _, columns in data.parameters])[:-1]
        self.keeps, transforms = zip(*map(orthonormal, np.split(encoded.x, cuts)), strict=True)
        self.keep, transform = np.concatenate(self.keeps), block_diagonal(list(transforms))
        fixed, r = np.repeat(np.arange(len(transforms)), list(map(len, transforms))), len(transforms)
        self.targets, self.inputs = (fixed, list(map(np.array, stated.terms))), encoded.offset
        self.extra_names = [("var[Residual]", "var[Proportional]")[j] for j in ERRORS[error]]
        if data.n <= len(fixed):
            raise InputError(f"The model has {len(fixed)} coefficients, so it needs more rows than {data.n}.")
        x, codes = transform.T @ encoded.x[self.keep], data.terms[0].grouping.codes if data.terms else None
        self._check_doses(codes)
        stacks = stack(codes, data.n, len(x) + 4 * r)
        weight = (np.ones(data.n) if data.weight is None else data.weight)[stacks.source] * stacks.real
        columns = x[:, stacks.source]
        columns = columns[:, :1] if (columns == columns[:, :1]).all() else columns
        rows = Rows(columns, self.inputs[:, stacks.source], data.y[stacks.source], weight, stacks.owner)
        model = NLMM(
            terms=tuple(map(len, stated.terms)),
            groups=stacks.groups,
            curve=stated.curve,
            logged=stated.logged,
            fixed=tuple(fixed.tolist()),
            random=tuple(itertools.chain(*stated.terms)),
            error=error,
        )
        self.steps, noise, self.start, mean = call(_prepare, model, rows, stated.start, hasty=data.n < 5000)
        self._check_start(mean.ravel()[stacks.place], noise, error)
        self.arranged = Arranged(model, rows._replace(unit=self.steps, noise=noise), stacks)
        self.units = model.units(self.arranged.rows, np)
        self.basis = Basis(np.zeros(len(x)), transform * self.steps[fixed], self.units.effects, 1.0, 1.0)
        self._columns = x

    def _check_doses(self, codes: np.ndarray | None) -> None:
        """Dosing records, which hold the dose in one row of each subject, would give the other rows a mean of zero."""
        if self.stated.curve.guess is None or self.stated.curve.inputs != ("dose", "time"):
            return
        dosed, later = self.inputs[0] != 0, self.inputs[1] > 0
        own = np.zeros(len(dosed), int) if codes is None else codes
        counts = np.bincount(own, dosed)
        if not (dosed & later).any() or (counts.max() == 1 and (np.bincount(own)[counts > 0] > 2).all()):
            dose, time = self.stated.inputs
            raise InputError(
                f"{dose!r} must hold the dose in every row, not only where it was given, and {time!r} the time since."
            )

    def _check_start(self, mean: np.ndarray, noise: np.ndarray, error: str) -> None:
        def first(bad: np.ndarray) -> str:
            values = zip(self.stated.inputs, self.inputs[:, bad.argmax()], strict=True)
            return ", ".join(f"{name} = {value:g}" for name, value in values)

        if not np.isfinite(mean).all() or not np.isfinite(self.start).all():  # type: ignore[arg-type]
            where = "" if np.isfinite(mean).all() or np.isnan(mean).all() else f" where {first(~np.isfinite(mean))}"
            if self.stated.start is None:
                raise InputError(
                    f"No starting values were found{where}. Check the order of the inputs, or give `start`."
                )
            raise InputError(f"The mean or its slope is not finite at `start`{where}. Choose other starting values.")
        if error == "proportional" and (mean == 0).any():
            raise InputError(
                f"The mean is zero where {first(mean == 0)}, so a proportional error has no variance there. "
                "Leave out such rows, or use error='combined'."
            )
        if noise[1] < 1e-10:
            raise InputError("One curve fits every row exactly, so no variance is left to model.")

    @cached_property
    def arrays(self) -> Arrays:  # type: ignore[override]
        """Each parameter's columns lie in a copy of the rows of its own."""
        r, n, (fixed, random) = len(self.steps), self.data.n, self.targets
        own = np.sqrt(r) * np.repeat(np.eye(r), n, 1)
        codes = [np.tile(term.grouping.codes, r) for term in self.data.terms]
        return Arrays(own[fixed] * np.tile(self._columns, r), self.data.y, None, [own[j] for j in random], codes)

    def centre(self, phi: np.ndarray, loadings: np.ndarray, inputs: Any) -> np.ndarray:
        (points, weights), n = _population(loadings.shape[1]), phi.shape[1]
        padded = map(repeat_last, (phi, loadings, inputs))
        return call(_average, self.model, *padded, points, weights, hasty=n * len(points) < 1e7)[:n]

    def special_case(self, of: Any) -> tuple[bool, int]:
        own, other = self.model, of.model
        same = (own.curve, own.logged) == (other.curve, other.logged) and np.array_equal(self.inputs, of.inputs)
        return same and other.error in (own.error, "combined"), int(own.error != other.error)

    @cached_property
    def hypotheses(self) -> Hypotheses:
        data, parts = self.data, {}
        for label, (side, design, columns), keep in zip(self.stated.labels, data.parameters, self.keeps, strict=True):
            values = {name: data.values[name] for name in side.covariates}
            parts[label] = Hypotheses(design, data.state, columns, keep, values, data.coder.levels, data.n)
        return _Hypotheses(
            data.design, data.state, data.columns, self.keep, data.values, data.coder.levels, data.n, parts
        )
