"""Lifting out of a formula what formulaic cannot parse: random effects, a residual structure and offsets."""

import re
from typing import Any, NamedTuple

from jaxmiss.errors import InputError, suggestion
from jaxmiss.tables.formula.syntax import check_length

STRUCTURES = ("us", "cs", "csh", "ar1", "ar1h", "toep", "toeph", "ad", "adh", "sp_exp")
MAX_RANDOM_TERMS = 30


class Random(NamedTuple):
    """``(effects | factors)``, where the groups are the combinations of the columns `factors`."""

    effects: str
    factors: tuple[str, ...]
    correlated: bool


class Repeated(NamedTuple):
    """``kind(visit | by / subject)``: the residuals' covariance within a subject, with one matrix per level of `by`."""

    kind: str
    visit: str
    by: tuple[str, ...]
    subject: tuple[str, ...]


class Lifted(NamedTuple):
    response: str
    fixed: str
    random: tuple[Random, ...]
    repeated: Repeated | None
    offsets: tuple[str, ...]


class _Token(NamedTuple):
    kind: str
    text: str
    start: int
    depth: int  # of the brackets around it


def _tokens(text: str) -> list[_Token]:
    from formulaic.parser.algos.tokenize import tokenize

    try:
        found: list[Any] = list(tokenize(text))
    except Exception as error:  # formulaic raises its own errors, and Python's, on bad syntax
        raise InputError(f"Cannot read the formula {text[:200]!r}: {str(error).partition(chr(10))[0]}") from None
    tokens, depth = [], 0
    for token in found:
        kind = token.kind.value
        depth -= kind == "context" and token.token in ")]"
        if kind == "operator":  # the tokenizer joins neighbouring operators, as in "~ -1"
            marks = re.finditer(r"\|\||\*\*|\S", text[token.source_start : token.source_end + 1])
            tokens += [_Token(kind, mark[0], token.source_start + mark.start(), depth) for mark in marks]
        else:
            tokens.append(_Token(kind, token.token, token.source_start, depth))
        depth += kind == "context" and token.token in "(["
    if depth:
        raise InputError(f"The brackets of the formula {text[:200]!r} do not match.")
    return tokens


def _split(text: str, *marks: str) -> list[tuple[str, str]]:
    """The pieces of `text` between the operators `marks` that stand outside brackets, each with the one before it."""
    cuts = [t for t in _tokens(text) if t.kind == "operator" and t.text in marks and not t.depth]
    starts = [0, *(cut.start + len(cut.text) for cut in cuts)]
    stops = [*(cut.start for cut in cuts), len(text)]
    signs = ["", *(cut.text for cut in cuts)]
    return [(sign, text[a:b].strip()) for sign, a, b in zip(signs, starts, stops, strict=True)]


def _column(text: str, term: str) -> str:
    text = text[2:-1] if text.startswith("C(") and text.endswith(")") else text
    tokens = _tokens(text)
    if [token.kind for token in tokens] != ["name"]:
        raise InputError(f"In {term[:100]!r}, {text[:100]!r} must be the name of a column. Compute it beforehand.")
    return tokens[0].text


def _levels(text: str, term: str) -> list[tuple[str, ...]]:
    """The columns of each level of ``a / b:c``."""
    return [tuple(_column(name, term) for _, name in _split(level, ":")) for _, level in _split(text, "/")]


def _random(sides: list[tuple[str, str]], term: str) -> list[Random]:
    (_, effects), (bar, groups) = sides
    levels = _levels(groups, term)
    nested = [tuple(dict.fromkeys(name for level in levels[: j + 1] for name in level)) for j in range(len(levels))]
    return [Random(effects, factors, bar == "|") for factors in nested]


def _repeated(kind: str, sides: list[tuple[str, str]], term: str) -> Repeated:
    if kind not in STRUCTURES:
        raise InputError(f"Unknown residual structure {kind!r}. {suggestion(kind, STRUCTURES)}")
    *by, subject = _levels(sides[1][1], term)
    if len(by) > 1 or sides[1][0] != "|":
        raise InputError(f"Write {term[:100]!r} as {kind}(visit | subject), or as {kind}(visit | arm / subject).")
    return Repeated(kind, _column(sides[0][1], term), by[0] if by else (), subject)


def lift(formula: str) -> Lifted:
    """Split a formula into its fixed part and the terms that are added to it."""
    check_length(formula)
    sides = _split(formula, "~")
    if len(sides) != 2 or not (sides[0][1] and sides[1][1]):
        raise InputError(
            f"A formula needs one response, a tilde and the terms, as in 'y ~ t + (1 | id)'; got {formula[:200]!r}."
        )
    fixed, random, repeated, offsets = "", list[Random](), list[Repeated](), []
    for sign, term in _split(sides[1][1], "+", "-"):
        call = re.fullmatch(r"(\w*)\s*\((.*)\)", term, re.DOTALL)
        outermost = [token for token in _tokens(term) if not token.depth]
        whole = call is not None and len(outermost) == (1 if call[1] else 2)
        parts = _split(call[2], "|", "||") if call and whole else []
        if call and whole and (call[1] == "offset" or len(parts) > 1):
            if sign == "-" or len(parts) > 2 or not all(part for _, part in parts):
                raise InputError(f"Cannot read {term[:100]!r}. Add it with a plus, as in 'y ~ t + (1 + t | id)'.")
            if call[1] == "offset":
                offsets.append(call[2])
            elif call[1]:
                repeated.append(_repeated(call[1], parts, term))
            else:
                random += _random(parts, term)
        elif any(token.kind == "operator" and "|" in token.text for token in _tokens(term)):
            raise InputError(
                f"Cannot read {term[:100]!r}. Each random effect is a term of its own in brackets, as in '+ (1 | id)'."
            )
        else:
            fixed += f" {sign} {term}"
    if len(repeated) > 1:
        raise InputError("A formula can have only one residual structure.")
    if len(random) > MAX_RANDOM_TERMS:
        raise InputError(f"The formula has {len(random)} random-effect terms; the limit is {MAX_RANDOM_TERMS}.")
    fixed = fixed.strip().removeprefix("+").strip() or "1"
    return Lifted(sides[0][1], fixed, tuple(random), repeated[0] if repeated else None, tuple(offsets))
