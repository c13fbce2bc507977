"""Flags the images that are unlike a model's own, and decides how far to trust it with them.

Those are two decisions. An image that is only brighter or blurrier than the training images is
unfamiliar, yet the model may be right about it. So a second score measures the distance from mildly
perturbed training images, and only an image that is past both limits is distrusted.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..likelihoods import Estimate, Prediction
from . import perturbations
from .novelty_features import Features, observe, observe_once

if TYPE_CHECKING:
    from .convolutional import DeepConvGP

FLAGGED_FRACTION = 0.012  # of familiar images, at the limit
MIN_HELD_OUT = 20  # fewer cannot tell how sure the model is of images that it has not seen
MAX_SCORE = 1e6
_FOLDS = 5
_LATE_EMPHASIS = 2 / 3  # a late texture that looks like a class's is what makes a model sure of it
_MIN_SD, _MIN_SPREAD = 1e-3, 0.05  # of a feature and of a sign: both are far above rounding
_RIDGE, _PRIOR_COUNT = 3.0, 10  # images
_ALLOWANCE = 0.5  # spreads of a sign, for each factor of e by which a class is rare
_MAX_HARM = 0.03  # nats that distrust may add to the loss, under any one perturbation
_MIN_TRUST = 1e-3
_PRETRAINED_TOLERANCE = 0.5  # by which the limit for distrust lies above the one for a flag

Observe = Callable[[Tensor], tuple[Features, Any]]
"""Takes a batch of images, and gives their features and their `Prediction` or `Estimate`."""


class Assessment(NamedTuple):
    """What the novelty score says of N images. Each field is (N,)."""

    novelty: Tensor
    unfamiliar: Tensor
    trust: Tensor  # from 0 to 1: the weight that the model's own prediction keeps

    def applied_to(self, prediction: Any) -> Any:
        """Set a prediction's attributes of the same names, and return it."""
        prediction.novelty, prediction.unfamiliar, prediction.trust = self
        return prediction


def _joined(batches: Iterable[Sequence[Tensor]], axis: int = 0) -> list[Tensor]:
    return [torch.cat(parts, axis) for parts in zip(*batches, strict=True)]


def observe_all(observe: Observe, batches: Iterable[Tensor]) -> tuple[Features, Any]:
    """Give what `observe` does for all batches together, on the CPU."""
    features, predictions = zip(*map(observe, batches), strict=True)
    if not isinstance(predictions[0], Prediction | Estimate):
        raise TypeError(
            "a novelty score needs a likelihood whose predictive gives a Prediction or an "
            f"Estimate; found {type(predictions[0]).__name__}"
        )
    return (
        Features(*(part.cpu() for part in _joined(features))),
        type(predictions[0])(*(part.cpu() for part in _joined(predictions))),
    )


class _Gaussian(nn.Module):
    """A Gaussian over features. Calling it gives each row's log squared distance."""

    centre: Tensor
    whitener: Tensor

    def __init__(self, centre: Tensor, whitener: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre.float().clone())
        self.register_buffer("whitener", whitener.float().contiguous().clone())

    @classmethod
    def around(cls, rows: Tensor) -> Self:
        """Fit one to (N, D) rows, with a shrunk covariance."""
        from sklearn.covariance import ledoit_wolf  # slow to import

        sd, centre = torch.std_mean(rows, 0, correction=0)
        sd = sd.clamp_min(_MIN_SD)
        with warnings.catch_warnings(action="ignore"):  # about a single row
            covariance = torch.from_numpy(ledoit_wolf(((rows - centre) / sd).numpy())[0])
        eye = torch.eye(len(sd), dtype=rows.dtype)
        lower = torch.linalg.cholesky(covariance + 1e-3 * eye)
        return cls(centre, torch.linalg.solve_triangular(lower, eye, upper=False).T / sd[:, None])

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.centre) @ self.whitener.double()).square().sum(1).log1p()


def _left_out(rows: Tensor, sources: Tensor) -> Tensor:
    """Give each row's distance from a Gaussian that was fitted to no row of the same source."""
    distances, folds = torch.empty_like(rows[:, 0]), sources % _FOLDS
    for fold in folds.unique():
        others = rows[folds != fold]
        gaussian = _Gaussian.around(others if len(others) else rows)
        distances[folds == fold] = gaussian(rows[folds == fold])
    return distances


def _quantile(scores: Tensor) -> Tensor:
    """Find what the flagged fraction exceeds. Past the greatest score, the tail is exponential."""
    middle, high, top = scores.quantile(scores.new_tensor([0.5, 0.9, 1 - FLAGGED_FRACTION]))
    return top + (high - middle) / math.log(5) * max(0, -math.log(FLAGGED_FRACTION * len(scores)))


