"""The GPyTorch kernel and strategy, against GPflow's values."""

import gpytorch
import pytest
import torch
from gpytorch import variational
from gpytorch.constraints import Positive

from dcgp_cuda import ops, reference
from dcgp_cuda.errors import InputError
from dcgp_cuda.gpytorch import ConvolutionalKernel, InducingPatchStrategy
from tests.helpers import assert_gradient, assert_value, oracle


def by_log():
    return Positive(torch.exp, torch.log)


def kernel_of(case, batch_shape=(), **options):
    shape, size = case["x"].shape[1:], tuple(case["z"].shape[2:])
    options |= {"batch_shape": batch_shape, "lengthscale_constraint": by_log()}
    base = ConvolutionalKernel(shape, size, int(case["stride"]), **options)
    kernel = gpytorch.kernels.ScaleKernel(base, outputscale_constraint=by_log()).to(case["x"])
    base.lengthscale, kernel.outputscale = case["lengthscale"], case["variance"]
    base.raw_w.data.copy_(case["w"] * case["w"].numel())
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


def plain_kernel(case, a, b, diag):
    """The reference, on one pair of batches at a time."""
    if a.ndim > 2 or b.ndim > 2:
        pairs = zip(*torch.broadcast_tensors(a, b), strict=True)
        return torch.stack([plain_kernel(case, *pair, diag) for pair in pairs])
    images = [rows.unflatten(1, case["x"].shape[1:]) for rows in (a, b)]
    rest = case["w"], tuple(case["z"].shape[2:]), case["lengthscale"], case["variance"]
    k = reference.patch_rbf_gram(*images, *rest, stride=int(case["stride"]))
    return k.diagonal() if diag else k


PAIRS = {
    "equal values": lambda x: (x, x.clone()),
    "one storage": lambda x: (x, x),
    "one row differs": lambda x: (x, torch.cat([x[:-1], x[:1]])),
    "expanded": lambda x: (x.expand(2, -1, -1), x.flip(0).expand(2, -1, -1)),
    "expanded twice, and equal": lambda x: (x.expand(2, 2, -1, -1),) * 2,
    "broadcast": lambda x: (x.expand(2, -1, -1), x),
}


@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize("pair", PAIRS)
def test_each_input_of_the_kernel_gets_its_own_gradient(pair, diag):
    case = oracle("conv_kernel")
    inputs = [x.detach().requires_grad_() for x in PAIRS[pair](case["x"].flatten(1)[:3])]
    actual = kernel_of(case)(*inputs, diag=diag).to_dense()
    expected = plain_kernel(case, *inputs, diag)
    assert_value(actual, expected)
    upstream = torch.arange(actual.numel()).view_as(actual).double()
    assert_gradient(*(torch.autograd.grad(k, inputs, upstream) for k in (actual, expected)))


@pytest.mark.parametrize("training", [False, True])
def test_the_strategy_differentiates_its_active_columns_again_and_again(training):
    case = oracle("conv_svgp_gaussian_whitened")
    x = case["x"].flatten(1)
    rows = torch.cat([x[:, :2], x], 1).requires_grad_()
    kernel = kernel_of(case, active_dims=range(2, rows.shape[1]))
    model = Model(case, kernel).train(training)

    images, scales = rows[:, 2:].view_as(case["x"]), (case["lengthscale"], case["variance"])
    k = reference.patch_rbf_sum(images, case["z"], case["w"], *scales, stride=int(case["stride"]))
    a = torch.linalg.cholesky(case["Kuu"]).inverse() @ k.T
    spread = case["q_sqrt"].mT @ a
    prior = plain_kernel(case, rows[:, 2:], rows[:, 2:], False)
    covariance = prior - a.T @ a + spread.mT @ spread
    upstream = torch.arange(covariance.numel()).view_as(covariance).double()

    def loss(mean, variance, covariance):
        return mean.sum() + (variance * upstream[:, 0]).sum() + (covariance * upstream).sum()

    expected = loss(case["q_mu"] @ a, covariance.diagonal(0, 1, 2), covariance)
    (expected,) = torch.autograd.grad(expected, rows)
    for count in 1, 2:
        f = model(rows)
        loss(f.mean, f.variance, f.covariance_matrix).backward()
        assert_gradient(rows.grad, count * expected)


def batch_of_kernels(case, count):
    """A batch whose members differ in every parameter, and each of those members alone."""
    members = [kernel_of(case) for _ in range(count)]
    generator = torch.Generator().manual_seed(0)
    for parameter in (p for member in members for p in member.parameters()):
        parameter.data += 0.3 * torch.randn(parameter.shape, generator=generator)
    batch = kernel_of(case, torch.Size([count]))
    for joint, *parts in zip(*(each.parameters() for each in (batch, *members)), strict=True):
        joint.data.copy_(torch.stack(parts))
    return batch, members


def assert_same_gradients(batch, members):
    for joint, *parts in zip(*(each.parameters() for each in (batch, *members)), strict=True):
        assert_gradient(joint.grad, torch.stack([part.grad for part in parts]))


