"""A formula bound to a table: its levels, centres and knots frozen once, and its columns named."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.tables import frames
from jaxmiss.tables.formula import syntax
from jaxmiss.tables.formula.design import COMPARISONS, Coded, Design, evaluate
from jaxmiss.tables.formula.expressions import BASES, Node, compile_factor

MAX_COEFFICIENTS = 500

_FROZEN: ContextVar[dict[Node, tuple[syntax.Pieces, list[str]]]] = ContextVar("frozen bases")


@contextmanager
def frozen_bases() -> Iterator[None]:
    """Within this, fits of one formula to several tables share the first one's centres and knots."""
    token = _FROZEN.set({})
    try:
        yield
    finally:
        _FROZEN.reset(token)


class Formula:
    """A parsed formula, whose names are checked against a frame's. A dot leaves out the columns `aside`."""

    def __init__(self, text: str, frame: pd.DataFrame, aside: Sequence[str] = ()) -> None:
        names = tuple(map(str, frame.columns))
        response, self.terms = syntax.parse(text, tuple(name for name in names if name not in aside))
        self.text, self.response_text, self.response = text, response.text, compile_factor(response, names)
        self.typed_response = response.typed
        self.factors = {factor: compile_factor(factor, names) for factor in itertools.chain(*self.terms)}
        self.covariates = list(dict.fromkeys(name for node in self.factors.values() for name in node.columns))
        if both := [name for name in self.response.columns if name in self.covariates]:
            raise InputError(
                f"{listing(both)} stands on both sides of the formula. Store the response as a column of its own."
            )


class Coder:
    """Turns columns into numbers: as they are, or as the codes of levels that are fixed on first sight."""

    def __init__(self, frame: pd.DataFrame, names: list[str]) -> None:
        self.levels: dict[str, pd.Index] = {}
        for name in names:
            if (column := frame[name]).dtype.kind in "fiub":
                continue
            inferred = pd.api.types.infer_dtype(column, skipna=True)
            if frames.kind(column) != "number" and inferred != "boolean":
                if inferred not in ("string", "categorical"):
                    raise InputError(f"Column {name!r} holds {inferred} values. Convert it to numbers or categories.")
                self.levels[name] = pd.Index(list(pd.factorize(column, sort=True)[1]), dtype=object)

    def __call__(self, frame: pd.DataFrame, names: list[str]) -> dict[str, np.ndarray]:
        """Floats, with NaN in the gaps."""
        if not all(name in frame.columns for name in names):
            frames.select(frame.columns, names)
        numeric: list[Hashable] = [name for name in names if name not in self.levels]
        columns = dict(zip(map(str, numeric), frames.numbers(frame, numeric).T, strict=True))
        for name in names:
            if name in self.levels:
                columns[name], unseen = frames.codes_among(frame[name], self.levels[name])
                if unseen:
                    raise InputError(f"Column {name!r} has the level {unseen[0]!r}, which the fit never saw.")
        return columns


class Column(NamedTuple):
    """One column of the model matrix."""

    name: str
    term: str
    variables: frozenset[str]


