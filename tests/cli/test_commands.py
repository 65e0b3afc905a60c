"""describe, impute and fit."""

import io
import json
import shlex

import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxmiss as jm
from jaxmiss.cli.main import app

FORMULA = "オゾン ~ 日照 + Wind + Temp"


@pytest.fixture
def data(air, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    air = air.rename(columns={"Ozone": "オゾン", "Solar.R": "日照"}).assign(note=["=1+1", "-", None] * 51)
    (tmp_path / "air.csv").write_text("Export\n\n" + air.to_csv(sep=";", decimal=",", index=False), "utf-8")
    return air


def run(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.stderr
    return result


def test_describe_in_every_format(data, tmp_path):
    assert "Little's MCAR test" in run("describe air.csv").stdout
    assert pd.read_csv(io.StringIO(run("describe air.csv --format csv").stdout))["gaps"].tolist() == [37, 7, 0, 0, 51]
    content = json.loads(run("describe air.csv --format json --missing 41").stdout)
    assert [content["columns"][0][key] for key in ("column", "type", "gaps")] == ["オゾン", "number", 38]
    run("describe air.csv --out gaps.html")
    assert "<td>オゾン</td>" in (tmp_path / "gaps.html").read_text("utf-8")


@pytest.mark.parametrize("name", ["long.csv", "long.parquet"])
def test_impute_then_fit_equals_the_library(data, name):
    imputed, expected = run(f"impute air.csv --out {name} -m 5 --seed 3"), jm.mice(data, 5, seed=3)
    long = jm.read_table(name)
    assert_allclose(long.iloc[:, :6], expected.long().iloc[:, :6])
    assert list(long)[:2] == [".imp", ".id"]
    assert long["note"][:2].tolist() == ["'=1+1" if name == "long.csv" else "=1+1", "-"]
    assert ("apostrophe" in imputed.stdout) == (name == "long.csv")
    for source in (name, "air.csv -m 5 --seed 3"):
        table = pd.read_csv(io.StringIO(run(f"fit linear '{FORMULA}' {source} --format csv").stdout), index_col="term")
        assert_allclose(table, expected.fit(jm.linear, FORMULA).tidy())


def test_fit_reads_the_names_and_levels_that_impute_was_given(tmp_path, monkeypatch, air):
    monkeypatch.chdir(tmp_path)
    air = air.rename(columns={"Wind": "=1+1"}).assign(**{"<b>": ["-a", "@b", "c"] * 51})
    air.to_csv("air.csv", index=False)
    run("impute air.csv --out long.csv -m 5 --exclude '<b>' --missing-in Ozone=41")
    assert jm.read_table("long.csv")["Ozone"].isna().sum() == 38
    content = json.loads(run("fit linear 'Ozone ~ `=1+1` + `<b>`' long.csv --format json").stdout)
    assert [row["term"] for row in content["estimates"]] == ["Intercept", "=1+1", "<b>[T.@b]", "<b>[T.c]"]


def test_a_long_text_file_keeps_its_levels(tmp_path, monkeypatch, air):
    monkeypatch.chdir(tmp_path)
    air.assign(site=[3, 1, 2] * 51, pain=["none", "=mild", "bad"] * 50 + ["bad"] * 3).to_csv("air.csv", index=False)
    options = "--category site --ordered pain=none,=mild,bad --exclude site --exclude pain -m 5"
    run(f"impute air.csv --out long.csv {options}")
    long = jm.read_table("long.csv")
    assert (long["pain"].cat.ordered, long["site"].cat.ordered) == (True, False)
    assert jm.read_table("long.csv", text=["site"])["site"][0] == "3"
    fits = [run(f"fit linear 'Ozone ~ pain' {file} --format csv").stdout for file in ("long.csv", f"air.csv {options}")]
    assert [row.split(",")[0] for row in fits[0].splitlines()[2:]] == ["pain[T.=mild]", "pain[T.bad]"]
    assert_allclose(*(pd.read_csv(io.StringIO(text), index_col="term") for text in fits))
    (tmp_path / "long.csv.levels.json").write_text("[")
    assert "levels.json, which gives its levels, is damaged" in run("describe long.csv", 1).stderr
    run("impute air.csv --out long.csv --exclude site --exclude pain -m 5 --force")
    assert not (tmp_path / "long.csv.levels.json").exists()


def test_fit_by_likelihood_and_side_by_side(data, tmp_path):
    content = json.loads(run(f"fit linear '{FORMULA}' air.csv --set method=complete_case --format json").stdout)
    assert (content["status"], content["rows"], content["estimates"][1]["term"]) == ("ok", 111, "日照")
    run(f"fit linear '{FORMULA}' air.csv --compare --out fit.html")
    assert "<td>likelihood</td>" in (tmp_path / "fit.html").read_text("utf-8")
    assert "Odds ratios" in run("fit logistic 'I(Temp > 80) ~ Wind' air.csv --event 0").stdout
    data.assign(windy=data["Wind"] > 9).to_csv("split.csv", index=False)
    assert "separates the outcomes" in run("fit logistic 'windy ~ Wind' split.csv", 3).stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("impute air.csv --out ./air.csv --force", "never overwritten"),
        ("impute air.csv --out link.csv --force", "never overwritten"),
        ("impute air.csv --out new.csv --report air.csv --force", "never overwritten"),
        ("describe air.csv --out old.txt", "--force"),
        ("impute air.csv --out nowhere/a.csv", "folder that exists"),
        ("impute air.csv --out a.xlsx", "must end in"),
        ("impute air.csv --out a.csv --bounds Wind=0", "LOW:HIGH"),
        ("impute air.csv --out a.csv --method Wind", "NAME=VALUE"),
        ("impute air.csv --out a.csv --exclude Wind --method Wind=normal", "another option brings in"),
        ("describe air.csv --format xlsx", "cannot be printed"),
        ("describe air.csv --decimal .", "list it in --missing, or list the column in --text"),
        ("fit linear 'Temp ~ Wind' air.csv --by Wind", "go with --ls-means"),
        ("describe absent.sav", "No such file"),
        ("fit logit 'y ~ x' air.csv", "Did you mean 'logistic'"),
        ("fit linear 'Temp ~ wind' air.csv", "Did you mean 'Wind'"),
        ("fit linear 'Temp ~ Wind' air.csv --set metod=saem", "Did you mean 'method'"),
    ],
)
def test_errors_are_one_line_and_change_nothing(data, tmp_path, line, message):
    (tmp_path / "link.csv").hardlink_to(tmp_path / "air.csv")
    (tmp_path / "old.txt").write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    error = run(line, 1).stderr
    assert (message in error, error.count("\n")) == (True, 1)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", ["describe", "impute", "fit", "show", "replay"])
def test_help_has_examples(command):
    assert f"    jaxmiss {command} " in run(f"{command} --help").stdout
