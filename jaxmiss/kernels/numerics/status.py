"""The status code that every kernel returns in place of raising."""

from enum import IntEnum

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


class Status(IntEnum):
    """Ordered from best to worst. Studies score the first three."""

    OK = 0
    BOUNDARY = 1
    UNRELIABLE = 2
    NOT_CONVERGED = 3
    NOT_IDENTIFIED = 4

    @property
    def label(self) -> str:
        return self.name.lower()


def require(condition: ArrayLike, otherwise: Status, status: ArrayLike = 0) -> Array:
    """`status` where `condition` holds; elsewhere the worse of it and `otherwise`."""
    return jnp.maximum(status, jnp.where(condition, 0, int(otherwise))).astype(jnp.int8)


def usable(status: Array) -> Array:
    """Whether an estimate with this status is scored."""
    return status <= int(Status.UNRELIABLE)
