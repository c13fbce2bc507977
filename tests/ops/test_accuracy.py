"""The operators against the oracles, finite differences and the reference, on every back end."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd.graph import saved_tensors_hooks

from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import ops, reference
from dcgp_cuda.ops import linalg, native
from tests.conftest import CARD, EMULATED, running_on
from tests.helpers import (
    assert_accurate,
    assert_accurate_at_shape,
    assert_gradient,
    assert_same,
    assert_value,
    evaluate,
    oracle,
    whitened,
)

each_operator = pytest.mark.parametrize("operator", OPERATORS)


@pytest.mark.parametrize("module", [ops, reference])
def test_convolutional_kernel_matches_gpflow(backend, module):
    case = oracle("conv_kernel", backend.device)
    x, z, w, kernel = case["x"], case["z"], case["w"], (case["lengthscale"], case["variance"])
    size = tuple(z.shape[2:])
    assert_value(module.patch_rbf_sum(x, z, w, *kernel), case["Kuf"].T)
    assert_value((module.patch_rbf(x, z, *kernel) * w).sum((2, 3)), case["Kuf"].T)
    assert_value(module.patch_rbf_diag(x, w, size, *kernel), case["Kdiag"])
    assert_value(module.patch_rbf_gram(x, x, w, size, *kernel), case["Kxx"])
    assert_value(module.patch_rbf_gram(x, case["x2"], w, size, *kernel), case["Kxx2"])
    lower = module.whitener(z, *kernel, case["jitter"]).inverse()
    assert_value(lower @ lower.T, case["Kuu"])


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize("form", ["whitened", "unwhitened"])
def test_conditional_matches_the_papers_code(backend, module, form):
    case = oracle(f"deepcgp_hidden_{form}", backend.device)
    mean, var = module.patch_conditional(
        case["x"],
        case["z"],
        *whitened(case),
        case["lengthscale"],
        case["variance"],
        stride=int(case["stride"]),
        jitter=float(case["jitter"]),
    )
    assert_value(mean, case["f_mean"])
    assert_value(var, case["f_var"])


@each_operator
def test_gradcheck(each_kind, operator):
    problem = Problem(operator, (2, 2, 4, 5), (2, 3), (2, 1), (1, 0), inducing=3, outputs=2)
    inputs = problem.inputs(torch.float64, each_kind.device)

    def call(*tensors):
        return problem.call(ops, dict(zip(inputs, tensors, strict=True)))

    assert torch.autograd.gradcheck(call, tuple(inputs.values()), fast_mode=each_kind.emulated)


@st.composite
def problems(draw, operator):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    patch, padding, room = pair(1, 5), pair(0, 2), pair(0, 9)
    size = [max(1, p + extra - 2 * pad) for p, extra, pad in zip(patch, room, padding, strict=True)]
    images = draw(st.integers(1, 4)), draw(st.integers(1, 5)), *size
    inducing = draw(st.integers(1, 5 if operator == "gram" else 70))
    outputs, seed = draw(st.integers(1, 5)), draw(st.integers(0, 1000))
    return Problem(operator, images, patch, pair(1, 3), padding, inducing, outputs, seed)


@each_operator
def test_random_shapes_meet_the_accuracy_rule(backend, operator):
    @settings(max_examples=15 if backend.emulated else 30)
    @given(problems(operator))
    def check(problem):
        assert_accurate_at_shape(problem, backend.device)

    check()


EDGES = {
    "all ones": {"images": (1, 1, 1, 1), "patch": (1, 1), "inducing": 1, "outputs": 1},
    "patch as large as the image": {"images": (5, 3, 4, 6), "patch": (4, 6)},
    "past the CUDA tile": {"images": (1, 13, 5, 17), "patch": (1, 5), "inducing": 65},
    "past the CPU tile": {
        "images": (2, 129, 1, 193),
        "patch": (1, 1),
        "inducing": 17,
        "outputs": 17,
    },
    "many outputs": {"images": (1, 2, 4, 4), "inducing": 5, "outputs": 65},
    "gaps between patches": {"images": (17, 2, 9, 11), "patch": (2, 2), "stride": (3, 4)},
    "long patch": {"images": (2, 1, 9, 10), "patch": (7, 8)},
    "a CIFAR-10 layer": {"images": (2, 10, 10, 10), "patch": (5, 5), "inducing": 130, "outputs": 2},
}


@each_operator
@pytest.mark.parametrize("edge", EDGES)
def test_sizes_at_the_edges_of_tiles(backend, operator, edge):
    problem = Problem(operator, **EDGES[edge])
    if operator == "gram":
        problem = replace(problem, inducing=min(problem.inducing, 3))
    assert_accurate_at_shape(problem, backend.device)


@each_operator
@pytest.mark.parametrize("count", [1, 3, 7])
def test_any_thread_count_is_right_and_repeats_exactly(threads, operator, count):
    threads(count)
    problem = Problem(operator, (3, 4, 14, 13), inducing=21)
    inputs = problem.inputs(torch.float32)
    assert_accurate(problem, inputs)
    assert_same(evaluate(problem, ops, inputs), evaluate(problem, ops, inputs))


@pytest.mark.parametrize("operator", ["sum", "conditional-full"])
def test_results_are_the_same_when_there_is_too_much_to_save(operator):
    def saved_and_gradient(inputs):
        sizes = []
        with saved_tensors_hooks(lambda t: sizes.append(t.shape.numel()) or t, lambda t: t):
            results = problem.call(ops, inputs)
        (dx,) = torch.autograd.grad(sum(result.sum() for result in results), inputs["x"])
        return max(sizes) > 2 * inputs["x"].numel(), dx[:20]

    problem = Problem(operator, (200, 1, 29, 29), (8, 8), inducing=33, outputs=1)  # 37 MB
    inputs = problem.inputs(torch.float64)
    saves, dx = saved_and_gradient(inputs)
    few_save, few_dx = saved_and_gradient(inputs | {"x": inputs["x"][:20]})
    assert (few_save, saves) == (True, False)
    assert_gradient(dx, few_dx)


@each_operator
@pytest.mark.parametrize("name", EMULATED + CARD)
@pytest.mark.parametrize("chunk_bytes", [1, 20_000])
def test_chunks_that_cut_through_images(monkeypatch, operator, name, chunk_bytes):
    monkeypatch.setattr(native, "CHUNK_BYTES", chunk_bytes)
    with running_on(name) as backend:
        for images in (2, 2, 14, 15), (29, 2, 4, 5):
            problem = Problem(operator, images, inducing=3)
            assert_accurate(problem, problem.inputs(torch.float32, backend.device))


@each_operator
@pytest.mark.parametrize("name", EMULATED + CARD)
def test_cuda_results_do_not_depend_on_the_order_of_threads(monkeypatch, operator, name):
    problem = Problem(operator, (2, 8, 11, 10), inducing=3 if operator == "gram" else 66, outputs=2)
    with running_on(name) as backend:
        inputs = problem.inputs(torch.float32, backend.device)
        first = evaluate(problem, ops, inputs)
        monkeypatch.setenv("DCGP_EMULATOR_REVERSED", "1")
        assert_same(evaluate(problem, ops, inputs), first)


@pytest.mark.parametrize("m", [1, 5, 6, 33, 100])
def test_whitener_and_its_gradients(backend, m):
    generator = torch.Generator().manual_seed(m)
    z, upstream = (
        torch.randn(m, 2, 3, 2, generator=generator),
        torch.randn(m, m, generator=generator),
    )
    values = z, torch.tensor(2.5), torch.tensor(1.3), torch.tensor(1e-3)
    inputs = [value.to(backend.device, torch.float64).requires_grad_() for value in values]
    actual, expected = ops.whitener(*inputs), reference.whitener(*inputs)
    assert_value(actual, expected)
    upstream = upstream.to(actual)
    assert_gradient(*(torch.autograd.grad(out, inputs, upstream) for out in (actual, expected)))


@pytest.mark.parametrize("full", [False, True])
def test_the_whitened_conditional_matches_the_reference(each_kind, full):
    inputs = Problem("conditional-full").inputs(torch.float64, each_kind.device)
    x, z, q_mu, q_sqrt, *kernel = inputs.values()
    q_diag, q_lower = linalg.split_factor(q_sqrt)
    given = (
        x,
        z,
        ops.whitener(z, *kernel).detach().requires_grad_(),
        q_mu,
        q_diag,
        q_lower if full else None,
        *kernel,
    )
    actual = []
    for module in ops, reference:
        mean, var = module.whitened_conditional(*given, stride=(2, 1), padding=1)
        wanted = [tensor for tensor in given if tensor is not None]
        actual.append((mean, var, torch.autograd.grad((mean * var).sum(), wanted)))
    assert_gradient(*actual)


def test_a_variance_below_zero_is_clipped_and_has_no_gradient(backend):
    x, z, q_mu, _, *kernel = Problem("conditional").inputs(torch.float64, backend.device).values()
    factor = ops.whitener(z, *kernel).detach()
    squares = (ops.patch_rbf(x, z, *kernel).movedim(1, -1) @ factor.T).square().sum(-1)
    factor *= (kernel[1] / squares.quantile(0.501)).sqrt().detach()  # half of |a|² are too large
    given = x, z, factor.requires_grad_(), q_mu, torch.full_like(q_mu, 0.01), None, *kernel
    actual = []
    for module in ops, reference:
        var = module.whitened_conditional(*given)[1]
        actual.append((var, torch.autograd.grad(var.sum(), (x, z, factor, *kernel))))
    assert 0.4 < (actual[0][0] == 0).double().mean() < 0.6
    assert_gradient(*actual)


def test_a_matrix_that_is_not_positive_definite_gives_nan(each_kind):
    z = torch.ones(2, 1, 3, 3, device=each_kind.device)
    assert ops.whitener(z, 1.0, 1.0, jitter=0.0).isnan().any()
