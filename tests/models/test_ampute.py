import numpy as np
import pandas as pd
import pytest

import jaxmiss as jm
from tests import oracles


@pytest.fixture
def data():
    frame = oracles.normal_frame(0, 2000, 3).set_axis(np.arange(2000) // 2)
    return frame.assign(count=np.arange(2000) + 2**60, sex=np.where(frame["x1"] > 0, "f", "m"))


@pytest.mark.parametrize("mechanism", ["mcar", "mar", "mnar", "ni", "dropout"])
def test_only_gaps_are_added_and_their_rate_is_reported(data, mechanism):
    before, result = data.copy(), jm.ampute(data, mechanism, rate=0.3, seed=1)
    pd.testing.assert_frame_equal(data, before)
    assert (result == data).where(result.notna(), True).all(axis=None)
    amputed = ["x2", "x3", "count"] if mechanism in ("mar", "dropout") else ["x1", "x2", "x3", "count"]
    assert result.attrs["missing_rate"] == result[amputed].isna().mean().to_dict()
    assert result.drop(columns=amputed).notna().all(axis=None)
    oracles.assert_unbiased(result[amputed].isna().mean(axis=1), 0.3)
    assert result.equals(jm.ampute(data, mechanism, rate=0.3, seed=1))
    assert not result.equals(jm.ampute(data, mechanism, rate=0.3, seed=2))


def test_chosen_columns_drivers_and_rates(data):
    gaps = jm.ampute(data, "mar", rate=[0.1, 0.5], columns=["x3", "x1"], drivers="sex", strength=-2).isna()
    oracles.assert_unbiased(gaps[["x3", "x1"]], [0.1, 0.5])
    assert gaps["x1"][data["sex"] == "f"].mean() > 0.8
    assert jm.ampute(data, "mar", columns="sex", drivers="x2")["sex"].isna().any()


def test_a_constant_driver_is_noted(data):
    result = jm.ampute(data.assign(x1=0.1), "mar", columns="x2", drivers="x1")
    assert "do not vary" in result.attrs["notes"][0]
    oracles.assert_share(result["x2"].isna(), 0.3)


@pytest.mark.parametrize(
    ("mechanism", "options", "message"),
    [
        ("MAR", {}, "Did you mean 'mar'"),
        ("mcar", {"rate": 30}, "write 30% as 0.3"),
        ("mcar", {"rate": [0.1, 0.2]}, "each of the 4"),
        ("mar", {"columns": ["x1", "x2"], "drivers": "x2"}, "must stay observed"),
        ("mar", {"columns": ["x1", "x2", "x3", "count"]}, "stays observed"),
        ("ni", {"columns": "x1", "drivers": "x1"}, "other than itself"),
        ("dropout", {"columns": ["x2", "x3"], "rate": [0.3, 0.1]}, "cannot fall"),
        ("mar", {"columns": "x9"}, "Unknown column 'x9'"),
    ],
)
def test_bad_input_is_named(data, mechanism, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.ampute(data, mechanism, **options)


def test_a_driver_with_gaps_is_refused(air):
    with pytest.raises(jm.InputError, match="'Ozone' has gaps already"):
        jm.ampute(air, "mar", columns="Wind", drivers="Ozone")
