"""The `dcgp` command."""

import csv
import json
import subprocess
import sys
import time

import numpy as np
import pytest
import torch

from dcgp_cuda import backends, load
from dcgp_cuda.images import presets
from tests.helpers import assert_same, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
SMALL = "--inducing", 12, "--channels", 3, "--device", "cpu"
NAMES = np.array(["=1+1", "b, c", "d"])


@pytest.fixture
def npz(tmp_path):
    images, labels = stripes(90)
    x, y = images[:, 0], NAMES[labels]
    np.savez(tmp_path / "d.npz", x_train=x[:60], y_train=y[:60], x_test=x[60:], y_test=y[60:])
    return tmp_path / "d.npz"


def test_the_defaults_learn_the_digits(dcgp, tmp_path):
    output = dcgp("train", "digits", "--out", tmp_path, "--steps", 200)
    assert all(word in output for word in ("Back end: ", "tempered objective", "images/s", "100%"))
    assert "\x1b" not in output  # plain lines, as this is no terminal
    scores = json.loads(dcgp("evaluate", tmp_path, "digits", "--json"))
    assert scores.keys() == {"accuracy", "nll", "ece", "count", "auc", "per_class", "unfamiliar"}
    assert scores["count"] == 360
    assert scores["accuracy"] > 0.94


def test_predictions_are_the_models_and_stay_text(dcgp, tmp_path, npz):
    dcgp("train", npz, "--out", tmp_path / "run", "--steps", 60, *SMALL)
    dcgp("predict", tmp_path / "run", npz, "--out", tmp_path / "p.csv")
    text = (tmp_path / "p.csv").read_text()
    assert dcgp("predict", tmp_path / "run", npz) == text
    header, *rows = csv.reader(text.splitlines())
    assert header == [
        "index",
        "label",
        "p_=1+1",
        "p_b, c",
        "p_d",
        "entropy",
        "mutual_information",
        "novelty",
        "unfamiliar",
    ]
    assert [row[1] for row in rows] == ["'=1+1", "b, c", "d"] * 10
    expected = load(tmp_path / "run").predict(np.load(npz)["x_test"])
    numbers = np.array([row[2:] for row in rows], float)
    np.testing.assert_allclose(
        numbers, np.column_stack([*expected, expected.novelty, expected.unfamiliar]), 1e-6
    )

    np.save(tmp_path / "noise.npy", np.random.default_rng(0).integers(0, 255, (30, 8, 8), "u1"))
    scores = dcgp("evaluate", tmp_path / "run", npz, "--ood", tmp_path / "noise.npy", "--json")
    assert json.loads(scores)["auroc"] > 0.9


def test_plots_that_need_no_data(dcgp, tmp_path, npz):
    dcgp("train", npz, "--out", tmp_path, "--steps", 3, *SMALL)
    expected = [
        str(tmp_path / "plots" / f"{name}.png") for name in ("training", "inducing", "weights")
    ]
    assert dcgp("plot", tmp_path).split() == expected


def test_a_killed_run_resumes_to_the_same_bits(dcgp, tmp_path, npz):
    arguments = ["train", npz, "--steps", 100, *SMALL, "--out"]
    script = (
        "from dcgp_cuda import cli; from dcgp_cuda.training import loop; "
        "loop.CHECKPOINT_SECONDS = loop._BURST_SECONDS = 1e-9; cli.main()"
    )
    log = tmp_path / "b" / "metrics.jsonl"
    with subprocess.Popen(
        [sys.executable, "-c", script, *map(str, arguments), log.parent]
    ) as child:
        while child.poll() is None and not (log.exists() and log.read_text().count("\n") > 10):
            time.sleep(0.01)
        child.kill()
    assert child.returncode == -9
    assert "Resuming at step" in dcgp(
        "train", npz, "--out", log.parent, "--resume", "--device", "cpu"
    )
    dcgp(*arguments, tmp_path / "a")
    assert_same(load(log.parent).state_dict(), load(tmp_path / "a").state_dict())


@pytest.mark.parametrize("name", presets.PRESETS)
def test_each_preset_trains(dcgp, tmp_path, name):
    images, labels = stripes(8, 2, (3, 32, 32) if "cifar" in name else (1, 28, 28))
    np.savez(tmp_path / "d.npz", x=images, y=labels)
    dcgp(
        "train",
        tmp_path / "d.npz",
        "--out",
        tmp_path,
        "--preset",
        name,
        "--steps",
        2,
        "--inducing",
        8,
    )
    stored = json.loads((tmp_path / "settings.json").read_text())
    asked = presets.preset(name).updated(steps=2, inducing=8).as_dict()
    assert stored.items() >= {
        (key, value) for key, value in asked.items() if value not in (None, "")
    }


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--layers", "5x2"], "cannot read the layer '5x2'"),
        (["--layers", "5:0"], "cannot read the layer '5:0'"),
        (["--layers", "5:1,5:1"], "shrink the image"),
        (["--inducing", 10**9], "inducing must be"),
        (["--batch-size", 0], "batch size must be"),
        (["--covariance", "dense"], "covariance must be one of diagonal, full"),
        (["--preset", "best"], "preset must be one of"),
        (["--steps", 5, "--minutes", 1], "not both"),
        (["--minutes", "nan"], "minutes must be"),
        (["--device", "cuda:99"], "there is no cuda:99"),
        (["--device", "gpu"], "device must be"),
    ],
)
def test_a_bad_argument_is_named_before_anything_is_written(dcgp, tmp_path, npz, arguments, cause):
    assert cause in dcgp("train", npz, "--out", tmp_path / "run", *arguments, status=1)
    assert not (tmp_path / "run").exists()


def test_missing_files_are_named(dcgp, tmp_path, npz):
    assert "nowhere does not exist" in dcgp("train", "nowhere", "--out", tmp_path, status=1)
    assert "found no training images" in dcgp("train", tmp_path, "--out", tmp_path, status=1)
    assert "d.npz" in dcgp("train", npz, "--out", npz, status=1)
    assert "no model at" in dcgp("evaluate", tmp_path, npz, status=1)


def test_running_out_of_memory_says_what_to_lower(dcgp, tmp_path, npz, monkeypatch):
    monkeypatch.setattr("dcgp_cuda.cli.train.train_model", lambda *_, **__: torch.empty(1 << 55))
    assert "Lower --batch-size" in dcgp("train", npz, "--out", tmp_path, status=1)


def test_doctor_checks_each_back_end(dcgp):
    output = dcgp("doctor")
    assert all(f"{name}: ok" in output for name in backends.available("cpu"))
