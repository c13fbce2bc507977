"""The most float32 arithmetic that the CPU can do, as a loop to time beside a step."""

import ctypes
import functools
import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

_ROUNDS = 1 << 22  # float32 counts exactly this far


class Loop:
    """Runs peak.cpp on as many threads as torch has.

    Attributes:
        flop: The floating-point operations in one `run`, two for each multiply-add.
    """

    def __init__(self, library: ctypes.CDLL) -> None:
        self.function, self.threads = library.multiply_adds, torch.get_num_threads()
        self.function.argtypes = ctypes.c_int, ctypes.c_float, ctypes.c_float
        self.function.restype = ctypes.c_double
        self.flop = 2 * library.width() * _ROUNDS * self.threads
        self.pool = ThreadPoolExecutor(self.threads)

    def run(self) -> None:
        """Each multiply-add adds one to a sum, so the sums show that all were done."""
        done = sum(self.pool.map(lambda _: self.function(_ROUNDS, 1, 1), range(self.threads)))
        if 2 * done != self.flop:
            raise AssertionError(f"the peak's loop did {2 * done:,.0f} of {self.flop:,} operations")


@functools.cache
def loop(backend: str) -> Loop | None:
    """Compile the loop for this CPU, without AVX-512 if the back end is avx2. It needs C++."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(compiler[0]):
        print(f"Skipped the CPU's peak, which needs {compiler[0]}", flush=True)
        return None
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
    flags += ["-mno-avx512f"] * (backend == "avx2")
    with TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "peak.so")
        subprocess.run([*compiler, *flags, source, "-o", library], check=True)
        return Loop(ctypes.CDLL(str(library)))
