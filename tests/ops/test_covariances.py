"""Every covariance function in every operator: against GPyTorch's, and by the accuracy rule."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import backends, kernels, ops, reference
from dcgp_cuda.errors import BackendError, InputError
from dcgp_cuda.ops import functions
from dcgp_cuda.ops.arguments import Prior
from dcgp_cuda.selfcheck.examples import output_example, whiteners_example
from tests.helpers import assert_accurate_at_shape, assert_gradient, evaluate
from tests.ops import test_algebra

MATERN = ["matern32", "matern52"]
each_matern = pytest.mark.parametrize("kernel", MATERN)
each_operator = pytest.mark.parametrize("operator", OPERATORS)


@dataclass(frozen=True)
class WithKernel(Problem):
    kernel: str = "rbf"

    def call(self, module, inputs):
        return super().call(module, inputs | {"kernel": self.kernel})


def theirs(kernel, a, b, lengthscale, variance):
    """GPyTorch's k(a_i, b_j) for the rows of a and b."""
    gpytorch = pytest.importorskip("gpytorch")
    if kernel == "rbf":
        base = gpytorch.kernels.RBFKernel()
    else:
        base = gpytorch.kernels.MaternKernel(nu={"matern32": 1.5, "matern52": 2.5}[kernel])
    base.to(a).lengthscale = a.new_ones(())
    return variance * base.forward(a / lengthscale, b / lengthscale)


class Dense:
    """The operators' formulas on GPyTorch's kernel matrices, for 3×3 patches without padding."""

    @staticmethod
    def patches(x):
        return functional.unfold(x, 3).mT

    def patch_rbf(self, x, z, lengthscale, variance, kernel, **_):
        k = theirs(
            kernel, z.flatten(1).expand(len(x), -1, -1), self.patches(x), lengthscale, variance
        )
        return k.unflatten(2, (x.shape[2] - 2, -1))

    def patch_rbf_sum(self, w, **rest):
        return (self.patch_rbf(**rest) * w).sum((2, 3))

    def patch_rbf_gram(self, x, x2, w, lengthscale, variance, kernel, **_):
        a, b = torch.broadcast_tensors(self.patches(x)[:, None], self.patches(x2))
        return theirs(kernel, a, b, lengthscale, variance) @ w.flatten() @ w.flatten()

    def patch_rbf_diag(self, x, **rest):
        return self.patch_rbf_gram(x, x, **rest).diagonal()

    def patch_conditional(self, x, z, q_mu, q_sqrt, lengthscale, variance, kernel, **_):
        kuu = theirs(kernel, z.flatten(1), z.flatten(1), lengthscale, variance)
        lower = torch.linalg.cholesky(kuu + 1e-4 * variance * torch.eye(len(z)).to(z))
        kuf = self.patch_rbf(x, z, lengthscale, variance, kernel)
        a = torch.einsum("ij,njhw->nihw", lower.inverse(), kuf)
        s = q_sqrt.tril() if q_sqrt.ndim == 3 else q_sqrt.diag_embed()
        spread = torch.einsum("rij,nihw->nrjhw", s, a).square().sum(2)
        mean = torch.einsum("ri,nihw->nrhw", q_mu, a)
        return mean, variance - a.square().sum(1, keepdim=True) + spread


class WithEqualPatches(WithKernel):
    """Some patches are equal within an image, between images, within z, and between x and z."""

    def inputs(self, dtype, device="cpu"):
        inputs = super().inputs(dtype, device)
        x = inputs["x"].detach()
        x[0, :, -3:, -3:] = x[0, :, :3, :3]
        if "x2" in inputs:
            inputs["x2"].detach()[0] = x[0]
        if "z" in inputs:
            inputs["z"].detach()[:2] = x[0, :, :3, :3]
        return inputs


def test_python_and_the_build_know_the_same_covariance_functions():
    assert sorted(kernels.KERNELS) == sorted(backends.COVARIANCES)
    assert backends.COVARIANCES[:3] == ("rbf", *MATERN)  # exported graphs store these places


