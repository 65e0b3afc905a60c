"""Predictions of a generalised or nonlinear mixed model, and the linear model that matches it at the modes."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmiss.models import mixed
from jaxmiss.models.integrated.problem import Estimate, Problem
from jaxmiss.models.mixed.conditioning import Basis
from jaxmiss.models.mixed.dataset import Dataset, Encoded
from jaxmiss.models.mixed.layout import Arrays, Layout, arrange

DIFFERENCE = 1e-5


class Working(NamedTuple):
    """What Henderson's equations need of a problem and of its fit."""

    data: Dataset
    basis: Basis
    arrays: Arrays
    layout: Layout
    theta: Any
    variance: float = 1.0


class Predictor:
    """The link of the mean of n rows, given the groups `codes` of each term; where -1, averaged over the groups."""

    def __init__(self, problem: Problem, estimate: Estimate, encoded: Encoded, codes: list[np.ndarray]) -> None:
        self.problem, self.fit, self.codes, self.inputs = problem, estimate.fit, codes, encoded.offset
        basis, (fixed, random), r = problem.basis, problem.targets, len(problem.steps)
        self.x, self.z = (
            basis.fixed.T @ encoded.x[problem.keep],
            [b.T @ z for b, z in zip(basis.random, encoded.z, strict=True)],
        )
        self.belongs = [np.eye(r)[:, targets] for targets in random]
        self.phi = np.eye(r)[:, fixed] * self.fit.x[: len(self.x)] @ self.x
        parts = self.belongs, self.z, problem.factors(self.fit.x), problem.modes(self.fit.modes), codes
        for belongs, z, factor, u, code in zip(*parts, strict=True):
            self.phi += belongs @ (z * (u @ factor.T)[code].T * (code >= 0))

    def centre(self, shift: Any = 0.0, x: np.ndarray | None = None, average: bool = True) -> np.ndarray:
        """With `shift` added to phi, and the variances of other parameters `x`."""
        parts = self.belongs, self.problem.factors(self.fit.x if x is None else x), self.z, self.codes
        loadings = [
            np.einsum("re,ek,en->rkn", belongs, factor, z * (code < 0))
            for belongs, factor, z, code in zip(*parts, strict=True)
            if average and (code < 0).any()
        ]
        nothing = np.zeros((len(self.phi), 0, self.phi.shape[1]))
        return self.problem.centre(self.phi + shift, np.concatenate([nothing, *loadings], 1), self.inputs)

    def slopes(self, average: bool = True) -> tuple[np.ndarray, list[np.ndarray]]:
        """The derivatives of `centre` in the coefficients, and in each term's effects."""
        shifts, (fixed, random) = np.diag(DIFFERENCE * self.problem.steps)[:, :, None], self.problem.targets
        own = np.array(
            [(self.centre(h, None, average) - self.centre(-h, None, average)) / (2 * h.sum()) for h in shifts]
        )
        return self.x * own[fixed], [z * own[targets] for z, targets in zip(self.z, random, strict=True)]

    def variance(self, equations: "mixed.equations.Equations", average: bool) -> np.ndarray:
        """By the delta method, plus that of the known groups' effects given the data."""
        (x, z), fit, p = self.slopes(average), self.fit, len(self.x)
        gradient, given = np.zeros((len(fit.x), x.shape[1])), np.zeros(x.shape[1])
        gradient[:p] = x
        if any((code >= 0).any() for code in self.codes):
            rows, c, outer = (
                equations.split(equations.rows(x, z, self.codes)),
                equations.given_fixed,
                equations.is_outer,
            )
            # The modes move when the coefficients do, which takes back part of their effect.
            gradient[:p] = (rows.rest @ (np.eye(len(c)) - c @ equations.schur)[:, ~outer]).T
            given = equations.products(rows, rows, c)
        if average and any((code < 0).any() for code in self.codes):
            for j in range(p, p + self.problem.model.covariance.k):
                h = DIFFERENCE * np.eye(len(fit.x))[j]
                gradient[j] = (self.centre(0.0, fit.x + h) - self.centre(0.0, fit.x - h)) / (2 * DIFFERENCE)
        return given + (fit.cov @ gradient * gradient).sum(0)


def of_rows_used(problem: Problem, estimate: Estimate, population: bool = False) -> Predictor:
    codes = [np.full(problem.data.n, -1) if population else term.grouping.codes for term in problem.data.terms]
    return Predictor(problem, estimate, problem.data.encode(), codes)


def of_frame(
    problem: Problem, estimate: Estimate, frame: pd.DataFrame, population: bool
) -> tuple[Predictor, np.ndarray]:
    """The predictor, and which rows have a prediction."""
    for grouping in () if population else problem.data.groupings.values():
        grouping.require(frame)
    encoded, known = problem.data.encode_frame(frame)
    codes = [np.full(len(frame), -1) if population else term.grouping.find(frame) for term in problem.data.terms]
    return Predictor(problem, estimate, encoded, codes), known & problem.hypotheses.estimable(encoded.x.T)  # type: ignore[attr-defined]


def equations(problem: Problem, estimate: Estimate) -> "mixed.equations.Equations":
    """Henderson's equations of the linear model whose modes and curvature are this model's."""
    predictor, data = of_rows_used(problem, estimate), problem.data
    (x, z), weight = predictor.slopes(), np.asarray(problem.moments(estimate).information)
    weight = np.maximum(
        weight * (data.weight if problem.discrete and data.weight is not None else 1.0), 1e-12 * weight.max()
    )
    arrays = Arrays(x, np.zeros(data.n), weight, z, predictor.codes)
    working: Any = Working(data, problem.basis, arrays, arrange(arrays), np.zeros(0))
    result = mixed.equations.Equations(working, working, problem.factors(estimate.fit.x))
    for index, u in zip(result.index, problem.modes(estimate.fit.modes), strict=True):
        result.effects[index] = u
    return result
