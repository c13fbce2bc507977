"""A model of images as one ONNX file. It needs the `onnx` extra."""

import copy
import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from torch import Tensor

from ..errors import BackendError, InputError
from ..images.model import ImageModel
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


def _outputs(
    predictor: ImageModel, images: Tensor, samples: int, whiteners: list[Tensor], novelty: bool
) -> dict[str, Tensor]:
    """Give the file's outputs for raw images, by name."""
    x = predictor.standardise(images)
    prediction = predictor.present(predictor.raw_batch(x, samples, whiteners, novelty), samples)
    flags = () if prediction.novelty is None else ("novelty", "unfamiliar")
    return {name: getattr(prediction, name) for name in (*predictor.task.exported, *flags)}


def _noise(predictor: ImageModel) -> Tensor:
    """A few random images, on the scale of the model's pixels."""
    pixels = predictor.input_spec.pixel_range
    noise = torch.rand(4, *predictor.image_shape, generator=torch.Generator().manual_seed(0))
    return pixels.low + (pixels.high - pixels.low) * noise


def _check_results(content: bytes, images: Tensor, expected: dict[str, Tensor]) -> None:
    """Refuse a faulty conversion.

    Noise is unfamiliar and gets flat probabilities, so the tolerance follows their spread.
    """
    # Rounding may tip a flag over, so it is checked through its score.
    names = [name for name in expected if name != "unfamiliar"]
    results = onnxruntime.InferenceSession(content).run(names, {"images": images.numpy()})
    for name, found in zip(names, results, strict=True):
        truth = expected[name].numpy()
        if not np.allclose(found, truth, 1e-4, 1e-6 + 0.02 * np.ptp(truth)):
            raise BackendError(
                f"in onnxruntime {onnxruntime.__version__}, the exported model is off by "
                f"{abs(found - truth).max():.2g} in {name}, so nothing was written. "
                "Try another version of onnxruntime."
            )


@torch.no_grad()
def save_onnx(
    predictor: Predictor,
    path: str | Path,
    samples: int | None = None,
    *,
    novelty: bool = True,
) -> None:
    """Write a model of images or signals as an ONNX file, which runs without this package.

    The file's input is `images`: raw pixels in float32, (N, C, H, W) at the model's size. Its
    outputs are what `predict` gives: `probs`, (N, classes), or `mean` and `variance`, (N, targets).
    Then come `novelty` and `unfamiliar`, both (N,), if it has the novelty score.

    Args:
        predictor: What `train` or `load` gave.
        path: The .onnx file to write. It replaces only a file that this function wrote.
        samples: How many seeded samples go through the hidden layers, as in `predict`.
        novelty: Whether to include the novelty score, if the model has one. Without it, the file
            predicts as `predict(images, novelty=False)` does.

    Raises:
        InputError: The model is of a table or on a backbone, or the path is taken.
        BackendError: onnxruntime does not reproduce the model's results. Nothing is written.
    """
    if not isinstance(predictor, ImageModel):
        raise InputError("only models of images or signals can be exported; this one is of a table")
    if predictor.backbone:
        raise InputError(
            "a model on a backbone cannot be exported as ONNX. Its model.safetensors is whole, and "
            "needs only this package with the pretrained extra."
        )
    samples = predictor.samples_or_own(samples)
    storage.check_destination(path := Path(path), ".onnx", "a model that dcgp exported", _is_own)
    model = copy.deepcopy(predictor).cpu().eval()
    images, whiteners = _noise(model), model.model.whiteners()
    expected = _outputs(model, images, samples, whiteners, novelty)
    unfuse(model)

    def of_one(image: Tensor) -> list[Tensor]:
        outputs = _outputs(model, image[None], samples, whiteners, novelty)
        return [output[0] for output in outputs.values()]

    exported = batched_onnx(of_one, images[0].clone(), "images", list(expected))
    pixels = model.input_spec.pixel_range
    facts = {"names": model.classes, "pixel_range": [pixels.low, pixels.high]}
    onnx.helper.set_model_props(exported, {key: json.dumps(each) for key, each in facts.items()})
    exported.producer_name, exported.producer_version = _PRODUCER, version("dcgp_cuda")
    _check_results(content := exported.SerializeToString(), images, expected)
    storage.write_atomically(path, content)
