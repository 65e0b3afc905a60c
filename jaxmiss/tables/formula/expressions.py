"""A factor's expression as a tree of listed operations, so that a formula can never run other code."""

import ast
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxmiss.errors import InputError, check_choice, suggestion
from jaxmiss.tables.formula.syntax import Factor

MAX_DEPTH = 50
FUNCTIONS = ("log", "log2", "log10", "log1p", "exp", "sqrt", "abs", "sin", "cos", "tanh", "minimum", "maximum")
BASES = {
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "poly": ("degree", "raw"),
    "bs": ("df", "knots", "degree", "lower_bound", "upper_bound"),
    "cr": ("df", "knots", "lower_bound", "upper_bound", "constraints"),
}
OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "power",
    ast.USub: "negative", ast.UAdd: "positive", ast.Lt: "less", ast.LtE: "less_equal", ast.Gt: "greater",
    ast.GtE: "greater_equal", ast.Eq: "equal", ast.NotEq: "not_equal",
}  # fmt: skip


class Node(NamedTuple):
    """`kind` is ``column``, ``constant``, ``C``, one of `BASES`, or the name of a NumPy function."""

    kind: str
    children: tuple["Node", ...] = ()
    value: Any = None  # a column's name, a constant, or the settings of C or a basis

    def walk(self) -> Iterator["Node"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(node.value for node in self.walk() if node.kind == "column"))


def _dotted(node: ast.expr) -> str:
    return ast.unparse(node) if isinstance(node, ast.Name | ast.Attribute) else ""


def _literal(node: ast.expr) -> Any:
    value = ast.literal_eval(node)
    if isinstance(value, list | tuple) and all(isinstance(item, int | float) for item in value):
        return tuple(value)
    if not isinstance(value, int | float | str):
        raise ValueError("not a number, text or list of numbers")
    return value


def _contrast(call: ast.Call) -> tuple[str, Any]:
    """C's coding: ("treatment", the reference level or None), or ("sum", None)."""
    given = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    if not given:
        return "treatment", None
    inner = given[0] if isinstance(given[0], ast.Call) else ast.Call(given[0], [], [])
    name = _dotted(inner.func).removeprefix("contr.").lower()
    settings = [*inner.args, *(keyword.value for keyword in inner.keywords)]
    if len(given) > 1 or (name, len(settings)) not in (("treatment", 0), ("treatment", 1), ("sum", 0)):
        raise InputError("C takes a column and, optionally, contr.treatment('level') or contr.sum.")
    return name, _literal(settings[0]) if settings else None


def _call(call: ast.Call, names: Mapping[str, str], columns: Sequence[str], depth: int) -> Node:
    name, known = _dotted(call.func).removeprefix("np."), ["I", "C", *BASES, *FUNCTIONS]
    if name not in known:
        raise InputError(f"A formula cannot call {ast.unparse(call.func)!r}. {suggestion(name, known)}")
    count = 2 if name in ("minimum", "maximum") else 1
    children = tuple(_node(argument, names, columns, depth + 1) for argument in call.args[:count])
    settings = len(call.args) > count or call.keywords
    if len(children) < count or (settings and name != "C" and not BASES.get(name)):
        raise InputError(f"{name} takes {count} argument(s) in a formula.")
    if name == "C":
        return Node("C", children, _contrast(call))
    if name not in BASES:
        return children[0] if name == "I" else Node(name, children)
    for keyword in call.keywords:
        check_choice(f"option of {name}", keyword.arg, BASES[name])
    if len(call.args) > 2:
        raise InputError(f"Name the options of {name} after the first, as in bs(x, df=4, degree=2).")
    options = dict(zip(BASES[name], map(_literal, call.args[1:]), strict=False))
    options |= {str(keyword.arg): _literal(keyword.value) for keyword in call.keywords}
    if any(options.get(key, 1) not in range(1, limit + 1) for key, limit in (("degree", 10), ("df", 50))):
        raise InputError(f"{name} takes a degree from 1 to 10, and df from 1 to 50.")
    return Node(name, children, tuple(options.items()))


def _node(node: ast.expr, names: Mapping[str, str], columns: Sequence[str], depth: int) -> Node:
    def children(*parts: ast.expr) -> tuple[Node, ...]:
        return tuple(_node(part, names, columns, depth + 1) for part in parts)

    if depth > MAX_DEPTH:
        raise InputError(f"An expression in the formula is nested more than {MAX_DEPTH} deep.")
    match node:
        case ast.Name() | ast.Attribute():
            name = names.get(_dotted(node), _dotted(node))
            check_choice("column", name, columns)
            return Node("column", value=name)
        case ast.Constant(value=int() | float() | str() as value):
            return Node("constant", value=value if isinstance(value, str) else float(value))
        case ast.Call():
            return _call(node, names, columns, depth)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
            return Node(OPERATORS[type(op)], children(left, right))
        case ast.UnaryOp(sign, operand) if type(sign) in OPERATORS:
            return Node(OPERATORS[type(sign)], children(operand))
    hint = " Write a power as x**2." if "^" in ast.unparse(node) else ""
    raise InputError(
        f"A formula cannot hold {ast.unparse(node)[:100]!r}: only arithmetic and the listed functions.{hint}"
    )


def compile_factor(factor: Factor, columns: Sequence[str]) -> Node:
    """The tree of a factor, all of whose names must be among `columns`."""
    if factor.is_name:
        check_choice("column", factor.text, columns)
        return Node("column", value=factor.text)
    quoted = {f"_quoted_{j}_": name for j, name in enumerate(re.findall("`([^`]*)`", factor.text))}
    aliases = iter(quoted)
    try:
        tree = ast.parse(re.sub("`[^`]*`", lambda _: next(aliases), factor.text), mode="eval")
        node = _node(tree.body, quoted, columns, 0)
    except InputError:
        raise
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        raise InputError(
            f"Cannot read {factor.text[:100]!r} in the formula. Settings must be plain numbers or text."
        ) from None
    if not node.columns:
        raise InputError(f"The term {factor.text[:100]!r} names no column.")
    return node
