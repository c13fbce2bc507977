"""A trained model's evidence lower bound, over all of its training data."""

import copy
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..likelihoods import Bernoulli, Softmax
from ..modules import noise_from
from .convolutional import DeepConvGP

_SAMPLED_TWICE = 2000  # images, which is enough to measure the noise of a sample


class Bound(NamedTuple):
    """The ELBO divided by the number of training images, and its Monte Carlo standard error."""

    elbo: float
    elbo_se: float

    def __str__(self) -> str:
        return f"ELBO for each training image: {self.elbo:.4f} ± {self.elbo_se:.4f}"


@torch.no_grad()
def measure(model: DeepConvGP, batches: Iterable[tuple[Tensor, Tensor]], seed: int = 0) -> Bound:
    """Estimate a model's ELBO with one sample for each image.

    The layers use their running statistics, as a batch's own would tie its images together, and the
    labels are not smoothed. Either would make the result no bound.

    Args:
        model: The model.
        batches: All of its training data, as standardised images and their observations. The first
            batches also give the standard error, so they should be in a random order.
        seed: Decides the samples.
    """
    likelihood = copy.deepcopy(model.likelihood)
    if isinstance(likelihood, Softmax | Bernoulli):
        likelihood.smoothing = 0.0
    whiteners = model.whiteners()
    generator = torch.Generator(model.output.z.device).manual_seed(seed)

    def log_probs(x: Tensor, y: Tensor) -> Tensor:
        mean, var = model(x, 1, whiteners, model.fresh_noise(x))
        return likelihood.expected_log_prob(mean, var, y.to(x.device))[0].double()

    total, count, squares, repeated = 0.0, 0, 0.0, 0
    with noise_from(generator):
        for x, y in batches:
            first = log_probs(x, y)
            total, count = total + float(first.sum()), count + len(x)
            if repeated < _SAMPLED_TWICE:
                squares += float((first - log_probs(x, y)).square().sum())
                repeated += len(x)
    return Bound((total - float(model.kl())) / count, (squares / 2 / repeated / count) ** 0.5)
