"""A model of images as one ONNX file. It needs the `onnx` extra."""

import copy
import json
from importlib.metadata import version
from inspect import isfunction
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from .. import ops, reference
from ..errors import BackendError, InputError
from ..images.learner import ImageModel
from ..limits import require_range
from ..models.convolutional import PREDICTION_SAMPLES
from ..training import storage
from .tracing import batched_onnx

_PRODUCER = "dcgp_cuda"


def _on_the_twins() -> Any:
    """Within this, every thread's `ops.NAME` is `reference.NAME`."""
    twins = vars(reference).items()
    own: dict[str, Any] = {k: v for k, v in twins if k in vars(ops) and isfunction(v)}
    return mock.patch.multiple(ops, **own)


def _is_own(path: Path) -> bool:
    try:
        return onnx.load_from_string(path.read_bytes()).producer_name == _PRODUCER
    except DecodeError:
        return False


def _check_results(content: bytes, learner: ImageModel, samples: int) -> None:
    """Catches a faulty conversion. Noise is unfamiliar and gets flat probabilities, so the
    tolerance follows their spread."""
    pixels = learner.input_spec.pixel_range
    noise = torch.rand(4, *learner.image_shape, generator=torch.Generator().manual_seed(0))
    images = pixels.low + (pixels.high - pixels.low) * noise
    expected = learner.model.predict(learner.standardise(images), samples)
    results = onnxruntime.InferenceSession(content).run(None, {"images": images.numpy()})
    for name, found in zip(learner.model.likelihood.exported, results, strict=True):
        truth = getattr(expected, name).numpy()
        if not np.allclose(found, truth, 1e-4, 1e-6 + 0.02 * np.ptp(truth)):
            raise BackendError(
                f"in onnxruntime {onnxruntime.__version__}, the exported model is off by "
                f"{abs(found - truth).max():.2g} in {name}, so nothing was written. "
                "Try another version of onnxruntime."
            )


def save_onnx(learner: ImageModel, path: str | Path, samples: int = PREDICTION_SAMPLES) -> None:
    """From `images`, raw pixels as (N, C, H, W) in float32, to what `predict` gives for them."""
    if not isinstance(learner, ImageModel):
        raise InputError("only models of images or signals can be exported; this one is of a table")
    require_range("samples", samples, 1)
    storage.check_destination(path := Path(path), ".onnx", "a model that dcgp exported", _is_own)
    learner = copy.deepcopy(learner).cpu()
    model, outputs = learner.model, learner.model.likelihood.exported
    with torch.no_grad():
        whiteners = model.whiteners()

    def of_one(image: Tensor) -> list[Tensor]:
        found, _ = model.predicted(learner.standardise(image[None]), samples, whiteners)
        return [getattr(found, name)[0] for name in outputs]

    with _on_the_twins():
        exported = batched_onnx(of_one, torch.zeros(learner.image_shape), "images", outputs)
    pixels = learner.input_spec.pixel_range
    facts = {"names": learner.classes, "pixel_range": [pixels.low, pixels.high]}
    onnx.helper.set_model_props(exported, {key: json.dumps(each) for key, each in facts.items()})
    exported.producer_name, exported.producer_version = _PRODUCER, version("dcgp_cuda")
    _check_results(content := exported.SerializeToString(), learner, samples)
    storage.write_atomically(path, content)
