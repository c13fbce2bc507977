"""Runs of format 1 go on with the very images that they began with, copies and all."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from dcgp_cuda import Classifier, data, load, train
from dcgp_cuda.runs.folder import RunFolder
from tests.data.test_arrays import cifar_bytes
from tests.helpers import draw_with_torch

pytestmark = pytest.mark.usefixtures("brief_novelty")
RUNS = Path(__file__).parents[1] / "stored" / "v1" / "runs"
KINDS = "folder", "deep", "unlabelled-test", "npz", "dataset", "cifar"


def write_source(kind, folder, x, y):
    """Each stored run took 4 steps on this, with a validation share of 0.2."""
    folder.mkdir()
    if kind == "dataset":
        return torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))
    if kind == "npz":
        np.savez(folder / "a.npz", x=x, y=y)
        return folder / "a.npz"
    if kind == "cifar":
        (folder / "data_batch_1.bin").write_bytes(cifar_bytes(np.tile(x, (1, 3, 4, 4)), y))
        (folder / "batches.meta.txt").write_text("plane\ncar\nbird\n")
        return folder
    for index, (image, label) in enumerate(zip(x, y, strict=True)):
        places = {0: "test", 1: f"valid/{label}"}.get(index, f"train/{label}")
        place = folder / (places if kind == "unlabelled-test" else str(label))
        place.mkdir(parents=True, exist_ok=True)
        pixels = image[0].astype("u2") * 200 if kind == "deep" else image[0]
        Image.fromarray(pixels).save(place / f"{index}.png")
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_resumes_as_it_did_and_again_after_that(tmp_path, kind, monkeypatch):
    draw_with_torch(monkeypatch)
    expected = np.load(RUNS / "expected.npz")
    source = write_source(kind, tmp_path / "data", expected["x"], expected["y"])
    shutil.copy(RUNS / f"{kind}.safetensors", tmp_path / "checkpoint.safetensors")
    settings = RunFolder(tmp_path).stored_settings(Classifier).updated(steps=7)
    found = train(source, tmp_path, settings, device="cpu", resume=True).state_dict()
    np.testing.assert_allclose(found["model.output.q_mu"], expected[kind], atol=1e-3)
    again = source if kind == "dataset" else data.training_part(source)
    train(again, tmp_path, settings.updated(steps=8), device="cpu", resume=True)
    assert RunFolder(tmp_path).records()[-1]["step"] == 8


def test_a_model_says_that_it_cannot_know_arrays(tmp_path):
    expected = np.load(RUNS / "expected.npz")
    source = write_source("npz", tmp_path / "data", expected["x"], expected["y"])
    found = load(RUNS / "npz.safetensors").test_part(source)
    assert len(found) == len(expected["x"])
    assert "does not know which arrays" in found.notes[0]


def test_features_that_were_read_as_a_column_still_are():
    features = np.arange(20.0).reshape(4, 5, 1, 1), [0, 1, 0, 1]
    for layout in "NHWC", "NCHW":
        began = data.Images.of(*features, layout=layout).fingerprint()
        assert data.for_training(features, format_1_fingerprint=began).fingerprint() == began
