"""The exact GP, the dense layers, the deep GP's bound and the GP-LVM, against oracles and maths."""

import math

import numpy as np
import pytest
import torch
from threadpoolctl import ThreadpoolController

from dcgp_cuda import BayesianGPLVM, DeepGP, DenseLayer, ExactGP, ops, priors
from dcgp_cuda.errors import InputError
from dcgp_cuda.likelihoods import Mixture
from dcgp_cuda.models import lbfgs
from dcgp_cuda.models.dense_layers import MIN_NOISE
from dcgp_cuda.models.sparse import OFF_DIAGONAL_SCALE
from dcgp_cuda.ops import linalg
from tests.helpers import assert_gradient, assert_value, oracle, whitened


def ard_rbf(a, b, lengthscale, variance):
    a, b = ((rows / lengthscale)[:, :, None, None] for rows in (a, b))
    return ops.patch_rbf(a, b, 1.0, variance).flatten(1)


def assert_log_gradients(model, case, **names):
    logs = {name: getattr(model.kernel, f"log_{name}") for name in ("lengthscale", "variance")}
    logs |= {theirs: getattr(model, f"log_{ours}") for ours, theirs in names.items()}
    for name, log in logs.items():
        assert_gradient(log.grad / case[name], case[f"grad_{name}"])


def test_the_exact_gp_matches_gpflow(device):
    case = oracle("dense_gpr", device)
    kernel = case["lengthscale"], float(case["variance"]), float(case["noise_variance"])
    model = ExactGP(case["x"], case["y"], *kernel)
    value = model.log_marginal_likelihood()
    assert_value(value, case["log_marginal_likelihood"])
    value.backward()
    assert_log_gradients(model, case, noise="noise_variance")
    assert_value(model.predict_f(case["x_test"]), (case["f_mean"], case["f_cov"]))
    ((mean, sd),) = model.mixtures([case["x_test"]], 1)
    assert_value((mean[0], sd[0] ** 2), (case["f_mean"], case["y_var"]))


def test_several_starts_find_what_one_misses():
    x = torch.linspace(-1.7, 1.7, 40).double()[:, None]
    y = 1.4 * (9 * x).sin()
    assert ExactGP(x, y, 3.0, noise=0.5).optimise() < -50  # it calls everything noise
    assert ExactGP.fit(x, y).log_marginal_likelihood() > 0


def test_a_search_leaves_the_cores_to_torch(threads):
    pools, seen = ThreadpoolController().select(threading_layer="pthreads"), set()
    model = ExactGP(torch.eye(3).double(), torch.eye(3).double())

    def objective():
        if torch.is_grad_enabled():
            seen.update((pool["num_threads"], torch.get_num_threads()) for pool in pools.info())
        return model.log_marginal_likelihood()

    with pools.limit(limits=2):
        threads(2)
        lbfgs.maximise(model, objective, 2, {})
        assert {pool["num_threads"] for pool in pools.info()} == {2}
    assert seen == {(1, 2)}


def test_the_exact_gp_refuses_a_size_that_it_cannot_hold():
    rows = torch.zeros(1, 1).expand(10**6, 1)
    with pytest.raises(InputError, match="at most 10,000 rows; found 1,000,000"):
        ExactGP.fit(rows, rows)


