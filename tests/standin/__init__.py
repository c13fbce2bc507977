"""A stand-in for a machine with GPUs: the CPU's memory and arithmetic, under CUDA's rules.

It refuses tensors of two devices in one operator, `.numpy()`, a host's generator, and a wait for
the card inside a capture. A graph replays what was captured and none of the Python around it.
It knows nothing of speed, of the order between streams, or of cuBLAS and cuSOLVER.
"""

import contextlib
import functools
from unittest import mock

import torch
import torch._dynamo  # it reads torch.cuda as it is imported, and would keep the stand-in's

from dcgp_cuda import _kernels, backends, selfcheck

from . import machine, runtime
from .names import Names
from .tensors import Rules

BACKENDS = "cuda-tf32x3", "cuda-fma"
_passed = set()  # the default kernels need to pass the self-check only once in a process


@contextlib.contextmanager
def gpus(count=1, kernels=None):
    """Yields the `Machine`. `kernels` has back ends by their CUDA names; the rest are the CPU's."""
    fastest = backends.KERNELS[backends.available("cpu")[0]]
    launchers = {
        name: runtime.Kernels(name, (kernels or {}).get(name, fastest)) for name in BACKENDS
    }
    versions = dict.fromkeys(("cuda_runtime_version", "cuda_driver_version"), lambda: 13000)
    with (
        machine.started(count) as state,
        mock.patch.multiple(torch.cuda, **runtime.torch_cuda(state)),
        mock.patch.multiple(torch, _has_compatible_shallow_copy_type=lambda old, new: True),
        mock.patch.object(torch, "Generator", machine.AnyGenerator),
        mock.patch.multiple(_kernels, create=True, **versions),
        mock.patch.dict(backends.KERNELS, launchers),
        mock.patch.multiple(
            backends,
            CUDA_ARCHITECTURES=["9.0"],
            _for_gpu=functools.cache(backends._for_gpu.__wrapped__),
            _given_up=set(),
        ),
        mock.patch.object(selfcheck, "_passed", set() if kernels else _passed),
        Names(),
        Rules(),
    ):
        yield state
