import json

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxmiss as jm
from jaxmiss.cli.main import app
from tests.models.test_sensitivity import MMRM, TRIAL, analyse

COLUMNS = ["--outcome", "change", "--subject", "id", "--visit", "week", "--covariate", "base"]


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TRIAL.to_csv("trial.csv", index=False)


def run(*options, file="trial.csv", reference="Control"):
    return CliRunner().invoke(app, ["sensitivity", file, "--arm", "arm", "--reference", reference, *options])


def test_a_spreadsheet_s_file_becomes_a_report(tmp_path):
    table = TRIAL.replace({"dose1": "<script>"}).assign(week="Week " + TRIAL["week"].astype(str))
    text = table.rename(columns={"base": "base score"}).to_csv(index=False, sep=";", decimal=",")
    (tmp_path / "study.csv").write_text("Export of the trial\n\n" + text)
    result = run(*COLUMNS[:-1], "base score", file="study.csv")
    assert result.exit_code == 0, result.output
    page = (tmp_path / "study_sensitivity.html").read_text()
    for part in "Dropout by arm", "MMRM coefficients", "Effects by strategy", "Tipping boundary", "frequentist":
        assert part in page
    assert page.count("<img") == 4
    assert "<script>" not in page
    expected = f"{analyse(TRIAL).effects.params.iloc[1]:.4g}"
    assert expected in page
    assert expected in result.output
    assert "--force" in run(*COLUMNS[:-1], "base score", file="study.csv").output


def test_the_dropout_table_needs_no_model():
    table = jm.dropout(TRIAL, "change", "id", "week", "arm")
    pd.testing.assert_frame_equal(table, analyse(TRIAL).dropout)
    assert table["observed"].to_dict() == TRIAL.groupby(["arm", "week"])["change"].count().to_dict()
    with pytest.raises(jm.InputError, match="101 have no 'arm'"):
        jm.dropout(TRIAL.assign(arm=TRIAL["arm"].mask(TRIAL["id"] == 101)), "change", "id", "week", "arm")


def test_ls_means_go_to_a_workbook():
    options = ["--ls-means", "arm", "--by", "week", "--reference", "dose1", "--out", "fit.xlsx"]
    assert CliRunner().invoke(app, ["fit", "lmm", MMRM, "trial.csv", *options]).exit_code == 0
    sheets, fit = pd.read_excel("fit.xlsx", None, engine="openpyxl"), jm.lmm(MMRM, TRIAL)
    assert_allclose(sheets["LS-means"]["estimate"], fit.ls_means(["arm", "week"]).params)
    differences = fit.ls_differences("arm", "week", reference="dose1")
    assert_allclose(sheets["Differences of LS-means"]["p_value"], differences.pvalues)


def test_events_and_a_formula():
    events = pd.DataFrame({"id": [102, 103, 105], "week": [4, 8, 2], "strategy": ["CR", "j2r", "mar"]})
    events.to_csv("events.csv", index=False)
    result = run("--formula", MMRM, "--events", "events.csv", "--at", "8", "--format", "json")
    listed = pd.DataFrame(json.loads(result.stdout)["effects_by_strategy"]).query("strategy == 'as listed'")
    expected = analyse(TRIAL, events=events, visit=8)
    assert_allclose(listed["estimate"], expected.effects.params)
    assert listed["tipping_delta"].iloc[1] == pytest.approx(expected.tipping(arm="dose2").point)
    events[:0].to_csv("none.csv", index=False)
    result = run("--formula", MMRM, "--events", "none.csv", "--at", "8", "--format", "json")
    effects = pd.DataFrame(json.loads(result.stdout)["effects_by_strategy"])
    assert (effects.groupby("arm")["estimate"].std() < 1e-10).all()
    assert (
        "never overwritten" in run("--formula", MMRM, "--events", "events.csv", "--out", "events.csv", "--force").output
    )


@pytest.mark.parametrize(
    ("column", "value", "message"), [("base", 99, "'base' changes within subjects (101)"), ("week", 13, "go on to 13")]
)
def test_a_stray_cell_is_named(column, value, message):
    TRIAL.assign(**{column: TRIAL[column].mask(TRIAL.index == 3, value)}).to_csv("trial.csv", index=False)
    result = run(*COLUMNS)
    assert (result.exit_code, message in result.output) == (1, True)


@pytest.mark.parametrize(
    ("options", "reference", "message"),
    [
        (COLUMNS[:4], "control", "Give either"),
        ([*COLUMNS, "--covariate", "Base"], "control", "Did you mean 'base'"),
        (COLUMNS, "placebo", "Choose from 'control'"),
    ],
)
def test_bad_input_is_named(options, reference, message, tmp_path):
    result = run(*options, reference=reference)
    assert (result.exit_code, message in result.output) == (1, True)
    assert not list(tmp_path.glob("*.html"))
