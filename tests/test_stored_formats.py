"""Files that a release wrote must open in every later one. Never regenerate those under stored/."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize_scalar

from dcgp_cuda import (
    Classifier,
    Regressor,
    Table,
    load,
    regress,
    train,
)
from dcgp_cuda.data import Images
from dcgp_cuda.images.input_spec import validation_split
from dcgp_cuda.runs import storage
from dcgp_cuda.runs.folder import RunFolder
from tests.helpers import draw_with_torch

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)


def calibrate_as_format_2(model, data, settings):
    """Its calibration was the most probable temperature alone, and its base rate was even."""
    held_out = validation_split(data, settings.validation, model.input_spec)[1]
    probs, y = model.raw_prediction(held_out).probs, model.task.encode(held_out)
    if model.task.numeric:
        probs, y = model.task.as_classes(probs, y)

    def cost(log):
        logs = (probs.log() / np.exp(log)).log_softmax(1)
        return (log / (2.0 if log > 0 else 0.4)) ** 2 / 2 - float(logs.gather(1, y[:, None]).sum())

    best = minimize_scalar(cost, bounds=(-1.5, 4), method="bounded").x
    model.task.calibration.temperature.fill_(np.exp(best))
    model.task.calibration.bias.zero_()
    model.model.novelty.base_rate.fill_(1 / probs.shape[1])


def test_todays_format_has_a_stored_sample():
    assert f"v{storage.FORMAT_VERSION}" in [folder.name for folder in VERSIONS]


@each_version
@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.safetensors"])
def test_a_stored_file_gives_the_same_predictions(folder, name):
    expected, classifier = np.load(folder / "expected.npz"), load(folder / name)
    assert classifier.classes == ["a", "b", "c"]
    prediction, own = classifier.predict(expected["x"]), f"{Path(name).stem}_"
    np.testing.assert_allclose(
        prediction.probs, expected.get(f"{own}probs", expected["probs"]), atol=1e-4
    )
    if f"{own}novelty" in expected:
        np.testing.assert_allclose(prediction.novelty, expected[f"{own}novelty"], 1e-2)


@each_version
def test_a_stored_checkpoint_resumes(folder, tmp_path, monkeypatch):
    if folder.name in ("v1", "v2"):
        draw_with_torch(monkeypatch)
    expected = np.load(folder / "expected.npz")
    shutil.copy(folder / "checkpoint.safetensors", tmp_path)
    settings = RunFolder(tmp_path).stored_settings(Classifier).updated(steps=22)
    data = Images.of(expected["x"], expected["y"])
    resumed = train(data, tmp_path, settings, device="cpu", resume=True)
    if folder.name == "v2":
        calibrate_as_format_2(resumed, data, settings)
    probs = resumed.predict(expected["x"], 8).probs
    np.testing.assert_allclose(probs, expected["resumed_probs"], atol=1e-4)


@each_version
@pytest.mark.parametrize("name", ["deep/model", "deep/checkpoint", "exact/model"])
def test_a_stored_regressor_gives_the_same_predictions(folder, name):
    path = folder / f"{name}.safetensors"
    expected, regressor = np.load(path.with_name("expected.npz")), load(path)
    assert regressor.inputs == ("x1", "x2")
    np.testing.assert_allclose(regressor.predict(expected["x"]), expected["forecast"], 1e-6)


@each_version
def test_a_stored_regression_resumes(folder, tmp_path):
    expected = np.load(folder / "deep" / "expected.npz")
    shutil.copy(folder / "deep" / "checkpoint.safetensors", tmp_path)
    settings = RunFolder(tmp_path).stored_settings(Regressor).updated(steps=22)
    table = Table.of(expected["x"], expected["y"], expected["side"])
    regressor = regress(table, tmp_path, settings, device="cpu", resume=True)
    np.testing.assert_allclose(regressor.predict(table.x, 256), expected["resumed_forecast"], 1e-5)


@each_version
def test_a_stored_classifier_of_pictures_resizes_and_knows_what_it_was_trained_on(folder):
    expected, classifier = np.load(folder / "pictures" / "expected.npz"), load(folder / "pictures")
    np.testing.assert_allclose(
        classifier.predict(expected["x"]).probs, expected["probs"], atol=1e-4
    )
    held_out = classifier.test_part(folder / "pictures" / "classes").names
    assert [Path(name).name for name in held_out] == expected["held_out"].tolist()


@pytest.mark.parametrize("version", [folder.name for folder in VERSIONS[1:]])
@pytest.mark.parametrize("name", ["gaussian", "bernoulli"])
def test_a_stored_model_of_another_task_predicts_the_same_and_resumes(name, version, tmp_path):
    folder = VERSIONS[0].with_name(version) / name
    expected, model = np.load(folder / "expected.npz"), load(folder)
    np.testing.assert_allclose(model.predict(expected["x"])[0], expected["found"], 1e-4, 1e-4)
    shutil.copy(folder / "checkpoint.safetensors", tmp_path)
    settings = RunFolder(tmp_path).stored_settings(Classifier).updated(steps=22)
    resumed = train((expected["x"], expected["y"]), tmp_path, settings, device="cpu", resume=True)
    if (name, version) == ("bernoulli", "v2"):
        calibrate_as_format_2(resumed, Images.of(expected["x"], expected["y"]), settings)
    np.testing.assert_allclose(
        resumed.predict(expected["x"], 8)[0], expected["resumed"], 1e-2, 1e-2
    )
