"""The GPyTorch kernel and strategy, against GPflow's values."""

import gpytorch
import pytest
import torch
from gpytorch import variational
from gpytorch.constraints import Positive

from dcgp_cuda import ops
from dcgp_cuda.gpytorch import ConvolutionalKernel, InducingPatchStrategy
from tests.helpers import assert_gradient, assert_value, oracle


def by_log():
    return Positive(torch.exp, torch.log)


def kernel_of(case):
    shape, size = case["x"].shape[1:], tuple(case["z"].shape[2:])
    base = ConvolutionalKernel(shape, size, int(case["stride"]), lengthscale_constraint=by_log())
    kernel = gpytorch.kernels.ScaleKernel(base, outputscale_constraint=by_log()).to(case["x"])
    base.lengthscale, kernel.outputscale = case["lengthscale"], case["variance"]
    base.raw_w.data = case["w"] * case["w"].numel()
    return kernel


class Model(gpytorch.models.ApproximateGP):
    def __init__(self, case, kernel=None):
        outputs, inducing = case["q_mu"].shape
        q = variational.CholeskyVariationalDistribution(inducing, torch.Size([outputs]))
        q.variational_mean.data, q.chol_variational_covar.data = case["q_mu"], case["q_sqrt"]
        strategy = InducingPatchStrategy(self, case["z"], q, jitter_val=float(case["jitter"]))
        strategy.variational_params_initialized.fill_(1)
        super().__init__(strategy)
        self.kernel = kernel or kernel_of(case)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))


def test_the_kernel_matches_gpflow(device):
    case = oracle("conv_kernel", device)
    kernel, x, x2 = kernel_of(case), case["x"].flatten(1), case["x2"].flatten(1)
    assert_value(kernel(x).to_dense(), case["Kxx"])
    assert_value(kernel(x, x2).to_dense(), case["Kxx2"])
    assert_value(kernel(x, diag=True), case["Kdiag"])
    assert_value(kernel(x[:2], x2[:2], diag=True), case["Kxx2"].diagonal()[:2])
    assert_value(kernel(torch.stack([x, x.flip(0)])).to_dense()[1], case["Kxx"].flip(0, 1))


def test_gpytorchs_elbo_and_its_gradients_match_gpflow(device, monkeypatch):
    monkeypatch.setattr(ops, "patch_rbf_gram", None)  # training never needs it
    case = oracle("conv_svgp_gaussian_whitened", device)
    model, num_data = Model(case), int(case["num_data"])
    likelihood = gpytorch.likelihoods.GaussianLikelihood().to(case["x"])
    likelihood.noise = case["noise_variance"]
    f = model(case["x"].flatten(1))
    assert_value(f.mean.T, case["f_mean"])
    assert_value(f.variance.T, case["f_var"])
    elbo = (
        num_data * gpytorch.mlls.VariationalELBO(likelihood, model, num_data)(f, case["y"].T).sum()
    )
    assert_value(elbo, case["elbo"])

    elbo.backward()
    strategy, base = model.variational_strategy, model.kernel.base_kernel
    q = strategy._variational_distribution
    found = {
        "z": strategy.inducing_points.grad.view_as(case["z"]),
        "w": base.raw_w.grad * case["w"].numel(),
        "lengthscale": base.raw_lengthscale.grad.squeeze() / case["lengthscale"],
        "variance": model.kernel.raw_outputscale.grad / case["variance"],
        "q_mu": q.variational_mean.grad,
        "q_sqrt": q.chol_variational_covar.grad,
    }
    for name, gradient in found.items():
        assert_gradient(gradient, case[f"grad_{name}"])


def test_the_full_covariance_is_the_formulas():
    case = oracle("conv_svgp_gaussian_whitened")
    model, x = Model(case).eval(), case["x"].flatten(1)
    a = torch.linalg.cholesky(case["Kuu"]).inverse() @ case["Kuf"]
    spread = case["q_sqrt"].mT @ a
    expected = model.kernel(x).to_dense() - a.T @ a + spread.mT @ spread
    assert_value(model(x).covariance_matrix, expected)


def test_another_kernel_or_unflattened_images_are_refused():
    case = oracle("conv_svgp_gaussian_whitened")
    with pytest.raises(TypeError, match="must be a ConvolutionalKernel"):
        Model(case, kernel_of(case) + gpytorch.kernels.RBFKernel())(case["x"].flatten(1))
    with pytest.raises(ValueError, match="flattened"):
        Model(case)(case["x"])
