"""Signals from wide tables, of unequal lengths, and with stray values."""

import numpy as np
import pandas
import pytest
from torch.utils.data import Subset

from dcgp_cuda import data
from dcgp_cuda.data import Images, Reading
from dcgp_cuda.data.pixels import PixelSpec
from dcgp_cuda.errors import InputError, Notice

pytestmark = pytest.mark.usefixtures("brief_novelty")
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(12, 20)).round(4).astype("f4"), np.arange(12) % 2 + 1
LENGTHS = [7, 20, *RANDOM.integers(10, 21, 10)]
RAGGED = [signal[:length] for signal, length in zip(X, LENGTHS, strict=True)]
WITH_NAN = np.where(np.arange(20) < np.c_[LENGTHS], X, np.nan)
PADDED = np.array([np.pad(signal, (0, 20 - len(signal)), "edge") for signal in RAGGED])
SPEC = PixelSpec((1, 1, 20))


def assert_signals(images, expected, labels=Y):
    np.testing.assert_array_equal(images.images[:, 0, 0], expected)
    np.testing.assert_array_equal(images.labels, labels)


@pytest.mark.parametrize(
    "saving", [{}, {"sep": ";", "decimal": ","}, {"sep": "\t", "index": False}]
)
@pytest.mark.parametrize(
    "names",
    [
        range(20),
        [f"t{i}" for i in range(20)],
        np.arange(20) * 2.5 - 10,
        [*"abcdefghijklmnopqrst"],
    ],
    ids=["numbers", "times", "wavelengths", "letters"],
)
def test_a_wide_table_has_a_signal_in_each_row(tmp_path, names, saving):
    frame, path = pandas.DataFrame(X, columns=names), tmp_path / "t.csv"
    frame.assign(label=Y, id=range(12), site="north").to_csv(path, **saving)
    images = data.training_part(path, target="label")
    assert_signals(images.splits.whole, X)
    assert "Not among its samples: id, site" in images.notes[0]
    assert_signals(data.unlabelled(path, SPEC, target="label"), X, None)
    frame.to_csv(path, **saving)
    assert_signals(data.unlabelled(path, SPEC, target="label"), X, None)


def test_numbered_columns_are_read_in_the_order_of_their_numbers(tmp_path):
    frame = pandas.DataFrame(X).add_prefix("t").assign(label=Y).sort_index(axis=1)
    frame.to_csv(tmp_path / "t.csv")
    assert_signals(data.training_part(tmp_path / "t.csv", target="label").splits.whole, X)


def test_titles_and_final_separators_are_no_part_of_a_table_without_a_header(tmp_path):
    rows = pandas.DataFrame(np.c_[Y, X]).assign(end="").to_csv(header=False, index=False)
    (path := tmp_path / "t.csv").write_text("Spectra" + "," * 21 + "\n" + rows)
    assert_signals(data.training_part(path).splits.whole, X)
    path.write_text(rows.replace(",", ",about ", 1))
    with pytest.raises(InputError, match="line 1 has 'about "):
        data.training_part(path)


@pytest.mark.parametrize("rows", [WITH_NAN, RAGGED], ids=["NaN", "ragged"])
def test_ucr_files_have_no_header_and_their_label_first(tmp_path, rows):
    lines = ["\t".join(map(str, [label, *row])) for label, row in zip(Y, rows, strict=True)]
    (tmp_path / "Beef_TRAIN.tsv").write_text("\n".join(lines[:8]))
    (tmp_path / "Beef_TEST.tsv").write_text("\n".join(lines[8:]))
    images, spec = data.training_part(tmp_path), PixelSpec((1, 1, 20), pads=True)
    assert_signals(images, PADDED[:8], Y[:8])
    assert any("first column is read as the label" in note for note in images.notes)
    assert_signals(data.test_part(tmp_path, spec, target=images.reading.target), PADDED[8:], Y[8:])
    assert_signals(data.unlabelled(tmp_path, spec, target="1"), PADDED[8:], None)


