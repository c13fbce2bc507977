"""What the check of a GPU runs, most telling first.

In a command, `python` is this interpreter, OUT the report's folder and SCRATCH an empty one.
Nothing here imports the package, which may not be built yet.
"""

import json
import re
import shlex
import shutil
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from .commands import ROOT

_DCGP = "python -m dcgp_cuda"
_STAND_IN = "python -m tests.standin"
# In the source folder, with neither pip nor make: a node's environment may be read-only.
_BUILD = "python setup.py --quiet egg_info build_ext --inplace"
_SANITIZER = "compute-sanitizer --error-exitcode 1 --kernel-name kns=dcgp"
# Without this, `doctor` and the tests would pass on a machine that has no usable GPU.
_HAS_GPU = "python -c 'from dcgp_cuda import backends; backends.choose_device(\"cuda\")'"
_PYTEST = {"pytest and hypothesis": "python -c 'import pytest, hypothesis'"}
_STEPS = "recipes three paper training prediction"
_KERNEL_TESTS = "tests/test_backends.py", "tests/ops", "tests/gpu"
_WINNERS = "OUT/winners.json"


class Failed(Exception):
    """The commands ran, but what they printed is not good enough. Its arguments are findings."""


@dataclass(frozen=True)
class Stage:
    commands: list[str]
    # Its claim on the time that is left. One with none is essential: it may take all of that
    # time, and it must finish.
    weight: int = 0
    needs: dict[str, str] = field(default_factory=dict)  # by name, a command that shows it works
    findings: Callable[[str], list[str]] = lambda output: []  # also of a stage that was cut short
    environment: dict[str, str] = field(default_factory=dict)


def _lines(pattern: str, output: str) -> list[str]:
    return list(dict.fromkeys(line.strip() for line in re.findall(pattern, output, re.M)))


def _packages(output: str) -> list[str]:
    return _lines(r"^(?:Installed|Missing): .*", output)


def _build(output: str) -> list[str]:
    return _lines(r"^Cuda compilation tools.*|^dcgp_cuda: building.*", output)


def _doctor(output: str) -> list[str]:
    return _lines(r"^cuda:.*|^  cuda-.*", output)


def _training(data: str, least: float) -> Callable[[str], list[str]]:
    def findings(output: str) -> list[str]:
        lines = _lines(r"Back end: .*|^[^$\n].*CUDA graph.*|Going on with .*", output)
        if not (scores := _lines(r"^\{.*\}$", output)):
            raise Failed("No test accuracy was reported", *lines)
        accuracy = json.loads(scores[-1])["accuracy"]
        bound = f", and must reach {least:.0%}" * bool(least)
        lines.append(f"The test accuracy on {data} is {accuracy:.1%}{bound}")
        if not accuracy >= least:
            raise Failed(*lines)
        return lines

    return findings


def _tests(output: str) -> list[str]:
    if failures := _lines(r"^(?:FAILED|ERROR) \S+", output):
        raise Failed(*failures)
    skipped = _lines(r"^SKIPPED .*?: (needs .*)", output)
    return [*_lines(r"\d+ passed", output), *(f"Skipped what {reason}" for reason in skipped)]


def _sanitizer(output: str) -> list[str]:
    if faults := _lines(r"^=+ ((?:Invalid|Error|Barrier error).*)", output):
        raise Failed(faults[0])
    return _lines(r"^=+ (\w+ SUMMARY.*)", output)


def _benchmark(output: str) -> list[str]:
    return _lines(r"^No graph for .*|^Skipped .*|^\w+: checked .*|^Tuned .*", output)


def _train(dcgp: str, data: str, options: str, least: float) -> Stage:
    commands = [
        f"{dcgp} train {shlex.quote(data)} --out SCRATCH {options} --device cuda",
        f"{dcgp} evaluate SCRATCH {shlex.quote(data)} --json --device cuda",
    ]
    return Stage(commands, findings=_training(Path(data).name, least))


def _pytest(selection: str) -> list[str]:
    """The kernels' own tests go first, as the time may run out."""
    pytest = f"python -m pytest -q --continue-on-collection-errors {selection}"
    others = " ".join(f"--ignore {path}" for path in _KERNEL_TESTS)
    return [f"{pytest} {' '.join(_KERNEL_TESTS)}", f"{pytest} {others}"]


