"""TIFFs of every depth, order and number of bands, and formats that are not read."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from dcgp_cuda import data
from dcgp_cuda.data import pictures
from dcgp_cuda.errors import InputError

FRACTIONS = np.random.default_rng(0).random((13, 6, 8))
BYTES = (FRACTIONS * 256).astype("u1")
WORDS = (FRACTIONS * 65536).astype("u2")


def write(path, bands, planar=False, **options):
    options = {"photometric": "minisblack"} | options
    if len(bands) > 1:
        options["planarconfig"] = "separate" if planar else "contig"
    tifffile.imwrite(path, (bands if planar else bands.transpose(1, 2, 0)).squeeze(), **options)
    return path


@pytest.mark.parametrize("planar", [False, True])
@pytest.mark.parametrize(
    ("bands", "options"),
    [
        (BYTES[:2], {}),
        (BYTES[:3], {}),
        (BYTES[:4], {"compression": "lzw"}),
        (BYTES[:4], {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (WORDS, {"tile": (16, 16)}),
        (WORDS[:3], {"photometric": "rgb"}),
        (WORDS[:1].view("i2"), {"byteorder": ">", "compression": "zlib"}),
        (BYTES[:1].view("i1"), {}),
        (FRACTIONS[:1] * 50 - 20, {"bigtiff": True}),
        (FRACTIONS[:3].astype("f4"), {"photometric": "rgb"}),
    ],
    ids=lambda value: f"{len(value)} of {value.dtype}" if isinstance(value, np.ndarray) else "",
)
def test_every_band_is_a_channel_with_its_stored_values(tmp_path, bands, options, planar):
    write(tmp_path / "a.tif", bands, planar, **options)
    np.testing.assert_array_equal(data.test_part(tmp_path).images[0], bands.astype("f4"))


def test_pages_that_are_marked_as_channels_are_bands(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", WORDS[:5], imagej=True, metadata={"axes": "CYX"})
    np.testing.assert_array_equal(data.test_part(tmp_path).images[0], WORDS[:5])


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "packbits"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "CMYK", "I;16", "F"])
def test_a_tiff_gives_the_pixels_that_pillow_holds(tmp_path, mode, compression):
    picture = Image.fromarray(BYTES[:4].transpose(1, 2, 0))
    deep = {"I;16": WORDS[0], "F": FRACTIONS[0].astype("f4")}
    picture = Image.fromarray(deep[mode]) if mode in deep else picture.convert(mode)
    picture = Image.fromarray(BYTES[0]).convert("P") if mode == "P" else picture
    picture.save(path := tmp_path / "a.tif", compression=compression)
    np.testing.assert_array_equal(pictures.as_stored(path)[0], pictures.as_stored(picture)[0])
    for shape in (1, 6, 8), (3, 5, 5):
        np.testing.assert_array_equal(pictures.pixels(path, shape), pictures.pixels(picture, shape))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(tmp_path, orientation):
    write(path := tmp_path / "a.tif", WORDS[:2], extratags=[(274, "H", 1, orientation)])
    first = Image.fromarray(WORDS[0])
    first.getexif()[274] = orientation
    np.testing.assert_array_equal(pictures.as_stored(path)[0][0], ImageOps.exif_transpose(first))


@pytest.mark.parametrize("kind", ["unassalpha", "assocalpha"])
def test_a_marked_alpha_lies_on_white_and_other_bands_stay(tmp_path, kind):
    colours, alpha, infrared = FRACTIONS[:3], FRACTIONS[3:4], FRACTIONS[4:5]
    stored = np.concatenate([colours * alpha if kind == "assocalpha" else colours, alpha, infrared])
    write(path := tmp_path / "a.tif", stored, photometric="rgb", extrasamples=[kind, "unspecified"])
    expected = np.concatenate([colours * alpha + 1 - alpha, infrared])
    np.testing.assert_allclose(pictures.as_stored(path).values, expected, atol=1e-6)


def test_a_tiff_that_the_user_opened_keeps_its_depth(tmp_path):
    write(path := tmp_path / "a.tif", WORDS[:3], photometric="rgb")
    with Image.open(path) as picture:
        np.testing.assert_array_equal(pictures.pixels(picture, (3, 6, 8), None), WORDS[:3])


def test_other_bands_than_the_models_and_damage_are_named(tmp_path):
    path = write(tmp_path / "a.tif", BYTES[:4], compression="lzw")
    with pytest.raises(InputError, match=r"a\.tif: it has 4 channels, but the model takes 3"):
        pictures.pixels(path, (3, 6, 8))
    content = path.read_bytes()
    for length in 6, 40, len(content) - 60:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cannot read .*a\.tif"):
            pictures.as_stored(path)


def test_avif_is_read(tmp_path):
    Image.new("RGB", (8, 6), (200, 40, 90)).save(tmp_path / "a.avif", quality=100)
    np.testing.assert_allclose(data.test_part(tmp_path).images[0, :, 3, 3], (200, 40, 90), atol=3)


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("a.dcm", "DICOM.*pydicom"),
        ("IM0001", "DICOM.*pydicom"),
        ("a.nii.gz", "NIfTI.*nibabel"),
        ("a.h5", "HDF5.*h5py"),
        ("a.parquet", "Parquet.*read_parquet"),
        ("a.ZIP", "ZIP.*Unpack"),
    ],
)
def test_another_format_is_named_with_the_way_to_convert_it(tmp_path, name, advice):
    (tmp_path / "cat").mkdir()
    (path := tmp_path / "cat" / name).write_bytes(bytes(128) + b"DICM")
    for source, options in (tmp_path, {}), (path, {}), (path, {"target": "y"}):
        with pytest.raises(InputError, match=advice):
            data.training_part(source, **options)
    with pytest.raises(InputError, match=advice):
        pictures.as_stored(path)
