"""The deep convolutional GP of Blomqvist, Kaski and Heinonen, from top to bottom.

**A layer** has R functions of a patch. They share a covariance function k of variance σ², and M
inducing patches Z. The posterior is whitened: with L Lᵀ = k(Z, Z) + jitter·I, function r has the
values u_r = L v_r at Z, where

    p(v_r) = N(0, I)        q(v_r) = N(q_mu_r, S_r S_rᵀ)

**A hidden layer** applies its functions to every patch x_p of its input. With a = L⁻¹ k(Z, x_p),

    mean_r = aᵀ q_mu_r      var_r = σ² − |a|² + |S_rᵀ a|²

It passes on a sample, mean + √var · ε, which is an image of R channels.

**The output layer** sums over the patches: f_r(x) = Σ_p w_p g_r(x_p). With
a = L⁻¹ Σ_p w_p k(Z, x_p), and K = k(x_p, x_q) over one image's patches,

    mean_r = aᵀ q_mu_r      var_r = wᵀKw − |a|² + |S_rᵀ a|²

**The model** is trained on the evidence lower bound, which a batch of N images estimates as

    ELBO = (data size / N) Σ_n E[log p(y_n | f_n)] − Σ_layers Σ_r KL[q(v_r) ‖ p(v_r)]

Each of these steps is one fused operator. `dcgp_cuda.reference` has them in plain PyTorch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import reference, threads
from ..likelihoods import Likelihood
from ..modules import FusedModule, noise_on
from ..ops.arguments import Pair, Prior, pair, patches_like
from ..ops.update import ParameterGroup
from . import joint, novelty
from .sparse import Rates, SparseGP

PREDICTION_SAMPLES = 8
MOMENTUM = 0.1  # a training batch's weight in the running statistics
OUTPUT_VARIANCE = 25.0  # at the start: wide enough for confident logits
_NEGLIGIBLE = 2.0**-36  # its square is below float64's rounding, and a power of two rounds nothing

Batches = Tensor | Iterable[Tensor]
Noise = Callable[["HiddenLayer", Tensor], Tensor | None]  # gives a layer's ε, for its input
Observer = Callable[[Tensor, Tensor | None], None]  # takes a layer's sample, and its mean variance


class Sampling(NamedTuple):
    """Asks `HiddenLayer.forward` for a sample. `HiddenLayer.draw` explains the fields."""

    noise: Tensor | None
    draws: int
    normalise: tuple[Tensor, Tensor] | bool
    level: bool


class HiddenLayer(SparseGP):
    """Applies R Gaussian processes to every patch of an image, which makes an image of R channels.

    `layer(x)` gives the mean and variance of that image, and `Sample(layer)(x)` a sample of it. A
    subclass may override `forward(x)` to change the moments. Its samples then follow from those.

    Args:
        z: The inducing patches to start from, (M, C, h, w).
        channels: The number of functions, R.
        lengthscale: The covariance function's lengthscale at the start.
        variance: Its variance σ² at the start.
        q_std: The posterior starts as N(0, q_std² I).
        full: Whether the posterior's covariance is full, and not diagonal.
        stride: The step between patches: an int or (rows, columns), as in `conv2d`.
        padding: The zeros that are added on each side of the input.
        jitter: What is added to the diagonal of k(Z, Z). None stands for 1e-4 σ².
        mean_filter: A fixed linear mean function, as a convolution's weights (R, C, h, w).
        pool: The size of the blocks over which a sample is averaged.
        max_pool: The size of the blocks of which a sample's largest value is taken.
        normalise: Whether samples go through batch normalisation, without a learnt scale.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".
        ard: Whether each input channel has a lengthscale of its own.

    Attributes:
        running_statistics: With `normalise`, each channel's running mean and variance, (2, R).
    """

    mean_filter: Tensor | None
    running_statistics: Tensor | None
    printed = "stride", "padding", "pool", "max_pool"

    def __init__(
        self,
        z: Tensor,
        channels: int,
        *,
        lengthscale: float,
        variance: float = 1.0,
        q_std: float = 0.1,
        full: bool = False,
        stride: Pair = 1,
        padding: Pair = 0,
        jitter: float | None = None,
        mean_filter: Tensor | None = None,
        pool: Pair = 1,
        max_pool: Pair = 1,
        normalise: bool = False,
        kernel: str = "rbf",
        ard: bool = False,
    ) -> None:
        super().__init__(
            z, channels, lengthscale, variance, q_std, full, jitter, stride, padding, kernel, ard
        )
        self.pool, self.max_pool = pair("pool", pool, 1), pair("max_pool", max_pool, 1)
        self.normalise = normalise
        standard = torch.stack([z.new_zeros(channels), z.new_ones(channels)])
        self.register_buffer("mean_filter", mean_filter)
        self.register_buffer("running_statistics", standard if normalise else None)

    def forward(
        self, x: Tensor, whitener: Tensor | None = None, sampling: Sampling | None = None
    ) -> tuple[Tensor, Any]:
        """Compute the mean and variance of each function at each patch.

        Args:
            x: The input images, (N, C, H, W).
            whitener: This layer's L⁻¹, if it has already been computed.
            sampling: Given by `draw`, for a sample in place of the moments.

        Returns:
            The mean and the variance, both (N, R, Ho, Wo), averaged over the blocks of `pool`.
            With `sampling`, the sample and None or its batch's statistics and mean variance.
        """
        x, whitener = self.cast(x), self.given_or_own(whitener)
        if sampling is None:
            return self._moments(x, whitener)
        scaled, z, log_lengthscale = self.scaled(x, self.z)
        mean_filter = self.mean_filter
        if mean_filter is not None and self.scales_channels:
            scaled, z, mean_filter = _with_mean_channels(scaled, z, x, mean_filter)
        sample, statistics, level = self.operators.hidden_layer(
            scaled,
            z,
            whitener,
            *self.stored_posterior(),
            log_lengthscale,
            self.kernel.log_variance,
            mean_filter=mean_filter,
            stride=self.stride,
            padding=self.padding,
            pool=self.pool,
            max_pool=self.max_pool,
            rounded=self.rounded,
            kernel=self.kernel.name,
            **sampling._asdict(),
        )
        return sample, (statistics, level)

    def _moments(self, x: Tensor, whitener: Tensor) -> tuple[Tensor, Tensor]:
        posterior = whitener, self.q_mu, self.log_q_diag.exp(), self.q_lower
        scaled, z, log_lengthscale = self.scaled(x, self.z)
        mean, var = self.operators.whitened_conditional(
            scaled,
            z,
            *posterior,
            log_lengthscale.exp(),
            self.variance,
            stride=self.stride,
            padding=self.padding,
            kernel=self.kernel.name,
        )
        if self.mean_filter is not None:
            mean = mean + reference.convolve(x, self.mean_filter, self.stride, self.padding)
        if self.pool == (1, 1):
            return mean, var
        # Patches are sampled independently, so pooling the moments is pooling the samples.
        mean, var, count = (
            functional.avg_pool2d(moment, self.pool, ceil_mode=True, divisor_override=1)
            for moment in (mean, var, mean.new_ones(1, 1, *mean.shape[2:]))
        )
        return mean / count, var / count.square()

    def noise_shape(self, x: Tensor) -> tuple[int, ...]:
        """Give the shape (R, Ho, Wo) of the moments of one of the (N, C, H, W) images x."""
        grid = patches_like(self.cast(x), self.z, self.stride, self.padding).grid
        return len(self.q_mu), *(-(-n // side) for n, side in zip(grid, self.pool, strict=True))

    def draw(
        self,
        x: Tensor,
        noise: Tensor | None,
        draws: int = 1,
        whitener: Tensor | None = None,
        *,
        momentum: float | None = None,
        level: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Sample mean + √var · ε, then pool and normalise it, all in one fused operator.

        Args:
            x: The input images, (N, C, H, W).
            noise: Either two numbers in [0, 1), from which the operator makes fresh ε as it goes,
                or ε itself as (groups, R, Ho, Wo), each shared by consecutive results. With None,
                ε is zero: the means are passed on, and their variance need not be computed.
            draws: The number of samples of each image.
            whitener: This layer's L⁻¹, if it has already been computed.
            momentum: If given, the batch is normalised by its own statistics, which get this
                weight in the running ones. Otherwise the running ones are used.
            level: Whether to give the variance too, averaged over the channels.

        Returns:
            The samples as (draws · N, R, Hb, Wb), and that variance as (N, Ho, Wo) or None.
        """
        running = self.running_statistics
        normalise: tuple[Tensor, Tensor] | bool = False
        if running is not None:
            by_batch = momentum is not None and self._has_several_values(x, draws)
            normalise = by_batch or (running[0], running[1])
        sampling = Sampling(noise if noise is None else noise.to(self.z), draws, normalise, level)
        if _is_overridden(self):
            sample, statistics, mean_var = reference.sample_moments(
                *self(x), max_pool=self.max_pool, **sampling._asdict()
            )
        else:
            sample, (statistics, mean_var) = self(x, whitener, sampling)
        if running is not None and momentum is not None and statistics is not None:
            running.lerp_(statistics, momentum)
        if mean_var is not None and sample.requires_grad and not _is_overridden(self):
            # The operator's value has no gradient, and the moments' own differs in its rounding.
            again = self(x, whitener)[1].mean(1)
            mean_var = mean_var + (again - again.detach())
        return sample, mean_var

    def _has_several_values(self, x: Tensor, draws: int) -> bool:
        """Whether each channel of the batch has more than one value, and so a variance."""
        _, rows, columns = self.noise_shape(x)
        return rows > self.max_pool[0] or columns > self.max_pool[1] or draws * x.shape[0] > 1

    def parameter_groups(self, rates: Rates) -> dict[nn.Parameter, ParameterGroup]:
        """A tempered layer starts with less variance, so its means must move further."""
        scale = rates.kl_weight**-0.5 * rates.mean_rate * (0.4 if rates.muon else 1)
        return {
            self.z: rates.group(matrix=True),
            self.q_mu: rates.group(scale, matrix=True),
            self.log_q_diag: rates.group(rates.covariance_rate),
        }


