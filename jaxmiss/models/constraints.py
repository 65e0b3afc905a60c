"""Parameters with constraints, as one free vector."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.errors import InputError, check_choice, listing
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.links import Link

LINKS = {"free": Link.IDENTITY, "positive": Link.LOG, "probability": Link.LOGIT}
CONSTRAINTS = (*LINKS, "covariance")


@dataclass(frozen=True, eq=False)
class _Leaf:
    name: str
    constraint: str
    start: np.ndarray

    def __post_init__(self) -> None:
        check_choice("constraint", self.constraint, CONSTRAINTS)
        value = self.start
        valid = np.isfinite(value).all()
        if self.constraint == "covariance":
            square = value.ndim == 2 and value.shape[0] == value.shape[1]
            valid = valid and square and np.allclose(value, value.T) and (np.diagonal(value) > 0).all()
            valid = (
                valid and np.linalg.eigvalsh(value / np.sqrt(np.outer(value.diagonal(), value.diagonal())))[0] > 1e-14
            )
        elif self.constraint != "free":
            valid = valid and ((value > 0) & ((value < 1) | (self.constraint == "positive"))).all()
        if not valid:
            raise InputError(
                f"The start of {self.name!r} must be finite and satisfy its constraint, {self.constraint!r}."
            )

    @property
    def cells(self) -> list[tuple[int, ...]]:
        """The entries that are parameters: all, or a covariance's lower triangle."""
        return [cell for cell in np.ndindex(self.start.shape) if self.constraint != "covariance" or cell[0] >= cell[1]]

    def value(self, free: Array) -> Array:
        """The constrained value, which is the start where `free` is zero."""
        if self.constraint == "covariance":
            lower = jnp.tril(linalg.unvech(free, len(self.start)))
            factor = np.linalg.cholesky(self.start) @ (jnp.tril(lower, -1) + jnp.diag(jnp.exp(jnp.diagonal(lower))))
            return factor @ factor.T
        free = free.reshape(self.start.shape)
        if self.constraint == "probability":
            return jax.nn.sigmoid(np.log(self.start / (1 - self.start)) + free)
        return self.start * jnp.exp(free) if self.constraint == "positive" else self.start + free

    def links(self) -> list[Link]:
        if self.constraint == "covariance":
            return [Link.LOG if i == j else Link.IDENTITY for i, j in self.cells]
        return [LINKS[self.constraint]] * self.start.size


def _spread(constraints: Any, start: Any) -> Any:
    """`constraints` with a name at every leaf of `start`. Dicts may leave out the free entries."""
    if constraints is None or isinstance(constraints, str):
        return jax.tree.map(lambda _: constraints or "free", start)
    if isinstance(constraints, dict) and isinstance(start, dict):
        for key in constraints:
            check_choice("parameter", key, start)
        return {key: _spread(constraints.get(key), value) for key, value in start.items()}
    if isinstance(constraints, list | tuple) and isinstance(start, list | tuple) and len(constraints) == len(start):
        return [_spread(*pair) for pair in zip(constraints, start, strict=True)]
    raise InputError(f"constraints must be laid out like start, with entries from {listing(CONSTRAINTS)}.")


class Parameters:
    """A pytree of parameters and the free vector, zero at the start, that stands for it."""

    def __init__(self, start: Any, constraints: Any) -> None:
        paths, self._tree = jax.tree.flatten_with_path(start)
        self._leaves = []
        for (path, value), constraint in zip(paths, jax.tree.leaves(_spread(constraints, start)), strict=True):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            name = name if name and not name[0].isdigit() else f"theta{name}"
            try:
                array = np.array(value, float)
            except (TypeError, ValueError):
                raise InputError(f"The start of {name!r} must be numeric, not {value!r}.") from None
            self._leaves.append(_Leaf(name, constraint, array))
        self.size = sum(
            leaf.start.size if leaf.constraint != "covariance" else len(leaf.cells) for leaf in self._leaves
        )

    @property
    def terms(self) -> tuple[str, ...]:
        cells = ((leaf.name, ",".join(map(str, cell))) for leaf in self._leaves for cell in leaf.cells)
        return tuple(f"{name}[{cell}]" if cell else name for name, cell in cells)

    @property
    def links(self) -> np.ndarray:
        return np.array([link for leaf in self._leaves for link in leaf.links()])

    def _values(self, free: Array) -> list[Array]:
        parts = jnp.split(free, np.cumsum([len(leaf.cells) for leaf in self._leaves])[:-1])
        return [leaf.value(part) for leaf, part in zip(self._leaves, parts, strict=True)]

    def tree(self, free: Array) -> Any:
        """The parameters as the user laid them out."""
        return jax.tree.unflatten(self._tree, self._values(free))

    def vector(self, free: Array) -> Array:
        """The parameters in the order of `terms`."""
        pairs = zip(self._leaves, self._values(free), strict=True)
        return jnp.concatenate([linalg.vech(v) if leaf.constraint == "covariance" else v.ravel() for leaf, v in pairs])
