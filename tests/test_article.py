"""Every worked number in the source article on missing data."""

import numpy as np
import pandas as pd
from pytest import approx

import jaxmiss as jm

SCORES = pd.DataFrame({"score": [52, 58, 60, 62, 68, 70, 74, 76, np.nan, np.nan]})
BULBS = pd.DataFrame({"time": [20, 30, 40, 50, 60, 70, 80, 100, 100, 100], "event": [1] * 7 + [0] * 3})


def test_three_high_earners_who_do_not_answer():
    income = pd.Series([200, 300, 350, 400, 450, 500, 500, 700, 800, 1000.0])
    assert jm.listwise(income).mean.item() == 520
    assert jm.listwise(income.where(income < 700)).mean.item() == approx(520 - 134, abs=0.5)


def test_a_tenth_missing_in_five_columns_leaves_59_percent_complete():
    assert len(jm.ampute(np.ones((100_000, 5)), rate=0.1).dropna()) / 100_000 == approx(0.59, abs=0.006)


def test_deletion_gives_72_9_and_weighting_70():
    final = [80.0] * 45 + [np.nan] * 5 + [60.0] * 25 + [np.nan] * 25
    pupils = pd.DataFrame({"midterm": ["upper"] * 50 + ["lower"] * 50, "final": final})
    assert jm.listwise(pupils, "final").mean.item() == approx(72.9, abs=0.05)
    assert jm.ipw(pupils, classes="midterm").mean.item() == approx(70)
    assert jm.ipw(pupils).mean.item() == approx(70)


def test_mean_imputation_shrinks_the_variance_from_69_7_to_54_2():
    filled = jm.impute(SCORES, "mean")["score"]
    assert SCORES["score"].var() == approx(69.7, abs=0.05)
    assert (filled.mean(), filled.var()) == (approx(65), approx(54.2, abs=0.05))
    assert filled.var() / jm.listwise(SCORES).cov.iloc[0, 0] == approx(7 / 9)


def test_rubins_rules_give_1_44():
    row = jm.pool([70.2, 71.0, 69.8, 70.6, 70.4], [1.2, 1.1, 1.3, 1.2, 1.2]).tidy().iloc[0]
    assert row[["estimate", "within", "between", "std_error"]].tolist() == approx([70.4, 1.2, 0.2, 1.2])
    assert row["std_error"] ** 2 == approx(1.44)


def test_em_for_a_normal_mean_goes_62_64_4_64_88():
    from jaxmiss.kernels import normal_em

    start = np.array([50.0]), np.eye(1)
    options = {"start": start, "accelerate": False, "empty_rows": 2, "standard_errors": False}
    steps = [normal_em(SCORES.to_numpy(), max_iterations=k, **options).mean.item() for k in (1, 2, 3, 4)]
    assert steps == approx([62.0, 64.4, 64.88, 64.976])
    fit = jm.normal(SCORES, start=start, accelerate=False)
    assert (fit.mean.item(), fit.rate) == (approx(65), approx(0.2))


def test_em_for_censored_bulbs_goes_80_89_91_7_to_650_over_7():
    from jaxmiss.kernels import censored_em

    time, event = BULBS.to_numpy(float).T
    steps = [censored_em(time, event, start=50.0, accelerate=False, max_iterations=k).mean for k in (1, 2, 3, 4)]
    assert steps == approx([80, 89, 91.7, 92.51])
    fit = jm.censored_exponential(BULBS)
    assert (fit.mean, fit.rate) == (approx(650 / 7), approx(0.3))
