"""Awkward inputs to the operators, and how they use a device."""

from pathlib import Path

import pytest
import torch

from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import backends, ops, reference
from dcgp_cuda.errors import BackendError
from tests.conftest import needs_gpu
from tests.helpers import assert_accurate, assert_accurate_at_shape, assert_same, evaluate

each_operator = pytest.mark.parametrize("operator", OPERATORS)


def changed(inputs, change, names=("x", "x2", "z")):
    return {
        name: (change(t.detach()) if name in names else t.detach()).requires_grad_()
        for name, t in inputs.items()
    }


LAYOUTS = {
    "sliced": lambda t: torch.stack([t, -t], -1)[..., 0],
    "transposed": lambda t: t.mT.contiguous().mT if t.ndim > 1 else t,
    "channels last": lambda t: t.to(memory_format=torch.channels_last) if t.ndim == 4 else t,
    "unaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
    "lazily negated": lambda t: torch._neg_view(-t),
    "expanded": lambda t: t[:1].expand(t.shape) if t.ndim else t,
}


@each_operator
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_memory_layout(each_kind, operator, layout):
    problem = Problem(operator, (2, 4, 5, 6), inducing=4)
    inputs = problem.inputs(torch.float64, each_kind.device)
    inputs = changed(inputs, LAYOUTS[layout], inputs)
    copies = changed(inputs, lambda t: t.clone(memory_format=torch.contiguous_format), inputs)
    torch.testing.assert_close(evaluate(problem, ops, inputs), evaluate(problem, ops, copies))


@each_operator
def test_expanded_upstream_gradient_and_a_second_backward(device, operator):
    problem = Problem(operator)
    inputs = problem.inputs(torch.float64, device)

    def gradients(loss):
        return torch.autograd.grad(loss, list(inputs.values()), retain_graph=True)

    loss = problem.call(ops, inputs)[-1].sum()
    first = gradients(loss)
    expected = problem.call(reference, inputs)[-1].sum() + 0 * sum(t.sum() for t in inputs.values())
    torch.testing.assert_close(first, gradients(expected))
    torch.testing.assert_close(gradients(loss), first, rtol=0, atol=0)


@each_operator
def test_empty_batch(device, operator):
    problem = Problem(operator, (0, 2, 9, 8))
    actual = evaluate(problem, ops, problem.inputs(torch.float32, device))
    assert actual["result 0"].shape[1] == 0
    assert all((value == 0).all() for value in actual.values())


@each_operator
def test_seventy_thousand_images(device, operator):
    problem = Problem(operator, (70_000, 1, 3, 3), (2, 2), inducing=3, outputs=2)
    assert_accurate(problem, problem.inputs(torch.float32, device))


def test_a_pixels_gradient_sums_many_pairs_of_patches_accurately(backend, threads):
    threads(1)  # more would cut the sum into parts
    problem = Problem("gram", (2, 5, 9, 14), (5, 5), padding=(2, 0), inducing=1, seed=127)
    assert_accurate_at_shape(problem, backend.device)


def free_bytes(device):
    if device.type == "cuda":
        return torch.cuda.mem_get_info()[0]
    lines = Path("/proc/meminfo").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith("MemAvailable"))


def test_an_output_of_over_two_billion_elements(device):
    if free_bytes(device) < 11e9:
        pytest.skip("needs 11 GB of memory")
    # Sizes that are powers of two would thrash the cache, and take four times as long.
    problem = Problem("rbf", (8226, 1, 60, 68), (1, 1), inducing=64)
    inputs = problem.inputs(torch.float32, device)
    (k,) = problem.call(ops, inputs)
    assert k[:-1].numel() > 2**31
    ends = changed(inputs, lambda x: x[[0, 4113, -1]], ["x"])
    (expected,) = problem.call(reference, ends)
    torch.testing.assert_close(k[[0, 4113, -1]], expected)
    (dx,) = torch.autograd.grad(k, inputs["x"], k.detach())
    (expected_dx,) = torch.autograd.grad(expected, ends["x"], expected.detach())
    torch.testing.assert_close(dx[[0, 4113, -1]], expected_dx, rtol=1e-4, atol=1e-3)


