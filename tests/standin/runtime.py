"""What takes the place of `torch.cuda`, and of the package's CUDA kernels."""

import contextlib
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .machine import Capture, machine


class Graph:
    """Runs the captured operators again, on the memory that they had, and none of the Python."""

    def replay(self):
        machine().replays += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for node in self.nodes:
                node()


@contextlib.contextmanager
def _capturing(graph, stream=None):
    """The work is done, so that its shapes are known, and then undone: a capture runs nothing."""
    _synchronize()
    state = machine()
    generator = state.generators[state.current]
    drawn, capture = generator.get_state(), Capture()
    state.capture = capture
    try:
        yield
    finally:
        state.capture = None
        generator.set_state(drawn)
        for storage, before in capture.before.values():
            storage.copy_(before)
        if capture.spoilt:
            generator.stuck = True
            raise RuntimeError(
                "CUDA error: operation failed due to a previous error during capture"
            )
    graph.nodes = capture.nodes


class Stream:
    """Work is done at once, so streams have no order to keep."""

    cuda_stream = 0

    def __init__(self, device=None):
        self.device = torch.device("cuda", machine().index(device))

    def wait_stream(self, other):
        pass


class _Selected:
    def __init__(self, device):
        self.index = machine().index(device)

    def __enter__(self):
        self.before = machine().current
        _set_device(self.index)

    def __exit__(self, *error):
        machine().current = self.before  # torch goes back without opening a context


def _set_device(device):
    machine().current = machine().index(device)
    machine().contexts.add(machine().current)


def _synchronize(device=None):
    machine().contexts.add(machine().index(device))
    machine().wait("synchronize")


def torch_cuda(state):
    """The attributes of `torch.cuda` that differ on this machine. Its cards pass for H100s."""

    def generator(device):
        return state.generators[state.index(device)]

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: len(state.generators),
        "current_device": lambda: state.current,
        "set_device": _set_device,
        "device": _Selected,
        "get_device_name": lambda device=None: "stand-in",
        "get_device_capability": lambda device=None: (9, 0),
        "get_device_properties": lambda device=None: SimpleNamespace(total_memory=80 << 30),
        "reset_peak_memory_stats": lambda device=None: setattr(state, "peak", state.held),
        "memory_allocated": lambda device=None: state.held,
        "max_memory_allocated": lambda device=None: state.peak,
        "_sleep": lambda cycles: None,
        "default_generators": tuple(state.generators),
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in state.generators],
        "get_rng_state": lambda device=None: generator(device).get_state(),
        "set_rng_state": lambda new, device=None: generator(device).set_state(new),
        "synchronize": _synchronize,
        "set_sync_debug_mode": lambda mode: setattr(state, "forbids_waits", mode == "error"),
        "Stream": Stream,
        "current_stream": Stream,
        "stream": lambda stream: _Selected(stream.device),
        "CUDAGraph": Graph,
        "graph": _capturing,
        "is_current_stream_capturing": lambda: state.capture is not None,
    }


class Kernels:
    """A back end that reads host memory, under a CUDA back end's name."""

    def __init__(self, name, real):
        self.name, self.real = name, real

    def __getattr__(self, attribute):
        return getattr(self.real, attribute)

    def run(self, *arguments):
        state, addresses = machine(), []
        state.launches.append(self.name)
        state.contexts.add(state.current)  # the launcher goes back to it with cudaSetDevice
        (allocate,) = filter(callable, arguments)

        def launch(allocator):
            self.real.run(*(allocator if each is allocate else each for each in arguments))

        def first(size):
            addresses.append(allocate(size))
            return addresses[-1]

        def again():
            same = iter(addresses)  # the capture keeps that workspace alive
            launch(lambda size: next(same))

        def afresh():
            kept = []
            launch(lambda size: kept.append(torch.UntypedStorage(size)) or kept[-1].data_ptr())

        if state.capture and arguments[0] == "update":  # a capture must change no parameter
            return state.capture.nodes.append(afresh)
        launch(first)
        if state.capture:
            state.capture.nodes.append(again)
