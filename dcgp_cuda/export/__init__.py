"""A model of images as one ONNX file. It needs the `onnx` extra."""

import copy
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from ..errors import BackendError, InputError
from ..images.model import ImageModel
from ..limits import require_range
from ..models.convolutional import PREDICTION_SAMPLES
from ..modules import unfuse
from ..runs import storage
from ..runs.predictor import Predictor
from .tracing import batched_onnx

_PRODUCER = "dcgp_cuda"


def _is_own(path: Path) -> bool:
    try:
        return onnx.load_from_string(path.read_bytes()).producer_name == _PRODUCER
    except DecodeError:
        return False


def _predict(predictor: ImageModel, images: Tensor, samples: int, whiteners: list[Tensor]) -> Any:
    x = predictor.standardise(images)
    return predictor.present(predictor.raw_batch(x, samples, whiteners, novelty=True))


@torch.no_grad()
def _check_results(content: bytes, predictor: ImageModel, samples: int) -> None:
    """Catches a faulty conversion. Noise is unfamiliar and gets flat probabilities, so the
    tolerance follows their spread."""
    pixels = predictor.input_spec.pixel_range
    noise = torch.rand(4, *predictor.image_shape, generator=torch.Generator().manual_seed(0))
    images = pixels.low + (pixels.high - pixels.low) * noise
    expected = _predict(predictor, images, samples, predictor.model.whiteners())
    results = onnxruntime.InferenceSession(content).run(None, {"images": images.numpy()})
    for name, found in zip(predictor.task.exported, results, strict=True):
        truth = getattr(expected, name).numpy()
        if not np.allclose(found, truth, 1e-4, 1e-6 + 0.02 * np.ptp(truth)):
            raise BackendError(
                f"in onnxruntime {onnxruntime.__version__}, the exported model is off by "
                f"{abs(found - truth).max():.2g} in {name}, so nothing was written. "
                "Try another version of onnxruntime."
            )


def save_onnx(predictor: Predictor, path: str | Path, samples: int = PREDICTION_SAMPLES) -> None:
    """From `images`, raw pixels as (N, C, H, W) in float32, to what `predict` gives for them."""
    if not isinstance(predictor, ImageModel):
        raise InputError("only models of images or signals can be exported; this one is of a table")
    require_range("samples", samples, 1)
    storage.check_destination(path := Path(path), ".onnx", "a model that dcgp exported", _is_own)
    predictor = copy.deepcopy(predictor).cpu()
    model, outputs = predictor.model, predictor.task.exported
    with torch.no_grad():
        whiteners = model.whiteners()

    def of_one(image: Tensor) -> list[Tensor]:
        prediction = _predict(unfused, image[None], samples, whiteners)
        return [getattr(prediction, name)[0] for name in outputs]

    unfused = unfuse(copy.deepcopy(predictor))
    exported = batched_onnx(of_one, torch.zeros(predictor.image_shape), "images", outputs)
    pixels = predictor.input_spec.pixel_range
    facts = {"names": predictor.classes, "pixel_range": [pixels.low, pixels.high]}
    onnx.helper.set_model_props(exported, {key: json.dumps(each) for key, each in facts.items()})
    exported.producer_name, exported.producer_version = _PRODUCER, version("dcgp_cuda")
    _check_results(content := exported.SerializeToString(), predictor, samples)
    storage.write_atomically(path, content)
