"""A model together with all that it needs to take raw pixels and answer in the user's own terms."""

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .. import threads
from ..data import Images
from ..errors import InputError, notify
from ..likelihoods import Estimate, Prediction
from ..limits import require_range
from ..models import evidence, initialise
from ..models.architecture import Architecture, Shape
from ..models.bound import Bound
from ..models.convolutional import PREDICTION_SAMPLES, DeepConvGP, HiddenLayer
from ..models.novelty import MAX_SCORE, Assessment, Novelty, assess
from ..models.novelty_features import unexplained
from ..models.preprocessing import Standardise
from ..models.whiteners import KeptWhiteners
from ..options import resolved
from ..runs import storage
from ..runs.folder import RunFolder
from ..runs.predictor import Columns, Predictor, Progress
from ..training.batches import Batches, Stream, balanced_rows
from ..training.distributed import ProcessGroup
from ..training.replay import is_plain
from ..training.step import Step
from . import metrics, recipe, updating
from .backbone import Backbone
from .features import Features, extract
from .input_spec import InputSpec
from .memory import Memory, recall
from .settings import Settings
from .tasks import Regression, Task, task_for

_BATCH_VALUES = 1 << 23  # in the largest layer of a prediction
_THREAD_IMAGES = 64  # the fewest that repay a thread of their own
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
        backbone: The pretrained network, if any. `standardise` then takes its features.
        task: The names of the classes or targets, and their calibration.
        architecture: The model's shape.
        input_spec: The images' form, and which of them the model has seen.
        mirror: Whether predictions average over the mirror image.
        kl_weight: The KL weight that the model was trained at, if that is known.
        bound: After a run on the plain ELBO, that bound for each training image. Otherwise None.
        task_of_means: If the hidden layers' means predict as well as samples do, the task as it was
            calibrated for them. Otherwise None.
        memory: What `update` needs of the training images, or its file, or None.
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
        backbone: Backbone | None = None,
    ) -> None:
        super().__init__()
        self.model, self.standardise, self.task = model, standardise, task
        self.architecture, self.input_spec = architecture, input_spec
        self.mirror, self.kl_weight = mirror, kl_weight
        self.backbone = backbone
        self.memory: Memory | Path | None = None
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

    @property
    def input_shape(self) -> Shape:
        """The (C, H, W) that the GP takes: of the images, or of a backbone's features."""
        return self.backbone.shape if self.backbone else self.image_shape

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
        if isinstance(images, Features):
            spec, backbone = copy.deepcopy(images.input_spec), images.backbone
        else:
            spec, backbone = InputSpec.of(images, settings), None
        rest = settings.architecture, spec, settings.flip, settings.kl_weight, backbone
        return cls(model, standardise, task, *rest)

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
        if settings.backbone and not isinstance(images, Features):
            raise InputError("a model on a backbone is built by `train`")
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
            "backbone": self.backbone and self.backbone.description(),
        }

    def adopt(self, description: dict[str, Any]) -> None:
        """Take over all of a description but the architecture."""
        self.input_spec, self.task.names = InputSpec.described(description), description["classes"]
        self.mirror, self.kl_weight = description["mirror"], description["kl_weight"]
        self.standardise.centre = description["centre"]
        if self.backbone:
            self.backbone.adopt(description["backbone"])
        self.bound = description["bound"] and Bound(*description["bound"])
        self.task_of_means = None if description["samples"] else copy.deepcopy(self.task)

    @classmethod
    def described(cls, description: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """Build the described model, so that these tensors can be loaded into it."""
        architecture, names = Architecture(**description["architecture"]), description["classes"]
        spec, backbone = InputSpec.described(description), None
        if description["backbone"]:
            weights = {k.split(".")[1]: t for k, t in tensors.items() if k.startswith("backbone.")}
            backbone = Backbone(**description["backbone"], weights=weights)
        shape = backbone.shape if backbone else spec.shape
        grid = architecture.plan(shape, len(names))[-1].grid
        if tensors["model.output.raw_w"].shape != grid:  # before a false size takes memory
            raise InputError(f"its tensors do not fit images of {shape}")
        model = initialise.build(architecture, shape, len(names))
        standardise = Standardise(shape[0], whiten="standardise.zca" in tensors)
        task = task_for(architecture.likelihood)(names)
        predictor = cls(model, standardise, task, architecture, spec, backbone=backbone)
        predictor.adopt(description)
        return predictor

    def batch_size(self, samples: int) -> int:
        """Choose a prediction's batch: small enough for a CPU's cache, or enough to fill a GPU."""
        each = _values_for_each(
            self.architecture, self.input_shape, len(self.classes), samples or 1
        )
        return max(1, _BATCH_VALUES * (16 if self.standardise.mean.is_cuda else 1) // each)

    def encoded(self, images: Images) -> Images:
        """Give a backbone's features of images, which then need not go through it again.

        Without a backbone, it gives the images themselves.
        """
        if not self.backbone or isinstance(images, Features):
            return images
        return extract(images, self.backbone, self.input_spec)

    def batches(self, images: Any, size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Turn anything that `predict` takes into batches of what `standardise` takes."""
        if isinstance(images, Features):
            starts = range(0, len(images), size)
            return (torch.tensor(images[start : start + size].images) for start in starts)
        if not (backbone := self.backbone):
            return self.input_spec.batches(images, size, layout)
        pixels = self.input_spec.batches(images, min(size, backbone.batch_size()), layout)
        return (backbone(batch.to(self.standardise.mean.device)) for batch in pixels)

    def _threads(self) -> AbstractContextManager[None]:
        """The cores go to the kernels, unless a backbone's operators do most of the work."""
        return nullcontext() if self.backbone else threads.for_kernels(self.standardise.mean.device)

    def inputs(self, images: Any, batch_size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Turn anything that `predict` takes into standardised batches, on the model's device."""
        for batch in self.batches(images, batch_size, layout):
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

    def _ways(self, size: int) -> int:
        """Count the threads that can each take a batch of this size through the whole model."""
        suits = self.standardise.mean.is_cpu and not self.backbone and size >= _THREAD_IMAGES
        return threads.count() if suits else 1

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
        ways = self._ways(size)

        def predict(x: Tensor) -> list[Tensor]:
            return self.raw_batch(x, samples, whiteners, novelty)

        def batches() -> Iterator[list[Tensor]]:
            done, total = 0, sum(map(len, parts)) if progress else 0
            for part in parts:
                for x in self.inputs(part, ways * size, layout):
                    # A user's own Python sees the images in order, on the thread that called.
                    if ways > 1 and len(x) >= ways * _THREAD_IMAGES and is_plain(self.model):
                        yield from threads.side_by_side(predict, x.tensor_split(ways))
                    else:
                        yield predict(x)
                    if progress:
                        progress((done := done + len(x)) / total)

        with self._threads():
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
        with self._threads():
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
            x = self.input_spec.tensor(images, layout).to(self.standardise.mean)
            x = self.standardise(self.backbone(x) if self.backbone else x)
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
        maps = torch.cat([unexplained(self.model.layers[0], x).cpu() for x in batches])
        return functional.interpolate(maps[:, None], self.image_shape[1:])[:, 0]

    def _output_of(self, label: Any) -> int:
        """Find the output of the last layer that stands for a class, a label or a target's mean."""
        names = [*map(str, self.classes)]
        if str(label) not in names:
            raise InputError(f"the model has no label {label!r}; it knows {self.classes}")
        return names.index(str(label)) * (2 if isinstance(self.task, Regression) else 1)

    @torch.inference_mode(False)
    def explain(self, images: Any, label: Any = None, layout: str | None = None) -> Tensor:
        """Show each place's evidence for the predicted class. What is negative speaks against it.

        On a backbone, and in any model without hidden layers, f is a sum over patches. The map is
        then exact, and adds up to the mean of the class's f. Through hidden layers it is found by
        integrated gradients, and adds up to about that mean less a blank image's.

        Args:
            images: Anything that `predict` takes.
            label: The class, label or target to explain. By default it is each image's most
                probable class or label, or the first continuous target.
            layout: The axes of an array, if its shape does not tell.

        Returns:
            (N, H, W) at the model's image size, on the CPU.
        """
        if label is None and isinstance(self.task, Regression):
            label = self.targets[0]
        fixed, maps = None if label is None else self._output_of(label), []
        samples, whiteners = self.samples, self._whiteners.of(self.model)
        with torch.no_grad(), self._threads():
            for x in self.inputs(images, self.batch_size(PREDICTION_SAMPLES), layout):
                if fixed is None:
                    prediction = self.present(self.raw_batch(x, samples, whiteners, True), samples)
                    outputs = prediction[0].argmax(1)
                else:
                    outputs = torch.full((len(x),), fixed, device=x.device)
                maps.append(evidence.evidence(self.model, x, outputs).cpu())
        joined = torch.cat(maps)
        return evidence.spread(joined, self.image_shape[1:]) if self.backbone else joined

    def update(self, images: Any, labels: Any = None) -> None:
        """Learn new images in place, without the old ones. Their labels may be new classes.

        Only the last layer's posterior is fitted again. The calibration, the novelty score and its
        limit, and the record of what was seen all follow. New classes come last in `classes`.

        Args:
            images: Raw images as an array, or pictures' paths. Without `labels`, anything that
                `train` takes.
            labels: One for each image, or a row for each.

        Raises:
            InputError: The model was opened without the `memory.safetensors` of its run folder.
        """
        self.memory = recall(self)  # before the images are read
        data = images if labels is None else (images, labels)
        additions = self.input_spec.additions(data, self.task.numeric)
        notify(*additions.notes)
        with self._threads():
            updating.update(self, additions)

    def write_finished(self, folder: Path) -> None:
        """Write the memory, and then the model."""
        recall(self).write(folder / storage.MEMORY_FILE)
        super().write_finished(folder)

    def save_run(self, folder: str | Path) -> None:
        """Write the model and its memory, so that what `load` opens there can be updated again.

        Args:
            folder: A folder that holds no run. It need not exist.
        """
        self._require_storable()
        recall(self)
        (run := RunFolder(folder)).require_no_run()
        with run.claimed(resume=False):
            self.write_finished(run.path)

    def test_part(self, source: str | Path) -> Images:
        """Read a source's test part or, if it has none, the images that the model never saw."""
        images = self.input_spec.test_part(source, self.task.numeric)
        notify(*images.notes)
        return images.with_numbers() if self.task.numeric else images.named(self.classes)

    def scores_of(self, prediction: Any, data: Images) -> dict[str, Any]:
        """Score what `predict` gave for labelled images."""
        scores = self.task.scores(prediction, data)
        if self.bound:
            scores |= self.bound._asdict()
        if prediction.unfamiliar is not None:
            scores["unfamiliar"] = int(prediction.unfamiliar.sum())
        return scores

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
        scores = self.scores_of(prediction, data)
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
