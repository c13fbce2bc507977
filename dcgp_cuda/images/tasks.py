"""Each kind of target, from the user's labels to the likelihood's y, and from predictions back."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from ..data import Images
from ..data.labels import column_names, columns_for
from ..errors import InputError, notify
from ..likelihoods import Bernoulli, Estimate, LabelPrediction, Likelihood, Prediction
from ..likelihoods.predictions import Z_95, as_two_classes
from ..runs.predictor import Columns, interval_columns
from ..training.batches import balanced_rows
from ..training.validation import Score
from . import metrics
from .calibration import ProbabilityCalibration, VarianceCalibration
from .settings import Settings

# Copies are partly learnt by heart, so they sway a model less than new images of their class would.
_WORTH_OF_COPIES = 0.7
_LOG_GAIN = 0.3  # nats for each image, by which a log-normal must fit a target better than a normal


class Task(nn.Module):
    """All that a model of images knows of its targets, beside their likelihood.

    A raw prediction is the likelihood's own. Calling the task calibrates one.

    Args:
        names: The user's own, of the classes, labels or targets.
    """

    numeric: ClassVar[bool] = True  # whether the labels are a column of numbers for each name
    raw_type: ClassVar[Any]  # of a raw prediction
    exported: ClassVar[tuple[str, ...]] = ("probs",)  # the fields that say all about y

    def __init__(self, names: Sequence[Any]) -> None:
        super().__init__()
        self.names = list(names)

    @classmethod
    def names_in(cls, images: Images) -> list[Any]:
        """Find the names of the classes, labels or targets in training images."""
        return list(images.columns)

    def start(self, images: Images, settings: Settings, likelihood: Likelihood) -> None:
        """Take what this task and its likelihood need from the training labels."""

    def values(self, images: Images) -> np.ndarray:
        """Give the images' labels as (N, names) numbers, in the order of this task's names."""
        images = images.with_numbers()
        return images.require_labels()[:, columns_for(self.names, images.columns)]

    def encode(self, images: Images) -> Tensor:
        """Give the images' labels as the likelihood takes them."""
        raise NotImplementedError

    def base_rate(self, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Give what is best predicted of encoded labels without an image, for `towards`.

        The (N,) weights say how many images each label stands for.
        """
        raise NotImplementedError

    def balancing(self) -> Tensor:
        """Give what `restart` needs of a task that has not been calibrated yet."""
        return torch.zeros(1)

    def restart(self, base_rate: Tensor, balancing: Tensor) -> None:
        """Make the task ready to be calibrated again, for labels with that base rate."""

    def calibrate(self, raw: Any, y: Tensor) -> None:
        """Fit the calibration to raw predictions of held-out images, and their encoded labels."""
        raise NotImplementedError

    def present(self, raw: Any, distrust: Callable[[Any], Any]) -> Any:
        """Calibrate a raw prediction, apply `distrust`, and put it in the user's units."""
        return distrust(self(raw))

    def losses(self, calibrated: Any, y: Tensor) -> Tensor:
        """Compute the (N,) negative log likelihoods of encoded labels."""
        raise NotImplementedError

    def constant_losses(self, base_rate: Tensor, y: Tensor) -> Tensor:
        """Compute the `losses` of a prediction that is always the base rate."""
        zeros = torch.zeros(len(y))
        return self.losses(self.raw_type(base_rate.expand(len(y), -1), zeros, zeros), y)

    def logged(self, calibrated: Any, y: Tensor) -> dict[str, float]:
        """Give the scores that a validation logs."""
        raise NotImplementedError

    def validate(self, raw: Any, y: Tensor) -> Score:
        """Score raw predictions as they would be if the task were calibrated on them."""
        calibrated = copy.deepcopy(self).cpu()
        calibrated.calibrate(raw, y)
        prediction = calibrated(raw)
        return Score(calibrated.logged(prediction, y), calibrated.losses(prediction, y))

    def scores(self, prediction: Any, images: Images) -> dict[str, Any]:
        """Score a presented prediction against the images' labels, as `dcgp evaluate` does."""
        raise NotImplementedError

    def true_labels(self, images: Images) -> list[Any]:
        """Give a short form of each image's label, for a picture's title."""
        raise NotImplementedError

    def predicted_labels(self, prediction: Any) -> list[Any]:
        """Give a short form of what is predicted of each image."""
        raise NotImplementedError

    def columns(self, prediction: Any) -> Columns:
        """Give the columns that `dcgp predict` writes."""
        probs = prediction.probs.T.float().numpy()
        return [
            ("label", self.predicted_labels(prediction)),
            *zip((f"p_{name}" for name in self.names), probs, strict=True),
            ("entropy", prediction.entropy.float().numpy()),
            ("mutual_information", prediction.mutual_information.float().numpy()),
        ]


class Classification(Task):
    """Each image is of one class. Encoded labels are the (N,) indices of the names."""

    numeric, raw_type = False, Prediction

    def __init__(self, names: Sequence[Any]) -> None:
        super().__init__(names)
        self.calibration = ProbabilityCalibration((len(self.names),))

    @classmethod
    def names_in(cls, images: Images) -> list[Any]:
        """Find the classes, in sorted order."""
        if len(classes := np.unique(images.classes()).tolist()) < 2:
            raise InputError(f"training needs at least two classes; {images.name} has {classes}")
        return classes

    def start(self, images: Images, settings: Settings, likelihood: Likelihood) -> None:
        """Make the calibration undo the run's smoothing and balancing."""
        y = self.encode(images)
        self.calibration.base_rate.copy_(self.base_rate(y))
        self.calibration.floor.fill_((settings.smoothing or 0) / len(self.names))
        if settings.balance:
            repeated = y[balanced_rows(y.numpy())]
            ratios = self.base_rate(y) / self.base_rate(repeated)
            self.calibration.bias.copy_(_WORTH_OF_COPIES * ratios.log())

    def encode(self, images: Images) -> Tensor:
        """Give the class indices. Labels are compared as text, so a folder named 7 is class 7."""
        labels, inverse = np.unique(images.named(self.names).classes(), return_inverse=True)
        indices = {str(name): index for index, name in enumerate(self.names)}
        if unknown := [label for label in labels.tolist() if str(label) not in indices]:
            raise InputError(
                f"the data has the label {unknown[0]!r}, which the model was not trained on; "
                f"it knows {self.names}"
            )
        return torch.tensor([indices[str(label)] for label in labels.tolist()])[inverse]

    def base_rate(self, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Give each class's fraction of the labels."""
        counts = y.bincount(weights, len(self.names)).double()
        return counts / counts.sum()

    def balancing(self) -> Tensor:
        """Give the bias that undoes the repetition of rare classes."""
        return self.calibration.bias.cpu().clone()

    def restart(self, base_rate: Tensor, balancing: Tensor) -> None:
        """Set the base rate, and the bias from which a calibration starts."""
        self.calibration.base_rate.copy_(base_rate)
        self.calibration.bias.copy_(balancing)

    def forward(self, raw: Prediction) -> Prediction:
        """Calibrate a raw prediction."""
        return raw.with_probs(self.calibration(raw.probs))

    def calibrate(self, raw: Prediction, y: Tensor) -> None:
        """Fit the temperature and the bias."""
        self.calibration.fit(raw.probs, nn.functional.one_hot(y, len(self.names)))

    def losses(self, calibrated: Prediction, y: Tensor) -> Tensor:
        """Compute the (N,) negative log probabilities of the true classes."""
        return metrics.losses(calibrated.probs, y)

    def logged(self, calibrated: Prediction, y: Tensor) -> dict[str, float]:
        """Give the accuracy and the negative log likelihood."""
        scores = metrics.scores(calibrated.probs, y)
        return {name: scores[name] for name in ("accuracy", "nll")}

    def scores(self, prediction: Prediction, images: Images) -> dict[str, Any]:
        """Give the scores over all images, and those of each class."""
        probs, y = prediction.probs.cpu(), self.encode(images)
        indices = torch.arange(len(self.names))
        predicted, present = probs.argmax(1, True) == indices, y[:, None] == indices
        by_class = metrics.by_label(probs, predicted, present, ~present, self.names)
        return metrics.scores(probs, y) | by_class

    def true_labels(self, images: Images) -> list[Any]:
        """Give each image's class."""
        return [self.names[index] for index in self.encode(images).tolist()]

    def predicted_labels(self, prediction: Prediction) -> list[Any]:
        """Give each image's most probable class."""
        return [self.names[index] for index in prediction.probs.argmax(1).tolist()]


class MultiLabel(Task):
    """Each image has any of several labels. Encoded, they are (N, labels) of 0, 1 and NaN."""

    raw_type = LabelPrediction

    def __init__(self, names: Sequence[Any]) -> None:
        super().__init__(names)
        self.calibration = ProbabilityCalibration((len(self.names), 2))

    def start(self, images: Images, settings: Settings, likelihood: Likelihood) -> None:
        """Tell the likelihood how rare each label is, and make the calibration undo smoothing."""
        assert isinstance(likelihood, Bernoulli)
        likelihood.set_base_rate(y := self.encode(images))
        self.calibration.base_rate.copy_(as_two_classes(self.base_rate(y)))
        self.calibration.floor.copy_(likelihood.smoothing * self.calibration.base_rate)

    def encode(self, images: Images) -> Tensor:
        """Give the labels, which must be 0, 1 or unknown."""
        values = self.values(images)
        if (wrong := np.argwhere((values != 0) & (values != 1) & ~np.isnan(values))).size:
            raise InputError(
                "the bernoulli likelihood needs a column of 0 and 1 for each label; found "
                f"{values[tuple(wrong[0])]:g} for {self.names[wrong[0, 1]]!r}"
            )
        return torch.tensor(values, dtype=torch.float32)

    def base_rate(self, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Give each label's frequency, which is never quite zero or one."""
        counts = 1 if weights is None else weights[:, None]
        return ((counts * y.double()).nansum(0) + 0.5) / ((counts * y.isfinite()).sum(0) + 1)

    def restart(self, base_rate: Tensor, balancing: Tensor) -> None:
        """Set the base rate, and take the fitted bias away."""
        self.calibration.base_rate.copy_(as_two_classes(base_rate))
        self.calibration.bias.zero_()

    def forward(self, raw: LabelPrediction) -> LabelPrediction:
        """Calibrate a raw prediction."""
        return raw.with_probs(self.calibration(as_two_classes(raw.probs))[..., 1])

    def calibrate(self, raw: LabelPrediction, y: Tensor) -> None:
        """Fit one temperature, and a bias for each label."""
        self.calibration.fit(as_two_classes(raw.probs), as_two_classes(y).nan_to_num())

    def losses(self, calibrated: Prediction, y: Tensor) -> Tensor:
        """Sum the negative log probabilities over each image's known labels."""
        probs = calibrated.probs.where(y == 1, 1 - calibrated.probs)
        return -probs.clamp_min(1e-16).log().masked_fill(y.isnan(), 0).sum(1)

    def logged(self, calibrated: Prediction, y: Tensor) -> dict[str, float]:
        """`accuracy` counts the images whose known labels are all right. `nll` is for one label."""
        right = ((calibrated.probs > 0.5) == (y == 1)) | y.isnan()
        return {
            "accuracy": float(right.all(1).double().mean()),
            "nll": float(self.losses(calibrated, y).sum() / y.isfinite().sum()),
        }

    @staticmethod
    def as_classes(probs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Give each known label as a case of two classes: (K, 2) probabilities, and (K,) truths."""
        return as_two_classes(probs[y.isfinite()]), y[y.isfinite()].long()

    def scores(self, prediction: Prediction, images: Images) -> dict[str, Any]:
        """Give the scores over all known labels, and those of each label."""
        probs, y = prediction.probs, self.encode(images)
        ece = metrics.scores(*self.as_classes(probs, y))["ece"]
        by_label = metrics.by_label(probs, probs > 0.5, y == 1, y == 0, self.names)
        return self.logged(prediction, y) | {"ece": ece, "count": len(y)} | by_label

    def _joined(self, present: Tensor) -> list[str]:
        names = np.array(self.names, str)
        return ["|".join(names[row]) for row in present.numpy()]

    def true_labels(self, images: Images) -> list[str]:
        """Give each image's labels, joined by bars."""
        return self._joined(self.encode(images) == 1)

    def predicted_labels(self, prediction: Prediction) -> list[str]:
        """Give the labels whose probability is over one half, joined by bars."""
        return self._joined(prediction.probs > 0.5)


class SkewedEstimate(Estimate):
    """An `Estimate` of which some targets are log-normal. Their intervals are not symmetric."""

    bounds: tuple[Tensor, Tensor]
    modelled: Estimate  # the Gaussian over each target or its logarithm

    @property
    def interval(self) -> tuple[Tensor, Tensor]:
        """The lower and the upper end of the central 95% interval, each (N, targets)."""
        return self.bounds


def _log_densities(estimate: Estimate, y: Tensor) -> Tensor:
    """(N,): under independent Gaussians, of each image's known targets."""
    misfit = (y - estimate.mean).square() / estimate.variance
    return -0.5 * (misfit + (2 * math.pi * estimate.variance).log()).masked_fill(y.isnan(), 0).sum(
        1
    )


class Regression(Task):
    """Each image has continuous targets. Encoded, they are (N, targets), standardised or NaN.

    Attributes:
        is_log: (targets,): whether each is modelled by its logarithm.
        centre: (targets,): the mean of the training targets, or of their logarithms.
        scale: (targets,): their standard deviation.
    """

    raw_type, exported = Estimate, ("mean", "variance")
    is_log: Tensor
    centre: Tensor
    scale: Tensor

    def __init__(self, names: Sequence[Any]) -> None:
        super().__init__(names)
        self.calibration = VarianceCalibration(count := len(self.names))
        self.register_buffer("is_log", torch.zeros(count, dtype=torch.bool))
        self.register_buffer("centre", torch.zeros(count, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(count, dtype=torch.float64))

    @classmethod
    def names_in(cls, images: Images) -> list[Any]:
        """Find the targets' names. Those that have none are y, or y1, y2, …"""
        return column_names(images.columns)

    def start(self, images: Images, settings: Settings, likelihood: Likelihood) -> None:
        """Choose which targets to take the logarithm of, and measure their units."""
        for target, column in enumerate(self.values(images).T):
            name, known = self.names[target], column[~np.isnan(column)]
            if not known.size or np.ptp(known) == 0:
                value = f"{known[0]:g}" if known.size else "unknown"
                raise InputError(f"the target {name!r} is {value} for every image. Leave it out.")
            if settings.log_targets and known.min() <= 0:
                raise InputError(f"the target {name!r} is {known.min():g}, which has no logarithm")
            if settings.log_targets or (settings.log_targets is None and _is_skewed(known)):
                self.is_log[target], known = True, np.log(known)
            self.centre[target], self.scale[target] = known.mean(), known.std()

    def notify_of_logs(self) -> None:
        """Say which targets were found to need their logarithms."""
        for name in np.array(self.names)[self.is_log.numpy(force=True)].tolist():
            notify(
                f"The target {name!r} is positive and strongly skewed, so its logarithm is "
                "modelled. Predictions are in its own units. --no-log-targets turns that off."
            )

    def _modelled(self, values: Tensor) -> Tensor:
        """The values or their logarithms. One that has none counts as very small."""
        smallest = (self.centre - 10 * self.scale).cpu().exp().where(self.is_log.cpu(), 1)
        return values.where(~self.is_log.cpu(), values.where(~(values <= 0), smallest).log())

    def encode(self, images: Images) -> Tensor:
        """Give the standardised targets."""
        values = self._modelled(torch.tensor(self.values(images)))
        return ((values - self.centre.cpu()) / self.scale.cpu()).float()

    def base_rate(self, y: Tensor, weights: Tensor | None = None) -> Tensor:
        """Give the mean and variance of standardised targets, as (2, targets)."""
        return torch.tensor([[0.0], [1.0]], dtype=torch.float64).expand(2, len(self.names))

    def forward(self, raw: Estimate) -> Estimate:
        """Calibrate a raw prediction."""
        return self.calibration(raw)

    def calibrate(self, raw: Estimate, y: Tensor) -> None:
        """Fit a factor and an addend for each variance."""
        self.calibration.fit(raw, y)

    def _unstandardised(self, estimate: Estimate) -> Estimate:
        centre, scale = self.centre.to(estimate.mean), self.scale.to(estimate.mean)
        return Estimate(centre + scale * estimate.mean, scale.square() * estimate.variance)

    def present(self, raw: Estimate, distrust: Callable[[Any], Any]) -> Estimate:
        """Calibrate, widen and unstandardise. Widening does not move a log-normal's mean."""
        calibrated = self(raw)
        trusted, wide = map(self._unstandardised, (calibrated, distrust(calibrated)))
        if not any(self.is_log.tolist()):
            return wide
        is_log = self.is_log.to(wide.mean.device)

        def exp_where_log(exponent: Tensor, otherwise: Tensor) -> Tensor:
            return exponent.where(is_log, 0).clamp_max(300).exp().where(is_log, otherwise)

        mean = exp_where_log(trusted.mean + trusted.variance / 2, wide.mean)
        spread = mean.square() * (exp_where_log(wide.variance, wide.variance) - 1)
        estimate = SkewedEstimate(mean, spread.where(is_log, wide.variance))
        low, high = wide.mean - Z_95 * wide.sd, wide.mean + Z_95 * wide.sd
        estimate.bounds = exp_where_log(low, low), exp_where_log(high, high)
        estimate.modelled = wide
        return estimate

    def losses(self, calibrated: Estimate, y: Tensor) -> Tensor:
        """Compute the (N,) negative log densities of the targets, in the user's units."""
        centre, scale = self.centre.cpu(), self.scale.cpu()
        log_slopes = scale.log() + (centre + scale * y).where(self.is_log.cpu(), 0)
        return log_slopes.masked_fill(y.isnan(), 0).sum(1) - _log_densities(calibrated, y)

    def constant_losses(self, base_rate: Tensor, y: Tensor) -> Tensor:
        """Compute the `losses` of always predicting the training targets' mean and variance."""
        return self.losses(Estimate(*base_rate[:, None]), y)

    def logged(self, calibrated: Estimate, y: Tensor) -> dict[str, float]:
        """Give the mean log density."""
        return {"log_density": -float(self.losses(calibrated, y).mean())}

    def scores(self, prediction: Estimate, images: Images) -> dict[str, Any]:
        """`rmse` is a list for several targets. `coverage` is of all their 95% intervals."""
        values = torch.tensor(self.values(images))
        mean, variance = (
            prediction.modelled if isinstance(prediction, SkewedEstimate) else prediction
        )
        centre, scale = self.centre.cpu(), self.scale.cpu()
        standardised = Estimate((mean - centre) / scale, variance / scale.square())
        y = (self._modelled(values) - centre) / scale
        return self.logged(standardised, y) | {
            "rmse": (values - prediction.mean).square().nanmean(0).sqrt().squeeze().tolist(),
            "coverage": float(prediction.holds(values)[values.isfinite()].double().mean()),
            "count": len(values),
        }

    def true_labels(self, images: Images) -> list[str]:
        """Give each image's first target."""
        return [f"{value:.4g}" for value in self.values(images)[:, 0].tolist()]

    def predicted_labels(self, prediction: Estimate) -> list[str]:
        """Give the first target's mean and standard deviation."""
        pairs = zip(prediction.mean[:, 0].tolist(), prediction.sd[:, 0].tolist(), strict=True)
        return [f"{mean:.4g} ± {sd:.2g}" for mean, sd in pairs]

    def columns(self, prediction: Estimate) -> Columns:
        """Give each target's mean, standard deviation and 95% interval."""
        return interval_columns(self.names, prediction.mean, prediction.sd, *prediction.interval)


def _is_skewed(values: np.ndarray) -> bool:
    """Whether the values are positive, and a log-normal fits them far better than a normal."""
    if values.min() <= 0:
        return False
    logs = np.log(values)
    return bool(np.log(values.std() / logs.std()) - logs.mean() > _LOG_GAIN)


def task_for(likelihood: str | None) -> type[Task]:
    """Give the kind of task that goes with the name of a likelihood."""
    tasks: dict[str | None, type[Task]] = {"gaussian": Regression, "bernoulli": MultiLabel}
    return tasks.get(likelihood, Classification)
