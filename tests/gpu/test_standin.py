"""The stand-in refuses what CUDA refuses. Where there is a card, it is held to the same tests."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from dcgp_cuda import ops

MIXTURES = {
    "sum": lambda card, host: card + host,
    "product": lambda card, host: card @ host,
    "cat": lambda card, host: torch.cat([card, host]),
    "stacked scalars": lambda card, host: torch.stack([card[0], host[0]]),
    "into the host": lambda card, host: host[0].add_(card[0]),
    "gather": lambda card, host: card.gather(0, host.long()),
    "a card's indices": lambda card, host: host[card.long()],
}
WAITS = {
    "item": lambda t: t.sum().item(),
    "if": lambda t: bool(t.sum()),
    "to the host": lambda t: t.cpu(),
    "tolist": lambda t: t.tolist(),
    "from the host": lambda t: torch.tensor([1.0, 2.0], device=t.device),
    "mask": lambda t: t[t > 0],
    "list of indices": lambda t: t[[0, 1]],
    "nonzero": lambda t: t.nonzero(),
    "unique": lambda t: t.unique(),
    "cholesky": lambda t: torch.linalg.cholesky(t.diag()),
}


@pytest.mark.parametrize("mixture", MIXTURES)
def test_mixed_devices_are_refused(gpu, mixture):
    with pytest.raises(RuntimeError, match="same device"):
        MIXTURES[mixture](torch.ones(3, device=gpu), torch.ones(3))


def test_two_cards_are_two_devices(machine):
    first, second = (torch.ones(3, device=f"cuda:{index}") for index in range(2))
    with pytest.raises(RuntimeError, match="same device"):
        first + second
    assert (first.to(second) + second).device == torch.device("cuda:1")


def test_the_host_may_lend_a_scalar_or_indices(gpu):
    result = torch.arange(3.0, device=gpu)[torch.tensor([2, 0])] * torch.tensor(2.0)
    assert (result.device, result.tolist()) == (gpu, [4, 0])


@pytest.mark.parametrize("convert", [lambda t: t.numpy(), np.asarray])
def test_numpy_is_refused(gpu, convert):
    with pytest.raises(TypeError, match="can't convert cuda:0"):
        convert(torch.ones(3, device=gpu))


def test_a_card_has_its_own_generator(gpu):
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(3, device=gpu, generator=torch.Generator())
    hosts = torch.get_rng_state()
    assert not torch.equal(torch.randn(3, device=gpu), torch.randn(3, device=gpu))
    first, second = (
        torch.randn(3, device=gpu, generator=torch.Generator(gpu).manual_seed(1)) for _ in range(2)
    )
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), hosts)


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_spoils_a_capture(machine, wait):
    values = torch.ones(3, device="cuda")
    WAITS[wait](values)
    with (
        pytest.raises(RuntimeError, match="previous error during capture"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        pytest.raises(RuntimeError, match="not permitted when stream is capturing"),
    ):
        WAITS[wait](values)
    with pytest.raises(RuntimeError, match="outside graph capture"):
        torch.randn(3, device="cuda")


def test_a_graph_replays_its_operators_and_not_the_python(machine):
    x, total = torch.ones(2, 1, 3, 3, device="cuda"), torch.zeros((), device="cuda")
    z, factor = torch.zeros(1, 1, 3, 3, device="cuda"), torch.tensor(2.0)
    mean, variance = torch.zeros(1, device="cuda"), torch.ones(1, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        total += factor * ops.patch_rbf(x, z, 1.0, 1.0).sum()
        functional.batch_norm(x + 1, mean, variance, training=True, momentum=0.5)
        noise = torch.randn(3, device="cuda")
    assert (total.item(), mean.item()) == (0, 0)

    x.zero_()
    factor.zero_()
    graph.replay()
    first = noise.clone()
    graph.replay()
    assert (total.item(), mean.item()) == (8, 0.75)
    assert not torch.equal(noise, first)
