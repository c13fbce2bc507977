"""Each variant of the CUDA tile kernels, on cards with much and with little shared memory."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from bench.speed.problems import Problem
from dcgp_cuda import backends, ops
from dcgp_cuda.ops import native, variants
from tests import emulator
from tests.conftest import CARD, EMULATED, running_on
from tests.helpers import assert_accurate, assert_accurate_at_shape, assert_same, evaluate
from tests.ops.test_covariances import WithEqualPatches
from tests.ops.test_layer import Layer

# Two slabs of the widest tile, and a remainder on every axis.
LAYER = Layer((3, 8, 7, 6), padding=(1, 0), inducing=43, outputs=18, linear=True)
PROBLEMS = (
    LAYER,
    replace(LAYER, inducing=70, outputs=2, full=True),
    Problem("rbf", (3, 8, 7, 7), inducing=43),
    Problem("sum", (3, 8, 7, 7), inducing=140),
)
TURING = 64 * 1024  # the least shared memory of any card


@pytest.fixture(params=EMULATED + CARD)
def cuda(request):
    with running_on(request.param) as chosen:
        yield chosen


@pytest.mark.parametrize("variant", variants.VARIANTS, ids=str)
def test_each_variant_meets_the_accuracy_rule(cuda, variant):
    with variants.forced(variant):
        for problem in PROBLEMS:
            assert_accurate(problem, problem.inputs(torch.float32, cuda.device))


@pytest.mark.parametrize("stages", [2, 4])
def test_more_slabs_than_stages_go_round_the_ring(cuda, stages):
    """D = 180 and 240 patches in one split are three or four turns of the wider slabs."""
    layer = Layer((4, 20, 12, 8), inducing=17, outputs=3, linear=True)
    with variants.forced({"stages": stages, "tile": 64, "splits": 1}):
        for dtype in torch.float32, torch.float64:
            assert_accurate(layer, layer.inputs(dtype, cuda.device))


@pytest.mark.parametrize("rounded", [False, True])
def test_fetching_ahead_changes_no_bit(cuda, rounded):
    layer = Layer((2, 13, 5, 5), inducing=83, outputs=2, rounded=rounded)
    inputs = layer.inputs(torch.float32, cuda.device)
    expected = evaluate(layer, ops, inputs)
    with variants.forced({"fetches": 1}):
        assert_same(evaluate(layer, ops, inputs), expected)


@pytest.mark.parametrize("seed", [3, 10])
def test_equal_inducing_patches_meet_the_rule_on_a_single_input(cuda, seed):
    """With three TF32 products in the whitening, these had over twice the allowed error."""
    problem = WithEqualPatches("conditional-full", seed=seed)
    assert_accurate(problem, problem.inputs(torch.float32, cuda.device))


@pytest.mark.parametrize("side", [3, 6, 7])  # 1, 16 and 25 patches
def test_diag_on_either_side_of_few_pairs(cuda, side):
    assert_accurate_at_shape(Problem("diag", (5, 20, side, side)), cuda.device)


@pytest.mark.parametrize("variant", [{}, {"tile": 64, "warp_tile": 32}], ids=str)
@pytest.mark.parametrize("rounded", [False, True])
def test_a_layer_does_not_depend_on_the_order_of_threads(monkeypatch, cuda, variant, rounded):
    layer = replace(PROBLEMS[1], rounded=rounded)
    inputs = layer.inputs(torch.float32, cuda.device)
    with variants.forced(variant):
        first = evaluate(layer, ops, inputs)
        monkeypatch.setenv("DCGP_EMULATOR_REVERSED", "1")
        assert_same(evaluate(layer, ops, inputs), first)


def test_the_passes_may_take_different_variants_and_chunks(monkeypatch, cuda):
    inputs = LAYER.inputs(torch.float64, cuda.device)
    y = LAYER.call(ops, inputs)[0]
    arguments = y, [*inputs.values()], y.detach().cos()
    expected = torch.autograd.grad(*arguments, retain_graph=True)
    monkeypatch.setattr(native, "CHUNK_BYTES", 1)
    with variants.forced({"tile": 64}):
        torch.testing.assert_close(torch.autograd.grad(*arguments), expected)


@pytest.mark.parametrize("operator", ["sum", "conditional-full"])
def test_panels_that_do_not_fit_on_chip_lie_in_global_memory(monkeypatch, operator):
    monkeypatch.setenv("DCGP_EMULATOR_SHARED", str(TURING))
    problem = Problem(operator, (2, 8, 6, 7), inducing=270, outputs=1)
    with running_on(EMULATED[0]), variants.forced({"tile": 32}):
        assert_accurate(problem, problem.inputs(torch.float64))


@pytest.mark.parametrize("operator", ["rbf", "sum"])
def test_distances_that_were_not_saved_are_found_again(monkeypatch, cuda, operator):
    problem = Problem(operator, (3, 2, 7, 7), inducing=20)
    inputs = problem.inputs(torch.float32, cuda.device)
    monkeypatch.setattr(native, "CHUNK_BYTES", 1)
    expected = evaluate(problem, ops, inputs)
    monkeypatch.setattr(native, "saved", lambda *_: 0)
    assert_same(evaluate(problem, ops, inputs), expected)


@pytest.mark.parametrize(("m", "channels", "full"), [(16, 1, False), (384, 128, True)])
def test_a_layer_takes_ten_launches_and_one_more_for_a_full_covariance(m, channels, full):
    layer = Layer((2, channels, 6, 6), inducing=m, outputs=1, full=full)
    inputs, module = layer.inputs(torch.float32), emulator.load()
    with running_on(EMULATED[1]), emulator.tracing(module.__file__) as launches:
        evaluate(layer, ops, inputs)
    assert len(launches) == 10 + full


def test_a_call_takes_the_winner_for_its_card_and_sizes(machine, monkeypatch):
    problem, name = Problem("rbf"), backends.current(torch.device("cuda:0"))
    kernels = mock.Mock(wraps=backends.KERNELS[name])
    monkeypatch.setitem(backends.KERNELS, name, kernels)
    inputs = problem.inputs(torch.float32, "cuda:0")
    evaluate(problem, ops, inputs)
    (sizes,) = kernels.run.call_args.args[2]
    table = {variants.key(name, "rbf", True, False, sizes): {"tile": 32}}
    monkeypatch.setitem(variants.WINNERS, torch.cuda.get_device_name(0), table)
    evaluate(problem, ops, inputs)
    assert [call.args[2][0].get("tile") for call in kernels.run.call_args_list[-2:]] == [None, 32]
