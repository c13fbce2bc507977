"""Our model, a small CNN and deep kernel learning on MNIST, at equal training time.

python -m bench.rivals DATA, with DATA as for bench.accuracy. It needs `pip install gpytorch`.
All three see the same shifted images, under Adam with the same shape of schedule.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gpytorch
import torch
from gpytorch import variational
from torch import Tensor, nn
from torch.nn import functional

from dcgp_cuda import data, train
from dcgp_cuda.images import presets
from dcgp_cuda.images.preprocessing import Standardise, augment
from dcgp_cuda.models import categorical, metrics
from dcgp_cuda.training.optimiser import DECAY_SHARE

from .accuracy.experiments import UNFAMILIAR, record
from .speed.measure import machine

SECONDS = {60_000: 90, 1000: 30}  # by the number of training images
CLASSES, FEATURES, INDUCING, BATCH, LEARNING_RATE = 10, 16, 64, 64, 0.003
SETTINGS = presets.preset("mnist")
Predictor = Callable[[data.Split], Tensor]


def _network(outputs: int) -> nn.Sequential:
    def block(inputs: int, channels: int) -> list[nn.Module]:
        return [
            nn.Conv2d(inputs, channels, 5),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]

    head = nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, outputs)
    return nn.Sequential(*block(1, 32), *block(32, 64), *head).to(memory_format=torch.channels_last)


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.network = _network(CLASSES)

    def loss(self, x: Tensor, y: Tensor, size: int) -> Tensor:
        return functional.cross_entropy(self.network(x), y)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).softmax(1)


class _SparseGP(gpytorch.models.ApproximateGP):
    def __init__(self) -> None:
        posterior = variational.CholeskyVariationalDistribution(INDUCING, torch.Size([CLASSES]))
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


class DeepKernel(nn.Module):
    """That network under a GP for each class, with our likelihood and KL weight."""

    def __init__(self) -> None:
        super().__init__()
        self.network = _network(FEATURES).append(nn.BatchNorm1d(FEATURES, affine=False))
        self.gp, self.likelihood = _SparseGP(), categorical.Softmax()

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        f = self.gp(self.network(x))
        return f.mean.T, f.variance.T

    def loss(self, x: Tensor, y: Tensor, size: int) -> Tensor:
        expected = self.likelihood.expected_log_prob(*self._moments(x), y).mean()
        kl = self.gp.variational_strategy.kl_divergence().sum()
        return SETTINGS.kl_weight * kl / size - expected

    def forward(self, x: Tensor) -> Tensor:
        return self.likelihood.predict(*self._moments(x))[0]


def _fit_rival(
    model: nn.Module, training: data.Split, seconds: float
) -> tuple[nn.Module, Predictor]:
    images, labels = torch.from_numpy(training.images), torch.from_numpy(training.labels)
    standardise, began = Standardise(1), time.monotonic()
    standardise.fit(images[:1000])
    named = dict(model.named_parameters())
    fast = [named.pop(name) for name in list(named) if name.endswith("variational_mean")]
    optimiser = torch.optim.Adam([{"params": [*named.values()]}, {"params": fast}], fused=True)
    while True:
        for rows in torch.randperm(len(images)).split(BATCH):
            if (left := 1 - (time.monotonic() - began) / seconds) <= 0:
                model.eval()
                return model, lambda split: torch.cat(
                    [model(standardise(x)) for x in torch.from_numpy(split.images).split(500)]
                )
            for group, factor in zip(optimiser.param_groups, (1, 10), strict=True):
                group["lr"] = factor * LEARNING_RATE * min(1, left / DECAY_SHARE)
            optimiser.zero_grad()
            x = standardise(augment(images[rows], SETTINGS.flip, SETTINGS.shift))
            model.loss(x, labels[rows], len(images)).backward()
            optimiser.step()


def _fit_ours(training: data.Split, seconds: float) -> tuple[nn.Module, Predictor]:
    with tempfile.TemporaryDirectory() as folder:
        classifier = train(training, folder, SETTINGS.updated(minutes=seconds / 60), device="cpu")
    return classifier, lambda split: classifier.predict(split.images, samples=4).probs


FITS = {
    "deep convolutional GP": _fit_ours,
    "CNN": lambda *arguments: _fit_rival(Cnn(), *arguments),
    "deep kernel learning": lambda *arguments: _fit_rival(DeepKernel(), *arguments),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", metavar="DATA", type=Path)
    parser.add_argument("--only", choices=FITS)
    arguments = parser.parse_args()
    root, names = arguments.root, [arguments.only] if arguments.only else FITS
    everything, test = data.training_part(root / "mnist"), data.test_part(root / "mnist")
    for count, seconds in SECONDS.items():
        share = count / len(everything)
        training = everything if share == 1 else everything.hold_out(share, 0)[1]
        for name in names:
            torch.manual_seed(0)
            model, predict = FITS[name](training, seconds)
            with torch.no_grad():
                probs = predict(test).double()
                scores = metrics.scores(probs, torch.from_numpy(test.labels))
                for other in UNFAMILIAR:
                    entropies = map(
                        categorical.entropy,
                        (probs, predict(data.test_part(root / other)[:2000]).double()),
                    )
                    scores[f"auroc {other}"] = metrics.auroc(*entropies)
            result = {
                "images": count,
                "seconds": seconds,
                "machine": machine(torch.device("cpu")),
                "parameters": sum(parameter.numel() for parameter in model.parameters()),
                "scores": {key: round(value, 5) for key, value in scores.items()},
            }
            record("rivals", f"{name}, {count:,} images", result)


if __name__ == "__main__":
    main()
