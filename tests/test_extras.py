"""A feature whose extra is missing says how to install it."""

import importlib
import shlex
import sys
import tomllib

import pytest

import jaxmiss as jm
from jaxmiss.batch.cluster import connected
from jaxmiss.models.bayes.result import BayesFit
from tests.oracles import DATA, ROOT

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
CLASSIFIER = "jaxmiss.models.regression.classifier"


@pytest.mark.parametrize(
    ("extra", "module", "feature"),
    [
        ("files", "pyreadstat", lambda: jm.read_table(DATA / "nhanes2.sas7bdat")),
        ("files", "python_calamine", lambda: jm.read_table(DATA / "nhanes2.ods")),
        ("sklearn", "sklearn.base", lambda: importlib.import_module(CLASSIFIER)),
        ("arviz", "arviz", lambda: BayesFit.to_arviz(None)),
        ("cluster", "distributed", lambda: connected(object()).__enter__()),
        ("cuda", "jax_cuda13_plugin", lambda: jm.use_device("gpu")),
    ],
)
def test_the_command_installs_the_extra(extra, module, feature, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, CLASSIFIER, raising=False)
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    with pytest.raises(jm.InputError, match=f"extra '{extra}'") as caught:
        feature()
    assert sorted(shlex.split(str(caught.value).partition("pip install ")[2])) == sorted(EXTRAS[extra])


def test_help_needs_no_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    monkeypatch.delitem(sys.modules, "jaxmiss")
    assert set(dir(jm)) - set(dir(importlib.import_module("jaxmiss"))) == {"LogisticClassifier"}
