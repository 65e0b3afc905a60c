"""Drawing missing covariates from the covariate model, for Metropolis steps and for importance sampling.

Missing categories come from their sequence of multinomial models, and then the missing continuous covariates from
their normal distribution given the observed ones. What that leaves out of the joint density is the draw's weight.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.em import rows as layouts
from jaxmiss.kernels.numerics import linalg
from jaxmiss.kernels.numerics.gaussian import Gaussian
from jaxmiss.kernels.regression import categorical, integral
from jaxmiss.kernels.regression import model as joint
from jaxmiss.kernels.regression.model import Basis, Data, Model, Parameters


class Normal(NamedTuple):
    """The continuous covariates' residual distribution, factorised once for all the draws that share it."""

    model: Gaussian
    root: Array  # of the precision

    @classmethod
    def of(cls, theta: Parameters) -> "Normal":
        q = len(theta.slopes)
        model = Gaussian.of(jnp.zeros(q), linalg.unvech(theta.cov, q))
        return cls(model, linalg.cholesky(model.precision))


def exponential(normals: Array) -> Array:
    """Standard exponential draws from pairs (2, ...) of standard normals, to spare a call to the generator."""
    return (normals[0] ** 2 + normals[1] ** 2) / 2


class Sampler:
    def __init__(self, model: Model, rows: Data, basis: Basis) -> None:
        self.model, self.rows, self.basis = model, rows, basis
        self.q, self.n = rows.x.shape
        self.layout = layouts.arrange(rows.x, jnp.arange(self.q), rows.weight > 0) if self.q else None

    @property
    def normals_needed(self) -> int:
        """The rows of standard normals (rows, n) that `draw` takes."""
        return self.q + 2 * len(self.model.levels)

    def _categories(self, theta: Parameters, current: Data, fresh: bool, normals: Array) -> tuple[Data, Array]:
        """Draws where `fresh`, and the log probability of the categories that are observed."""
        log_weight = jnp.zeros(self.n)
        for j, coefficients in enumerate(theta.categories):
            logs = categorical.log_probabilities(coefficients, joint.regressors(self.model, current, j))
            drawn = (jnp.cumsum(jnp.exp(logs[:-1]), 0) < jnp.exp(-exponential(normals[2 * j :]))).sum(0)
            missing = self.rows.codes[j] < 0
            code = jnp.where(missing & fresh, drawn, current.codes[j])
            log_weight += jnp.where(~missing & (code == jnp.arange(len(logs))[:, None]), logs, 0.0).sum(0)
            current = current._replace(codes=current.codes.at[j].set(code.astype(current.codes.dtype)))
        return current, log_weight

    def draw(
        self, theta: Parameters, normal: Normal, current: Data, normals: Array, memory: float
    ) -> tuple[Data, Array]:
        """New values for the gaps, and the log density of the observed covariates given the drawn categories.

        With `memory` 0 the draw is independent of `current`. Otherwise the categories stay, and the continuous
        gaps keep that correlation with their current values, a move that also leaves the model's distribution as it is.
        """
        current, log_weight = self._categories(theta, current, memory == 0, normals[self.q :])
        if self.layout is None:
            return current, log_weight
        mean = linalg.transform(theta.slopes, joint.mean_regressors(self.model, current, self.basis))
        residual = current.x - mean
        # The current gaps differ from their conditional mean by C (K residual), and a draw by -C noise.
        noise = (1 - memory**2) ** 0.5 * linalg.transform(normal.root, normals[: self.q])
        if memory:
            noise -= memory * linalg.transform(normal.model.precision, residual)
        values, noise = layouts.lay_out(self.layout, residual), layouts.lay_out(self.layout, noise)
        layout = self.layout._replace(blocks=self.layout.blocks._replace(values=values))
        residual, log_density = (layouts.join(layout, a, self.n) for a in layouts.fill(layout, normal.model, noise))
        return current._replace(
            x=jnp.where(jnp.isnan(self.rows.x), mean + residual, self.rows.x)
        ), log_weight + log_density[0]

    def eta(self, theta: Parameters, current: Data) -> Array:
        """The linear predictor."""
        return theta.beta @ joint.design(self.model, current, self.basis)

    def response(self, theta: Parameters, y: Array, eta: Array) -> Array:
        """The log density of `y` given completed covariates."""
        return integral.response(y, eta, None, jnp.exp(theta.log_variance[0]) if self.model.linear else None)[0]

    def missingness(self, theta: Parameters, current: Data) -> Array:
        """The log probability of each row's pattern of gaps, under NI-."""
        if not self.model.ni:
            return jnp.zeros(self.n)
        return joint.log_pattern(self.model, current, self.basis, theta.missingness, joint.observed(self.rows))
