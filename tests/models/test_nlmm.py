"""jm.nlmm against nlme, lme4 and brute-force integration, and SAEM against quadrature."""

import math
import pickle
from functools import cache

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmiss as jm
from jaxmiss.kernels.integrated.curves import CURVES
from jaxmiss.models.integrated.specification import users_curve
from tests.integrated_oracle import REFERENCE, assert_is_the_maximum, brute_force, read

FORMULAS = {
    "orange": "circumference ~ logistic_growth(age) + (asymptote | Tree)",
    "theoph": "conc ~ one_compartment(Dose, Time) + (ka + cl + v || Subject)",
}


@cache
def fitted(name, method="quadrature"):
    return jm.nlmm(FORMULAS[name], read(name), method=method)


def emax(dose, e0, top, ed50, hill=1):
    return e0 + top * dose**hill / (ed50**hill + dose**hill)


@pytest.mark.parametrize("name", FORMULAS)
def test_against_lme4_and_nlme(name):
    """lme4 takes the same approximation, but its errors are unusable. nlme's linearisation is a cruder one."""
    fit, lme4, nlme = fitted(name, "laplace"), REFERENCE[f"{name}_lme4"], REFERENCE[f"{name}_nlme"]
    assert ((fit.params - lme4["estimate"]).abs() < 0.01 * fit.bse).all()
    assert_allclose(fit.components["estimate"], lme4["variances"], rtol=0.005)
    assert 0 < fit.llf - lme4["llf"] + 1e-6 < 1e-4
    between = np.abs(np.subtract(lme4["estimate"], nlme["estimate"]))
    assert ((fit.params - nlme["estimate"]).abs() < between + 0.01 * fit.bse).all()
    assert_allclose(fit.bse, nlme["std_error"], rtol=0.05)


def test_saem_agrees_with_quadrature():
    saem, exact = fitted("theoph", "saem"), fitted("theoph")
    assert saem.status == exact.status == "ok"
    assert ((saem.params - exact.params).abs() < 4 * saem.tidy()["mc_error"]).all()
    assert (saem.tidy()["mc_error"] < 0.05 * exact.bse).all()
    assert_allclose(saem.bse, exact.bse, rtol=0.05)
    assert_allclose(saem.components["estimate"], exact.components["estimate"], rtol=0.03)
    assert saem.llf == pytest.approx(exact.llf, abs=0.01)
    assert len(saem.plot("trace").axes[0].lines[0].get_xdata()) == saem.iterations


def test_a_user_s_curve_with_covariates_and_combined_error_against_brute_force():
    rng = np.random.default_rng(0)
    codes, dose = np.repeat(np.arange(24), 5), np.tile([0, 0.3, 1, 3, 10], 24)
    arm, weight, b = codes % 2, rng.uniform(0.5, 2, 120), rng.normal(size=(2, 24))[:, codes]
    f = emax(dose, 1 + 0.3 * b[0], 5, np.exp(0.5 * arm + 0.4 * b[0] + 0.4 * b[1]))
    y = f + np.hypot(0.3, 0.12 * f) * rng.normal(size=120) / np.sqrt(weight)
    data = pd.DataFrame({"y": y, "dose": dose, "arm": np.where(arm, "b", "a"), "id": codes})
    options = {"start": {"e0": 0, "top": 2, "ed50": 3}, "log": "ed50", "covariates": {"ed50": "arm"}, "weights": weight}
    fit = jm.nlmm("y ~ emax(dose) + (e0 + ed50 | id)", data, emax, error="combined", nodes=15, **options)
    assert fit.terms == ("e0", "top", "log(ed50)", "log(ed50):arm[T.b]")

    def curve(x, u):
        return emax(dose, x[0] + x[4] * u[0], x[1], np.exp(x[2] + x[3] * arm + x[5] * u[0] + x[6] * u[1]))

    def loglik(x):
        def log_density(u):
            f = curve(x, u)
            variance = (x[7] ** 2 + (x[8] * f) ** 2) / weight
            return -((y - f) ** 2 / variance + np.log(2 * np.pi * variance)) / 2

        return brute_force(log_density, codes, 2, step=0.3)

    factor = np.linalg.cholesky(fit.random_cov())
    x = np.r_[fit.params, factor[np.tril_indices(2)], fit.components["sd"].iloc[-2:]]
    assert_is_the_maximum(fit, loglik, x, 1e-4, h=2e-4)
    points, weights = np.polynomial.hermite_e.hermegauss(20)
    grid = np.reshape(np.meshgrid(points, points), (2, -1, 1))
    assert_allclose(fit.predict(population=True), np.outer(weights, weights).ravel() @ curve(x, grid) / (2 * np.pi))
    assert_allclose(fit.predict(population="typical"), curve(x, [0, 0]))
    assert_allclose(fit.fittedvalues, emax(dose, *fit.individual().to_numpy()[codes].T))
    assert fit.anova().loc["log(ed50):arm", "p_value"] == pytest.approx(fit.pvalues.iloc[-1])
    assert fit.typical().loc["ed50", "conf_low"] == pytest.approx(np.exp(fit.conf_int().iloc[2, 0]))
    assert pickle.loads(pickle.dumps(fit)).summary() == fit.summary()


