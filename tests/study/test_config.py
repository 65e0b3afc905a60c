import jax.numpy as jnp
import numpy as np
import pytest

import jaxmiss as jm
from jaxmiss.batch.runner import Program
from jaxmiss.study.plan import Plan
from tests.oracles import DATA, ROOT


@pytest.fixture(autouse=True)
def _nothing_compiles(monkeypatch):
    monkeypatch.setattr(Program, "compile", lambda _: pytest.fail("compiled before the config was refused"))


def changed(config, key, value):
    section, _, name = key.partition(".")
    return config | ({section: config.get(section, {}) | {name: value}} if name else {key: value})


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("replicats", 5, "Unknown key 'replicats'. Did you mean 'replicates'"),
        ("replicates", 0, "replicates = 0"),
        ("replicates", "many", "integer"),
        ("methods", ["EM"], "Did you mean 'em'"),
        ("methods", ["em", "em"], "twice"),
        ("methods", [{"name": "multiple", "M": 5}], "methods.multiple.M.*Did you mean 'm'"),
        ("methods", [{"name": "multiple", "m": 1}], "greater than or equal to 2"),
        ("methods", [{"m": 1}], "needs a name"),
        ("methods", [lambda key, x: {"mean[x9]": x[0, 0]}], r"Did you mean 'mean\[x"),
        ("methods", [lambda key, x: x.mean(0)], "must return a dict"),
        ("methods", [lambda key, x: {"mean[x1]": np.nanmean(np.asarray(x))}], "jax.numpy"),
        ("methods", [lambda key, x: {"mean[x1]": x[~jnp.isnan(x)].mean()}], "mask rows"),
        ("data.truth", {"var[X1]": 1}, r"Did you mean 'var\[x1\]'"),
        ("data", {"model": lambda key, n: jnp.ones((n, 3)), "n": 9, "truth": lambda a: {}}, "function of the settings"),
        ("data.model", "norml", "Did you mean 'normal'"),
        ("data.corelation", 0.5, "data.corelation.*'correlation'"),
        ("data.correlation", -0.9, "above -0.5"),
        ("data.correlation", [[1, 0], [0, 1]], "3 x 3"),
        ("data.sd", [1, 1], "data.sd has 2 values"),
        ("data.sd", [1, 0, 1], "greater than"),
        ("data.mean", [0, float("nan"), 0], "data.mean"),
        ("data", {"model": "table", "path": "absent.csv"}, "No such file"),
        ("data", {"model": "table", "path": DATA / "airquality.csv"}, "'Ozone', 'Solar.R' have gaps"),
        ("missing.mechanism", "marr", "Did you mean 'mar'"),
        ("missing.columns", ["x4"], "Unknown column 'x4'"),
        ("missing.drivers", ["x2"], "must stay observed"),
        ("analysis.response", "y", "analysis.response"),
        ("report.terms", ["mean[X1]"], r"Did you mean 'mean\[x1\]'"),
        ("grid", {}, "'missing.rate' is required"),
        ("grid", {"missing.rate": [0.1, 30]}, "write 30% as 0.3"),
        ("grid", {"missing.rate": [0.1, 0.1]}, "twice"),
        ("grid", {"missing.rate": 0.1}, "list of values"),
        ("grid", {"missing.rates": [0.1]}, "Did you mean 'rate'"),
        ("grid", {"rate": [0.1]}, "must start with"),
        ("grid", {"data.n": range(5, 500), "missing.rate": np.linspace(0, 0.5, 50)}, "limit is 10,000"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(config, tmp_path, key, value, message):
    with pytest.raises(jm.InputError, match=message):
        jm.run_study(changed(config, key, value), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_study_too_large_for_memory_is_refused(config):
    config["data"] = {"model": "normal", "n": 100_000_000, "mean": [0] * 100}
    with pytest.raises(jm.InputError, match="GB of memory"):
        jm.run_study(config | {"methods": ["multiple"]})


def test_toml_forms(tmp_path):
    path, text = tmp_path / "study.toml", (ROOT / "configs" / "missing_rate.toml").read_text()
    path.write_text("\ufeff" + text.replace('"missing.rate"', "missing.rate"), "utf-8", newline="\r\n")
    assert Plan(path).identity() == Plan(ROOT / "configs" / "missing_rate.toml").identity()
    for content, message in [("seed = = 1", "line 1"), ("a = " + "[" * 5000, "nested|valid")]:
        path.write_text(content)
        with pytest.raises(jm.InputError, match=message):
            jm.run_study(path)


def test_arrays_reach_a_users_function_as_arrays(config):
    entry = {"function": lambda key, x, w: {"mean[x1]": (x @ w).mean()}, "w": np.ones(3), "name": "mine"}
    assert Plan(config | {"methods": [entry]}).record()["config"]["methods"][0]["w"] == [1, 1, 1]


def test_a_method_listed_twice_is_labelled_by_its_options(config):
    plan = Plan(config | {"methods": ["multiple", {"name": "multiple", "m": 5}]})
    assert [estimator.label for estimator in plan.estimators] == ["multiple", "multiple(m=5)"]
