"""What `update` needs of the images that a model has met. It is kept apart from the model."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from ..data import Images
from ..errors import InputError
from ..models.novelty_features import observe_once
from ..models.projection import Projection
from ..runs import storage

if TYPE_CHECKING:
    from .model import ImageModel

_VERSION = 1


class Rows(NamedTuple):
    """A few hundred numbers for each of N images, on the CPU."""

    a: Tensor  # (N, M): as in `Projection`
    residual: Tensor  # (N,)
    early: Tensor  # (N, D): as in the novelty score's `Features`
    late: Tensor  # (N, D')
    y: Tensor  # (N,) or (N, names): the encoded labels
    weight: Tensor  # (N,): how many images each stands for

    @classmethod
    @torch.no_grad()
    def of(cls, predictor: ImageModel, images: Images, y: Tensor, weight: Tensor) -> Self:
        """Send images through a finished model, in the pass that its novelty score reads."""
        model, whiteners, parts = predictor.model, predictor.model.whiteners(), []
        assert model.novelty is not None
        samples, pretrained = int(model.novelty.samples), model.novelty.is_pretrained
        for x in predictor.inputs(images, predictor.batch_size(1)):
            inputs = [x]
            features = observe_once(model, x, whiteners, samples, pretrained, inputs.append)[2]
            projection = Projection.of(model.output, inputs[-1], whiteners[-1])
            parts.append([t.float().cpu() for t in (*projection, features.early, features.late)])
        a, residual, early, late = map(torch.cat, zip(*parts, strict=True))
        return cls(a, residual, early, late, y, weight.double())

    @property
    def projection(self) -> Projection:
        """What the last layer sees of the images, in float64."""
        return Projection(self.a.double(), self.residual.double())

    def select(self, rows: Tensor | slice) -> Self:
        """Give some of the images."""
        return type(self)(*(column[rows] for column in self))

    def followed_by(self, other: Self) -> Self:
        """Give these images, and then the others."""
        return type(self)(*map(torch.cat, zip(self, other, strict=True)))


def fingerprint(predictor: ImageModel) -> str:
    """Hash what a memory depends on: the classes, the preprocessing and the layers."""
    tensors = dict(predictor.model.named_parameters()) | predictor.standardise.state_dict()
    return storage.checksum({"classes": predictor.classes}, tensors)


@dataclass(frozen=True)
class Memory:
    """What a model's last layer, calibration and novelty score were fitted to.

    Attributes:
        model: The `fingerprint` of that model.
        trained: Training images.
        checked: The images that calibrated it. Those that were held out of training come first.
        raw: Their raw predictions, each by a model that had not seen the image.
        held_out: How many of them were held out.
        balancing: The calibration's bias before it was fitted, which undoes repeated classes.
        added: How many of the last classes were added by updates.
    """

    model: str
    trained: Rows
    checked: Rows
    raw: list[Tensor]
    held_out: int
    balancing: Tensor
    added: int = 0

    def write(self, path: Path) -> None:
        """Write it as one safetensors file."""
        tensors = {f"raw.{index}": tensor for index, tensor in enumerate(self.raw)}
        for part, rows in ("trained", self.trained), ("checked", self.checked):
            tensors |= {f"{part}.{name}": t.clone() for name, t in rows._asdict().items()}
        counts = {"held_out": self.held_out, "added": self.added}
        description = {"memory_version": _VERSION, "model": self.model} | counts
        storage.write_tensors(path, description, tensors | {"balancing": self.balancing})

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read what `write` wrote."""
        text, tensors = storage.contents(path)
        with storage.as_damage(path):
            description = json.loads(text)
            storage.require_sound(description, tensors)
            version = description["memory_version"]
        if version != _VERSION:
            raise InputError(f"{path} is from a later release; upgrade dcgp_cuda")
        with storage.as_damage(path):
            trained, checked = (
                Rows(*(tensors[f"{part}.{name}"] for name in Rows._fields))
                for part in ("trained", "checked")
            )
            raw = [tensors[name] for name in sorted(tensors) if name.startswith("raw.")]
            model, held_out, added = (description[key] for key in ("model", "held_out", "added"))
            return cls(model, trained, checked, raw, held_out, tensors["balancing"], added)


def recall(predictor: ImageModel) -> Memory:
    """Give a model's memory, from its file if need be, or say why there is none to use."""
    memory = predictor.memory
    if isinstance(memory, Path):
        memory = Memory.read(memory) if memory.exists() else None
    if memory is None:
        raise InputError(
            f"this model cannot be updated without {storage.MEMORY_FILE}, which training writes "
            f"beside {storage.MODEL_FILE} as it ends. Open the whole run folder. If that lacks the "
            "file, --resume the run on its data to write it, or train with --start-from."
        )
    if memory.model != fingerprint(predictor):
        raise InputError(
            f"this model cannot be updated: its {storage.MEMORY_FILE} is of another model, or the "
            "model has been changed since it was trained"
        )
    return memory
