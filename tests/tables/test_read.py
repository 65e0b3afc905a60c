import numpy as np
import pandas as pd
import pytest

import jaxmiss as jm
from jaxmiss.tables import delimited

CLEAN = "id,dose,weight,arm\n007,1,70.5,None\n008,2,NA,drug\n009,3,1.25,drug\n"
EXPECTED = {"id": ["007", "008", "009"], "dose": [1, 2, 3], "weight": [70.5, -1, 1.25], "arm": ["None", "drug", "drug"]}


@pytest.fixture
def read(tmp_path):
    def run(content, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return jm.read_table(path, **options)

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("NA", "."),
        CLEAN.replace("NA", ""),
        "\ufeff" + CLEAN,
        "Trial export\n\n" + CLEAN,
        "Trial export,,,\nMade,2027,,\n,,,\n" + CLEAN,
        CLEAN.replace(",drug", ', "drug"'),
        CLEAN.replace("70", "\uff17\uff10"),
        "sep=;\n" + CLEAN.replace(",", ";"),
    ],
)
def test_ways_of_saving_give_the_clean_result(read, content):
    frame = read(content)
    assert frame.fillna({"weight": -1}).to_dict("list") == EXPECTED
    assert frame.index.tolist() == [0, 1, 2]


def test_options(read):
    assert list(read("Sales,,\nid,2019,2020\n1,2,3\n", skip=1)) == ["id", "2019", "2020"]
    assert len(read("rating,n\nGood,5\nPoor,8\nAverage,1\n")) == 3
    assert read("a;b\n1,234;-99\n2,345;1\n", decimal=",", missing=[-99]).fillna(0).to_numpy().tolist() == [
        [1.234, 0],
        [2.345, 1],
    ]
    assert read("a,b\n1,<0.5\n2,3\n3,4\n", text=["b"])["b"].tolist() == ["<0.5", "3", "4"]
    assert list(read("体重,年齢\n1,2\n".encode("cp932"), encoding="cp932")) == ["体重", "年齢"]
    assert read('"","a"\n"x",1\n"y",2\n')["a"].to_dict() == {"x": 1, "y": 2}
    assert read("a\n1,5\n2,5\n", separator=";")["a"].tolist() == [1.5, 2.5]


def test_what_only_looks_unclear_is_read(read):
    assert list(read("Labs\nid,Na,K\n1,140,4\n2,141,5\n")) == ["id", "Na", "K"]
    assert list(read("id,2019,2020\na,1,2\nb,3,4\n")) == ["id", "2019", "2020"]
    assert list(read("\ufeffa,b\n1,2\n", encoding="utf-8")) == ["a", "b"]
    assert read("a b\n1  2\n3 4\n", separator=" ")["b"].tolist() == [2, 4]
    assert len(read("id,a\nA1,22\nA2,\n")) == 2
    assert len(read("name,town\nAnn,Oslo\nBo,Rome\nCy,Bern\nDi,Kyiv\n")) == 4
    assert len(read("id,arm\nP1,rare\nP2,a\nP3,a\nP4,a\n")) == 4
    births = "n,b\n1,1\n2,2\n3+,4\n1,1\n"
    assert read(births, ordered={"n": ["1", "2", "3+"]})["n"].cat.codes.tolist() == [0, 1, 2, 0]
    assert read(births, categories="n")["n"].cat.categories.tolist() == ["1", "2", "3+"]
    assert "date: 'seen'" in read("seen,b\n20240131,1\n20240201,2\n,2\n20231105,3\n").attrs["notes"][-1]


def test_marks_of_one_column_leave_the_others_alone(read):
    content = "smoker,age\n0,9\n9,-99\n1,12\n9,10\n"
    assert [note.split(" looks like a code")[0] for note in read(content).attrs["notes"][:2]] == [
        "In 'smoker', 9",
        "In 'age', -99",
    ]
    assert "-99 looks like a code" in read("smoker\n" + "no\nyes\n-99\n" * 2).attrs["notes"][0]
    frame = read(content, missing={"smoker": 9, None: [-99]})
    np.testing.assert_equal(frame.to_numpy().T, [[0, np.nan, 1, np.nan], [9, np.nan, 12, 10]])
    with pytest.raises(jm.InputError, match="Did you mean 'smoker'"):
        read(content, missing={"smoke": 9})
    with pytest.raises(jm.InputError, match="must be a dict"):
        read(content, ordered=["smoker"])


