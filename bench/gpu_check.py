"""Everything that needs a GPU, into reports/gpu-check.md: make gpu-check [STAGES="build tests"]

It downloads nothing. Each stage runs alone once `build` has, and is stopped before ten minutes.
"""

import argparse
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPORTS = Path("reports")
STAGE_SECONDS = 570
_DCGP = "python -m dcgp_cuda"
_BENCH = "python -m bench.run --device cuda"
_SANITIZER = "compute-sanitizer --error-exitcode 1 --kernel-name kns=dcgp --tool"
STAGES = {
    "build": [
        "python -m pip install --no-index --no-build-isolation --no-deps --editable .",
        "nvidia-smi",
        f"{_DCGP} doctor",
    ],
    "tests": [
        "python -c 'import torch; torch.cuda.init()'",  # or the GPU's tests would skip, and pass
        "python -m pytest -q -k 'not emulated and not portable and not avx'",
    ],
    "sanitizer": [
        f"{_SANITIZER} {tool} {_DCGP} doctor" for tool in ("memcheck", "racecheck", "synccheck")
    ],
    "operators": [f"{_BENCH} workspace operators --out reports/operators.json"],
    "steps": [f"{_BENCH} training prediction scaling recipes --out reports/steps.json"],
    "train": [
        f"{_DCGP} train digits --out SCRATCH --minutes 0.5 --device cuda",
        f"{_DCGP} evaluate SCRATCH digits --device cuda",
    ],
}


def run_stage(name: str, commands: list[str]) -> bool:
    """Run the commands until one fails, and keep what they print."""
    log, began, passed = REPORTS / f"{name}.log", time.monotonic(), True
    # Inside torch's cached blocks, the sanitizer would not see a write past a tensor's end.
    environment = os.environ | (
        {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"} if name == "sanitizer" else {}
    )
    with log.open("w", buffering=1) as file, tempfile.TemporaryDirectory() as scratch:
        for command in commands:
            print(f"$ {command}", file=file)
            words = [
                {"python": sys.executable, "SCRATCH": scratch}.get(w, w)
                for w in shlex.split(command)
            ]
            left = STAGE_SECONDS - (time.monotonic() - began)
            try:
                subprocess.run(
                    words, stdout=file, stderr=file, env=environment, timeout=left, check=True
                )
            except (OSError, subprocess.SubprocessError) as error:
                print(error, file=file)
                passed = False
                break
        verdict = f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
        print(verdict, file=file)
    print(verdict, flush=True)
    return passed


def write_report() -> Path:
    """From the latest run of each stage."""
    parts = ["# GPU check"]
    for name in STAGES:
        log, tables = REPORTS / f"{name}.log", REPORTS / f"{name}.md"
        *lines, verdict = log.read_text().splitlines() if log.exists() else [f"{name}: not run"]
        parts += [f"# {verdict}", "\n".join(["```", *lines[-200:], "```"])]
        parts += [tables.read_text()] if tables.exists() and "passed" in verdict else []
    (report := REPORTS / "gpu-check.md").write_text("\n\n".join(parts) + "\n")
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"any of {', '.join(STAGES)}; default: all")
    names = parser.parse_args().stages or list(STAGES)
    if unknown := set(names) - set(STAGES):
        parser.error(f"there is no stage {unknown.pop()!r}")
    REPORTS.mkdir(exist_ok=True)
    passed = [run_stage(name, STAGES[name]) for name in names]
    print(f"The report is {write_report()}")
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
