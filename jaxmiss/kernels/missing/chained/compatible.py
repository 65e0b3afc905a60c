"""Imputation that is compatible with the analysis (Bartlett, Seaman, White and Carpenter, 2015).

A covariate's gaps are drawn from

    f(x_j | x_-j, y)  proportional to  f(y | x, psi) f(x_j | x_-j, phi),

where the first factor is the analysis, with its interactions and curves. Candidates come from the second factor, and
one of them or the present value is kept with probability proportional to the first. That leaves the target
invariant however few the candidates are, and unlike rejection sampling it takes a fixed time.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmiss.kernels.missing.chained import linear
from jaxmiss.kernels.missing.chained.categories import draw_multinomial
from jaxmiss.kernels.missing.chained.plan import CANDIDATES, Column, Plan
from jaxmiss.kernels.missing.chained.view import Drawn, View
from jaxmiss.kernels.numerics.scaling import whiten
from jaxmiss.kernels.numerics.sums import cross_products, take


class Formulas(NamedTuple):
    """What the expressions need to be evaluated."""

    plan: Plan
    x: Array  # (p, n), with NaN
    state: Any

    def columns(self, stored: Column, rows: Array | None = None) -> Column:
        """The `stored` columns, with the gaps of derived ones worked out afresh."""
        expressions = dict(self.plan.derived)

        def column(index: int) -> Array:
            if index not in expressions:
                return stored(index)
            given = take(self.x[index], rows)
            return jnp.where(jnp.isnan(given), expressions[index](column, self.state), given)

        return column

    def terms(self, column: Column) -> Array:
        assert self.plan.outcome is not None
        return self.plan.outcome.design(column, self.state)

    def basis(self, values: Array, weight: Array, keep: Array) -> Array:
        """T such that T' terms is well conditioned, whatever the units, and begins with a constant."""
        terms = jnp.nan_to_num(self.terms(values.__getitem__), posinf=0, neginf=0)
        centring = jnp.eye(len(terms)).at[0, 1:].set(-terms[1:] @ weight / weight.sum())
        rest = whiten(centring.T @ terms, weight, keep.at[0].set(False))
        return centring @ rest.at[0, 0].set(1.0)


def outcome_memory(plan: Plan, k: int) -> int:
    return 0 if plan.outcome is None else 2 * (plan.outcome.terms + k) + 1


def outcome(view: View, formulas: Formulas, values: Array, basis: Array) -> Drawn:
    """The analysis, with the view's predictors as further main effects. Its memory is (mode, psi, sigma)."""
    assert view.plan.outcome is not None
    terms = basis.T @ formulas.terms(values.__getitem__)
    finite = jnp.isfinite(terms).all(0)
    design, weight = jnp.vstack([jnp.where(finite, terms, 0.0), view.design]), view.weight * finite
    use = jnp.concatenate([basis.any(0), view.predictors.at[0].set(False)])
    if view.plan.outcome.linear:
        gram = cross_products(design, weight)
        mode, psi, sigma, events, involved = linear.draw_linear(
            view.uniform, gram, use, len(terms) + view.row, weight.sum()
        )
    else:
        posterior = draw_multinomial(view.uniform, design, use, view.values, weight, jnp.ones(1, bool), view.memory)
        (mode, psi, events, involved), sigma = posterior, jnp.array(1.0)
    eta, is_linear = psi @ design, view.plan.outcome.linear

    def sample(uniform: Array, rows: Array | None) -> Array:
        if is_linear:
            return linear.sample_normal(view, eta, sigma, uniform, rows)
        return 1.0 * (uniform < jax.nn.sigmoid(eta + (0.0 if view.delta is None else view.delta)))

    return Drawn(sample, events, involved[len(terms) :], jnp.concatenate([mode, psi, sigma[None]]))


def weigh(
    key: Array,
    view: View,
    proposal: Drawn,
    formulas: Formulas,
    values: Array,
    column: Array,
    basis: Array,
    memory: Array,
    y: Array,
) -> Array:
    """New values of `column`, given the `outcome`'s memory and its response `y`, NaN where that is missing."""
    assert view.plan.outcome is not None
    is_linear, size = view.plan.outcome.linear, len(basis) + len(view.design)
    psi, sigma = memory[size : 2 * size], memory[2 * size]
    slopes, offset = basis @ psi[: len(basis)], psi[len(basis) :] @ view.design

    def fill(rows: Array, real: Array, result: Array) -> Array:
        uniform = jax.random.uniform(jax.random.fold_in(key, rows[0]), (CANDIDATES + 1, len(rows)))
        options = jnp.vstack([take(view.values, rows), proposal.sample(uniform[1:], rows)])
        repeated = jnp.broadcast_to(rows, options.shape).ravel()

        def stored(index: int) -> Array:
            return jnp.where(index == column, options, take(values[index], rows)).ravel()

        eta = (slopes @ formulas.terms(formulas.columns(stored, repeated))).reshape(options.shape) + take(offset, rows)
        seen = take(y, rows)
        logs = -(((seen - eta) / sigma) ** 2) / 2 if is_linear else jax.nn.log_sigmoid((2 * seen - 1) * eta)
        # A candidate outside the formula's domain has no weight.
        logs = jnp.where(jnp.isfinite(eta), jnp.where(jnp.isnan(seen), 0.0, logs), -1e300)
        cumulative = jnp.tri(len(logs)) @ jnp.exp(logs - logs.max(0))
        chosen = (cumulative[:-1] <= uniform[0] * cumulative[-1]).sum(0)
        return result.at[jnp.where(real, rows, len(y))].set(
            jnp.take_along_axis(options, chosen[None], 0)[0], mode="drop"
        )

    return view.gaps.loop(view.plan, fill, view.values)
