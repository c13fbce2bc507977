"""Layers, likelihoods and the ELBO, against the oracles and against their formulas."""

import math

import pytest
import torch
from torch.nn import functional

from dcgp_cuda import (
    Architecture,
    DeepConvGP,
    HiddenLayer,
    OutputLayer,
    RobustMax,
    Softmax,
    initialise,
    ops,
    reference,
)
from dcgp_cuda.errors import InputError
from dcgp_cuda.models.sparse import OFF_DIAGONAL_SCALE
from dcgp_cuda.ops import linalg
from tests.helpers import assert_gradient, assert_value, oracle, stripes, whitened

each_form = pytest.mark.parametrize("form", ["whitened", "unwhitened"])


def stored_values(case):
    """A layer's parameters, as differentiable functions of an oracle's values."""
    factor = ops.whitener(case["z"], case["lengthscale"], case["variance"], case["jitter"])
    q_mu, q_sqrt = whitened(case, factor.inverse())
    diagonal, lower = linalg.split_factor(q_sqrt)
    values = {
        "z": case["z"],
        "kernel.log_lengthscale": case["lengthscale"].log(),
        "kernel.log_variance": case["variance"].log(),
        "q_mu": q_mu,
        "log_q_diag": diagonal.log(),
        "raw_q_lower": lower / OFF_DIAGONAL_SCALE,
    }
    return values | ({"raw_w": case["w"] * case["w"].numel()} if "w" in case else {})


def layer_of(case):
    options = {"lengthscale": 1.0, "stride": int(case["stride"]), "jitter": float(case["jitter"])}
    if "w" in case:
        layer = OutputLayer(case["z"], len(case["q_mu"]), case["w"].shape, **options)
    else:
        layer = HiddenLayer(case["z"], len(case["q_mu"]), full=True, **options)
    layer.load_state_dict(stored_values(case))
    return layer


def model_and_data(device="cpu", dtype=torch.float64, shape=(2, 9, 8), **architecture):
    """A model whose every parameter has moved off its start."""
    images, labels = stripes(12, 3, shape)
    x = ((torch.from_numpy(images) - 128.0) / 50).to(device, dtype)
    options = {
        "layers": "3:2,2:1,2:1",
        "inducing": 6,
        "channels": 3,
        "positions": False,
    } | architecture
    model = initialise.from_data(x, 3, Architecture(**options))
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model, x, torch.from_numpy(labels).to(device)


@each_form
@pytest.mark.parametrize("name", ["conv_svgp_gaussian", "deepcgp_hidden", "deepcgp_last"])
def test_a_layer_matches_the_oracles(each_kind, name, form):
    case = oracle(f"{name}_{form}", each_kind.device)
    layer = layer_of(case)
    mean, var = layer(case["x"])
    assert_value(mean, case["f_mean"])
    assert_value(var, case["f_var"])
    assert_value(layer.kl(), case["kl"])


@each_form
def test_the_one_layer_model_matches_gpflow(backend, form):
    case = oracle(f"conv_svgp_robustmax_{form}", backend.device)
    names = "z", "lengthscale", "variance", "w", "q_mu", "q_sqrt"
    model = DeepConvGP([], layer_of(case), RobustMax()).to(backend.device)
    elbo = model.elbo(case["x"], case["y"], int(case["num_data"]))
    assert_value(elbo, case["elbo"])

    elbo.backward()
    leaves = [case[name].requires_grad_() for name in names]
    values = stored_values(case)
    upstream = [model.output.get_parameter(name).grad for name in values]
    for name, found in zip(
        names, torch.autograd.grad([*values.values()], leaves, upstream), strict=True
    ):
        assert_gradient(found, case[f"grad_{name}"])

    assert_value(model.likelihood.expected_probs(*model(case["x"]))[0][0], case["probs"])
    normalised = case["probs"] / case["probs"].sum(1, keepdim=True)
    assert_value(model.predict(case["x"]).probs, normalised)


