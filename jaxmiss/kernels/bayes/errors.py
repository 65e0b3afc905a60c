"""The error blocks: each row's weight w_i given its standardised residual e_i, and the distribution's parameters.

EH errors have w = 1 (z = 0) with probability 1 - s, and otherwise w = 1 / u with u ~ H (z = 1). The article adds two
gamma variables per row to make u conjugate. Here u is proposed directly, which needs no gamma draw and mixes faster:

1. Draw t = sqrt(u) from q(t) = a / (a + t)^2, whose tails match those of its conditional, with a growing as |e|.
2. A row with z = 1 accepts t by Metropolis-Hastings. A row with z = 0 takes it, q being its pseudo-prior (Carlin and
   Chib).
3. Flip z by Metropolis, with odds s W(t) : (1 - s) exp(-e^2 / 2), where W(t) = 2 H(t^2) exp(-e^2 / 2 t^2) / q(t).
4. s ~ Beta(a + m, b + n - m) and gamma ~ Ga(a + m, b + sum of log l), over the m rows with z = 1 alone.

No u is ever drawn from H, which overflows: t is at most 2^53 a.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

from jaxmiss.kernels.bayes.noise import Noise, typed
from jaxmiss.kernels.bayes.problem import Model, Priors
from jaxmiss.kernels.numerics import linalg, random

DEGREES = np.array([1.0, 2, 3, 4, 5, 8, 10, 15, 20, 30, 50])
OUTLYING = 3.0  # other errors have no outlier component, so this many sigmas count as outlying
LARGEST = 1e130  # of |e|; the square of 2^53 times this is still finite


class Errors(NamedTuple):
    weight: Array  # (n,)
    outlying: Array  # (n,): the probability of z = 1 given the rest
    root: Array  # (n,): sqrt(u) where z = 1, and 0 elsewhere
    log_l: Array  # (n,), at `root`
    share: Array
    tail: Array


def start(model: Model, priors: Priors, n: int, share: Array) -> Errors:
    tail = jnp.asarray(1.0 if model.estimate_tail else priors.tail, float)
    share = jnp.where(jnp.isnan(priors.fixed_share), share, priors.fixed_share)
    return Errors(jnp.ones(n), jnp.zeros(n), jnp.zeros(n), jnp.zeros(n), share, tail)


def _eh(noise: Noise, model: Model, priors: Priors, state: Errors, size: Array, seen: Array) -> Errors:
    level, accept, flip = noise.uniform(3, len(size))
    gamma, heavy = state.tail, state.root > 0
    a = 1.5 * size + 0.7 / jnp.sqrt(1 + gamma)
    proposed = a * level / (1 - level)
    log_l = linalg.materialise(jnp.log(1 + jnp.log(1 + proposed * proposed)))

    def parts(t: Array, log_l: Array) -> tuple[Array, Array]:
        """W(t) as a factor and an exponent."""
        return 2 * gamma * (a + t) ** 2 / (1 + t * t) / a, -(1 + gamma) * log_l - (size / t) ** 2 / 2

    new, old = parts(proposed, log_l), parts(state.root, state.log_l)
    taken = ~heavy | (accept * old[0] < new[0] * jnp.exp(jnp.minimum(new[1] - old[1], 200.0)))
    root, log_l = linalg.materialise((jnp.where(taken, proposed, state.root), jnp.where(taken, log_l, state.log_l)))
    factor, exponent = parts(root, log_l)
    # Odds this long against an outlier of 1e100 are still a float, even where `factor` is tiny.
    odds = state.share * factor * jnp.exp(jnp.minimum(exponent + size * size / 2, 450.0))
    rest = 1 - state.share
    heavy = jnp.where(heavy, flip * odds >= rest, flip * rest < odds) & (seen > 0)
    heavy, outlying = linalg.materialise((heavy, odds / (odds + rest)))

    m, (a_s, b_s), (a_g, b_g) = heavy.sum(), priors.share, priors.gamma
    draws = noise.gamma(jnp.stack([a_s + m, b_s + seen.sum() - m, a_g + m][: 2 + model.estimate_tail]))
    share = jnp.where(jnp.isnan(priors.fixed_share), draws[0] / (draws[0] + draws[1]), priors.fixed_share)
    if model.estimate_tail:
        gamma = draws[2] / (b_g + heavy @ log_l)
    return Errors(jnp.where(heavy, 1 / (root * root), 1.0), outlying, heavy * root, log_l, share, gamma)


def log_student(square: Array, df: Array) -> Array:
    """The log density of t errors with the given squares."""
    return gammaln((df + 1) / 2) - gammaln(df / 2) - jnp.log(df * np.pi) / 2 - (df + 1) / 2 * jnp.log(1 + square / df)


def _student(noise: Noise, model: Model, state: Errors, square: Array, seen: Array) -> Errors:
    """The degrees of freedom are drawn with the weights integrated out, and then the weights afresh."""
    df = state.tail
    if model.estimate_tail:
        logs = log_student(square, jnp.asarray(DEGREES)[:, None]) @ seen
        df = jnp.asarray(DEGREES)[jnp.argmax(logs - jnp.log(noise.exponential(len(DEGREES))))]
    if model.errors == "cauchy":
        draws = noise.exponential(len(square))
    else:
        draws = random.many_gammas(typed(noise.key()), (df + 1) / 2, len(square))
    return state._replace(weight=2 * draws / (df + square), tail=df)


def update(noise: Noise, model: Model, priors: Priors, state: Errors, e: Array, seen: Array, robust: Array) -> Errors:
    """While `robust`, heavy-tailed errors take a Cauchy fit's weights, and s stays as it is."""
    size = jnp.minimum(jnp.abs(e), LARGEST)
    if model.errors == "eh":
        new = _eh(noise, model, priors, state, size, seen)
    else:
        new = state._replace(outlying=1.0 * (size > OUTLYING))
        if model.errors == "normal":
            return new
        new = _student(noise, model, new, size * size, seen)
    weight = linalg.materialise(jnp.where(robust, 2 / (1 + size * size), new.weight))
    return new._replace(weight=weight, share=jnp.where(robust, state.share, new.share))


def relaxation(model: Model, state: Errors) -> Array:
    """The correlation between successive coefficients, given the weights, that about cancels what the weights cause.

    That is minus the odds of the missing information, which for t errors are 2 / (df + 1).
    """
    odds = 0.1 + 2.5 * state.share if model.errors == "eh" else 2 / (state.tail + 1)
    return -jnp.minimum(odds, 0.9) * (model.errors != "normal")