@pytest.mark.parametrize("diag", [False, True])
@pytest.mark.parametrize("axes", [(), (1,), (2,), (4, 1), (4, 2)])
def test_a_batch_of_kernels_is_its_members(axes, diag):
    case = oracle("conv_kernel")
    batch, members = batch_of_kernels(case, 2)
    x = case["x"].flatten(1)[:3]
    x = x + torch.rand(*axes, 1, 1, generator=torch.Generator().manual_seed(0))
    actual, axis = batch(x, diag=diag).to_dense(), -2 if diag else -3
    inputs = x.expand(*axes[:-1], 2, -1, -1).unbind(-3)
    pairs = zip(members, inputs, strict=True)
    expected = torch.stack([member(own, diag=diag).to_dense() for member, own in pairs], axis)
    torch.testing.assert_close(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    assert_same_gradients(batch, members)
    torch.testing.assert_close(batch[1](x).to_dense(), members[1](x).to_dense())


class Exact(gpytorch.models.ExactGP):
    def __init__(self, x, y, kernel):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(batch_shape=kernel.batch_shape)
        super().__init__(x, y, likelihood.double())
        self.kernel = kernel

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(x.new_zeros(x.shape[:-1]), self.kernel(x))


def test_an_exact_gp_of_two_outputs_predicts_batches_of_candidates():
    """These are the shapes that BoTorch uses."""
    case = oracle("conv_kernel")
    batch, members = batch_of_kernels(case, 2)
    x, new = case["x"].flatten(1), case["x2"].flatten(1)[:2]
    y = torch.arange(2.0 * len(x)).double().view(2, -1).sin()
    candidates = torch.stack([new, new / 2, -new]).requires_grad_()
    joint = Exact(x.expand(2, -1, -1), y, batch).eval()(candidates[:, None])
    for output, member in enumerate(members):
        alone = Exact(x, y[output], member).eval()(candidates)
        found = joint.mean[:, output], joint.covariance_matrix[:, output]
        expected = alone.mean, alone.covariance_matrix
        assert_value(found[0], expected[0])
        assert_value(found[1], expected[1])
        losses = (mean.sum() + covariance.sum() for mean, covariance in (found, expected))
        assert_gradient(*(torch.autograd.grad(f, candidates, retain_graph=True) for f in losses))


def test_the_strategy_gives_each_output_its_own_kernel():
    case = oracle("conv_svgp_gaussian_whitened")
    batch, members = batch_of_kernels(case, len(case["q_mu"]))
    x = case["x"].flatten(1)

    def results(kernel):
        f = Model(case, kernel)(x)
        return torch.cat([f.mean[..., None], f.variance[..., None], f.covariance_matrix], -1)

    actual = results(batch)
    expected = torch.stack([results(member)[output] for output, member in enumerate(members)])
    assert_value(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    assert_same_gradients(batch, members)


def test_the_strategy_takes_half_precision_under_autocast():
    case = oracle("conv_svgp_gaussian_whitened")
    model, x = Model(case).float(), case["x"].flatten(1).bfloat16()
    expected = model(x.float())
    with torch.autocast("cpu", torch.bfloat16):
        f = model(x)
        torch.testing.assert_close((f.mean, f.variance), (expected.mean, expected.variance))


def test_another_kernel_or_unflattened_images_are_refused():
    case = oracle("conv_svgp_gaussian_whitened")
    with pytest.raises(TypeError, match="must be a ConvolutionalKernel"):
        Model(case, kernel_of(case) + gpytorch.kernels.RBFKernel())(case["x"].flatten(1))
    with pytest.raises(ValueError, match="flattened"):
        Model(case)(case["x"])
    with pytest.raises(ValueError, match="active_dims"):
        Model(case)(case["x"].flatten(1)[:, 1:])


@pytest.mark.parametrize("batch_shape", [(), (2,)])
def test_matern_with_a_lengthscale_for_each_channel_is_gpytorchs_own_on_patches(batch_shape):
    torch.manual_seed(0)
    x, z = torch.randn(4, 3, 4, 4).double(), torch.randn(5, 3, 2, 2).double()
    options = {"batch_shape": torch.Size(batch_shape)}
    kernel = ConvolutionalKernel(
        (3, 4, 4), 2, kernel="matern52", ard_num_dims=3, **options
    ).double()
    kernel.lengthscale = 1 + 3 * torch.rand(*batch_shape, 1, 3)
    own = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=12, **options).double()
    own.lengthscale = kernel.lengthscale.repeat_interleave(4, -1)
    patches = torch.nn.functional.unfold(x, 2).mT.flatten(0, 1)
    sums = torch.block_diag(*[kernel.w.flatten()[:9]] * 4)
    prior = sums @ own(patches).to_dense() @ sums.T
    assert_value(kernel(x.flatten(1)).to_dense(), prior)
    assert_value(kernel(x.flatten(1), diag=True), prior.diagonal(0, -2, -1))

    q_mu, q_sqrt = torch.randn(2, 5).double(), torch.eye(5).double().repeat(2, 1, 1)
    f = Model({"q_mu": q_mu, "q_sqrt": q_sqrt, "z": z, "jitter": 0}, kernel)(x.flatten(1))
    lower = torch.linalg.cholesky(own(z.flatten(1)).to_dense())
    k = own(z.flatten(1), patches).to_dense() @ sums.T
    assert_value(
        f.mean, (q_mu[:, None] @ torch.linalg.solve_triangular(lower, k, upper=False))[:, 0]
    )


def test_an_unknown_kernel_and_a_wrong_number_of_lengthscales_are_errors():
    with pytest.raises(ValueError, match="number of channels, 3; found 48"):
        ConvolutionalKernel((3, 4, 4), 2, ard_num_dims=48)
    with pytest.raises(InputError, match="one of rbf"):
        ConvolutionalKernel((3, 4, 4), 2, kernel="cubic")
