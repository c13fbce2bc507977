"""The deep convolutional GP of Blomqvist, Kaski and Heinonen."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .deep import DeepModel
from .hidden import MOMENTUM, HiddenLayer
from .novelty import Features, Novelty, features_of, outline, texture
from .output import OutputLayer
from .task import Task

PREDICTION_SAMPLES = 8

Batches = Tensor | Iterable[Tensor]


def _each(batches: Batches) -> Iterable[Tensor]:
    return [batches] if isinstance(batches, Tensor) else batches


class DeepConvGP(DeepModel[Task]):
    """Any number of hidden layers under an output layer, on standardised (N, C, H, W) images."""

    output: OutputLayer

    def __init__(
        self, hidden: Sequence[HiddenLayer], output: OutputLayer, likelihood: Task
    ) -> None:
        super().__init__(hidden, output, likelihood)
        # These two shape `predict` alone.
        self.mirror = False  # whether half of the draws are for the mirror image
        self.novelty: Novelty | None = None

    @contextmanager
    def rounding(self, wanted: bool = True) -> Iterator[None]:
        """Within it, each hidden layer whose input is normalised rounds that and Z to bfloat16.

        k is then the true kernel of slightly moved patches, so σ² − |a|² stays sound.
        """
        rounded = [b for a, b in pairwise(self.layers[:-1]) if a.normalise] if wanted else []
        try:
            for layer in rounded:
                layer.rounded = True
            yield
        finally:
            for layer in rounded:
                layer.rounded = False

    def noise_keys(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A row for each hidden layer, from which its operator makes fresh noise as it goes."""
        device = generator.device if generator else x.device
        return torch.rand(len(self.hidden), 2, generator=generator, device=device)

    def _draws(
        self,
        x: Tensor,
        samples: int,
        whiteners: Sequence[Tensor],
        seed: int | None,
        made: int = 0,
    ) -> Iterator[tuple[Tensor, Any]]:
        """Each hidden layer's draws. Seeded ones may be the first of `made`, and then come with the
        level of their variance."""
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        keys = self.noise_keys(x) if seed is None else ()
        share = MOMENTUM if self.training and seed is None else None
        for depth, layer in enumerate(self.layers[:-1]):
            # The first layer's input is not random, so its moments serve all draws.
            draws, whitener = 1 if depth else samples, whiteners[depth]
            if generator is None:
                noise = keys[depth]
            else:
                noise = torch.randn(made or samples, *layer.noise_shape(x), generator=generator)
                noise = noise[:samples]
            x, level = layer.draw(x, noise, draws, whitener, share=share, level=bool(made))
            yield x, level

    def representations(
        self,
        x: Tensor,
        samples: int,
        whiteners: Sequence[Tensor] | None = None,
        seed: int | None = None,
    ) -> Iterator[Tensor]:
        """Draws from each hidden layer in turn, as (samples · N, R, Ho, Wo).

        With a seed, all images share the same noise and the stored normalisation, so that none
        depends on its batch.
        """
        whiteners = whiteners or self.whiteners()
        return (draws for draws, _ in self._draws(x, samples, whiteners, seed))

    def forward(
        self,
        x: Tensor,
        samples: int = 1,
        whiteners: Sequence[Tensor] | None = None,
        seed: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The output layer's mean and variance for each draw, both (draws, N, R).

        Without a hidden layer nothing is drawn, and the first axis has size one.
        """
        shape = samples if self.hidden else 1, len(x)
        whiteners = whiteners or self.whiteners()
        *_, top = x, *self.representations(x, samples, whiteners, seed)
        mean, var = self.output(top, whiteners[-1])
        return mean.unflatten(0, shape), var.unflatten(0, shape)

    def expected_log_prob(self, x: Tensor, y: Tensor, samples: int) -> Tensor:
        mean, var = self(x, samples)
        return self.likelihood.expected_log_prob(mean, var, y).mean()

    @torch.no_grad()
    def predict_f(self, x: Tensor, samples: int = PREDICTION_SAMPLES) -> tuple[Tensor, Tensor]:
        """The mean and variance of the mixture over draws, both (N, R)."""
        mean, var = self(x, samples, seed=0)
        return mean.mean(0), var.mean(0) + mean.var(0, correction=0)

    def _observed(
        self, x: Tensor, count: int, samples: int, whiteners: Sequence[Tensor], made: int = 0
    ) -> tuple[Tensor, Tensor, Features]:
        """What `forward` gives, and the features of the first draw of the first `count` images."""
        shape, textures = (samples if self.hidden else 1, len(x)), [outline(x[:count])]
        top = x
        for top, level in self._draws(x, samples, whiteners, 0, made or samples):
            textures.append(texture(top[:count], level[:count], jointly=len(textures) == 1))
        mean, var = self.output(top, whiteners[-1])
        features = features_of(textures, self.likelihood.doubt(mean[:count]), var[:count])
        return mean.unflatten(0, shape), var.unflatten(0, shape), features

    def _each_way(self, samples: int) -> int:
        return math.ceil(samples / 2) if self.mirror else samples

    def _features(self, x: Tensor, whiteners: Sequence[Tensor]) -> Features:
        """Those of a default prediction, at the cost of one draw."""
        return self._observed(x, len(x), 1, whiteners, self._each_way(PREDICTION_SAMPLES))[2]

    @torch.no_grad()
    def fit_normalisation(self, batches: Batches) -> None:
        """Measure its statistics anew. The running ones lag, which at a high learning rate costs
        up to ten points of accuracy."""
        generator, count = torch.Generator().manual_seed(0), 0
        for x in _each(batches) if any(layer.normalise for layer in self.hidden) else ():
            count, size = count + len(x), len(x)
            for layer, key in zip(self.layers, self.noise_keys(x, generator), strict=False):
                x = layer.draw(x, key, share=size / count)[0]

    @torch.no_grad()
    def fit_novelty(self, trained: Batches, held_out: Batches | None = None) -> None:
        """Learn what is familiar from some training images, and where it ends from unseen ones."""
        whiteners = self.whiteners()

        def features(batches: Batches) -> Features:
            parts = zip(*(self._features(x, whiteners) for x in _each(batches)), strict=True)
            return Features(*(torch.cat(part).cpu() for part in parts))

        novelty = Novelty.fit(features(trained), None if held_out is None else features(held_out))
        self.novelty = novelty.to(self.output.z.device)

    def predicted(
        self, x: Tensor, samples: int, whiteners: Sequence[Tensor], adjust: bool = True
    ) -> tuple[Any, Tensor]:
        """The likelihood's prediction and the novelty, which is zero for a model without one."""
        n, both = len(x), torch.cat([x, x.flip(3)]) if self.mirror else x
        if self.novelty is not None and samples == PREDICTION_SAMPLES:
            mean, var, features = self._observed(both, n, self._each_way(samples), whiteners)
        else:
            mean, var = self(both, self._each_way(samples), whiteners, seed=0)
            if self.novelty is not None:
                features = self._features(x, whiteners)
        shape = len(mean) * (1 + self.mirror), n, mean.shape[-1]
        mean, var = mean.double().reshape(shape), var.double().reshape(shape)
        found = self.likelihood.predictive(mean, var)
        scores = mean.new_zeros(n) if self.novelty is None else self.novelty(features)
        trust = torch.ones_like(scores) if self.novelty is None else self.novelty.trust(scores)
        return self.likelihood.adjusted(found, trust) if adjust else found, scores

    def predicted_rows(self, *arguments: Any) -> Tensor:
        """All of `predicted`, side by side."""
        found, scores = self.predicted(*arguments)
        return torch.column_stack([*found, scores])

    def unpacked(self, rows: Tensor) -> Any:
        """Those rows as a `Prediction` or an `Estimate`."""
        prediction = self.likelihood.unpacked(rows[:, :-1])
        if self.novelty is not None:
            prediction.novelty = rows[:, -1].clone()
            prediction.unfamiliar = prediction.novelty > self.novelty.limit.to(rows)
        return prediction

    def predict(
        self, batches: Batches, samples: int = PREDICTION_SAMPLES, differentiable: bool = False
    ) -> Any:
        """Averaged over draws, for one batch of images or for several."""
        with torch.set_grad_enabled(differentiable):
            whiteners = self.whiteners()
            rows = [self.predicted_rows(x, samples, whiteners) for x in _each(batches)]
            return self.unpacked(torch.cat(rows))

    @torch.no_grad()
    def novelty_map(self, x: Tensor) -> Tensor:
        """(N, H, W): the share of the first layer's prior variance that Z leaves unexplained.

        Later layers see too much of the image to tell where.
        """
        return self.layers[0].unexplained(x)
