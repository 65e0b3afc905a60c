"""The arguments of a call that stands in a formula, such as ``cbind(a, b)``."""

import re


def arguments(text: str) -> list[str]:
    """The pieces of `text` between the commas that stand outside brackets and quotes; none if one is empty."""
    pieces, depth = [""], 0
    for token in re.findall(r"`[^`]*`|'[^']*'|\"[^\"]*\"|.", text, re.DOTALL):
        depth += (token in "([") - (token in ")]")
        if depth < 0:
            return []
        if token == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += token
    return [piece.strip() for piece in pieces] if all(piece.strip() for piece in pieces) else []
