"""A model together with all that it needs to take raw pixels and answer in the user's own terms."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .. import threads
from ..data import Images
from ..errors import InputError, notify
from ..likelihoods import Estimate, Prediction
from ..limits import require_range
from ..models import initialise
from ..models.architecture import Architecture, Shape
from ..models.bound import Bound
from ..models.convolutional import PREDICTION_SAMPLES, DeepConvGP, HiddenLayer
from ..models.novelty import MAX_SCORE, Assessment, Novelty, assess
from ..models.novelty_features import unexplained
from ..models.preprocessing import Standardise
from ..models.whiteners import KeptWhiteners
from ..options import resolved
from ..runs.predictor import Columns, Predictor, Progress
from ..training.batches import Batches, Stream, balanced_rows
from ..training.distributed import ProcessGroup
from ..training.step import Step
from . import metrics, recipe
from .input_spec import InputSpec
from .settings import Settings
from .tasks import Task, task_for

_BATCH_VALUES = 1 << 23  # in the largest layer of a prediction
_HEAD_COPIES = 16  # float32 values that the last layer holds for each inducing patch or class
_START_PIXELS = 1 << 25  # in the images that a model starts from


def _concatenated(batches: Iterable[Sequence[Tensor]]) -> list[Tensor]:
    """Join each of the batches' tensors along its first axis, on the CPU.

    They go into growing buffers, as small tensors that outlived their batch would pin the heap.
    """
    buffers: list[bytearray] = []
    for batch in batches:
        arrays = [tensor.numpy(force=True) for tensor in batch]
        buffers = buffers or [bytearray() for _ in arrays]
        for buffer, array in zip(buffers, arrays, strict=True):
            buffer += array.tobytes()
    return [
        torch.from_numpy(np.frombuffer(buffer, array.dtype).reshape(-1, *array.shape[1:]))
        for buffer, array in zip(buffers, arrays, strict=True)
    ]


@functools.lru_cache
def _values_for_each(architecture: Architecture, shape: Shape, outputs: int, samples: int) -> int:
    """Count the values that one image takes in the largest layer of a prediction."""
    plans = architecture.plan(shape, outputs)
    of_head = samples * (plans[-1].inducing + plans[-1].outputs) * _HEAD_COPIES
    return max(of_head, *(size.values for size in architecture.sizes(plans, samples)))


def _checked_limit(name: str, limit: float) -> float:
    """An infinite limit becomes one that no score passes, as a model file holds finite numbers."""
    if not limit >= 0:
        raise InputError(f"{name} must be at least 0; found {limit}")
    return min(limit, MAX_SCORE)


class ImageModel(Predictor):
    """A trained model of images or signals, which takes raw pixels and gives calibrated results.

    `train` and `load` give one, whether it is of classes, several labels or continuous targets.
    `Classifier` is another name for this class.

    Attributes:
        model: The `DeepConvGP` itself. It takes standardised images, and is not calibrated.
        standardise: The module that turns raw (N, C, H, W) pixels into that model's input.
        task: The names of the classes or targets, and their calibration.
        architecture: The model's shape.
        input_spec: The images' form, and which of them the model has seen.
        mirror: Whether predictions average over the mirror image.
        kl_weight: The KL weight that the model was trained at, if that is known.
        bound: After a run on the plain ELBO, that bound for each training image. Otherwise None.
        task_of_means: If the hidden layers' means predict as well as samples do, the task as it was
            calibrated for them. Otherwise None.
    """

    kind, settings_type, unit = "classifier", Settings, "images"
    model: DeepConvGP

    def __init__(
        self,
        model: DeepConvGP,
        standardise: Standardise,
        task: Task,
        architecture: Architecture,
        input_spec: InputSpec,
        mirror: bool = False,
        kl_weight: float | None = None,
    ) -> None:
        super().__init__()
        self.model, self.standardise, self.task = model, standardise, task
        self.architecture, self.input_spec = architecture, input_spec
        self.mirror, self.kl_weight = mirror, kl_weight
        self.bound: Bound | None = None
        self.task_of_means: Task | None = None
        self._whiteners = KeptWhiteners()

    @property
    def samples(self) -> int:
        """How many samples a prediction sends through the hidden layers by default: 8 or 0."""
        return PREDICTION_SAMPLES if self.task_of_means is None else 0

    def samples_or_own(self, samples: int | None) -> int:
        """Check a number of samples, where None stands for the model's own."""
        samples = self.samples if samples is None else samples
        require_range("samples", samples, 0)
        return samples

    def task_with(self, samples: int) -> Task:
        """Give the task whose calibration suits predictions with so many samples."""
        return self.task if samples or self.task_of_means is None else self.task_of_means

    @property
    def classes(self) -> list[Any]:
        """The class or label of each column of the probabilities."""
        return self.task.names

    @property
    def targets(self) -> list[Any]:
        """For continuous targets, the name of each column of the means."""
        return self.task.names

    @property
    def image_shape(self) -> Shape:
        """The (C, H, W) of the images that the model takes. A signal's is (C, 1, L)."""
        return self.input_spec.shape

    def _novelty(self) -> Novelty:
        if self.model.novelty is None:
            raise InputError("this model has no novelty score: --resume its run to finish it")
        return self.model.novelty

    @property
    def novelty_limit(self) -> float:
        """The novelty past which an image is flagged. It can be set, and is saved and exported."""
        return float(self._novelty().strict.limit)

    @novelty_limit.setter
    def novelty_limit(self, limit: float) -> None:
        self._novelty().strict.limit.fill_(_checked_limit("novelty_limit", limit))

    @property
    def distrust_limit(self) -> float:
        """How far from perturbed training images a flagged image may lie, and still be trusted.

        It can be set, and is saved and exported. At `math.inf`, no prediction is distrusted.
        """
        return float(self._novelty().tolerant.limit)

    @distrust_limit.setter
    def distrust_limit(self, limit: float) -> None:
        self._novelty().tolerant.limit.fill_(_checked_limit("distrust_limit", limit))

    def extra_repr(self) -> str:
        """Show the images' shape and the layers when the model is printed."""
        return f"image_shape={self.image_shape}, layers={self.architecture.layers!r}"

    @classmethod
    def around(
        cls, model: DeepConvGP, standardise: Standardise, images: Images, settings: Settings
    ) -> Self:
        """Give a model that is yet to be trained on these images its task and its input spec."""
        kind = task_for(settings.likelihood)
        task = kind(kind.names_in(images))
        task.start(images, settings, model.likelihood)
        spec, architecture = InputSpec.of(images, settings), settings.architecture
        return cls(model, standardise, task, architecture, spec, settings.flip, settings.kl_weight)

    @classmethod
    def from_data(
        cls,
        images: Images,
        settings: Settings,
        standardise: Standardise | None = None,
        trained: Sequence[HiddenLayer] = (),
    ) -> Self:
        """Build a model that is ready to train.

        Args:
            images: The training images.
            settings: The options. Those that are open get their defaults.
            standardise: A fitted preprocessing to use, in place of a new one.
            trained: Hidden layers, of which the first layers are to be copies.
        """
        settings = recipe.resolve(settings, images)
        images = recipe.labelled(images, settings.likelihood)
        names = task_for(settings.likelihood).names_in(images)
        count = min(initialise.IMAGES, math.ceil(_START_PIXELS / math.prod(images.shape)))
        rows = np.random.default_rng(settings.seed).permutation(len(images))[:count]
        sample = torch.from_numpy(images[rows].images)
        if standardise is None:
            standardise = Standardise(images.shape[0], settings.whiten, bool(settings.centre))
            standardise.fit(sample, settings.whiten_ridge)
        model = initialise.from_data(
            standardise(sample),
            names,
            settings,
            settings.seed,
            trained,
            resolved(settings.kl_weight),
        )
        return cls.around(model, standardise, images, settings)

    def training_step(
        self, data: Images, settings: Settings, group: ProcessGroup | None = None
    ) -> Step:
        """Make the step that trains the model on raw images, with nothing left open."""
        if settings.balance and len(rows := balanced_rows(data.classes())) > len(data):
            data = data[rows]
        inputs: Tensor | Stream
        if data.in_memory:
            inputs = torch.from_numpy(data.images)
        else:
            inputs = Stream(torch.tensor(data[:1].images), data.read)
        group, size = group or ProcessGroup(self.standardise.mean.device), settings.batch_size
        batches = Batches(inputs, self.task.encode(data), resolved(size), settings.seed, group)

        def preprocess(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            return self.standardise(x, settings.flip, resolved(settings.shift), settings.cutout), y

        return Step(self.model, batches, settings, preprocess)

    def description(self) -> dict[str, Any]:
        """Give all that the model file holds beside the tensors."""
        return self.input_spec.description() | {
            "architecture": self.architecture.as_dict(),
            "classes": self.classes,
            "kl_weight": self.kl_weight,
            "mirror": self.mirror,
            "centre": self.standardise.centre,
            "samples": self.samples,
            "bound": self.bound,
        }

    def adopt(self, description: dict[str, Any]) -> None:
        """Take over all of a description but the architecture."""
        self.input_spec, self.task.names = InputSpec.described(description), description["classes"]
        self.mirror, self.kl_weight = description["mirror"], description["kl_weight"]
        self.standardise.centre = description["centre"]
        self.bound = description["bound"] and Bound(*description["bound"])
        self.task_of_means = None if description["samples"] else copy.deepcopy(self.task)

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """Build the described model, so that these tensors can be loaded into it."""
        architecture, names = Architecture(**description["architecture"]), description["classes"]
        spec = InputSpec.described(description)
        grid = architecture.plan(spec.shape, len(names))[-1].grid
        if tensors["model.output.raw_w"].shape != grid:  # before a false size takes memory
            raise InputError(f"its tensors do not fit images of {spec.shape}")
        model = initialise.build(architecture, spec.shape, len(names))
        standardise = Standardise(spec.shape[0], whiten="standardise.zca" in tensors)
        task = task_for(architecture.likelihood)(names)
        predictor = cls(model, standardise, task, architecture, spec)
        predictor.adopt(description)
        return predictor

    def batch_size(self, samples: int) -> int:
        """Choose a prediction's batch: small enough for a CPU's cache, or enough to fill a GPU."""
        each = _values_for_each(
            self.architecture, self.image_shape, len(self.classes), samples or 1
        )
        return max(1, _BATCH_VALUES * (16 if self.standardise.mean.is_cuda else 1) // each)

    def inputs(self, images: Any, batch_size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Turn anything that `predict` takes into standardised batches, on the model's device."""
        for batch in self.input_spec.batches(images, batch_size, layout):
            yield self.standardise(batch.to(self.standardise.mean.device))

    def samples_each_way(self, samples: int) -> int:
        """Give the samples for an image itself, where its mirror image may get half of them."""
        return math.ceil(samples / 2) if self.mirror else samples

    def raw_batch(
        self, x: Tensor, samples: int, whiteners: Sequence[Tensor], novelty: bool
    ) -> list[Tensor]:
        """Give a standardised batch's raw prediction, and then its `Assessment`, if any."""
        samples = self.samples_each_way(samples)
        mean, var, assessment = assess(self.model, x, samples, whiteners, self.mirror, novelty)
        return [*self.model.likelihood.predictive(mean, var), *(assessment or ())]

    @torch.no_grad()
    def raw_batches(
        self,
        parts: Sequence[Any],
        samples: int = PREDICTION_SAMPLES,
        layout: str | None = None,
        progress: Progress | None = None,
        novelty: bool = False,
    ) -> list[Tensor]:
        """Give what `raw_batch` does, on the CPU, for the raw images of all parts in turn."""
        size, whiteners = self.batch_size(samples), self._whiteners.of(self.model)

        def batches() -> Iterator[list[Tensor]]:
            done, total = 0, sum(map(len, parts)) if progress else 0
            for part in parts:
                for x in self.inputs(part, size, layout):
                    yield self.raw_batch(x, samples, whiteners, novelty)
                    if progress:
                        progress((done := done + len(x)) / total)

        with threads.for_kernels(self.standardise.mean.device):
            return _concatenated(batches())

    def raw_prediction(self, images: Images, samples: int = PREDICTION_SAMPLES) -> Any:
        """Give the likelihood's own prediction, without calibration or novelty."""
        return self.task.raw_type(*self.raw_batches([images], samples))

    def present(self, tensors: Sequence[Tensor], samples: int) -> Prediction | Estimate:
        """Calibrate and flag what `raw_batch` gave for so many samples."""
        task = self.task_with(samples)
        count = len(task.raw_type._fields)
        raw = task.raw_type(*tensors[:count])
        if self.model.novelty is None or len(tensors) == count:
            return task.present(raw, lambda trusted: trusted)
        assessment = Assessment(*tensors[count:])
        base_rate = self.model.novelty.base_rate.to(assessment.trust)
        result = task.present(raw, lambda trusted: trusted.towards(base_rate, assessment.trust))
        return assessment.applied_to(result)

    def _predict_parts(
        self,
        parts: Sequence[Any],
        samples: int | None,
        layout: str | None = None,
        progress: Progress | None = None,
        novelty: bool = True,
    ) -> Any:
        if novelty and self.model.novelty is None:
            notify(
                "This model has no novelty score, so it may be sure of images that are unlike its "
                "own. It is of format 1, a checkpoint, or from a run that was killed: train it "
                "again, or --resume its run."
            )
        samples = self.samples_or_own(samples)
        with threads.for_kernels(self.standardise.mean.device):
            return self.present(
                self.raw_batches(parts, samples, layout, progress, novelty), samples
            )

    def predict(
        self,
        images: Any,
        samples: int | None = None,
        layout: str | None = None,
        *,
        novelty: bool = True,
    ) -> Prediction | Estimate:
        """Predict the classes, labels or targets of raw images.

        Args:
            images: Pixels on the training images' scale, as an array or tensor of one image or
                many; a Pillow image; one path or a list of them; or a torch Dataset.
            samples: How many samples go through the hidden layers. They are seeded and shared by
                all images, so that no result depends on its batch. With 0, the layers pass their
                means on. By default it is the attribute `samples`, which training chose.
            layout: The axes of an array, such as "NCHW" or "NHWC", if its shape does not tell.
            novelty: Whether to score how unfamiliar each image is, and to trust the model less for
                those that are far from all that it knows.

        Returns:
            A `Prediction` or, for continuous targets, an `Estimate`, on the CPU. For a tensor that
            requires a gradient, it stays on the model's device, and can be differentiated.
        """
        if isinstance(images, Tensor) and images.requires_grad and torch.is_grad_enabled():
            x = self.standardise(self.input_spec.tensor(images, layout).to(self.standardise.mean))
            samples = self.samples_or_own(samples)
            return self.present(
                self.raw_batch(x, samples, self.model.whiteners(), novelty), samples
            )
        return self._predict_parts([images], samples, layout, novelty=novelty)

    def sample_f(
        self, images: Any, samples: int, seed: int = 0, layout: str | None = None
    ) -> Tensor:
        """Sample the last layer's outputs f, jointly over raw images.

        They are the model's own: not calibrated, and not averaged over the mirror image.

        Args:
            images: Anything that `predict` takes, with at most 5,000 images.
            samples: How many functions to sample.
            seed: Decides them.
            layout: The axes of an array, if its shape does not tell.

        Returns:
            Each function's values, (samples, N, R), on the CPU.
        """
        batches = self.inputs(images, self.batch_size(PREDICTION_SAMPLES), layout)
        return self.model.sample_f(batches, samples, seed).cpu()

    def novelty_map(self, images: Any, layout: str | None = None) -> Tensor:
        """Show where in each image the model finds something new.

        Args:
            images: Anything that `predict` takes.
            layout: The axes of an array, if its shape does not tell.

        Returns:
            (N, H, W) at the model's image size, from 0 to 1: the fraction of the first layer's
            prior variance that its inducing patches leave unexplained.
        """
        batches = self.inputs(images, self.batch_size(1), layout)
        return torch.cat([unexplained(self.model.layers[0], x).cpu() for x in batches])

    def test_part(self, source: str | Path) -> Images:
        """Read a source's test part or, if it has none, the images that the model never saw."""
        images = self.input_spec.test_part(source, self.task.numeric)
        notify(*images.notes)
        return images.with_numbers() if self.task.numeric else images.named(self.classes)

    def scores(
        self,
        data: Images,
        samples: int | None = None,
        *,
        ood: Any = None,
        progress: Progress | None = None,
    ) -> dict[str, Any]:
        """Score the model, as `dcgp evaluate --json` does.

        Args:
            data: Labelled images, as `test_part` gives them.
            samples: How many samples go through the hidden layers.
            ood: Out-of-distribution images, which the model should find unfamiliar.
            progress: Is called with the fraction of the work that is done.

        Returns:
            The scores by name, such as `accuracy` and `nll`.
        """
        self.input_spec.warn_if_seen(data)
        self.task.encode(data)  # refuses unknown labels before the work
        prediction = self._predict_parts([data], samples, progress=progress)
        scores = self.task.scores(prediction, data)
        if self.bound:
            scores |= self.bound._asdict()
        if prediction.unfamiliar is not None:
            scores["unfamiliar"] = int(prediction.unfamiliar.sum())
        if ood is None:
            return scores
        other = self._predict_parts([ood], samples, novelty=prediction.novelty is not None)
        if prediction.novelty is None:
            if not isinstance(prediction, Prediction):
                raise InputError("--ood needs a novelty score: --resume the run to finish it")
            notify("For want of a novelty score, the AUROC is by predictive entropy")
            return scores | {"auroc": metrics.auroc(prediction.entropy, other.entropy)}
        return scores | {
            "auroc": metrics.auroc(prediction.novelty, other.novelty),
            "ood_count": len(other.novelty),
            "ood_unfamiliar": int(other.unfamiliar.sum()),
        }

    def tabulate(
        self,
        sources: Sequence[str],
        samples: int | None = None,
        progress: Progress | None = None,
        novelty: bool = True,
    ) -> Columns:
        """Predict all images of these sources, as the columns that `dcgp predict` writes."""
        parts = [self.input_spec.unlabelled(source) for source in sources]
        notify(*(note for part in parts for note in part.notes))
        names = [
            f"{source}:{index}" if part.names is None else str(part.names[index])
            for source, part in zip(sources, parts, strict=True)
            for index in range(len(part))
        ]
        indexed = len(parts) == 1 and parts[0].names is None
        prediction = self._predict_parts(parts, samples, None, progress, novelty)
        scores = flags = np.full(len(names), "")
        if prediction.novelty is not None:
            scores, flags = prediction.novelty.float().numpy(), prediction.unfamiliar.int().numpy()
            notify(f"Flagged {flags.sum():,} of {len(names):,} images as unfamiliar")
        return [
            ("index", range(len(names))) if indexed else ("name", names),
            *self.task.columns(prediction),
            ("novelty", scores),
            ("unfamiliar", flags),
        ]


Classifier = ImageModel
