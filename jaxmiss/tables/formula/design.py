"""The model matrix as a function of raw columns, for NumPy or under jit.

A `Design` is hashable and holds only structure. The numbers frozen from the data (levels, centres, knots) are its
separate `state`, so that other data with the same formula reuse the compiled code.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxmiss.tables.formula.expressions import Node

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def evaluate(node: Node, columns: Mapping[str, Any], state: Any, xp: Any) -> Any:
    """A node's values: (n,), or (columns, n) for a basis with several. ``frozen`` nodes index `state`."""
    if node.kind in ("column", "constant"):
        return columns[node.value] if node.kind == "column" else node.value
    arguments = [evaluate(child, columns, state, xp) for child in node.children]
    if node.kind == "power" and isinstance(arguments[1], float) and arguments[1] in range(1, 11):
        return xp.power(arguments[0], int(arguments[1]))  # multiplication, where a float exponent would take logarithms
    if node.kind in COMPARISONS:
        # An observed value that has been standardised and restored must not cross a cut point by its rounding error.
        difference, size = arguments[0] - arguments[1], xp.abs(xp.nan_to_num(arguments[0] + 0.0 * arguments[1]))
        arguments = [xp.where(xp.abs(difference) <= 1e-13 * xp.max(size, initial=0), 0.0, difference), 0.0]
    if node.kind != "frozen":
        return 1.0 * getattr(xp, node.kind)(*arguments)
    x, (edges, coefficients) = arguments[0], state[node.value]
    piece = (x >= edges[1:-1, None]).sum(0) if len(edges) > 2 else np.zeros(1, int)
    position = (2 * x - edges[piece] - edges[piece + 1]) / (edges[piece + 1] - edges[piece])
    result = 0.0 * x
    for row in coefficients:
        result = result * position + row[piece].T
    return result[0] if coefficients.shape[-1] == 1 else result


class Coded(NamedTuple):
    """A factor. A categorical one has its levels' values and contrasts at ``state[levels]``."""

    node: Node
    levels: int | None


@dataclass(frozen=True)
class Design:
    factors: tuple[Coded, ...]
    products: tuple[tuple[tuple[int, bool], ...], ...]  # each a block of columns: (factor, whether it drops a level)

    def _columns(self, index: int, reduced: bool, columns: Mapping[str, Any], state: Any, xp: Any) -> Any:
        node, levels = self.factors[index]
        values = evaluate(node, columns, state, xp)
        if levels is None:
            return xp.atleast_2d(values)
        known, contrasts = state[levels]
        indicators = 1.0 * (values == known[:, None])
        return contrasts.T @ indicators if reduced else indicators

    def matrix(self, columns: Mapping[str, Any], n: int, state: Any, xp: Any = np) -> Any:
        """(k, n) from `columns` without gaps, in which categories are the codes of their levels."""
        parts = {
            part: self._columns(*part, columns, state, xp) for part in dict.fromkeys(itertools.chain(*self.products))
        }
        blocks = []
        for product in self.products:
            block = parts[product[0]] if product else xp.ones((1, n))
            for part in product[1:]:  # the first factor varies fastest, as in formulaic
                block = (parts[part][:, None] * block[None]).reshape(len(parts[part]) * len(block), n)
            blocks.append(block)
        return xp.concatenate(blocks)