def _middle_and_spread(signs: Tensor) -> tuple[Tensor, Tensor]:
    """Give each column's median, and the way from there to its 90th percentile."""
    middle, high = signs.quantile(signs.new_tensor([0.5, 0.9]), 0)
    return middle, (high - middle).clamp_min(_MIN_SPREAD)


def _class_offsets(signs: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    """Find how much higher the (N, 3) signs usually are in each class, by a ridge regression.

    A rare class lies far from Gaussians that the others dominate, and would be flagged for that.
    Its few images are also learnt by heart, and new ones lie further out, so it gets an allowance.

    Returns:
        The (classes, 3) offsets, and each image's signs less the offsets that the others give it.
    """
    ridge = _RIDGE * torch.eye(probs.shape[1], dtype=probs.dtype)
    solved, centred = torch.linalg.solve(probs.T @ probs + ridge, probs.T), signs - signs.mean(0)
    offsets, leverage = solved @ centred, (probs * solved.T).sum(1, keepdim=True)
    rest = signs.mean(0) + (centred - probs @ offsets) / (1 - leverage)
    rarity = ((len(probs) + _PRIOR_COUNT) / (probs.square().sum(0) + _PRIOR_COUNT)).log()
    allowance = _ALLOWANCE * rarity[:, None] * _middle_and_spread(rest)[1]
    return offsets + allowance, rest - probs @ allowance


class Score(nn.Module):
    """How far images lie from a set of others: ‖softplus((signs − usual signs) · weight)‖.

    Attributes:
        middle: (3,): each sign's median in that set.
        offsets: (classes, 3): what each class or label adds to it.
        weight: (3,): each sign's emphasis, divided by the way from there to its 90th percentile.
        limit: The score past which an image is too far.
    """

    middle: Tensor
    offsets: Tensor
    weight: Tensor
    limit: Tensor

    def __init__(self, early: _Gaussian, late: _Gaussian, classes: int) -> None:
        super().__init__()
        self.early, self.late = early, late
        shapes = {"middle": (3,), "offsets": (classes, 3), "weight": (3,), "limit": ()}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape))

    def signs(self, features: Features) -> Tensor:
        """Give the (N, 3) signs, less the offsets of the classes that the images seem to be of."""
        signs = [self.early(features.early), self.late(features.late), features.margin]
        return torch.stack(signs, 1) - features.probs @ self.offsets.double()

    def fit_offsets(self, features: Features, sources: Tensor) -> Tensor:
        """Fit the offsets to the set's own images, and give the signs that new ones would have."""
        distances = [_left_out(rows, sources) for rows in (features.early, features.late)]
        signs = torch.stack([*distances, features.margin], 1)
        offsets, signs = _class_offsets(signs, features.probs)
        self.offsets.copy_(offsets)
        return signs

    def fit_scales(self, signs: Tensor, emphasis: Sequence[float]) -> None:
        """Set `middle` and `weight` by the (N, 3) signs of ordinary images."""
        middle, spread = _middle_and_spread(signs)
        self.middle.copy_(middle)
        self.weight.copy_(signs.new_tensor(emphasis) / spread)

    def combined(self, signs: Tensor) -> Tensor:
        """Give the (N,) scores. An image whose features overflow is as far as can be."""
        excesses = functional.softplus((signs - self.middle) * self.weight)
        return excesses.norm(dim=1).nan_to_num(MAX_SCORE, MAX_SCORE)


def _score_around(features: Features) -> Score:
    gaussians = _Gaussian.around(features.early), _Gaussian.around(features.late)
    return Score(*gaussians, features.probs.shape[1])


def _weights(kinds: Tensor, probs: Tensor) -> Tensor:
    """Give the (kinds, N) weights of each kind's mean, in which all classes count alike."""
    present = probs.round()
    weights = functional.one_hot(kinds).T * (1 / len(probs) + present @ (1 / (present.sum(0) + 1)))
    return weights / weights.sum(1, keepdim=True)


def _trust(excess: Tensor, tolerant_excess: Tensor) -> Tensor:
    """Give exp(−e), where e is the lesser of the amounts by which the scores pass their limits."""
    return (-excess.minimum(tolerant_excess)).clamp(math.log(_MIN_TRUST), 0).exp()