@pytest.mark.parametrize("form", ["whitened", "unwhitened"])
def test_one_layer_is_gpflows_svgp(each_kind, form):
    case = oracle(f"dense_svgp_{form}", each_kind.device)
    names = "z", "lengthscale", "variance", "noise_variance", "q_mu", "q_sqrt"
    z, lengthscale, variance, noise, *_ = leaves = [case[name].requires_grad_() for name in names]
    kuu = ard_rbf(z, z, lengthscale, variance) + case["jitter"] * torch.eye(len(z)).to(z)
    q_mu, q_sqrt = whitened(case, torch.linalg.cholesky(kuu))
    diagonal, lower = linalg.split_factor(q_sqrt)
    values = {
        "z": z[:, :, None, None],
        "kernel.log_lengthscale": lengthscale.log(),
        "kernel.log_variance": variance.log(),
        "log_noise": (noise - MIN_NOISE).log().expand(len(q_mu)),
        "q_mu": q_mu,
        "log_q_diag": diagonal.log(),
        "raw_q_lower": lower / OFF_DIAGONAL_SCALE,
    }
    layer = DenseLayer(z, len(q_mu), jitter=float(case["jitter"]))
    layer.load_state_dict(values)
    assert_value(layer(case["x_test"]), (case["f_mean"], case["f_var"]))
    assert_value(layer.kl(), case["kl"])
    elbo = DeepGP([], layer).elbo(case["x"], case["y"], int(case["num_data"]))
    assert_value(elbo, case["elbo"])
    elbo.backward()
    upstream = [layer.get_parameter(name).grad for name in values]
    gradients = torch.autograd.grad(list(values.values()), leaves, upstream)
    for name, gradient in zip(names, gradients, strict=True):
        assert_gradient(gradient, case[f"grad_{name}"])


def test_the_gplvm_matches_gpflow(device):
    case = oracle("bayesian_gplvm", device)
    arrays = (case[name] for name in ("y", "x_mean", "x_var", "z", "lengthscale"))
    numbers = (float(case[name]) for name in ("variance", "noise_variance", "jitter"))
    model = BayesianGPLVM(*arrays, *numbers)
    assert_value(model.expectations(), (case["psi0"], case["psi1"], case["psi2"]))
    assert_value(elbo := model.elbo(), case["elbo"])
    elbo.backward()
    assert_gradient((model.x_mean.grad, model.z.grad), (case["grad_x_mean"], case["grad_z"]))
    assert_log_gradients(model, case, noise="noise_variance", x_var="x_var")


def test_the_gplvm_finds_one_dimension_in_a_curve():
    t = torch.linspace(-1.5, 1.5, 60)
    y = torch.stack([t, (t + 1).square(), t.sin(), (2 * t).tanh(), t.exp()], 1)
    y = (y - y.mean(0)) / y.std(0) + 0.02 * torch.randn(y.shape, generator=torch.manual_seed(0))
    model = BayesianGPLVM.fit(y, latent=3, inducing=15)
    (shortest, second, third), (used, *_) = model.lengthscale.sort()
    assert second > 5 * shortest
    assert third > 1000 * shortest
    assert abs(np.corrcoef(model.x_mean[:, used].detach(), t)[0, 1]) > 0.95


def random_layer(inputs, outputs, full=True, noise=0.2):
    layer = DenseLayer(torch.randn(4, inputs).double(), outputs, noise=noise, q_std=0.5, full=full)
    with torch.no_grad():
        layer.q_mu.normal_()
        if full:
            layer.raw_q_lower.normal_(0, 3)
    return layer.requires_grad_(False)


@pytest.mark.parametrize("full", [False, True])
def test_joint_draws_have_the_posteriors_covariance(full):
    torch.manual_seed(0)
    layer, x = random_layer(2, 2, full), 0.7 * torch.randn(3, 2).double()
    draws, a = layer.draw(x.expand(40_000, -1, -1)), layer.features(x)
    for r, factor in enumerate(layer.q_sqrt):
        spread = a @ factor if full else a * factor
        expected = ard_rbf(x, x, layer.lengthscale, 1.0) - a @ a.T + spread @ spread.T
        torch.testing.assert_close(draws[..., r].T.cov(), expected, atol=0.02, rtol=0)
    torch.testing.assert_close(draws.mean(0), layer(x)[0], atol=0.02, rtol=0)


