"""What formulaic does for the fixed terms: parsing, choosing contrasts, and placing spline knots.

It never evaluates a user's expression. It sees only the formula's text, placeholder columns and plain arrays.
"""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.errors import InputError

MAX_LENGTH = 20_000
MAX_TERMS = 5000
MAX_ORDER = 8


def quoted(name: str) -> str:
    """A column's name as it can stand anywhere in a formula."""
    return name if name.isidentifier() else f"`{name}`"


class Factor(NamedTuple):
    text: str
    is_name: bool  # a column's name as it stands, not an expression

    @property
    def typed(self) -> str:
        """As it must be typed in a formula."""
        if self.is_name:
            return self.text if re.fullmatch(r"[A-Za-z][\w.]*", self.text) else quoted(self.text)
        is_call = re.fullmatch(r"[\w.]+\([^()]*(\([^()]*\)[^()]*)*\)", self.text)
        return self.text if is_call else f"{{{self.text}}}"


Term = tuple[Factor, ...]  # empty for the intercept


def check_length(formula: str) -> None:
    if len(formula) > MAX_LENGTH:
        raise InputError(f"The formula has {len(formula):,} characters; the limit is {MAX_LENGTH:,}.")


def _term_bound(node: Any, columns: int) -> float:
    """At least as many terms as expanding `node` would build."""
    if not hasattr(node, "operator"):
        return 1
    symbol, sizes = node.operator.symbol, []
    for argument in node.args:
        sizes.append(_term_bound(argument, columns))
    if symbol in ("**", "^"):
        power = getattr(node.args[1], "token", "")
        return max(sizes[0], 2) ** min(int(power), 64) if power.isdecimal() else MAX_TERMS + 1
    product = sizes[0] * sizes[1] if symbol in ("*", ":") else 0
    return columns if symbol == "." else min(product + (symbol != ":") * sum(sizes), MAX_TERMS + 1)


@lru_cache(maxsize=256)
def parse(formula: str, columns: tuple[str, ...]) -> tuple[Factor, tuple[Term, ...]]:
    """The response and the terms, in order of degree. A dot stands for all other `columns`."""
    from formulaic import Formula
    from formulaic.parser import DefaultFormulaParser

    check_length(formula)
    context = {"__formulaic_variables_available__": list(columns)}
    try:
        too_many = _term_bound(DefaultFormulaParser().get_ast(formula, context=dict(context)), len(columns)) > MAX_TERMS
        parsed: Any = None if too_many else Formula(formula, _context=context)
    except Exception as error:  # formulaic raises its own errors, and Python's, on bad syntax
        hint = " Random effects, written with |, are not part of this model; see jm.lmm." if "|" in formula else ""
        raise InputError(
            f"Cannot read the formula {formula[:200]!r}: {str(error).partition(chr(10))[0]}{hint}"
        ) from None
    if too_many:
        raise InputError(f"The formula expands to more than {MAX_TERMS:,} terms.")
    sides: list[Any] = [getattr(parsed, side, None) for side in ("lhs", "rhs")]
    if (
        any(side is None or isinstance(side, tuple) for side in sides)
        or len(sides[0]) != 1
        or len(sides[0][0].factors) != 1
    ):
        raise InputError(
            f"A formula needs one response, a tilde and the terms, as in 'y ~ x + z'; got {formula[:200]!r}."
        )

    def factors(term: Any) -> Term:
        if term.factors[0].expr == "1" and len(term.factors) == 1:
            return ()
        if len(term.factors) > MAX_ORDER or any(factor.eval_method.value == "literal" for factor in term.factors):
            raise InputError(
                f"The term {str(term)[:200]!r} must join at most {MAX_ORDER} factors. Put arithmetic inside I()."
            )
        return tuple(Factor(factor.expr, factor.eval_method.value == "lookup") for factor in term.factors)

    response, terms = factors(sides[0][0]), tuple(map(factors, sides[1]))
    if not response or not terms:
        raise InputError(f"The formula {formula[:200]!r} needs a column as its response, and at least one term.")
    return response[0], terms


@lru_cache(maxsize=256)
def contrasts(terms: tuple[tuple[int, ...], ...], categorical: tuple[bool, ...]) -> list[list[list[tuple[int, bool]]]]:
    """For each term, the products that make its columns: each a list of (factor, whether it drops a level)."""
    if not any(categorical):
        return [[[(factor, False) for factor in term]] for term in terms]
    from formulaic import Formula

    placeholders = pd.DataFrame(
        {f"f{j}": pd.Categorical(["a", "b"]) if c else [0.0, 1.0] for j, c in enumerate(categorical)}
    )
    formula = Formula([":".join(f"f{j}" for j in term) or "1" for term in terms], _ordering="none")
    structure: Any = formula.get_model_matrix(placeholders, output="numpy").model_spec.structure
    return [
        [[(int(part.factor.expr[1:]), part.reduced) for part in product.factors] for product in term.scoped_terms]
        for term in structure
    ]


class Pieces(NamedTuple):
    """Piecewise polynomials. The outer pieces go on for ever."""

    edges: np.ndarray  # (pieces + 1,)
    coefficients: np.ndarray  # (degree + 1, pieces, columns), in the position within the piece, from -1 to 1


def basis(name: str, values: np.ndarray, options: dict[str, Any]) -> tuple[Pieces, list[str]]:
    """formulaic's transform `name`, frozen on `values`, as piecewise polynomials with the labels of its columns."""
    from formulaic.transforms import TRANSFORMS

    state: dict[str, Any] = {}
    transform: Any = TRANSFORMS[name]
    options = options | ({"extrapolation": "extend"} if name == "bs" else {})

    def evaluate(x: np.ndarray) -> tuple[np.ndarray, list[str]]:
        result = transform(x, **options, _state=state)
        if isinstance(result, dict):
            return np.column_stack(list(result.values())), [f"[{label}]" for label in result]
        columns = np.asarray(result).reshape(len(x), -1)
        first = 0 if options.get("raw") else 1
        return columns, [f"[{j + first}]" for j in range(columns.shape[1])] if name == "poly" else [""]

    labels = evaluate(values)[1]
    edges = np.unique(state.get("knots", [values.min(), values.max()]))
    if name == "cr":  # a natural spline is linear beyond its outer knots
        edges = np.r_[2 * edges[0] - edges[-1], edges, 2 * edges[-1] - edges[0]]
    degree = {"bs": options.get("degree", 3), "cr": 3}.get(name, len(labels))
    nodes = np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    points = (edges[:-1] + edges[1:]) / 2 + np.outer(nodes, np.diff(edges)) / 2
    solved = np.linalg.solve(np.vander(nodes), evaluate(points.ravel())[0].reshape(degree + 1, -1))
    return Pieces(edges, solved.reshape(degree + 1, len(edges) - 1, -1)), labels
