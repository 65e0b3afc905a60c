"""The article's theorem: as outliers move away, the EH posterior nears that of the clean rows, and the t's does not.

    python experiments/eh_theorem.py [FIGURE]

s, gamma and the priors are the same in both fits. The distance is Kolmogorov's, between marginal posteriors.
"""

import sys

import jax
import numpy as np
import pandas as pd
from matplotlib import pyplot
from scipy.stats import ks_2samp

import jaxmiss as jm

SIZES = 10.0 ** np.array([1, 2, 3, 4, 6, 8, 10, 12])
ERRORS = {"EH": ("eh", 1.0), "Cauchy": ("cauchy", 1.0), "t(3)": ("t", 3.0)}  # with gamma or the degrees of freedom
CLEAN, OUTLIERS, TERMS = 45, 5, ["x", "sigma"]


def distances(name, sizes=SIZES, draws=100_000):
    """For each size of the outliers, each term's distance from its posterior given the clean rows."""
    rng, (errors, tail) = np.random.default_rng(0), ERRORS[name]
    x = np.r_[rng.normal(size=CLEAN), np.linspace(1, 2, OUTLIERS)][:, None]
    y, outlying = 0.5 + x[:, 0] + rng.normal(size=len(x)), np.arange(len(x)) >= CLEAN
    priors = jm.kernels.Priors(scale=1.0, fixed_share=0.1, tail=tail)

    def posterior(key, response):
        drawn = jm.kernels.gibbs(key, *jm.kernels.bayes_problem(x, response, errors=errors), priors, draws=draws).draws
        return drawn.beta[0, :, 1], drawn.sigma[0]

    responses = np.where(outlying, y + np.r_[np.nan, sizes][:, None], y)  # the first lacks the outliers
    found = jax.device_get(jax.vmap(posterior)(jax.random.split(jax.random.key(0), len(responses)), responses))
    gaps = [[ks_2samp(own, each[0], method="asymp").statistic for own in each[1:]] for each in found]
    return pd.DataFrame(dict(zip(TERMS, gaps, strict=True))).assign(errors=name, size=sizes)


def plot(table):
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), layout="constrained", sharey=True)
    for ax, term, title in zip(axes, TERMS, ["Slope", "sigma"], strict=True):
        for name, own in table.groupby("errors", sort=False):
            ax.loglog(own["size"], own[term], "o-", markersize=4, label=name)
        ax.set(title=title, xlabel="Size of the outliers, in sigmas")
        ax.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("Distance from the clean rows' posterior")
    axes[0].legend(frameon=False)
    return figure


if __name__ == "__main__":
    result = pd.concat(map(distances, ERRORS))
    print(result.pivot(index="size", columns="errors").round(3))
    plot(result).savefig(sys.argv[1] if len(sys.argv) > 1 else "eh_theorem.png", dpi=100)