def test_the_quick_reader_agrees_with_the_general_one():
    rng, quick = np.random.default_rng(0), 0
    cells = [
        "a",
        "1",
        "",
        " ",
        " b",
        '"c"',
        '"d,e"',
        '"f""g"',
        '""',
        "年",
        "h",
        "i",
        "j",
        ' "k"',
        '"l\nm"',
        "n,",
        "o\n",
    ]
    for _ in range(300):
        content = "x,y\n" + "\n".join(",".join(row) for row in rng.choice(cells, (3, 2))) + rng.choice(["", "\n\n"])
        layout = delimited._layout(content, ",", 0)
        if (found := delimited._regular_rows(content, layout)) is not None:
            expected = delimited._any_rows(content, layout)
            assert found.map(str.strip).T.to_dict("list") == expected.map(str.strip).T.to_dict("list")
            quick += 1
    assert 20 < quick < 280


def test_numbers_survive_a_round_trip(read):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 2)) * [1e-9, 1e12], columns=["a", "b"])
    pd.testing.assert_frame_equal(read(frame.to_csv(index=False)), frame, check_exact=True)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("1,2\n3,4\n", "no header"),
        ("1,m,3.5\n2,f,4.5\n3,m,5\n", "Line 1 looks like data"),
        ("P01,50\nP02,61\nP03,44\n", "Line 1 looks like data"),
        ("a b\n1 x\n2 y\n", "separated by spaces"),
        ("id,a\nA1,22\nA2,\nSource: registry,\n", "Line 4 looks like a footnote"),
        ("sex,arm\nf,a\nsex,arm\nm,b\n", "Line 3 repeats the header"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "more than once"),
        ("a,b\n1,2\n3\n4,5\n", "Line 3 has 1 fields"),
        ("a,b\n1,2\n3,n.d.\n4,5\n", "line 3 has 'n.d.'"),
        ("a;b\n1,234;1\n2,345;2\n", "thousands"),
        ("a,b\n1,5.1-\n2,3.2-\n3,1.5\n", "line 2 has '5.1-'"),
        ("a;b\n1.5;1,5\n2.5;2,5\n", "decimal mark is"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "Line 4 looks like a row of totals"),
        ("a,b\n" + "1,2\n" * 6 + "6,12\n", "row of totals"),
        ("a,b\n" + "".join(f"1,{i}.5 mm\n" for i in range(12)), "'0.5 mm'"),
        ("a,b\nx,1\ny,2\nTotal,3\nSource: survey,\n", "Line 4 looks like"),
        ("Penguins, Palmer\nx,y\n1,2\n3,4\n", "skip=1"),
        ("Trial A,Site 3,Export\nid,sex,arm\nP1,f,a\nP2,m,a\nP3,f,b\n", "Line 2 .* looks like the header.*skip=1"),
        ("Answers\nsmokes\nyes\nno\nyes\nno\n", "looks like the header"),
        ("a,b\n1,2\n\n3,n.d.\n4,5\n", "line 4 has 'n.d.'"),
        ('a,b\n"x\ny",2\nz,n.d.\nw,5\n', "line 4 has 'n.d.'"),
        ('a,b\n1,"5" tall\n', "Cannot read"),
        ("a,,c\n1,2,3\n4,5,6\n", "no header"),
        ('a,b\n1,"2\n3,4\n', "Cannot read"),
        ("é,b\n1,2\n".encode("cp1252"), "encoding"),
    ],
)
def test_what_is_unclear_is_named(read, content, message):
    with pytest.raises(jm.InputError, match=message):
        read(content)


def test_a_missing_file(tmp_path):
    with pytest.raises(jm.InputError, match="No such file"):
        jm.read_table(tmp_path / "absent.csv")
