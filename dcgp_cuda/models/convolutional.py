"""The deep convolutional GP of Blomqvist, Kaski and Heinonen."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from .categorical import Categorical, Probabilities
from .deep import DeepModel
from .layers import HiddenLayer, OutputLayer

PREDICTION_SAMPLES = 8
Prediction = Probabilities


class DeepConvGP(DeepModel[Categorical]):
    """Any number of hidden layers under an output layer, on standardised (N, C, H, W) images."""

    output: OutputLayer

    def __init__(
        self, hidden: Sequence[HiddenLayer], output: OutputLayer, likelihood: Categorical
    ) -> None:
        super().__init__(hidden, output, likelihood)
        self.mirror, self.temperature = False, 1.0

    def whiteners(self) -> list[Tensor]:
        return [layer.whitener() for layer in self.layers]

    def representations(
        self,
        x: Tensor,
        samples: int,
        whiteners: Sequence[Tensor] | None = None,
        seed: int | None = None,
    ) -> Iterator[Tensor]:
        """Draws from each hidden layer in turn, as (samples · N, R, Ho, Wo).

        With a seed, all images share the same noise, so that none depends on its batch.
        """
        n = len(x)
        generator = None if seed is None else torch.Generator().manual_seed(seed)
        for depth, layer in enumerate(self.layers[:-1]):
            # The first layer's input is not random, so its moments serve all draws.
            copies = samples if depth else 1
            whitener = whiteners[depth] if whiteners else None
            mean, var = (moment.unflatten(0, (copies, n)) for moment in layer(x, whitener))
            if generator is None:
                noise = torch.randn(samples, *mean.shape[1:], device=x.device)
            else:
                noise = torch.randn(samples, 1, *mean.shape[2:], generator=generator)
            x = layer.draw(mean, var, noise.to(mean), by_batch=self.training and seed is None)
            yield x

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
        *_, top = x, *self.representations(x, samples, whiteners, seed)
        mean, var = self.output(top, whiteners[-1] if whiteners else None)
        return mean.unflatten(0, shape), var.unflatten(0, shape)

    def expected_log_prob(self, x: Tensor, y: Tensor, samples: int) -> Tensor:
        mean, var = self(x, samples)
        return self.likelihood.expected_log_prob(mean, var, y).mean()

    @torch.no_grad()
    def predict_f(self, x: Tensor, samples: int = PREDICTION_SAMPLES) -> tuple[Tensor, Tensor]:
        """The mean and variance of the mixture over draws, both (N, R)."""
        mean, var = self(x, samples, seed=0)
        return mean.mean(0), var.mean(0) + mean.var(0, correction=0)

    @torch.no_grad()
    def predict(
        self, batches: Tensor | Iterable[Tensor], samples: int = PREDICTION_SAMPLES
    ) -> Prediction:
        """Class probabilities, averaged over draws, for one batch of images or for several."""
        whiteners, parts = self.whiteners(), []
        for x in [batches] if isinstance(batches, Tensor) else batches:
            parts.append(self.likelihood.predictive(*self(x, samples, whiteners, seed=0)))
        return Prediction(*map(torch.cat, zip(*parts, strict=True)))
