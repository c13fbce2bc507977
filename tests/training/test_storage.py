"""The model file."""

import json
import pickle
import shutil

import pytest
import safetensors.torch
import torch

from dcgp_cuda import load, train
from dcgp_cuda.data import Split
from dcgp_cuda.errors import InputError
from dcgp_cuda.training import storage
from tests.helpers import small, stripes

IMAGES, LABELS = stripes(shape=(3, 9, 8))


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
    classifier = train(Split.of(IMAGES, LABELS), tmp_path / "run", small(**changes), device="cpu")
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
        (lambda path: rewrite(path, lambda _, t: t.pop("model.output.z")), "model.output.z"),
        (
            lambda path: rewrite(path, lambda d, _: d.update(image_shape=[3, 10**6, 10**6])),
            "cannot read",
        ),
        (lambda path: path.unlink(), "no model"),
    ],
)
def test_a_bad_model_file_is_named(tmp_path, damage, cause):
    train(Split.of(IMAGES, LABELS), tmp_path, small(steps=1, layers="3:1,3:1"))
    damage(tmp_path / storage.MODEL_FILE)
    with pytest.raises(InputError, match=cause) as error:
        load(tmp_path)
    assert storage.MODEL_FILE in str(error.value)
