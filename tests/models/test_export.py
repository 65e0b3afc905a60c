"""Results as files, in which users' text stays text."""

import base64
import json
import re
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmiss as jm

NAMES = ["<b>オゾン", "=1+1", "$x^2$ $x^", "[red]\x1b[2J"]


@pytest.fixture
def fit(air):
    return jm.listwise(air.set_axis(NAMES, axis=1))


def test_a_workbook_holds_numbers_and_text(fit, tmp_path):
    texts = pd.DataFrame({"=a": ["=1+1", "<r>x</r>", "http://a", "007", None], "df": [np.inf, 1, 2, 3, np.nan]})
    jm.export({"a/b: [c]" * 9: fit, "A/b: [c]" * 9: texts, "Notes": fit.params}, tmp_path / "a.xlsx")
    book = openpyxl.load_workbook(tmp_path / "a.xlsx")
    assert {cell.data_type for sheet in book for row in sheet for cell in row} == {"s", "n"}
    estimates, text, _, notes = (list(sheet.values) for sheet in book)
    assert estimates[0] == ("term", *fit.tidy())
    assert_allclose([row[1] for row in estimates[1:]], fit.params, rtol=1e-15)
    assert text == [("=a", "df"), ("=1+1", "inf"), ("<r>x</r>", 1), ("http://a", 2), ("007", 3)]
    assert any(fit.notes[0] in line for (line,) in notes)


def test_names_stay_text_in_pages_plots_terminals_and_csv(fit, tmp_path):
    for ending in "html", "txt", "json":
        jm.export(fit, tmp_path / f"a.{ending}")
    page = (tmp_path / "a.html").read_text("utf-8")
    assert ("<b>" in page + fit._repr_html_(), "&lt;b&gt;オゾン" in page) == (False, True)
    drawn = "".join(ElementTree.fromstring(base64.b64decode(re.search('base64,(.*?)"', page)[1])).itertext())
    for shown in drawn, (tmp_path / "a.txt").read_text("utf-8"):
        assert all(name.replace("\x1b", "?") in shown for name in NAMES)
    assert json.loads((tmp_path / "a.json").read_text("utf-8"))["estimates"][1]["term"] == "mean[=1+1]"
    jm.export(fit.mean.rename("@mean"), tmp_path / "a.csv")
    written = pd.read_csv(tmp_path / "a.csv")
    assert (written.columns[1], written.iloc[1, 0]) == ("'@mean", "'=1+1")


def test_a_test_is_a_table_and_a_page_keeps_each_result_together(fit, air, tmp_path):
    test = jm.TestResult("Some test", 3.0, 1, 0.083, "ok", ())
    jm.export(test, tmp_path / "a.csv")
    assert pd.read_csv(tmp_path / "a.csv")["p_value"].tolist() == [0.083]
    jm.export({"<i>": fit, "rows": air[:2], "test": test}, tmp_path / "a.html")
    _, first, second, third = (tmp_path / "a.html").read_text("utf-8").split("<h2")
    assert all(part in first for part in ("&lt;i&gt;", "<table", "<img", fit.notes[0]))
    assert ("<td class=n>41</td>" in second, "Some test" in third) == (True, True)


@pytest.mark.parametrize(
    ("results", "name", "message"),
    [
        (pd.DataFrame({"a": [1]}), "a.doc", "End it in"),
        (pd.DataFrame({"a": [1]}), "absent/a.csv", "Cannot write"),
        (dict.fromkeys("ab", pd.Series([1])), "a.csv", "exactly one table"),
        (pd.DataFrame({"a": range(2**20)}), "a.xlsx", "as CSV"),
        ([1], "a.csv", "Cannot export a list"),
    ],
)
def test_a_refusal_leaves_no_file(results, name, message, tmp_path):
    with pytest.raises(jm.InputError, match=message):
        jm.export(results, tmp_path / name)
    assert not list(tmp_path.iterdir())
