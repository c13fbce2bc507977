"""A convolutional GP in GPyTorch, on the fused operators, trained with GPyTorch's own ELBO.

python examples/gpytorch_digits.py
"""

import gpytorch
import torch
from gpytorch import variational

from dcgp_cuda import data
from dcgp_cuda.gpytorch import ConvolutionalKernel, InducingPatchStrategy

CLASSES, INDUCING, STEPS = 10, 64, 400


class ConvolutionalGP(gpytorch.models.ApproximateGP):
    def __init__(self, patches: torch.Tensor) -> None:
        q = variational.CholeskyVariationalDistribution(len(patches), torch.Size([CLASSES]))
        strategy = InducingPatchStrategy(self, patches, q)
        super().__init__(variational.IndependentMultitaskVariationalStrategy(strategy, CLASSES))
        self.mean_module = gpytorch.means.ZeroMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(ConvolutionalKernel((1, 8, 8), 6))
        self.covar_module.outputscale, self.covar_module.base_kernel.lengthscale = 25.0, 2.0

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


torch.manual_seed(0)
train, test = data.training_part("digits"), data.test_part("digits")
images, labels = torch.tensor(train.images) / 16, torch.tensor(train.labels)
model = ConvolutionalGP(images[:INDUCING, :, 1:7, 1:7])
likelihood = gpytorch.likelihoods.SoftmaxLikelihood(num_classes=CLASSES, mixing_weights=False)
elbo = gpytorch.mlls.VariationalELBO(likelihood, model, num_data=len(images))
optimiser = torch.optim.Adam(model.parameters(), lr=0.03)
for _ in range(STEPS):
    rows = torch.randint(len(images), (128,))
    optimiser.zero_grad()
    (-elbo(model(images[rows].flatten(1)), labels[rows])).backward()
    optimiser.step()

guesses = model.eval()(torch.tensor(test.images).flatten(1) / 16).mean.argmax(1)
accuracy = (guesses.numpy() == test.labels).mean()
print(f"Test accuracy: {accuracy:.2%}")
