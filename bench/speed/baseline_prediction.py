"""Prediction in plain PyTorch, with every shortcut that ours takes, and all constants folded."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dcgp_cuda import Classifier, Regressor
from dcgp_cuda.likelihoods.predictions import entropy
from dcgp_cuda.models.dense import _matched, _stratified
from dcgp_cuda.models.dense_layers import DenseLayer
from dcgp_cuda.models.novelty_features import Features, outline, texture
from dcgp_cuda.tables.regressor import SAMPLES

from .baseline_model import FLOOR, BaselineModel, Layer, fixed_of
from .baselines import Form, compiled, correlation

_CPU_IMAGES, _GPU_IMAGES = 256, 2048  # in a batch, mirror images included
_CPU_ROWS, _GPU_ROWS = 1024, 1 << 18  # the same for a table's rows, with all their samples


def _means_of(layer: Layer, form: Form) -> Callable[[Tensor], Tensor]:
    """Make a hidden layer that passes on its means: a convolution, an exponential and a product.

    L⁻¹ and the normalisation fold into that product. The scale is positive, so pooling may follow.
    """
    plan = layer.plan
    if hasattr(layer, "mean_filter") or plan.pool != (1, 1):
        raise ValueError("the baseline predicts with neither a mean function nor average pooling")
    weights, bias = (layer.q_mu.double() @ fixed_of(layer)[0]).to(layer.z), None
    if hasattr(layer, "running_statistics"):
        centre, variance = layer.running_statistics
        scale = (variance + 1e-8).rsqrt()
        weights, bias = weights * scale[:, None], -centre * scale
    correlations = form.correlator(layer.z, layer.log_lengthscale.exp(), plan.stride, plan.padding)

    def means(x: Tensor) -> Tensor:
        x = form.linear(correlations(x), weights, bias).permute(0, 3, 1, 2)
        return (
            x
            if plan.max_pool == (1, 1)
            else functional.max_pool2d(x, plan.max_pool, ceil_mode=True)
        )

    return means


class ImageBaseline:
    """What `predict` gives for a classifier that needs no samples, novelty included.

    The novelty score and the calibration are plain PyTorch in the package, and are taken from it.
    """

    @torch.no_grad()
    def __init__(self, classifier: Classifier, form: str, compiles: bool = False) -> None:
        self.classifier, self.model = classifier, BaselineModel(classifier, Form(form))
        *hidden, last = self.model.layers
        self.hidden = [_means_of(layer, self.model.form) for layer in hidden]
        self.fixed, self.device = fixed_of(last), last.z.device
        self.ways = 1 + classifier.mirror
        shape = classifier.model.likelihood.prediction_pairs, self.ways, 1, last.plan.outputs
        noise = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(last.z)
        self.noise = torch.cat([noise, -noise])
        if compiles:
            self._batch = compiled(self._batch)

    def _batch(self, images: Tensor) -> list[Tensor]:
        x, n = self.model.standardised(images), len(images)
        textures = [outline(x)]
        x = torch.cat([x, x.flip(3)]) if self.ways > 1 else x
        for means in self.hidden:
            x = means(x)
            textures.append(texture(x[:n], jointly=len(textures) == 1))
        mean, var = (each.unflatten(0, (self.ways, n)) for each in self.model.output(self.fixed, x))

        late, model = (
            [*textures[2:], (var[0].mean(1).double() + 1e-12).log()],
            self.classifier.model,
        )
        assessment = model.novelty(Features.of(textures[:2], late, mean[0], model.likelihood))
        sampled = torch.addcmul(mean, var.clamp_min(FLOOR).sqrt(), self.noise).softmax(-1)
        probs = sampled.mean((0, 1)).double()
        raw = probs, (total := entropy(probs)), total - entropy(sampled).mean((0, 1))
        return [*self.classifier.present([*raw, *assessment], 0), assessment.novelty]

    @torch.no_grad()
    def __call__(self, images: np.ndarray) -> list[Tensor]:
        """Give the probabilities, the entropy, the mutual information and the novelty."""
        size = (_GPU_IMAGES if self.device.type == "cuda" else _CPU_IMAGES) // self.ways
        batches = torch.from_numpy(images).to(self.device).split(size)
        return [torch.cat(parts).cpu() for parts in zip(*map(self._batch, batches), strict=True)]


def _moments_of(layer: DenseLayer) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """Make the function from a layer's (N, D) rows to its mean and its variance with noise."""
    lengthscale, mean_map = layer.lengthscale, layer.mean_map
    z, floor = layer.z.flatten(1) / lengthscale, layer.variance + layer.noise
    whitener, q_sqrt = layer.variance * layer.whitener(), layer.q_sqrt
    weights, eye = layer.q_mu @ whitener, torch.eye(len(z)).to(z)
    if q_sqrt.ndim == 2:
        matrix, excess = whitener, q_sqrt.square() - 1
    else:  # var = σ² + kᵀ B k, in one product for each output
        matrix, excess = (whitener.T @ (q_sqrt @ q_sqrt.mT - eye) @ whitener).flatten(0, 1), None

    def moments(x: Tensor) -> tuple[Tensor, Tensor]:
        k = correlation(x / lengthscale, z)
        mean, a = functional.linear(k, weights), functional.linear(k, matrix)
        if excess is None:
            var = floor + torch.linalg.vecdot(a.unflatten(1, (-1, len(z))), k[:, None])
        else:
            var = functional.linear(a * a, excess, floor)
        return mean if mean_map is None else mean + x @ mean_map, var

    return moments


class TableBaseline:
    """What `predict` gives for a deep GP of a table, in float64 and with the same samples."""

    @torch.no_grad()
    def __init__(self, regressor: Regressor, compiles: bool = False) -> None:
        self.regressor, layers = regressor, regressor.model.layers
        self.layers = [_moments_of(layer) for layer in layers]
        self.layers = [compiled(layer) if compiles else layer for layer in self.layers]
        generator, self.like = torch.Generator().manual_seed(0), layers[0].z
        self.noises = [
            _matched(regressor.samples, width, generator)
            if regressor.samples < SAMPLES
            else _stratified(torch.rand(SAMPLES, 1, width, generator=generator), 0.5)
            for width in (len(layer.q_mu) for layer in layers[:-1])
        ]

    def _moments(self, depth: int, x: Tensor) -> list[Tensor]:
        batches = x.flatten(0, 1).split(_GPU_ROWS if x.is_cuda else _CPU_ROWS)
        moments = zip(*map(self.layers[depth], batches), strict=True)
        return [torch.cat(parts).unflatten(0, x.shape[:2]) for parts in moments]

    @torch.no_grad()
    def __call__(self, rows: np.ndarray) -> list[Tensor]:
        """Give the mean and the variance."""
        x, units = self.regressor.x_units(torch.from_numpy(rows))[None], self.regressor.y_units
        for depth, noise in enumerate(self.noises):
            mean, var = self._moments(depth, x)
            x = torch.addcmul(mean, var.sqrt(), noise.to(self.like))
        mean, var = self._moments(-1, x)
        mean, var = mean.mean(0), var.mean(0) + mean.var(0, correction=0)
        return [(units.mean + units.std * mean).cpu(), (units.std**2 * var).cpu()]