def test_a_table_without_a_header_may_have_its_label_elsewhere_or_none(tmp_path):
    np.savetxt(path := tmp_path / "t.csv", np.c_[X, Y], delimiter=",")
    with pytest.raises(InputError, match="--target 21"):
        data.training_part(path)
    assert_signals(data.training_part(path, target="21").splits.whole, X)
    np.savetxt(path, X, delimiter=",")
    assert_signals(data.unlabelled(path, SPEC, target="21"), X, None)


@pytest.mark.parametrize(("value", "shown"), [(np.nan, "no value"), (-9999, "'-9999.0'")])
def test_a_gap_or_a_stray_value_in_a_table_is_named(tmp_path, value, shown):
    frame = pandas.DataFrame(X).add_prefix("t").assign(label=Y)
    frame.loc[3, "t5"] = value
    frame.to_csv(tmp_path / "t.csv")
    with pytest.raises(InputError, match=f"line 5 has {shown} in the column 't5'"):
        data.training_part(tmp_path / "t.csv", target="label")


@pytest.mark.parametrize(
    "source",
    [
        (RAGGED, Y),
        (np.array(RAGGED, object), Y),
        (pandas.Series(RAGGED), Y),
        ([signal.tolist() for signal in RAGGED], Y),
        ([np.stack([signal, -signal]) for signal in RAGGED], Y),
        ([np.stack([signal, -signal], 1) for signal in RAGGED], Y),
        (WITH_NAN, Y),
        Subset(list(zip(RAGGED[2:] + RAGGED[:2], np.roll(Y, -2), strict=True)), np.r_[10:12, :10]),
    ],
)
def test_signals_of_unequal_lengths_repeat_their_last_value(source):
    images = data.for_training(source, reading=Reading(layout="NL" if len(source) > 2 else None))
    assert_signals(images, PADDED)
    assert images.padded
    assert any("differ in length" in note for note in images.notes)


def test_a_model_of_unequal_lengths_pads_and_cuts():
    spec = PixelSpec((1, 1, 16), pads=True)
    np.testing.assert_array_equal(spec.convert(RAGGED[0])[0, 0, 0], PADDED[0, :16])
    with pytest.warns(Notice, match="cut to that length"):
        np.testing.assert_array_equal(spec.convert(RAGGED)[:, 0, 0], PADDED[:, :16])


def test_a_gap_in_a_signal_is_named():
    with pytest.raises(InputError, match="signal 0 has nan at sample 4"):
        Images.of(np.where(np.arange(20) == 4, np.nan, X))


@pytest.mark.parametrize("rows", [[7], [7, 8, 9, 10]])
def test_a_stray_value_is_refused_with_its_place_unless_it_is_kept(rows):
    signals = np.stack([X * 3000, X], 1)
    signals[rows, 1, 5] = -9999
    with pytest.raises(InputError, match=r"signal 7 .* -9999 at sample 5 of channel 1.*--keep-out"):
        data.for_training((signals, Y), reading=Reading(layout="NCL"))
    kept = data.for_training((signals, Y), reading=Reading(layout="NCL", keep_outliers=True))
    assert kept.images[7, 1, 0, 5] == -9999


@pytest.mark.parametrize("heights", [500, RANDOM.uniform(100, 2000, 6)], ids=["equal", "varied"])
@pytest.mark.parametrize("noise", [0, 1])
def test_real_spikes_are_not_stray(heights, noise):
    signals = X * noise
    signals[range(0, 12, 2), range(6)] = heights
    assert_signals(data.for_training((signals, Y)), signals)


def test_channels_of_very_different_scales_are_a_question():
    signals = RANDOM.normal(size=(12, 6, 20))
    signals[:, 3:] *= 1000
    for array, layout in (signals, "NCL"), (signals.swapaxes(1, 2), "NLC"):
        with pytest.raises(InputError, match=f"different scales.*'NHW' or '{layout}'"):
            Images.of(array, Y)
        assert Images.of(array, Y, layout).shape == (6, 1, 20)
    on_black = np.pad(RANDOM.random((12, 20, 20)), ((0, 0), (4, 4), (4, 4)))
    assert not Images.of((on_black - 0.13) / 0.31, Y).notes
