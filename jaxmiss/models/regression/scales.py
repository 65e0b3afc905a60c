"""The scale on which an incomplete continuous covariate is modelled as normal."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxmiss.tables.formula.design import evaluate
from jaxmiss.tables.formula.expressions import Node

_LOGS = ("log", "log2", "log10", "log1p")


class Scale(NamedTuple):
    """The normal variable is ``kind(slope * x + shift)``, so that every draw lies in the formula's domain."""

    kind: str = "plain"
    slope: float = 1.0
    shift: float = 0.0

    def forward(self, x: np.ndarray) -> np.ndarray:
        return x if self.kind == "plain" else getattr(np, self.kind)(self.slope * x + self.shift)

    def backward(self, u: Any, xp: Any) -> Any:
        return u if self.kind == "plain" else ((xp.exp(u) if self.kind == "log" else u * u) - self.shift) / self.slope


def choose_scale(name: str, observed: np.ndarray, nodes: Iterable[Node]) -> Scale:
    """The scale of the log or square root that the formula takes of `name`, if it takes one."""
    calls = [n for node in nodes for n in node.walk() if n.kind in (*_LOGS, "sqrt") and name in n.columns]
    for call in sorted(calls, key=lambda call: call.kind == "sqrt"):
        inner = call.children[0]
        if inner.columns == [name] and all(node.kind != "frozen" for node in inner.walk()):
            with np.errstate(all="ignore"):
                at_0, at_1, at_3 = evaluate(inner, {name: np.array([0.0, 1.0, 3.0])}, (), np)
                if at_1 != at_0 and np.isclose(at_3 - at_0, 3 * (at_1 - at_0), atol=0):
                    return Scale(
                        "sqrt" if call.kind == "sqrt" else "log",
                        float(at_1 - at_0),
                        float(at_0 + (call.kind == "log1p")),
                    )
    return Scale("log") if calls and (observed > 0).all() else Scale()
