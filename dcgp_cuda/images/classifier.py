"""A model together with all that it needs to take raw pixels and give the user's own labels."""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..data import Split, Streamed, datasets, sources
from ..data.scale import ALL_BYTES, PixelRange
from ..data.streams import Form
from ..errors import InputError
from ..limits import require_range
from ..models.convolutional import PREDICTION_SAMPLES, DeepConvGP, Prediction
from ..models.layers import PatchGP
from ..training.trainable import Learner, Pace
from . import initialise
from .architecture import Architecture, default_layers
from .preprocessing import Standardise, augment
from .settings import Settings

_BATCH_PIXELS = 1 << 21  # in one prediction batch, over all its draws
_MOST_ROWS = 2048  # and images times draws
_START_PIXELS = 1 << 25  # in the images that a model starts from


class Classifier(Learner):
    """`classes[i]` is the label of column i of the probabilities."""

    kind = "classifier"

    def __init__(
        self,
        model: DeepConvGP,
        standardise: Standardise,
        architecture: Architecture,
        image_shape: tuple[int, int, int],
        pixel_range: PixelRange,
        classes: Sequence[Any],
    ) -> None:
        super().__init__()
        self.model, self.standardise = model, standardise
        self.architecture, self.image_shape = architecture, image_shape
        self.pixel_range, self.classes = pixel_range, list(classes)
        self.resizes = False  # whether arrays of another size are resized, or refused
        self.trained_on = np.empty(0, "<i8")  # the marks of picture files

    @classmethod
    def from_data(
        cls, data: Split | Streamed, settings: Settings, grow_from: "Classifier | None" = None
    ) -> "Classifier":
        """Start from the data, apart from the hidden layers that `grow_from` has."""
        architecture, seed = settings.architecture, settings.seed
        classes = np.unique(data.require_labels()).tolist()
        if len(classes) < 2:
            raise InputError(f"training needs at least two classes; {data.name} has {classes}")
        pixel_range = data.pixel_range
        if pixel_range.low == pixel_range.high:
            raise InputError(f"every pixel in {data.name} is {pixel_range.low:g}")
        count = min(initialise.IMAGES, math.ceil(_START_PIXELS / math.prod(data.shape)))
        rows = np.random.default_rng(seed).permutation(len(data))[:count]
        sample = torch.from_numpy(data[rows].images)
        standardise = Standardise(data.shape[0], settings.whiten)
        if grow_from is None:
            standardise.fit(sample)
        else:
            grow_from._check_can_grow(data, settings, len(classes))
            standardise.load_state_dict(grow_from.standardise.state_dict())
        trained = grow_from.model.layers[:-1] if grow_from else []
        model = initialise.from_data(
            standardise(sample), len(classes), architecture, seed, trained, settings.kl_weight
        )
        classifier = cls(model, standardise, architecture, data.shape, pixel_range, classes)
        classifier.resizes = bool(settings.image_size)
        if data.marks is not None:  # picture files have one scale, however dark these were
            classifier.resizes, classifier.pixel_range = True, ALL_BYTES
        if grow_from is not None:
            classifier.trained_on = grow_from.trained_on
        return classifier

    def remember(self, data: Split | Streamed) -> None:
        """Keep these pictures out of `test_part`."""
        if data.marks is not None:
            self.trained_on = np.union1d(self.trained_on, data.marks)

    def _check_can_grow(self, data: Split | Streamed, settings: Settings, classes: int) -> None:
        def hidden_layers(architecture: Architecture, shape: tuple[int, int, int]) -> list[Any]:
            kind = architecture.channels, architecture.covariance, architecture.mean
            return [(*plan, *kind) for plan in architecture.plan(shape, classes)[:-1]]

        old = hidden_layers(self.architecture, self.image_shape)
        new = hidden_layers(settings.architecture, data.shape)
        if not old:
            raise InputError("the model to grow from has no hidden layer to pass on")
        if new[: len(old)] != old or settings.whiten != (self.standardise.zca is not None):
            raise InputError(
                "a grown model must begin with the same hidden layers, images and whitening; the "
                f"trained one has {self.architecture} on images of {self.image_shape}"
            )
        if self.pixel_range.factor_for(data[: initialise.IMAGES].images) != 1:
            raise InputError("the model to grow from was trained on 0–1 floats, not on bytes")

    def objective(self, x: Tensor, y: Tensor, num_data: int, settings: Settings) -> Tensor:
        x = self.standardise(augment(x, settings.flip, settings.shift))
        return self.model.elbo(x, y, num_data, settings.samples, settings.kl_weight)

    def pace(self, name: str, settings: Settings) -> Pace:
        # Tempered, the hidden means are that much larger; see `initialise.from_data`.
        return Pace(settings.kl_weight**-0.5) if "hidden" in name and "q_mu" in name else Pace()

    def encode(self, data: Split | Streamed) -> Tensor:
        """Class indices. Labels are compared as text, so a folder named 7 is the class 7."""
        found, inverse = np.unique(data.require_labels(), return_inverse=True)
        indices = {str(label): index for index, label in enumerate(self.classes)}
        if unknown := [label for label in found.tolist() if str(label) not in indices]:
            raise InputError(
                f"{data.name} has the label {unknown[0]!r}, which the model was not trained on; "
                f"it knows {self.classes}"
            )
        return torch.tensor([indices[str(label)] for label in found.tolist()])[inverse]

    def named_layers(self) -> dict[str, PatchGP]:
        return {f"layer {depth}": layer for depth, layer in enumerate(self.model.layers, 1)}

    def description(self) -> dict[str, Any]:
        layers = self.architecture.layers or default_layers(*self.image_shape[1:])
        return {
            "architecture": asdict(self.architecture) | {"layers": layers},
            "image_shape": self.image_shape,
            "pixel_range": astuple(self.pixel_range),
            "classes": self.classes,
            "resizes": self.resizes,
            "trained_on": base64.b64encode(self.trained_on.tobytes()).decode(),
        }

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        architecture = Architecture(**description["architecture"])
        shape, classes = tuple(description["image_shape"]), description["classes"]
        grid = architecture.plan(shape, len(classes))[-1].grid
        if tensors["model.output.raw_w"].shape != grid:  # before a false size takes memory
            raise InputError(f"its tensors do not fit images of {shape}")
        classifier = cls(
            initialise.build(architecture, shape, len(classes)),
            Standardise(shape[0], whiten="standardise.zca" in tensors),
            architecture,
            shape,
            PixelRange(*description["pixel_range"]),
            classes,
        )
        classifier.resizes = description.get("resizes", False)
        marks = base64.b64decode(description.get("trained_on", ""))
        classifier.trained_on = np.frombuffer(marks, "<i8")
        return classifier

    @staticmethod
    def settings_from(stored: dict[str, Any]) -> Settings:
        return Settings().updated(**stored)

    def test_part(self, source: str | Path) -> Split | Streamed:
        """What to evaluate on. Of class folders without a test part, the pictures held out."""
        return sources.test_part(source, self.image_shape, self.resizes, self.trained_on)

    def unlabelled(self, source: str | Path) -> Split | Streamed:
        """What to predict: a picture, a folder of them, or DATA's test part."""
        return sources.unlabelled(source, self.image_shape, self.resizes)

    def _arrays(self, images: Any, layout: str | None) -> Iterable[np.ndarray]:
        form = Form(self.image_shape, self.resizes, layout)
        if isinstance(images, str | Path):
            images = self.unlabelled(images)
        if isinstance(images, Split):
            return [replace(form, layout="NCHW").images(images.images)]
        if isinstance(images, Streamed):
            return replace(images, form=replace(form, layout=images.form.layout)).chunks()
        if datasets.is_dataset(images):
            return datasets.chunks(images, form)
        return [form.pixels(images)[None] if isinstance(images, Image) else form.images(images)]

    def inputs(self, images: Any, batch_size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Raw images as batches for the model, on its device."""
        for array in self._arrays(images, layout):
            factor = self.pixel_range.factor_for(array)
            for start in range(0, max(len(array), 1), batch_size):
                batch = torch.tensor(array[start : start + batch_size]).to(self.standardise.mean)
                yield self.standardise(batch * factor)

    def predict(
        self, images: Any, samples: int = PREDICTION_SAMPLES, layout: str | None = None
    ) -> Prediction:
        """From raw pixels of one image or many, a Pillow image, a path or a Dataset.

        Results are on the CPU. Give `layout`, "NCHW" or "NHWC", if the shape does not tell.
        """
        require_range("samples", samples, 1)
        rows = min(_MOST_ROWS, _BATCH_PIXELS // math.prod(self.image_shape))
        batches = self.inputs(images, max(1, rows // samples), layout)
        return Prediction(*(part.cpu() for part in self.model.predict(batches, samples)))
