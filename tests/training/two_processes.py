"""What each of two processes does for test_distributed.py, as `torchrun` starts it."""

import copy
import signal
import sys
from pathlib import Path

import pytest
import torch

from dcgp_cuda import Classifier, RegressionSettings, Table, regress, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError
from dcgp_cuda.images import recipe
from dcgp_cuda.runs import storage
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training import distributed, loop
from dcgp_cuda.training.step import Step
from tests.helpers import assert_same, draw_with_torch, small, stripes

DATA = Images.of(*stripes())


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(2)]
    torch.distributed.all_gather(parts, tensor.contiguous())
    return parts


def gradients_equal_those_of_the_joint_batch(pair):
    settings = recipe.resolve(small(kl_weight=1.0, normalise=False), DATA)
    start = Classifier.from_data(DATA, settings).double()

    def first_step(processes, batch_size):
        sized = settings.updated(batch_size=batch_size)
        step = copy.deepcopy(start).training_step(DATA, sized, processes)
        step.prepare(0)
        step()
        return step

    draws, randn = [], torch.randn
    with pytest.MonkeyPatch.context() as patch:

        def recorded(*shape, **options):
            noise = randn(*shape, **options)
            draws.extend([noise] * ("device" in options))
            return noise

        draw_with_torch(patch)  # a key cannot be joined
        patch.setattr(torch, "randn", recorded)
        shared = first_step(pair, 8)
        batches, noises = gathered(shared.batches.x), [gathered(noise) for noise in draws]
        assert not torch.equal(*batches)
        assert not any(torch.equal(*each) for each in noises)
        # The batch is the first axis of a hidden layer's noise, and the third of the softmax's.
        joint = iter([*map(torch.cat, noises[:-1]), torch.cat(noises[-1], 2)])
        patch.setattr(
            torch, "randn", lambda *s, **o: next(joint) if "device" in o else randn(*s, **o)
        )
        alone = first_step(distributed.ProcessGroup(pair.device), 16)
    assert torch.equal(alone.batches.x, torch.cat(batches))
    # A first moment is a fraction of the gradient.
    moments = ({name: s.first for name, s in step.states.items()} for step in (shared, alone))
    torch.testing.assert_close(*moments)
    assert float(shared.elbo_sum) == pytest.approx(float(alone.elbo_sum))


def a_signal_to_one_stops_both_and_the_run_resumes(pair, folder):
    settings, load = small(steps=9, validation=0.2), Step.prepare

    def prepare(step, index):
        load(step, index)
        if index == 3 and pair.rank == 1:
            signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "_BURST_SECONDS", 1e-9)
        patch.setattr(Step, "prepare", prepare)
        with pytest.raises(Interrupted, match="step 4"):
            train(DATA, folder / "a", settings, device="cpu")
    with pytest.raises(InputError, match="already holds a run"):
        train(DATA, folder / "a", settings, device="cpu")
    with pytest.raises(InputError, match="all of the data"):
        train(DATA[pair.rank :: 2], folder / "c", settings, device="cpu")
    resumed = train(DATA, folder / "a", settings, device="cpu", resume=True)
    unbroken = train(DATA, folder / "b", settings, device="cpu")
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert all(torch.equal(*gathered(p.detach())) for p in resumed.parameters())


def tables_train_too(pair, folder):
    table = Table.of(DATA.images[:, 0, 0], DATA.labels)
    settings = RegressionSettings(steps=3, inducing=8)
    if pair.rank:
        regress(table, None, settings, device="cpu")  # on its own, so it must not wait
    regressor = regress(table, folder / "table", settings, device="cpu")
    assert all(torch.equal(*gathered(p.detach())) for p in regressor.parameters())


def gloo_threads():
    names = (path.read_text() for path in Path("/proc/self/task").glob("*/comm"))
    return [name for name in names if "gloo" in name]


if __name__ == "__main__":
    with distributed.joined("cpu") as processes:
        if processes.rank:
            storage.write_atomically = None  # only the first may write
        gradients_equal_those_of_the_joint_batch(processes)
        a_signal_to_one_stops_both_and_the_run_resumes(processes, Path(sys.argv[1]))
        tables_train_too(processes, Path(sys.argv[1]))
        assert gloo_threads()
    assert not gloo_threads()  # one that is left can abort the process as it exits
    print(f"process {processes.rank} passed")
