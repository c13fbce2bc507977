"""The update: against torch's Adam, against the reference, and steps that must change nothing."""

import pytest
import torch

from dcgp_cuda import ops, reference, selfcheck
from dcgp_cuda.ops.update import Clock, ParameterGroup, ParameterState


def fresh_state(group, like):
    value, first, second = (torch.zeros_like(like) for _ in range(3))
    if group.muon:
        return ParameterState(group, value, first, None, None)
    return ParameterState(group, value, first, second, like.new_zeros((), dtype=torch.float32))


def start(module, gradients, groups, left=(0.9, -0.25), max_grad_norm=0):
    """Parameters at zero, all that else may change, the clock and the update."""
    states = [fresh_state(*each) for each in zip(groups, gradients, strict=True)]
    moments = [t for s in states for t in (s.first, s.second, s.age) if t is not None]
    left = torch.tensor(left, dtype=torch.float64, device=gradients[0].device)
    clock = Clock(left.new_zeros(1, dtype=torch.long), left, left.new_zeros(()))
    update = module.updater(states, clock, 0.1, max_grad_norm)
    return [state.value for state in states], moments, clock, update


def normal(*shapes, device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]


@pytest.mark.parametrize("shape", [(8, 30), (30, 8)])
def test_an_orthogonalised_matrix_keeps_its_singular_vectors(shape):
    matrix = 1e-5 * normal(shape)[0].double()
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    inner = u.T @ reference.orthogonalised(matrix) @ vh.T
    torch.testing.assert_close(inner, inner.diagonal().diag())
    assert 0.6 < inner.diagonal().min() <= inner.diagonal().max() < 1.25


def test_adam_is_torchs(each_kind):
    gradients = normal(*[(5, 7)] * 4, device=each_kind.device, dtype=torch.float64)
    (value,), _, clock, update = start(
        ops, gradients[:1], [ParameterGroup(beta2=0.99)], left=(1, 0)
    )
    expected = torch.zeros_like(value)
    adam = torch.optim.Adam([expected], 0.1, (0.9, 0.99))
    for expected.grad in gradients:
        adam.step()
        update([expected.grad], value.new_full((), 1.5))
    torch.testing.assert_close(value, expected, rtol=1e-12, atol=1e-14)
    assert (int(clock.steps), float(clock.elbo_sum)) == (4, 6)


SHAPES = {
    "remainders": [(), (5000,), (50, 3, 5, 7), (101, 19), (1, 9), (9, 1), (33, 33), (3, 0)],
    "more than a launch holds": [(3, 6), (17,)] * 18,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("shapes", "max_grad_norm"), [*zip(SHAPES, (0, 5), strict=True)])
def test_three_steps_meet_the_accuracy_rule(backend, threads, dtype, shapes, max_grad_norm):
    threads(2)

    def call(module, inputs):
        gradients = [tensor.detach() for tensor in inputs.values()]
        groups = [
            ParameterGroup(
                1 + i % 3, held=0.2 * (i % 2), warm_up=0.5 * (i % 4 < 2), muon=g.ndim > 1
            )
            for i, g in enumerate(gradients)
        ]
        values, state, _, update = start(module, gradients, groups, max_grad_norm=max_grad_norm)
        for turn, size in enumerate((1, 0.01, 3)):  # the second is too short to be clipped
            update([size * g.flatten().roll(turn).view_as(g) for g in gradients], gradients[1][0])
        joined = [torch.cat([t.flatten() for t in tensors]) for tensors in (values, state)]
        return joined + [value for value in values if value.numel() > 100]

    inputs = dict(enumerate(normal(*SHAPES[shapes], device=backend.device, dtype=dtype)))
    actual = selfcheck.differentiate(lambda given: call(ops, given), inputs)
    for name, (truth, allowed) in selfcheck.standard(call, inputs).items():
        assert (actual[name][0] - truth).abs().max() <= allowed, name


@pytest.mark.parametrize("muon", [False, True])
@pytest.mark.parametrize(("left", "fraction"), [(0.95, 0.5), (0.85, 1), (0.2, 0.25)])
def test_an_entry_moves_by_the_scheduled_rate(muon, left, fraction):
    gradients = normal((6, 2, 3, 3))
    (value,), *_, update = start(
        ops, gradients, [ParameterGroup(2, warm_up=0.1, muon=muon)], (left, 0)
    )
    update(gradients, torch.zeros(()))
    assert float(value.square().mean().sqrt()) == pytest.approx(0.2 * fraction, rel=0.2)
    assert (value * gradients[0]).sum() < 0


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-21, 1e-19, 1e-17])
def test_muon_takes_no_long_step_on_a_vanishing_gradient(each_kind, size):
    gradients = [torch.full((30, 40), size, device=each_kind.device)]
    (value,), *_, update = start(ops, gradients, [ParameterGroup(muon=True)])
    update(gradients, value.new_zeros(()))
    assert value.abs().max() < 0.1


@pytest.mark.parametrize("elbo", [torch.nan, -torch.inf])
def test_an_unsound_step_changes_only_the_clock(each_kind, elbo):
    gradients = normal((6, 18), (4,), device=each_kind.device)
    values, state, clock, update = start(
        ops, gradients, [ParameterGroup(muon=True), ParameterGroup()]
    )
    update(gradients, gradients[1][0])
    before = [tensor.clone() for tensor in values + state]
    update([g * torch.nan for g in gradients], gradients[1].new_full((), elbo))
    torch.testing.assert_close(values + state, before, rtol=0, atol=0)
    assert int(clock.steps) == 2
    assert not clock.elbo_sum.isfinite()


def test_a_gradient_of_another_shape_is_refused():
    *_, update = start(ops, normal((6, 18)), [ParameterGroup()])
    with pytest.raises(ValueError, match="shape of its parameter"):
        update(normal((6, 17)), torch.zeros(()))
