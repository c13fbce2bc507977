"""Cross-validation of a whole recipe."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from dcgp_cuda import cross_validate, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError, Notice
from tests.data.test_pictures import write
from tests.helpers import small, stripes

SETTINGS = small(layers="3:1", inducing=6, steps=4)


def test_each_image_is_predicted_by_a_run_without_its_fold():
    images, labels = stripes(31)
    labels[-1] = 7
    with pytest.warns(Notice, match="1 of the 31 images are always trained on"):
        found = cross_validate((images, labels), 2, SETTINGS, device="cpu")
    assert found.rows.tolist() == [*range(30)]
    assert (pd.crosstab(found.fold, labels[:30]) == 5).all(axis=None)
    held = found.rows[found.fold == 1]
    rest = np.delete(images, held, 0), np.delete(labels, held)
    model = train(rest, settings=SETTINGS, device="cpu")
    assert found.prediction.probs[held].equal(model.predict(images[held]).probs)
    scores, own = found.scores, model.scores(Images.of(images[held], labels[held]))
    assert scores["folds"][1] == own
    assert scores.keys() == own.keys() | {"folds", "sd"}
    nlls = [fold["nll"] for fold in scores["folds"]]
    assert (scores["nll"], scores["sd"]["nll"]) == pytest.approx(
        (np.mean(nlls), np.std(nlls, ddof=1))
    )


def test_continuous_targets_are_scored_over_all_folds():
    images, labels = stripes(20)
    targets = np.column_stack([labels, np.exp(3 * np.random.default_rng(0).normal(size=20))])
    found = cross_validate((images, targets), 2, SETTINGS)
    errors = found.prediction.mean - torch.tensor(targets)
    assert found.scores["rmse"] == pytest.approx(errors.square().mean(0).sqrt().tolist())
    for key in "log_density", "coverage":
        assert found.scores[key] == pytest.approx(np.mean([f[key] for f in found.scores["folds"]]))


def test_the_command_keeps_groups_together_and_sets_no_test_aside(dcgp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data", count=18, classes=["a", "b", "c"])
    files = sorted(tmp_path.glob("data/*/*"))
    patients = np.arange(18) % 3
    columns = {"file": files, "kind": [f.parent.name for f in files], "patient": patients}
    pd.DataFrame(columns).to_csv("scans.csv", index=False)
    command = "cross-validate", "scans.csv", "--target", "kind", "--group", "patient", "--steps", 2
    command += "--layers", "3:1", "--inducing", 4, "--out", "found.csv"
    assert json.loads(dcgp(*command, "--folds", 3, "--json"))["count"] == 18
    assert "Between folds" in dcgp(*command, "--folds", 2)
    found = pd.read_csv("found.csv")
    assert found["truth"].tolist() == columns["kind"]
    assert (found.groupby(patients)["fold"].nunique() == 1).all()
    assert "fills only 3 of 5 folds" in dcgp(*command, status=1)
    assert "would overwrite" in dcgp(*command, "--out", "scans.csv", status=1)


def test_one_fold_is_refused():
    with pytest.raises(InputError, match="at least 2"):
        cross_validate(stripes(), 1, SETTINGS)
