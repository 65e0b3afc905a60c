import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pytest import approx

import jaxmiss as jm


def test_matches_mice(reference):
    theirs = reference["mice"]
    table = jm.pool(theirs["estimates"], theirs["variances"], theirs["df_complete"]).tidy()
    for name in ("estimate", "df", "fmi"):
        assert_allclose(table[name], theirs[name], rtol=1e-10)
    assert_allclose(table["std_error"] ** 2, theirs["total"], rtol=1e-10)
    assert_allclose(table["mc_error"], np.std(theirs["estimates"], 0, ddof=1) / 5**0.5)


def test_degrees_of_freedom():
    assert jm.pool(range(13, 18), range(3, 8)).tidy()["df"].item() == approx(28.444, abs=1e-3)
    assert jm.pool([0.1] * 3, [1, 2, 3], df_complete=50).tidy()["df"].item() == approx(50 * 51 / 53)
    row = jm.pool([0.1] * 3, [1, 2, 3]).tidy().iloc[0]
    assert (row["df"], row["fmi"], row["conf_high"]) == (np.inf, 0, approx(0.1 + 1.959964 * 2**0.5))


def test_terms_are_matched_by_name_and_covariances_are_pooled():
    estimates = pd.DataFrame({"a": [1, 2, 4.0], "b": [3, 1, 0.0]})
    within = pd.DataFrame([[2, 0.5], [0.5, 1]], index=["b", "a"], columns=["b", "a"])
    fit = jm.pool(estimates, [within] * 3)
    assert_allclose(fit.cov_params(), within.loc[["a", "b"], ["a", "b"]] + 4 / 3 * estimates.cov())
    assert jm.pool(estimates, pd.DataFrame({"b": [2] * 3, "a": [1] * 3})).bse.tolist() == approx(fit.bse.tolist())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([1], [1]), "at least 2"),
        (([1, 2], [1, 2, 3]), "shape"),
        (([1, np.nan], [1, 1]), "imputation 1"),
        (([1, 2], [1, -1]), "negative"),
        (([1, 2], [1, 1], 0), "df_complete"),
        (([pd.Series({"a": 1}), pd.Series({"b": 1})], [[1], [1]]), "same terms"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(jm.InputError, match=message):
        jm.pool(*arguments)
