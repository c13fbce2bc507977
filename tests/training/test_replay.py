"""A replayed step is the eager one, bit for bit."""

import copy
import warnings

import pytest
import torch

from dcgp_cuda import Classifier, RegressionSettings, Regressor, Table, torch_internals
from dcgp_cuda.data import Images
from dcgp_cuda.errors import Notice, NotReplayable
from dcgp_cuda.images import recipe
from dcgp_cuda.training import replay
from tests.helpers import assert_same, small, stripes
from tests.images.test_tasks import measured, tagged
from tests.tables.test_regressor import fan

IMAGES = {
    "default": (stripes, {"flip": True, "shift": 1, "cutout": 2, "precision": "bfloat16"}),
    "paper": (stripes, {"covariance": "full", "likelihood": "robust-max", "samples": 3}),
    "padded": (stripes, {"layers": "3:1:pool2,3:1:same", "mean": "linear", "whiten": True}),
    "one layer": (stripes, {"layers": "3:2:same", "optimiser": "adam"}),
    "gaussian": (measured, {}),
    "bernoulli": (tagged, {}),
}


def notices_of_equal_runs(predictor, data, settings):
    eager, other = (copy.deepcopy(predictor).training_step(data, settings) for _ in range(2))
    with warnings.catch_warnings(record=True, action="always", category=Notice) as notices:
        replayed = replay.fastest_way(other)
    for index in range(5):
        for step, advance in (eager, eager), (other, replayed):
            step.plan(0, 1, 0.1)
            step.prepare(index)
            advance()
        assert_same(other.state(), eager.state())
    assert (replayed is other) == bool(notices)
    return [str(notice.message) for notice in notices]


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    make, changes = IMAGES[name]
    data = Images.of(*make(40))
    settings = recipe.resolve(small(**changes), data)
    assert not notices_of_equal_runs(Classifier.from_data(data, settings), data, settings)


@pytest.mark.parametrize("layers", [1, 3])
def test_a_table(layers):
    table = Table.of(*fan(), side=fan()[1] ** 2 if layers > 1 else None)
    settings = RegressionSettings(layers=layers, inducing=8, batch_size=16).suited_to(table)
    assert not notices_of_equal_runs(
        Regressor.from_data(table, settings, torch.device("cpu")), table, settings
    )


def test_work_that_reads_a_value_fails_aloud():
    x = torch.ones(())
    with pytest.raises(NotReplayable, match="depends on a tensor's values"):
        torch_internals.record(lambda: x.add_(x.item()))


def test_a_faulty_replay_is_seen_and_leaves_no_trace(monkeypatch):
    monkeypatch.setattr(torch_internals, "_refill", lambda results, call: None)
    settings = recipe.resolve(small(), data := Images.of(*stripes(40)))
    (note,) = notices_of_equal_runs(Classifier.from_data(data, settings), data, settings)
    assert "without replays" in note
