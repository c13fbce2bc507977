"""What was built, what will be used, and whether it gives right results."""

import shutil
from collections.abc import Callable
from importlib.metadata import version

import torch

from .. import backends, selfcheck
from ..errors import BackendError


def examine(say: Callable[[str], None]) -> bool:
    """Report line by line, and return whether all is well."""
    cards = ", ".join(backends.CUDA_ARCHITECTURES)
    say(f"dcgp_cuda {version('dcgp_cuda')}, torch {torch.__version__}")
    say(f"CUDA kernels: built for {cards}" if cards else "CUDA kernels: not built (CPU-only build)")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if not gpus:
        say("GPU: none that torch can see")
        if shutil.which("nvidia-smi") and torch.version.cuda is None:
            say("  An NVIDIA driver is installed, but this torch is a CPU-only build.")
    default, healthy = torch.device("cuda:0" if gpus else "cpu"), True
    for device in torch.device("cpu"), *gpus:
        say(backends.describe(device))
        try:
            names = backends.available(device)
        except BackendError as error:
            say(f"  unusable: {error}")
            healthy = False
            continue
        for name in names:
            try:
                verdict = f"ok (at most {selfcheck.check(device, name):.0%} of the allowed error)"
            except RuntimeError as error:
                verdict, healthy = f"FAILED: {error}", False
            used = ", used by default" if (device, name) == (default, names[0]) else ""
            say(f"  {name}: {verdict}{used}")
    return healthy
