"""A training step of the baseline: the batch, the gradient, and torch's fused Adam beside Muon."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from dcgp_cuda import Classifier, Settings, reference
from dcgp_cuda.data import Images

from .baseline_model import BaselineModel
from .baselines import Form, compiled

_SOFTMAX_PAIRS = 4


class Randomness(NamedTuple):
    """All that is random in a step."""

    moves: Tensor | None  # (2, N, 1)
    coins: Tensor | None  # (N, 1): under a half is a flip
    cuts: Tensor | None  # (2, N): the middle of the square that is cut out, from 0 to 1
    noises: list[Tensor]


def _augmented(images: Tensor, random: Randomness) -> Tensor:
    if random.moves is None:
        return images
    n, channels, height, width = images.shape
    rows, columns = (
        (torch.arange(side, device=images.device) + move).clamp(0, side - 1)
        for side, move in zip((height, width), random.moves, strict=True)
    )
    if random.coins is not None:
        columns = columns.where(random.coins >= 0.5, width - 1 - columns)
    sources = (rows[:, :, None] * width + columns[:, None]).view(n, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, sources).view_as(images)


def _cut(x: Tensor, cuts: Tensor, side: int) -> Tensor:
    down, across = (
        (torch.arange(n, device=x.device) - (cut[:, None] * n).long() + side // 2) // side == 0
        for n, cut in zip(x.shape[2:], cuts, strict=True)
    )
    return x.masked_fill(down[:, None, :, None] & across[:, None, None], 0)


def _muon(parameter: Tensor, gradient: Tensor, momentum: Tensor, rate: Tensor) -> None:
    """In float32, as ours is. torch's own works in bfloat16, which most CPUs emulate."""
    x = gradient.lerp(momentum.lerp_(gradient, 0.2), 0.8).flatten(1)
    tall = x.shape[0] > x.shape[1]
    x = (x.T if tall else x) / (x.norm() + 1e-20)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    direction = (x.T if tall else x).reshape(parameter.shape)
    parameter.addcmul_(direction, rate, value=-(max(x.shape) ** 0.5))


