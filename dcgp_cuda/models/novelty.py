"""How far an image lies from those that a model knows, judged by the model's own layers.

Far from Z a hidden layer falls back to its prior, and hands on an ordinary, constant image that the
next layer is sure of. So neither the entropy nor the last variance shows what is unfamiliar. These
three signs do, each where the others fail:

- early: the input's outline and the texture of the first layer's channels,
- late: the texture of all later layers, and
- margin: how little the last layer favours its best class, where there are classes.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..likelihoods import Categorical, Estimate, Prediction
from .sparse import SparseGP

if TYPE_CHECKING:
    from .convolutional import DeepConvGP, Noise

FLAGGED_FRACTION = 0.012  # of familiar images, at the limit
MIN_HELD_OUT = 20  # fewer cannot tell how sure the model is of images that it has not seen
_MAX_CHANNELS = 64  # of a layer; the cost of more would be cubic
_FOLDS = 5
_LATE_EMPHASIS = 2 / 3  # a late texture that looks like a class's is what makes a model sure of it
_MIN_SD, _MIN_SPREAD = 1e-3, 0.05  # of a feature and of a sign: both are far above rounding
_MIN_TRUST = 1e-3


class Features(NamedTuple):
    """What the three signs are read from, for N images."""

    early: Tensor  # (N, D)
    late: Tensor  # (N, D')
    margin: Tensor  # (N,): the mean of f over the classes, less its largest


class Assessment(NamedTuple):
    """What the novelty score says of N images. Each field is (N,)."""

    novelty: Tensor
    unfamiliar: Tensor
    trust: Tensor  # from 0 to 1: the weight that the model's own prediction keeps


def _texture(x: Tensor, mean_var: Tensor | None = None, jointly: bool = False) -> Tensor:
    """(N, D): each channel's mean and log spread over an image, and the level of its variance.

    `jointly`, a channel's spread is what those before it leave unexplained, which shows a lack of
    colour or of variety.
    """
    rows = x[:, :_MAX_CHANNELS].flatten(2)
    mean = rows.mean(2)
    centred = (rows - mean[..., None]) * rows.shape[2] ** -0.5
    if jointly:
        ridge = 1e-3 * torch.eye(rows.shape[1], device=x.device)
        wide = centred.double()
        lower, _ = torch.linalg.cholesky_ex(ridge.to(wide).baddbmm(wide, wide.mT))
        spread = lower.diagonal(0, 1, 2)
    else:
        spread = torch.linalg.vector_norm(centred, dim=2) + 1e-3
    parts = [mean, spread.log()]
    if mean_var is not None:
        level = mean_var.flatten(1) + 1e-12
        parts += [level.mean(1).log(), level.amax(1).log(), level.log().mean(1)]
    return torch.column_stack([part.double() for part in parts])


def _outline(x: Tensor) -> Tensor:
    """(N, D): an input's texture, and of its channels' mean the roughness and a 4×4 thumbnail."""
    grey = x.mean(1)
    steps = [grey.diff(n, axis) for axis in (1, 2) for n in (1, 2) if grey.shape[axis] > n]
    roughness = [(step.abs().mean((1, 2)) + 1e-2).log() for step in steps]
    thumbnail = functional.adaptive_avg_pool2d(grey[:, None], 4).flatten(1)
    return torch.column_stack([_texture(x, jointly=True), *roughness, thumbnail])


def _observe(
    model: DeepConvGP,
    x: Tensor,
    count: int,
    samples: int,
    whiteners: Sequence[Tensor],
    noise: Noise,
) -> tuple[Tensor, Tensor, Features]:
    """Run the model, and read features from the first sample of the first `count` images."""
    textures = [_outline(x[:count])]

    def observer(sample: Tensor, mean_var: Tensor) -> None:
        textures.append(_texture(sample[:count], mean_var[:count], jointly=len(textures) == 1))

    mean, var = model(x, samples, whiteners, noise, observer)
    f, f_var = mean[0, :count], var[0, :count]
    has_classes = isinstance(model.likelihood, Categorical)
    features = Features(
        torch.column_stack(textures[:2]),
        torch.column_stack([*textures[2:], (f_var.double().mean(1) + 1e-12).log()]),
        f.mean(1) - f.amax(1) if has_classes else f.new_zeros(count),
    )
    return mean, var, features


def _observe_once(
    model: DeepConvGP, x: Tensor, whiteners: Sequence[Tensor], samples: int
) -> tuple[Tensor, Tensor, Features]:
    """Run only the first sample of a prediction that has so many."""
    noise = model.shared_noise(samples)
    return _observe(model, x, len(x), 1, whiteners, lambda layer, x: noise(layer, x)[:1])


def _joined(batches: Iterable[Sequence[Tensor]], axis: int = 0) -> list[Tensor]:
    return [torch.cat(parts, axis) for parts in zip(*batches, strict=True)]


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


def _left_out(rows: Tensor) -> Tensor:
    """Each row's distance from a Gaussian that was fitted without it."""
    distances, folds = torch.empty_like(rows[:, 0]), torch.arange(len(rows)) % _FOLDS
    for fold in folds.unique():
        distances[folds == fold] = _Gaussian.around(rows[folds != fold])(rows[folds == fold])
    return distances


def _limit(scores: Tensor) -> Tensor:
    """The quantile. Where it lies past the greatest score, it follows an exponential tail."""
    middle, high, top = scores.quantile(scores.new_tensor([0.5, 0.9, 1 - FLAGGED_FRACTION]))
    return top + (high - middle) / math.log(5) * max(0, -math.log(FLAGGED_FRACTION * len(scores)))


