"""The scales on which intervals are symmetric, so that they respect a parameter's range."""

from enum import IntEnum
from typing import Any

import jax.numpy as jnp


class Link(IntEnum):
    IDENTITY = 0
    LOG = 1  # variances and other positive numbers
    FISHER_Z = 2  # correlations
    LOGIT = 3  # proportions


def _choose(links: Any, options: list[Any], xp: Any) -> Any:
    result = options[0]
    for link, option in enumerate(options[1:], 1):
        result = xp.where(links == link, option, result)
    return result


def forward(value: Any, links: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """Each value on its link's scale, and the link's slope there. `xp` is ``jax.numpy`` or ``numpy``."""
    linked = [value, xp.log(value), xp.arctanh(value), xp.log(value / (1 - value))]
    slopes = [xp.ones_like(value), 1 / value, 1 / (1 - value * value), 1 / (value * (1 - value))]
    return _choose(links, linked, xp), _choose(links, slopes, xp)


def backward(linked: Any, links: Any, xp: Any = jnp) -> Any:
    """Undo `forward`."""
    return _choose(links, [linked, xp.exp(linked), xp.tanh(linked), 1 / (1 + xp.exp(-linked))], xp)


def interval(value: Any, half_width: Any, links: Any, xp: Any = jnp) -> tuple[Any, Any]:
    """The interval that is symmetric on the link's scale and `half_width` wide by the delta method."""
    if links is Link.IDENTITY:
        return value - half_width, value + half_width
    linked, slope = forward(value, links, xp)
    low, high = (backward(linked + sign * half_width * slope, links, xp) for sign in (-1, 1))
    return xp.where(half_width == 0, value, low), xp.where(half_width == 0, value, high)