@each_operator
def test_a_large_offset_costs_no_accuracy(backend, operator):
    problem = Problem(operator)
    shifted = changed(problem.inputs(torch.float32, backend.device), lambda t: t + 500)

    def errors(inputs):
        exact = evaluate(problem, reference, changed(inputs, torch.Tensor.double, inputs), 4)
        actual = evaluate(problem, ops, inputs, 4)
        return {
            name: (actual[name] - exact[name]).abs().max() / exact[name].abs().max()
            for name in exact
        }

    without = errors(changed(shifted, lambda t: t - 500))
    for name, error in errors(shifted).items():
        assert error <= 3 * without[name] + 5e-7, name


@pytest.mark.parametrize("channels", [1, 10])
def test_raw_pixels_underflow_cleanly(backend, channels):
    torch.manual_seed(0)
    x = torch.randint(256, (2, channels, 7, 8)).float().to(backend.device).requires_grad_()
    z = torch.stack([x[0, :, 1:6, 2:7], x[1, :, 2:, :5], x[1, :, :5, :5] * 0.37]).detach()
    w = torch.rand(3, 4, device=backend.device)
    lengthscale = torch.ones((), device=backend.device, requires_grad=True)
    k = ops.patch_rbf(x, z.requires_grad_(), lengthscale, 2.0)
    expected = torch.zeros_like(k)
    expected[0, 0, 1, 2] = expected[1, 1, 2, 0] = 2
    assert torch.equal(k, expected)

    summed = ops.patch_rbf_sum(x, z, w, lengthscale, 2.0)
    torch.testing.assert_close(summed, (expected * w).sum((2, 3)))
    diag = ops.patch_rbf_diag(x, w, 5, lengthscale, 2.0)
    torch.testing.assert_close(diag, 2 * w.square().sum().expand(2))
    gram = ops.patch_rbf_gram(x, x, w, 5, lengthscale, 2.0)
    torch.testing.assert_close(gram, diag.diag())
    q = torch.full((2, 3), 0.5, device=backend.device)
    moments = ops.patch_conditional(x, z, q, q, lengthscale, 2.0)
    loss = sum(result.sum() for result in (k, summed, diag, gram, *moments))
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, (x, z, lengthscale)))


def test_the_callers_denormals_are_left_alone():
    problem = Problem("sum", (8, 2, 9, 8))
    evaluate(problem, ops, problem.inputs(torch.float32))
    assert (torch.full((1_000_000,), 1e-38) / 100 > 0).all()  # large enough to reach every thread


@each_operator
def test_repeated_inducing_patches_and_blank_images(backend, operator):
    problem = Problem(operator, inducing=20 if operator != "gram" else 2)
    inputs = changed(problem.inputs(torch.float32, backend.device), torch.zeros_like, ["x", "x2"])
    inputs = changed(inputs, lambda t: torch.zeros_like(t), ["z", "q_sqrt"])
    actual = evaluate(problem, ops, inputs)
    assert all(value.isfinite().all() for value in actual.values())
    if "result 1" in actual:
        assert (actual["result 1"] >= 0).all()


@each_operator
@pytest.mark.parametrize(("pixel", "covered"), [((4, 2), True), ((0, 0), True), ((3, 7), False)])
def test_a_nan_pixel_reaches_only_what_depends_on_it(backend, operator, pixel, covered):
    problem = Problem(operator, stride=(1, 2), inducing=4)
    inputs = changed(problem.inputs(torch.float32, backend.device), torch.clone)
    clean = problem.call(ops, inputs)
    with torch.no_grad():
        inputs["x"][1, 0, *pixel] = torch.nan
    touched = torch.nn.functional.max_pool2d(inputs["x"].isnan().float(), 3, (1, 2)).amax(1) > 0
    assert touched.any() == covered
    for result, before in zip(problem.call(ops, inputs), clean, strict=True):
        if result.ndim == 4:
            expected = touched[:, None].expand_as(result)
        else:
            expected = touched.any((1, 2)).view(-1, *[1] * (result.ndim - 1)).expand_as(result)
        assert torch.equal(result.isnan(), expected)
        assert torch.equal(result[~expected], before[~expected])


