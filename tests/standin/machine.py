"""What the stand-in's driver knows: its cards, their generators, and a capture in progress."""

import contextlib
import weakref
from dataclasses import dataclass, field

import torch


class Generator(torch.Generator):
    """A card's generator. As in torch, a failed capture leaves the default one unusable."""

    stuck = False

    @classmethod
    def on(cls, card):
        generator = cls()
        generator.card = card
        return generator

    @property
    def device(self):
        return torch.device("cuda", self.card)

    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())
        self.stuck = False

    @contextlib.contextmanager
    def as_default(self):
        """Lends its state to the CPU's generator, from which the arithmetic really draws."""
        if self.stuck:
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        hosts = torch.get_rng_state()
        torch.set_rng_state(self.get_state())
        try:
            yield
        finally:
            self.set_state(torch.get_rng_state())
            torch.set_rng_state(hosts)


class _ByDevice(type):
    def __call__(cls, device="cpu"):
        if torch.device(device).type == "cpu":
            return torch._C.Generator()
        generator = Generator.on(machine().index(device))
        machine().made[generator._cdata] = generator
        return generator

    def __instancecheck__(cls, instance):
        return isinstance(instance, torch._C.Generator)


class AnyGenerator(metaclass=_ByDevice):
    """Takes the place of `torch.Generator`, which needs a driver to make one for a card."""


@dataclass
class Capture:
    nodes: list = field(default_factory=list)  # each does its work again, on the same memory
    before: dict = field(default_factory=dict)  # by address: a storage, and what it first held
    spoilt: bool = False

    def protect(self, tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self.before:
            self.before[storage.data_ptr()] = storage, storage.clone()


@dataclass
class Machine:
    generators: list  # one for each card
    # The others on a card, by address: an operator is handed a new object of torch's own class.
    made: dict = field(default_factory=dict)
    current: int = 0
    contexts: set = field(default_factory=set)  # the cards on which CUDA would hold memory by now
    launches: list = field(default_factory=list)  # the back end of each call of our own kernels
    replays: int = 0
    capture: Capture | None = None
    forbids_waits: bool = False
    held: int = 0  # bytes, of what was allocated since the peak was first reset
    peak: int | None = None

    def allocated(self, storage):
        self._hold(storage.nbytes())
        weakref.finalize(storage, self._hold, -storage.nbytes())

    def _hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def index(self, device=None):
        """Which card is meant, where None and a bare `cuda` stand for the current one."""
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        if (index or 0) >= len(self.generators):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.current if index is None else index

    def wait(self, what):
        """The host waits for a card."""
        if self.capture:
            self.capture.spoilt = True
            raise RuntimeError(f"CUDA error: {what} is not permitted when stream is capturing")
        if self.forbids_waits:
            raise RuntimeError(f"called a synchronizing CUDA operation: {what}")


_running = []


def machine():
    if not _running:
        raise RuntimeError("a tensor of the stand-in GPU has outlived it")
    return _running[-1]


@contextlib.contextmanager
def started(cards):
    _running.append(Machine([Generator.on(card) for card in range(cards)]))
    try:
        yield _running[-1]
    finally:
        _running.pop()
