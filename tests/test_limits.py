"""A job is measured against what this process may take, not against the machine."""

from types import SimpleNamespace

import psutil
import pytest
import torch

from dcgp_cuda import limits
from dcgp_cuda.errors import InputError

CPU, MIB = torch.device("cpu"), 1 << 20


@pytest.fixture
def system(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_PROCESS", tmp_path)
    monkeypatch.setattr(limits, "_CGROUPS", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    "files",
    [
        {"cgroup": "0::/", "memory.max": 100 * MIB},
        {"cgroup": "0::/job/step", "job/memory.max": 100 * MIB, "job/step/memory.max": "max"},
        {"cgroup": "5:cpu:/\n4:memory:/docker/1f", "memory/memory.limit_in_bytes": 100 * MIB},
    ],
)
def test_a_containers_limit_refuses_a_job(system, files):
    system(files)
    limits.require_memory({"Lower it.": 100 * MIB}, CPU)
    with pytest.raises(InputError, match="Lower it"):
        limits.require_memory({"Lower it.": 101 * MIB}, CPU)


@pytest.mark.skipif(not psutil.LINUX, reason="rlimits count only on Linux")
@pytest.mark.parametrize(("kind", "idle"), [("RLIMIT_AS", 80), ("RLIMIT_DATA", 30)])
def test_an_rlimit_counts_without_the_space_that_holds_no_data(monkeypatch, kind, idle):
    memory = SimpleNamespace(vms=100 * MIB, rss=30 * MIB, shared=10 * MIB, data=50 * MIB)
    limit = {getattr(psutil, kind): 200 * MIB}
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: memory)
    monkeypatch.setattr(
        psutil.Process, "rlimit", lambda _, k: (limit.get(k, psutil.RLIM_INFINITY), 0)
    )
    assert limits.memory_of(CPU) == (200 - idle) * MIB
