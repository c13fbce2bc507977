"""Maps of evidence, through the model's own layers."""

import numpy as np
import pytest
import torch

from bench.accuracy.clutter import cluttered, peaks_on_digit
from dcgp_cuda import Classifier, Settings, data, train
from dcgp_cuda.errors import InputError
from dcgp_cuda.models.evidence import spread
from tests.helpers import small, stripes


@pytest.mark.parametrize("options", [{"layers": "3:2:same", "ard": True}, {"layers": "2x3:1"}])
def test_without_hidden_layers_the_map_adds_up_to_the_mean(options):
    images, labels = stripes(shape=(3, 8, 7))
    model = Classifier.from_data(data.Images.of(images, labels), small(**options)).eval()
    torch.manual_seed(0)
    model.model.output.q_mu.data.normal_()
    model.model.output.raw_w.data.normal_()
    mean = model.model.predict_f(next(model.inputs(images, 5)))[0]
    maps = model.explain(images[:5], label=2)
    assert maps.shape == (5, 8, 7)
    torch.testing.assert_close(maps.sum((1, 2)), mean[:, 2], atol=1e-4, rtol=1e-4)
    with pytest.raises(InputError, match="no label 'cat'"):
        model.explain(images, "cat")


def test_through_hidden_layers_the_peak_lies_on_the_digit():
    digits = data.training_part("digits")
    digits = digits[np.flatnonzero(np.isin(digits.labels, (0, 4, 7)))]
    known, unseen = digits[60:], digits[:60]
    scenes = np.concatenate([cluttered(known.images, seed, fragments=3)[0] for seed in range(8)])
    layers = "3:1:same:max2:m12:c8,3:1:same:max2:m24:c12,3:1:same:m24"
    settings = Settings(layers=layers, steps=700, batch_size=32, positions=False, validation=0)
    model = train((scenes, np.tile(known.labels, 8)), settings=settings, device="cpu")
    images, boxes = cluttered(unseen.images.repeat(2, 0), seed=99, fragments=3)
    with torch.inference_mode():
        maps = model.explain(images)
    assert peaks_on_digit(maps, boxes) >= 0.9
    x, predicted = next(model.inputs(images, 120)), model.predict(images).probs.argmax(1)
    gain = (model.model(x, 0)[0] - model.model(0 * x, 0)[0])[0, range(120), predicted]
    assert (maps.sum((1, 2)) - gain).abs().mean() < 0.03 * gain.abs().mean()


def test_a_spread_cell_keeps_its_sum_and_peaks_in_its_place():
    cells = torch.zeros(1, 4, 4)
    cells[0, 0, 2] = 3
    (wide,) = spread(cells, (20, 36))
    assert divmod(int(wide.argmax()), 36) == (2, 22)
    torch.testing.assert_close(wide.sum(), torch.tensor(3.0))
