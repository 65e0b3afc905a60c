import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxmiss.kernels import Status, bfgs
from jaxmiss.kernels.numerics import linalg, random
from jaxmiss.kernels.numerics.mapping import map_in_batches
from jaxmiss.kernels.numerics.student import critical_value


@pytest.mark.parametrize("d", [1, 4, 12, 40])
def test_stacked_inverse_and_cholesky_match_numpy(d):
    root = np.random.default_rng(d).normal(size=(3, d, 2 * d))
    a = root @ root.mT
    a[2] *= -1
    stack = np.moveaxis(a, 0, -1)
    inverse, logdet = linalg.inverse(stack)
    assert_allclose(np.moveaxis(inverse, -1, 0)[:2], np.linalg.inv(a[:2]), atol=1e-10)
    assert_allclose(logdet[:2], np.linalg.slogdet(a[:2])[1])
    assert not np.isfinite(logdet[2])
    assert_allclose(np.moveaxis(linalg.cholesky(stack), -1, 0)[:2], np.linalg.cholesky(a[:2]), atol=1e-10)


def test_normal_draws_are_normal_and_independent():
    draws = np.asarray(random.normal(jax.random.key(0), (2, 200_000)))
    assert stats.kstest(draws.ravel(), "norm").pvalue > 1e-3
    # The two rows share their radius and angle.
    assert stats.kstest((draws**2).sum(0), "chi2", (2,)).pvalue > 1e-3
    assert abs(np.corrcoef(draws)[0, 1]) < 4 / np.sqrt(200_000)


@pytest.mark.parametrize("df", [2.0, 7.5, 499.0])
def test_chi_square_draws(df):
    normals = np.random.default_rng(1).normal(size=(random.NORMALS_PER_CHI_SQUARE, 50_000))
    assert stats.kstest(jax.jit(random.chi_square)(normals, np.full(50_000, df)), "chi2", (df,)).pvalue > 1e-3


@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_critical_values_match_scipy(level):
    df = np.r_[np.geomspace(0.5, 1e7, 200), np.inf]
    assert_allclose(critical_value(df, level), stats.t.ppf((1 + level) / 2, df), rtol=1e-8)


def test_bfgs_solves_a_batch_of_rosenbrock_problems():
    def solve(a):
        return bfgs(lambda x: (a - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, jnp.array([-1.2, 1.0]), tolerance=1e-18)

    found = jax.jit(jax.vmap(solve))(jnp.array([1.0, 2.0, -0.5]))
    assert (found.status == Status.OK).all()
    assert_allclose(found.x, [[1, 1], [2, 4], [-0.5, 0.25]], atol=1e-6)


def test_bfgs_reports_an_undefined_start():
    assert bfgs(lambda x: jnp.log(x[0]), jnp.array([-1.0])).status == Status.NOT_CONVERGED


@pytest.mark.parametrize("size", [1, 3, 10])
def test_map_in_batches_keeps_order(size):
    assert map_in_batches(lambda v: 2 * v, jnp.arange(7), size).tolist() == list(range(0, 14, 2))
