"""A linear mixed model's shape, its data, and its parameters.

The rows fall into G independent *blocks*, such as subjects. Random effects that lie within a block are *inner*.
The others are *outer*, and join the fixed effects as m further columns. The covariance of y is

    sigma^2 (Z_inner G Z_inner' + R + Z_outer G Z_outer'),

where R is the identity or a `Residual` structure whose first variance is 1. The parameters phi are the inner terms'
packed G, then R's, then the outer terms' G. In theta, which is what is optimised, each G is replaced by its Cholesky
factor, so that a variance of zero is a smooth point.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.mixed.structures import Residual
from jaxmiss.kernels.numerics import linalg


class Term(NamedTuple):
    q: int  # effects per group
    groups: int = 1  # in all, or for an inner term, in one block


class Cells(NamedTuple):
    """The E pairs of a block and an outer column that share a row, if they are few."""

    of_entry: Any  # (outer effects, L, S)
    block: Any  # (E,)
    column: Any  # (E,)
    first: Any  # (pairs,): each pair of different cells in one block, once
    second: Any


class Rows(NamedTuple):
    """S stacks of L rows, with columns of moderate size that are far from collinear.

    With a residual structure each stack is a subject. Without `visit`, row l is visit l, and the stacks are sorted
    by arm, as many for each.
    """

    x: Any  # (p, L, S), finite
    y: Any  # (L, S), finite
    weight: Any  # (L, S): the residual's relative precision; zero for a gap or padding
    z: tuple[Any, ...] = ()  # (q, L, S) for each inner term, and then each outer one
    group: tuple[Any, ...] = ()  # (L, S) for each term: within the block if inner, and None if it has just one
    block: Any = None  # (S,), unless each stack is a block
    visit: Any = None  # (L, sets): codes, or times, for equal sets of consecutive stacks
    arm: Any = None  # (sets,)
    cells: Cells | None = None


class Covariances(NamedTuple):
    """In units of sigma^2."""

    factors: tuple[Array, ...]  # F of each term, where G = F F'
    residual: Array | None  # (L, L, arms or S)


@dataclass(frozen=True)
class Model:
    inner: tuple[Term, ...] = ()
    outer: tuple[Term, ...] = ()
    residual: Residual | None = None
    blocks: int = 0  # if `Rows.block` is given

    @property
    def terms(self) -> tuple[Term, ...]:
        return self.inner + self.outer

    @property
    def q(self) -> int:
        """Inner effects per block."""
        return sum(term.q * term.groups for term in self.inner)

    @cached_property
    def spans(self) -> list[slice]:
        """Each outer term's columns, effect by effect."""
        return _consecutive([term.q * term.groups for term in self.outer])

    @property
    def m(self) -> int:
        return self.spans[-1].stop if self.outer else 0

    @cached_property
    def _parts(self) -> list[slice]:
        sizes = [term.q * (term.q + 1) // 2 for term in self.terms]
        sizes.insert(len(self.inner), self.residual.start.size - 1 if self.residual else 0)
        return _consecutive(sizes)

    @property
    def parts(self) -> list[slice]:
        """Each term's parameters."""
        return self._parts[: len(self.inner)] + self._parts[len(self.inner) + 1 :]

    @property
    def residual_part(self) -> slice:
        return self._parts[len(self.inner)]

    @property
    def k(self) -> int:
        return self._parts[-1].stop

    @cached_property
    def start(self) -> np.ndarray:
        pieces = [linalg.vech(np.eye(term.q)) for term in self.terms]
        pieces.insert(len(self.inner), self.residual.start.ravel()[1:] if self.residual else np.zeros(0))
        return np.concatenate(pieces)

    @cached_property
    def is_factor(self) -> np.ndarray:
        """Which of theta are entries of Cholesky factors."""
        return ~np.isin(np.arange(self.k), np.arange(self.k)[self.residual_part])

    @cached_property
    def is_pivot(self) -> np.ndarray:
        return self.is_factor & (self.start == 1)

    def residual_parameters(self, own: Array) -> Array:
        """(arms, parameters), from the residual's part of theta."""
        assert self.residual is not None
        return jnp.append(1.0, own).reshape(self.residual.arms, -1)

    def factors(self, theta: Any, xp: Any = jnp) -> tuple[Any, ...]:
        return tuple(
            theta[part.start + _positions(term.q)] * np.tri(term.q)
            for term, part in zip(self.terms, self.parts, strict=True)
        )

    def covariances(self, theta: Array, rows: Rows) -> Covariances:
        if self.residual is None:
            return Covariances(self.factors(theta), None)
        parameters = self.residual_parameters(theta[self.residual_part])
        cov = self.residual.cov(parameters, rows.visit, rows.arm)
        return Covariances(self.factors(theta), jnp.where(self.residual.valid(parameters), cov, jnp.nan))

    @cached_property
    def inner_directions(self) -> np.ndarray:
        """The derivatives (inner parameters, q, q) of a block's G."""
        result = np.zeros((self.residual_part.start, self.q, self.q))
        spans = _consecutive([term.q * term.groups for term in self.inner])
        for term, part, span in zip(self.inner, self.parts, spans, strict=False):
            result[part, span, span] = np.kron(directions(term.q), np.eye(term.groups))
        return result

    @cached_property
    def _chain(self) -> tuple[np.ndarray, ...]:
        """Where the entries of d phi / d theta lie in (theta, 0, 1), and its own derivatives in a gradient."""
        k = self.k
        left, right, second, times = *np.full((3, k, k), k), np.zeros((k, k))
        left[np.diag(~self.is_factor)] = k + 1
        for term, part in zip(self.terms, self.parts, strict=True):
            (a, b), at = linalg.vech_indices(term.q), part.start + _positions(term.q)
            i, j = a[:, None], b[:, None]
            left[part, part] = np.where((i == a) & (j >= b), at[j, b], k)
            right[part, part] = np.where((j == a) & (i >= b), at[i, b], k)
            second[part, part], times[part, part] = at[i, a], (j == b) * (1 + (i == a))
        return left, right, np.minimum(second, k - 1), times

    def jacobian(self, theta: Array) -> Array:
        """d phi / d theta."""
        padded = jnp.concatenate([theta, np.array([0.0, 1.0])])
        return padded[self._chain[0]] + padded[self._chain[1]]

    def bend(self, gradient: Array) -> Array:
        """The Hessian in theta of the function that is linear in phi with this gradient."""
        return gradient[self._chain[2]] * self._chain[3]


def _consecutive(sizes: list[int]) -> list[slice]:
    return [slice(int(stop) - size, int(stop)) for size, stop in zip(sizes, np.cumsum(sizes), strict=True)]


def _positions(q: int) -> np.ndarray:
    return linalg.vech_position(np.arange(q)[:, None], np.arange(q), np)


def directions(q: int) -> np.ndarray:
    """The derivatives of a symmetric matrix in its packed entries."""
    return 1.0 * (_positions(q) == np.arange(q * (q + 1) // 2)[:, None, None])