class Novelty(nn.Module):
    """A fitted novelty score. Calling it on `Features` gives their `Assessment`.

    Attributes:
        strict: The distance from the training images. Past its limit, an image is unfamiliar.
        tolerant: The distance from perturbed ones. Past its limit too, an image is distrusted.
        base_rate: What a prediction falls back on where it is not trusted.
        samples: The features come from the first sample of a prediction that has so many or, if
            that is 0, from the layers' means.
        pretrained: Present if the model's input is a pretrained network's features. Perturbed
            images would each cost a pass through that network, so `tolerant` is then `strict` with
            a higher limit.
    """

    base_rate: Tensor
    samples: Tensor
    pretrained: Tensor | None

    def __init__(
        self,
        strict: Score,
        tolerant: Score,
        base_rate: Tensor,
        samples: int,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.strict, self.tolerant = strict, tolerant
        self.register_buffer("base_rate", base_rate.double().cpu().clone())
        self.register_buffer("samples", torch.tensor(samples))
        self.register_buffer("pretrained", torch.tensor(True) if pretrained else None)

    @property
    def is_pretrained(self) -> bool:
        """Whether the model's input is a pretrained network's features."""
        return self.pretrained is not None

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        observe: Observe,
        trained: Iterable[Tensor],
        held_out: Iterable[Tensor] | None,
        samples: int,
        base_rate: Tensor | None = None,
        pretrained: bool = False,
    ) -> Self:
        """Fit both scores and their limits, on the CPU.

        Args:
            observe: The model, as `observer` gives it.
            trained: Batches of training images. The first few hundred are also perturbed.
            held_out: Batches of images that training did not see, which the limit must suit too.
            samples: The number that `observe` was made for.
            base_rate: What `towards` takes. By default, it is the training images' mean prediction.
            pretrained: Whether the batches are a pretrained network's features.
        """
        first: list[Tensor] = []

        def keeping_the_first(batch: Tensor) -> tuple[Features, Any]:
            if sum(map(len, first)) < perturbations.COPIES:
                first.append(batch)
            return observe(batch)

        known, prediction = observe_all(keeping_the_first, trained)
        unseen = None if held_out is None else observe_all(observe, held_out)[0]
        base_rate = prediction.average() if base_rate is None else base_rate
        if pretrained:
            novelty = cls(score := _score_around(known), score, base_rate, samples, pretrained)
            novelty._fit_strict(known, unseen)
            return novelty

        sources, kinds = perturbations.plan(sum(map(len, first)))
        copies = perturbations.perturbed(torch.cat(first), len(first[0]))
        perturbed, perturbed_prediction = observe_all(observe, copies)
        novelty = cls(_score_around(known), _score_around(perturbed), base_rate, samples)
        novelty._fit_strict(known, unseen)
        original = type(prediction)(*(part[sources] for part in prediction))
        weights = _weights(kinds, known.probs[sources])
        novelty._fit_tolerant(perturbed, sources, weights, perturbed_prediction, original)
        return novelty

    @torch.no_grad()
    def refit(self, known: Features, unseen: Features | None, base_rate: Tensor) -> None:
        """Fit the strict score again, on the CPU, for a model that has learnt more.

        An image that it no longer flags is not distrusted either, so the tolerant score can stay.

        Args:
            known: The features of the old training images and the new.
            unseen: Those of images that training did not see.
            base_rate: What `towards` takes.
        """
        self.strict, self.base_rate = _score_around(known), base_rate.double().clone()
        added = len(self.strict.offsets) - len(self.tolerant.offsets)
        self.tolerant.offsets = functional.pad(self.tolerant.offsets, (0, 0, 0, added))
        self._fit_strict(known, unseen)

    def _fit_strict(self, known: Features, unseen: Features | None) -> None:
        """The limit is the higher of what the training and the held-out images ask for."""
        score = self.strict
        parts = [score.fit_offsets(known, torch.arange(len(known.margin)))]
        if unseen is not None:
            parts.append(score.signs(unseen))
        uses_margin = unseen is not None and len(unseen.margin) >= MIN_HELD_OUT
        # On pretrained features the late sign is f's variance, which is low for training images.
        late = 0 if self.is_pretrained else _LATE_EMPHASIS
        score.fit_scales(parts[-1 if uses_margin else 0], [1, late, uses_margin])
        score.limit.copy_(torch.stack([_quantile(score.combined(each)) for each in parts]).max())
        if self.is_pretrained:
            self.tolerant = copy.deepcopy(score)
            self.tolerant.limit += _PRETRAINED_TOLERANCE

    def _fit_tolerant(
        self, features: Features, sources: Tensor, weights: Tensor, prediction: Any, original: Any
    ) -> None:
        """The limit is the lowest at which distrust does no harm under any kind of perturbation.

        The truth about a perturbed image is taken to be what is predicted of its original. Where a
        perturbation misleads the model, distrust is a gain, so it leaves the limit low.
        """
        score, signs = self.tolerant, self.tolerant.fit_offsets(features, sources)
        score.fit_scales(signs, [1, 1, 0])
        scores, losses = score.combined(signs), prediction.cross_entropy(original)
        excess = self.strict.combined(self.strict.signs(features)) - self.strict.limit
        for limit in scores.quantile(torch.linspace(0, 1 - FLAGGED_FRACTION, 100).to(scores)):
            distrusted = prediction.towards(self.base_rate, _trust(excess, scores - limit))
            if (weights @ (distrusted.cross_entropy(original) - losses)).max() <= _MAX_HARM:
                break
        score.limit.copy_(limit)

    def forward(self, features: Features) -> Assessment:
        """Assess N images."""
        both = self.strict, self.tolerant
        novelty, distance = (score.combined(score.signs(features)) for score in both)
        trust = _trust(novelty - self.strict.limit, distance - self.tolerant.limit)
        return Assessment(novelty, novelty > self.strict.limit, trust)


