"""The back ends: which builds of the native kernels exist, and which of them serves a device."""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch

from . import _kernels
from .errors import BackendError

KERNELS = dict(_kernels.BACKENDS)
COVARIANCES = _kernels.COVARIANCES  # the names of the functors in csrc/covariance.h, in order
CUDA_ARCHITECTURES = _kernels.CUDA_ARCHITECTURES.split()
_FOR_CPU = [name for name in KERNELS if not name.startswith("cuda")]
_REBUILD = "run `pip install --force-reinstall --no-deps --no-cache-dir .` in the source folder"
_chosen: dict[str, str] = {}  # by device type
_given_up: set[tuple[int, str]] = set()  # a GPU's index, and a back end that is wrong on it


def _index(gpu: torch.device) -> int:
    return torch.cuda.current_device() if gpu.index is None else gpu.index


def available(device: torch.device | str) -> list[str]:
    """List the back ends that can run on a device.

    Args:
        device: A CPU or a CUDA device.

    Returns:
        Their names. The first is the device's default.

    Raises:
        BackendError: This build has no kernels for the device.
    """
    device = torch.device(device)
    if device.type == "cpu":
        return [*_FOR_CPU]
    if device.type == "cuda":
        index = _index(device)
        return [name for name in _for_gpu(index) if (index, name) not in _given_up]
    raise BackendError(f"there are kernels for cpu and cuda devices, but not for {device}")


def current(device: torch.device) -> str:
    """Return the name of the back end that operators on the device will use."""
    kind = device.type
    return _chosen.get(kind) or (_FOR_CPU if kind == "cpu" else available(device))[0]


def has_fast_bfloat16(device: torch.device) -> bool:
    """Tell whether the device's current back end multiplies bfloat16 faster than float32."""
    name = current(device)
    return name == "cuda-tf32x3" or (name == "avx512" and _kernels.FAST_BFLOAT16)


@contextmanager
def use(name: str) -> Iterator[None]:
    """Run a `with` block on another back end than its device's default, in all threads.

    Args:
        name: One of the names that `available` gives.
    """
    if name not in KERNELS:
        raise BackendError(f"there is no back end {name!r} here; there are {', '.join(KERNELS)}")
    kind = "cuda" if name.startswith("cuda") else "cpu"
    before = _chosen.get(kind, "")
    _chosen[kind] = name
    try:
        yield
    finally:
        _chosen[kind] = before


def give_up(gpu: torch.device) -> bool:
    """Stop using a GPU's default back end, so that its next one becomes the default.

    Args:
        gpu: The CUDA device.

    Returns:
        Whether that was done. It is not if there is no other back end, or inside `use`.
    """
    first, *others = available(gpu)
    if _chosen.get("cuda") or not others:
        return False
    _given_up.add((_index(gpu), first))
    return True


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Make a GPU the current one for a `with` block. On the CPU it does nothing.

    CUDA takes memory on the current GPU, even if that one is idle.
    """
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@functools.cache
def _for_gpu(index: int) -> list[str]:
    if not CUDA_ARCHITECTURES:
        raise BackendError(
            "dcgp_cuda was built without its CUDA kernels. To use the GPU, put nvcc on PATH and "
            f"{_REBUILD}. To use the CPU, pass --device cpu, or move the tensors there."
        )
    versions = _kernels.cuda_runtime_version(), _kernels.cuda_driver_version()
    return for_card(torch.cuda.get_device_capability(index), CUDA_ARCHITECTURES, *versions)


def for_card(card: tuple[int, int], built: list[str], runtime: int, driver: int) -> list[str]:
    """Work out which back ends a build can run on a card.

    Args:
        card: Its compute capability, as (major, minor).
        built: The build's architectures, spelled as in TORCH_CUDA_ARCH_LIST.
        runtime: The build's CUDA version, as 1000 · major + 10 · minor.
        driver: The newest CUDA version that the driver supports, in the same form.

    Returns:
        Their names, with the fastest first.

    Raises:
        BackendError: None can run. The message says what to do.
    """
    targets = [(tuple(map(int, re.findall(r"\d+", entry))), "PTX" in entry) for entry in built]
    binaries = [target for target, _ in targets if target[0] == card[0] and target <= card]
    portable = [target for target, has_ptx in targets if has_ptx and target <= card]
    if not binaries and not portable:
        wanted = f"{card[0]}.{card[1]}"
        raise BackendError(
            f"this GPU has compute capability {wanted}, but dcgp_cuda was built for "
            f"{', '.join(built)}. Set TORCH_CUDA_ARCH_LIST={wanted} and {_REBUILD}."
        )
    # Machine code runs on any driver of the same major version; PTX needs one that is as new.
    if driver < (runtime // 1000 * 1000 if binaries else runtime):
        have, need = (f"{version // 1000}.{version % 1000 // 10}" for version in (driver, runtime))
        raise BackendError(
            f"the driver supports CUDA {have}, but dcgp_cuda was built with CUDA {need}. Update "
            f"the driver, or set CUDA_HOME to an older toolkit and {_REBUILD}."
        )
    if max(binaries or portable) < (8, 0):
        return ["cuda-fma"]
    # Only on data-centre cards is TF32 more than three times as fast as float32.
    if card == (8, 0) or card[0] in (9, 10):
        return ["cuda-tf32x3", "cuda-fma"]
    return ["cuda-fma", "cuda-tf32x3"]


def _started(gpu: torch.device) -> torch.device:
    """The GPU with its index, once it has been seen to hold a tensor."""
    try:
        torch.cuda.init()
        gpu, count = torch.device("cuda", _index(gpu)), torch.cuda.device_count()
        if gpu.index < count:
            torch.zeros(1, device=gpu)
            return gpu
    except (RuntimeError, AssertionError) as error:  # a CPU-only torch raises the second
        cause = str(error).partition("\n")[0].rstrip(".")
        remedy = (
            f"See that nvidia-smi shows a free GPU and a driver for CUDA {torch.version.cuda}; "
            "if not, update the driver or install a torch that was built for it"
            if torch.version.cuda
            else "Install a torch that was built with CUDA"
        )
        raise BackendError(
            f"there is no {gpu} to use, as CUDA cannot start in torch {torch.__version__}: "
            f"{cause}. {remedy}. To use the CPU, pass --device cpu."
        ) from error
    raise BackendError(f"there is no {gpu}: torch {torch.__version__} sees {count} GPUs")


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """Pick a device, and make sure that the kernels can run on it.

    Args:
        name: "cpu", "cuda" or "cuda:INDEX". None means a GPU if there is one, and else the CPU.

    Returns:
        The device. A GPU comes with its index.

    Raises:
        BackendError: The device does not exist, cannot start, or has no kernels.
    """
    try:
        # Unlike `is_available`, the count includes a card on which CUDA cannot start.
        device = torch.device(name or ("cuda" if torch.cuda.device_count() else "cpu"))
    except RuntimeError:
        raise BackendError(f"device must be cpu, cuda or cuda:INDEX; found {name!r}") from None
    if device.type == "cuda":
        device = _started(device)
    available(device)
    return torch.device("cpu") if device.type == "cpu" else device


def describe(device: torch.device) -> str:
    """Name a device for a log, with its model of card or its number of threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{'s' * (threads > 1)})"