class BaselineStep:
    """It is driven like our `Step`. With `compiles`, torch.compile has all but the fused Adam."""

    def __init__(
        self, classifier: Classifier, data: Images, settings: Settings, form: str, compiles: bool
    ) -> None:
        self.model, self.settings = BaselineModel(classifier, Form(form)), settings
        self.parameters = parameters = self.model.parameters
        self.device = device = self.model.layers[0].z.device
        self.images = torch.from_numpy(data.images).to(device)
        self.labels = torch.from_numpy(data.labels).to(device)
        order = np.random.default_rng([settings.seed, 0, 0]).permutation(len(data))
        self.order = torch.from_numpy(order).to(device).view(-1, settings.batch_size)
        self.rows = self.order[0].clone()

        groups = classifier.model.parameter_groups(settings.rates)
        self.groups = {
            group: [name for name in groups if groups[name] == group] for group in groups.values()
        }
        self.peaks, self.warm_ups = torch.tensor(
            [(settings.learning_rate * group.scale, group.warm_up) for group in self.groups]
        ).T.to(device)
        self.first = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self.second = {name: torch.zeros_like(p) for name, p in parameters.items()}
        self.ages = {name: torch.zeros((), device=device) for name in parameters}
        self.kl_weight = self.model.positions.new_full((), settings.kl_weight / len(data))
        self.done = torch.zeros((), device=device)  # the fraction of the run
        self.elbo_sum = torch.zeros((), dtype=torch.float64, device=device)
        if compiles:
            self._elbo, self._muons = compiled(self._elbo), compiled(self._muons)
            # Apart, as torch 2.13 fails to compile its gather into the whitening's padding.
            self._batch = compiled(self._batch)

    def state(self) -> dict[str, Tensor]:
        kinds = {"first": self.first, "second": self.second, "age": self.ages}
        moments = {f"{kind}.{name}": t for kind in kinds for name, t in kinds[kind].items()}
        return self.model.tensors | moments | {"done": self.done, "elbo_sum": self.elbo_sum}

    def prepare(self, step: int) -> None:
        self.rows.copy_(self.order[step % len(self.order)])

    def draw(self) -> Randomness:
        settings, n, on = self.settings, len(self.rows), {"device": self.device}
        shift, moves, coins = settings.shift, None, None
        if shift or settings.flip:
            moves = torch.randint(-shift, shift + 1, (2, n, 1), **on)
            coins = torch.rand(n, 1, **on) if settings.flip else None
        cuts = torch.rand(2, n, **on) if settings.cutout else None
        shapes = [(settings.samples, n, *cell) for cell in self.model.cells()]
        if self.model.architecture.likelihood == "softmax":
            classes = self.model.layers[-1].plan.outputs
            shapes.append((_SOFTMAX_PAIRS, settings.samples if shapes else 1, n, classes))
        dtype = self.model.layers[0].z.dtype
        return Randomness(
            moves, coins, cuts, [torch.randn(shape, dtype=dtype, **on) for shape in shapes]
        )

    def give(self, drawn: Iterator[Tensor]) -> None:
        """For the check: the random tensors that our step asked torch for, in their order."""
        own = self.draw()
        changes = [None if t is None else next(drawn).view_as(t).to(t) for t in own[:-1]]
        keys = next(drawn)  # from each, a hidden layer's kernel makes its noise
        for noise, key in zip(own.noises, keys, strict=False):
            ours = reference.normal(key, noise[..., 0, 0, 0].numel(), noise[0, 0].numel())
            noise.copy_(ours.reshape(noise.shape))
        for noise in own.noises[len(keys) :]:
            noise.copy_(next(drawn).reshape(noise.shape))
        self.given = Randomness(*changes, own.noises)

    def _batch(self, random: Randomness) -> Tensor:
        return _augmented(self.images.index_select(0, self.rows), random)

    def _elbo(self, images: Tensor, random: Randomness) -> Tensor:
        x = self.model.standardised(images)
        x = x if random.cuts is None else _cut(x, random.cuts, self.settings.cutout)
        return self.model.elbo(x, self.labels[self.rows], random.noises, self.kl_weight)

    def _muons(self, gradients: dict[str, Tensor], rates: dict[str, Tensor]) -> None:
        for name, rate in rates.items():
            _muon(self.parameters[name], gradients[name], self.first[name], rate)

    def with_given_noise(self) -> None:
        self(self.given)

    def __call__(self, random: Randomness | None = None) -> None:
        with self.model.form.tf32():
            self._step(random or self.draw())

    def _step(self, random: Randomness) -> None:
        elbo = self._elbo(self._batch(random), random)
        slopes = torch.autograd.grad(-elbo, [*self.parameters.values()])
        gradients = {name: g.contiguous() for name, g in zip(self.parameters, slopes, strict=True)}
        with torch.no_grad():
            warm = (self.done / self.warm_ups).nan_to_num(1).clamp(0.1, 1)
            rates, muons = self.peaks * warm * ((1 - self.done) / 0.8).clamp(0, 1), {}
            for (group, names), rate in zip(self.groups.items(), rates, strict=True):
                if group.muon:
                    muons |= dict.fromkeys(names, rate)
                    continue
                kinds = self.parameters, gradients, self.first, self.second, self.ages
                *tensors, ages = ([kind[name] for name in names] for kind in kinds)
                options = {"beta1": 0.9, "beta2": group.beta2, "eps": 1e-8, "weight_decay": 0.0}
                options |= {"amsgrad": False, "maximize": False, "capturable": rate.is_cuda}
                adam(*tensors, [], ages, fused=True, lr=rate, **options)
            if muons:
                self._muons(gradients, muons)
            self.elbo_sum += elbo
            self.done += 1 / self.settings.steps
