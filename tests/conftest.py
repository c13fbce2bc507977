import contextlib
import gc
import sys
from dataclasses import dataclass

import hypothesis
import pytest
import torch

from dcgp_cuda import backends, cli
from dcgp_cuda.models import perturbations
from dcgp_cuda.ops import functions, native
from tests import emulator, standin

pytest_plugins = ["tests.optional"]
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    phases=["explicit", "generate"],
    suppress_health_check=["function_scoped_fixture", "too_slow", "differing_executors"],
)
hypothesis.settings.load_profile("seeded")

CPU = backends.available("cpu")
EMULATED = ["emulated-fma", "emulated-tf32x3"]
CARD = ["cuda-fma", "cuda-tf32x3"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "standin: uses the stand-in GPU even beside a real one")


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch, and all of the tests


def pytest_itemcollected(item):
    if "machine" in item.fixturenames:
        item.add_marker("standin")


@dataclass
class Backend:
    name: str

    @property
    def device(self):
        return torch.device("cuda" if self.name in CARD else "cpu")

    @property
    def emulated(self):
        return self.name in EMULATED


@contextlib.contextmanager
def running_on(name):
    """Select a back end, and hand it scratch memory and gradients that are full of NaN."""
    if name in CARD and not (torch.cuda.is_available() and name in backends.available("cuda")):
        pytest.skip("needs a GPU")
    with pytest.MonkeyPatch.context() as patch:
        if name in EMULATED:
            kernels = emulator.load().BACKENDS[name.replace("emulated", "cuda")]
            patch.setitem(backends.KERNELS, name, kernels)
        scratch = native._scratch
        patch.setattr(native, "_scratch", lambda *arguments: scratch(*arguments).fill_(255))
        empty = functions._empty_gradients

        def poisoned(wanted, upstream):
            gradients = empty(wanted, upstream)
            return (
                [each.fill_(torch.nan) for each in gradients] if upstream[0].numel() else gradients
            )

        patch.setattr(functions, "_empty_gradients", poisoned)
        with backends.use(name):
            yield Backend(name)


@pytest.fixture(params=CPU + EMULATED + CARD)
def backend(request):
    with running_on(request.param) as chosen:
        yield chosen


@pytest.fixture(params=[CPU[0], EMULATED[0], CARD[0]])
def each_kind(request):
    """One back end of each kind, for what does not depend on the instructions."""
    with running_on(request.param) as chosen:
        yield chosen


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def machine():
    """The stand-in, with two cards."""
    with standin.gpus(2) as state:
        yield state


@pytest.fixture
def gpu():
    """A real card if there is one, and otherwise the stand-in."""
    with contextlib.nullcontext() if torch.cuda.is_available() else standin.gpus():
        yield torch.device("cuda:0")


@pytest.fixture(scope="module")
def brief_novelty():
    """Novelty scores are fitted to 56 perturbed images, and not 700, which is half of a short run.

    It is for modules that do not test how far unfamiliar images are trusted.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(perturbations, "COPIES", perturbations.COPIES // perturbations._EACH_WAY * 4)
        patch.setattr(perturbations, "_EACH_WAY", 4)
        yield


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def dcgp(capsys, monkeypatch):
    """Runs the command. Gives its standard output or, where it is to fail, its standard error.

    `dcgp.stderr` is the standard error of the latest command, where its notices go.
    """

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["dcgp", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        output = capsys.readouterr()
        run.stderr = output.err
        assert stop.value.code == status, output.err
        return output.err if status else output.out

    return run
