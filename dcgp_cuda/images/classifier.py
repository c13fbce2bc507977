"""A model together with all that it needs to take raw pixels and give the user's own labels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data import Split, Streamed
from ..errors import InputError, notify
from ..limits import require_range
from ..models import metrics
from ..models.convolutional import PREDICTION_SAMPLES, DeepConvGP, Prediction
from ..models.layers import OUTPUT_VARIANCE
from ..training.optimiser import Pace
from ..training.settings import DEFAULT_STEPS
from ..training.trainable import Columns, Learner, Progress
from . import initialise
from .architecture import Architecture
from .intake import Intake
from .preprocessing import Standardise, augment
from .settings import Settings

_BATCH_PIXELS = 1 << 21  # in one prediction batch, over all its draws
_MOST_ROWS = 2048  # and images times draws
_START_PIXELS = 1 << 25  # in the images that a model starts from


class Classifier(Learner):
    kind = "classifier"
    model: DeepConvGP

    def __init__(
        self,
        model: DeepConvGP,
        standardise: Standardise,
        architecture: Architecture,
        intake: Intake,
        classes: Sequence[Any],
    ) -> None:
        super().__init__()
        self.model, self.standardise = model, standardise
        self.architecture, self.intake = architecture, intake
        model.likelihood.classes = list(classes)

    @property
    def classes(self) -> list[Any]:
        """The label of each column of the probabilities."""
        return self.model.likelihood.classes

    @property
    def image_shape(self) -> tuple[int, int, int]:
        return self.intake.shape

    @classmethod
    def from_data(
        cls, data: Split | Streamed, settings: Settings, grow_from: "Classifier | None" = None
    ) -> "Classifier":
        """Start from the data, apart from the hidden layers that `grow_from` has."""
        settings = settings.suited_to(data)
        architecture, seed = settings.architecture, settings.seed
        classes = np.unique(data.require_labels()).tolist()
        if len(classes) < 2:
            raise InputError(f"training needs at least two classes; {data.name} has {classes}")
        intake = Intake.of(data, resizes=bool(settings.image_size))
        count = min(initialise.IMAGES, math.ceil(_START_PIXELS / math.prod(data.shape)))
        rows = np.random.default_rng(seed).permutation(len(data))[:count]
        sample = torch.from_numpy(data[rows].images)
        standardise = Standardise(data.shape[0], settings.whiten)
        if grow_from is None:
            standardise.fit(sample)
        else:
            grow_from._check_can_grow(architecture, data.shape, settings.whiten)
            standardise.load_state_dict(grow_from.standardise.state_dict())
            intake.inherit(grow_from.intake, data)
        trained = grow_from.model.layers[:-1] if grow_from else []
        model = initialise.from_data(
            standardise(sample), len(classes), architecture, seed, trained, settings.kl_weight
        )
        model.mirror = settings.flip
        return cls(model, standardise, architecture, intake, classes)

    def _check_can_grow(
        self, other: Architecture, shape: tuple[int, int, int], whiten: bool
    ) -> None:
        def hidden_layers(architecture: Architecture, shape: tuple[int, int, int]) -> list[Any]:
            kind = architecture.covariance, architecture.mean, bool(architecture.normalise)
            return [(*plan, *kind) for plan in architecture.plan(shape, 2)[:-1]]

        old, new = hidden_layers(self.architecture, self.image_shape), hidden_layers(other, shape)
        if not old:
            raise InputError("the model to grow from has no hidden layer to pass on")
        if new[: len(old)] != old or whiten != (self.standardise.zca is not None):
            raise InputError(
                "a grown model must begin with the same hidden layers, images and whitening; the "
                f"trained one has {self.architecture} on images of {self.image_shape}"
            )

    def objective(self, x: Tensor, y: Tensor, num_data: int, settings: Settings) -> Tensor:
        x = self.standardise(augment(x, settings.flip, settings.shift))
        return self.model.elbo(x, y, num_data, settings.samples, settings.kl_weight)

    def pace(self, name: str, settings: Settings) -> Pace:
        # Where a layer's σ² starts smaller, its means must be larger; see `initialise.from_data`.
        hidden_mean = "hidden" in name and name.endswith("q_mu")
        scale = settings.kl_weight**-0.5 if hidden_mean else 1.0
        if name == "model.output.q_mu":
            variance = initialise.output_variance(self.architecture, settings.kl_weight)
            scale = (OUTPUT_VARIANCE / variance) ** 0.5
        if settings.optimiser == "adam":
            return Pace(scale)
        scale *= 0.4 if hidden_mean else 3 if name.endswith("q_mu") else 1
        return Pace(scale, warm_up=0.05, muon=hidden_mean or name.endswith(".z"), beta2=0.99)

    def encode(self, data: Split | Streamed) -> Tensor:
        return self.model.likelihood.targets(data.named(self.classes).require_labels())

    def description(self) -> dict[str, Any]:
        return self.intake.description() | {
            "architecture": asdict(self.architecture),
            "classes": self.classes,
            "mirror": self.model.mirror,
            "temperature": self.model.temperature,
        }

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        architecture, classes = Architecture(**description["architecture"]), description["classes"]
        intake = Intake.described(description)
        grid = architecture.plan(intake.shape, len(classes))[-1].grid
        if tensors["model.output.raw_w"].shape != grid:  # before a false size takes memory
            raise InputError(f"its tensors do not fit images of {intake.shape}")
        model = initialise.build(architecture, intake.shape, len(classes))
        model.mirror = bool(description.get("mirror"))
        model.temperature = float(description.get("temperature", 1))
        standardise = Standardise(intake.shape[0], whiten="standardise.zca" in tensors)
        return cls(model, standardise, architecture, intake, classes)

    def settings_from(self, stored: dict[str, Any]) -> Settings:
        of_format_1 = {"optimiser": "adam", "normalise": False, "steps": DEFAULT_STEPS}
        return Settings().updated(**stored).filled_from(asdict(self.architecture) | of_format_1)

    def test_part(self, source: str | Path) -> Split | Streamed:
        return self.intake.test_part(source).named(self.classes)

    def inputs(self, images: Any, batch_size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Raw images as batches for the model, on its device."""
        for batch in self.intake.batches(images, batch_size, layout):
            yield self.standardise(batch.to(self.standardise.mean.device))

    def predict(
        self, images: Any, samples: int = PREDICTION_SAMPLES, layout: str | None = None
    ) -> Prediction:
        """From raw pixels of one image or many, a Pillow image, one path or many, or a Dataset.

        Results are on the CPU. Give `layout`, "NCHW" or "NHWC", if the shape does not tell.
        """
        require_range("samples", samples, 1)
        rows = min(_MOST_ROWS, _BATCH_PIXELS // math.prod(self.image_shape))
        batches = self.inputs(images, max(1, rows // samples), layout)
        return Prediction(*(part.cpu() for part in self.model.predict(batches, samples)))

    def scores(
        self,
        data: Split | Streamed,
        samples: int | None = None,
        *,
        ood: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """What `dcgp evaluate` reports."""
        likelihood, samples = self.model.likelihood, samples or PREDICTION_SAMPLES
        if seen := self.intake.seen(data):
            notify(
                f"The model was trained or validated on {seen:,} of these {len(data):,} images, "
                "so its scores on those are no test"
            )
        y, prediction = self.encode(data), self.predict(data, samples)
        found = likelihood.scores(likelihood.outcomes(prediction, y), y)
        if ood is not None:
            found["auroc"] = metrics.auroc(prediction.entropy, self.predict(ood, samples).entropy)
        return found

    def tabulate(
        self, sources: Sequence[str], samples: int | None = None, progress: Progress | None = None
    ) -> Columns:
        parts = [self.intake.unlabelled(source) for source in sources]
        notify(*(note for part in parts for note in part.notes))
        names = [
            f"{source}:{index}" if part.names is None else str(part.names[index])
            for source, part in zip(sources, parts, strict=True)
            for index in range(len(part))
        ]
        indexed = len(parts) == 1 and parts[0].names is None
        each = (self.predict(part, samples or PREDICTION_SAMPLES) for part in parts)
        probs, entropy, _ = map(torch.cat, zip(*each, strict=True))
        return [
            ("index", range(len(names))) if indexed else ("name", names),
            ("label", [self.classes[index] for index in probs.argmax(1).tolist()]),
            *zip((f"p_{label}" for label in self.classes), probs.T.float().numpy(), strict=True),
            ("entropy", entropy.float().numpy()),
        ]
