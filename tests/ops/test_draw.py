"""`pooled_draw` against its plain twin."""

import pytest
import torch

from dcgp_cuda import ops, reference


def operands(device="cpu", dtype=torch.float64, copies=1, n=3, noises=3, plane=(7, 9)):
    generator = torch.Generator().manual_seed(0)
    mean, root = torch.randn(2, copies, n, 2, *plane, generator=generator).to(device, dtype)
    noise = torch.randn(4, noises, 2, *plane, generator=generator).to(device, dtype)
    return mean.requires_grad_(), (root.square() + 0.1).requires_grad_(), noise


def outcome(function, *arguments):
    """The result, and the gradients that are wanted."""
    result = function(*arguments)
    upstream = torch.arange(result.numel()).to(result).cos().view_as(result)
    wanted = [t for t in arguments[:2] if t.requires_grad]
    return result, *torch.autograd.grad(result, wanted, upstream)


def assert_as_reference(*arguments, function=ops.pooled_draw):
    expected = outcome(reference.pooled_draw, *arguments)
    torch.testing.assert_close(outcome(function, *arguments), expected)
    with torch.no_grad():
        torch.testing.assert_close(function(*arguments), expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("pool", [1, 2, (3, 2), (1, 4), 10])
def test_values_and_gradients(backend, threads, dtype, pool):
    threads(2)
    for copies, noises, plane in (1, 3, (7, 9)), (4, 1, (12, 12)), (1, 1, (1, 1)), (4, 3, (2, 35)):
        assert_as_reference(*operands(backend.device, dtype, copies, 3, noises, plane), pool)


@pytest.mark.parametrize("pool", [1, 2])
def test_each_gradient_alone_and_any_layout(each_kind, pool):
    mean, var, noise = (t.mT for t in operands(each_kind.device))
    assert_as_reference(mean, var.detach(), noise, pool)
    assert_as_reference(mean.detach(), var, noise, pool)


def test_the_first_of_equals_takes_the_gradient(backend):
    mean, var, noise = operands(backend.device, torch.float32)
    assert_as_reference(mean.round(), var * 0, noise * 0, (2, 3))
    assert_as_reference(mean - torch.inf, var, noise, (2, 3))


@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("pool", [1, 2])
def test_a_nan_reaches_its_block_alone(backend, operand, pool):
    arguments = [t.detach() for t in operands(backend.device, torch.float32)]
    arguments[operand][0, 1, 1, [0, 2, 5, 6], [0, 3, 4, 8]] = torch.nan
    found = ops.pooled_draw(*arguments, pool)
    assert found[0].isnan().sum() == 4
    torch.testing.assert_close(found, reference.pooled_draw(*arguments, pool), equal_nan=True)


@pytest.mark.parametrize("noises", [0, 1])
def test_empty_batch(device, noises):
    assert_as_reference(*operands(device, n=0, noises=noises), 2)


@pytest.mark.parametrize("module", [ops, reference])
@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mean", lambda t: t[0]),
        ("var", lambda t: t[:, :2]),
        ("noise", lambda t: t[:3]),
        ("noise", lambda t: t[:, :2]),
        ("noise", lambda t: t.mT),
        ("noise", lambda t: t.float()),
        ("noise", lambda t: t.requires_grad_()),
        ("max_pool", lambda _: 0),
    ],
)
def test_a_bad_argument_is_named(module, name, change):
    arguments = dict(zip(("mean", "var", "noise"), operands(copies=4), strict=True), max_pool=2)
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        module.pooled_draw(**arguments | {name: change(arguments[name])})


def test_torch_compile(device):
    torch.compiler.reset()
    compiled = torch.compile(ops.pooled_draw, fullgraph=True, backend="aot_eager")
    for n in 3, 5:  # the second makes the batch size symbolic
        assert_as_reference(*operands(device, n=n, noises=n), 2, function=compiled)


def test_torch_export():
    class Draw(torch.nn.Module):
        def forward(self, mean, var, noise, pool):
            return ops.pooled_draw(mean, var, noise, pool)

    batch = {1: torch.export.Dim("n")}
    program = torch.export.export(
        Draw(), (*operands(noises=1), 2), dynamic_shapes=(batch, batch, None, None)
    )
    assert_as_reference(*operands(n=5, noises=1), 2, function=program.module())


def test_torch_func():
    mean, var, noise = operands()

    def gradients(module):
        loss = torch.func.grad(lambda *a: module.pooled_draw(*a, 2).square().sum(), (0, 1))
        return torch.func.vmap(loss, (0, 0, None))(
            *(torch.stack([t, 2 * t]) for t in (mean, var)), noise
        )

    torch.testing.assert_close(gradients(ops), gradients(reference))
