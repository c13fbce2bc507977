"""The model file."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from dcgp_cuda import Classifier, Regressor, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError
from dcgp_cuda.runs import storage
from dcgp_cuda.runs.folder import RunFolder
from tests.helpers import small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
IMAGES, LABELS = stripes(shape=(3, 9, 8))
FORMAT_1 = Path(__file__).parents[1] / "stored" / "v1"


def rewrite(path, change):
    with safetensors.safe_open(path, "pt") as file:
        description = json.loads(file.metadata()["dcgp_cuda"])
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(description, tensors)
    safetensors.torch.save_file(tensors, path, {"dcgp_cuda": json.dumps(description)})


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "covariance": "full",
            "likelihood": "robust-max",
            "whiten": True,
            "mean": "linear",
            "positions": True,
        },
    ],
)
def test_the_model_file_alone_predicts_on_any_device(tmp_path, device, changes):
    classifier = train(Images.of(IMAGES, LABELS), tmp_path / "run", small(**changes), device="cpu")
    shutil.move(tmp_path / "run" / storage.MODEL_FILE, tmp_path)
    shutil.rmtree(tmp_path / "run")
    found = load(tmp_path, device).predict(IMAGES)
    torch.testing.assert_close(found, classifier.predict(IMAGES), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "cannot read"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "cannot read"),
        (lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path), "not a dcgp_cuda"),
        (lambda path: rewrite(path, lambda d, _: d.update(format_version=99)), "version 99"),
        (lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)), "checksum"),
        (lambda path: rewrite(path, lambda d, _: d["classes"].reverse()), "checksum"),
        (lambda path: rewrite(path, lambda _, t: t["model.output.z"].mul_(1.001)), "checksum"),
        (lambda path: path.unlink(), "no model"),
    ],
)
def test_a_bad_model_file_is_named(tmp_path, damage, cause):
    train(Images.of(IMAGES, LABELS), tmp_path, small(steps=1, layers="3:1,3:1"))
    damage(tmp_path / storage.MODEL_FILE)
    with pytest.raises(InputError, match=cause) as error:
        load(tmp_path)
    assert storage.MODEL_FILE in str(error.value)


def test_a_later_format_needs_its_checksum(tmp_path):
    load(FORMAT_1).save(path := tmp_path / storage.MODEL_FILE)
    assert load(path).classes == ["a", "b", "c"]
    rewrite(path, lambda d, _: d.pop("checksum"))
    with pytest.raises(InputError, match="damaged: it lacks 'checksum'"):
        load(path)


@pytest.mark.parametrize(
    ("folder", "change"),
    [
        ("", lambda _, t: t.pop("model.output.z")),
        ("", lambda _, t: t["model.output.q_mu"][0, 0].fill_(torch.nan)),
        ("", lambda _, t: t["standardise.std"].zero_()),
        ("", lambda _, t: t.update({"model.output.z": t["model.output.z"].int()})),
        ("", lambda _, t: t.pop("training.count")),
        ("", lambda _, t: t["training.adam.second.model.output.z"].fill_(-1)),
        ("", lambda d, _: d.update(image_shape=[3, 10**6, 10**6])),
        ("", lambda d, _: d.update(image_shape=[8, 9])),
        ("", lambda d, _: d["architecture"].update(layers=3)),
        ("", lambda d, _: d.update(architecture=None)),
        ("", lambda d, _: d.update(classes="abc")),
        ("", lambda d, _: d.update(classes=["a", "a", "b"])),
        ("", lambda d, _: d.update(pixel_range=["0", "255", True])),
        ("", lambda d, _: d["training"].update(seconds="3")),
        ("", lambda d, _: d["training"].pop("data")),
        ("", lambda d, _: d["training"]["settings"].update(batch_size=2.5)),
        ("", lambda d, _: d["training"]["settings"].update(colour="red")),
        ("deep", lambda d, _: d.update(inputs="ab")),
        ("deep", lambda d, _: d.update(sides=-1)),
        ("deep", lambda d, _: d["shape"].update(layers="3")),
        ("deep", lambda _, t: t["x_units.std"].zero_()),
    ],
)
def test_damage_is_found_without_a_checksum(tmp_path, folder, change):
    path = shutil.copy(FORMAT_1 / folder / "checkpoint.safetensors", tmp_path)
    rewrite(path, change)
    with pytest.raises(InputError, match="damaged"):
        load(path)
    with pytest.raises(InputError, match="damaged"):
        RunFolder(tmp_path).stored_settings(Regressor if folder else Classifier)
