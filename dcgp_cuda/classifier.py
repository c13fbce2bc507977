"""A model together with all that it needs to take raw pixels and give the user's own labels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import initialise
from .architecture import Architecture, require_range
from .data import Split, as_images
from .errors import InputError
from .models import PREDICTION_SAMPLES, DeepConvGP, Prediction
from .pixels import PixelRange, Standardise
from .settings import Settings

_BATCH_PIXELS = 1 << 21  # in one prediction batch, over all its draws
_MOST_ROWS = 2048  # and images times draws


class Classifier(nn.Module):
    """`classes[i]` is the label of column i of the probabilities."""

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

    @classmethod
    def from_data(
        cls, data: Split, settings: Settings, grow_from: "Classifier | None" = None
    ) -> "Classifier":
        """Start from the data, apart from the hidden layers that `grow_from` has."""
        architecture, seed = settings.architecture, settings.seed
        classes = np.unique(data.require_labels()).tolist()
        if len(classes) < 2:
            raise InputError(f"training needs at least two classes; {data.name} has {classes}")
        pixel_range = PixelRange.of(data.images)
        if pixel_range.low == pixel_range.high:
            raise InputError(f"every pixel in {data.name} is {pixel_range.low:g}")
        rows = np.random.default_rng(seed).permutation(len(data))[: initialise.IMAGES]
        sample = torch.from_numpy(data.images[rows])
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
        return cls(model, standardise, architecture, data.shape, pixel_range, classes)

    def _check_can_grow(self, data: Split, settings: Settings, classes: int) -> None:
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
        if self.pixel_range.factor_for(data.images) != 1:
            raise InputError("the model to grow from was trained on 0–1 floats, not on bytes")

    def class_indices(self, data: Split) -> Tensor:
        found, inverse = np.unique(data.require_labels(), return_inverse=True)
        if unknown := [label for label in found.tolist() if label not in self.classes]:
            raise InputError(
                f"{data.name} has the label {unknown[0]!r}, which the model was not trained on; "
                f"it knows {self.classes}"
            )
        return torch.tensor([self.classes.index(label) for label in found.tolist()])[inverse]

    def inputs(self, images: Any, batch_size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Raw images as batches for the model, on its device."""
        array = as_images(images, self.image_shape, layout)
        factor = self.pixel_range.factor_for(array)
        for start in range(0, max(len(array), 1), batch_size):
            batch = torch.tensor(array[start : start + batch_size]).to(self.standardise.mean)
            yield self.standardise(batch * factor)

    def predict(
        self, images: Any, samples: int = PREDICTION_SAMPLES, layout: str | None = None
    ) -> Prediction:
        """From an array or tensor of raw pixels: one image or many. Results are on the CPU.

        `layout`, "NCHW" or "NHWC", is needed only if the shape does not tell.
        """
        require_range("samples", samples, 1)
        rows = min(_MOST_ROWS, _BATCH_PIXELS // math.prod(self.image_shape))
        batches = self.inputs(images, max(1, rows // samples), layout)
        return Prediction(*(part.cpu() for part in self.model.predict(batches, samples)))
