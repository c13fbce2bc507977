"""Which images train, validate and test, and how a model knows those that it has seen."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from dcgp_cuda import Classifier, data, train
from dcgp_cuda.data import Images
from dcgp_cuda.data.hashes import content_hashes
from dcgp_cuda.errors import InputError, Notice
from tests.data.test_arrays import assert_holds, cifar_bytes
from tests.data.test_pictures import CLASSES, SMALL, write
from tests.helpers import small, stripes

pytestmark = pytest.mark.filterwarnings("ignore:This model has no novelty score")
X, Y = stripes(30)


def trained_on(source, image_size=None):
    """A model that remembers these images, without the wait."""
    images = data.for_training(source, image_size)
    classifier = Classifier.from_data(images, small(image_size=image_size))
    classifier.input_spec.remember(images, images, None)
    return classifier


def test_hashes_go_by_content_alone():
    hashes = Images.of(X, Y).hashes
    dataset = TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    for same in X * 1.0, X / 255, X.astype("u2") * 257, X.repeat(3, 1), X.transpose(0, 2, 3, 1):
        np.testing.assert_array_equal(Images.of(same, Y).hashes, hashes)
    for source in dataset, (X, Y):
        np.testing.assert_array_equal(data.for_training(source, 5).hashes, hashes)
    one_level = X.copy()
    one_level[:, 0, 7, 7] ^= 1
    others = one_level, X + 0.01, X * 1e-9, X * -1.0, X.reshape(30, 1, 4, 16)
    assert len({*hashes, *(mark for each in others for mark in Images.of(each, Y).hashes)}) == 180
    assert len(set(content_hashes(np.arange(2, 256, dtype="u1").reshape(-1, 1, 1, 1)))) == 254


@pytest.mark.parametrize("fraction", [0.01, 0.2, 0.9])
def test_a_hold_out_keeps_copies_together_and_every_class_in_training(fraction):
    rows = np.r_[:30, 0:30:2, 0:30:3]
    lone, pair = 255 - X[[0, 0]], 255 - X[1:3]
    images = np.concatenate([X[rows], lone, pair, X[5:6]])
    labels = np.r_[Y[rows], 3, 3, 4, 4, 5]  # the last is a copy under another label
    for seed in range(5):
        rest, held = Images.of(images, labels).hold_out(fraction, seed)
        assert len(rest) + len(held) == len(images)
        assert len(held)
        assert not held.among(rest.hashes).any()
        assert set(rest.labels) == set(labels)
    assert [len(part) for part in Images.of(lone, [0, 0]).hold_out(fraction, 0)] == [2, 0]


def test_an_npz_without_parts_is_held_out_and_a_new_one_is_scored_whole(dcgp, tmp_path):
    np.savez(tmp_path / "a.npz", x=X, y=Y)
    np.savez(tmp_path / "new.npz", x=255 - X, y=Y)
    dcgp("train", tmp_path / "a.npz", "--out", tmp_path / "run", "--steps", 1, *SMALL)
    assert "6 of its 30 images are held out" in dcgp.stderr
    for name, count in ("a.npz", 6), ("new.npz", 30):
        scores = json.loads(dcgp("evaluate", tmp_path / "run", tmp_path / name, "--json"))
        assert scores["count"] == count
    with pytest.raises(InputError, match="trained on every image"):
        trained_on((X, Y)).test_part(tmp_path / "a.npz")


@pytest.mark.parametrize(
    ("x", "y"), [("x_{}", "y_{}"), ("{}_images", "{}_labels")], ids=["keras", "medmnist"]
)
def test_a_validation_part_validates_and_is_scored_only_without_a_test_part(tmp_path, x, y):
    def save(**parts):
        arrays = {x.format(part): X[rows] for part, rows in parts.items()}
        arrays |= {y.format(part): Y[rows, None] for part, rows in parts.items()}
        np.savez(tmp_path / "a.npz", **arrays)
        return tmp_path / "a.npz"

    path = save(train=np.r_[:20], val=np.r_[18:26])
    found = data.for_training(path, 5)
    assert (len(found), found[:3].validation) == (20, None)
    assert_holds(found.validation, Images.of(X[20:26]).resized((5, 5)).images, Y[20:26])
    assert "Left out 2 of the 8 validation images" in found.notes[0]
    assert_holds(scored := data.test_part(path), X[18:26], Y[18:26])
    assert "this is its validation part" in scored.notes[0]
    path = save(train=np.r_[:20], val=np.r_[20:26], test=np.r_[26:30])
    assert_holds(data.test_part(path), X[26:], Y[26:])
    assert data.training_part(path).summary() == [
        "Images: 20 to train, 6 to validate, 4 to test",
        "Each is 8×8, with 1 channel of bytes",
        "3 classes: 0 (7), 1 (7), 2 (6)",
    ]


def test_a_validation_part_comes_on_the_training_parts_scale(tmp_path):
    np.savez(tmp_path / "a.npz", x_train=X[:20] / 255, y_train=Y[:20], x_val=X[20:], y_val=Y[20:])
    found = data.training_part(tmp_path / "a.npz").validation
    np.testing.assert_allclose(found.images, X[20:] / 255, rtol=1e-6)


@pytest.mark.parametrize("image_size", [None, 5])
def test_training_pictures_are_known_in_any_guise(tmp_path, image_size):
    images = write(tmp_path / "a" / "train", 9)
    write(tmp_path / "a" / "test", 3, seed=1)
    classifier = trained_on(tmp_path / "a", image_size)
    assert not classifier.test_part(tmp_path / "a").among(classifier.input_spec.seen.used).any()
    guises = ("png", "RGB"), ("tif", "L"), ("gif", "P"), ("webp", "RGBA")
    for image, (suffix, mode) in zip(images, guises, strict=False):
        path = tmp_path / "a" / "test" / "train" / f"new.{suffix}"
        Image.fromarray(image[0]).convert(mode).save(path, lossless=True)
    with pytest.warns(Notice, match="on 4 of these 7 images"):
        classifier.scores(classifier.test_part(tmp_path / "a"))
    with pytest.warns(Notice, match="on 9 of these 9 images"):
        classifier.input_spec.warn_if_seen(Images.of(images / 255, Y[:9]))


def test_copies_of_a_picture_are_never_held_out_from_it(tmp_path):
    write(tmp_path)
    for path in list(tmp_path.glob("*/*")):
        shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    rest, held = data.training_part(tmp_path), trained_on(tmp_path).test_part(tmp_path)
    assert (len(rest), len(held)) == (48, 12)
    assert not {each.tobytes() for each in rest.images} & {each.tobytes() for each in held.images}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("training_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("TrainImages", "TestImages"),
        ("train2017", "val2017"),
    ],
)
def test_parts_under_longer_names(tmp_path, first, second):
    write(tmp_path / first, 9)
    write(tmp_path / second, 6, seed=1)
    parts = data.training_part(tmp_path), data.test_part(tmp_path)
    assert [(len(p), set(p.labels)) for p in parts] == [(9, {*CLASSES}), (6, {*CLASSES})]


@pytest.mark.parametrize("names", [("learn", "holdout"), ("Training_Data", "Test_Images")])
def test_parts_under_unknown_names_are_a_question(tmp_path, names):
    for seed, name in enumerate(names):
        write(tmp_path / name, 6, seed=seed)
    with pytest.raises(InputError, match=r"which are the classes .* train/CLASS"):
        data.training_part(tmp_path)


def test_classes_that_only_sound_like_parts(tmp_path):
    write(tmp_path, 10, classes=["bullet_train", "test_tube"])
    assert set(data.training_part(tmp_path).labels) == {"bullet_train", "test_tube"}


@pytest.mark.parametrize("inside", [".", "images", "test"])
def test_a_test_folder_without_classes_is_predicted_and_valid_is_scored(tmp_path, inside):
    write(tmp_path / "train", 9)
    write(tmp_path / "valid", 6, (3, 12, 12), seed=1)
    write(tmp_path / "test", 4, seed=2, classes=[inside])
    found, classifier = data.for_training(tmp_path, None), trained_on(tmp_path)
    assert (len(found), found.validation.images.shape) == (9, (6, 1, 8, 8))
    assert all("/valid/" in name for name in classifier.test_part(tmp_path).names)
    assert len(classifier.predict(tmp_path).probs) == 4


def test_a_list_of_paths_trains_and_is_predicted_in_its_order(tmp_path):
    images = write(tmp_path, 9)
    paths = sorted(tmp_path.glob("*/*"), key=lambda path: path.name)
    assert data.for_training(paths[:2], None).labels.tolist() == [*CLASSES[:2]]
    assert_holds(data.for_training((np.array(paths, str), Y[:9]), None), images, Y[:9])
    classifier = train(paths, tmp_path / ".run", small(steps=1), device="cpu")
    assert classifier.classes == [*CLASSES]
    found = classifier.predict([str(path) for path in paths[::-1]]).probs
    torch.testing.assert_close(found, classifier.predict(images[::-1]).probs)
    with pytest.raises(InputError, match=r"cannot read .*gone\.png"):
        classifier.predict([paths[0], tmp_path / "gone.png"])


def test_cifar_classes_have_their_names_unless_the_model_knows_numbers(tmp_path):
    images, labels = stripes(12, shape=(3, 32, 32))
    (tmp_path / "data_batch_1.bin").write_bytes(cifar_bytes(images[:9], labels[:9]))
    (tmp_path / "test_batch.bin").write_bytes(cifar_bytes(images[9:], labels[9:]))
    numbered = trained_on(tmp_path)
    (tmp_path / "batches.meta.txt").write_text("plane\ncar\nbird\n\n")
    named = trained_on(tmp_path)
    assert (numbered.classes, named.classes) == ([0, 1, 2], ["bird", "car", "plane"])
    assert named.test_part(tmp_path).labels.tolist() == ["plane", "car", "bird"]
    assert named.task.encode(data.test_part(tmp_path)).tolist() == [2, 1, 0]
    assert numbered.task.encode(numbered.test_part(tmp_path)).tolist() == [0, 1, 2]


def test_many_whole_numbers_are_said_to_be_classes():
    ages = data.for_training((np.tile(X, (3, 1, 1, 1)), np.arange(-45.0, 45)))
    classes, (advice,) = ages.summary()[-1], ages.notes
    assert classes.startswith("90 classes: -45 (1), -44 (1), ")
    assert classes.endswith("-36 (1), …, 44 (1)")
    assert "a class of its own" in advice
    assert "--likelihood gaussian" in advice
