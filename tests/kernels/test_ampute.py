import jax
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from jaxmiss.kernels import ampute, driver_weights
from tests import oracles

N, COLUMNS = 40_000, [1, 2, 3]
X = oracles.normal_data(0, N, 4)


def run(mechanism, x=X, rate=0.3, strength=1.0):
    weights, key = driver_weights(mechanism, 4, COLUMNS), jax.random.key(1)
    return jax.device_get(ampute(key, x, rate, np.array(COLUMNS), weights, strength, monotone=mechanism == "dropout"))


@pytest.mark.parametrize("mechanism", ["mcar", "mar", "mnar", "ni"])
@pytest.mark.parametrize(("rate", "strength"), [(0.02, 1.0), (0.3, -3.0), (0.9, 50.0)])
@pytest.mark.parametrize("shape", ["normal", "skewed", "sparse", "constant"])
def test_expected_rate_is_exact(mechanism, rate, strength, shape):
    x = {"normal": X, "skewed": np.exp(2 * X), "sparse": 1.0 * (X > 2.5), "constant": X * 0 + 0.1}[shape]
    result = run(mechanism, x, rate, strength)
    assert_allclose(result.probability.mean(0), rate, rtol=1e-7)
    assert not np.isnan(result.x[:, 0]).any()
    oracles.assert_share(np.isnan(result.x[:, 1:]), rate)


@pytest.mark.parametrize(("mechanism", "depends_on"), [("mcar", []), ("mar", [0]), ("mnar", [2]), ("ni", [0, 1, 3])])
def test_gaps_depend_on_the_right_columns_with_the_stated_strength(mechanism, depends_on):
    fit = sm.Logit(np.isnan(run(mechanism).x[:, 2]), sm.add_constant(X)).fit(disp=0)
    expected = np.zeros(4)
    expected[depends_on] = 1 / X[:, depends_on].sum(1).std() if depends_on else 0
    assert (np.abs(fit.params[1:] - expected) < 4 * fit.bse[1:]).all()


@pytest.mark.parametrize("mechanism", ["mar", "dropout"])
def test_at_random_means_that_hidden_values_change_nothing(mechanism):
    first = run(mechanism)
    second = run(mechanism, np.where(np.isnan(first.x), 1000 * X + 7, X))
    assert_array_equal(first.probability, second.probability)
    assert_array_equal(first.x, second.x)


def test_dropout_is_monotone_at_the_stated_rates():
    gaps = np.isnan(run("dropout").x[:, 1:])
    assert (np.diff(gaps.astype(int)) >= 0).all()
    assert (np.diff(gaps.mean(0)) > 0.1).all()
    oracles.assert_unbiased(gaps.mean(1), 0.3)
    assert X[gaps[:, 1] & ~gaps[:, 0], 1].mean() > X[~gaps[:, 1], 1].mean() + 0.5
    gaps = np.isnan(run("dropout", rate=np.array([0.2, 0.2, 0.6])).x[:, 1:])
    oracles.assert_unbiased(gaps, [0.2, 0.2, 0.6])


@pytest.mark.parametrize("mechanism", ["mar", "dropout"])
def test_rate_zero_removes_nothing(mechanism):
    assert_array_equal(run(mechanism, rate=0.0).x, X)
