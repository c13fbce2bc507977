"""The kernels' threads: exact results, several callers, forks, and torch's threads beside them."""

import os
import shlex
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import Settings, backends, ops, train
from dcgp_cuda.threads import count, for_kernels

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def pool_check(tmp_path_factory):
    program = tmp_path_factory.mktemp("pool") / "check"
    compiler = [*shlex.split(os.environ.get("CXX", "c++")), "-std=c++17", "-O1", "-pthread"]
    sources = "tests/native/pool.cpp", "csrc/cpu/pool.cpp"
    subprocess.run([*compiler, *sources, "-o", program], cwd=ROOT, check=True)
    return program


@pytest.mark.parametrize("name", ["once", "order", "callers", "stopped", "fork", "denormals"])
def test_the_pool_on_its_own(pool_check, name):
    subprocess.run([pool_check, name], check=True)


def results_of(operator):
    problem = Problem(operator, images=(37, 2, 9, 8), inducing=50)
    inputs = problem.inputs(torch.float32)
    with for_kernels():
        outputs = problem.call(ops, inputs)
        gradients = torch.autograd.grad(outputs, [*inputs.values()], outputs)
    return [tensor.detach().numpy().tobytes() for tensor in (*outputs, *gradients)]


@pytest.mark.parametrize("operator", OPERATORS)
def test_callers_that_compete_for_cores_get_the_same_bits(threads, operator):
    threads(5)
    expected = results_of(operator)
    with ThreadPoolExecutor(3) as callers:
        assert all(each == expected for each in callers.map(results_of, [operator] * 12))


def test_torchs_operators_keep_their_threads_and_results_between_kernels(threads):
    threads(3)
    x, z, large = torch.randn(9, 2, 8, 8), torch.randn(5, 2, 3, 3), torch.randn(300, 300)
    with for_kernels():
        expected = ops.patch_rbf(x, z, 2.0, 1.0)
    product = (large @ large).tanh()
    for _ in range(3):
        assert torch.equal(ops.patch_rbf(x, z, 2.0, 1.0), expected)
        assert torch.equal((large @ large).tanh(), product)
    assert torch.get_num_threads() == 3


def counts():
    return torch.get_num_threads(), count()


def test_only_this_thread_gives_up_torchs_threads_and_only_for_the_block(threads):
    threads(3)
    before = torch.__config__.parallel_info()
    with for_kernels(), for_kernels(), ThreadPoolExecutor(1) as other:
        assert counts() == (1, 3)
        assert other.submit(counts).result() == (3, 3)
        assert "mkl_get_max_threads() : 3" not in torch.__config__.parallel_info()
    with pytest.raises(KeyError), for_kernels():
        raise KeyError
    assert torch.__config__.parallel_info() == before
    with for_kernels("cuda"):
        assert counts() == (3, 3)
    with for_kernels():
        threads(2)
    assert counts() == (2, 2)
    threads(1)
    assert counts() == (1, 1)


def test_training_and_prediction_give_torchs_threads_to_the_kernels(threads, monkeypatch):
    name, seen = backends.current(torch.device("cpu")), set()
    kernels = backends.KERNELS[name]

    class Watched:
        saved = kernels.saved

        def run(self, op, *arguments):
            if op in ("head", "update"):  # which the start of a model does not use
                seen.add((op, torch.get_num_threads(), arguments[7]))
            kernels.run(op, *arguments)

    monkeypatch.setitem(backends.KERNELS, name, Watched())
    threads(3)
    images = np.random.default_rng(0).integers(0, 256, (60, 8, 8), np.uint8)
    settings = Settings(steps=2, layers="3:1,3:1", inducing=8, validation=0.2)
    train((images, np.arange(60) % 2), settings=settings, device="cpu").predict(images)
    assert seen == {("head", 1, 3), ("update", 1, 3)}
    assert counts() == (3, 3)


@pytest.fixture(scope="module")
def small_model_and_images():
    images = np.random.default_rng(0).integers(0, 256, (200, 8, 8), np.uint8)
    settings = Settings(steps=2, layers="3:1,3:1", inducing=8, validation=0.2)
    return train((images, np.arange(200) % 2), settings=settings, device="cpu"), images


def test_a_large_prediction_is_shared_out_and_keeps_its_order(
    threads, monkeypatch, small_model_and_images
):
    model, images = small_model_and_images
    threads(1)
    expected, raw_batch, seen = model.predict(images), model.raw_batch, []

    def watched(x, *rest):
        seen.append((len(x), *counts(), torch.is_grad_enabled()))
        return raw_batch(x, *rest)

    monkeypatch.setattr(model, "raw_batch", watched)
    threads(3)
    prediction = model.predict(images)
    assert sorted(seen) == [(66, 1, 1, False), (67, 1, 1, False), (67, 1, 1, False)]
    torch.testing.assert_close(prediction.probs, expected.probs, atol=1e-5, rtol=0)
    torch.testing.assert_close(prediction.novelty, expected.novelty, atol=1e-3, rtol=0)
    assert counts() == (3, 3)


def test_a_hook_sees_a_prediction_on_the_thread_that_called(threads, small_model_and_images):
    (model, images), seen = small_model_and_images, []
    threads(3)
    with model.model.output.register_forward_hook(lambda *_: seen.append(threading.get_ident())):
        model.predict(images)
    assert set(seen) == {threading.get_ident()}


FORK_AND_EXIT = """
import os, signal, threading
import sklearn.cluster  # before torch, so that it keeps an OpenMP runtime of its own
import numpy as np, torch
from dcgp_cuda import Settings, train

torch.set_num_threads(2)
images = np.random.default_rng(0).integers(0, 256, (60, 8, 8), np.uint8)
settings = Settings(steps=2, layers="3:1,3:1", inducing=8, validation=0)

def trained():
    signal.alarm(120)
    assert torch.ones(1 << 20).sum() == 1 << 20  # on torch's threads
    return train((images, np.arange(60) % 2), settings=settings, device="cpu")

model = trained()
expected = model.predict(images).probs
if os.fork() == 0:
    assert trained().predict(images).probs.equal(expected) and torch.get_num_threads() == 2
else:
    assert os.wait()[1] == 0
    caller = threading.Thread(target=model.predict, args=[images])
    caller.start()
    assert model.predict(images).probs.equal(expected)
"""


def test_the_child_of_a_fork_trains_and_predicts_and_both_processes_end():
    subprocess.run([sys.executable, "-c", FORK_AND_EXIT], cwd=ROOT, check=True)
