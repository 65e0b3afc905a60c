"""Least squares on imputed outcomes, for every delta at once. These functions take NumPy or JAX arrays.

The `design` (q, N) has orthonormal rows, so the coefficients of y are design @ y. The response is the imputed
outcome plus delta @ `marks`, where each row of `marks` (D, N) flags the values that one delta moves. The estimates
are linear in delta and their covariance is quadratic.
"""

from typing import Any, NamedTuple

from jaxmiss.kernels.missing import pooling


class Ancova(NamedTuple):
    """The first of the 1 + D responses is the outcome, and the others are the marks."""

    coefficients: Any  # (1 + D, q)
    total: Any  # (1 + D, q, 1 + D, q): their covariance
    each: Any = None  # (m, q): the outcome's coefficients in each imputation, less their mean
    df: Any = float("inf")  # with complete data

    def pooled(self, contrasts: Any, variance: Any, xp: Any) -> pooling.Pooled:
        """Rubin's figures for `contrasts` (q,) or (r, q) that have this total `variance`."""
        estimates = self.each @ contrasts.T
        within = variance - (1 + 1 / len(estimates)) * estimates.var(0, ddof=1)
        return pooling.rubin(estimates, xp.asarray(within)[None], self.df, xp)

    def freedom(self, contrasts: Any, variance: Any, xp: Any) -> Any:
        return 0 * variance + self.df if self.each is None else self.pooled(contrasts, variance, xp).df

    def at(self, delta: Any, xp: Any) -> tuple[Any, Any]:
        """The coefficients and their covariance for `delta` (D,)."""
        weights = xp.append(1.0, delta)
        return weights @ self.coefficients, xp.einsum("a,aibj,b->ij", weights, self.total, weights)


def jackknife(design: Any, known: Any, totals: Any, own: Any, xp: Any) -> Ancova:
    """Row i of `totals` (N + 1, q) and `own` (N + 1,) is `strategies.projected` for the imputation model without
    subject i, and the last is for the model with all. `known` (1 + D, N) is a part of the outcome that no model
    changes, and then the marks.
    """
    n, first = design.shape[1], xp.arange(len(known)) == 0
    coefficients = known @ design.T + first[:, None] * totals[:, None]
    residuals = known.T + first * own[:n, None] - (coefficients[:n] * design.T[:, None]).sum(-1)
    spare = 1 - (design * design).sum(0)
    # A subject with a coefficient of its own has no residual, and its leaving changes none of the others.
    pull = design.T / xp.where(spare > 1e-9, spare, xp.inf)[:, None]
    each = coefficients[:n] - coefficients[n] - residuals[..., None] * pull[:, None]
    deviations = (each - each.mean(0)).reshape(n, -1)
    return Ancova(coefficients[n], (deviations.T @ deviations * (n - 1) / n).reshape(each.shape[1:] * 2))


def rubin(design: Any, known: Any, completed: Any, df: Any, xp: Any) -> Ancova:
    """Rubin's rules over the imputed outcomes ``known[0] + completed`` (m, N), whose analyses have `df`."""
    m, q, first = len(completed), len(design), xp.arange(len(known)) == 0
    spread = completed - completed.mean(0)
    responses = known + first[:, None] * completed.mean(0)
    coefficients, each = responses @ design.T, spread @ design.T
    residuals, corner = responses - coefficients @ design, xp.outer(first, first)
    within = (residuals @ residuals.T + corner * ((spread * spread).sum() - (each * each).sum()) / m) / df
    between = each.T @ each / (m - 1)
    total = xp.einsum("ab,ij->aibj", within, xp.eye(q)) + xp.einsum("ab,ij->aibj", corner * (1 + 1 / m), between)
    return Ancova(coefficients, total, each, df)