class Binder:
    """Freezes expressions on the observed values of `columns`, collecting their numbers in `state`."""

    def __init__(self, coder: Coder, columns: dict[str, np.ndarray], dtypes: Any) -> None:
        self.coder, self.columns, self.dtypes = coder, columns, dtypes
        self.state: list[Any] = []
        self.labels: list[str] = [""]  # of the columns of the basis frozen last

    @classmethod
    def of(cls, frame: pd.DataFrame, names: list[str]) -> "Binder":
        """For the columns `names`, with the levels that they have in `frame`."""
        picked = frames.Picked({name: frame[name] for name in names}, frame.index)
        coder = Coder(picked, names)
        return cls(coder, coder(picked, names), {name: picked[name].dtype for name in names})

    def observed(self, node: Node, text: str) -> np.ndarray:
        """The node's values in the rows that have all its columns, which must be finite."""
        if node.kind == "column" and not np.isnan(self.columns[node.value]).any():
            return self.columns[node.value]
        seen = np.all([~np.isnan(self.columns[name]) for name in node.columns], axis=0)
        take = slice(None) if seen.all() else seen
        with np.errstate(all="ignore"):
            values = evaluate(node, {name: self.columns[name][take] for name in node.columns}, self.state, np)
        if not seen.any():
            raise InputError(f"No row has all the columns of {text!r}. Leave it out of the formula.")
        if node.kind != "column" and not (np.abs(values) <= frames.LARGEST).all():
            row = np.flatnonzero(seen)[np.argmin((np.abs(np.atleast_2d(values)) <= frames.LARGEST).all(0))]
            where = ", ".join(f"{name} = {self.columns[name][row]:g}" for name in node.columns)
            raise InputError(f"{text!r} is not finite, or is too large, where {where}. Shift or rescale the column.")
        return values

    def _is_text(self, node: Node) -> bool:
        return (node.kind == "column" and node.value in self.coder.levels) or (
            isinstance(node.value, str) and node.kind == "constant"
        )

    def bind(self, node: Node, text: str, outermost: bool = True) -> Node:
        """A numeric expression with its bases frozen, and comparisons with a level turned into its code."""
        if node.kind in ("equal", "not_equal") and [child.kind for child in node.children] == ["column", "constant"]:
            column, level = node.children
            if self._is_text(column):
                levels = list(self.coder.levels[column.value])
                check_choice(f"level of {column.value}", level.value, levels)
                return node._replace(children=(column, Node("constant", value=float(levels.index(level.value)))))
        if node.kind == "C" or self._is_text(node):
            raise InputError(
                f"{text!r} does arithmetic on a category or on text. Compare it instead, as in I(arm == 'b')."
            )
        node = node._replace(children=tuple(self.bind(child, text, False) for child in node.children))
        if node.kind not in BASES:
            return node
        values = self.observed(node.children[0], text) if node.columns else np.zeros(1)
        options = dict(node.value)
        if len(np.unique(values)) <= (options.get("degree", 1) if node.kind == "poly" else 1):
            raise InputError(f"{text!r} has too few different values for {node.kind}.")
        try:
            known = _FROZEN.get({})
            pieces, self.labels = known[node] = known.get(node) or syntax.basis(node.kind, values, options)
        except (ValueError, TypeError, IndexError, np.linalg.LinAlgError) as error:
            raise InputError(f"Cannot build {text!r}: {error}") from None
        if len(self.labels) > 1 and not outermost:
            raise InputError(
                f"In {text!r}, {node.kind} makes several columns, so it cannot stand inside an expression."
            )
        self.state.append(pieces)
        return Node("frozen", node.children, len(self.state) - 1)

    def factor(self, node: Node, text: str) -> tuple[Coded, tuple[list[str], list[str]]]:
        """The factor, with the suffixes of its columns' names: all, and when it drops a level."""
        if node.kind != "C" and not self._is_text(node):
            bound = self.bind(node, text)
            self.observed(bound, text)
            labels = self.labels if bound.kind == "frozen" else [""]
            return Coded(bound, None), (labels, labels)
        inner, (coding, reference) = (node.children[0], node.value) if node.kind == "C" else (node, ("treatment", None))
        bound = inner if self._is_text(inner) else self.bind(inner, text, False)
        values = np.sort(pd.unique(self.observed(bound, text)))
        if len(values) > MAX_COEFFICIENTS:
            raise InputError(
                f"{text!r} has {len(values):,} levels; the limit is {MAX_COEFFICIENTS}. Is it an identifier?"
            )
        if self._is_text(inner):
            levels = list(self.coder.levels[inner.value][values.astype(int)])
        else:
            boolean = inner.kind in COMPARISONS or (inner.kind == "column" and self.dtypes[inner.value].kind == "b")
            levels = [bool(v) if boolean else int(v) if (values % 1 == 0).all() else float(v) for v in values]
        if reference is not None:
            check_choice(f"level of {text}", reference, levels)
        dropped = len(levels) - 1 if coding == "sum" else 0 if reference is None else levels.index(reference)
        contrasts = np.delete(np.eye(len(levels)), dropped, axis=1)
        contrasts[dropped] = -1.0 * (coding == "sum")
        self.state.append((values, contrasts))
        reduced = [f"[{coding[0].upper()}.{level}]" for j, level in enumerate(levels) if j != dropped]
        return Coded(bound, len(self.state) - 1), ([f"[{level}]" for level in levels], reduced)


def bind(formula: Formula, binder: Binder) -> tuple[Design, list[Column]]:
    """The design of the formula's terms, and its columns as formulaic names them."""
    factors = list(formula.factors)
    bound = [binder.factor(formula.factors[factor], factor.text) for factor in factors]
    terms = tuple(tuple(map(factors.index, term)) for term in formula.terms)
    structure = syntax.contrasts(terms, tuple(coded.levels is not None for coded, _ in bound))
    count = sum(
        math.prod(len(bound[j][1][reduced]) for j, reduced in product) for term in structure for product in term
    )
    if not 0 < count <= MAX_COEFFICIENTS:
        raise InputError(f"The formula has {count:,} coefficients; it needs from 1 to {MAX_COEFFICIENTS}.")
    columns = []
    for term, products in zip(formula.terms, structure, strict=True):
        label = ":".join(factor.text for factor in term) or "Intercept"
        for product in products:
            variables = frozenset(name for j, _ in product for name in bound[j][0].node.columns)
            names = [[factors[j].text + suffix for suffix in bound[j][1][reduced]] for j, reduced in reversed(product)]
            columns += [
                Column(":".join(parts[::-1]) or "Intercept", label, variables) for parts in itertools.product(*names)
            ]
    return Design(tuple(coded for coded, _ in bound), tuple(tuple(p) for term in structure for p in term)), columns


def independent(matrix: np.ndarray) -> np.ndarray:
    """Which rows of `matrix` (k, n) are not combinations of earlier ones."""
    keep, size = np.zeros(len(matrix), bool), np.linalg.norm(matrix, axis=1)
    if len(matrix) and np.ptp(matrix[0]) == 0 and size[0] > 0:  # centring keeps a large offset from hiding a column
        matrix = np.vstack([matrix[:1], matrix[1:] - matrix[1:].mean(1, keepdims=True)])
    triangle, found = np.transpose(np.linalg.qr(matrix.T, mode="r")), np.empty((0, min(matrix.shape)))
    for j, row in enumerate(triangle):
        rest = row - (found @ row) @ found
        rest -= (found @ rest) @ found
        keep[j] = np.linalg.norm(rest) > max(1e-8 * np.linalg.norm(row), 1e-14 * size[j])
        found = np.vstack([found, rest / np.linalg.norm(rest)]) if keep[j] else found
    return keep


def independent_of_constant(matrix: np.ndarray) -> np.ndarray:
    """Which rows of `matrix` (k, n) are not combinations of a constant and earlier ones."""
    return independent(np.vstack([np.ones(matrix.shape[1]), matrix]))[1:]
