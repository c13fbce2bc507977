"""A batch's preparation and the likelihoods of classes, against their plain twins."""

from functools import partial

import pytest
import torch

from dcgp_cuda import RobustMax, Softmax, ops, reference, selfcheck

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


def assert_within_rule(call, inputs):
    inputs = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    actual = selfcheck.differentiate(partial(call, ops), inputs)
    for name, (truth, allowed) in selfcheck.standard(call, inputs).items():
        assert (actual[name][0] - truth).abs().max() <= allowed, name
    with torch.no_grad():
        assert torch.equal(call(ops, inputs)[0].cpu().double(), actual["result 0"][0])


@each_dtype
@pytest.mark.parametrize("shape", [(5, 3, 9, 21), (6, 1, 1, 7), (7, 2, 3, 1)])
def test_a_batch(backend, threads, dtype, shape):
    threads(2)
    torch.manual_seed(0)
    n, c = shape[:2]
    pixels, moves = torch.randint(256, shape), torch.randint(-4, 5, (2, n, 1))
    reals = 100 + torch.randn(c, 1, 1), 60 + torch.randn(c, 1, 1), torch.randn(c, c, 5, 5)
    reals += torch.rand(n, 1), torch.rand(2, n)

    def call(module, inputs):
        mean, std, zca, flips, cuts = (tensor.to(x := inputs["x"]) for tensor in reals)
        moved = moves.to(x.device), flips, cuts
        choices = (), (zca,), (None, *moved, 2), (zca, *moved, 3)
        kinds = x, x.detach().to(torch.uint8), x.detach().to(torch.int16)
        return [module.prepare_batch(k, mean, std, *rest) for k in kinds for rest in choices]

    assert_within_rule(call, {"x": pixels.to(backend.device, dtype)})


def moments(shape, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    y = torch.randint(shape[-1], shape[-2:-1])
    mean = 2 * torch.randn(shape) + 3 * torch.eye(shape[-1])[y]
    return mean.to(device, dtype), torch.randn(shape).exp().to(device, dtype), y.to(device)


@each_dtype
@pytest.mark.parametrize("shape", [(2, 26, 2), (1, 30, 10), (3, 7, 16), (2, 9, 75)])
def test_the_likelihoods(backend, dtype, shape):
    mean, var, y = moments(shape, backend.device, dtype)
    noise, rule = torch.randn(4, *shape), RobustMax().single_quadrature

    def given(inputs):
        return inputs["mean"], inputs["var"], y.to(inputs["mean"].device)

    def softmax(module, inputs):
        return [
            module.softmax_log_prob(*given(inputs), noise.to(inputs["var"]), s) for s in (0, 0.1)
        ]

    def robust_max(module, inputs):
        return [module.robust_max_log_prob(*given(inputs), rule.to(inputs["var"]), 1e-3)]

    def predicted(module, inputs):
        return module.softmax_moments(**inputs, noise=points.to(inputs["var"]))

    points = torch.randn(shape[0], shape[2], shape[1] + 10)
    for call in softmax, robust_max, predicted:
        assert_within_rule(call, {"mean": mean, "var": var})


def test_extreme_moments_and_unknown_labels(each_kind):
    mean, var, y = moments((1, 8, 5), each_kind.device, torch.float64)
    mean[0, 0] *= 1e4
    var[0, 1], mean[0, 2, 3], var[0, 3, 1], y[4], y[5] = 0, torch.nan, torch.nan, -1, 5
    inputs = mean.requires_grad_(), var.requires_grad_()
    for name, rest in (
        ("softmax_log_prob", (torch.randn(2, 1, 8, 5).to(mean), 0.1)),
        ("robust_max_log_prob", (RobustMax().quadrature.to(mean), 1e-3)),
    ):
        outcomes = []
        for module in ops, reference:
            result = getattr(module, name)(*inputs, y, *rest)
            gradients = torch.autograd.grad(result.sum(), inputs)
            outcomes.append([result, *(g[:, [0, 1, 6, 7]] for g in gradients)])
        torch.testing.assert_close(*outcomes, equal_nan=True)
        assert outcomes[0][0].isnan().sum() == 4


@pytest.mark.parametrize("kind", [partial(Softmax, smoothing=0.1), RobustMax])
def test_a_likelihood_takes_any_leading_axes_and_torchs_transforms(kind):
    mean, var, y = moments((2, 3, 4, 5))

    def total(mean):
        torch.manual_seed(0)
        return likelihood.expected_log_prob(mean, var, y).sum()

    likelihood = kind()
    assert likelihood.expected_log_prob(mean[:, :, :0], var[:, :, :0], y[:0]).shape == (2, 3, 0)
    (expected,) = torch.autograd.grad(total(mean.requires_grad_()), mean)
    torch.testing.assert_close(torch.func.grad(total)(mean), expected)
    compiled = torch.compile(likelihood.expected_log_prob, fullgraph=True, backend="aot_eager")
    torch.manual_seed(0)
    torch.testing.assert_close(torch.autograd.grad(compiled(mean, var, y).sum(), mean)[0], expected)


@pytest.mark.parametrize("module", [ops, reference])
def test_a_bad_argument_is_named(module):
    mean, var, y = moments((1, 4, 3))
    images, ones = torch.zeros(4, 3, 5, 5), torch.ones(3, 1, 1)
    for name, call in {
        "var": lambda: module.softmax_log_prob(mean, var[:, :2], y, mean[None]),
        "y": lambda: module.softmax_log_prob(mean, var, y.int(), mean[None]),
        "noise": lambda: module.softmax_log_prob(mean, var, y, mean[None][:0]),
        "points": lambda: module.softmax_moments(mean, var, mean),
        "quadrature": lambda: module.robust_max_log_prob(mean, var, y, torch.ones(3, 5), 0.1),
        "images": lambda: module.prepare_batch(images[:, :2], ones, ones),
        "moves": lambda: module.prepare_batch(images, ones, ones, moves=y),
        "zca": lambda: module.prepare_batch(images, ones, ones, torch.ones(3, 3, 3, 3)),
    }.items():
        with pytest.raises(ValueError, match=rf"\b{name}\b"):
            call()
