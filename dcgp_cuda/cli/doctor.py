"""What was built, what will be used, and whether it gives right results."""

import shutil
from collections.abc import Callable
from importlib.metadata import version

import torch

from .. import backends, selfcheck
from ..errors import BackendError


def _examine_device(name: str, is_default: bool, say: Callable[[str], None]) -> bool:
    try:
        device = backends.choose_device(name)
    except BackendError as error:
        say(f"{name}\n  unusable: {error}")
        return False
    say(backends.describe(device))
    healthy = True
    for backend in backends.available(device):
        try:
            share = selfcheck.check(device, backend)
        except RuntimeError as error:
            say(f"  {backend}: FAILED: {error}")
            healthy = False
            continue
        used = ", used by default" if is_default else ""
        say(f"  {backend}: ok (at most {share:.0%} of the allowed error){used}")
        is_default = False  # a run takes the first that passes
    return healthy


def examine(say: Callable[[str], None]) -> bool:
    """Report line by line, and return whether all is well."""
    cards = ", ".join(backends.CUDA_ARCHITECTURES)
    say(f"dcgp_cuda {version('dcgp_cuda')}, torch {torch.__version__}")
    say(f"CUDA kernels: built for {cards}" if cards else "CUDA kernels: not built (CPU-only build)")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if not gpus:
        say("GPU: none that torch can see")
        if shutil.which("nvidia-smi"):
            try:
                backends.choose_device("cuda")
            except BackendError as error:
                say(f"  An NVIDIA driver is installed, but {error}")
    default = gpus[0] if gpus else "cpu"
    verdicts = [_examine_device(name, name == default, say) for name in ("cpu", *gpus)]
    return all(verdicts)
