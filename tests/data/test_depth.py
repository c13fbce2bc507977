"""Pictures of more than 8 bits, and of more than one page. The files are written byte by byte."""

import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from dcgp_cuda import Classifier, data, load, train
from dcgp_cuda.data import pictures
from dcgp_cuda.errors import InputError
from tests.helpers import small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
WORDS = np.random.default_rng(0).integers(0, 65536, (6, 8, 4))
GREY, COLOUR, ALPHA = WORDS[..., :1], WORDS[..., :3], WORDS[..., 3:]


def png(values, clear=None):
    def chunk(content):
        length, checksum = len(content) - 4, zlib.crc32(content)
        return struct.pack(">I", length) + content + struct.pack(">I", checksum)

    height, width, channels = values.shape
    header = struct.pack(">IIBBBBB", width, height, 16, (0, 4, 2, 6)[channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    clear = [] if clear is None else [b"tRNS" + clear.astype(">u2").tobytes()]
    chunks = b"IHDR" + header, *clear, b"IDAT" + zlib.compress(rows), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks))


def tiff(values, bits=16, zero_is_white=False, deflate=False):
    height, width, channels = values.shape
    content = values.astype("<u2").tobytes()
    if bits == 12:
        content = bytes.fromhex("".join(f"{value:03x}" for value in values.flat))
    content = zlib.compress(content) if deflate else content
    tags = {256: width, 257: height, 258: bits, 259: 8 if deflate else 1}
    tags |= {262: 0 if zero_is_white else 1 + (channels == 3), 273: 8 + 2 + 9 * 12 + 4}
    tags |= {277: channels, 278: height, 279: len(content)}
    entries = b"".join(struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + content


def cleared(values):
    return np.where((values == values[0, 0]).all(2, keepdims=True), 65535, values)


def on_white(values):
    return 65535 - (65535 - values) * ALPHA / 65535


FILES = {
    "grey.png": (png(GREY), GREY, 65535),
    "colour.png": (png(COLOUR), COLOUR, 65535),
    "clear.png": (png(GREY, GREY[0, 0]), cleared(GREY), 65535),
    "clear colour.png": (png(COLOUR, COLOUR[0, 0]), cleared(COLOUR), 65535),
    "alpha.png": (png(WORDS), on_white(COLOUR), 65535),
    "grey alpha.png": (png(WORDS[..., [0, 3]]), on_white(GREY).repeat(3, 2), 65535),
    "twelve.tif": (tiff(GREY // 16, 12), GREY // 16, 4095),
    "negative.tif": (tiff(GREY, zero_is_white=True), 65535 - GREY, 65535),
    "packed negative.tif": (tiff(GREY, zero_is_white=True, deflate=True), 65535 - GREY, 65535),
    "colour.tif": (tiff(COLOUR), COLOUR, 65535),
    "packed colour.tif": (tiff(COLOUR, deflate=True), COLOUR, 65535),
    "ten.ppm": (b"P6 8 6 1023\n" + (COLOUR // 64).astype(">u2").tobytes(), COLOUR // 64, 1023),
}


@pytest.mark.parametrize("name", FILES)
def test_every_level_is_read_as_a_viewer_shows_it(tmp_path, name):
    content, shown, white = FILES[name]
    (tmp_path / name).write_bytes(content)
    found, shown = data.test_part(tmp_path), shown.transpose(2, 0, 1)
    assert found.white == white
    np.testing.assert_allclose(found.images[0], shown, rtol=0, atol=0.02)
    in_bytes = pictures.pixels(tmp_path / name, shown.shape)
    np.testing.assert_allclose(in_bytes, shown * 255 / white, rtol=0, atol=2)


def test_a_model_of_bytes_gets_the_nearest_byte_or_a_refusal(tmp_path):
    (tmp_path / "a.png").write_bytes(png(GREY))
    found = pictures.pixels(tmp_path / "a.png", (3, 6, 8))
    np.testing.assert_array_equal(found, [(GREY[..., 0] / 257).round()] * 3)
    with pytest.raises(InputError, match="not from 0 to 1, and the model was trained on bytes"):
        pictures.pixels(Image.new("F", (8, 6), 7), (1, 6, 8))


@pytest.mark.parametrize(
    ("suffix", "deepen"),
    [
        ("png", lambda x: (x * 0.565).astype("u2")),
        ("png", lambda x: (7900 + x * 0.63).astype("u2")),
        ("tif", lambda x: x.astype("u2") * 4),
        ("tif", lambda x: x.astype("f4") * 9.7 - 1000),
    ],
    ids=["dark", "narrow", "ten bits", "floats"],
)
def test_deep_pictures_train_and_predict_as_their_arrays_do(tmp_path, suffix, deepen):
    images, labels = stripes(12)
    images, paths = deepen(images), [tmp_path / f"{index}.{suffix}" for index in range(12)]
    for image, path in zip(images, paths, strict=True):
        Image.fromarray(image[0]).save(path)
    opened = [(Image.open(path).copy(), label) for path, label in zip(paths, labels, strict=True)]
    for source in (paths, labels), torch.utils.data.Subset(opened, range(12)):
        np.testing.assert_array_equal(data.for_training(source, None).images, images)
    train((paths, labels), tmp_path / "run", small(steps=1), device="cpu")
    of_arrays = Classifier.from_data(data.Images.of(images, labels), small())
    for classifier in load(tmp_path / "run", "cpu"), of_arrays:
        for source in paths, images:
            np.testing.assert_array_equal(next(classifier.input_spec.batches(source, 12)), images)


def test_mixed_depths_come_on_one_scale(tmp_path):
    Image.new("L", (8, 6), 51).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(png(GREY))
    paths, expected = sorted(tmp_path.iterdir()), [np.full((6, 8), 51 * 257), GREY[..., 0]]
    opened = torch.utils.data.Subset([(Image.open(path).copy(), 0) for path in paths], [0, 1])
    for source in paths, opened:
        np.testing.assert_array_equal(data.for_training(source, None).images[:, 0], expected)


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_pages_and_animations_are_refused(tmp_path, suffix):
    first, second = (Image.new("L", (8, 8), value) for value in (10, 200))
    first.save(path := tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    for read in lambda: data.test_part(tmp_path), lambda: pictures.pixels(path, (1, 8, 8)):
        with pytest.raises(InputError, match=rf"a\.{suffix}: it has 2 pages or frames"):
            read()


@pytest.mark.parametrize(("name", "kind"), [("a.tif", "TIFF"), ("a.jpg", "MPO")])
def test_a_thumbnail_is_no_second_page(tmp_path, name, kind):
    thumbnail = Image.new("L", (4, 4), 200)
    Image.new("L", (8, 8), 10).save(tmp_path / name, kind, save_all=True, append_images=[thumbnail])
    np.testing.assert_array_equal(data.test_part(tmp_path).images, np.full((1, 1, 8, 8), 10))
