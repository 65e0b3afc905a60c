import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmiss as jm


def test_counts_patterns_and_littles_test(air):
    description = jm.describe(air.set_axis(["row"] * 153))
    assert description.columns["gaps"].tolist() == [37, 7, 0, 0]
    assert description.rows.value_counts().to_dict() == {0: 111, 1: 40, 2: 2}
    assert set(description.rows.index) == {"row"}
    patterns = description.patterns.set_index("missing")["rows"].to_dict()
    assert patterns == {(): 111, ("Ozone",): 35, ("Solar.R",): 5, ("Ozone", "Solar.R"): 2}
    assert description.little.statistic == pytest.approx(jm.little_test(air).statistic)


def test_predictors_of_the_gaps(air):
    air = air.assign(Ozone=air["Ozone"].mask(air["Temp"] > 88), Wind=np.repeat(["a", "b", "c"], 51))
    table, gap = jm.describe(air).predictors.loc["Ozone"], air["Ozone"].isna()
    assert table.loc["Temp", "statistic"] == pytest.approx(153 * stats.spearmanr(air["Temp"], gap).statistic ** 2)
    assert table.loc["Wind", "p_value"] == pytest.approx(stats.chi2_contingency(pd.crosstab(gap, air["Wind"])).pvalue)
    assert table.loc["Temp", "direction"] == "higher values"
    assert table.loc["Solar.R", "rows"] == 146


def test_types():
    columns = {
        "number": np.arange(40) * 1.5,
        "binary": [0, 1] * 20,
        "ordered": pd.Categorical([*"abcd"] * 10, ordered=True),
        "category": ["None", "a", "b", "c"] * 10,
        "constant": [3] * 40,
        "empty": [None] * 40,
        "identifier": np.arange(40) + 1,
        "date": ["5 Jan 2020", "2020/02/01"] * 20,
        "text": [f"word {i}" for i in range(40)],
        "mixed": ["<0.5", *range(39)],
    }
    description = jm.describe(
        columns | {"site_id": [1, 2, 3, 4] * 10, "day": np.arange(40), "sbp": [-99, *range(100, 139)]}
    )
    assert description.columns["type"].tolist() == [*columns, "number", "number", "number"]
    assert "holds '<0.5'" in description.notes[0]
    assert "'sbp', -99 looks like a code" in description.notes[1]
    assert description.little is None


def test_seventy_columns_of_scattered_gaps():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice(["a", "b", "c"], (600, 70))).mask(rng.random((600, 70)) < 0.02)
    description = jm.describe(frame)
    assert len(description.patterns) == len(frame.isna().drop_duplicates())
    assert (description.predictors["p_value"].dropna() < 0.05).mean() == pytest.approx(0.05, abs=0.015)
    assert len(description.plot("matrix").axes[0].get_xticks()) == 60


def test_names_in_any_script_stay_text(air):
    description = jm.describe(air.set_axis(["オゾン", "<b>日照", "$风速^", "=温度"], axis=1))
    page = description.to_html()
    assert all("&lt;b&gt;日照" in html and "<b>" not in html for html in (page, description._repr_html_()))
    assert page.count("data:image/svg+xml") == 1
    assert "オゾン   number" in description.summary()