def _skipped(need: str) -> Stage:
    return Stage([], weight=1, needs={need: "false"})


def on_a_card(cifar: Path | None = None) -> dict[str, Stage]:
    def bench(stage: str, options: str) -> list[str]:
        return [f"python -m bench.run {options} --device cuda --out OUT/{stage}.json"]

    chosen = "-m 'not standin' -k 'not emulated and not portable and not avx'"
    driver = ["nvidia-smi"] if shutil.which("nvidia-smi") else []
    compiler = ["nvcc --version"] if shutil.which("nvcc") else []
    five_minutes = _train(_DCGP, str(cifar), "--preset cifar-large --minutes 5", least=0)
    return {
        "packages": Stage(["python -m bench.gpu.packages"], findings=_packages),
        "build": Stage([*compiler, _BUILD], findings=_build),
        "doctor": Stage([*driver, f"{_DCGP} doctor", _HAS_GPU], findings=_doctor),
        "train": _train(_DCGP, "digits", "--steps 1500", least=0.95),
        "sanitizer": Stage(
            [_HAS_GPU]
            + [
                f"{_SANITIZER} --tool {tool} {_DCGP} doctor"
                for tool in ("memcheck", "racecheck", "synccheck")
            ],
            weight=2,
            needs={
                "a working compute-sanitizer": (
                    f"{_SANITIZER} python -c 'import torch; torch.zeros(1, device=\"cuda\")'"
                )
            },
            findings=_sanitizer,
            # Inside torch's cached blocks, it would not see a write past a tensor's end.
            environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        ),
        "tests": Stage([_HAS_GPU, *_pytest(chosen)], 3, _PYTEST, _tests),
        "tune": Stage(
            [f"python -m bench.gpu.tune {_WINNERS}", f"cp {_WINNERS} dcgp_cuda/ops/winners.json"],
            weight=3,
            findings=_benchmark,
        ),
        "steps": Stage(bench("steps", f"{_STEPS} --compile none"), 3, findings=_benchmark),
        "cifar": replace(five_minutes, weight=6) if cifar else _skipped("--cifar DATA"),
        "compiled": Stage(
            bench("compiled", "recipes --compile all"),
            weight=2,
            needs={"triton": "python -c 'import triton'"},
            findings=_benchmark,
        ),
        "operators": Stage(
            bench("operators", "workspace operators --compile none"), 1, findings=_benchmark
        ),
    }


def rehearsal() -> dict[str, Stage]:
    """The same stages in miniature, on the stand-in GPU. A build that is there is kept."""
    bench, dcgp = f"{_STAND_IN} bench.run --device cuda --miniature", f"{_STAND_IN} dcgp_cuda"
    some_tests = "tests/ops/test_cases.py -k 'side_stream or (empty_batch and cuda)'"
    small = "--layers 3:2,2:1 --inducing 16"
    extension = ROOT / "dcgp_cuda" / f"_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"
    real, only_metadata = on_a_card(), Stage(["python setup.py --quiet egg_info"])
    return {
        "packages": real["packages"],
        "build": only_metadata if extension.exists() else real["build"],
        "doctor": Stage([f"{dcgp} doctor"], findings=_doctor),
        "train": _train(dcgp, "digits", f"{small} --steps 30", least=0.5),
        "sanitizer": _skipped("a real GPU"),
        "tests": Stage([f"{_STAND_IN} pytest -q {some_tests}"], 3, _PYTEST, _tests),
        "tune": Stage(
            [f"{_STAND_IN} bench.gpu.tune SCRATCH/winners.json --miniature"], 3, findings=_benchmark
        ),
        "steps": Stage([f"{bench} {_STEPS}"], 3, findings=_benchmark),
        "cifar": _train(dcgp, "digits", f"{small} --preset cifar --minutes 0.002", least=0),
        "compiled": _skipped("a real GPU"),
        "operators": Stage([f"{bench} workspace operators"], 2, findings=_benchmark),
    }
