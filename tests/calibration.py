"""Simulation-based calibration of the Gibbs sampler (Talts and others), from a NumPy statement of each prior.

Parameters are drawn from the prior and data from the model. If the sampler is right, the rank of each true value among
its posterior draws is uniform. The models have no intercept, whose flat prior could not be drawn from.
"""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from jaxmiss.kernels.bayes import gaps, sampler, sweep
from jaxmiss.kernels.bayes.problem import Data, Grouping, Groups, Model, Nesting, Priors, Shared, Sites
from jaxmiss.kernels.numerics.scaling import Scaling
from jaxmiss.kernels.regression import model as joint

N, KEPT = 24, 19
ROWS = np.arange(N)
DEGREES = [1, 2, 3, 4, 5, 8, 10, 15, 20, 30, 50]
_rng = np.random.default_rng(0)
X, SLOPE = _rng.normal(size=(2, N)), _rng.normal(size=N)
PLACES, STEPS = _rng.uniform(size=(2, 8)), np.r_[0, _rng.uniform(0.5, 2, 10), 0]
SEEN = ROWS % 11 != 3
X /= np.sqrt((X[:, SEEN] ** 2).mean(1, keepdims=True))
SLOPE = (SLOPE - SLOPE[SEEN].mean()) / SLOPE[SEEN].std()
Z = np.stack([np.ones(N), SLOPE])


@dataclass(frozen=True)
class Products:
    """The design (x1, x2, a category), with x1 x2 in place of x2 unless it is `linear`."""

    linear: bool

    def __call__(self, x, codes, fixed, state):
        return jnp.stack([x[0], x[1] * (1 if self.linear else x[0]), 1.0 * (codes[0] == 1)])


def _with_gaps(linear, **options):
    covariates = joint.Model(Products(linear), linear=True, levels=(3,))
    return Model(prior="normal", intercept=False, covariates=covariates, linear_in_gaps=linear, **options)


CASES = {
    "EH, horseshoe, nested groups": Model(
        "eh", True, "horseshoe", False, (Grouping(4), Grouping(8, (0, 0))), (Nesting(0, 1, 0, 0),)
    ),
    "t, space, level": Model("t", True, "normal", False, processes=("gaussian", "level")),
    "normal, gaps": _with_gaps(True, errors="normal"),
    "EH": Model("eh", False, "normal", False),
    "normal, uncorrelated slopes": Model("normal", False, "normal", False, (Grouping(8, (0, 1)),)),
    "EH, groups, space": Model("eh", False, "normal", False, (Grouping(4),), processes=("matern",)),
    "EH, gaps in a product": _with_gaps(False, errors="eh"),
    "Cauchy, gaps in groups": _with_gaps(True, errors="cauchy", groups=(Grouping(8),), shared=Shared(0, (0,), (0,))),
}


def _errors(rng, model, truth):
    if model.errors == "eh":
        s, gamma = rng.beta(2, 4), rng.gamma(12, 1 / 4) if model.estimate_tail else 3.0
        truth |= {"s": s} | ({"tail": gamma} if model.estimate_tail else {})
        u = np.expm1(np.minimum(rng.random(N) ** (-1 / gamma) - 1, 400))
        return rng.normal(size=N) * np.where(rng.random(N) < s, np.sqrt(u), 1)
    if model.estimate_tail:
        truth["tail"] = rng.choice(DEGREES)
    return rng.normal(size=N) if model.errors == "normal" else rng.standard_t(truth.get("tail", 1), N)