def plain_elbo(model, x, y, num_data, samples):
    """The doubly stochastic bound from the paper, on the reference operators."""
    x, kl = x.repeat(samples, 1, 1, 1), 0
    for layer in model.layers:
        m, kernel = len(layer.z), (layer.lengthscale, layer.variance)
        window = {"stride": layer.stride, "padding": layer.padding}
        factor = layer.q_sqrt if layer.q_sqrt.ndim == 3 else layer.q_sqrt.diag_embed()
        normal = torch.distributions.MultivariateNormal
        prior = normal(x.new_zeros(m), torch.eye(m).to(x))
        kl += torch.distributions.kl_divergence(normal(layer.q_mu, scale_tril=factor), prior).sum()
        if layer is not model.output:
            mean, var = reference.patch_conditional(
                x, layer.z, layer.q_mu, factor, *kernel, **window
            )
            if layer.mean_filter is not None:
                mean = mean + functional.conv2d(x, layer.mean_filter, **window)
            counts = functional.avg_pool2d(
                var * 0 + 1, layer.pool, ceil_mode=True, divisor_override=1
            )
            mean, var = (functional.avg_pool2d(t, layer.pool, ceil_mode=True) for t in (mean, var))
            noise = reference.normal(torch.rand(2, device=x.device).to(x), len(x), mean[0].numel())
            x = mean + (var / counts).sqrt() * noise.view_as(mean.movedim(1, 3)).movedim(3, 1)
            x = functional.max_pool2d(x, layer.max_pool, ceil_mode=True)
            if layer.normalise:
                var, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
                x = (x - mean) / (var + 1e-8).sqrt()
    k = reference.patch_rbf_sum(x, layer.z, layer.w, *kernel, **window)
    a = k @ reference.whitener(layer.z, *kernel).T
    prior = reference.patch_rbf_diag(x, layer.w, layer.z.shape[2:], *kernel, **window)
    var = (prior - a.square().sum(1))[:, None] + (a @ factor).square().sum(-1).T
    expected = model.likelihood.expected_log_prob(a @ layer.q_mu.T, var, y.repeat(samples))
    return num_data * expected.mean() - kl


@pytest.mark.parametrize(
    "architecture",
    [
        {},
        {"covariance": "full", "likelihood": "robust-max"},
        {"layers": "3:1:same:pool2,3:2:same:m5", "mean": "linear"},
        {"mean": "identity"},
        {"layers": "3x2:1:same:max2:c4,2:1x2:max2x1,1:1", "normalise": True},
    ],
    ids=str,
)
def test_a_deep_elbo_and_its_gradients_are_the_papers(device, architecture):
    model, x, y = model_and_data(device, **architecture)
    results = []
    for elbo in DeepConvGP.elbo, plain_elbo:
        torch.manual_seed(1)
        value = elbo(model, x, y, 500, 2)
        results.append([value, *torch.autograd.grad(value, [*model.parameters()])])
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


def test_positions_multiply_the_patch_kernel_by_a_kernel_on_positions(device):
    model, x, _ = model_and_data(device, layers="3:2", positions=True)
    layer = model.output
    grid = torch.cartesian_prod(*(torch.linspace(-1, 1, n, dtype=x.dtype) for n in layer.w.shape))
    patches = functional.unfold(x, 3, stride=2).mT

    def joined(values, places):
        places = places.to(x).expand(*values.shape[:-1], 2) / layer.log_position_lengthscale.exp()
        return torch.cat([values / layer.lengthscale, places], -1)

    def kernel(a, b):
        return (
            layer.variance * (-0.5 * (a[..., None, :] - b[..., None, :, :]).square().sum(-1)).exp()
        )

    p, z, w = joined(patches, grid), joined(layer.z.flatten(1), layer.locations), layer.w.flatten()
    lower = torch.linalg.cholesky(kernel(z, z) + 1e-4 * layer.variance * torch.eye(len(z)).to(x))
    a = (w @ kernel(p, z)) @ lower.inverse().T
    var = (kernel(p, p) @ w @ w - a.square().sum(1))[:, None] + (a @ layer.q_sqrt).square().sum(
        -1
    ).T
    torch.testing.assert_close(layer(x), (a @ layer.q_mu.T, var))


def test_pooled_moments_are_those_of_pooled_draws():
    model, x, _ = model_and_data(layers="3:1:pool2,2:1")
    layer = model.hidden[0].requires_grad_(False)
    mean, var = layer(x[:1])
    layer.pool = 1, 1
    draws = layer.draw(x[:1], torch.rand(2), 20_000)[0]
    pooled = functional.avg_pool2d(draws, 2, ceil_mode=True)
    torch.testing.assert_close(pooled.mean(0), mean[0], rtol=0, atol=0.04)
    torch.testing.assert_close(pooled.var(0), var[0], rtol=0.05, atol=0)


def test_a_kl_weight_scales_the_kl_alone():
    model, x, y = model_and_data(layers="3:1", likelihood="robust-max")
    assert_value(model.elbo(x, y, 50, kl_weight=0.25), model.elbo(x, y, 50) + 0.75 * model.kl())


