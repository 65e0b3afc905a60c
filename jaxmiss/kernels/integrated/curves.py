"""The mean of a nonlinear mixed model, and the built-in curves with their own starting values."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@dataclass(frozen=True)
class Curve:
    """``function(*inputs, *parameters)`` of scalars. Curves with one `identity` share compiled code.

    ``guess(inputs, y, weight)``, of vectors, gives starting values. Parameters in `positive` are logged by default.
    """

    identity: Hashable
    function: Callable[..., Any] = field(compare=False)
    inputs: tuple[str, ...]
    parameters: tuple[str, ...]
    positive: tuple[str, ...] = ()
    guess: Callable[[Array, Array, Array], Array] | None = field(default=None, compare=False)

    def __call__(self, inputs: Array, parameters: list[Array]) -> Array:
        return jnp.broadcast_to(jnp.vectorize(self.function)(*inputs, *parameters), inputs.shape[1:])


def logistic_growth(time: Array, asymptote: Array, midpoint: Array, scale: Array) -> Array:
    """asymptote / (1 + exp((midpoint - time) / scale))"""
    return asymptote * jax.nn.sigmoid((time - midpoint) / scale)


def one_compartment(dose: Array, time: Array, ka: Array, cl: Array, v: Array) -> Array:
    """The concentration after one oral dose, with absorption rate `ka`, clearance `cl` and volume `v`."""
    time, ke = jnp.maximum(time, 0.0), cl / v
    d, left = (ka - ke) * time, jnp.exp(-ke * time)
    close = jnp.abs(d) < 1e-3
    ratio = jnp.where(close, left * (1 - d * (1 / 2 - d * (1 / 6 - d / 24))), left - jnp.exp(-ka * time))
    return dose * time * ka / v * ratio / jnp.where(close, 1.0, d)


def one_compartment_iv(dose: Array, time: Array, cl: Array, v: Array) -> Array:
    """The concentration after one intravenous bolus."""
    return dose * (time >= 0) / v * jnp.exp(-cl / v * jnp.maximum(time, 0.0))


def _best(shape: Callable[[Array], Array], grid: Array, y: Array, weight: Array) -> tuple[Array, Array]:
    """The row of `grid` whose `shape` (n,), times its best multiple, is nearest to y; and that multiple."""

    def gain(point: Array) -> tuple[Array, Array]:
        curve = shape(point)
        along, size = (weight * curve * y).sum(), (weight * curve * curve).sum() + 1e-300
        return along * along / size, along / size

    gains, multiples = lax.map(gain, grid)
    return grid[gains.argmax()], multiples[gains.argmax()]


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(first, second), -1).reshape(-1, 2)


_GROWTH = _pairs(np.linspace(-0.25, 1.5, 22), np.outer([1, -1], np.geomspace(0.02, 1, 12)).ravel())
_RATES = np.geomspace(0.05, 100, 28)  # per the last time
# Swapping the two rates gives the same curve. Absorption is taken to be the quicker.
_ORAL = np.cumprod(_pairs(_RATES, np.geomspace(1.5, 500, 18)), 1)


def _guess_growth(inputs: Array, y: Array, weight: Array) -> Array:
    (time,) = inputs
    grid = _GROWTH * jnp.ptp(time) + jnp.array([time.min(), 0.0])
    point, asymptote = _best(lambda point: logistic_growth(time, jnp.ones(()), *point), grid, y, weight)
    return jnp.append(asymptote, point)


def _guess_oral(inputs: Array, y: Array, weight: Array) -> Array:
    dose, time = inputs
    (ke, ka), inverse = _best(
        lambda k: one_compartment(dose, time, k[1], k[0], jnp.ones(())), _ORAL / time.max(), y, weight
    )
    return jnp.stack([ka, ke / inverse, 1 / inverse])


def _guess_bolus(inputs: Array, y: Array, weight: Array) -> Array:
    dose, time = inputs
    ke, inverse = _best(lambda ke: one_compartment_iv(dose, time, ke, jnp.ones(())), _RATES / time.max(), y, weight)
    return jnp.stack([ke / inverse, 1 / inverse])


CURVES = {
    str(curve.identity): curve
    for curve in (
        Curve("logistic_growth", logistic_growth, ("time",), ("asymptote", "midpoint", "scale"), (), _guess_growth),
        Curve("one_compartment", one_compartment, ("dose", "time"), ("ka", "cl", "v"), ("ka", "cl", "v"), _guess_oral),
        Curve("one_compartment_iv", one_compartment_iv, ("dose", "time"), ("cl", "v"), ("cl", "v"), _guess_bolus),
    )
}
