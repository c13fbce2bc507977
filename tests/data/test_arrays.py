"""The readers, on files as users have them."""

import gzip
import lzma
import pickle
import struct

import numpy as np
import pytest

from dcgp_cuda import data
from dcgp_cuda.data.pixels import PixelSpec
from dcgp_cuda.data.scale import PixelRange
from dcgp_cuda.errors import InputError
from tests.helpers import stripes

COMPRESSIONS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".GZ": gzip.compress}


def idx_bytes(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


def write_idx(folder, part, images, labels, suffix=""):
    for name, array in ("images-idx3", images[:, 0]), ("labels-idx1", labels):
        (folder / f"{part}-{name}-ubyte{suffix}").write_bytes(
            COMPRESSIONS[suffix](idx_bytes(array))
        )


def cifar_bytes(images, labels):
    return np.column_stack([labels, images.reshape(len(images), -1)]).astype("u1").tobytes()


def assert_holds(split, images, labels):
    np.testing.assert_array_equal(split.images, images)
    np.testing.assert_array_equal(split.labels, labels)


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_idx_files_compressed_or_not(tmp_path, suffix):
    images, labels = stripes(9, shape=(1, 5, 7))
    write_idx(tmp_path, "train", images[:6], labels[:6], suffix)
    assert [len(data.training_part(tmp_path)), len(data.test_part(tmp_path))] == [3, 3]
    write_idx(tmp_path, "t10k", images[6:], labels[6:], suffix)
    (tmp_path / "._train-images-idx3-ubyte").write_bytes(b"clutter")
    assert_holds(data.training_part(tmp_path), images[:6], labels[:6])
    assert_holds(data.test_part(tmp_path), images[6:], labels[6:])


def test_an_archive_beside_its_unpacked_file_counts_once(tmp_path):
    images, labels = stripes(4, shape=(3, 32, 32))
    for suffix in "", ".gz":
        content = COMPRESSIONS[suffix](cifar_bytes(images, labels))
        (tmp_path / f"data_batch_1.bin{suffix}").write_bytes(content)
    assert_holds(data.training_part(tmp_path).splits.whole, images, labels)


@pytest.mark.parametrize("suffix", COMPRESSIONS)
def test_cifar_batches_compressed_or_not(tmp_path, suffix):
    images, labels = stripes(9, shape=(3, 32, 32))
    for name, rows in ("data_batch_1", [0, 1, 2]), ("data_batch_2", [3, 4]), ("test_batch", [5, 6]):
        content = COMPRESSIONS[suffix](cifar_bytes(images[rows], labels[rows]))
        (tmp_path / f"{name}.bin{suffix}").write_bytes(content)
    assert_holds(data.training_part(tmp_path), images[:5], labels[:5])
    assert_holds(data.test_part(tmp_path), images[5:7], labels[5:7])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("train-images-idx3-ubyte", idx_bytes(np.zeros((3, 4, 4)))[:-1], "truncated"),
        ("train-images-idx3-ubyte", idx_bytes(np.zeros((3, 4, 4))) + b"\0", "goes on after"),
        ("train-images-idx3-ubyte", struct.pack(">4I", 0x803, 2**31, 2**10, 2**10), "promises"),
        ("train-images-idx3-ubyte", b"<html>", "does not start"),
        ("train-images-idx3-ubyte.gz", gzip.compress(idx_bytes(np.zeros((3, 4, 4))))[:-9], "ended"),
        ("train-images-idx3-ubyte.xz", b"not xz at all", "format"),
        ("data_batch_1.bin", bytes(3073 * 2 - 1), "truncated"),
        ("data_batch_1.bin", b"\xff" * 3073, "label of 255"),
        ("x.npz", pickle.dumps([1, 2]), "not a zip"),
        ("x.npy", pickle.dumps(list(range(9))), "magic"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=rf"{name}: .*{cause}"):
        data.training_part(tmp_path / name if name.startswith("x") else tmp_path)


def test_pickles_are_never_opened(tmp_path):
    np.savez(tmp_path / "x.npz", x_train=np.array([{}, {}]), y_train=[0, 1])
    with pytest.raises(InputError, match=r"x\.npz.*pickle"):
        data.training_part(tmp_path / "x.npz")
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({}))
    with pytest.raises(InputError, match="binary version"):
        data.training_part(tmp_path)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(
    "form", [lambda y: y, lambda y: y[:, None], lambda y: np.eye(3)[y], lambda y: y * 1.0]
)
def test_any_layout_of_an_npz(tmp_path, channels, axes, form):
    images, labels = stripes(9, shape=(channels, 6, 7))
    x, y = images.transpose(axes), form(labels)
    np.savez(tmp_path / "d.npz", X_train=x[:6], y_train=y[:6], x_test=x[6:], Y_test=y[6:])
    assert_holds(data.training_part(tmp_path / "d.npz"), images[:6], labels[:6])
    assert_holds(
        data.test_part(tmp_path / "d.npz", PixelSpec((channels, 6, 7))), images[6:], labels[6:]
    )


