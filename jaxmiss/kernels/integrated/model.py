"""What generalised and nonlinear mixed models share: their parameters, and what the fitter asks of them.

The parameters x are the coefficients beta, each random term's packed Cholesky factor, and the family's or the
error's `extras`. A term's effects are its factor times standard normal ones, u, so that a variance of zero is smooth.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.mixed import model as mixed
from jaxmiss.kernels.mixed.components import Units, term_components
from jaxmiss.kernels.numerics.quadrature import Rule


class Moments(NamedTuple):
    """Of each row (L, S), given its effects."""

    mean: Array
    variance: Array
    information: Array  # about the linear predictor, or about a nonlinear model's mean


@dataclass(frozen=True, kw_only=True)
class Model:
    """Its rows lie in S stacks of L, each within one group. `terms` holds the number of effects of each random term."""

    differenced: ClassVar[bool] = False  # whether the Hessian comes from differences of the exact gradient
    concave: ClassVar[bool] = False  # whether each group has one mode, so that its search may start anywhere
    rough_information: ClassVar[Any] = None  # or a method of (x, rows, u): a cheap, definite stand-in for the exact one
    terms: tuple[int, ...] = (1,)
    groups: int = 0  # if the rows name each stack's `owner`; otherwise each stack is a group

    @cached_property
    def covariance(self) -> mixed.Model:
        return mixed.Model(tuple(map(mixed.Term, self.terms)))

    @property
    def extras(self) -> tuple[bool, ...]:
        """For each further parameter, whether it is a standard deviation that can be zero."""
        return ()

    def split(self, x: Any) -> tuple[Any, tuple[Any, ...], Any]:
        """beta, the terms' factors, and the extras."""
        stop = len(x) - len(self.extras)
        p = stop - self.covariance.k
        return x[:p], self.covariance.factors(x[p:stop]), x[stop:]

    def roles(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """Which of x are zero without the spread that they describe, and which of those end its range at zero."""
        own = self.covariance.is_factor, self.covariance.is_pivot
        first, second = (np.r_[np.zeros(size - len(a) - len(self.extras)), a, self.extras] > 0 for a in own)
        return first, second

    def count(self, rows: Any) -> int:
        return self.groups or rows.y.shape[1]

    def cells(self, rows: Any) -> int:
        """The size of the arrays that the likelihood works on."""
        return rows.y.size * max(1, sum(self.terms))

    def shape(self, rows: Any) -> tuple[int, int]:
        """That of u."""
        return sum(self.terms), self.count(rows)

    def loglik(self, x: Array, rows: Any, rule: Rule, guess: Array) -> tuple[Array, Array]:
        """The log-likelihood, and the modes of u, which are sought from `guess`."""
        raise NotImplementedError

    def moments(self, x: Array, rows: Any, u: Array) -> Moments:
        raise NotImplementedError

    def draw(self, key: Array, x: Array, rows: Any) -> Array:
        """New responses (L, S), with new effects for every group."""
        raise NotImplementedError

    def runs_away(self, rows: Any, step: Array) -> Array:
        """Whether a Newton step that gains next to nothing is so long that there can be no maximum."""
        return jnp.array(False)

    def dispersions(self, extras: Array, unit: Array) -> Array:
        """The extras as variances, where `unit` is that of the response's."""
        return extras * extras

    def components(self, units: Units, x: Array) -> Array:
        """The variances and correlations of each term, and then the `dispersions`."""
        _, factors, extras = self.split(x)
        parts = [term_components(basis @ factor) for basis, factor in zip(units.effects, factors, strict=True)]
        return jnp.concatenate([*(piece for part in parts for piece in part), self.dispersions(extras, units.residual)])


def per_stack(value: Array, stacks: int) -> Array:
    """A shared parameter as one of an `Integrand`'s local ones."""
    return jnp.broadcast_to(value[..., None], (*value.shape, stacks))
