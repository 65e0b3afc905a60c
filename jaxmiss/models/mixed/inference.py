"""The covariance of a linear mixed model's coefficients, and its degrees of freedom, in the kernels' units."""

from typing import Any

import numpy as np

from jaxmiss.batch.effort import call
from jaxmiss.errors import InputError, warn
from jaxmiss.kernels.mixed.inference import kenward_roger, satterthwaite
from jaxmiss.models.contrasts import wald
from jaxmiss.models.mixed.problem import Problem
from jaxmiss.tables.formula.grouped import parents


class Satterthwaite:
    label = "Satterthwaite's df"

    def __init__(self, fit: Any) -> None:
        self.fit, self.cov, self.weights = fit, fit.cov, fit.observed

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        return satterthwaite(contrasts, self.fit.cov, self.fit.slopes, self.weights)

    def joint(self, contrasts: np.ndarray, estimate: np.ndarray) -> tuple[float, float]:
        """F and its denominator's degrees of freedom, after Fai and Cornelius (1996)."""
        cov, rank = contrasts @ self.cov @ contrasts.T, len(contrasts)
        each = self.df(np.linalg.eigh(cov)[1].T @ contrasts)
        if np.ptp(each) < 1e-8 or each.min() <= 2:
            return wald(estimate, cov) / rank, float(each.mean()) if np.ptp(each) < 1e-8 else 2.0
        mean = (each / (each - 2)).sum()
        return wald(estimate, cov) / rank, float(2 * mean / (mean - rank))


class KenwardRoger(Satterthwaite):
    label = "Kenward and Roger's errors and df"

    def __init__(self, problem: Problem, fit: Any) -> None:
        self.fit, layout = fit, problem.layout
        self.cov, self.weights = call(kenward_roger, layout.model, layout.rows, fit, hasty=layout.cells < 1e6)

    def joint(self, contrasts: np.ndarray, estimate: np.ndarray) -> tuple[float, float]:
        """The scaled F and its denominator's degrees of freedom, by section 4 of Kenward and Roger (1997)."""
        q, statistic = len(contrasts), wald(estimate, contrasts @ self.cov @ contrasts.T) / len(contrasts)
        if q == 1:
            return statistic, float(self.df(contrasts)[0])
        basis = np.linalg.qr(contrasts.T)[0].T
        slopes = np.linalg.solve(basis @ self.fit.cov @ basis.T, basis @ self.fit.slopes @ basis.T)
        traces = np.einsum("iaa->i", slopes)
        a1, a2 = traces @ self.weights @ traces, np.einsum("ij,iab,jba", self.weights, slopes, slopes, optimize=True)
        b, g = (a1 + 6 * a2) / (2 * q), ((q + 1) * a1 - (q + 4) * a2) / ((q + 2) * a2)
        c1, c2, c3 = np.array([g, q - g, q + 2 - g]) / (3 * q + 2 * (1 - g))
        ratio = ((1 - a2 / q) / (1 - c2 * b)) ** 2 * (1 + c1 * b) / (q * (1 - c3 * b))
        df = 4 + (q + 2) / (q * ratio - 1)
        return float(statistic * df * (1 - a2 / q) / (df - 2)), float(df)


class ClusterRobust(Satterthwaite):
    """Bell and McCaffrey's (2002) CR2 on the whitened rows, with their degrees of freedom, as in R's mmrm.

    With M_j = X_j' V_j^-1 X_j in coordinates where the M_j sum to I, cluster j's score is multiplied by (I - M_j)^-1/2.
    """

    def __init__(self, problem: Problem, fit: Any, name: str, codes: np.ndarray) -> None:
        from jaxmiss.models.mixed.equations import Equations, indicators

        for other, grouping in problem.data.groupings.items():
            if parents(grouping.codes, codes) is None:
                raise InputError(
                    f"Robust errors need independent clusters, but some {other!r} lie in several {name!r}."
                )
        count, p = int(codes.max()) + 1, len(fit.beta)
        if count < 2 or count * p * p > 1e8:
            raise InputError(f"Robust errors need from 2 to {10**8 // p**2:,} clusters; {name!r} has {count:,}.")
        equations, self.label = Equations(problem, fit), f"CR2 errors by {name}"
        self._root, total = np.linalg.cholesky(equations.fixed_cov), indicators(codes)
        x = equations.x @ self._root
        weighted = equations.less_random(x)
        self._shares = np.stack([total @ (weighted * column[:, None]) for column in x.T], axis=1)
        values, vectors = np.linalg.eigh(np.eye(p) - self._shares)
        self._inflate = vectors * np.where(values > 1e-9, np.maximum(values, 1e-9) ** -0.5, 0.0)[:, None] @ vectors.mT
        scores = (self._inflate @ (total @ (x * equations.residuals[:, None]))[..., None])[..., 0] @ self._root.T
        self.cov = scores.T @ scores

    def _wishart_df(self, contrasts: np.ndarray) -> float:
        """Those of the Wishart matrix with the mean and total variance of the contrasts' estimated covariance."""
        a = self._inflate @ (contrasts @ self._root).T
        b = self._shares @ a
        values, vectors = np.linalg.eigh((a.mT @ b - b.mT @ b).sum(0))
        if not values[0] > 1e-12 * values[-1] > 0:
            return np.nan
        a, b = (v @ (vectors / np.sqrt(values)) for v in (a, b))
        own, shared, across = a.mT @ b, b.mT @ b, np.tensordot(b, b, (0, 0))
        traces = np.einsum("gss->g", own), np.einsum("gss->g", shared)
        total = (own * (own - 2 * shared)).sum() + traces[0] @ (traces[0] - 2 * traces[1])
        return len(values) * (len(values) + 1) / (total + (across * (across + across.swapaxes(1, 3))).sum())

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        return np.array([self._wishart_df(contrast[None]) for contrast in contrasts])

    def joint(self, contrasts: np.ndarray, estimate: np.ndarray) -> tuple[float, float]:
        """Hotelling's T-squared approximation of Pustejovsky and Tipton (2018), which they call HTZ."""
        q, freedom = len(contrasts), self._wishart_df(contrasts)
        if len(self._shares) <= q or not freedom - q + 1 > 0:
            warn(f"{len(self._shares)} clusters are too few for a robust test of {q} contrasts at once, so it is NaN.")
            return np.nan, np.nan
        statistic = wald(estimate, contrasts @ self.cov @ contrasts.T)
        return statistic * (freedom - q + 1) / (freedom * q), freedom - q + 1
