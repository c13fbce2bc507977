"""CSV files, as people and spreadsheets save them."""

import numpy as np
import pytest

from dcgp_cuda import Table
from dcgp_cuda.data import csv_file
from dcgp_cuda.errors import InputError

CLEAN = "a,b,y\n1.5,2,-3e2\n0.25,5,6\n"


@pytest.fixture(params=[3, 500_000], ids=["row by row", "at once"])
def read(tmp_path, monkeypatch, request):
    monkeypatch.setattr(csv_file, "_CHUNK_CELLS", request.param)

    def read(content, target="y", **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return Table.read(tmp_path / "t.csv", target, **options)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ", "),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("y", "Y "),
        "Results, 2024\n\n" + CLEAN,
        'y,,\n5" pipes\n' + CLEAN,
        "\na,b,y\n\n1.5,2,-3e2\n,,\n  \n0.25,5,6\n\n",
        '"a","b","y"\n"1,5","2","-3e2"\n"0,25","5","6"',
        ",a,b,y\n0,1.5,2,-3e2\n1,0.25,5,6\n",
        "a,y,b\n1.5,−300,2\n0.25,6,5\n",
    ],
)
def test_every_spelling_gives_one_table(read, text):
    table = read(text)
    assert table.inputs == ("a", "b")
    np.testing.assert_array_equal(np.c_[table.x, table.y], [[1.5, 2, -300], [0.25, 5, 6]])


def test_columns_are_matched_by_name(read):
    table = read("id,y,t,T\nann,1,2,3\n", inputs=["T", "t"])
    assert (table.x.tolist(), table.y.tolist()) == ([[3, 2]], [[1]])
    table = read("id,y,t,T\nann,1,2,3\n", "T", side=["y"], ignore=["id"])
    assert (table.inputs, table.targets, table.sides) == (("t",), ("T", "y"), 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Title\na;b;z\n1;2;3\n", "no column named 'y'; the columns are a, b, z"),
        ("a,a,y\n1,2,3\n", "more than one column named 'a'"),
        ("y\n1\n", "no column left"),
        ("Title\n" + CLEAN + "\n1,,3\n", "line 6 has no value in the column 'b'"),
        (CLEAN + "1,2\n", "line 4 has no value in the column 'y'"),
        (CLEAN + "1,NA,3\n", "line 4 has 'NA' in the column 'b'"),
        (CLEAN + "1,inf,3\n", "line 4 has 'inf'"),
        ("a,b,y\nred,2,3\n", "line 2 has 'red' in the column 'a'"),
        (CLEAN + "1,5,2,3\n", "line 4"),
        (CLEAN + "1,5,2,5,3\n", "line 4"),
        ("a,y,\n1,5,2\n", "line 2 has more cells"),
        ('a,y\n"1,234",5\n', "fraction, or thousands"),
        ("a;y\n1.234;5\n", "fraction, or thousands"),
        ("a;y\n1.234;5\n7;0,5\n", "line 2 has '1.234' .* but line 3 has '0,5'"),
        ("a,b,y\n", "no rows"),
        ("", "empty"),
        ("größe,y\n1,2\n".encode("cp1252"), "UTF-8"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(read, text, cause):
    with pytest.raises(InputError, match=rf"t\.csv.*{cause}"):
        read(text)


def test_an_empty_row_of_one_column_is_a_missing_value(tmp_path):
    (tmp_path / "t.csv").write_text("x\n1\n\n3\n")
    with pytest.raises(InputError, match="line 3 has no value"):
        csv_file.Header.find(tmp_path / "t.csv", ["x"]).read(["x"])
