"""Reproducibility, the result folder, tables and users' functions."""

import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from pytest import approx

import jaxmiss as jm
from jaxmiss.study import run as engine
from jaxmiss.study.folder import Folder
from tests.oracles import DATA, ROOT, assert_reproduced


def same(first, second):
    def values(table):
        return table.astype(dict.fromkeys(table.select_dtypes("category"), str)).reset_index(drop=True)

    assert_reproduced(values(first), values(second))


def run(config, out=None, **options):
    return jm.run_study(config, out, report=False, **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_chunk_size_and_other_methods_or_scenarios_change_nothing(config):
    config["methods"].append("stochastic_regression")
    plain, chunked = run(config), run(config | {"chunk_size": 37})
    same(chunked.estimates, plain.estimates)
    same(chunked.summary, plain.summary)
    other = run(config | {"methods": ["stochastic_regression"], "grid": {"missing.rate": [0.2, 0.3]}})
    chosen = "method == 'stochastic_regression' and `missing.rate` == 0.3"
    same(other.estimates.query(chosen), plain.estimates.query(chosen))
    assert not np.isin(run(config | {"seed": 2}).estimates["estimate"], plain.estimates["estimate"]).any()


def test_an_interrupted_run_resumes_and_extends_to_the_same_results(config, tmp_path, monkeypatch):
    config["chunk_size"], written, write = 64, [], engine.write_chunk

    def write_or_stop(folder, chunk, *rest):
        written.append(chunk)
        if len(written) == 3:
            raise KeyboardInterrupt
        write(folder, chunk, *rest)

    monkeypatch.setattr(engine, "write_chunk", write_or_stop)
    with pytest.raises(KeyboardInterrupt):
        run(config, tmp_path, replicates=100)
    partial = jm.open_study(tmp_path)
    assert not partial.complete
    assert "unfinished" in partial.table()
    run(config, tmp_path, replicates=100)
    extended = run(config, tmp_path)
    assert sum(chunk.stop - chunk.start for chunk in written) == 2 * 150 + 64
    same(extended.estimates, run(config).estimates)
    same(extended.summary, run(config).summary)
    assert run(config, tmp_path, replicates=10).summary["n_ok"].min() == 150


def test_the_folder_is_readable_without_jaxmiss(config, tmp_path):
    result = jm.run_study(config, tmp_path)
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "summary.csv"), result.summary)
    same(pd.read_parquet(tmp_path / "estimates"), result.estimates)
    record = json.loads((tmp_path / "study.json").read_text())
    assert (record["format_version"], record["versions"]["jax"]) == (1, jax.__version__)
    assert record["config"]["missing"]["strength"] == 1.0
    page = (tmp_path / "report.html").read_text()
    assert page.count('<img src="data:image/svg+xml') == 8
    assert "http" not in page.replace("http-equiv", "").split("base64,")[0]
    same(jm.open_study(tmp_path).replay(70, 1), result.replay(70, result.estimates.iloc[-1]))
    for figure in (result.plot("var[x2]"), result.zip_plot()):
        figure.canvas.draw()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"seed": 2}, "seed"),
        ({"methods": ["mean"]}, "methods"),
        ({"grid": {"missing.rate": [0.1]}}, "grid"),
        ({"analysis": {"level": 0.9}}, "analysis"),
        ({"missing": {"mechanism": "mnar"}}, "missingness"),
    ],
)
def test_another_study_is_never_mixed_in(config, tmp_path, change, cause):
    run(config, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(jm.InputError, match=f"another study: it differs in its {cause}"):
        run(config | change, tmp_path)
    assert contents(tmp_path) == before


def test_another_version_is_another_study_that_still_opens(config, tmp_path, monkeypatch):
    stored = run(config, tmp_path).summary
    monkeypatch.setattr("jaxmiss.study.plan.version", lambda _: "99")
    with pytest.raises(jm.InputError, match="version"):
        run(config, tmp_path)
    same(jm.open_study(tmp_path).summary, stored)


def test_foreign_files_and_a_second_writer_are_refused(config, tmp_path):
    with Folder(tmp_path).writing(), pytest.raises(jm.InputError, match="Another run"):
        run(config, tmp_path)
    (tmp_path / "summary.csv").write_text("mine")
    with pytest.raises(jm.InputError, match="already holds summary"):
        run(config, tmp_path)
    assert (tmp_path / "summary.csv").read_text() == "mine"


def test_a_damaged_chunk_is_named_and_can_be_restored(config, tmp_path):
    stored, chunk = run(config, tmp_path).summary, next((tmp_path / "estimates").iterdir())
    chunk.write_bytes(chunk.read_bytes()[:500])
    with pytest.raises(jm.InputError, match=f"{chunk.name} is damaged"):
        run(config, tmp_path)
    chunk.unlink()
    same(run(config, tmp_path).summary, stored)


def test_a_format_1_folder_opens_whole(tmp_path):
    shutil.copytree(DATA / "format_1", tmp_path, dirs_exist_ok=True)
    stored = jm.open_study(tmp_path)
    written = pd.read_csv(tmp_path / "summary.csv")
    pd.testing.assert_frame_equal(stored.summary[list(written)], written)
    assert (stored.complete, len(stored.estimates), stored.config["seed"]) == (True, 2 * 5 * 2 * 7, 1)
    assert "mean[x1]" in stored.table()
    assert (stored.timing["seconds"] > 0).all()
    stored.plot(), stored.zip_plot()
    (tmp_path / "study.json").write_text('{"format_version": 99}')
    with pytest.raises(jm.InputError, match="newer jaxmiss"):
        jm.open_study(tmp_path)


def test_a_table_is_its_own_truth_and_a_changed_one_is_another_study(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path, dirs_exist_ok=True)
    config, path = tmp_path / "penguins.toml", tmp_path / "data" / "penguins.csv"
    config.write_text(config.read_text().replace('"complete_case", "ipw", "mean", "hot_deck", "em", "multiple"', ""))
    result, table = jm.run_study(config, tmp_path / "out"), pd.read_csv(path)
    rows = result.summary.groupby("term").mean(numeric_only=True)
    assert rows.loc["var[body_mass_g]", "truth"] == approx(table["body_mass_g"].var(ddof=0))
    assert rows.loc["cor[bill_length_mm,body_mass_g]", "truth"] == approx(
        table["bill_length_mm"].corr(table["body_mass_g"])
    )
    assert rows.loc["mean[body_mass_g]", "coverage"] == approx(0.95, abs=0.016)
    assert len(jm.open_study(tmp_path / "out").replay(3, 0, complete=True).merge(table)) == 200
    assert str(tmp_path) not in (tmp_path / "out" / "report.html").read_text()
    path.write_text(path.read_text().replace("3750", "3751"))
    for action in (lambda: run(config, tmp_path / "out"), lambda: jm.open_study(tmp_path / "out").replay(3, 0)):
        with pytest.raises(jm.InputError, match="data"):
            action()


def test_users_functions_plug_in_and_a_changed_one_is_another_study(tmp_path):
    constants = {"inflate": 1.0}

    def uniform(key, n, width):
        return width * jax.random.uniform(key, (n, 2))

    def available(key, x):
        error = constants["inflate"] * jnp.nanstd(x[:, 0]) / jnp.sqrt((~jnp.isnan(x[:, 0])).sum())
        return {"mean[x1]": (jnp.nanmean(x[:, 0]), error), "top": jnp.nanmax(x)}

    config = {
        "replicates": 500,
        "methods": [available, "complete_case"],
        "data": {"model": uniform, "n": 100, "truth": lambda width: {"mean[x1]": width / 2, "top": width}},
        "missing": {"rate": 0.2},
        "grid": {"data.width": [1.0, 4.0]},
    }
    result = run(config, tmp_path)
    table = result.summary.set_index(["data.width", "method", "term"]).loc[4.0]
    assert table.index.tolist() == [("available", "mean[x1]"), ("available", "top"), ("complete_case", "mean[x1]")]
    assert table["coverage"].tolist() == approx([0.95, np.nan, 0.95], abs=0.04, nan_ok=True)
    assert table["bias"].iloc[1] == approx(-4 / 161, rel=0.2)
    same(run(config, tmp_path).summary, result.summary)
    same(jm.open_study(tmp_path).replay(9, 1, config=config), result.replay(9, 1))
    constants["inflate"] = 2.0
    with pytest.raises(jm.InputError, match="method functions"):
        run(config, tmp_path)
    assert run(config).summary["coverage"].iloc[0] > 0.99


def test_failures_are_counted_and_never_shown_as_zero_power(config, tmp_path):
    def sometimes(key, x):
        return {"mean[x1]": (jnp.where(x[0, 0] > 0, jnp.nan, 5.0), 1.0)}

    def never(key, x):
        return {"mean[x1]": (0.0, 1.0), "status": jm.kernels.Status.NOT_CONVERGED}

    result = jm.run_study(config | {"methods": [sometimes, never]}, tmp_path)
    some, none = result.summary.iloc[0], result.summary.iloc[1]
    assert (some["n_ok"] + some["n_failed"], some["power"], some["bias"]) == (150, 1, 5)
    assert 50 < some["n_failed"] < 100
    assert none[["n_ok", "n_failed", "n_not_converged"]].tolist() == [0, 150, 150]
    assert none[["bias", "rmse", "coverage", "power"]].isna().all()
    assert "failed [150]" in result.table()
    assert "<td>never</td><td class=n>150</td>" in (tmp_path / "report.html").read_text()


def test_names_stay_text_in_the_report_and_the_csv(config, tmp_path):
    names = ["=1+1", "<b>$x^$", "体重"]
    config["data"]["columns"], config["missing"]["columns"] = names, names[1:]
    result = jm.run_study(config | {"methods": [{"name": "mean", "label": "@<i>"}]}, tmp_path)
    page, written = (tmp_path / "report.html").read_text("utf-8"), pd.read_csv(tmp_path / "summary.csv")
    assert "<b>" not in page
    assert "<i>" not in page
    assert "体重" in page
    assert {"'=1+1", "'@<i>"} < {*written["term"], *written["method"]}
    assert "=1+1" in set(result.summary["term"])


def test_em_scores_the_other_columns_where_one_is_constant():
    rng = np.random.default_rng(0)
    frame = {"rare": 3.0 + (np.arange(30) == 0), "a": rng.normal(size=30), "b": rng.normal(size=30)}
    config = {"data": {"model": "table", "frame": frame}, "missing": {"rate": 0.2}, "analysis": {"predictors": ["a"]}}
    study = jm.run_study(config | {"methods": ["em"], "replicates": 20})
    rows = study.estimates.query("term == 'mean[a]' and status == 'boundary'")
    assert 3 < len(rows) < 17
    own = study.estimates[study.estimates["replicate"] == rows["replicate"].iloc[0]].set_index("term")
    fit, terms = jm.normal(study.replay(int(rows["replicate"].iloc[0]))), ["mean[a]", "mean[b]", "var[b]", "mean[rare]"]
    assert fit.status == "boundary"
    ours, public = (table.loc[terms, ["estimate", "std_error"]].to_numpy() for table in (own, fit.tidy()))
    assert ours == approx(public, rel=1e-4)
    assert own.loc[["a", "cor[rare,a]"], "status"].tolist() == ["boundary", "not_identified"]
