import datetime
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal

import jaxmiss as jm
from tests.oracles import DATA

WRITERS = {
    "parquet": pd.DataFrame.to_parquet,
    "XLSX": lambda frame, path: frame.to_excel(path, index=False, engine="openpyxl"),
    "sav": pyreadstat.write_sav,
    "dta": pyreadstat.write_dta,
    "xpt": pyreadstat.write_xport,
    "por": pyreadstat.write_por,
    **dict.fromkeys(["sas7bdat", "xls", "ods"], lambda _, path: shutil.copy(DATA / f"nhanes2{path.suffix}", path)),
}


@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_gives_the_csv_files_result(ending, tmp_path):
    path = tmp_path / f"table.{ending}"
    WRITERS[ending](pd.read_csv(DATA / "nhanes2.csv"), path)
    found, expected = (jm.read_table(file, missing=[187]) for file in (path, DATA / "nhanes2.csv"))
    found = found.rename(columns=str.lower)  # SPSS's portable files hold names in capitals
    assert_frame_equal(found.convert_dtypes(), expected.convert_dtypes(), check_dtype=False)
    assert [note.lower() for note in found.attrs["notes"]] == [
        "column types. category: 'age'; number: 'bmi', 'chl'; binary: 'hyp'."
    ]
    with pytest.raises(jm.InputError, match="'separator' do not apply"):
        jm.read_table(path, separator=";")
    path.write_text("a,b\n1,2\n")
    with pytest.raises(jm.InputError, match="Cannot read"):
        jm.read_table(path)


def test_labels_and_missing_codes(tmp_path):
    pyreadstat.write_sav(
        pd.DataFrame({"pain": [3, 1, 2, 9, 8, 1], "drinks": [0, 2, 77, 5, 1, 3]}),
        tmp_path / "a.sav",
        column_labels={"pain": "痛み"},
        variable_value_labels={"pain": {1: "None", 2: "mild", 3: "bad", 8: "Refused"}, "drinks": {77: "Unsure"}},
        missing_ranges={"pain": [9]},
        variable_measure={"pain": "ordinal"},
    )
    frame = jm.read_table(tmp_path / "a.sav", missing=["Refused"])
    assert frame["pain"].dtype == pd.CategoricalDtype(["None", "mild", "bad"], ordered=True)
    assert frame["pain"].cat.codes.tolist() == [2, 0, 1, -1, -1, 0]
    assert frame.attrs["labels"] == {"pain": "痛み"}
    assert "'77 = Unsure'" in frame.attrs["notes"][0]
    pyreadstat.write_dta(pd.DataFrame({"x": [1.5, "a", 0.0]}), tmp_path / "a.dta", missing_user_values={"x": ["a"]})
    np.testing.assert_equal(jm.read_table(tmp_path / "a.dta")["x"].to_numpy(), [1.5, np.nan, 0])


def test_labelled_marks_and_padded_text_are_read_as_in_csv(tmp_path):
    given = pd.DataFrame({"smoker": [0, 1, 9], "arm": ["a", " a", "b"]})
    pyreadstat.write_dta(given, tmp_path / "a.dta", variable_value_labels={"smoker": {0: "no", 1: "yes", 9: "N/A"}})
    frame = jm.read_table(tmp_path / "a.dta")
    assert (frame["smoker"].cat.codes.tolist(), frame["arm"].tolist()) == ([0, 1, -1], ["a", "a", "b"])


def test_a_workbook_as_people_keep_it(tmp_path):
    book, day = openpyxl.Workbook(), datetime.date(2020, 3, 1)
    rows = [["Export"], [], ["id", "seen", "dose"], ["007", day, 1.5], [], ["008", None, "N/A"], ["009", day, 2]]
    for row in rows:
        book.active.append([None, *row])
    for row in [["dose"], [1], [2], ["#DIV/0!"]]:
        (book["raw"] if "raw" in book else book.create_sheet("raw")).append(row)
    book.save(tmp_path / "a.xlsx")
    frame = jm.read_table(tmp_path / "a.xlsx")
    assert frame.iloc[2].to_dict() == {"id": "009", "seen": pd.Timestamp(day), "dose": 2}
    assert frame.iloc[1].isna().tolist() == [False, True, True]
    assert "can choose 'raw'" in frame.attrs["notes"][0]
    with pytest.raises(jm.InputError, match="line 4 has '#DIV/0!'"):
        jm.read_table(tmp_path / "a.xlsx", sheet="raw")


def test_declared_categories(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "site,pain,stage,sex\n1,low,3,F\n2,high,,f\n,low,1,M\n3,NA,2,M\n1,low,2,M\n1,low,2,M\n"
    )
    frame = jm.read_table(path, categories=["site"], ordered={"pain": ["low", "high"], "stage": ["3", "2", "1"]})
    assert [frame[name].cat.categories.tolist() for name in frame.columns[:3]] == [
        [1, 2, 3],
        ["low", "high"],
        [3, 2, 1],
    ]
    assert "differ only in spelling: 'F', 'f'" in frame.attrs["notes"][0]
    with pytest.raises(jm.InputError, match="also holds 'high'"):
        jm.read_table(path, ordered={"pain": ["none", "low"]})
