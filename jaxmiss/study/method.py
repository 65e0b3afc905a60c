"""What a built-in study method is: a section of options that calls the library's own kernels."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmiss.errors import InputError
from jaxmiss.kernels.estimands import Coefficients, Estimands, Estimates
from jaxmiss.kernels.numerics.links import Link
from jaxmiss.models.gaps import mechanism
from jaxmiss.study.schema import Missing, Section


class Sample(NamedTuple):
    """One replicate's data, each (n, p)."""

    complete: Array
    observed: Array
    test: Array | None = None  # new complete rows, in a logistic study


def plan_gaps(columns: list[str], missing: Missing, default: list[str] | None) -> tuple[mechanism.Mechanism, bool]:
    """A config's mechanism, and whether it is monotone. Unless it lists columns, it removes the `default` ones."""
    if missing.monotone is not None:
        raise InputError("monotone is for longitudinal data. For other data, use mechanism = 'dropout'.")
    settings = missing.model_dump(exclude={"monotone"})
    if default is not None and missing.columns is None:
        kept = (missing.drivers or default[:1]) if missing.mechanism in ("mar", "dropout") else []
        settings["columns"] = [name for name in default if name not in kept] or default
    return mechanism.plan(list(columns), **settings), missing.mechanism == "dropout"


@dataclass(frozen=True, kw_only=True)
class Targets:
    """The terms of a data model that brings its own, with all that its methods may know. Equal ones share code."""

    family: ClassVar[str]
    terms: tuple[str, ...]
    response: int
    predictors: tuple[int, ...]
    hidden: tuple[int, ...] = ()  # latent columns, last: they can drive the gaps, and are NaN in the observed data

    def names(self, columns: list[str]) -> list[str]:
        return list(self.terms)

    @property
    def links(self) -> np.ndarray:
        kinds = {"var": Link.LOG, "cor": Link.FISHER_Z}
        return np.array([kinds.get(term.partition("[")[0], Link.IDENTITY) for term in self.terms])

    @property
    def featured(self) -> list[str]:
        """The terms that the report plots by default."""
        return list(self.terms[:4])

    @property
    def analysed(self) -> list[str]:
        """The terms that `analyse` estimates, which come first."""
        return list(self.terms)

    def analyse(self, x: Array) -> Estimates:
        """The usual analysis of data without gaps, as `full_data`, `complete_case` and imputation methods run it."""
        raise NotImplementedError

    def gaps(self, columns: list[str], missing: Missing) -> tuple[mechanism.Mechanism, bool]:
        """The mechanism, and whether it is monotone."""
        return plan_gaps(columns, missing, [columns[j] for j in self.predictors] or [columns[self.response]])


@dataclass(frozen=True)
class Design:
    """What a method may know of a scenario. Scenarios with equal designs share compiled code."""

    n: int
    p: int
    amputed: tuple[int, ...]
    drivers: tuple[int, ...]  # the complete columns that the gaps may depend on
    estimands: Estimands | Coefficients | Targets
    monotone: bool = False  # whether a row that lacks one amputed column lacks all later ones

    @property
    def family(self) -> str:
        if isinstance(self.estimands, Targets):
            return self.estimands.family
        return "logistic" if isinstance(self.estimands, Coefficients) else "normal"

    @property
    def moments(self) -> Estimands:
        assert isinstance(self.estimands, Estimands)
        return self.estimands

    def visible(self, x: Array) -> Array:
        """`x` without the latent columns, which come last."""
        return x[:, : self.p - len(self.estimands.hidden)] if isinstance(self.estimands, Targets) else x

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
    families: ClassVar[tuple[str, ...]] = ("normal", "logistic", "longitudinal", "contaminated", "nonlinear")

    def __call__(self, key: Array, sample: Sample, design: Design) -> Estimates:
        raise NotImplementedError

    def terms(self, design: Design) -> list[str] | None:
        """The terms of its answer, in order, if they are not just those of the design's estimands."""
        return design.estimands.analysed if isinstance(design.estimands, Targets) else None

    def cells(self, design: Design) -> int:
        """About how many numbers one replicate holds at a time."""
        return 6 * design.n * design.p