def test_simulation_the_bootstrap_tests_and_plots():
    fit, pooled = fitted("orange"), jm.nlmm("circumference ~ logistic_growth(age)", read("orange"))
    test = fit.lr_test(pooled)
    assert test.pvalue == pytest.approx(stats.chi2.sf(2 * (fit.llf - pooled.llf), 1) / 2, rel=1e-6, abs=0)
    draws, (between, within) = fit.simulate(2000), fit.components["estimate"]
    shape = fit.predict(population=True) / fit.params["asymptote"]
    assert_allclose(draws.var(axis=1), between * shape**2 + within, rtol=0.15)
    assert_allclose(fit.bootstrap(128).std(), fit.bse, rtol=0.25)
    assert len(fit.plot().axes) == 8


def test_a_variance_of_zero_is_a_boundary_fit_by_either_method():
    data = read("orange")
    data["circumference"] -= fitted("orange").fittedvalues - fitted("orange").predict(population=True)
    fit, saem = (jm.nlmm(FORMULAS["orange"], data, method=m, max_iterations=200) for m in ("quadrature", "saem"))
    assert fit.status == saem.status == "boundary" and "SAEM cannot reach" in saem.notes[0]
    assert_allclose(fit.params, jm.nlmm("circumference ~ logistic_growth(age)", data).params, rtol=1e-6)


def test_a_number_is_an_input():
    data = read("theoph")
    fit, plain = (jm.nlmm(FORMULAS["theoph"].replace("Dose", d), data.assign(d=4.5), nodes=1) for d in ("4.5", "d"))
    assert_allclose(fit.predict(data[["Time", "Subject"]]), plain.fittedvalues)


def test_a_log_that_runs_away_is_not_identified():
    with pytest.warns(jm.FitWarning, match="cannot fix 'cl'"):
        fit = jm.nlmm(FORMULAS["theoph"].replace("Dose, Time", "Time, Dose"), read("theoph"), nodes=3)
    assert fit.status == "not_identified"


def test_built_in_curves():
    time = np.array([0.5, 1, 2, 4, 8, 24.0])
    oral, bolus = CURVES["one_compartment"], CURVES["one_compartment_iv"]
    assert_allclose(oral.function(3.0, time, 0.5, 1.0, 2.0), 3 * 0.5 / 2 * time * np.exp(-time / 2))
    y = np.asarray(bolus.function(3.0, time, 0.5, 2.0))
    assert_allclose(y, 1.5 * np.exp(-time / 4))
    assert_allclose(bolus.guess(jnp.stack([3 + 0 * time, time]), y, np.ones(6)), [0.5, 2], rtol=0.2)


def test_compiled_code_follows_what_a_function_computes():
    power = [2.0]

    def curve(t, a):
        return a * t ** power[0]

    first, again, power[0] = users_curve(curve, 1, {}), users_curve(curve, 1, {}), 3.0
    assert first == again != users_curve(curve, 1, {})


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("conc ~ one_compartmnt(Dose, Time)", {}, "Did you mean 'one_compartment'"),
        ("conc ~ one_compartment(Time) + (ka | Subject)", {}, "takes 'dose', 'time'"),
        ("conc ~ one_compartment(Dose, Time) + (1 | Subject)", {}, "Unknown parameter '1'"),
        ("conc ~ one_compartment(Dose, Time) + Wt", {}, "one curve"),
        ("conc ~ one_compartment(Dose, Time) + (ka | Subject) + (cl | Wt)", {}, "one grouping"),
        ("conc ~ one_compartment(Dose, Time)", {"start": {"ka": 1, "cl": -1, "v": 1}}, "start of 'cl'"),
        ("conc ~ f(Time)", {"mean": emax, "start": {"e0": 1}}, "lacks 'top', 'ed50'"),
        ("conc ~ f(Time)", {"mean": lambda t, a: math.exp(a * t), "start": {"a": 1}}, "jax.numpy"),
        ("conc ~ f(Time)", {"mean": lambda t, a: a * jnp.log(t), "start": {"a": 1}}, "not finite.*Time = 0"),
        ("conc ~ f(Time)", {"mean": max}, "parameters by name"),
        (FORMULAS["theoph"], {"log": True}, "log must name"),
        ("conc ~ one_compartment(Dose * (Time == 0), Time)", {}, "dose in every row"),
        ("conc ~ one_compartment(Dose * (Time > 20), Time) + (v | Subject)", {}, "dose in every row"),
        (FORMULAS["theoph"], {"error": "proportional"}, "zero where.*Time = 0"),
    ],
)
def test_bad_input_is_named(formula, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.nlmm(formula, read("theoph"), **options)


def test_fits_pool_over_imputations():
    data = read("orange")
    imputations = jm.multiple_impute(data.assign(age=data["age"].mask(data.index % 12 == 3)), m=3)
    pooled = imputations.fit(jm.nlmm, FORMULAS["orange"])
    each = [jm.nlmm(FORMULAS["orange"], frame) for frame in imputations]
    assert_allclose(pooled.params, np.mean([fit.params for fit in each], 0))
    assert pooled.contrast("scale").bse.iloc[0] == pytest.approx(pooled.bse["scale"])
