"""How far an image lies from those that a model knows, judged by the model's own layers.

Far from Z a hidden layer falls back to its prior, and hands on an ordinary, constant image that the
next layer is sure of. So neither the entropy nor the last variance shows what is unfamiliar. These
three do, each where the others fail:

- the input's outline and the texture of the first layer's channels,
- the texture of all later layers, and
- how faintly the last layer favours its best class, where there are classes.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

FLAGGED_SHARE = 0.012  # of familiar images, at the limit
MIN_HELD_OUT = 20  # fewer cannot tell how sure the model is of images that it has not seen
_MAX_CHANNELS = 64  # of a layer; the cost of more would be cubic
_FOLDS = 5
_LATE_EMPHASIS = 2 / 3  # a late texture that looks like a class's is what makes a model sure of it
_MIN_SD, _MIN_SPREAD = 1e-3, 0.05  # of a feature and of a sign: both are far above rounding
_MIN_TRUST = 1e-3  # keeps the order of the classes, even in seven digits


class Features(NamedTuple):
    early: Tensor  # (N, D)
    late: Tensor  # (N, D')
    doubt: Tensor  # (N,)


def texture(x: Tensor, level: Tensor | None = None, jointly: bool = False) -> Tensor:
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
    if level is not None:
        level = level.flatten(1) + 1e-12
        parts += [level.mean(1).log(), level.amax(1).log(), level.log().mean(1)]
    return torch.column_stack([part.double() for part in parts])


def outline(x: Tensor) -> Tensor:
    """(N, D): an input's texture, and of its channels' mean the roughness and a 4×4 thumbnail."""
    grey = x.mean(1)
    steps = [grey.diff(n, axis) for axis in (1, 2) for n in (1, 2) if grey.shape[axis] > n]
    roughness = [(step.abs().mean((1, 2)) + 1e-2).log() for step in steps]
    thumbnail = functional.adaptive_avg_pool2d(grey[:, None], 4).flatten(1)
    return torch.column_stack([texture(x, jointly=True), *roughness, thumbnail])


def features_of(textures: Sequence[Tensor], doubt: Tensor, var: Tensor) -> Features:
    """From the input's outline, each layer's texture, the doubt, and the variance of f."""
    late = [*textures[2:], (var.double().mean(1) + 1e-12).log()]
    early = torch.column_stack([*textures[:2]])
    return Features(early, torch.column_stack(late), doubt)


class _Cloud(nn.Module):
    """A Gaussian. Calling it gives each row's log squared distance."""

    centre: Tensor
    whitener: Tensor

    def __init__(self, centre: Tensor, whitener: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre.float())
        self.register_buffer("whitener", whitener.float().contiguous())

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
        distances[folds == fold] = _Cloud.around(rows[folds != fold])(rows[folds == fold])
    return distances


def _limit(scores: Tensor) -> Tensor:
    """The quantile. Where it lies past the greatest score, it follows an exponential tail."""
    middle, high, top = scores.quantile(scores.new_tensor([0.5, 0.9, 1 - FLAGGED_SHARE]))
    return top + (high - middle) / math.log(5) * max(0, -math.log(FLAGGED_SHARE * len(scores)))


class Novelty(nn.Module):
    """Calling it gives the score: the length of the three signs' excess over what is usual."""

    middle: Tensor  # (3,): each sign's median among familiar images
    weight: Tensor  # (3,): its emphasis, over the way from there to its 90th percentile
    limit: Tensor

    def __init__(self, early: _Cloud, late: _Cloud) -> None:
        super().__init__()
        self.early, self.late = early, late
        for name, shape in ("middle", (3,)), ("weight", (3,)), ("limit", ()):
            self.register_buffer(name, torch.zeros(shape))

    @classmethod
    def shaped_like(cls, tensors: dict[str, Tensor]) -> Self:
        """One that its stored `state_dict` can be loaded into."""
        parts = "early", "late"
        return cls(*(_Cloud(tensors[f"{p}.centre"], tensors[f"{p}.whitener"]) for p in parts))

    @classmethod
    def fit(cls, trained: Features, held_out: Features | None) -> Self:
        """From features on the CPU. The limit is the higher of what the two parts ask for."""
        novelty = cls(_Cloud.around(trained.early), _Cloud.around(trained.late))
        parts = [torch.stack([_left_out(trained.early), _left_out(trained.late), trained.doubt], 1)]
        if held_out is not None:
            parts.append(novelty._signs(held_out))
        knows_doubt = held_out is not None and len(held_out.doubt) >= MIN_HELD_OUT
        usual = parts[-1 if knows_doubt else 0]
        middle, high = usual.quantile(usual.new_tensor([0.5, 0.9]), 0)
        novelty.middle.copy_(middle)
        emphasis = usual.new_tensor([1, _LATE_EMPHASIS, knows_doubt])
        novelty.weight.copy_(emphasis / (high - middle).clamp_min(_MIN_SPREAD))
        novelty.limit.copy_(torch.stack([_limit(novelty._combined(each)) for each in parts]).max())
        return novelty

    def _signs(self, features: Features) -> Tensor:
        return torch.stack(
            [self.early(features.early), self.late(features.late), features.doubt], 1
        )

    def _combined(self, signs: Tensor) -> Tensor:
        return functional.softplus((signs - self.middle) * self.weight).norm(dim=1)

    def forward(self, features: Features) -> Tensor:
        """An image whose features overflow is as unfamiliar as can be."""
        return self._combined(self._signs(features)).nan_to_num(1e6, 1e6)

    def trust(self, scores: Tensor) -> Tensor:
        """One up to the limit, then falling smoothly towards zero."""
        return (self.limit - scores).exp().clamp(_MIN_TRUST, 1)
