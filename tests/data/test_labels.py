"""Unknown labels, doubtful ones, and the notes about what was guessed."""

import numpy as np
import pandas
import pytest
from PIL import Image
from torch.utils.data import Subset

from dcgp_cuda import data
from dcgp_cuda.data import Images, Reading
from dcgp_cuda.data.pixels import PixelSpec
from dcgp_cuda.errors import InputError
from tests.helpers import stripes

X = stripes(4)[0]
NAN = np.nan


def read(labels, **options):
    return data.for_training((stripes(len(labels))[0], labels), reading=Reading(**options))


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        ([0, NAN, 1, 1], [0, 1, 1]),
        ([0, None, 1, 1], [0, 1, 1]),
        (np.ma.masked_equal([0, 7, 1, 1], 7), [0, 1, 1]),
        (pandas.Series([0, None, 1, 1], dtype="Int64"), [0, 1, 1]),
        (["a", NAN, "NA", "-"], ["a", "NA", "-"]),
        (np.ma.masked_equal(["a", "x", "b", "b"], "x"), ["a", "b", "b"]),
        (pandas.Series(["a", None, "b", "b"], dtype="category"), ["a", "b", "b"]),
        ([[1, 0], [NAN, NAN], [0, 1], [0, 1]], [0, 1, 1]),
    ],
)
def test_an_image_of_an_unknown_class_is_left_out_with_a_note(labels, classes):
    dataset = Subset(list(zip(X, labels, strict=True)), range(4))
    for images in Images.of(X, labels), data.from_dataset(dataset):
        assert images.classes().tolist() == classes
        np.testing.assert_array_equal(images.images, X[[0, 2, 3]])
        assert "Left out 1 of the 4 images" in images.notes[0]


def test_unknown_numbers_are_nan_beside_known_ones():
    expected = np.array([[1, NAN], [0, 1], [NAN, 0], [1, 1]])
    masked = np.ma.masked_equal(np.nan_to_num(expected, nan=9).astype(int), 9)
    for labels in expected, masked, pandas.DataFrame(expected).astype("Int64"):
        np.testing.assert_array_equal(Images.of(X, labels).labels, expected)
    assert read(expected).summary()[-1] == "Labels: 0 (2), 1 (2)"
    assert read(expected * 2.5).summary()[-1] == "Targets: y1 (0 to 2.5), y2 (0 to 2.5)"
    with pytest.raises(InputError, match=r"column 1 .* no known value"):
        read(expected * [1, NAN])


def test_images_with_unknown_labels_are_still_predicted(tmp_path):
    np.savez(tmp_path / "a.npz", x_test=X, y_test=[0, NAN, 1, 1])
    assert len(data.test_part(tmp_path / "a.npz")) == 3
    assert len(data.unlabelled(tmp_path / "a.npz", PixelSpec((1, 8, 8)))) == 4


@pytest.mark.parametrize(
    ("answer", "value"), [("unknown", NAN), ("negative", 0), ("positive", 1), ("keep", -1)]
)
def test_minus_one_among_zeros_and_ones_is_a_question(answer, value):
    labels = np.array([[1, -1], [0, 1], [NAN, 0], [1, 1]])
    for numeric in None, True:
        with pytest.raises(InputError, match="--minus-one"):
            read(labels, numeric=numeric)
    expected = np.where(labels == -1, value, labels)
    np.testing.assert_array_equal(read(labels, minus_one=answer).labels, expected)


def test_minus_one_in_one_column():
    with pytest.raises(InputError, match="--minus-one"):
        read([1, -1, 0, 1])
    assert read([1, -1, 0, 1], minus_one="unknown").classes().tolist() == [1, 0, 1]
    assert read([1, -1, 0, 1], numeric=False).classes().tolist() == [1, -1, 0, 1]
    assert read([1, -1, -1, 1]).classes().tolist() == [1, -1, -1, 1]


@pytest.mark.parametrize(
    "other", ["Big cat", "big cat.", "big\xa0cat", "big  cat ", "big cat\u200b"]
)
def test_near_equal_classes_are_a_question(other):
    labels = ["big cat", other, "A+", "A-"]
    with pytest.raises(InputError, match=r"one class, or two\? Give --spelling"):
        read(labels)
    assert read(labels, spelling="merge").labels.tolist() == ["big cat", "big cat", "a+", "a-"]
    assert read(labels, spelling="keep").labels.tolist() == labels


@pytest.mark.parametrize(
    ("labels", "note"),
    [
        (np.arange(20, 60), "--likelihood gaussian"),
        (np.repeat(np.arange(6), [20, 12, 6, 3, 2, 1]), "--likelihood gaussian"),
        (np.eye(3)[np.arange(9) % 3], "--likelihood bernoulli"),
        (np.arange(40) % 10, None),
    ],
    ids=["ages", "counts", "one-hot", "digits"],
)
def test_a_guess_about_classes_has_a_note_unless_a_likelihood_was_given(labels, note):
    assert [note in text for text in read(labels).notes] == [True] * bool(note)
    assert not read(labels, numeric=False).notes
    assert not read(labels, numeric=True).notes


def test_shrinking_pictures_has_a_note_unless_a_size_was_given(tmp_path):
    paths = [tmp_path / "a.png", tmp_path / "b.png"]
    for shade, path in enumerate(paths):
        Image.new("L", (512, 256), shade).save(path)
    assert "shrunk from 256×512 to 64×128" in data.for_training((paths, [0, 1])).notes[0]
    assert not data.for_training((paths, [0, 1]), 32).notes