class Novelty(nn.Module):
    """A fitted novelty score. Calling it on `Features` gives their `Assessment`.

    Attributes:
        middle: (3,): each sign's median among familiar images.
        weight: (3,): its emphasis, divided by the way from there to its 90th percentile.
        limit: The score past which an image is unfamiliar.
        base_rate: What a prediction falls back on where it is not trusted.
        samples: The features come from the first sample of a prediction that has so many.
    """

    middle: Tensor
    weight: Tensor
    limit: Tensor
    base_rate: Tensor
    samples: Tensor

    def __init__(self, early: _Gaussian, late: _Gaussian, base_rate: Tensor, samples: int) -> None:
        super().__init__()
        self.early, self.late = early, late
        for name, shape in ("middle", (3,)), ("weight", (3,)), ("limit", ()):
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("base_rate", base_rate.double().clone())
        self.register_buffer("samples", torch.tensor(samples))

    @classmethod
    @torch.no_grad()
    def fit(
        cls,
        model: DeepConvGP,
        trained: Iterable[Tensor],
        held_out: Iterable[Tensor] | None,
        samples: int,
    ) -> Self:
        """Fit the score to batches of training images, and its limit also to held-out ones.

        `samples` is the number that the model's predictions will usually send through its layers.
        """
        whiteners = model.whiteners()

        def observe(batches: Iterable[Tensor]) -> tuple[Any, Features]:
            passes = [_observe_once(model, x, whiteners, samples) for x in batches]
            mean, var = _joined((each[:2] for each in passes), 1)
            features = Features(*(part.cpu() for part in _joined(each[2] for each in passes)))
            return model.likelihood.predictive(mean.double(), var.double()), features

        prediction, known = observe(trained)
        if not isinstance(prediction, Prediction | Estimate):
            raise TypeError(
                "a novelty score needs a likelihood whose predictive gives a Prediction or an "
                f"Estimate; found {type(prediction).__name__}"
            )
        gaussians = _Gaussian.around(known.early), _Gaussian.around(known.late)
        novelty = cls(*gaussians, prediction.average().cpu(), samples)
        novelty._set_scales(known, None if held_out is None else observe(held_out)[1])
        return novelty.to(model.output.z.device)

    def _set_scales(self, known: Features, unseen: Features | None) -> None:
        """The limit is the higher of what the training and the held-out images ask for."""
        parts = [torch.stack([_left_out(known.early), _left_out(known.late), known.margin], 1)]
        if unseen is not None:
            parts.append(self._signs(unseen))
        uses_margin = unseen is not None and len(unseen.margin) >= MIN_HELD_OUT
        usual = parts[-1 if uses_margin else 0]
        middle, high = usual.quantile(usual.new_tensor([0.5, 0.9]), 0)
        self.middle.copy_(middle)
        emphasis = usual.new_tensor([1, _LATE_EMPHASIS, uses_margin])
        self.weight.copy_(emphasis / (high - middle).clamp_min(_MIN_SPREAD))
        self.limit.copy_(torch.stack([_limit(self._combined(each)) for each in parts]).max())

    def _signs(self, features: Features) -> Tensor:
        early, late = self.early(features.early), self.late(features.late)
        return torch.stack([early, late, features.margin], 1)

    def _combined(self, signs: Tensor) -> Tensor:
        return functional.softplus((signs - self.middle) * self.weight).norm(dim=1)

    def forward(self, features: Features) -> Assessment:
        """Score N images. One whose features overflow is as unfamiliar as can be."""
        scores = self._combined(self._signs(features)).nan_to_num(1e6, 1e6)
        trust = (self.limit - scores).exp().clamp(_MIN_TRUST, 1)
        return Assessment(scores, scores > self.limit, trust)


def make_room(model: DeepConvGP, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Before a model loads a `state_dict`, give it a score of the stored shape, or none."""
    prefix += "novelty."
    stored = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
    model.novelty = None
    if stored:
        early, late = (
            _Gaussian(stored[f"{sign}.centre"], stored[f"{sign}.whitener"])
            for sign in ("early", "late")
        )
        model.novelty = Novelty(early, late, stored["base_rate"], 0).to(model.output.z.device)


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
        samples: How many seeded samples go through the hidden layers.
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
        mean, var, features = _observe(model, both, count, samples, whiteners, noise)
    else:
        mean, var = model(both, samples, whiteners, noise)
        if score is not None:
            features = _observe_once(model, x, whiteners, int(score.samples))[2]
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
    prediction = prediction.towards(model.novelty.base_rate, assessment.trust)
    prediction.novelty, prediction.unfamiliar = assessment.novelty, assessment.unfamiliar
    return prediction


@torch.no_grad()
def unexplained(layer: SparseGP, x: Tensor) -> Tensor:
    """Map the fraction of a layer's prior variance that Z leaves unexplained, 1 − |a|²/σ².

    For images (N, C, H, W) it gives (N, H, W), averaged over the patches that cover each pixel.
    """
    (padded, z, lengthscale), zeros = layer.compared(x), torch.zeros_like(layer.q_mu[:1])
    operands = layer.whitener(z.dtype), zeros, zeros, None, lengthscale, layer.variance
    options = {"stride": layer.stride, "kernel": layer.kernel.name}
    _, var = layer.operators.whitened_conditional(padded, z, *operands, **options)
    fractions = var.flatten(2) / layer.variance
    with_ones = torch.cat([fractions.new_ones(1, 1, fractions.shape[2]), fractions])
    by_pixel = with_ones.expand(-1, math.prod(z.shape[2:]), -1)
    sums = functional.fold(by_pixel, x.shape[2:], z.shape[2:], 1, layer.padding, layer.stride)[:, 0]
    return sums[1:] / sums[0].clamp_min(1)
