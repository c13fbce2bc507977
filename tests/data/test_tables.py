"""CSV files, as people and spreadsheets save them."""

import gzip

import numpy as np
import pandas as pd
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
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN.replace(",", "\t")).encode("utf-16-be"),
        '\ufeff"a","b","y"' + CLEAN[5:],
        "# " + CLEAN,
        "# made with y in mind\n# " + CLEAN,
        "# " + CLEAN.replace(",", " "),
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
    assert read("GRO\u0308SSE,y\n1,2\n", inputs=["größe"]).x.tolist() == [[1]]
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
        ("a;y\n1,250;5\n980;6\n12,500;7\n", "line 2 has '1,250' .* fraction, or thousands"),
        ("a\ty\n980\t5\n1.250\t6\n12.500\t7\n", "line 3 has '1.250' .* fraction, or thousands"),
        ("a;y\n1.250.000;5\n", "thousands"),
        ("a,b,c,y\nred,2,x,3\n", "'red' in the column 'a'; line 2 has 'x' in the column 'c'"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(read, text, cause):
    with pytest.raises(InputError, match=rf"t\.csv.*{cause}"):
        read(text)


def test_an_empty_row_of_one_column_is_a_missing_value(tmp_path):
    (tmp_path / "t.csv").write_text("x\n1\n\n3\n")
    with pytest.raises(InputError, match="line 3 has no value"):
        csv_file.Header.find(tmp_path / "t.csv", ["x"]).read(["x"])


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("a;y\n1,250;5\n980;0,5\n", [1.25, 980]),
        ("a\ty\n1.250\t5\n12.500\t6\n", [1.25, 12.5]),
        ("a,y\n1.250,5\n980,6\n", [1.25, 980]),
        ("a,y\nTrue,5\nFALSE,6\n", [1, 0]),
    ],
)
def test_what_is_in_no_doubt_is_read(read, text, column):
    assert read(text).x[:, 0].tolist() == column


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["Größe", "Température à l’été", "año", "µm", "°C", "Preis €"])
def test_a_short_file_keeps_its_names_in_any_encoding(read, name, encoding):
    assert read(f"{name};y\n1;2\n".encode(encoding)).inputs == (name,)


@pytest.mark.parametrize("size", [12, 14, 16])
def test_the_encoding_is_not_judged_by_half_a_character(read, monkeypatch, size):
    monkeypatch.setattr(csv_file, "_ENCODING_BYTES", size)
    assert read("µ,y,note\n1,2,€€\n", ignore="note").inputs == ("µ",)


def test_compressed_files_and_workbooks(tmp_path):
    frame = pd.DataFrame({"µ": [1 / 3, 1e-20], "on": [True, False], "y": [7, 1.25]})
    frame.to_excel(tmp_path / "t.xlsx", index=False, startrow=2, startcol=1)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(frame.to_csv().encode("cp1252")))
    for name in "t.xlsx", "t.csv.gz":
        table = Table.read(path := tmp_path / name, "y")
        assert table.inputs == ("µ", "on")
        np.testing.assert_array_equal(np.c_[table.x, table.y], frame.to_numpy(float))
        path.write_bytes(path.read_bytes()[:-20])
        with pytest.raises(InputError, match=f"cannot read .*{name}"):
            Table.read(path, "y")


@pytest.mark.parametrize(
    ("name", "values", "counts"),
    [
        ("id", [1, 2, 3, 4], True),
        ("Unnamed: 0", [3, 0, 5, 1], True),
        ("No", [10, 20, 30, 40], True),
        ("patient_id", [1001, 1002, 1003, 1004], True),
        ("year", [2001, 2002, 2003, 2004], False),
        ("t", [0, 1, 2, 3], False),
        ("index", [1.5, 2.5, 3.5, 4.5], False),
        ("NO", [40, 7, 95, 22], False),
        ("site_id", [1, 1, 2, 2], False),
    ],
)
def test_a_column_that_counts_the_rows_is_left_out_unless_kept(read, name, values, counts):
    frame = pd.DataFrame({name: values, "a": [5, 7, 6, 8], "y": [1, 2, 3, 4]})
    text, x = frame.to_csv(index=False), frame[[name, "a"]]
    for table in read(text), Table.of(x, frame.y):
        assert table.inputs == (name, "a")[counts:]
        np.testing.assert_array_equal(table.x, frame[[*table.inputs]])
        assert [name in note for note in table.notes] == [True] * counts
    for table in read(text, keep=name), read(text, inputs=[*x]), Table.of(x, frame.y, keep=name):
        assert (table.inputs, table.notes) == ((name, "a"), ())
    assert read(text, ignore="a").inputs == (name,)


def test_a_hold_out_keeps_duplicates_on_one_side_and_is_otherwise_that_of_format_1():
    table = Table.of(np.arange(50), np.arange(50) % 7)
    rows = np.sort(np.random.default_rng(0).permutation(50)[:10])
    assert table.hold_out(0.2, 0)[1].x[:, 0].tolist() == rows.tolist()
    rest, held = table[np.arange(150) % 50].hold_out(0.2, 0)
    assert (len(rest), len(held)) == (120, 30)
    assert not np.isin(held.x, rest.x).any()