@pytest.mark.parametrize("diagonal", [[0.5] * 4, [0.2, 1.5, 0.9, 3], [0.5, 0.5, 0.5, 1]])
def test_the_quick_posterior_is_the_same_function(diagonal):
    torch.manual_seed(0)
    layer, x = random_layer(2, 1), torch.randn(50, 2).double()
    layer.log_q_diag.copy_(torch.tensor(diagonal).log())
    if no_pivot := diagonal[-1] == 1:
        layer.raw_q_lower.zero_()
    quick = layer.quick_posterior()
    assert (quick[-1] is not None) == no_pivot
    torch.testing.assert_close(layer(x, quick), layer(x), atol=1e-11, rtol=0)


@pytest.mark.parametrize("spread", [0, 1, 1000])
def test_quantiles_invert_the_distribution_of_any_mixture(spread):
    torch.manual_seed(0)
    mean, sd = spread * torch.randn(8, 200, 2).double(), torch.randn(8, 200, 2).double().exp()
    levels = torch.tensor([1e-6, 0.025, 0.5, 0.9], dtype=torch.float64)
    found = Mixture(mean, sd).quantiles(levels.tolist())
    reached = torch.special.ndtr((found - mean[:, :, None]) / sd[:, :, None]).mean(0)
    torch.testing.assert_close(reached, levels[:, None].expand_as(reached), atol=0, rtol=1e-6)


def test_the_bound_rises_with_its_draws_to_the_integral_over_the_noise():
    torch.manual_seed(1)
    hidden, output = random_layer(1, 1, noise=0.5), random_layer(1, 1, noise=0.1)
    model, x, y = DeepGP([hidden], output), torch.ones(1, 1).double(), torch.ones(1, 1).double()
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(80))
    weights, (mean, var) = weights / weights.sum(), hidden(x)
    h = mean + var.sqrt() * nodes[:, None] + hidden.noise.sqrt() * nodes  # f by ε
    mean, var = (moment[..., 0] for moment in output(h[..., None]))
    logs = -0.5 * (((1 - mean) ** 2 + var) / output.noise + (2 * math.pi * output.noise).log())
    plain, tight = weights @ logs @ weights, weights @ (logs.exp() @ weights).log()
    bounds = [
        float(model.elbo(x.expand(n, 1), y.expand(n, 1), 1, k) + model.kl())
        for k, n in ((1, 100_000), (4, 20_000), (64, 10_000))
    ]
    assert plain + 0.5 < bounds[1] < tight - 0.1
    assert bounds[::2] == pytest.approx([float(plain), float(tight)], abs=0.06)


def test_marginals_agree_with_joint_samples_through_three_layers_and_a_side_node():
    torch.manual_seed(2)
    hidden = [random_layer(1, 2, full=False), random_layer(2, 2, full=False)]
    model, x = DeepGP(hidden, random_layer(2, 2), random_layer(2, 1)), torch.randn(3, 1).double()
    ((mean, sd),) = model.mixtures([x], 20_000)
    draws = model.sample(x, 20_000, torch.Generator().manual_seed(0))
    assert draws.shape == mean.shape == (20_000, 3, 3)
    torch.testing.assert_close(draws.mean(0), mean.mean(0), atol=0.04, rtol=0)
    torch.testing.assert_close(draws.var(0), sd.square().mean(0) + mean.var(0), atol=0, rtol=0.05)


def test_a_stack_of_linear_maps_is_linear_and_a_gp_has_its_kernel():
    x = torch.randn(6, 2, generator=torch.manual_seed(0)).double()
    top = priors.stacked_linear_maps(x, 4)[-1]
    torch.testing.assert_close(x @ torch.linalg.lstsq(x, top).solution, top)
    stacks = [priors.stacked_gps(x, 2, 1.5, seed) for seed in range(1000)]
    first = torch.cat([stack[1] for stack in stacks], 1)
    expected = (-0.5 * torch.cdist(x, x).square() / 1.5**2).exp()
    torch.testing.assert_close(first.cov(), expected, atol=0.1, rtol=0)
    second = torch.cat([stack[2] for stack in stacks], 1).cov()
    expected = 1 / (1 + 2 * (1 - expected) / 1.5**2)  # E k(f(a), f(b)), for two columns
    torch.testing.assert_close(second, expected, atol=0.1, rtol=0)
