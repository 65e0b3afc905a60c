import json
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal

import jaxmiss as jm
from tests.oracles import DATA, ROOT, normal_frame

R = json.loads((ROOT / "tests" / "reference" / "mice.json").read_text())
OZONE = "Ozone ~ Solar.R + Wind + Temp"


def gaps(seed, **rates):
    """Three correlated columns, with these shares of gaps. Tests share compiled code by keeping two incomplete."""
    frame, rng = normal_frame(seed, 250, 3), np.random.default_rng(seed)
    return frame.assign(**{name: frame[name].mask(rng.random(250) < rate) for name, rate in rates.items()})


@pytest.fixture(scope="module")
def cohort():
    rng, n = np.random.default_rng(0), 250
    age, grade = rng.integers(20, 80, n), rng.normal(size=n)
    levels = pd.CategoricalDtype(["unused", "low", "medium", "high"], ordered=True)
    frame = pd.DataFrame(
        {
            "id": 100 + np.arange(n),
            "seen": ["2020-01-05", "2020-02-05"] * (n // 2),
            "comment": ["moved", None] * (n // 2),
            "age": age,
            "count": pd.array(rng.poisson(age / 10), "Int64"),
            "dose": (grade + rng.normal(size=n)).astype("float32"),
            "flag": pd.array(grade + rng.normal(size=n) > 0, "boolean"),
            "site": pd.Series(rng.choice(["北", "南", "None"], n), dtype=object),
            "grade": pd.Categorical.from_codes(1 + np.digitize(grade, [-0.5, 0.5]), dtype=levels),
        }
    )
    for name in frame.columns[4:]:
        frame[name] = frame[name].mask(rng.random(n) < 0.15)
    return frame.set_axis(["row"] * n)


@pytest.mark.parametrize(("name", "formula"), [("airquality", OZONE), ("nhanes2", "chl ~ age + bmi + hyp")])
def test_agrees_with_mice_within_monte_carlo_error(name, formula):
    theirs, frame = {key: np.array(v) for key, v in R[name].items()}, jm.read_table(DATA / f"{name}.csv").iloc[:, :4]
    table = jm.mice(frame, 200, 10).fit(jm.linear, formula).tidy()
    assert (np.abs(table["estimate"] - theirs["estimate"]) < 3.5 * np.sqrt(theirs["b"] * (1 / 200 + 1 / 1000))).all()
    assert_allclose(table["std_error"], np.sqrt(theirs["t"]), rtol=0.08)


def test_completed_frames_keep_everything_else(cohort):
    before, imputations = cohort.copy(), jm.mice(cohort)
    assert imputations.models["method"].tolist() == ["pmm", "pmm", "logistic", "multinomial", "ordinal"]
    assert all(
        name in " ".join(imputations.notes) for name in ("identifiers: 'id'", "dates: 'seen'", "text: 'comment'")
    )
    completed = imputations[-1]
    assert completed.dtypes.equals(cohort.dtypes)
    assert completed.index.equals(cohort.index)
    assert completed.isna().sum().tolist() == [0, 0, 125, 0, 0, 0, 0, 0, 0]
    for name in cohort:
        assert completed[name][cohort[name].notna()].equals(cohort[name].dropna())
        assert completed[name].dropna().isin(cohort[name]).all()
    assert_frame_equal(cohort, before)
    assert_frame_equal(pickle.loads(pickle.dumps(imputations))[19], completed)
    assert_frame_equal(jm.mice(cohort, 3, imputations.iterations)[2], imputations[2])
    assert not jm.mice(cohort, 3, seed=1)[2].equals(imputations[2])
    drawn = imputations.long().query("`.imp` > 0")[np.tile(cohort["grade"].isna(), 20)]
    assert drawn.groupby("grade", observed=True)["dose"].mean().diff().min() > 0.4
    assert_frame_equal(jm.from_long(imputations.long())[4], imputations[4].reset_index(drop=True))


def test_diagnostics(cohort):
    imputations = jm.mice(cohort)
    last = imputations.trace.loc["dose", 3, imputations.iterations]
    assert last["mean"] == pytest.approx(imputations[3]["dose"][cohort["dose"].isna()].mean())
    assert imputations.rhat.max(axis=None) < 1.2
    assert "ordinal" in imputations._repr_html_()
    assert len(imputations.plot().axes) == 5
    assert len(imputations.plot_trace("site").axes) == 3


def test_empty_rows_one_gap_and_four_donors():
    frame = gaps(0, x1=0.1, x2=0.1, x3=0.1).iloc[:240]
    plain, padded = (
        jm.mice(data, 50).fit(jm.linear, "x1 ~ x2 + x3").tidy() for data in (frame, frame.reindex(range(250)))
    )
    assert (np.abs(padded["estimate"] - plain["estimate"]) < 5 * padded["mc_error"]).all()
    frame = normal_frame(0, 250, 3).assign(x1=lambda d: d["x1"].where(d.index < 4), x2=lambda d: d["x2"].drop(0))
    with pytest.warns(jm.FitWarning, match="'x1' have too few values.*ridge"):
        imputations = jm.mice(frame)
    assert imputations[0]["x1"].nunique() == 4
    assert imputations.events.iloc[0].tolist() == ["x1", "ridge", "", 20, 1, imputations.iterations]


def test_columns_that_cannot_be_imputed_are_named_and_kept():
    frame = gaps(0, x1=0.1, x2=0.1).assign(void=np.nan, ticked=[1, None] * 125)
    with pytest.warns(jm.FitWarning, match="Gaps remain in 'void'"):
        imputations = jm.mice(frame, 2)
    assert_frame_equal(imputations[0].iloc[:, 3:], frame.iloc[:, 3:])
    assert "only one value: 'ticked'" in imputations.notes[0]
    apart = normal_frame(0, 250, 3).assign(x1=lambda d: d["x1"][:125], x2=lambda d: d["x2"][125:])
    with pytest.warns(jm.FitWarning, match="Never observed together.*'x1', 'x2'"):
        assert jm.mice(apart, 2).status == "unreliable"


def test_nearly_collinear_columns_that_are_missing_together_keep_their_other_relations():
    frame = normal_frame(0, 250, 3)
    frame = frame.assign(x2=frame["x1"] + 1e-3 * frame["x2"], x3=frame["x1"] + 0.3 * frame["x3"])
    frame.loc[:99, ["x1", "x2"]] = np.nan
    imputations = jm.mice(frame, 5)
    assert "nearly collinear" in " ".join(imputations.notes)
    assert imputations[0].iloc[:100].corr().min(axis=None) > 0.9


def test_chains_run_on_while_they_drift():
    frame = normal_frame(0, 250, 3).assign(x2=lambda d: d["x1"] + 0.35 * d["x2"])
    frame.loc[frame["x3"] > 0, ["x1", "x2"]] = np.nan
    with pytest.warns(jm.FitWarning, match="still drift"):
        assert jm.mice(frame, iterations=10, methods="normal").status == "not_converged"
    assert jm.mice(frame, methods="normal").iterations > 10


def test_slow_chains_get_a_note():
    frame = normal_frame(0, 250, 3).assign(x2=lambda d: d["x1"] + 0.4 * d["x2"])
    frame.loc[0, ["x1", "x2"]] = np.nan
    imputations = jm.mice(frame, iterations=10, methods="normal")
    assert (imputations.status, imputations.rhat.max(axis=None) > 1.5) == ("ok", True)
    assert "move slowly" in " ".join(imputations.notes)


def test_separation_gives_sensible_draws():
    frame = jm.read_table(DATA / "nhanes2.csv")
    frame["hyp"] = frame["hyp"].where(frame["hyp"].isna(), np.where(frame["age"] == "20-39", "no", "yes"))
    imputations = jm.mice(frame, 50)
    drawn = imputations.long().query("`.imp` > 0")[np.tile(frame["hyp"].isna(), 50)]
    assert ((drawn["hyp"] == "no") == (drawn["age"] == "20-39")).mean() > 0.7
    assert imputations.events.set_index("column").loc["hyp", "event"] == "prior"
    with pytest.warns(jm.FitWarning, match="not_identified in .* of 50 imputations.*separate"):
        assert imputations.fit(jm.logistic, "hyp ~ age + bmi + chl").bse.isna().all()


def test_bounds_predictors_derived_columns_and_delta():
    frame = gaps(1, x1=0.3, x2=0.3).assign(ratio=lambda d: d["x1"] / (5 + d["x2"]))
    options = {
        "methods": {"x1": "normal"},
        "bounds": {"x1": (-1, None), "x2": (None, 1)},
        "predictors": {"x2": []},
        "derived": {"ratio": "x1 / (5 + x2)", "big": "ratio > 0.1"},
    }
    imputations = jm.mice(frame, delta={"x2": "-2 * (x3 > 0)"}, **options)
    assert imputations.models["predictors"].tolist() == [("x2", "x3"), (), ("x1", "x2"), ("x1", "x2", "ratio")]
    long = imputations.long().query("`.imp` > 0")
    assert_allclose(long["ratio"], long["x1"] / (5 + long["x2"]))
    assert (long["big"] == (long["ratio"] > 0.1)).all()
    x1, x2 = (long[np.tile(frame[name].isna(), 20)] for name in ("x1", "x2"))
    assert -1 < x1["x1"].min() < -0.95
    assert x2["x2"].max() <= 1
    assert x2.groupby(x2["x3"] > 0)["x2"].mean().diff().iloc[1] == pytest.approx(-2, abs=0.15)
    assert "left 'x1', 'x3' out" in " ".join(imputations.fit(jm.linear, "x1 ~ x2 + x3").notes)


def test_new_rows_are_imputed_without_informing_the_model():
    frame = gaps(2, x1=0.2, x2=0.2)
    imputations = jm.mice(frame.iloc[:200], methods="normal")
    new = pd.DataFrame({"x1": [np.nan, 0, 0], "x2": [3, np.nan, 0], "x3": [3, 0, 0.0]}, ["a", "b", "c"])
    applied = imputations.apply(new)
    assert applied[0].index.tolist() == ["a", "b", "c"]
    assert np.mean([copy.loc["a", "x1"] for copy in applied]) == pytest.approx(2, abs=0.7)
    new.loc["c"] = [1e3, -1e3, 50]
    assert_allclose(imputations.apply(new)[7].iloc[:2], applied[7].iloc[:2])
    with pytest.raises(jm.InputError, match="lack the columns 'x3'"):
        imputations.apply(new[["x1", "x2"]])


def test_compatible_imputation_keeps_an_interaction_with_a_category_and_a_log():
    rng, formula = np.random.default_rng(0), "y ~ log(x) * g"
    frame = pd.DataFrame({"x": np.exp(rng.normal(size=1000)), "g": rng.choice([2.0, 5.0], 1000)})
    frame["y"] = np.log(frame["x"]) * (frame["g"] - 3) + 0.5 * rng.normal(size=1000)
    expected, frame = jm.linear(formula, frame).params, frame.mask(rng.random((1000, 3)) < [0.4, 0.2, 0.1])
    pooled = jm.mice(frame, 10, analysis=formula).fit(jm.linear, formula)
    assert (np.abs(pooled.params - expected) < 2.5 * pooled.bse).all()
    assert pooled.bse["log(x):g"] < 0.03
    assert not any("did not model" in note for note in pooled.notes)


def test_clusters():
    rng, group = np.random.default_rng(0), np.r_[np.arange(249) // 6, 99]  # the last is a cluster of one
    size, effect = rng.normal(size=(2, 100))[:, group]
    frame = pd.DataFrame({"g": group, "size": size, "y": size + 2 * effect + rng.normal(size=250)})
    frame.loc[rng.random(250) < 0.3, "y"] = np.nan
    frame.loc[(group < 3) | (rng.random(250) < 0.1), "size"] = np.nan
    frame.loc[249, "y"] = np.nan
    imputations = jm.mice(frame, cluster="g")
    assert imputations.models["method"].tolist() == ["pmm", "two_level"]
    assert (imputations[0].groupby("g")["size"].nunique() == 1).all()
    comparison = imputations.compare(jm.lmm, "y ~ center(size) + (1 | g)")
    pooled, likelihood = comparison.fits["imputed"], comparison.fits["likelihood"]
    assert_allclose(pooled.components["estimate"], likelihood.components["estimate"], rtol=0.25)
    assert pooled.contrast("center(size)").tidy()["df"].item() == pytest.approx(pooled.tidy()["df"].iloc[1])
    assert pooled.anova()["df_denominator"].item() < 42
    assert imputations.with_gaps("y")[0].isna().sum().tolist() == [0, 0, frame["y"].isna().sum()]
    plain = imputations.fit(lambda completed: jm.lmm("y ~ size + (1 | g)", completed))
    assert_allclose(pooled.estimates["center(size)"], plain.estimates["size"], rtol=1e-6)
    assert np.ptp((pooled.estimates["Intercept"] - plain.estimates["Intercept"]) / plain.estimates["size"]) < 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"m": 1}, "m must be"),
        ({"methods": {"dos": "pmm"}}, "Did you mean 'dose'"),
        ({"methods": {"dose": "norm"}}, "Did you mean 'normal'"),
        ({"methods": {"site": "pmm"}}, "not numeric"),
        ({"methods": {"site": "ordinal"}}, "no order"),
        ({"methods": {"dose": "logistic"}}, "different values"),
        ({"methods": "two_level"}, "needs `cluster`"),
        ({"predictors": {"dose": ["id", "void"]}}, "Unknown predictor"),
        ({"bounds": {"dose": (1, 0)}}, "low, high"),
        ({"bounds": {"dose": (100, None)}}, "No observed value"),
        ({"bounds": {"site": (0, 1)}}, "takes no bounds"),
        ({"bounds": [0, 1]}, "must be a dict"),
        ({"delta": {"site": 1}}, "log odds"),
        ({"delta": {"dose": "count"}}, "complete columns"),
        ({"derived": {"dose": "age / 100"}}, "Check the units"),
        ({"derived": {"new": "__import__('os')"}}, "cannot call"),
        ({"derived": {"age": "age"}}, "derived before"),
        ({"analysis": "site ~ age"}, "numeric or have two values"),
        ({"analysis": "I(age > 50) ~ dose"}, "column of its own"),
        ({"analysis": "age ~ dose", "methods": {"dose": "pmm"}}, "Matching cannot"),
        ({"analysis": "age ~ dose", "cluster": "site"}, "does not go with"),
    ],
)
def test_bad_options_are_named(cohort, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.mice(cohort, **options)


def test_a_stray_cell_is_named(air):
    with pytest.raises(jm.InputError, match="row 3 holds 'n.d.'"):
        jm.mice(air.assign(Wind=air["Wind"].astype(object).mask(air.index == 3, "n.d.")))
