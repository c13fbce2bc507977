"""What a user does, on the GPU and with default settings wherever time allows."""

import io
import json
import signal

import numpy as np
import pandas as pd
import pytest
import torch

from dcgp_cuda import Prediction, RegressionSettings, Table, load, ops, regress, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import Notice
from dcgp_cuda.images import metrics, presets
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training import loop
from dcgp_cuda.training.reporting import Reporter
from tests.gpu.runs import DATA, GRAPHED, trained
from tests.helpers import assert_same, small, stripes


@pytest.fixture
def csv(tmp_path):
    x = np.random.default_rng(0).uniform(-2, 2, (60, 2))
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": np.sin(x[:, 0]) + x[:, 1]})
    table.to_csv(path := tmp_path / "table.csv", index=False)
    return path


def assert_predicts_as_the_cpu_does(dcgp, run, source):
    card, host = (
        pd.read_csv(io.StringIO(dcgp("predict", run, source, *device)))
        for device in ((), ("--device", "cpu"))
    )
    pd.testing.assert_frame_equal(card, host, rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("novelty_copies", ["all"])
def test_train_evaluate_and_predict(gpu, dcgp, tmp_path, npz):
    run = tmp_path / "run"
    output = dcgp("train", npz, "--out", run, "--steps", 30, "--validation", 0.2)
    assert "on cuda:0" in output
    assert GRAPHED in output
    np.save(noise := tmp_path / "noise.npy", np.random.default_rng(0).integers(0, 256, (9, 8, 8)))
    scores = json.loads(dcgp("evaluate", run, npz, "--ood", noise, "--json"))
    assert scores["accuracy"] > 0.9
    assert scores["auroc"] > 0.95
    assert scores["ood_unfamiliar"] == 9
    assert_predicts_as_the_cpu_does(dcgp, run, npz)


@pytest.mark.parametrize("name", ["mnist", "cifar", "paper-cifar-3"])
def test_a_preset_is_graphed(gpu, tmp_path, name):
    settings = presets.preset(name).updated(inducing=8, channels=3, batch_size=4, steps=1)
    assert GRAPHED in trained(tmp_path, settings, Images.of(*stripes(12, shape=(3, 32, 32))))[1]


@pytest.mark.parametrize(
    ("likelihood", "kernel"),
    [("robust-max", "matern52"), ("bernoulli", "matern32"), ("gaussian", "rbf")],
)
def test_each_likelihood_and_kernel_is_graphed_and_predicts_as_on_the_cpu(
    gpu, tmp_path, likelihood, kernel
):
    x, y = stripes(classes=2)
    data = Images.of(x, y if likelihood == "robust-max" else y.astype(np.float32))
    settings = small(likelihood=likelihood, kernel=kernel, ard=True, layers="3:2,2:1", steps=2)
    model, notes = trained(tmp_path, settings, data)
    assert GRAPHED in notes
    card, host = (each.predict(x[:9]) for each in (model, load(tmp_path, "cpu")))
    torch.testing.assert_close(card[0], host[0], rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("layers", [(), ("--layers", 0)], ids=["deep", "exact"])
def test_regress_evaluate_and_predict(gpu, dcgp, tmp_path, csv, layers):
    run = tmp_path / "run"
    output = dcgp("regress", csv, "--target", "y", "--out", run, *(layers or ("--steps", 10)))
    assert layers or GRAPHED in output
    assert json.loads(dcgp("evaluate", run, csv, "--json"))["rmse"] < 1.2  # y's spread is 1.4
    assert_predicts_as_the_cpu_does(dcgp, run, csv)


def test_the_model_that_train_returns_can_be_scored_and_drawn(gpu, tmp_path):
    from dcgp_cuda import plots

    classifier = train(DATA, tmp_path, small())
    assert next(classifier.parameters()).device == gpu
    assert {"inducing", "weights", "patches"} <= dict(plots.figures(classifier, DATA)).keys()

    probs, y = classifier.predict(DATA).probs, classifier.task.encode(DATA)
    for score in (
        metrics.scores,
        lambda p, y: metrics.auroc(p[:30, 0], p[30:, 0]),
        lambda p, y: [*map(str, plots.results.confusion_matrix(p, y, "abc").axes[0].texts)],
        lambda p, y: classifier.task.scores(Prediction(p, None, None), DATA),
        lambda p, y: plots.results.reliability_diagram(p, y).axes[0].get_title(),
    ):
        assert score(probs.to(gpu), y) == score(probs.to(gpu), y.to(gpu)) == score(probs, y)


def test_the_model_that_regress_returns_can_be_drawn(gpu, dcgp, tmp_path, csv):
    from dcgp_cuda import plots

    table = Table.read(csv, ["y"])
    deep = regress(table, None, RegressionSettings(steps=2, inducing=8))
    exact = regress(table, tmp_path / "run", RegressionSettings(layers=0))
    assert {"fit", "observed", "pinball"} <= dict(plots.figures(deep, table)).keys()
    assert len(plots.regression.comparison(exact, deep, table).axes) == 4
    assert "fit.png" in dcgp("plot", tmp_path / "run")


def test_a_resumed_run_repeats_an_unbroken_one(machine, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_BURST_SECONDS", 1e-9)
    whole = train(DATA, tmp_path / "whole", small())

    def interrupt(fraction, record):
        if record["step"] == 3:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(Interrupted):
        train(DATA, tmp_path / "cut", small(), reporter=Reporter(progress=interrupt))
    resumed, notes = trained(tmp_path / "cut", small(), resume=True)
    assert "Resuming at step 3" in notes
    assert GRAPHED in notes
    assert_same(resumed.state_dict(), whole.state_dict())


def test_a_failed_capture_leaves_the_run_as_it_would_have_been(machine, tmp_path, monkeypatch):
    graphed, notes = trained(tmp_path / "graphed", small())
    assert GRAPHED in notes
    assert machine.replays >= small().steps

    kl = ops.kl
    monkeypatch.setattr(ops, "kl", lambda posteriors: (torch.cuda.synchronize(), kl(posteriors))[1])
    with pytest.warns(Notice, match="without a CUDA graph.*synchronize is not permitted"):
        eager, notes = trained(tmp_path / "eager", small())
    assert GRAPHED not in notes
    assert_same(eager.state_dict(), graphed.state_dict())


def test_a_dataset_streams_to_the_card(gpu, tmp_path):
    dataset = torch.utils.data.TensorDataset(*map(torch.tensor, stripes()))
    model, notes = trained(tmp_path, small(), dataset)
    assert GRAPHED in notes
    assert model.predict(dataset).probs.shape == (60, 3)
