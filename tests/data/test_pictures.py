"""Picture files and folders of them, as users have them."""

import csv
import json
import multiprocessing
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from dcgp_cuda import data, limits, load, train
from dcgp_cuda.data import pictures, sources
from dcgp_cuda.errors import InputError
from tests.helpers import assert_same, small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
SMALL = "--inducing", 12, "--channels", 3, "--device", "cpu"
CLASSES = "=1+1", "café au lait", "train"
COLOUR = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = COLOUR[..., 0]


def write(folder, count=30, shape=(1, 8, 8), seed=0, classes=CLASSES):
    images, labels = stripes(count, len(classes), shape, seed)
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(image.transpose(1, 2, 0).squeeze())
        picture.save(folder / classes[label] / f"n° {index:02}.{('png', 'PNG', 'bmp')[index % 3]}")
    return images


def on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6  # a viewer turns it clockwise
    return Image.fromarray(np.rot90(COLOUR)), {"exif": exif}


PALETTE = Image.fromarray(COLOUR).quantize(7)
CLEAR = np.dstack([COLOUR, np.where(GREY > 99, 255, 0).astype("u1")])


@pytest.mark.parametrize(
    ("name", "picture", "options", "shown"),
    [
        ("grey.png", Image.fromarray(GREY), {}, GREY),
        ("16.png", Image.fromarray(GREY.astype("u2") * 257), {}, GREY),
        ("16.tif", Image.fromarray(GREY.astype(">u2") * 257), {}, GREY),
        ("float.tif", Image.fromarray(GREY.astype("f4") / 255), {}, GREY),
        ("bits.png", Image.fromarray(GREY > 99), {}, 255 * (GREY > 99)),
        ("palette.gif", PALETTE, {}, np.asarray(PALETTE.convert("RGB"))),
        ("clear.png", Image.fromarray(CLEAR), {}, np.where(CLEAR[..., 3:], COLOUR, 255)),
        ("cmyk.tif", Image.fromarray(COLOUR).convert("CMYK"), {}, COLOUR),
        ("turned.png", *on_its_side(), COLOUR),
        ("turned.tif", *on_its_side(), COLOUR),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_is_what_a_viewer_shows(tmp_path, name, picture, options, shown):
    picture.save(tmp_path / name, **options)
    expected = np.atleast_3d(shown).transpose(2, 0, 1)
    found = data.test_part(tmp_path)
    np.testing.assert_allclose(found.images[0] * (255 / found.white), expected, atol=1e-4)
    np.testing.assert_array_equal(pictures.pixels(tmp_path / name, expected.shape), expected)


def test_a_turned_cmyk_jpeg_is_upright_and_in_its_colours(tmp_path):
    picture = Image.new("RGB", (16, 32), "red")
    picture.paste("blue", (0, 0, 16, 16))
    picture.convert("CMYK").save(tmp_path / "a.JPG", quality=100, **on_its_side()[1])
    (image,) = data.test_part(tmp_path).images
    assert image.shape == (3, 16, 32)
    np.testing.assert_allclose(
        [image[:, 8, 2], image[:, 8, -2]], [[255, 0, 0], [0, 0, 255]], atol=3
    )


def test_clutter_is_skipped_and_mixed_pictures_get_one_shape(tmp_path):
    write(tmp_path / "Train", shape=(1, 10, 14))
    write(tmp_path / "test", 4, (3, 20, 20), classes=["cafe\u0301 au lait", "train"])
    for name in ".DS_Store", "._a.png", "Thumbs.db", ".ipynb_checkpoints/a.png", "notes.txt":
        for folder in tmp_path / "Train", tmp_path / "Train" / "train":
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text("clutter")
    (tmp_path / "Train" / "train" / "loop").symlink_to(tmp_path / "Train")
    Image.fromarray(COLOUR).save(tmp_path / "Train" / "train" / "colour.jpeg")
    found = data.training_part(tmp_path)
    assert found.images.shape == (31, 3, 10, 14)
    assert "Skipped 2 of the files" in found.notes[0]
    classifier = train(found, tmp_path / "run", small(steps=1), device="cpu")
    assert classifier.classes == [*CLASSES]
    assert classifier.task.encode(classifier.test_part(tmp_path)).tolist() == [1, 1, 2, 2]


def test_evaluate_uses_only_held_out_pictures_even_if_the_folder_changes(dcgp, tmp_path):
    write(tmp_path / "a", 60)
    dcgp("train", tmp_path / "a", "--out", tmp_path / "run", "--steps", 60, *SMALL)
    assert "12 of its 60 pictures are held out" in dcgp.stderr
    trained, held = data.training_part(tmp_path / "a"), data.test_part(tmp_path / "a")
    assert not set(trained.names) & set(held.names)
    assert np.unique(held.labels, return_counts=True)[1].tolist() == [4, 4, 4]
    assert load(tmp_path / "run").test_part(tmp_path / "a").names.tolist() == held.names.tolist()

    def scores(folder):
        found = json.loads(dcgp("evaluate", tmp_path / "run", tmp_path / folder, "--json"))
        return found["count"], found["accuracy"]

    shutil.move(tmp_path / "a", tmp_path / "moved")
    write(tmp_path / "other", 9, seed=1)
    shutil.copy(tmp_path / "other" / "=1+1" / "n° 00.png", tmp_path / "moved" / "=1+1" / "a.png")
    assert [scores("moved"), scores("other")] == [(13, 1), (9, 1)]


def test_files_folders_and_arrays_get_the_training_runs_preprocessing(dcgp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images = write(tmp_path / "a", shape=(3, 20, 26))
    dcgp("train", "a", "--out", "run", "--image-size", 9, "--whiten", "--steps", 20, *SMALL)
    np.save("x.npy", images[0].transpose(1, 2, 0))
    shutil.copy("a/=1+1/n° 00.png", "=1.png")
    header, *rows = csv.reader(dcgp("predict", "run", "=1.png", "x.npy", "a").splitlines())
    assert (header[0], len(rows)) == ("name", 32)
    assert [row[0] for row in rows[:3]] == ["'=1.png", "x.npy:0", "a/=1+1/n° 00.png"]
    classifier = load("run")
    assert classifier.image_shape == (3, 9, 9)
    seen = data.for_training("a", 9)
    np.testing.assert_array_equal(
        seen.images,
        classifier.input_spec.unlabelled("a").images[
            np.isin([row[0] for row in rows[2:]], seen.names)
        ],
    )
    same = [images[0], "=1.png", Image.open("=1.png"), images[:1]]
    found = [classifier.predict(each).probs[0].tolist() for each in same]
    numbers = np.array([row[2:5] for row in rows[:3]] + found, float)
    np.testing.assert_allclose(numbers, numbers[[0] * 7], rtol=1e-4)


def test_a_model_of_dark_pictures_takes_a_bright_one(tmp_path):
    write(tmp_path / "a")
    for path in (tmp_path / "a").glob("*/*"):
        Image.open(path).point(lambda value: value // 10).save(path)
    classifier = train(tmp_path / "a", tmp_path / "run", small(steps=1))
    assert classifier.predict(Image.new("L", (8, 8), 255)).probs.isfinite().all()


def test_parts_without_class_folders_are_not_taken_for_classes(tmp_path):
    write(tmp_path, classes=["train", "test"])
    with pytest.raises(InputError, match="lie in no class folders"):
        train(tmp_path, tmp_path / ".run", small())


def test_a_run_inside_the_folder_and_a_class_named_train_are_no_parts(tmp_path):
    write(tmp_path)
    write(tmp_path / "train", 1, classes=["steam"])
    train(tmp_path, tmp_path / "run", small(steps=1))
    Image.fromarray(GREY).save(tmp_path / "run" / "plot.png")
    assert train(tmp_path, tmp_path / "run", small(steps=2), resume=True).classes == [*CLASSES]


def test_a_folder_too_large_to_hold_streams_to_the_same_model(tmp_path, monkeypatch):
    write(tmp_path / "a")
    held = train(tmp_path / "a", tmp_path / "held", small(), device="cpu")
    monkeypatch.setattr(sources, "MAX_LOADED_BYTES", 0)
    assert not data.for_training(tmp_path / "a").in_memory
    streamed = train(tmp_path / "a", tmp_path / "streamed", small(), device="cpu")
    assert_same(streamed.state_dict(), held.state_dict())


def png_header(width, height):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    size = struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + size) + chunk(b"IDAT")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("most_loaded", [0, 1 << 30])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cannot identify"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 8 8\n", "cannot identify"),
        (png_header(8, 8), "truncated"),
        (png_header(13_000, 13_000), "limit of 160,000,000 pixels"),
        (png_header(10**6, 10**6), "limit of 160,000,000 pixels"),
    ],
    ids=["empty", "postscript", "truncated", "large", "terabyte"],
)
def test_a_bad_picture_is_named_before_training(tmp_path, monkeypatch, most_loaded, content, cause):
    monkeypatch.setattr(sources, "MAX_LOADED_BYTES", most_loaded)
    write(tmp_path / "train")
    write(tmp_path / "test")
    (tmp_path / "train" / "train" / "bad.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"bad\.png: .*{cause}"):
        train(tmp_path, tmp_path / "run", small())
    assert not (tmp_path / "run").exists()


def test_sizes_past_a_limit_are_refused_with_the_setting_to_lower(tmp_path, monkeypatch):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(limits.MAX_PICTURE_BYTES + 1)
    with pytest.raises(InputError, match="1,073,741,825 bytes"):
        pictures.pixels(tmp_path / "huge.png", (1, 8, 8))
    with pytest.raises(InputError, match="Give an image size"):
        train((torch.rand(2, 65, 1025), [0, 1]), tmp_path, small())
    monkeypatch.setattr(limits, "memory_of", lambda device: 1 << 28)
    with pytest.raises(InputError, match=r"has 0\.2 GiB\. Lower inducing"):
        train(stripes(), tmp_path, small(inducing=4000))
    with pytest.raises(InputError, match="Lower batch size, samples or image size"):
        train(stripes(), tmp_path, small(image_size=500, samples=100))


def test_many_pictures_are_read_in_order_without_a_process(tmp_path, monkeypatch, threads):
    images = write(tmp_path, 600, classes=["a"])
    paths = sorted(tmp_path.glob("*/*"), key=lambda path: int(path.stem[3:]))
    threads(3)
    monkeypatch.delattr(multiprocessing.process.BaseProcess, "start")
    np.testing.assert_array_equal(data.for_training(paths).images, images)
