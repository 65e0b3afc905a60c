import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import jaxmiss as jm


@pytest.mark.parametrize("optimizer", [None, optax.adam(1e-2)], ids=["bfgs", "adam"])
def test_reaches_the_em_optimum_from_a_poor_start(air, optimizer):
    em, x = jm.normal(air), air.to_numpy()
    fit = jm.maximize(
        lambda p: jm.likelihood.normal(p["mean"], p["cov"], x),
        {"mean": np.zeros(4), "cov": np.eye(4)},
        constraints={"cov": "covariance"},
        optimizer=optimizer,
    )
    assert (fit.status, fit.llf) == ("ok", approx(em.llf, abs=1e-8))
    assert_allclose(fit.optimum["mean"], em.mean, rtol=1e-6)
    assert_allclose(fit.optimum["cov"], em.cov, rtol=1e-5)
    assert_allclose(fit.bse[["mean[0]", "cov[1,0]"]], em.bse[["mean[Ozone]", "cov[Ozone,Solar.R]"]], rtol=1e-5)


@pytest.mark.parametrize("optimizer", [None, optax.sgd(0.1), optax.lbfgs()], ids=["bfgs", "sgd", "lbfgs"])
def test_constraints_and_units(optimizer):
    def loglik(p):
        rate, (share, level) = p
        binomial = 30 * jnp.log(share) + 70 * jnp.log1p(-share)
        return 50 * jnp.log(rate) - 1e9 * rate + binomial - ((level - 1e6) / 1e3) ** 2 / 2

    fit = jm.maximize(loglik, (1.0, (0.5, 0)), constraints=("positive", ("probability", None)), optimizer=optimizer)
    assert_allclose(fit.params, [5e-8, 0.3, 1e6], rtol=1e-6)
    assert_allclose(fit.bse, [5e-8 / 50**0.5, 0.0021**0.5, 1e3], rtol=1e-5)


@pytest.mark.parametrize(
    "loglik",
    [
        lambda b: -((b[0] + b[1] - 1) ** 2),
        lambda b: jax.nn.log_sigmoid(b[0]) - b[1] ** 2,
        lambda b: b[0] ** 2 - b[1] ** 2,
        lambda b: b[0] - b[1] ** 2,
    ],
    ids=["ridge", "separation", "saddle", "unbounded"],
)
def test_no_maximum_is_never_ok(loglik):
    with pytest.warns(jm.FitWarning):
        assert jm.maximize(loglik, np.zeros(2), max_evaluations=2000).status == "not_identified"


def test_too_few_evaluations_are_reported():
    with pytest.warns(jm.FitWarning, match="max_evaluations"):
        assert jm.maximize(lambda b: b - jnp.exp(b), 9.0, max_evaluations=3).status == "not_converged"


@pytest.mark.parametrize(
    ("loglik", "start", "constraints", "message"),
    [
        (jnp.log, -1.0, None, "not finite"),
        (jnp.log, -1.0, "positive", "satisfy its constraint"),
        (jnp.log, np.ones(2), None, "one number"),
        (jnp.log, {"scale": 1.0}, {"scael": "positive"}, "Did you mean 'scale'"),
        (jnp.log, 1.0, "postive", "Did you mean 'positive'"),
        (jnp.sum, np.ones((2, 2)), "covariance", "satisfy its constraint"),
    ],
)
def test_bad_input_is_named(loglik, start, constraints, message):
    with pytest.raises(jm.InputError, match=message):
        jm.maximize(loglik, start, constraints=constraints)
