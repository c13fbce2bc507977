"""All layers' whiteners, the KL and the last layer, against the reference, by the accuracy rule."""

import functools

import pytest
import torch

from dcgp_cuda import ops, reference, selfcheck
from dcgp_cuda.ops.arguments import Prior
from dcgp_cuda.selfcheck.examples import kl_example, output_example, whiteners_example
from tests.helpers import assert_same

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


def outcome(call, tensors, device, dtype, frozen=()):
    inputs = {k: t.to(device, dtype).requires_grad_(k not in frozen) for k, t in tensors.items()}
    return inputs, selfcheck.differentiate(functools.partial(call, ops), inputs)


def assert_accurate(call, tensors, device, dtype):
    inputs, actual = outcome(call, tensors, device, dtype)
    rule = selfcheck.standard(call, inputs)
    errors = {name: (actual[name][0] - truth).abs().max() for name, (truth, _) in rule.items()}
    over = {name: float(e / rule[name][1]) for name, e in errors.items() if not e <= rule[name][1]}
    assert not over


@each_dtype
@pytest.mark.parametrize("sizes", [(1, 16, 37), (128, 5), (129, 275, 20), (3,) * 9], ids=str)
def test_the_whiteners_of_several_layers(each_kind, dtype, sizes):
    assert_accurate(*whiteners_example(sizes), each_kind.device, dtype)


def test_whiteners_are_as_accurate_far_from_the_origin(each_kind):
    call, tensors = whiteners_example((20, 9))
    tensors["z 0"] += 1000
    assert_accurate(call, tensors, each_kind.device, torch.float32)


def test_a_layer_that_is_not_positive_definite_spoils_no_other(each_kind):
    zero = torch.zeros((), device=each_kind.device)
    z = torch.ones(140, 1, 1, 1, device=each_kind.device)
    bad, good = ops.whiteners([Prior(z, zero, zero, 0.0), Prior(z, zero, zero)])
    assert bad[-1].isnan().all()
    assert good.isfinite().all()


@each_dtype
@pytest.mark.parametrize("sizes", [(1, 1), (3, 150, 70), (2,) * 17], ids=str)
def test_the_kl_of_several_layers(each_kind, dtype, sizes):
    assert_accurate(*kl_example(sizes), each_kind.device, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("n", "m", "r", "side", "placed"),
    [(1, 2, 1, 5, True), (5, 70, 3, 6, False), (133, 19, 2, 1, True), (18, 33, 37, 3, True)],
)
def test_the_output_layer(backend, dtype, n, m, r, side, placed):
    assert_accurate(*output_example(n, m, r, side, placed), backend.device, dtype)


def test_an_output_layer_too_large_to_save_its_products():
    assert_accurate(*output_example(400, 16, 1000, 1, False), "cpu", torch.float64)


EXAMPLES = {
    "whiteners": lambda: whiteners_example((50, 30)),
    "kl": lambda: kl_example((9, 150)),
    "output": lambda: output_example(18, 20, 3, 3, True),
    "output without positions": lambda: output_example(3, 20, 3, 3, False),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_gradient_does_not_depend_on_which_others_are_wanted(each_kind, name):
    call, tensors = EXAMPLES[name]()
    _, every = outcome(call, tensors, each_kind.device, torch.float64)
    for frozen in [*tensors][::2], [*tensors][1::2]:
        _, actual = outcome(call, tensors, each_kind.device, torch.float64, frozen)
        torch.testing.assert_close(actual, {key: every[key] for key in actual})
    with torch.no_grad():
        plain = call(ops, {k: t.to(each_kind.device, torch.float64) for k, t in tensors.items()})
    torch.testing.assert_close(plain[-1].cpu(), every[f"result {len(plain) - 1}"][0])


@pytest.mark.parametrize("name", EXAMPLES)
def test_threads_change_nothing_but_rounding(each_kind, threads, monkeypatch, name):
    def run(count, dtype):
        threads(count)
        return outcome(*EXAMPLES[name](), each_kind.device, dtype)[1]

    torch.testing.assert_close(run(5, torch.float64), run(1, torch.float64))
    first = run(3, torch.float32)
    monkeypatch.setenv("DCGP_EMULATOR_REVERSED", "1")
    assert_same(run(3, torch.float32), first)


def test_what_the_output_layer_leaves_open_is_clipped(each_kind):
    call, tensors = output_example(9, 20, 2, 3, True)
    quiet = {"log_q_diag": tensors["log_q_diag"] - 99, "raw_q_lower": 0 * tensors["raw_q_lower"]}

    def clipped(scale):
        scaled = tensors | quiet | {"factor": scale * tensors["factor"]}
        return int((call(reference, scaled)[1][:, 0] == 0).sum())

    tensors["factor"] *= next(1.02**i for i in range(300) if clipped(1.02**i) >= 3)
    assert clipped(1) < 9
    assert_accurate(call, tensors, each_kind.device, torch.float64)


def test_operands_that_do_not_fit_are_refused():
    z, zero, q = torch.ones(3, 1, 2, 2), torch.zeros(()), torch.zeros(2, 3)
    with pytest.raises(TypeError, match=r"z is torch\.float64 but the first z is torch\.float32"):
        ops.whiteners([Prior(z, zero, zero), Prior(z.double(), zero, zero)])
    with pytest.raises(ValueError, match=r"locations must have shape \(3, 2\)"):
        ops.whiteners([Prior(z, zero, zero, None, q, zero)])
    with pytest.raises(ValueError, match="locations and log_position_lengthscale go together"):
        ops.whiteners([Prior(z, zero, zero, None, q.T)])
    with pytest.raises(ValueError, match=r"raw_q_lower must have shape \(2, 3\)"):
        ops.kl([(q, q, q[:, :2])])
