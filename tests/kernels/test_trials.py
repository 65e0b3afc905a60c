"""The analyses of dropout on plain arrays, where each has a closed form."""

import jax
import numpy as np
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxmiss as jm

RNG = np.random.default_rng(0)
ARM, BASE = np.arange(40) % 2, RNG.normal(size=(40, 1))
Y = 5 + BASE + ARM[:, None] * [1, 2] + RNG.normal(size=(40, 1)) + RNG.normal(size=(40, 2))
LEFT = np.arange(40) < 11
SEEN = np.where(LEFT[:, None] * [0, 1], np.nan, Y)


def test_copying_the_reference_is_a_regression_on_the_first_visit():
    x = np.column_stack([ARM, BASE, np.ones(40)])
    fit = jax.jit(lambda y: jm.kernels.fit_reference_based(y, ARM, BASE, "cr", delta=2.0 * ARM))(SEEN)

    def effect(kept):
        given = np.column_stack([x, Y[:, 0]])
        slopes = np.linalg.lstsq(given[kept & ~LEFT], Y[kept & ~LEFT, 1])[0]
        filled = np.where(LEFT, given[:, 1:] @ slopes[1:] + 2 * ARM, Y[:, 1])
        return np.linalg.lstsq(x[kept], filled[kept])[0][0]

    each = [effect(np.arange(40) != i) for i in range(41)]
    assert fit.status == 0
    assert_allclose([fit.estimate, fit.std_error], [each[40], np.sqrt(39 * np.var(each[:40]))], rtol=1e-4)


def test_without_association_the_shared_model_is_the_mixed_one():
    x = np.column_stack([np.ones(2), [-1, 1]])
    fit = jax.jit(lambda y: jm.kernels.fit_shared_parameter(x, y, x[:, :1], BASE[:, None], 0.0))(SEEN)
    subject, visit = np.nonzero(~np.isnan(SEEN))
    mixed = sm.MixedLM(Y[subject, visit], x[visit], subject).fit(reml=False, gtol=1e-9)
    assert fit.status == 0
    assert_allclose(np.r_[fit.beta, fit.components], [*mixed.fe_params, mixed.cov_re[0, 0], mixed.scale], rtol=1e-3)
