"""What a user might pick instead: two CNNs, and deep kernel learning, which needs gpytorch."""

import gpytorch
import torch
from gpytorch import variational
from torch import Tensor, nn
from torch.nn import functional

from dcgp_cuda import Likelihood, RobustMax, Softmax
from dcgp_cuda.models.novelty_features import Features, outline, texture

Shape = tuple[int, int, int]
FEATURES, INDUCING, KL_WEIGHT = 16, 64, 0.03  # of deep kernel learning
FEW_IMAGES = 3000  # below which the CNN does better with a strong weight decay


class Network(nn.Module):
    """Calling it gives the mean and the variance of what a `likelihood` of ours takes."""

    layers: nn.Sequential
    likelihood: Likelihood

    def optimiser(self, images: int) -> torch.optim.Optimizer:
        """For so many training images, with each group's rate at its peak."""
        return torch.optim.Adam(self.parameters(), 0.003, fused=True)

    def loss(self, x: Tensor, y: Tensor, size: int) -> Tensor:
        """With the Gaussian likelihood, half of the outputs are a variance head."""
        if not isinstance(self.likelihood, Softmax | RobustMax):
            return -self.likelihood.expected_log_prob(*self(x), y).mean()
        smoothing = getattr(self.likelihood, "smoothing", 0.0)
        return functional.cross_entropy(self.layers(x), y, label_smoothing=smoothing)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return (outputs := self.layers(x)), torch.zeros_like(outputs)


class DeepCnn(Network):
    """Six 3×3 convolutions with batch normalisation, under AdamW."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.layers, inputs = nn.Sequential(), shape[0]
        for width in 32, 64, 128:
            for pool in nn.MaxPool2d(2, ceil_mode=True), nn.Identity():
                convolution = nn.Conv2d(inputs, width, 3, padding=1, bias=False)
                self.layers.extend([convolution, pool, nn.BatchNorm2d(width), nn.GELU()])
                inputs = width
        self.layers.extend([nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)])

    def features(self, x: Tensor) -> tuple[Features, Tensor]:
        """What the novelty score is read from, and the outputs. A block stands for a layer."""
        textures = [outline(x)]
        for layer in self.layers:
            x = layer(x)
            if isinstance(layer, nn.BatchNorm2d):
                textures.append(texture(x, jointly=len(textures) == 1))
        return Features.of(textures[:2], textures[2:], x, self.likelihood), x

    def optimiser(self, images: int) -> torch.optim.Optimizer:
        rate, decay = (0.003, 1.5) if images < FEW_IMAGES else (0.01, 0.05)
        return torch.optim.AdamW(self.parameters(), rate, weight_decay=decay, fused=True)


def _two_blocks(shape: Shape, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, width in (shape[0], 32), (32, 64):
        layers.extend(
            [nn.Conv2d(inputs, width, 5), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
        )
    flat = 64 * ((shape[1] - 12) // 4) * ((shape[2] - 12) // 4)
    head = nn.Flatten(), nn.Linear(flat, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, outputs)
    return layers.extend(head)


class ShallowCnn(Network):
    """Two 5×5 convolutions with batch normalisation, and dropout."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.layers = _two_blocks(shape, classes)


class _SparseGP(gpytorch.models.ApproximateGP):
    def __init__(self, classes: int) -> None:
        posterior = variational.CholeskyVariationalDistribution(INDUCING, torch.Size([classes]))
        super().__init__(
            variational.VariationalStrategy(self, torch.randn(INDUCING, FEATURES), posterior)
        )
        # From the prior, where GPyTorch starts, noise drowns the features and nothing is learnt.
        posterior.chol_variational_covar.data.mul_(0.1)
        self.variational_strategy.variational_params_initialized.fill_(1)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        self.kernel.outputscale, self.kernel.base_kernel.lengthscale = 25.0, FEATURES**0.5

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


class DeepKernel(Network):
    """The shallow CNN under a GP for each class, with our likelihood."""

    def __init__(self, shape: Shape, classes: int) -> None:
        super().__init__()
        self.layers = _two_blocks(shape, FEATURES).append(nn.BatchNorm1d(FEATURES, affine=False))
        self.gp = _SparseGP(classes)

    def optimiser(self, images: int) -> torch.optim.Optimizer:
        named = dict(self.named_parameters())
        fast = [named.pop(name) for name in list(named) if name.endswith("variational_mean")]
        groups = [{"params": [*named.values()]}, {"params": fast, "lr": 0.03}]
        return torch.optim.Adam(groups, 0.003, fused=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        f = self.gp(self.layers(x))
        return f.mean.T, f.variance.T

    def loss(self, x: Tensor, y: Tensor, size: int) -> Tensor:
        expected = self.likelihood.expected_log_prob(*self(x), y).mean()
        kl = self.gp.variational_strategy.kl_divergence().sum()
        return KL_WEIGHT * kl / size - expected