def _group_effects(rng, grouping, index, truth, name):
    blocks = np.array(grouping.blocks)
    cov = np.zeros((len(blocks),) * 2)
    for own in (np.flatnonzero(blocks == label) for label in set(blocks)):
        cov[np.ix_(own, own)] = stats.invwishart.rvs(len(own) + 1, 4 * np.diag(rng.gamma(0.5, size=len(own))), 1, rng)
    effects = np.linalg.cholesky(cov) @ rng.normal(size=(len(blocks), grouping.size))
    truth |= {f"{name} cov {i}{j}": cov[i, j] for i, j in zip(*np.nonzero(np.tril(cov)), strict=True)}
    truth |= {f"{name} effect {g}": effects[-1, g] for g in (0, -1)}  # the last group has no rows
    return (Z[: len(blocks)] * effects[:, index]).sum(0)


def _process(rng, kind, index, truth):
    sd = truth[f"{kind} 0"] = abs(rng.standard_t(2))
    if kind == "level":
        values = sd * np.cumsum(np.sqrt(STEPS) * rng.normal(size=len(STEPS)))
    else:
        reach = truth[f"{kind} 1"] = 0.25 * rng.lognormal()
        d = np.linalg.norm(PLACES[:, :, None] - PLACES[:, None], axis=0) / reach
        correlation = np.exp(-d * d / 2) if kind == "gaussian" else (1 + 3**0.5 * d) * np.exp(-(3**0.5) * d)
        values = sd * np.linalg.cholesky(correlation + 1e-8 * np.eye(8)) @ rng.normal(size=8)
    truth[f"{kind} value"] = values[3]
    return values[index]


def _normal_covariates(rng, q, z):
    cov = np.atleast_2d(stats.invwishart.rvs(q + 1, 0.01 * np.eye(q), 1, rng))
    root = np.linalg.cholesky(cov)
    slopes = root @ rng.normal(size=(q, len(z))) * 10
    return slopes @ z + root @ rng.normal(size=(q, z.shape[1])), slopes, cov


def _covariates(rng, model, truth):
    """With `shared`, the category and x1 belong to six groups of four rows."""
    logits, unit = np.r_[0, 5 * rng.normal(size=2)], ROWS // 4 if model.shared else ROWS
    codes = rng.choice(3, unit.max() + 1, p=np.exp(logits) / np.exp(logits).sum())
    z = np.vstack([codes >= 0, codes == 1, codes == 2]) * 1.0
    x, slopes, cov = _normal_covariates(rng, 1 if model.shared else 2, z)
    if model.shared:
        own, slopes, cov = _normal_covariates(rng, 1, np.vstack([z[:1], x, z[1:]])[:, unit])
        truth["shared covariate"], x = x[0, 0], np.vstack([x[:, unit], own])
    else:
        truth["logit"] = logits[1]
    truth |= {"covariate slope": slopes[0, 1], "covariance": cov[-1, 0]}
    shown = np.where([unit % 4 == 0, ROWS % 6 == 0], np.nan, x), np.where(unit % 5 == 0, -1, codes[None, unit])
    rows = joint.Data(np.zeros(N), np.ones(N), *shown, np.zeros((0, N)), np.zeros((0, N)))
    return np.asarray(model.covariates.design(x, codes[None, unit], None, None)), rows


