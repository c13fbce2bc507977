"""Series, with patches along their length."""

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from dcgp_cuda import Settings, data, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError, Notice
from tests.helpers import small

pytestmark = pytest.mark.usefixtures("brief_novelty")


def tones(count, length, channels=1, seed=0):
    """(N, C, L) noise, whose last channel has a burst of one of two pitches anywhere."""
    random, time = np.random.default_rng(seed), np.arange(length)
    labels, middles = np.arange(count) % 2, random.uniform(0.2, 0.8, (count, 1)) * length
    bursts = np.sin((time - middles) * np.array([0.5, 1.5])[labels, None])
    signals = random.normal(0, 0.3, (count, channels, length))
    signals[:, -1] += bursts * (abs(time - middles) < max(6, length / 20))
    return signals, labels


@pytest.mark.parametrize(
    ("given", "layout", "read", "note"),
    [
        ((40,), None, (1, 1, 40), "read as signals"),
        ((40,), "NL", (1, 1, 40), None),
        ((784,), None, (1, 1, 784), "(N, 28, 28)"),
        ((3, 40), "NCL", (3, 1, 40), None),
        ((40, 3), "NLC", (3, 1, 40), None),
        ((3, 40), None, (3, 1, 40), "the layout NHW"),
        ((2, 64), None, (2, 1, 64), "the layout NHW"),
        ((64, 2), None, (2, 1, 64), "the layout NHW"),
        ((12, 25), None, (1, 12, 25), "the layout NCL"),
        ((9, 9, 4), None, (4, 9, 9), "the layout NCHW"),
        ((3, 40), "NHW", (1, 3, 40), None),
        ((12, 5000), None, (12, 1, 5000), "the layout NHW"),
        ((5000, 2), None, (2, 1, 5000), "the layout NHW"),
        ((28, 28), None, (1, 28, 28), None),
    ],
)
def test_the_shape_or_the_layout_tells_signals_from_images(given, layout, read, note):
    found = Images.of(np.zeros((5, *given)), layout=layout)
    assert found.shape == read
    assert note in found.notes[0] if note else not found.notes


def test_signals_train_and_predict_in_any_form(tmp_path):
    signals, labels = tones(40, 16, channels=2)
    np.savez(tmp_path / "s.npz", x=signals, y=labels, layout="NCL")
    assert data.training_part(tmp_path / "s.npz").shape == (2, 1, 16)
    dataset = TensorDataset(torch.tensor(signals).mT, torch.tensor(labels))
    model = train(dataset, settings=small(layout="NLC"), device="cpu")
    expected = model.predict(signals[:, :, None]).probs
    for form in signals, signals.swapaxes(1, 2), dataset, signals[0]:
        found = model.predict(form).probs
        torch.testing.assert_close(found, expected[: len(found)], rtol=1e-3, atol=0)
    assert model.predict(signals * 100).unfamiliar.all()
    assert model.novelty_map(signals).shape == (40, 1, 16)
    with pytest.raises(InputError, match=r"signals with \(C, L\) = \(2, 16\)"):
        model.predict(signals[..., :15])


def test_a_square_signal_is_read_as_in_training():
    signals, labels = tones(20, 16, channels=16)
    model = train((signals.swapaxes(1, 2), labels), settings=small(layout="NLC"), device="cpu")
    read = next(model.input_spec.batches(signals.swapaxes(1, 2), 20))
    np.testing.assert_allclose(read[:, :, 0], signals, rtol=1e-6)


@pytest.mark.parametrize("length", [16, 10_000])
def test_the_default_layers_learn_short_and_long_series(length):
    signals, labels = tones(60, length)
    model = train((signals[:, 0], labels), settings=Settings(steps=30, batch_size=16))
    assert model.scores(Images.of(*tones(40, length, seed=1)))["accuracy"] > 0.9


def test_a_longer_signal_is_refused():
    with pytest.raises(InputError, match="length of a signal must be from 1 to 16384"):
        train(tones(4, 16_385))


def test_a_model_of_unequal_lengths_takes_any_length_and_knows_its_signals(tmp_path):
    signals, labels = tones(20, 24)
    ragged = [signal[0, : 16 + index % 9] for index, signal in enumerate(signals)]
    train((ragged, labels), tmp_path, small(steps=1), device="cpu")
    model = load(tmp_path, "cpu")
    expected = model.predict(ragged).probs[:1]
    torch.testing.assert_close(model.predict(ragged[0]).probs, expected, rtol=1e-3, atol=0)
    with pytest.warns(Notice, match="on 3 of these 3"):
        model.scores(Images.of(ragged[:3], labels[:3]))
