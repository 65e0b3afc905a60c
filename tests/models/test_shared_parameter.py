"""``jm.shared_parameter``, on trials that have the shape of the manual's."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxmiss as jm
from tests.models.test_sensitivity import TRIAL, WEEKS
from tests.trial_oracles import shared_loglik

FORMULA = "change ~ base + week*arm + (week | id)"
PEOPLE = TRIAL.groupby("id").agg(arm=("arm", "first"), base=("base", "first"), last=("week", "max"))


def fitted(data=TRIAL, **options):
    return jm.shared_parameter(FORMULA, data, **options)


@pytest.fixture(scope="module")
def fit():
    return fitted()


def test_it_maximises_the_likelihood_of_a_dense_grid_with_that_curvature():
    fit = fitted(nodes=31)
    y = TRIAL.pivot(index="id", columns="week", values="change").to_numpy()
    w = np.column_stack([PEOPLE["base"], PEOPLE["arm"] == "dose1", PEOPLE["arm"] == "dose2"])
    x = np.array([[[1, base, t, a, b, t * a, t * b] for t in WEEKS] for base, a, b in w])

    def loglik(v):
        beta, (first, second, rho, variance), alpha, eta, gamma = np.split(v, [7, 11, 14, 17])
        cov = np.outer(*[np.sqrt([first, second])] * 2) * [[1, rho], [rho, 1]]
        return shared_loglik(y, x, np.c_[np.ones(4), WEEKS], w, beta, cov, variance, np.r_[np.nan, alpha], eta, gamma)

    best = np.r_[fit.params, fit.components["estimate"], fit.hazard.params, fit.association.params]
    errors = np.r_[fit.bse, fit.components["std_error"], fit.hazard.bse, fit.association.bse]
    assert loglik(best) == pytest.approx(fit.llf, abs=1e-6)
    for direction in np.random.default_rng(0).normal(size=(3, len(best))) * errors * 1e-4:
        ahead, behind = loglik(best + direction), loglik(best - direction)
        assert abs(ahead - behind) < 1e-7
    # Along the other estimates' regression on one coefficient, the likelihood falls as its standard error says.
    steps = [
        fitted(TRIAL, nodes=31, association={"Intercept": "estimate", "week": best[-1] + s}) for s in (-0.01, 0.01)
    ]
    assert 0.01 / np.sqrt(2 * fit.llf - steps[0].llf - steps[1].llf) == pytest.approx(errors[-1], rel=1e-3)


def test_without_association_it_is_the_mixed_model_and_a_logistic_regression(fit):
    zero, mixed = fitted(association=0), jm.lmm(FORMULA, TRIAL, reml=False)
    rows = PEOPLE.merge(pd.DataFrame({"before": WEEKS[:3]}), how="cross").query("last >= before")
    hazard = smf.logit("I(1 * (last == before)) ~ 0 + C(before) + base + arm", rows).fit(disp=False)
    assert zero.llf == pytest.approx(mixed.llf + hazard.llf, abs=1e-6)
    assert_allclose(zero.params, mixed.params, rtol=1e-4)
    assert_allclose(zero.components, mixed.components, rtol=1e-4)
    assert_allclose(zero.bse, mixed.bse, rtol=0.02)  # which takes the variances as known
    assert_allclose(zero.hazard.params, hazard.params.iloc[[0, 1, 2, 5, 3, 4]], rtol=1e-5)
    assert_allclose(zero.hazard.bse, hazard.bse.iloc[[0, 1, 2, 5, 3, 4]], rtol=1e-5)
    assert zero.association.bse.isna().all()
    assert fit.association_test().statistic == pytest.approx(2 * (fit.llf - zero.llf))
    assert fit.aic - zero.aic == pytest.approx(4 - 2 * (fit.llf - zero.llf))


def test_the_default_nodes_suffice_for_a_strong_association():
    default, many, few = (fitted(association=10, nodes=nodes) for nodes in (None, 201, 9))
    assert abs(default.llf - many.llf) < 1e-4 < abs(few.llf - many.llf)


def test_the_grid_holds_the_fits_with_each_association(fit):
    grid = fit.grid([-1, 0, 1.5], "week")
    one = fitted(association=1.5)
    assert_allclose(
        grid.tidy().loc[1.5, ["estimate", "std_error", "llf"]].astype(float),
        [one.params["week"], one.bse["week"], one.llf],
        rtol=1e-4,
    )
    assert grid.tidy()["estimate"].is_monotonic_increasing  # those who left would have risen faster
    both = fit.grid({"Intercept": [0, 1], "week": [0, 1.5]}, "week")
    assert both.tidy().loc[(0, 1.5), "estimate"] == pytest.approx(one.params["week"], rel=1e-4)
    for shown in grid, both, pickle.loads(pickle.dumps(fit)):
        assert "<table" in shown._repr_html_()
        shown.plot().canvas.draw()


def test_a_prediction_is_the_fixed_part(fit):
    first = TRIAL.iloc[0]
    assert fit.predict().iloc[0] == pytest.approx(fit.params.iloc[:3] @ [1, first["base"], first["week"]])


def test_an_arm_without_dropouts_leaves_the_fixed_effects_valid():
    stayers = PEOPLE.index[(PEOPLE["arm"] != "dose2") | (PEOPLE["last"] == 12)]
    fit = fitted(TRIAL[TRIAL["id"].isin(stayers)])
    assert fit.status == "boundary"
    assert "'arm[T.dose2]'" in fit.notes[-1]
    assert np.isfinite(fit.bse).all()


def test_dropout_that_the_effects_decide_is_not_identified():
    rng = np.random.default_rng(0)
    table = PEOPLE.reset_index().assign(level=rng.normal(size=78), slope=rng.normal(size=78))
    table = table.merge(pd.DataFrame({"week": WEEKS}), how="cross").query("slope < 0.3 or week < 12")
    table["change"] = table["level"] + table["slope"] * table["week"] + rng.normal(0, 0.01, len(table))
    with pytest.warns(jm.FitWarning, match="Fix the association"):
        assert fitted(table).bse.isna().all()
    assert fitted(table, association=1).status == "ok"


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("change ~ week + us(week | id)", {}, "needs random effects"),
        ("change ~ week + (1 | id)", {}, "Name the column of scheduled visits"),
        (FORMULA, {"association": {"weak": 1}}, "Did you mean 'week'"),
        (FORMULA, {"association": 99}, "association must be"),
        (FORMULA, {"dropout": "change"}, "both sides"),
        (FORMULA, {"visit": "base"}, "twice"),
        (FORMULA, {"nodes": 0}, "nodes must be"),
    ],
)
def test_bad_input_is_named(formula, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.shared_parameter(formula, TRIAL, **options)


def test_times_off_the_schedule_do_not_make_dropouts():
    actual = TRIAL.assign(week=TRIAL["week"] + np.arange(len(TRIAL)) % 5 / 7, visit=TRIAL["week"])
    late = TRIAL.assign(week=TRIAL["week"].mask(TRIAL.index == 3, 13))
    for data, message in (actual, "miss most of its 20 values"), (late, "Only 1 of the 58 subjects who reach 12"):
        with pytest.raises(jm.InputError, match=message):
            fitted(data)
    assert "dropouts 20" in fitted(actual, visit="visit").summary()


def test_a_lost_identifier_and_a_changing_covariate_are_named():
    with pytest.raises(jm.InputError, match="Row 3 has an outcome but no 'id'"):
        fitted(TRIAL.assign(id=TRIAL["id"].mask(TRIAL.index == 3)))
    changed = fitted(TRIAL.assign(base=TRIAL["base"] + (TRIAL.index == 3)))
    assert [note for note in changed.notes if "changes" in note] == [
        "'base' changes within subjects (101), so the default hazard does not use it."
    ]
