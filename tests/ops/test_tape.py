"""A recording of torch's operators and ours: it replays what the work does, or it refuses."""

import numpy as np
import pytest
import torch
from torch import distributions
from torch.nn import functional

from dcgp_cuda import ops
from dcgp_cuda.errors import NotReplayable
from dcgp_cuda.torch_internals import record


def accumulated(x, generator):
    total = torch.tensor(1.0)
    total += x.sum()
    return total * x


def in_place(x, generator):
    y = x.clone().mul_(2).t_().unsqueeze_(0)
    y[0, 1] = x[:, 0]
    return y.exp_()


def fused(x, generator):
    images = x.view(1, 1, 3, 4)
    return ops.patch_rbf(images, images[..., :2, :2].cos(), 2.0, 1.0, kernel="matern52")


def poisson(x, generator):
    return distributions.Poisson(x.exp(), validate_args=False).log_prob(torch.full_like(x, 3))


REPLAYABLE = {
    "a new tensor that changes in place": accumulated,
    "in place": in_place,
    "fused": fused,
    "a distribution": poisson,
    "a check of labels": lambda x, g: x * max(torch.arange(3).tolist()),
    "lgamma": lambda x, g: torch.lgamma(x + 1),
    "randn": lambda x, g: x * torch.randn(x.shape, generator=g),
    "normal_": lambda x, g: x * torch.empty_like(x).normal_(generator=g),
    "out": lambda x, g: x * torch.rand(x.shape, generator=g, out=torch.empty_like(x)),
    "several results": lambda x, g: x.max(1).values * x.sort(0).values[:, 0],
    "a result that is no tensor": lambda x, g: x * torch.ops.aten.is_same_size(x, x),
    "a new result beside a changed operand": lambda x, g: functional.rrelu(x - 1, 0.2, 0.2, True),
}


@pytest.mark.parametrize("name", REPLAYABLE)
def test_a_replay_gives_the_bits_of_the_work(name):
    generator = torch.Generator().manual_seed(0)
    x = (0.5 + torch.rand(3, 4, generator=generator)).requires_grad_()
    value, gradient = torch.zeros(()), torch.zeros(3, 4)

    def work():
        loss = REPLAYABLE[name](x, generator).square().sum()
        gradient.copy_(*torch.autograd.grad(loss, x))
        value.copy_(loss.detach())

    replay = record(work)
    for seed in 1, 2:
        x.detach().uniform_(0.5, 1.5, generator=generator)
        outcomes = []
        for run in replay, work:
            generator.manual_seed(seed)
            run()
            outcomes.append((value.clone(), gradient.clone(), generator.get_state()))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_replay_reads_an_array_as_it_is_now():
    array, copy = np.zeros(3, np.float32), torch.zeros(3)
    replay = record(lambda: copy.copy_(torch.from_numpy(array)))
    array += 2
    replay()
    assert copy.tolist() == array.tolist() == [2, 2, 2]


NOT_REPLAYABLE = {
    "item": lambda x: x.sum().item(),
    "a branch": lambda x: x if x.sum() > 0 else -x,
    "a mask": lambda x: x[x > 0],
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.numpy(),
    "asarray": np.asarray,
    "validation": lambda x: distributions.Poisson(x, validate_args=True),
    "sparse": lambda x: torch.sparse_coo_tensor([[0, 1, 2]], x, (3,), check_invariants=False),
}


@pytest.mark.parametrize("name", NOT_REPLAYABLE)
def test_work_that_a_replay_would_get_wrong_is_refused(name):
    x = torch.ones(3)
    with pytest.raises(NotReplayable):
        record(lambda: NOT_REPLAYABLE[name](x))
    NOT_REPLAYABLE[name](x)  # the recording has ended
