"""The choice of a back end, its self-check, and how the extension is put together."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from bench.speed.problems import Problem
from dcgp_cuda import _kernels, backends, selfcheck
from dcgp_cuda.errors import BackendError
from dcgp_cuda.ops import native
from tests.helpers import assert_accurate_at_shape

BUILT = ["7.5", "8.0", "8.6", "9.0", "12.0+PTX"]
OBJECTS = Path(__file__).parents[1] / "build" / "native"


@pytest.mark.parametrize(
    ("card", "default"),
    [
        ((7, 5), "cuda-fma"),
        ((8, 0), "cuda-tf32x3"),
        ((8, 9), "cuda-fma"),
        ((9, 0), "cuda-tf32x3"),
        ((13, 0), "cuda-fma"),
    ],
)
def test_tensor_cores_are_the_default_on_data_centre_cards(card, default):
    assert backends.for_card(card, BUILT, 13000, 13000)[0] == default


def test_a_card_or_driver_that_the_build_does_not_cover():
    with pytest.raises(BackendError, match=r"capability 7\.0.*built for 7\.5.*ARCH_LIST=7\.0"):
        backends.for_card((7, 0), BUILT, 13000, 13000)
    with pytest.raises(BackendError, match=r"supports CUDA 12\.4.*built with CUDA 13\.0"):
        backends.for_card((9, 0), BUILT, 13000, 12040)
    assert backends.for_card((9, 0), BUILT, 12080, 12040)


def test_the_self_check_passes(backend):
    assert 0 < selfcheck.check(backend.device, backend.name) <= 1


def test_the_accuracy_rule_catches_the_precision_of_plain_tf32(monkeypatch):
    run = native.run

    def coarse(op, like, sizes, values, grads):
        if "x" in values[0] and like.dtype == torch.float32:
            values = [values[0] | {"x": values[0]["x"].half().float()}]
        run(op, like, sizes, values, grads)

    monkeypatch.setattr(native, "run", coarse)
    with pytest.raises(BackendError, match="self-check failed"):
        selfcheck.check(torch.device("cpu"), "portable")
    with pytest.raises(AssertionError, match="multiples of the allowed error"):
        assert_accurate_at_shape(Problem("conditional"), "cpu")


@pytest.mark.skipif(not shutil.which("ldd"), reason="needs ldd")
def test_the_extension_links_no_library_of_torch_cuda_or_openmp():
    libraries = subprocess.check_output(["ldd", _kernels.__file__], text=True)
    names = [line.split()[0] for line in libraries.splitlines()]
    assert "libc.so.6" in names
    assert not [name for name in names if re.search("torch|c10|cuda|omp", name)]


@pytest.mark.parametrize("name", ["avx2", "avx512"])
def test_an_instruction_set_shares_no_code_with_the_others(name):
    if not (path := OBJECTS / f"{name}.o").exists():
        pytest.skip("needs an x86 build in this folder")
    symbols = subprocess.check_output(["nm", "--defined-only", path], text=True)
    shareable = re.findall(r"^\w+ [WTi] (.*)", symbols, re.M)
    assert shareable
    own = rf"(4dcgp|S_){len(name)}{name}"  # its namespace, where S_ abbreviates an earlier dcgp
    assert not [symbol for symbol in shareable if not re.search(own, symbol)]