def test_softmax_expectations_match_quadrature():
    mean, var = torch.tensor([[0.3, -0.5]]).double(), torch.tensor([[0.7, 1.4]]).double()
    t = torch.linspace(-8, 8, 4001).double()
    weights = (-0.5 * t.square()).softmax(0)
    chance = (0.8 + math.sqrt(2.1) * t).sigmoid()
    torch.manual_seed(0)
    likelihood = Softmax(100_000, 100_000)
    expected = likelihood.expected_log_prob(mean, var, torch.tensor([0]))
    assert float(expected) == pytest.approx(float(weights @ chance.log()), abs=3e-3)
    assert float(likelihood.expected_probs(mean, var)[0][0, 0]) == pytest.approx(
        float(weights @ chance), abs=3e-3
    )


@pytest.mark.parametrize("likelihood", ["softmax", "robust-max"])
def test_a_prediction_does_not_depend_on_its_batch(device, likelihood):
    model, x, _ = model_and_data(device, torch.float32, likelihood=likelihood, normalise=True)
    together = model.predict(x)
    torch.testing.assert_close(model.predict(x.split(1)), together, rtol=1e-4, atol=1e-5)
    backwards = [part.flip(0) for part in model.predict(x.flip(0))]
    torch.testing.assert_close(backwards, list(together), rtol=1e-4, atol=1e-5)
    assert (together.mutual_information > 0).all()
    assert (together.mutual_information < together.entropy).all()


def test_the_variance_of_a_prediction_is_the_mixtures():
    model, x, _ = model_and_data()
    means, variances = model(x, 5, noise=model.shared_noise(5))
    mean, var = model.predict_f(x, 5)
    assert means.var(0).min() > 0
    assert_value(mean, means.mean(0))
    assert_value(var, (variances + means.square()).mean(0) - mean.square())


def test_a_users_own_loop_trains_and_nothing_goes_stale(device):
    model, x, y = model_and_data(device, torch.float32, layers="3:1,3:1")
    start = {name: value.clone() for name, value in model.state_dict().items()}
    before = model.predict(x).probs
    optimiser = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(60):
        optimiser.zero_grad()
        (-model.elbo(x, y, num_data=10_000)).backward()
        optimiser.step()
    after = model.predict(x).probs
    assert (after.argmax(1) == y).all()
    assert not (before.argmax(1) == y).all()
    model.load_state_dict(start)
    assert_value(model.predict(x).probs, before)


def test_autocast_does_not_change_the_elbo(device):
    model, x, y = model_and_data(device, torch.float32, mean="linear", positions=True)
    values = []
    for enabled in False, True:
        torch.manual_seed(0)
        with torch.autocast(device.type, enabled=enabled):
            values.append(model.elbo(x, y, 100))
    assert values[0] == values[1]


def test_layers_that_shrink_the_image_to_nothing_are_refused_with_their_sizes():
    with pytest.raises(
        InputError, match=r"from 28×20; .* from 12×8; layer 3 takes 5×5 patches from 4×2"
    ):
        Architecture("5:2,5:2,5:1").plan((1, 28, 20), 10)


@pytest.mark.parametrize("side", [1, 2, 4, 5, 8, 15, 16, 17, 28, 32, 64, 100, 128])
def test_the_default_layers_suit_any_image(side):
    rows, _ = Architecture().plan((3, side, side + 3), 10)[-1].grid
    assert 1 <= rows <= 15


def test_a_cnns_features_under_autocast_are_cast_up():
    cnn, x, y = torch.nn.Conv2d(1, 2, 3), torch.randn(8, 1, 8, 8), torch.arange(8) % 2
    with torch.autocast("cpu", torch.bfloat16):
        model = initialise.from_data(cnn(x), 2, Architecture("3:1,3:1", inducing=4))
        model.elbo(cnn(x), y, 8).backward()
    assert model.output.z.dtype == torch.float32
    assert cnn.weight.grad.abs().max() > 0


def test_a_fitted_normalisation_suits_the_present_parameters():
    model, x, _ = model_and_data(normalise=True)
    x = x.repeat(20, 1, 1, 1)

    def worst_mean():
        means = []
        model.eval()(x, observer=lambda sample, _: means.append(sample.mean((0, 2, 3))))
        return torch.cat(means).abs().max()

    assert worst_mean() > 0.3
    model.fit_normalisation(x.split(144))
    assert worst_mean() < 0.1