def test_an_ambiguous_layout_is_a_question(tmp_path):
    images, labels = stripes(4, shape=(3, 8, 3))
    np.savez(tmp_path / "d.npz", x=images, y=labels)
    with pytest.raises(InputError, match=r"\(C, H, W\) or \(H, W, C\)\?"):
        data.training_part(tmp_path / "d.npz")
    np.savez(tmp_path / "d.npz", x=images, y=labels, layout="NHWC")
    assert_holds(
        data.training_part(tmp_path / "d.npz").splits.whole, images.transpose(0, 3, 1, 2), labels
    )


@pytest.mark.parametrize(
    ("images", "labels", "cause"),
    [
        (np.zeros((3, 15)), [0, 1, 0], "images must be"),
        (np.zeros((0, 4, 4)), [], "no images"),
        (np.zeros((3, 4, 4)), [0, 1], "each of 3 images"),
        (np.zeros((2, 4, 4)), [np.nan, np.nan], "every label is missing"),
        (np.zeros((2, 4, 4)), [np.inf, 1], "finite"),
        ([np.zeros((4, 4)), np.zeros((5, 6))], [0, 1], "must have one shape.*item 1"),
        (np.array([np.zeros((4, 4)), np.full((4, 4), np.nan)]), [0, 1], "image 1 has a NaN"),
    ],
)
def test_bad_arrays(images, labels, cause):
    with pytest.raises(InputError, match=cause):
        data.Images.of(images, labels)


def test_the_parts_of_digits_do_not_overlap():
    train, test = data.training_part("digits"), data.test_part("digits")
    assert (len(train), len(test), train.shape) == (1437, 360, (1, 8, 8))
    assert not {image.tobytes() for image in train.images} & {
        image.tobytes() for image in test.images
    }


@pytest.mark.parametrize(
    ("given", "read"),
    [
        ((512, 1, 1), (512, 1, 1)),
        ((2, 1, 1), (2, 1, 1)),
        ((1, 40), (1, 1, 40)),
        ((1, 1, 40), (1, 1, 40)),
        ((2, 1, 40), (2, 1, 40)),
        ((12, 1, 500), (12, 1, 500)),
        ((40, 1, 3), (3, 40, 1)),
        ((9, 9, 4), (4, 9, 9)),
        ((7, 9, 9), (7, 9, 9)),
    ],
)
def test_features_are_channels_and_signals_are_one_row(given, read):
    assert data.Images.of(np.zeros((5, *given))).shape == read


@pytest.mark.parametrize("resizes", [False, True])
@pytest.mark.parametrize("given", [(400, 64), (64, 64), (400, 64, 1), (400, 784), (1, 64)])
def test_flattened_images_are_never_taken_for_one(given, resizes):
    with pytest.raises(InputError, match="flattened" if resizes else "expected images"):
        PixelSpec((1, 8, 8), resizes).convert(np.zeros(given))


@pytest.mark.parametrize("given", [(8, 8), (480, 640), (256, 256), (30, 40, 1)])
def test_one_image_of_another_size_is_resized(given):
    assert PixelSpec((1, 8, 8), resizes=True).convert(np.zeros(given)).shape == (1, 1, 8, 8)


def test_another_scale_is_refused_and_a_dark_image_is_not():
    x = np.linspace(0, 255, 16).astype("u1")
    scales = {
        "bytes": x,
        "unit": x / 255,
        "to 16": x / 16,
        "standardised": (x / 255 - 0.1307) / 0.3081,
        "12 bits": x * 16.0,
    }
    for name in "bytes", "unit", "standardised", "12 bits":
        assert PixelRange.of(scales[name]).factor_for(scales[name][:2]) == 1
    on_bytes, on_unit, on_12_bits = (PixelRange.of(scales[k]) for k in ("bytes", "unit", "12 bits"))
    assert (on_unit.factor_for(x[:2]), on_bytes.factor_for(x * 1.0)) == (1 / 255, 1)
    wrong = [(on_bytes, each) for name, each in scales.items() if name != "bytes"]
    for model, images in *wrong, (on_12_bits, x), (on_12_bits, x / 255), (on_unit, x / 16):
        with pytest.raises(InputError, match="was trained on"):
            model.factor_for(images)