def _with_mean_channels(
    scaled: Tensor, z: Tensor, x: Tensor, mean_filter: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the operator's input, Z and filter, so that k sees `scaled` and the linear mean sees x.

    The operator has one input for both. Undoing the scaling in the filter would give the right
    mean, but a wrong gradient for the lengthscales, as the filter gets none. So x goes in as
    further channels, made too small to change any distance, and the filter enlarges them again.
    """
    return (
        torch.cat([scaled, x * _NEGLIGIBLE], 1),
        torch.cat([z, torch.zeros_like(z)], 1),
        torch.cat([torch.zeros_like(mean_filter), mean_filter / _NEGLIGIBLE], 1),
    )


class Sample(nn.Module):
    """A hidden layer as an ordinary module from images to images, as `nn.Sequential` needs.

    Each call gives a fresh sample. As with `BatchNorm2d`, a layer that normalises uses its batch's
    statistics in training mode, and its running ones in `eval()` mode. Add `layer.kl()` to your
    loss.

    Args:
        layer: The layer to sample from.
    """

    def __init__(self, layer: HiddenLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        """Map (N, C, H, W) images to a pooled and normalised sample of shape (N, R, Hb, Wb)."""
        key = torch.rand(2, **noise_on(x.device))
        return self.layer.draw(x, key, momentum=MOMENTUM if self.training else None)[0]


class OutputLayer(SparseGP):
    """The last layer: R weighted sums over an image's patches, f_r(x) = Σ_p w_p g_r(patch p).

    Its posterior covariance is always full. A subclass may override `forward(x)`.

    Args:
        z: The inducing patches to start from, (M, C, h, w).
        outputs: The number of functions, R.
        grid: The rows and columns of patches in an image, (Ho, Wo).
        lengthscale: The covariance function's lengthscale at the start.
        variance: Its variance σ² at the start.
        q_std: The posterior starts as N(0, q_std² I).
        stride: The step between patches: an int or (rows, columns), as in `conv2d`.
        padding: The zeros that are added on each side of the input.
        jitter: What is added to the diagonal of k(Z, Z). None stands for 1e-4 σ².
        locations: Where the inducing patches lie, as (M, 2) rows and columns from −1 to 1. With
            them, the distance between two patches also counts how far apart they lie. That is the
            translation-insensitive convolutional kernel (TICK) of Dutordoir and colleagues.
        normalised: Whether it ends a model with batch normalisation. If such a model is strongly
            tempered, this layer starts with less variance and its means move faster.
        kernel: The covariance function, such as "rbf", "matern32" or "matern52".
        ard: Whether each input channel has a lengthscale of its own.
    """

    def __init__(
        self,
        z: Tensor,
        outputs: int,
        grid: tuple[int, int],
        *,
        lengthscale: float,
        variance: float = OUTPUT_VARIANCE,
        q_std: float = 0.1,
        stride: Pair = 1,
        padding: Pair = 0,
        jitter: float | None = None,
        locations: Tensor | None = None,
        normalised: bool = False,
        kernel: str = "rbf",
        ard: bool = False,
    ) -> None:
        super().__init__(
            z, outputs, lengthscale, variance, q_std, True, jitter, stride, padding, kernel, ard
        )
        self.normalised = normalised
        self.raw_w = nn.Parameter(z.new_ones(grid))
        self.locations = self.log_position_lengthscale = None
        if locations is not None:
            self.locations = nn.Parameter(locations.detach().clone())
            self.log_position_lengthscale = nn.Parameter(z.new_zeros(()))

    @property
    def w(self) -> Tensor:
        """The patch weights, (Ho, Wo). The parameter `raw_w` is these times their number."""
        return self.raw_w / self.raw_w.numel()

    def forward(self, x: Tensor, whitener: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Compute the mean and variance of each output.

        Args:
            x: The input images, (N, C, H, W).
            whitener: This layer's L⁻¹, if it has already been computed.

        Returns:
            The mean and the variance, both (N, R).
        """
        x, z, log_lengthscale = self.scaled(self.cast(x), self.z)
        return self.operators.output_layer(
            x,
            z,
            self.given_or_own(whitener),
            *self.stored_posterior(),
            log_lengthscale,
            self.kernel.log_variance,
            self.raw_w,
            self.locations,
            self.log_position_lengthscale,
            stride=self.stride,
            padding=self.padding,
            kernel=self.kernel.name,
        )

    def prior(self) -> Prior:
        """Give what k(Z, Z) depends on, the inducing patches' positions included."""
        prior = super().prior()
        return prior._replace(
            locations=self.locations, log_position_lengthscale=self.log_position_lengthscale
        )

    def compared(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Give the padded images, Z and one lengthscale. Positions are two more channels."""
        x, z, lengthscale = super().compared(x)
        if self.locations is not None and self.log_position_lengthscale is not None:
            ratio = lengthscale / self.log_position_lengthscale.exp()
            x, z = reference.with_positions(x, z, self.locations, ratio, self.stride)
        return x, z, lengthscale

    def start_variance(self, kl_weight: float) -> float:
        """Give the σ² with which this layer starts training at that KL weight."""
        return min(OUTPUT_VARIANCE, 1000 * kl_weight) if self.normalised else OUTPUT_VARIANCE

    def parameter_groups(self, rates: Rates) -> dict[nn.Parameter, ParameterGroup]:
        """Where the layer starts with less variance, its means must move further."""
        scale = (OUTPUT_VARIANCE / self.start_variance(rates.kl_weight)) ** 0.5
        scale *= rates.mean_rate * (3 if rates.muon else 1)
        return {
            self.z: rates.group(matrix=True),
            self.q_mu: rates.group(scale),
            self.log_q_diag: rates.group(rates.covariance_rate),
        }


class DeepModel(FusedModule):
    """What every deep GP is: layers, a likelihood and the ELBO. A subclass joins the layers.

    Attributes:
        hidden: The hidden layers, from the input on.
        output: The last layer.
        likelihood: p(y | f), for that layer's outputs f.
    """

    training_samples = 1  # through the hidden layers, by default
    max_grad_norm = 0.0  # the trainer shortens a longer gradient to this, unless it is zero

    def __init__(
        self, hidden: Sequence[SparseGP], output: SparseGP, likelihood: Likelihood
    ) -> None:
        super().__init__()
        self.hidden, self.output, self.likelihood = nn.ModuleList(hidden), output, likelihood

    def extra_repr(self) -> str:
        """Show the number of parameters when the model is printed."""
        return f"parameters={sum(each.numel() for each in self.parameters()):_}"

    @property
    def layers(self) -> list[Any]:
        """All layers, from the input to the output."""
        return [*self.hidden, self.output]

    def named_layers(self) -> dict[str, SparseGP]:
        """Give every layer that has a posterior, under the name that messages use for it."""
        return {f"layer {depth}": layer for depth, layer in enumerate(self.layers, 1)}

    def whiteners(self) -> list[Tensor]:
        """Compute each layer's (M, M) matrix L⁻¹. They depend on no input, so can be used again."""
        return self.operators.whiteners([layer.prior() for layer in self.named_layers().values()])

    def kl(self) -> Tensor:
        """Compute KL[q(v) ‖ p(v)], summed over all layers and their functions."""
        layers = self.named_layers().values()
        return self.operators.kl([layer.stored_posterior() for layer in layers])

    def expected_log_prob(
        self, x: Tensor, y: Tensor, samples: int, whiteners: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Estimate E[log p(y_n | f_n)] from so many samples, averaged over the batch."""
        raise NotImplementedError

    def elbo(
        self, x: Tensor, y: Tensor, num_data: int, samples: int | None = None, kl_weight: float = 1
    ) -> Tensor:
        """Estimate the evidence lower bound of a whole data set from one batch of it.

        Args:
            x: The batch's N inputs.
            y: Their observations, as the likelihood takes them.
            num_data: The size of the whole data set.
            samples: How many samples go through the hidden layers for each input.
            kl_weight: The weight of the KL term. Below 1, the result is a tempered objective, and
                no bound on the evidence.

        Returns:
            A 0-d tensor, to be maximised.
        """
        expected = self.expected_log_prob(x, y, samples or self.training_samples)
        return num_data * expected - kl_weight * self.kl()

    def parameter_groups(self, rates: Rates) -> dict[str, ParameterGroup]:
        """Say how the trainer is to move each parameter that requires a gradient, by its name."""
        special: dict[nn.Parameter, ParameterGroup] = {}
        for layer in self.named_layers().values():
            special |= layer.parameter_groups(rates)
        return {
            name: special.get(parameter, rates.group())
            for name, parameter in self.named_parameters()
            if parameter.requires_grad
        }


class DeepConvGP(DeepModel):
    """A deep convolutional GP on standardised images of shape (N, C, H, W).

    `initialise.from_data` builds one that is ready to train, and `fit` trains it. A subclass may
    override `forward`, and must then pass all of its arguments on.

    Args:
        hidden: Any number of hidden layers, from the input on.
        output: The last layer.
        likelihood: p(y | f), for that layer's outputs f.
        symmetric: Whether the prior is invariant to mirroring. Each image and its mirror image then
            go through the hidden layers, and the last layer takes the mean of the two results.
    """

    output: OutputLayer

    def __init__(
        self,
        hidden: Sequence[HiddenLayer],
        output: OutputLayer,
        likelihood: Likelihood,
        symmetric: bool = False,
    ) -> None:
        super().__init__(hidden, output, likelihood)
        if symmetric and not hidden:
            raise ValueError("a symmetric model needs a hidden layer")
        self.symmetric = symmetric
        self.novelty: novelty.Novelty | None = None
        self.register_load_state_dict_pre_hook(novelty.make_room)

    @property
    def views(self) -> int:
        """How many views of each image go through the hidden layers: 2 if symmetric, or else 1."""
        return 2 if self.symmetric else 1

    def _with_views(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.flip(3)]) if self.symmetric else x

    def forward(
        self,
        x: Tensor,
        samples: int = 1,
        whiteners: Sequence[Tensor] | None = None,
        noise: Noise | None = None,
        observer: Observer | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Send samples through the hidden layers, and give the moments of f for each.

        Args:
            x: The images, (N, C, H, W).
            samples: How many samples go through the hidden layers for each image. With 0, each
                layer passes its means on, and uses its running statistics.
            whiteners: The result of `whiteners()`, if it has already been computed.
            noise: Fixed noise from `shared_noise`, with which the layers also use their running
                statistics. By default, the noise is fresh.
            observer: Is called with each hidden layer's sample and its mean variance, or with its
                means and None.

        Returns:
            The mean and variance of f, both (samples, N, R). Where nothing is sampled, the first
            axis has size one.
        """
        whiteners = whiteners or self.whiteners()
        shape = max(samples, 1) if self.hidden else 1, x.shape[0]
        noise = noise if samples else self.shared_noise(0)
        momentum = MOMENTUM if self.training and noise is None else None
        noise, level = noise or self.fresh_noise(x), bool(observer and samples)
        x = self._with_views(x)
        for depth, layer in enumerate(self.layers[:-1]):
            draws = 1 if depth else shape[0]  # the first layer's moments serve all samples
            x, mean_var = layer.draw(
                x, noise(layer, x), draws, whiteners[depth], momentum=momentum, level=level
            )
            if self.symmetric and layer is self.hidden[-1]:
                x = x.unflatten(0, (shape[0], self.views, shape[1])).mean(1).flatten(0, 1)
            if observer:
                observer(x, mean_var)
        mean, var = self.output(x) if _is_overridden(self.output) else self.output(x, whiteners[-1])
        return mean.unflatten(0, shape), var.unflatten(0, shape)

    def fresh_noise(self, x: Tensor, generator: torch.Generator | None = None) -> Noise:
        """Make new noise for one pass: a key for each layer, which its operator expands."""
        keys = iter(torch.rand(len(self.hidden), 2, **noise_on(x.device, generator)))
        return lambda layer, x: next(keys)

    def shared_noise(self, samples: int, seed: int = 0) -> Noise:
        """Make seeded noise for one pass. All images share it, so none depends on its batch."""
        if not samples:
            return lambda layer, x: None
        generator, groups = torch.Generator().manual_seed(seed), samples * self.views
        return lambda layer, x: torch.randn(groups, *layer.noise_shape(x), generator=generator)

    def expected_log_prob(
        self, x: Tensor, y: Tensor, samples: int, whiteners: Sequence[Tensor] | None = None
    ) -> Tensor:
        """Estimate E[log p(y_n | f_n)] from so many samples, averaged over the batch."""
        mean, var = self(x, samples, whiteners)
        logs = self.likelihood.expected_log_prob(mean, var, y)
        if logs.shape != mean.shape[:2]:
            raise ValueError(
                f"expected_log_prob must give the shape (samples, N) = {tuple(mean.shape[:2])}; "
                f"found {tuple(logs.shape)}"
            )
        return logs.mean()

    @torch.no_grad()
    def predict_f(
        self, x: Tensor, samples: int = PREDICTION_SAMPLES, *, full_cov: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Predict f, over all samples through the hidden layers.

        Args:
            x: The images, (N, C, H, W).
            samples: How many samples go through the hidden layers. They are seeded.
            full_cov: Whether to give the covariance between the images, of which there may then
                be 5,000. It is exact without hidden layers.

        Returns:
            The mean, (N, R). Then the variance, (N, R), or each output's covariance, (R, N, N).
        """
        if full_cov:
            return joint.moments(self, x, samples)
        mean, var = self(x, samples, noise=self.shared_noise(samples))
        return mean.mean(0), var.mean(0) + mean.var(0, correction=0)

    @torch.no_grad()
    def sample_f(self, x: Batches, samples: int, seed: int = 0) -> Tensor:
        """Sample f jointly over images, with the moments of `predict_f(x, full_cov=True)`.

        Args:
            x: At most 5,000 images: one batch, (N, C, H, W), or an iterable of batches.
            samples: How many functions to sample.
            seed: Decides them.

        Returns:
            Each function's values, (samples, N, R).
        """
        return joint.sample(self, _each(x), samples, seed, PREDICTION_SAMPLES)

    def predict(
        self, batches: Batches, samples: int = PREDICTION_SAMPLES, differentiable: bool = False
    ) -> Any:
        """Predict y. After `fit_novelty`, the result also says which images are unfamiliar.

        Args:
            batches: One batch of images, (N, C, H, W), or an iterable of batches.
            samples: How many samples go through the hidden layers. They are seeded. With 0, only
                the layers' means do.
            differentiable: Whether the result is to have gradients.

        Returns:
            What the likelihood's `predictive` gives: a `Prediction` for classes.
        """
        with torch.set_grad_enabled(differentiable), threads.for_kernels(self.output.z.device):
            return novelty.predict(self, _each(batches), samples)

    @torch.no_grad()
    def fit_novelty(
        self, trained: Batches, held_out: Batches | None = None, samples: int = PREDICTION_SAMPLES
    ) -> None:
        """Give later predictions a novelty score.

        Args:
            trained: Training images, in one batch or several, which show what is familiar.
            held_out: Images of the same kind that training did not see, which set the limit.
            samples: The number that predictions will usually have. With any other, the score is
                the same, and takes a pass of its own.
        """
        unseen = None if held_out is None else _each(held_out)
        observe = novelty.observer(self, samples)
        fitted = novelty.Novelty.fit(observe, _each(trained), unseen, samples)
        self.novelty = fitted.to(self.output.z.device)

    @torch.no_grad()
    def fit_normalisation(self, batches: Batches) -> None:
        """Measure the running statistics anew, on training images in one batch or several.

        They lag during training, which at a high learning rate costs up to ten points of accuracy.
        """
        if not any(layer.normalise for layer in self.hidden):
            return
        generator, count = torch.Generator().manual_seed(0), 0
        for x in map(self._with_views, _each(batches)):
            count += (size := len(x))
            noise = self.fresh_noise(x, generator)
            for layer in self.layers[:-1]:
                x = layer.draw(x, noise(layer, x), momentum=size / count)[0]

    @contextmanager
    def rounding(self, wanted: bool = True) -> Iterator[None]:
        """Within this, each hidden layer whose input is normalised rounds that and Z to bfloat16.

        k is then the true kernel of slightly moved patches, so σ² − |a|² stays sound.
        """
        pairs = pairwise(self.layers[:-1]) if wanted else ()
        rounded = [layer for below, layer in pairs if below.normalise and not _is_overridden(layer)]
        try:
            for layer in rounded:
                layer.rounded = True
            yield
        finally:
            for layer in rounded:
                layer.rounded = False


def _is_overridden(layer: SparseGP) -> bool:
    """Whether a layer has a `forward` of the user's own, which is given x and nothing else."""
    return type(layer).forward not in (HiddenLayer.forward, OutputLayer.forward)


def _each(batches: Batches) -> Iterable[Tensor]:
    return [batches] if isinstance(batches, Tensor) else batches
