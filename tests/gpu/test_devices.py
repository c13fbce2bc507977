"""Which card is used, and what is said when none can be."""

import pytest
import torch

from dcgp_cuda import backends, load, ops, train
from dcgp_cuda.cli import doctor
from dcgp_cuda.errors import TrainingError
from dcgp_cuda.models.sparse import SparseGP
from dcgp_cuda.training import distributed, step
from dcgp_cuda.training.reporting import Reporter
from tests.gpu.runs import DATA, GRAPHED, trained
from tests.helpers import small


def raising(text):
    def fail(*arguments, **options):
        raise RuntimeError(f"{text}\nand advice on debugging")

    return fail


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("torch.cuda._lazy_init", "The NVIDIA driver on your system is too old"),
        ("torch.zeros", "CUDA-capable device(s) is/are busy or unavailable"),
    ],
)
def test_a_card_on_which_cuda_cannot_start(machine, dcgp, tmp_path, npz, monkeypatch, call, cause):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(call, raising(cause))
    for device in (), ("--device", "cuda"), ("--device", "cuda:1"):
        message = dcgp("train", npz, "--out", tmp_path / "run", *device, status=1)
        assert all(text in message for text in (cause, "driver for CUDA 13.0", "--device cpu"))
    assert backends.choose_device("cpu").type == "cpu"

    monkeypatch.setattr("dcgp_cuda.selfcheck.check", lambda device, backend: 0.5)
    lines = []
    assert not doctor.examine(lines.append)
    assert sum(cause in line for line in lines) == 2


def test_a_gpu_without_kernels_stops_training(machine, dcgp, tmp_path, npz):
    backends.CUDA_ARCHITECTURES.clear()  # the stand-in's own list
    message = dcgp("train", npz, "--out", tmp_path / "run", status=1)
    assert "nvcc" in message
    assert "--device cpu" in message


def test_the_second_card_is_used_alone(machine, tmp_path):
    classifier, notes = trained(tmp_path, small(), device="cuda:1")
    assert GRAPHED in notes
    for model in classifier, load(tmp_path, "cuda:1"):
        assert model.predict(DATA).probs.isfinite().all()
    x = torch.ones(2, 1, 3, 3, device="cuda:1", requires_grad=True)
    ops.patch_rbf(x, x, 1.0, 1.0).sum().backward()
    assert (machine.contexts, machine.current) == ({1}, 0)


def test_under_torchrun_a_process_touches_only_its_own_card(machine, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    for name, answer in {"is_initialized": True, "get_rank": 1, "get_world_size": 2}.items():
        monkeypatch.setattr(torch.distributed, name, lambda answer=answer: answer)
    with distributed.joined(None) as group:
        assert (group.device, machine.current) == (torch.device("cuda:1"), 1)
    assert machine.contexts == {1}


@pytest.mark.filterwarnings("error:Going on without")
@pytest.mark.parametrize("first_bad_step", [0, 1])
def test_an_early_nan_is_not_blamed_on_the_graph(machine, tmp_path, monkeypatch, first_bad_step):
    prepare, prior = step.Step.prepare, SparseGP.prior
    jitter, notes = torch.ones((), device="cuda"), []

    def spoil(self, index):
        prepare(self, index)
        jitter.fill_(-100 if index >= first_bad_step else 1e-3)

    monkeypatch.setattr(step.Step, "prepare", spoil)
    monkeypatch.setattr(
        SparseGP, "prior", lambda layer: prior(layer)._replace(jitter=jitter.to(layer.z))
    )
    with pytest.raises(TrainingError, match="Cholesky factorisation of layer 1 failed"):
        train(DATA, tmp_path, small(), reporter=Reporter(notes.append))
    assert [note for note in notes if "graph" in note] == [GRAPHED]
