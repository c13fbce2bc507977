"""Installs a wheel, an sdist and a git URL, each into a new environment, with and without nvcc.

    python scripts/check_install.py [wheel] [sdist] [git]

It takes the last commit, works outside the checkout, and needs a package index. In each
environment, `dcgp train digits` must learn, and the CUDA kernels must be there only with nvcc.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FORMS = "wheel", "sdist", "git"
_FACTS = """
import json, pathlib, dcgp_cuda
folder = pathlib.Path(dcgp_cuda.__file__).parent
cards = dcgp_cuda.backends.CUDA_ARCHITECTURES
print(json.dumps([str(folder), (folder / "py.typed").exists(), cards]))
"""


def run(*command: str | Path, folder: Path, variables: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def variables_for(nvcc: bool, work: Path) -> dict[str, str]:
    """Without nvcc, PATH is one folder of links to every other program."""
    hidden = "PYTHONPATH", "DCGP_CPU_ONLY", *([] if nvcc else ["CUDA_HOME"])
    variables = {name: value for name, value in os.environ.items() if name not in hidden}
    if nvcc:
        return variables
    (links := work / "bin").mkdir()
    for folder in filter(Path.is_dir, map(Path, os.get_exec_path())):
        for program in folder.absolute().iterdir():
            if program.name != "nvcc" and not (links / program.name).is_symlink():
                (links / program.name).symlink_to(program)
    return variables | {"PATH": str(links)}


def check(form: str, nvcc: bool, clone: Path, sdist: Path) -> str:
    with tempfile.TemporaryDirectory() as name:
        work = Path(name).resolve()
        variables, programs = variables_for(nvcc, work), work / "env" / "bin"

        def inside(program: str, *arguments: str | Path) -> str:
            return run(programs / program, *arguments, folder=work, variables=variables)

        run(sys.executable, "-m", "venv", "env", folder=work)
        began = time.monotonic()
        source = {"sdist": str(sdist), "git": f"git+{clone.as_uri()}"}.get(form)
        if source is None:
            inside("pip", "wheel", "--no-deps", "--no-cache-dir", sdist)
            source = str(next(work.glob("*.whl")))
        built = time.monotonic() - began
        inside("pip", "install", "--no-compile", "--constraint", clone / "constraints.txt", source)
        seconds = time.monotonic() - began

        folder, typed, cards = json.loads(inside("python", "-c", _FACTS))
        inside("dcgp", "train", "digits", "--out", "run", "--steps", "300", "--device", "cpu")
        scores = json.loads(
            inside("dcgp", "evaluate", "run", "digits", "--json", "--device", "cpu")
        )
        report = f"{form}, {'with' if nvcc else 'without'} nvcc: {seconds:.0f} s"
        report += f", of which {built:.0f} s to build" * (form == "wheel")
        report += f"; accuracy {scores['accuracy']:.1%}; CUDA for {' '.join(cards) or 'no card'}"
        if not (folder.startswith(str(work)) and typed and bool(cards) == nvcc):
            sys.exit(f"{report}; in {folder}; py.typed is there: {typed}")
        if scores["accuracy"] < 0.9:
            sys.exit(f"{report}; that is too low")
        return report


def main(forms: list[str]) -> None:
    if not set(forms) <= set(FORMS):
        sys.exit(__doc__)
    has_nvcc = bool(os.environ.get("CUDA_HOME") or shutil.which("nvcc"))
    if not has_nvcc:
        print("There is no nvcc here, so only the builds without it are checked")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        run("git", "clone", ROOT, "clone", folder=work)
        run(sys.executable, "-m", "venv", "tools", folder=work)
        run(work / "tools/bin/pip", "install", "build", folder=work)
        run(work / "tools/bin/python", "-m", "build", "--sdist", "-o", ".", "clone", folder=work)
        sdist = next(work.glob("*.tar.gz"))
        for form in forms or FORMS:
            for nvcc in [False, True][: 1 + has_nvcc]:
                print(check(form, nvcc, work / "clone", sdist), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
