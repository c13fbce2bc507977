"""Wrong kernels are found before they are used, and the emulated CUDA kernels take a whole step."""

import copy
import itertools
from pathlib import Path
from unittest import mock

import pytest
import torch

from bench.gpu import tune
from bench.speed import cases
from dcgp_cuda import Classifier, Settings, backends, load, ops, selfcheck
from dcgp_cuda.cli import doctor
from dcgp_cuda.data import Images
from dcgp_cuda.errors import BackendError
from dcgp_cuda.images import recipe
from dcgp_cuda.ops import native, operators, variants
from dcgp_cuda.selfcheck import rule
from dcgp_cuda.training import cuda_graph, replay
from tests import emulator, standin
from tests.gpu.runs import DATA, GRAPHED, trained
from tests.helpers import small, stripes

CARD = torch.device("cuda:0")
TWO_LAYERS = {"layers": "3:2,2:1"}
pytestmark = [pytest.mark.standin, pytest.mark.filterwarnings("error:Going on")]


@pytest.fixture
def spoil(machine, monkeypatch):
    """Makes back ends wrong by a factor in the calls that `when(sizes, is_backward)` picks."""
    run = native.run
    monkeypatch.setattr(selfcheck, "_passed", set())

    def spoil(*names, when=lambda sizes, is_backward: True, factor=1.02):
        def wrong(op, like, sizes, values, grads):
            run(op, like, sizes, values, grads)
            backend = backends.current(like.device)
            launched = variants.chosen(backend, op, bool(grads), like, sizes[0])
            if backend in names and when(launched, bool(grads)):
                results = operators.OPERATORS[op].results
                if grads:
                    next(t for name, t in grads[0].items() if name not in results).mul_(factor)
                elif results:
                    values[0][next(iter(results))].mul_(factor)

        monkeypatch.setattr(native, "run", wrong)

    return spoil


def at_the_runs_shapes(sizes, is_backward):
    return is_backward and sizes.get("m") == small().architecture.inducing


@pytest.mark.parametrize(
    "when", [lambda *_: True, at_the_runs_shapes], ids=["always", "own shapes"]
)
def test_a_run_goes_on_with_fma_if_the_tensor_cores_fail(machine, spoil, tmp_path, when):
    spoil("cuda-tf32x3", when=when)
    with pytest.warns(RuntimeWarning, match="Going on with cuda-fma.*failed .* with cuda-tf32x3"):
        classifier, notes = trained(tmp_path, small())
    assert GRAPHED in notes
    classifier.predict(DATA)
    load(tmp_path).predict(DATA)
    assert set(machine.launches[machine.launches.index("cuda-fma") :]) == {"cuda-fma"}


def test_a_stored_model_is_not_run_on_kernels_that_fail(machine, spoil):
    spoil("cuda-tf32x3")
    with pytest.warns(RuntimeWarning, match="Going on with cuda-fma"), torch.inference_mode():
        load(Path(__file__).parents[1] / "stored" / "v1")
    assert backends.current(CARD) == "cuda-fma"