def simulate(rng, model):
    """The true values by name, and the data."""
    truth = {"sigma": abs(rng.standard_cauchy())}
    x, covariates = _covariates(rng, model, truth) if model.covariates else (X, None)
    if model.groups and model.processes:  # two kinds of effect trade their means through a constant, or else slowly
        x = np.stack([x[0], np.ones(N)])
    scales = np.full(len(x), 2.5)
    if model.prior == "horseshoe":
        truth["tau"] = abs(rng.standard_cauchy())
        scales = truth["sigma"] * truth["tau"] * np.abs(rng.standard_cauchy(len(x)))
    beta = scales * rng.normal(size=len(x))
    truth |= {f"beta {j}": value for j, value in enumerate(beta)}
    y = beta @ x + truth["sigma"] * _errors(rng, model, truth)
    groups = [Groups(ROWS // (8 if g.size == 4 else 4), Z[: len(g.blocks)]) for g in model.groups]
    sites = [Sites(ROWS % 11, STEPS) if kind == "level" else Sites(ROWS % 7, PLACES) for kind in model.processes]
    for j, grouping in enumerate(model.groups):
        y += _group_effects(rng, grouping, groups[j].of_row, truth, f"group {j}")
    for kind, own in zip(model.processes, sites, strict=True):
        y += _process(rng, kind, own.of_row, truth)
    stand_in = np.ones_like(x) if model.covariates else x  # so that the prior's units are 1 whatever was drawn
    return truth, Data(np.where(SEEN, y, np.nan), stand_in, None, tuple(groups), tuple(sites), covariates)


def _named(model, snapshots):
    p = snapshots.parameters
    named = {"sigma": p.sigma, "s": p.share, "tail": p.tail, "tau": p.shrinkage}
    named |= {f"beta {j}": p.beta[..., j] for j in range(p.beta.shape[-1])}
    for g, (cov, effects) in enumerate(zip(p.covariances, snapshots.groups, strict=True)):
        named |= {f"group {g} cov {i}{j}": cov[..., i, j] for i, j in np.ndindex(cov.shape[-2:])}
        named |= {f"group {g} effect {j}": effects[..., -1, j] for j in (0, -1)}
    for kind, own, values in zip(model.processes, p.processes, snapshots.processes, strict=True):
        named |= {f"{kind} {j}": own[..., j] for j in range(own.shape[-1])} | {f"{kind} value": values[..., 3]}
    if kept := snapshots.covariates:
        named |= {
            "covariate slope": kept.theta.slopes[..., 0, 1],
            "covariance": kept.theta.cov[..., -2 + bool(model.shared)],
        }
        named |= (
            {"shared covariate": kept.x[..., 0, 0]} if model.shared else {"logit": kept.theta.categories[0][..., 0, 0]}
        )
    return named


def ranks(model, count, stride, seed=0):
    """For each parameter, `count` ranks from 0 to KEPT, among draws `stride` sweeps apart."""
    rng, spare = np.random.default_rng(seed), 11
    truths, data = zip(*(simulate(rng, model) for _ in range(count)), strict=True)
    priors = Priors(scale=1.0, share=(2.0, 4.0), gamma=(12.0, 4.0), tail=1.0 if model.errors == "cauchy" else 3.0)

    def run(keys, data):
        problem, start = sampler.prepare(keys, model, data, priors)
        if model.covariates:  # the covariates' prior is in standardised units, and these were drawn in them
            basis = problem.gaps.basis._replace(x=Scaling(jnp.zeros(2), jnp.ones(2), jnp.ones(2, bool)))
            problem = problem._replace(gaps=gaps.Layout(data.covariates, basis))
            first = jax.tree.map(lambda a: a[None], gaps.start(sweep.covariate_tiers(model, problem)))
            start = start._replace(state=start.state._replace(gaps=first))
        return _named(model, sampler.advance(model, problem, start, 0, (spare * stride, 0), spare + KEPT, stride)[2])

    inputs = rng.integers(2**32, size=(count, 1, 2), dtype=np.uint32), jax.tree.map(lambda *a: np.stack(a), *data)
    draws, result = jax.device_get(jax.jit(jax.vmap(run))(*inputs)), {}
    for name in truths[0]:
        truth, kept = np.array([t[name] for t in truths])[:, None], draws[name][:, 0, spare:]
        assert np.isfinite(kept).all(), name
        result[name] = (kept < truth).sum(1) + rng.integers((kept == truth).sum(1) + 1)
    return result


def p_values(ranked):
    """Per parameter, the chi-square test of uniform ranks on their linear and quadratic trends: bias and spread."""
    grid = np.arange(KEPT + 1) - KEPT / 2
    trends = np.stack([stats.zscore(grid), stats.zscore(grid**2)])
    return {name: stats.chi2.sf((trends[:, r].sum(1) ** 2).sum() / len(r), 2) for name, r in ranked.items()}
