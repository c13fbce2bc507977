"""GPyTorch's two-layer deep GP, as a peer for regression.

It gets our sizes, steps, schedule and KL weight, an identity mean, and k-means inducing points.
A layer's outputs share their kernel and inducing points, which is GPyTorch's fastest form, and it
runs in its usual float32.
"""

import math

import gpytorch
import torch
from gpytorch import variational
from gpytorch.models.deep_gps import DeepGP, DeepGPLayer
from torch import Tensor

from dcgp_cuda import RegressionSettings, Table
from dcgp_cuda.models.initialise import cluster_centres
from dcgp_cuda.ops.update import DECAY_SHARE
from dcgp_cuda.tables.regressor import SAMPLES


class Layer(DeepGPLayer):
    def __init__(self, z: Tensor, hidden: bool) -> None:
        inducing, width = z.shape
        if hidden:
            q = variational.MeanFieldVariationalDistribution(inducing, torch.Size([width]))
            q._variational_stddev.data.fill_(0.1)
        else:
            q = variational.CholeskyVariationalDistribution(inducing)
        strategy = variational.VariationalStrategy(self, z, q)
        strategy.variational_params_initialized.fill_(1)
        super().__init__(strategy, width, width if hidden else None)
        self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=width))
        self.kernel.base_kernel.lengthscale = width**0.5
        self.kernel.outputscale = 0.3 if hidden else 1.0

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


class Model(DeepGP):
    def __init__(self, z: Tensor) -> None:
        super().__init__()
        self.hidden, self.output = Layer(z, hidden=True), Layer(z, hidden=False)
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()
        self.likelihood.noise = 0.01

    def forward(self, x: Tensor, samples: int) -> gpytorch.distributions.MultivariateNormal:
        """For (samples · N) rows. A layer's own call would factorise K many times over."""
        f = self.hidden.variational_strategy(x)
        h = x + torch.distributions.Normal(f.mean.T, f.variance.T.sqrt()).rsample((samples,))
        return self.output.variational_strategy(h.flatten(0, 1))


class Fitted:
    def __init__(self, table: Table) -> None:
        settings = RegressionSettings().suited_to(table)
        self.table, steps = table, settings.steps
        x, y = self.scaled(table)
        generator = torch.manual_seed(0)
        self.model = model = Model(cluster_centres(x, settings.inducing, generator))
        elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, len(x), settings.kl_weight)
        optimiser = torch.optim.Adam(model.parameters(), settings.learning_rate, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: min(1, (1 - step / steps) / DECAY_SHARE)
        )
        samples = settings.samples
        torch.set_flush_denormal(True)  # as our kernels do
        for _ in range(steps):
            rows = torch.randperm(len(x))[: settings.batch_size]
            optimiser.zero_grad()
            (-elbo(model(x[rows], samples), y[rows].repeat(samples))).backward()
            optimiser.step()
            schedule.step()

    def scaled(self, table: Table) -> tuple[Tensor, Tensor]:
        pairs = (table.x, self.table.x), (table.y, self.table.y)
        x, y = (torch.tensor((a - seen.mean(0)) / seen.std(0)).float() for a, seen in pairs)
        return x, y[:, 0]

    @torch.no_grad()
    def scores(self, table: Table) -> dict[str, float]:
        x, y = self.scaled(table)
        parts = [self.model.likelihood(self.model.eval()(rows, SAMPLES)) for rows in x.split(8)]
        mean = torch.cat([part.mean.view(SAMPLES, -1) for part in parts], 1)
        sd = torch.cat([part.variance.view(SAMPLES, -1) for part in parts], 1).sqrt()
        logs = torch.distributions.Normal(mean, sd).log_prob(y).logsumexp(0) - math.log(len(mean))
        scale = float(self.table.y.std())
        return {
            "rmse": scale * float((mean.mean(0) - y).square().mean().sqrt()),
            "log_density": float(logs.mean()) - math.log(scale),
        }
