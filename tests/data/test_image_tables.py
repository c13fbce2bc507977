"""Tables of file names beside their pictures."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from PIL import Image

from dcgp_cuda import data
from dcgp_cuda.data import csv_file, image_tables
from dcgp_cuda.errors import InputError
from tests.helpers import stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
IMAGES, LABELS = stripes(30)
FRAME = pandas.DataFrame(
    {
        "file": [f"p{i}.png" for i in range(30)],
        "kind": np.array(["ant", "bée", "None"])[LABELS],
        "age": np.arange(30) * 1.5,
        "old": np.arange(30) > 14,
        "odd": np.arange(30) % 2,
        "patient": [f"P{i // 5}" for i in range(30)],
    }
)
SHORT = "--steps", 2, "--layers", "3:1,3:1", "--inducing", 4, "--channels", 2


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for name, image in zip(FRAME["file"], IMAGES, strict=True):
        Image.fromarray(image[0]).save(f"images/{name}")


def read(frame=FRAME, path="t.csv", saving=None, **how):
    frame.to_csv(path, **{"index": False} | (saving or {}))
    return data.training_part(path, **how).splits.whole


@pytest.mark.parametrize(
    "name", ["p{}.png", "images/p{}.png", "p{}", " P{}.PNG", "C:\\scans\\images\\p{}.png"]
)
def test_a_name_may_lack_its_folder_or_ending_or_come_from_elsewhere(name):
    found = read(FRAME.assign(file=[name.format(i) for i in range(30)])[::-1], target="kind")
    np.testing.assert_array_equal(found.images, IMAGES[::-1])
    assert found.labels.tolist() == FRAME["kind"].tolist()[::-1]


@pytest.mark.parametrize(
    "saving",
    [{"index": True}, {"sep": ";", "decimal": ",", "encoding": "cp1252"}, {"encoding": "utf-16"}],
)
def test_each_kind_of_target_as_spreadsheets_save_it(saving):
    assert read(saving=saving, target="AGE").labels.tolist() == FRAME[["age"]].to_numpy().tolist()
    assert read(saving=saving, target="kind").labels.tolist() == FRAME["kind"].tolist()
    both = read(saving=saving, target=["odd", "old"])
    assert both.columns == ("odd", "old")
    assert both.labels.tolist() == FRAME[["odd", "old"]].to_numpy().tolist()


def test_one_hot_columns_are_classes_unless_they_are_to_be_labels():
    frame, names = FRAME.join(pandas.get_dummies(FRAME["kind"])), ["ant", "bée", "None"]
    assert read(frame, target=names).labels.tolist() == FRAME["kind"].tolist()
    np.testing.assert_array_equal(read(frame, target=names, numeric=True).labels, np.eye(3)[LABELS])


def changed(column, **cells):
    frame = FRAME.astype(object)
    for row, value in cells.items():
        frame.loc[int(row[1:]), column] = value
    return frame


@pytest.mark.parametrize(
    ("frame", "how", "cause"),
    [
        (changed("file", _1="x.png", _4=""), {}, "no picture .* 'x.png' in line 3, '' in line 6"),
        (changed("file", _1="other/p1.png"), {}, "no picture .* 'other/p1.png' in line 3"),
        (changed("file", _9="p2"), {}, "repeats 'p2.png' in line 4, 'p2' in line 11"),
        (changed("age", _2="old"), {}, "line 4 has 'old' in the column 'age'"),
        (FRAME.assign(age="12 kg"), {}, "line 2 has '12 kg'.*--likelihood softmax"),
        (changed("kind", _0="#DIV/0!"), {"target": "kind"}, "failed: '#DIV/0!' in line 2"),
        (changed("patient", _0=""), {"group": "patient"}, "no group: '' in line 2"),
        (FRAME.assign(mask=FRAME["file"]), {}, "'file' or 'mask'.*--files"),
        (FRAME.drop(columns="file"), {}, "none of its columns names pictures"),
        (FRAME, {"target": "height"}, "no column named 'height'"),
        (FRAME, {"target": ()}, "give --target COLUMN .*: kind, age, old, odd, patient"),
    ],
)
def test_a_fault_is_named_with_its_line(frame, how, cause):
    with pytest.raises(InputError, match=rf"t\.csv: .*{cause}"):
        read(frame, **{"target": "age"} | how)


def test_a_table_needs_its_header_and_columns_need_a_table():
    with pytest.raises(InputError, match="line 1 names a picture"):
        read(FRAME[["file", "kind"]], saving={"header": False})
    with pytest.raises(InputError, match="need a table of file names"):
        data.training_part("images", target="age")


def test_the_parts_of_a_folder_have_their_own_pictures():
    Path("images").rename("train")
    Path("test").mkdir()
    Image.fromarray(IMAGES[7, 0]).save("test/p0.png")
    FRAME.to_csv("train.csv")
    FRAME[:1].to_csv("test.csv")
    np.testing.assert_array_equal(data.training_part(".", target="age").images, IMAGES)
    np.testing.assert_array_equal(data.test_part(".", target="age").images, IMAGES[7:8])
    with pytest.raises(InputError, match=r"several pictures fit 'p0\.png' in line 2"):
        read(target="age")


@pytest.mark.parametrize("target", ["kind", "age", "old"])
def test_a_group_stays_on_one_side(target):
    Image.fromarray(IMAGES[0, 0]).save("images/p29.png")  # which joins two patients
    whole = read(target=target, group="patient")
    for seed in range(8):
        rest, held = whole.hold_out(0.3, seed)
        assert 0 < len(held) <= 15
        assert {*rest.groups}.isdisjoint(held.groups)
        assert ("P0" in held.groups) == ("P5" in held.groups)


def test_whole_numbers_are_held_out_as_a_continuous_target(dcgp):
    FRAME.assign(age=range(30)).to_csv("t.csv")
    options = "--target", "age", "--group", "patient", "--likelihood", "gaussian", *SHORT
    assert "Targets: age (" in dcgp("train", ".", "--out", "run", *options)
    assert "Resuming at step 2" in dcgp("train", "t.csv", "--out", "run", "--resume", "--steps", 3)
    FRAME[["file"]].to_csv("new.csv", index=False)
    dcgp("predict", "run", "new.csv", "--out", "new-out.csv")
    dcgp("predict", "run", "new.csv", "--out", "new-out.csv")
    found = pandas.read_csv("new-out.csv")
    assert [*found] == ["name", "mean", "sd", "lower_95", "upper_95", "novelty", "unfamiliar"]
    assert found["name"].tolist() == FRAME["file"].tolist()
    Path("new.csv").unlink()
    scores = json.loads(dcgp("evaluate", "run", ".", "--json"))
    assert scores["count"] == 10  # two patients of six
    assert {"rmse", "log_density", "coverage", "unfamiliar"} <= scores.keys()
    assert "intervals hold" in dcgp("evaluate", "run", "t.csv", "--target", "odd")


def test_several_labels_through_the_commands(dcgp):
    FRAME.to_csv("t.csv")
    options = "--target", "old", "--target", "odd", *SHORT
    assert "Labels: old (" in dcgp("train", "t.csv", "--out", "run", *options)
    assert {"auc", "nll"} <= json.loads(dcgp("evaluate", "run", "t.csv", "--json")).keys()
    for row in csv.DictReader(io.StringIO(dcgp("predict", "run", "images"))):
        assert row["label"] == "|".join(k for k in ("old", "odd") if float(row[f"p_{k}"]) > 0.5)
    dcgp("predict", "run", "t.csv", "--out", "own.csv")
    scores = json.loads(dcgp("evaluate", "run", "own.csv", "--target", "label", "--json"))
    assert scores["accuracy"] == 1


@pytest.mark.parametrize("name", ["siteB/p1.png", "siteB/images/p1.png", "/data/siteB/p1.png"])
def test_a_name_that_has_folders_means_those_folders(name):
    if "images" not in name:
        Path("images/p1.png").rename("p1.png")
    with pytest.raises(InputError, match=f"no picture .* {name!r} in line 3"):
        read(changed("file", _1=name), target="kind")


def test_a_test_table_never_takes_the_pictures_of_the_training_folder():
    Path("images").rename("train")
    FRAME[:20].to_csv("train.csv")
    FRAME[20:25].to_csv("val.csv")
    FRAME[:5].to_csv("test.csv")
    np.testing.assert_array_equal(
        data.training_part(".", target="kind").validation.images, IMAGES[20:25]
    )
    with pytest.raises(InputError, match=r"test\.csv: there is no picture .* 'p0\.png' in line 2"):
        data.test_part(".", target="kind")


def test_pictures_of_one_name_are_found_without_comparing_each_with_all(monkeypatch):
    comparisons = []

    class Step(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            comparisons.append(other)
            return super().__eq__(other)

    for i in range(30):
        Path(f"images/p{i}").mkdir()
        Path(f"images/p{i}.png").rename(f"images/p{i}/scan.png")
    steps = image_tables._steps
    monkeypatch.setattr(image_tables, "_steps", lambda name: tuple(map(Step, steps(name))))
    images = read(FRAME.assign(file=[f"p{i}/scan.png" for i in range(30)]), target="kind")
    np.testing.assert_array_equal(images.images, IMAGES)
    assert len(comparisons) < 10 * 30


def test_blank_labels_are_unknown_and_a_dash_and_na_are_classes():
    images = read(changed("kind", _0="", _1="-", _2="NA", _3="#N/A"), target="kind")
    assert images.labels[:3].tolist() == ["-", "NA", "bée"]
    assert images.names[:3].tolist() == ["p1.png", "p2.png", "p4.png"]
    assert [note[:13] for note in images.notes] == [
        "'-' is read a",
        "'NA' is read ",
        "Left out 2 of",
    ]
    assert read(changed("odd", _0="", _1="NA"), target="odd").classes().tolist() == [0, 1] * 14
    frame = changed("odd", _0="", _1="n/a").assign(old=["", *[1] * 28, -1])
    labels = read(frame, target=["old", "odd"], minus_one="unknown").labels
    np.testing.assert_array_equal(labels[[0, 1, -1]], [[1, np.nan], [1, 0], [np.nan, 1]])


@pytest.mark.parametrize("saving", [{}, {"sep": ";"}])
@pytest.mark.parametrize("separator", ["|", " ", ",", ";"])
@pytest.mark.parametrize("names", [("0", "1", "2"), ("Edema", "Hernia", "Mass")])
def test_several_labels_in_a_cell_are_read_or_asked_about(names, separator, saving):
    truth = np.arange(30)[:, None] >> np.arange(3) & 1
    frame = FRAME.assign(kind=[separator.join(np.array(names)[row == 1]) for row in truth])
    options = {"target": "kind", "saving": saving}
    if separator != "|":
        with pytest.raises(InputError, match=f"line 5 .*--label-separator {separator!r}"):
            read(frame, **options)
        options["label_separator"] = separator
    images = read(frame, **options)
    assert images.columns == names
    np.testing.assert_array_equal(images.labels, truth)


def test_names_of_two_words_and_a_softmax_keep_their_cells_whole():
    for names, numeric in (["sea lion", "sea horse", "ant"], None), (["a|b", "a", "b"], False):
        frame = FRAME.assign(kind=np.array(names)[LABELS])
        assert read(frame, target="kind", numeric=numeric).classes()[:3].tolist() == names


def test_numbers_with_exponents_are_no_lists():
    ages = np.tile([0.5, 1.5, 15, 2.5, 25], 6)
    images = read(FRAME.assign(age=ages), saving={"float_format": "%e"}, target="age")
    np.testing.assert_array_equal(images.labels[:, 0], ages)


def test_a_validation_table_has_the_columns_of_the_training_labels():
    FRAME[:20].assign(kind=["a|b", "c"] * 10).to_csv("train.csv")
    FRAME[20:].assign(kind="b").to_csv("val.csv")
    validation = data.training_part(".", target="kind").validation
    assert (validation.columns, validation.labels[0].tolist()) == (("a", "b", "c"), [0, 1, 0])


def test_a_first_accent_late_in_the_file_is_read_or_refused_but_never_replaced(monkeypatch):
    monkeypatch.setattr(csv_file, "_ENCODING_BYTES", 100)
    frame = FRAME.assign(kind=["x"] * 26 + ["Bär", "Bör"] * 2)
    assert {*read(frame, saving={"encoding": "cp1252"}, target="kind").labels} == {
        "x",
        "Bär",
        "Bör",
    }
    Path("t.csv").write_bytes(Path("t.csv").read_bytes().replace(b"x", "é".encode(), 1))
    with pytest.raises(InputError, match=r"t\.csv: its text is not all utf-8"):
        data.training_part("t.csv", target="kind")
