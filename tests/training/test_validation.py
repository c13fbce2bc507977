"""The model that a run keeps, and its calibration."""

import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from dcgp_cuda import load, train
from dcgp_cuda.data import Images, Splits
from dcgp_cuda.images import finishing
from dcgp_cuda.images.calibration import ProbabilityCalibration
from dcgp_cuda.runs.folder import RunFolder
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training import loop
from dcgp_cuda.training.reporting import Reporter
from dcgp_cuda.training.validation import Score, Validation
from tests.helpers import assert_same, small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
DATA = Images.of(*stripes())


def test_a_later_model_is_kept_unless_it_is_clearly_worse_than_the_best():
    noise, model = torch.tensor([-1.0, 1.0] * 8).double(), torch.nn.Linear(1, 1)
    levels = [2 + 0 * noise, 1 + 0 * noise, 1.2 + noise, 1.4 + noise, 3 + 0 * noise]
    validation = Validation(model, lambda: Score({}, levels.pop(0)), 16, small(batch_size=1))
    kept = []
    for step in range(1, 6):
        validation.score(step)
        kept.append(int(validation.kept_step))
    assert kept == [1, 2, 3, 3, 3]  # the standard error is 0.25


def test_the_kept_model_is_saved_and_outlives_an_interruption(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_BURST_SECONDS", 1e-9)
    states = []

    def best_at_first(classifier, training, held_out, settings):
        states.append({name: p.detach().clone() for name, p in classifier.named_parameters()})
        return Score({"nll": len(states)}, torch.full((len(held_out),), len(states)).double())

    def stop(_, record):
        return record["step"] == 4 and signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(finishing, "validate", best_at_first)
    settings = small(validation=0.2)
    with pytest.raises(Interrupted):
        train(DATA, tmp_path, settings, device="cpu", reporter=Reporter(progress=stop))
    assert load(tmp_path).model.novelty is not None
    returned = train(DATA, tmp_path, settings, device="cpu", resume=True)
    assert [record["validation_nll"] for record in RunFolder(tmp_path).records()] == [*range(1, 7)]
    for classifier in returned, load(tmp_path, "cpu"):
        assert_same(dict(classifier.named_parameters()), states[0])


def test_a_model_of_random_labels_is_calibrated_to_chance(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (300, 1, 8, 8), np.uint8)
    data = Images.of(images, np.arange(300) % 2)
    settings = small(steps=300, inducing=32, channels=8, validation=0.5, shift=0)
    assert train(data[:120], tmp_path, settings).scores(data[120:])["nll"] < np.log(2) + 0.08


def best_temperature(probs, y):
    calibration = ProbabilityCalibration(probs.shape[1:])
    calibration.fit(probs, torch.nn.functional.one_hot(y, probs.shape[1]))
    return float(calibration.temperature)


@pytest.mark.parametrize("truth", [0.6, 1, 3])
def test_the_temperature_is_recovered(truth):
    logits = 3 * torch.randn(4000, 5, generator=torch.manual_seed(0)).double()
    y = torch.multinomial((logits / truth).softmax(1), 1)[:, 0]
    assert best_temperature(logits.softmax(1), y) == pytest.approx(truth, rel=0.07)


def test_a_few_right_answers_do_not_make_it_certain():
    probs = torch.tensor([[0.9, 0.1]] * 5).double()
    assert 0.7 < best_temperature(probs, torch.zeros(5).long()) < 1


def test_a_dark_validation_part_is_on_the_training_scale(tmp_path):
    data = Images.of(DATA.images / 10, DATA.labels)
    dark = Images.of(data.images[:6] / 100, data.labels[:6])
    classifier = train(replace(data, splits=Splits(validation=dark)), tmp_path, small())
    assert classifier.task.calibration.temperature != 1
