"""A model together with all that it needs to take raw pixels and answer in the user's own terms."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..data import Images
from ..data.arrays import Shape
from ..data.labels import column_names, columns_for
from ..errors import InputError, notify
from ..limits import require_range
from ..models import metrics
from ..models.convolutional import PREDICTION_SAMPLES, DeepConvGP
from ..models.novelty import Novelty
from ..models.output import OUTPUT_VARIANCE
from ..training.optimiser import ParameterGroup
from ..training.settings import DEFAULT_STEPS
from ..training.trainable import Columns, Learner, Progress
from . import initialise
from .architecture import Architecture
from .input_spec import InputSpec
from .preprocessing import Standardise
from .settings import Settings

_BATCH_VALUES = 1 << 23  # in the largest layer of a prediction
_HEAD_COPIES = 16  # float32 values that the last layer holds for each inducing patch or class
_START_PIXELS = 1 << 25  # in the images that a model starts from
_NOVELTY = "model.novelty."
_BY_NAME = "likelihood.", "output.q_mu", "output.log_q_diag", "output.raw_q_lower"
_FORMAT_1 = {  # what its runs did without saying so
    "optimiser": "adam",
    "normalise": False,
    "balance": False,
    "smoothing": 0.0,
    "precision": "float32",
    "mean_rate": 1.0,
    "steps": DEFAULT_STEPS,
}


def names_in(data: Images, architecture: Architecture) -> list[Any]:
    if architecture.likelihood == "gaussian":
        return column_names(data.columns)
    if data.numeric:
        return list(data.columns)
    if len(classes := np.unique(data.classes()).tolist()) < 2:
        raise InputError(f"training needs at least two classes; {data.name} has {classes}")
    return classes


class ImageModel(Learner):
    """Of images or signals. All that depends on the kind of target, it asks of its likelihood."""

    kind = "classifier"  # in files, whatever the likelihood
    model: DeepConvGP

    def __init__(
        self,
        model: DeepConvGP,
        standardise: Standardise,
        architecture: Architecture,
        input_spec: InputSpec,
        kl_weight: float | None = None,
    ) -> None:
        super().__init__()
        self.model, self.standardise = model, standardise
        self.architecture, self.input_spec, self.kl_weight = architecture, input_spec, kl_weight

    @property
    def classes(self) -> list[Any]:
        """The label of each column of the probabilities."""
        return self.model.likelihood.names

    targets = classes  # of a regression: the name of each column of its means

    @property
    def image_shape(self) -> Shape:
        return self.input_spec.shape

    def extra_repr(self) -> str:
        return f"image_shape={self.image_shape}, layers={self.architecture.layers!r}"

    @classmethod
    def from_data(
        cls, data: Images, settings: Settings, grow_from: "ImageModel | None" = None
    ) -> "ImageModel":
        """Start from the data, apart from the hidden layers that `grow_from` has."""
        settings = settings.suited_to(data)
        architecture, seed = settings.architecture, settings.seed
        names = names_in(data := settings.labelled(data), architecture)
        input_spec = InputSpec.of(data, settings)
        count = min(initialise.IMAGES, math.ceil(_START_PIXELS / math.prod(data.shape)))
        rows = np.random.default_rng(seed).permutation(len(data))[:count]
        sample = torch.from_numpy(data[rows].images)
        standardise = Standardise(data.shape[0], settings.whiten)
        if grow_from is None:
            standardise.fit(sample)
        else:
            grow_from._check_can_grow(architecture, data.shape, settings.whiten)
            standardise.load_state_dict(grow_from.standardise.state_dict())
            input_spec.inherit(grow_from.input_spec, data)
        trained = grow_from.model.layers[:-1] if grow_from else []
        model = initialise.from_data(
            standardise(sample), names, architecture, seed, trained, settings.kl_weight
        )
        model.mirror = settings.flip
        model.likelihood.start(data.require_labels())
        return cls(model, standardise, architecture, input_spec, settings.kl_weight)

    def continuing(self, settings: Settings) -> Settings:
        """With this model's own, for all that `continued` cannot change."""
        own = asdict(self.architecture) | {"whiten": self.standardise.zca is not None}
        del own["likelihood"], own["smoothing"]
        own["normalise"], asked, usual = bool(own["normalise"]), settings.flat(), Settings().flat()
        for name, value in own.items():
            if asked[name] not in (usual[name], value):
                raise InputError(
                    f"cannot start from that model with {name} = {asked[name]!r}: it has "
                    f"{value!r}. Leave the option out, or use --grow-from."
                )
        # The variances that it has learnt, and so the learning rates, suit its KL weight.
        return settings.updated(**own).filled_from({"kl_weight": self.kl_weight})

    @torch.no_grad()
    def continued(self, data: Images, settings: Settings) -> Self:
        """A copy for this data. It keeps the outputs whose names remain, and starts the others."""
        names = names_in(data, architecture := settings.architecture)
        input_spec = InputSpec.of(data, settings)
        input_spec.inherit(self.input_spec, data)
        model = initialise.build(architecture, data.shape, names)
        model.mirror = settings.flip
        model.likelihood.start(data.require_labels())
        kept = self.places_of(names, architecture)
        trained = self.model.state_dict()
        for key, tensor in model.state_dict().items():
            if not key.startswith(_BY_NAME):
                tensor.copy_(trained[key])
            elif kept:
                rows = trained[key].cpu().view(len(self.classes), -1)[[*kept.values()]]
                tensor.view(len(names), -1)[[*kept]] = rows.to(tensor)
        standardise = copy.deepcopy(self.standardise).cpu()
        return type(self)(model, standardise, architecture, input_spec, settings.kl_weight)

    def places_of(self, names: Sequence[Any], architecture: Architecture) -> dict[int, int]:
        """From each name that it knows, under such a likelihood, to its own place for it."""
        old, new = self.architecture.task, architecture.task
        if old is not new and (old.numeric or new.numeric):
            return {}
        own = {str(name): place for place, name in enumerate(self.classes)}
        return {place: own[str(name)] for place, name in enumerate(names) if str(name) in own}

    def _check_can_grow(self, other: Architecture, shape: Shape, whiten: bool) -> None:
        def hidden_layers(architecture: Architecture, shape: Shape) -> list[Any]:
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
        x = self.standardise(x, settings.flip, settings.shift, settings.cutout)
        with self.model.rounding(settings.precision == "bfloat16"):
            return self.model.elbo_per_datum(x, y, num_data, settings.samples, settings.kl_weight)

    def pace(self, name: str, settings: Settings) -> ParameterGroup:
        # Where a layer's σ² starts smaller, its means must be larger; see `initialise.from_data`.
        hidden_mean = "hidden" in name and name.endswith("q_mu")
        scale = settings.kl_weight**-0.5 if hidden_mean else 1.0
        if name == "model.output.q_mu":
            variance = initialise.output_variance(self.architecture, settings.kl_weight)
            scale = (OUTPUT_VARIANCE / variance) ** 0.5
        scale *= settings.mean_rate if name.endswith("q_mu") else 1
        if settings.optimiser == "adam":
            return ParameterGroup(scale)
        scale *= 0.4 if hidden_mean else 3 if name.endswith("q_mu") else 1
        return ParameterGroup(
            scale, warm_up=0.05, muon=hidden_mean or name.endswith(".z"), beta2=0.99
        )

    def encode(self, data: Images) -> Tensor:
        likelihood = self.model.likelihood
        if not likelihood.numeric:
            return likelihood.targets(data.named(self.classes).classes())
        data = data.with_numbers()
        return likelihood.targets(data.require_labels()[:, columns_for(self.targets, data.columns)])

    def description(self) -> dict[str, Any]:
        return self.input_spec.description() | {
            "architecture": asdict(self.architecture),
            "classes": self.classes,
            "kl_weight": self.kl_weight,
            "mirror": self.model.mirror,
            "temperature": self.model.likelihood.temperature,
        }

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        architecture, classes = Architecture(**description["architecture"]), description["classes"]
        input_spec = InputSpec.described(
            {
                "resizes": False,
                "white": 255,
                "pads": False,
                "marks": None,
                "trained_on": "",
                "aside": [],
                "reading": {},
            }
            | description
        )
        grid = architecture.plan(input_spec.shape, len(classes))[-1].grid
        if tensors["model.output.raw_w"].shape != grid:  # before a false size takes memory
            raise InputError(f"its tensors do not fit images of {input_spec.shape}")
        model = initialise.build(architecture, input_spec.shape, classes)
        model.mirror = bool(description.get("mirror"))
        model.likelihood.temperature = description.get("temperature", 1.0)
        if stored := {k.removeprefix(_NOVELTY): t for k, t in tensors.items() if _NOVELTY in k}:
            model.novelty = Novelty.shaped_like(stored)
        standardise = Standardise(input_spec.shape[0], whiten="standardise.zca" in tensors)
        return cls(model, standardise, architecture, input_spec, description.get("kl_weight"))

    def settings_from(self, stored: dict[str, Any]) -> Settings:
        return Settings().updated(**stored).filled_from(asdict(self.architecture) | _FORMAT_1)

    def test_part(self, source: str | Path) -> Images:
        numeric = self.model.likelihood.numeric
        data = self.input_spec.test_part(source, numeric)
        return data.with_numbers() if numeric else data.named(self.classes)

    def batch_size(self, samples: int) -> int:
        """Of a prediction: small enough for a CPU's cache, or large enough to fill a GPU."""
        plans = self.architecture.plan(self.image_shape, len(self.classes))
        each = max(size.values for size in self.architecture.sizes(plans, samples))
        each = max(each, samples * (plans[-1].inducing + plans[-1].outputs) * _HEAD_COPIES)
        return max(1, _BATCH_VALUES * (16 if self.standardise.mean.is_cuda else 1) // each)

    def inputs(self, images: Any, batch_size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Raw images as batches for the model, on its device."""
        for batch in self.input_spec.batches(images, batch_size, layout):
            yield self.standardise(batch.to(self.standardise.mean.device))

    @torch.no_grad()
    def predict_quietly(
        self,
        parts: Sequence[Any],
        samples: int = PREDICTION_SAMPLES,
        layout: str | None = None,
        progress: Progress | None = None,
        adjust: bool = True,
    ) -> Any:
        """For the images of all parts in turn, with no word about the model."""
        require_range("samples", samples, 1)
        size, whiteners = self.batch_size(samples), self.model.whiteners()
        # Small tensors that outlive their batch would pin the heap, and make it grow.
        results, done, total = bytearray(), 0, sum(map(len, parts)) if progress else 0
        for x in (x for part in parts for x in self.inputs(part, size, layout)):
            rows = self.model.predicted_rows(x, samples, whiteners, adjust)
            results += rows.cpu().numpy().tobytes()
            if progress:
                progress((done := done + len(x)) / total)
        return self.model.unpacked(torch.from_numpy(np.frombuffer(results)).view(-1, rows.shape[1]))

    def _predict(self, parts: Sequence[Any], *options: Any) -> Any:
        if self.model.novelty is None:
            notify(
                "This model has no novelty score, so it may be sure of images that are unlike its "
                "own. It is of format 1, a checkpoint, or from a run that was killed: train it "
                "again, or --resume its run."
            )
        return self.predict_quietly(parts, *options)

    def predict(
        self, images: Any, samples: int = PREDICTION_SAMPLES, layout: str | None = None
    ) -> Any:
        """From raw pixels of one image or many, a Pillow image, one path or many, or a Dataset.

        It gives a `Prediction` or, for continuous targets, an `Estimate`, on the CPU.
        Give `layout`, "NCHW" or "NHWC", if the shape does not tell. For a tensor that requires a
        gradient, they stay on the model's device, and can be differentiated.
        """
        if isinstance(images, Tensor) and images.requires_grad and torch.is_grad_enabled():
            x = self.standardise(self.input_spec.tensor(images, layout).to(self.standardise.mean))
            return self.model.predict(x, samples, differentiable=True)
        return self._predict([images], samples, layout)

    def novelty_map(self, images: Any, layout: str | None = None) -> Tensor:
        """(N, H, W) at the model's image size: from 0 to 1, where it finds something new."""
        batches = self.inputs(images, self.batch_size(1), layout)
        return torch.cat([self.model.novelty_map(x).cpu() for x in batches])

    def scores(
        self,
        data: Images,
        samples: int | None = None,
        *,
        ood: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """What `dcgp evaluate` reports."""
        likelihood, samples = self.model.likelihood, samples or PREDICTION_SAMPLES
        self.input_spec.warn_if_seen(data)
        y, prediction = self.encode(data), self._predict([data], samples, None, progress)
        found = likelihood.scores(prediction, y)
        if prediction.unfamiliar is not None:
            found["unfamiliar"] = int(prediction.unfamiliar.sum())
        if ood is None:
            return found
        other = self.predict_quietly([ood], samples)
        if prediction.novelty is None or other.novelty is None or other.unfamiliar is None:
            if not hasattr(prediction, "entropy"):
                raise InputError("--ood needs a novelty score: --resume the run to finish it")
            notify("For want of a novelty score, the AUROC is by predictive entropy")
            return found | {"auroc": metrics.auroc(prediction.entropy, other.entropy)}
        return found | {
            "auroc": metrics.auroc(prediction.novelty, other.novelty),
            "ood_count": len(other.novelty),
            "ood_unfamiliar": int(other.unfamiliar.sum()),
        }

    def tabulate(
        self, sources: Sequence[str], samples: int | None = None, progress: Progress | None = None
    ) -> Columns:
        parts = [self.input_spec.unlabelled(source) for source in sources]
        notify(*(note for part in parts for note in part.notes))
        names = [
            f"{source}:{index}" if part.names is None else str(part.names[index])
            for source, part in zip(sources, parts, strict=True)
            for index in range(len(part))
        ]
        indexed = len(parts) == 1 and parts[0].names is None
        found = self._predict(parts, samples or PREDICTION_SAMPLES, None, progress)
        novelty = unfamiliar = np.full(len(names), "")
        if found.novelty is not None and found.unfamiliar is not None:
            novelty, unfamiliar = found.novelty.float().numpy(), found.unfamiliar.int().numpy()
            notify(f"Flagged {unfamiliar.sum():,} of {len(names):,} images as unfamiliar")
        return [
            ("index", range(len(names))) if indexed else ("name", names),
            *self.model.likelihood.columns(found),
            ("novelty", novelty),
            ("unfamiliar", unfamiliar),
        ]


Classifier = ImageModel
