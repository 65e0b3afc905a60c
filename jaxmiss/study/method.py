"""What a built-in study method is: a section of options that calls the library's own kernels."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.kernels.estimands import Coefficients, Estimands, Estimates
from jaxmiss.study.schema import Section


class Sample(NamedTuple):
    """One replicate's data, each (n, p)."""

    complete: Array
    observed: Array
    test: Array | None = None  # new complete rows, in a logistic study


@dataclass(frozen=True)
class Design:
    """What a method may know of a scenario. Scenarios with equal designs share compiled code."""

    n: int
    p: int
    amputed: tuple[int, ...]
    drivers: tuple[int, ...]  # the complete columns that the gaps may depend on
    estimands: Estimands | Coefficients

    @property
    def family(self) -> str:
        return "logistic" if isinstance(self.estimands, Coefficients) else "normal"

    @property
    def moments(self) -> Estimands:
        assert isinstance(self.estimands, Estimands)
        return self.estimands

    @property
    def incomplete(self) -> Array:
        return jnp.array(self.amputed, jnp.int32)

    @property
    def kept(self) -> np.ndarray:
        return np.array([j for j in range(self.p) if j not in self.amputed], int)

    @property
    def parameters(self) -> int:
        """How many means, variances and covariances there are."""
        return self.p * (self.p + 3) // 2


class Method(Section):
    name: ClassVar[str]
    families: ClassVar[tuple[str, ...]] = ("normal", "logistic")

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        raise NotImplementedError

    def cells(self, design: Design) -> int:
        """About how many numbers one replicate holds at a time."""
        return 6 * design.n * design.p