def observer(
    model: DeepConvGP,
    samples: int,
    preprocess: Callable[[Tensor], Tensor] = lambda x: x,
    calibrate: Callable[[Any], Any] = lambda prediction: prediction,
    pretrained: bool = False,
) -> Observe:
    """Wrap a model for `Novelty.fit`.

    Args:
        model: The model.
        samples: The number that its predictions will usually send through its layers.
        preprocess: Turns a batch of images into its input.
        calibrate: Turns its likelihood's prediction into the one that distrust will act on.
        pretrained: Whether its input is a pretrained network's features.
    """
    whiteners = model.whiteners()

    def observe(images: Tensor) -> tuple[Features, Any]:
        x = preprocess(images)
        mean, var, features = observe_once(model, x, whiteners, samples, pretrained)
        return features, calibrate(model.likelihood.predictive(mean.double(), var.double()))

    return observe


def make_room(model: DeepConvGP, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Before a model loads a `state_dict`, give it a score of the stored shape, or none."""
    prefix += "novelty."
    stored = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}

    def score(name: str) -> Score:
        early, late = (
            _Gaussian(stored[f"{name}.{sign}.centre"], stored[f"{name}.{sign}.whitener"])
            for sign in ("early", "late")
        )
        return Score(early, late, len(stored[f"{name}.offsets"]))

    model.novelty = None
    if stored:
        scores = score("strict"), score("tolerant")
        novelty = Novelty(*scores, stored["base_rate"], 0, "pretrained" in stored)
        model.novelty = novelty.to(model.output.z.device)


def assess(
    model: DeepConvGP,
    x: Tensor,
    samples: int,
    whiteners: Sequence[Tensor],
    mirror: bool = False,
    novelty: bool = True,
) -> tuple[Tensor, Tensor, Assessment | None]:
    """Run a model for a prediction, and score the images' novelty on the way.

    Args:
        model: The model.
        x: The images, (N, C, H, W).
        samples: How many seeded samples go through the hidden layers, or 0 for their means.
        whiteners: The model's.
        mirror: Whether the mirror image goes through them too, with as many samples.
        novelty: Whether the assessment is wanted.

    Returns:
        The mean and variance of f in float64, both (all samples, N, R), and the assessment. That
        is None if the model has no novelty score.
    """
    score, count, noise = model.novelty if novelty else None, len(x), model.shared_noise(samples)
    both, features = torch.cat([x, x.flip(3)]) if mirror else x, None
    if score is not None and samples == int(score.samples):
        pretrained = score.is_pretrained
        mean, var, features = observe(model, both, count, samples, whiteners, noise, pretrained)
    else:
        mean, var = model(both, samples, whiteners, noise)
        if score is not None:
            features = observe_once(model, x, whiteners, int(score.samples), score.is_pretrained)[2]
    shape = len(mean) * (1 + mirror), count, mean.shape[-1]
    assessment = None if score is None else score(features)
    return mean.double().reshape(shape), var.double().reshape(shape), assessment


def predict(model: DeepConvGP, batches: Iterable[Tensor], samples: int) -> Any:
    """Give the likelihood's prediction for all batches, flagged and tempered by their novelty."""
    whiteners = model.whiteners()
    passes = [assess(model, x, samples, whiteners) for x in batches]
    prediction = model.likelihood.predictive(*_joined((each[:2] for each in passes), 1))
    if model.novelty is None:
        return prediction
    assessment = Assessment(*_joined(each[2] for each in passes if each[2]))
    return assessment.applied_to(prediction.towards(model.novelty.base_rate, assessment.trust))
