"""`dcgp regress`, and the other commands on its run folder."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from dcgp_cuda import load
from tests.tables.test_regressor import fan

QUICK = "--steps", 10, "--inducing", 12, "--device", "cpu"
X, Y = fan(120)


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = np.c_[X, 100 + 10 * Y]
    np.savetxt("train.csv", rows[:90], delimiter=",", header="a,$b{$,=y", comments="")
    np.savetxt("test.csv", rows[90:, ::-1], delimiter=";", header="=y;$b{$;a", comments="")


@pytest.mark.parametrize("layers", [0, 2])
def test_scores_and_predictions_are_in_the_targets_units(dcgp, layers):
    arguments = "--target", "=y", "--test", "test.csv", "--layers", layers, "--out", "run"
    scores = json.loads(dcgp("regress", "train.csv", *arguments, *QUICK, "--json"))
    assert scores == json.loads(dcgp("evaluate", "run", "test.csv", "--json"))
    header, *rows = csv.reader(dcgp("predict", "run", "test.csv", "--samples", 256).splitlines())
    assert header == ["index", "mean", "sd", "lower_95", "upper_95"]
    _, mean, sd, low, high = np.array(rows, float).T
    y = 100 + 10 * Y[90:]
    log_density = np.mean(-0.5 * ((y - mean) / sd) ** 2 - np.log(sd * (2 * np.pi) ** 0.5))
    assert scores == {
        "rmse": pytest.approx(np.mean((y - mean) ** 2) ** 0.5),
        "log_density": pytest.approx(log_density, abs=0.1 if layers else 1e-9),
    }
    assert scores["rmse"] < 0.6 * y.std()
    np.testing.assert_allclose((high - low) / sd, 2 * 1.96, rtol=0.1)


def test_several_targets_and_a_side_node(dcgp):
    output = dcgp("regress", "train.csv", "--target", "=y", "--side", "a", "--out", "run", *QUICK)
    assert "these scores are of 90 training rows" in output
    assert load("run").inputs == ("$b{$",)
    assert dcgp("predict", "run", "test.csv").startswith("index,'=y_mean,'=y_sd,")
    both = dcgp("regress", "train.csv", "--target", "=y", "--target", "a", *QUICK, "--json")
    assert len(json.loads(both)["rmse"]) == 2


@pytest.mark.parametrize(
    ("layers", "names"),
    [(0, "fit samples observed"), (3, "training fit samples observed mappings pinball folding")],
)
def test_every_picture_is_written(dcgp, layers, names):
    dcgp("regress", "train.csv", "--target", "=y", "--layers", layers, "--out", "run", *QUICK)
    paths = [*map(Path, dcgp("plot", "run", "test.csv").split())]
    assert " ".join(path.stem for path in paths) == names
    assert all(imread(path).std() > 0.02 for path in paths)
    assert len(dcgp("plot", "run").split()) == len(paths) - 1


def test_mistakes_are_named_and_lose_nothing(dcgp):
    assert "no column named 'z'" in dcgp("regress", "train.csv", "--target", "z", status=1)
    command = "regress", "train.csv", "--target", "=y", "--out", "run", *QUICK
    assert "nowhere.csv" in dcgp(*command, "--test", "nowhere.csv", status=1)
    assert "layers must be" in dcgp(*command, "--layers", -1, status=1)
    assert not Path("run").exists()
    dcgp(*command)
    assert "overwrite the input" in dcgp(
        "predict", "run", "test.csv", "--out", "test.csv", status=1
    )
    assert "run of a regressor" in dcgp("train", "digits", "--out", "run", "--resume", status=1)
    assert "no classifier" in dcgp("train", "digits", "--out", "b", "--grow-from", "run", status=1)


def test_it_says_what_it_understood_and_a_kept_counter_stays_on_resuming(dcgp):
    np.savetxt("t.csv", np.c_[np.arange(120), X, Y], delimiter=",", header="id,a,b,y")
    command = "regress", "t.csv", "--target", "y", *QUICK
    output = dcgp(*command, "--layers", 0)
    assert "Inputs: a, b\nTargets: y\nRows: 120\n" in output
    assert "Left out the column 'id'" in dcgp.stderr
    assert dcgp(*command, "--keep", "id", "--out", "run").count("Inputs: id, a, b\n") == 1
    assert "Resuming" in dcgp(*command, "--out", "run", "--resume")
    assert load("run").inputs == ("id", "a", "b")