@each_operator
@pytest.mark.parametrize("kernel", ["rbf", *MATERN])
@pytest.mark.parametrize("side", [6, 8], ids=["few patches", "many patches"])
def test_values_and_gradients_are_gpytorchs_at_zero_distance_too(backend, operator, kernel, side):
    problem = WithEqualPatches(operator, (2, 2, side, 6), inducing=4, kernel=kernel)
    inputs = problem.inputs(torch.float64, backend.device)
    expected = evaluate(problem, Dense(), inputs)
    for module in ops, reference:
        torch.testing.assert_close(
            evaluate(problem, module, inputs), expected, rtol=1e-9, atol=1e-9
        )


@each_matern
@each_operator
def test_matern_meets_the_accuracy_rule(backend, operator, kernel):
    inducing = 3 if operator == "gram" else 70
    for images in (3, 2, 9, 14), (2, 9, 5, 6):  # the second's distances are saved
        problem = WithKernel(operator, images, padding=(1, 0), inducing=inducing, kernel=kernel)
        assert_accurate_at_shape(problem, backend.device)


@each_matern
@each_operator
def test_matern_meets_the_accuracy_rule_at_zero_distance(backend, operator, kernel):
    assert_accurate_at_shape(WithEqualPatches(operator, kernel=kernel), backend.device)


@each_matern
@test_algebra.each_dtype
def test_matern_in_the_whiteners_and_the_output_layer(backend, kernel, dtype):
    for example in (
        whiteners_example((1, 37, 135), kernel),
        output_example(5, 20, 3, 5, True, kernel),
    ):
        test_algebra.assert_accurate(*example, backend.device, dtype)


@each_matern
def test_positions_join_the_distance_and_layers_may_differ_in_kernel(each_kind, kernel):
    generator = torch.Generator().manual_seed(0)
    z, locations = (
        torch.randn(shape, generator=generator).to(each_kind.device, torch.float64)
        for shape in ((6, 2, 3, 3), (6, 2))
    )
    logs = z.new_tensor([3.0, 1.3, 0.7]).log()
    prior = Prior(z, logs[0], logs[1], 0.0, locations, logs[2])
    rows = torch.cat([z.flatten(1) / 3, locations / 0.7], 1)
    factors = ops.whiteners([prior._replace(kernel=kernel), prior])
    for name, factor in zip((kernel, "rbf"), factors, strict=True):
        assert_gradient((factor.T @ factor).inverse(), theirs(name, rows, rows, 1.0, 1.3))


@pytest.mark.parametrize("kernel", ["rbf", *MATERN])
@pytest.mark.parametrize("module", [ops, reference])
def test_an_infinite_distance_gives_zero_and_a_nan_stays(backend, module, kernel):
    x = torch.tensor([1e30, 1e4, 0.0, torch.nan], device=backend.device).view(4, 1, 1, 1)
    k = module.patch_rbf(x, x[2:3], 1.0, 2.0, kernel=kernel).flatten().cpu()
    torch.testing.assert_close(
        k, torch.tensor([0, 0, 2, torch.nan]), rtol=0, atol=0, equal_nan=True
    )


@each_operator
@pytest.mark.parametrize("module", [ops, reference])
def test_an_unknown_name_is_refused_with_the_known_ones(module, operator):
    problem = WithKernel(operator, kernel="matern")
    with pytest.raises(InputError, match=r"rbf, matern32, matern52.*found 'matern'"):
        problem.call(module, problem.inputs(torch.float32))


def test_a_covariance_function_without_a_functor_is_refused(monkeypatch):
    cauchy = type("Cauchy", (kernels.Kernel,), {"name": "cauchy"})
    monkeypatch.setitem(kernels.KERNELS, "cauchy", cauchy)
    z, zero = torch.ones(2, 1, 1, 1), torch.zeros(())
    with pytest.raises(BackendError, match=r"no functor 'cauchy'.*covariance\.h"):
        ops.whitener(z, 1.0, 1.0, kernel="cauchy")
    with pytest.raises(ValueError, match="no covariance function 99"):  # as from another build
        functions.FORWARD("whitener", [0, 99], [], [z, None, zero, zero, *[None] * 4], False)