def test_the_doctor_names_the_back_end_that_a_run_would_take(spoil, monkeypatch):
    spoil("cuda-tf32x3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    lines = []
    assert not doctor.examine(lines.append)
    assert lines[-2].startswith("  cuda-tf32x3: FAILED")
    assert lines[-1].startswith("  cuda-fma: ok")
    assert [line for line in lines if "used by default" in line] == lines[-1:]


def test_nothing_takes_the_place_of_a_chosen_back_end_or_of_the_last(spoil):
    spoil("cuda-tf32x3")
    with backends.use("cuda-tf32x3"), pytest.raises(BackendError, match="with cuda-tf32x3"):
        selfcheck.guard(CARD)
    spoil(*standin.BACKENDS)
    with pytest.raises(BackendError, match="with cuda-fma"):
        selfcheck.guard(CARD)


def test_a_fault_that_needs_several_chunks_is_found(spoil):
    spoil("cuda-fma", when=lambda sizes, _: native.CHUNK_BYTES < 10_000)
    with pytest.raises(BackendError, match="self-check failed"):
        selfcheck.check(CARD, "cuda-fma")
    assert native.CHUNK_BYTES > 10_000


def test_the_self_check_runs_every_operator_that_a_gpu_has(machine):
    with mock.patch.object(native, "launch", wraps=native.launch) as run:
        selfcheck.check(CARD, "cuda-fma")
    assert {call.args[0] for call in run.call_args_list} == {*operators.OPERATORS}


def guard_one_call():
    x = torch.ones(3, 2, 4, 4, device=CARD)
    with mock.patch.object(selfcheck, "check"):
        selfcheck.guard(CARD, lambda: ops.patch_rbf(x, x[:2, :, :2, :2], 1.0, 1.0))


def test_a_difference_that_other_inputs_do_not_show_is_no_fault(spoil):
    calls, with_first_inputs = itertools.count(), 2 * 3  # two calls, of three draws each
    spoil("cuda-tf32x3", when=lambda _, backward: backward and next(calls) < with_first_inputs)
    guard_one_call()
    assert next(calls) == 2 * with_first_inputs
    assert backends.current(CARD) == "cuda-tf32x3"


@pytest.mark.parametrize("checking", [guard_one_call, lambda: selfcheck.check(CARD, "cuda-fma")])
@pytest.mark.parametrize("factor", [1.02, 1 + 2**-23], ids=["gross", "the last bit"])
def test_a_race_that_shows_only_once_is_a_fault(spoil, checking, factor):
    calls = itertools.count()
    spoil("cuda-fma", when=lambda _, backward: backward and next(calls) == 0, factor=factor)
    with backends.use("cuda-fma"), pytest.raises(BackendError, match="differs between two calls"):
        checking()


def test_scalars_share_the_largest_allowance_and_tensors_keep_their_own():
    truths = {"a": torch.tensor(1.0), "b": torch.tensor(-9.0), "c": torch.ones(1)}
    allowances = dict(zip(truths, torch.tensor([1.0, 2.0, 3.0]), strict=True))
    pooled = rule.scalars_together({name: (truths[name], allowances[name]) for name in truths})
    assert [float(allowed) for _, allowed in pooled.values()] == [2, 2, 3]
    assert all(pooled[name][0] is truths[name] for name in truths)


def test_tune_checks_each_variant_before_it_times_any(spoil, monkeypatch, tmp_path, capsys):
    """The error is far too small for the rough comparison that goes with the timing."""
    planted = {"stages": 4}
    monkeypatch.setattr(variants, "VARIANTS", [{}, planted])
    spoil("cuda-tf32x3", when=lambda sizes, _: planted.items() <= sizes.items(), factor=1.0001)
    with pytest.raises(BackendError, match="times the allowed error"):
        tune.tune(cases.miniature().recipes, CARD, tmp_path / "winners.json", rehearsal=False)
    assert capsys.readouterr().out.splitlines()[-1] == f"Checking {planted} with cuda-tf32x3"
    assert not (tmp_path / "winners.json").exists()


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        ("softmax", {}),
        ("robust-max", {"kernel": "matern52", "covariance": "full", "samples": 2} | TWO_LAYERS),
        ("bernoulli", {"kernel": "matern32", "ard": True} | TWO_LAYERS),
        ("gaussian", {"precision": "bfloat16", "ard": True, "layers": "3:2,2:1,2:1"}),
    ],
)
def test_the_emulated_kernels_take_a_whole_step(likelihood, options):
    x, y = stripes(classes=2)
    data = Images.of(x, y.astype("float32")) if likelihood in ("bernoulli", "gaussian") else DATA
    settings = Settings(inducing=12, channels=3, batch_size=2, likelihood=likelihood, **options)
    settings = recipe.resolve(settings, data)
    start = Classifier.from_data(data, settings)
    # With equal means, robust-max has no slope in the layers, and Adam would follow the rounding.
    start.model.output.q_mu.data.normal_(0, 0.1, generator=torch.Generator().manual_seed(0))

    def state_after_a_step(kernels):
        with standin.gpus(kernels=kernels):
            step = copy.deepcopy(start).to(CARD).training_step(data, settings)
            advance = cuda_graph.record(step, CARD)
            step.prepare(0)
            advance()
            with mock.patch.object(selfcheck, "check"):  # tests/test_backends.py has that part
                replay._check_kernels(step)
            return {name: tensor.cpu() for name, tensor in step.state().items()}

    emulated, expected = map(state_after_a_step, (emulator.load().BACKENDS, None))
    assert int(emulated["count"]) == 4  # three to warm up, and one replay
    if likelihood == "robust-max":  # which ignores the outputs' scale, so Adam follows the rounding
        expected = {k: t for k, t in expected.items() if "output.kernel.log_variance" not in k}
    for name, tensor in expected.items():
        error = (emulated[name] - tensor).double().norm()
        assert error <= 0.01 * tensor.double().norm() + 1e-6, name
