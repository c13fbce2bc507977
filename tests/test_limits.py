"""A job is measured against what this process may take, not against the machine."""

import resource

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


@pytest.mark.parametrize(("kind", "idle"), [(resource.RLIMIT_AS, 800), (resource.RLIMIT_DATA, 300)])
def test_an_rlimit_counts_without_the_space_that_holds_no_data(system, monkeypatch, kind, idle):
    system({"statm": "1000 300 100 1 0 500 0"})
    limit = {kind: 100 * MIB}
    monkeypatch.setattr(resource, "getrlimit", lambda k: (limit.get(k, resource.RLIM_INFINITY), 0))
    assert limits.memory_of(CPU) == 100 * MIB - idle * resource.getpagesize()
