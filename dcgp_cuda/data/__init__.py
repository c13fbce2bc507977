"""Reads images and labels: `digits`, a folder of idx files or CIFAR-10 batches, or NumPy files."""

from pathlib import Path

from ..errors import InputError
from . import cifar, idx, npz
from .arrays import Shape, Split, as_images
from .files import reading

__all__ = ["Split", "as_images", "test_part", "training_part"]


def _digits(part: str, shape: Shape | None) -> Split:
    """scikit-learn's copy of Alpaydin and Kaynak's 1,797 digits; a fifth are the test part."""
    from sklearn.datasets import load_digits  # slow to import

    digits = load_digits()
    train, test = Split.of(digits.images, digits.target, "digits", shape).hold_out(0.2, seed=0)
    return train if part == "train" else test


def _read(source: str | Path, part: str, shape: Shape | None) -> Split | None:
    if source == "digits":
        return _digits(part, shape)
    path = Path(source)
    if path.is_dir():
        with reading(path):
            next(path.iterdir(), None)
        return idx.read(path, part, shape) or cifar.read(path, part, shape)
    if not path.exists():
        raise InputError(f"{path} does not exist")
    return npz.read(path, part, shape) if path.suffix.lower() in (".npz", ".npy") else None


def _nothing_in(source: str | Path, what: str) -> InputError:
    return InputError(
        f"found no {what} in {source}. Expected `digits`, a folder of idx files "
        "(train-images-idx3-ubyte, …), a folder of CIFAR-10 batches (data_batch_1.bin, …) "
        "or an .npz (x_train, y_train, x_test, y_test)."
    )


def training_part(source: str | Path) -> Split:
    if found := _read(source, "train", None):
        return found
    raise _nothing_in(source, "training images")


def test_part(source: str | Path, shape: Shape | None = None) -> Split:
    """The test part, or everything if there is none. `shape` is the (C, H, W) to expect."""
    if found := _read(source, "test", shape) or _read(source, "train", shape):
        return found
    raise _nothing_in(source, "images")
