"""Builds dcgp_cuda._kernels with ninja. It does not link libtorch, so the build needs no torch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path(__file__).resolve().parent / "csrc"
X86 = platform.machine() in ("x86_64", "AMD64")
INSTRUCTION_SETS = {"portable": []} | (
    {"avx2": ["-mavx2", "-mfma"], "avx512": ["-mavx512f", "-mavx512dq", "-mfma"]} if X86 else {}
)
COMMON = ["-std=c++17", "-O3"]
HOST = ["-fPIC", "-fvisibility=hidden"]
# No contraction: equal patches are at distance zero only if every sum rounds as it is written.
# `omp simd` only marks loops to vectorise, and needs no OpenMP library.
CPU = ["-fopenmp-simd", "-ffp-contract=off", "-fno-math-errno", "-Wall"]
# On macOS, the linker must be told that Python's own symbols come from the interpreter.
MODULE = ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
DEFAULT_CARDS = ["7.5", "8.0", "8.6", "9.0", "12.0"]
STRICT = os.environ.get("DCGP_STRICT") == "1"
# A strict build fails if a kernel spills, but for a few bytes in these. They lie outside the inner
# loops, which `python -m bench.kernels` checks.
MAY_SPILL, MAX_SPILL_BYTES = ("patch_sums_kernel", "softmax_moments"), 32


def find_nvcc() -> str | None:
    if os.environ.get("DCGP_CPU_ONLY") == "1":
        return None
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=f"{home}/bin" if home else None)


def output_of(*command: str) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout


def architectures(nvcc: str) -> list[str]:
    """Compute capabilities to build for, spelled as in TORCH_CUDA_ARCH_LIST."""
    if asked := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        for entry in asked:
            if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", entry):
                sys.exit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; expected entries such as 8.6+PTX")
        return asked
    known = re.findall(r"compute_(\d+)(\d)\b", output_of(nvcc, "--list-gpu-arch"))
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    present = re.findall(r"^\d+\.\d$", output_of(*query), re.M) if shutil.which(query[0]) else []
    names = {".".join(pair) for pair in known}
    cards = sorted(names & set(present) or names & set(DEFAULT_CARDS), key=float)
    return [*cards[:-1], f"{cards[-1]}+PTX"]


def nvcc_flags(cards: list[str]) -> list[str]:
    flags = [*COMMON, "--extended-lambda", "--threads=2", f"-I{SOURCE / 'cuda' / 'ptx'}"]
    flags += ["-Xcompiler", ",".join(HOST), "-Xfatbin=-compress-all"]
    if STRICT:
        flags += ["-Xptxas", "-warn-spills"]
    for card in cards:
        number = card.removesuffix("+PTX").replace(".", "")
        flags.append(f"-gencode=arch=compute_{number},code=sm_{number}")
        if card.endswith("+PTX"):
            flags.append(f"-gencode=arch=compute_{number},code=compute_{number}")
    return flags


def host_compiler_flags() -> list[str]:
    """Hand CXX to nvcc, which takes one program: neither a launcher such as ccache, nor flags."""
    programs = [word for word in shlex.split(os.environ.get("CXX", "")) if shutil.which(word)]
    return ["-ccbin", programs[-1]] if programs else []


def forbidden_warnings(output: str) -> list[str]:
    """The warnings of ptxas, other than those of the spills that are allowed."""
    allowed = rf"spilled .*(?:{'|'.join(MAY_SPILL)}).* (\d+) bytes spill stores"
    return [
        line
        for line in re.findall(r"ptxas warning.*", output)
        if not (spill := re.search(allowed, line)) or int(spill[1]) > MAX_SPILL_BYTES
    ]


def run_ninja(folder: Path) -> None:
    program, pipe = Path(ninja.BIN_DIR) / "ninja", subprocess.PIPE if STRICT else None
    done = subprocess.run([program], cwd=folder, stdout=pipe, text=True, check=False)
    print(output := done.stdout or "", end="")
    if warnings := forbidden_warnings(output):
        (folder / "cuda.o").unlink(missing_ok=True)  # or the next build would pass
        sys.exit("\n".join(["DCGP_STRICT=1 does not allow:", *warnings]))
    done.check_returncode()


class BuildWithNinja(build_ext):
    def build_extension(self, ext: Extension) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        host = [*compiler, *COMMON, *HOST]
        bindings = [*host, "-DDCGP_MODULE=_kernels", "-DDCGP_CPU", *(["-DDCGP_X86"] if X86 else [])]
        bindings += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        objects: dict[str, tuple[str, list[str]]] = {}  # name: (source, command)
        linker = [*compiler, "-pthread"]

        if nvcc := find_nvcc():
            cards = architectures(nvcc)
            print(f"dcgp_cuda: building the CUDA kernels for {', '.join(cards)}")
            cuda = [nvcc, *host_compiler_flags()]
            objects["cuda.o"] = "cuda/backend.cu", [*cuda, *nvcc_flags(cards)]
            bindings.append(f'-DDCGP_CUDA="{" ".join(cards)}"')
            linker = [*cuda, "--cudart=static", "--no-device-link", "-Xcompiler=-pthread"]
            linker.append("-Xlinker=--exclude-libs=ALL")  # torch has a CUDA runtime of its own
        else:
            print("dcgp_cuda: building for the CPU only (no nvcc, or DCGP_CPU_ONLY=1)")
        objects["bindings.o"] = "bindings.cpp", bindings
        objects["pool.o"] = "cpu/pool.cpp", [*host, "-pthread", "-Wall"]
        for name, flags in INSTRUCTION_SETS.items():
            names = [f"-DDCGP_ISA={name}", f"-DDCGP_BACKEND={name}_backend"]
            objects[f"{name}.o"] = "cpu/backend.cpp", [*host, *CPU, *flags, *names]

        folder = SOURCE.parent / "build" / "native"  # kept, so that a rebuild is incremental
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "build.ninja").open("w") as file:
            writer = ninja.Writer(file, width=10_000)
            writer.rule("compile", "$run -MD -MF $out.d -c $in -o $out", "$out", depfile="$out.d")
            for name, (source, command) in objects.items():
                run = ninja.escape(shlex.join(command))
                writer.build(name, "compile", f"../../csrc/{source}", variables={"run": run})
        run_ninja(folder)
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        subprocess.run([*linker, *MODULE, *objects, "-o", target], cwd=folder, check=True)


setup(
    ext_modules=[Extension("dcgp_cuda._kernels", sources=[])],
    cmdclass={"build_ext": BuildWithNinja},
)
