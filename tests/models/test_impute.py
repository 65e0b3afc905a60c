import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import jaxmiss as jm
from jaxmiss.models.multivariate.impute import METHODS
from tests import oracles

IMPUTERS = {name: lambda d, name=name: jm.impute(d, name) for name in METHODS}
IMPUTERS["multiple"] = lambda d: jm.multiple_impute(d)[3]


@pytest.fixture(params=IMPUTERS)
def imputer(request):
    return IMPUTERS[request.param]


def test_everything_observed_is_kept(imputer, air):
    data = air.assign(id=[f"p{i}" for i in air.index], day=pd.date_range("1973-05-01", periods=153))
    data = data.astype({"Ozone": "Int64", "Solar.R": "float32"}).set_axis(air.index // 2)
    before, filled = data.copy(), imputer(data)
    pd.testing.assert_frame_equal(data, before)
    assert not filled.isna().any(axis=None)
    assert filled["Solar.R"].dtype == "float32"
    pd.testing.assert_frame_equal(filled.mask(data.isna()).astype(data.dtypes), data, check_exact=True)
    assert "'id', 'day'" in filled.attrs["notes"][0]
    pd.testing.assert_frame_equal(imputer(data), filled, check_exact=True)


def test_empty_rows_and_columns(imputer, air):
    data = air.reindex(range(160)).assign(lost=np.nan, site=[7.0] * 150 + [np.nan] * 10)
    with pytest.warns(jm.FitWarning, match="Gaps remain in 'lost'"):
        filled = imputer(data)
    assert filled.isna().sum().tolist() == [0, 0, 0, 0, 160, 0]
    assert (filled["site"] == 7).all()


def test_one_missing_cell_and_four_donors(imputer):
    assert imputer(pd.DataFrame({"a": [1, 2, 3, 4, 5.0], "b": [2, 1, 5, np.nan, 4]})).notna().all(axis=None)


@pytest.mark.parametrize("name", ["regression", "stochastic_regression", "multiple"])
def test_collinear_columns_are_imputed_with_a_ridge(name, air):
    twin = (air["Wind"] + 1e-7 * air["Temp"] ** 0.5).mask(air.index % 5 == 0)
    filled = IMPUTERS[name](air.assign(Wind=air["Wind"].mask(air.index % 5 == 1), Temp=twin))
    assert_allclose(filled["Wind"], filled["Temp"], atol=0.1)
    assert "collinear" in filled.attrs["notes"][0]
    assert "ridge" in filled.attrs["notes"][1]


def test_regression_fills_conditional_means_and_stochastic_adds_their_spread():
    data = oracles.normal_frame(0, 6000, 8, 0.3)
    data.iloc[:2000] = [0.5, -1, np.nan, np.nan, np.nan, 0, np.nan, 2]
    data.iloc[:2000, [0, 1, 5, 7]] += np.random.default_rng(1).normal(size=(2000, 4))
    data.iloc[2000:3000] = np.nan
    em = jm.normal(data, standard_errors=False)
    mean, cov = em.mean.to_numpy(), em.cov.to_numpy()
    expected = np.array([oracles.conditional(mean, cov, row)[0] for row in data.to_numpy()])
    assert_allclose(jm.impute(data, "regression"), expected, atol=1e-6)
    noise = jm.impute(data, "stochastic_regression").to_numpy() - expected
    for rows, spread in [
        (noise[:2000], oracles.conditional(mean, cov, data.to_numpy()[0])[1]),
        (noise[2000:3000], cov),
    ]:
        oracles.assert_unbiased(rows[:, 2:5], 0)
        oracles.assert_unbiased(rows[:, 2:5, None] * rows[:, None, 2:5], spread[2:5, 2:5])


def test_hot_deck_borrows_from_the_nearest_donors():
    data = oracles.normal_frame(0, 200, 2)
    data.loc[:49, "x2"] = np.nan
    ranks = np.abs(data["x1"].to_numpy()[:50, None] - data["x1"].to_numpy()[50:]).argsort(1).argsort(1)
    source = jm.impute(data, "hot_deck")["x2"].to_numpy()[:50, None] == data["x2"].to_numpy()[50:]
    assert source.sum() == 50
    assert set(ranks[source]) == {0, 1, 2, 3, 4}


def test_hot_deck_spreads_over_a_class_and_fills_categories():
    rng = np.random.default_rng(0)
    group = np.repeat(["None", "b", "c"], 80)
    value = np.repeat([0, 20, 10], 80) + rng.normal(size=240)
    data = pd.DataFrame({"group": pd.Categorical(group, ["c", "None", "b"]), "value": value})
    filled = jm.impute(data.assign(value=data["value"].mask(data.index % 2 == 0)), "hot_deck")
    assert (np.abs(filled["value"] - value) < 7).all()
    assert filled["value"][::2].nunique() > 50
    gappy = data.assign(group=data["group"].mask(data.index % 7 == 0))
    pd.testing.assert_series_equal(jm.impute(gappy, "hot_deck")["group"], data["group"])
    with pytest.raises(jm.InputError, match="'group' has gaps.*hot_deck"):
        jm.impute(gappy, "regression")


def test_multiple_imputation_matches_norms_chain(air, reference):
    theirs, m = reference["norm_imputed_means"], 1000
    means = np.array([frame.to_numpy().mean(0)[:2] for frame in jm.multiple_impute(air, m)])
    between, share = np.array(theirs["between"][:2]), 1 / m + 1 / theirs["m"]
    assert (np.abs(means.mean(0) - theirs["mean"][:2]) < 4 * np.sqrt(between * share)).all()
    assert (np.abs(np.log(means.var(0) / between)) < 4 * np.sqrt(2 * share)).all()


def test_imputations_are_a_sequence_that_pools_any_fit(air):
    imputations = pickle.loads(pickle.dumps(jm.multiple_impute(air, seed=1)))
    air.iloc[:, 2] = 0  # the imputations do not depend on the caller's frame
    assert len(imputations) == len(imputations[:]) == 20
    assert not imputations[0].equals(imputations[-1])
    assert imputations.rate**imputations.spacing < 0.05 < imputations.rate ** (imputations.spacing - 1)
    fits = [smf.ols("Ozone ~ Wind + Temp", frame).fit() for frame in imputations]
    expected = jm.pool([f.params for f in fits], [f.cov_params() for f in fits], df_complete=150)
    pooled = imputations.fit(lambda formula, frame: smf.ols(formula, frame).fit(), "Ozone ~ Wind + Temp")
    pd.testing.assert_frame_equal(pooled.tidy(), expected.tidy())
    assert imputations.fit(jm.listwise).tidy().loc["mean[Wind]", "between"] == 0


def test_columns_never_seen_together_are_flagged_and_blur_no_other_relation():
    data = oracles.normal_frame(0, 250, 4)
    data["x4"] = (data["x3"] + 0.05 * data["x4"]).mask(data.index % 2 == 0)
    data.loc[:124, "x1"], data.loc[125:, "x2"] = np.nan, np.nan
    with pytest.warns(jm.FitWarning, match="Never observed together.*ridge"):
        imputations = jm.multiple_impute(data)
    assert imputations.status == "unreliable"
    assert max(frame.abs().max(axis=None) for frame in imputations) < 8
    spread = np.mean([(frame["x4"] - frame["x3"]).std() for frame in imputations])
    assert spread == pytest.approx((data["x4"] - data["x3"]).std(), rel=0.1)


def test_hot_deck_tells_unordered_levels_apart():
    rng = np.random.default_rng(0)
    level = rng.integers(3, size=1000)
    data = pd.DataFrame(np.array([[0, 0], [3, 0], [0, 3]])[level] + rng.normal(size=(1000, 2)), columns=["x", "y"])
    data["level"] = pd.Series(np.array(["A", "B", "C"])[level]).mask(data.index < 400)
    means = jm.impute(data, "hot_deck").iloc[:400].groupby("level").mean()
    assert_allclose(means, [[0, 0], [3, 0], [0, 3]], atol=0.35)


def test_many_levels_are_a_predictor_and_an_empty_row_is_no_obstacle():
    rng = np.random.default_rng(0)
    site = np.arange(400) % 31
    y = site + 0.1 * rng.normal(size=400)
    data = pd.DataFrame(
        {"site": [f"s{s}" for s in site], "y": np.where((site > 15) & (np.arange(400) < 200), np.nan, y)}
    )
    filled = jm.impute(data.reindex(range(401)), "regression")
    assert_allclose(filled["y"][:400], y, atol=0.5)
    assert filled.isna().sum().tolist() == [1, 0]
    assert jm.ampute(data.dropna().reindex(range(401)), columns="y").attrs["missing_rate"]["y"] < 0.4


def test_bad_input_is_named(air):
    with pytest.raises(jm.InputError, match="Did you mean 'hot_deck'"):
        jm.impute(air, "hotdeck")
    with pytest.raises(jm.InputError, match="m must be"):
        jm.multiple_impute(air, 1)
    with pytest.raises(jm.InputError, match="seed"):
        jm.impute(air, "mean", seed=None)
    with pytest.raises(jm.InputError, match="returned float"):
        jm.multiple_impute(air).fit(lambda frame: float(frame["Ozone"].mean()))