@each_operator
def test_precision_settings_change_nothing(device, operator):
    problem = Problem(operator, inducing=40)
    inputs = problem.inputs(torch.float32, device)
    expected = evaluate(problem, ops, inputs)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16):
            assert_same(evaluate(problem, ops, inputs), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize(
    ("operator", "name", "value"),
    [
        ("rbf", "z", torch.zeros(7, 2, 3, 3).double()),
        ("rbf", "z", torch.zeros(7, 2, 3, 3, device="meta")),
        ("rbf", "z", torch.zeros(7, 5, 3, 3)),
        ("rbf", "z", torch.zeros(7, 2, 10, 3)),
        ("rbf", "z", torch.zeros(0, 2, 3, 3)),
        ("rbf", "x", torch.zeros(3, 2, 9, 8).half()),
        ("rbf", "x", torch.zeros(9, 8)),
        ("rbf", "stride", 0),
        ("rbf", "stride", 1.5),
        ("rbf", "padding", (-1, 0)),
        ("rbf", "lengthscale", torch.ones(2)),
        ("rbf", "lengthscale", 0.0),
        ("rbf", "variance", torch.ones(()).double()),
        ("sum", "w", torch.zeros(6, 7)),
        ("diag", "patch_size", 9),
        ("diag", "w", [1.0]),
        ("gram", "x2", torch.zeros(3, 2, 9, 9)),
        ("conditional", "q_mu", torch.zeros(7, 3)),
        ("conditional", "q_sqrt", torch.zeros(3, 7, 6)),
        ("conditional", "jitter", -1.0),
    ],
)
def test_a_bad_argument_is_named(module, operator, name, value):
    arguments = Problem(operator).inputs(torch.float32)
    arguments |= {} if "z" in arguments else {"patch_size": 3}
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        getattr(module, OPERATORS[operator][0])(**arguments | {name: value})


@each_operator
def test_each_gradient_alone(each_kind, operator):
    problem = Problem(operator, inducing=3)
    inputs = problem.inputs(torch.float64, each_kind.device)
    together = evaluate(problem, ops, inputs)
    for wanted in inputs:
        some = {name: t.detach().requires_grad_(name == wanted) for name, t in inputs.items()}
        alone = evaluate(problem, ops, some)
        torch.testing.assert_close(alone, {name: together[name] for name in alone})


@each_operator
def test_no_grad_gives_the_same_results(each_kind, operator):
    problem = Problem(operator, (3, 4, 9, 8))
    inputs = problem.inputs(torch.float32, each_kind.device)
    expected = problem.call(ops, inputs)
    with torch.no_grad():
        torch.testing.assert_close(problem.call(ops, inputs), expected, rtol=0, atol=0)


def test_only_the_lower_triangle_of_q_sqrt_is_read(device):
    problem = Problem("conditional-full")
    inputs = problem.inputs(torch.float32, device)
    littered = changed(inputs, lambda s: s + torch.full_like(s, torch.nan).triu(1), ["q_sqrt"])
    assert_same(evaluate(problem, ops, littered), evaluate(problem, ops, inputs))


@needs_gpu
@each_operator
def test_a_side_stream(operator):
    problem = Problem(operator, (16, 4, 12, 12), inducing=20)
    inputs = problem.inputs(torch.float32, "cuda")
    expected = evaluate(problem, ops, inputs)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # a kernel on another stream would read x too early
        assert_same(evaluate(problem, ops, changed(inputs, torch.clone)), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_operator
def test_a_second_gpu(operator):
    problem = Problem(operator)
    assert_accurate(problem, problem.inputs(torch.float32, "cuda:1"))
    assert torch.cuda.current_device() == 0


def test_a_device_without_kernels_is_refused():
    with pytest.raises(BackendError, match="not for meta"):
        backends.available("meta")
