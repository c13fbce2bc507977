"""Builds the CUDA kernels and launchers for the CPU, against the stand-in headers here."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11
from filelock import FileLock

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
FOLDER = ROOT / "build" / "emulator"
COMPILER = os.environ.get("CXX", "c++")
# Fortified longjmp refuses to change stacks.
FLAGS = ["-std=c++17", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", f"-I{HERE}"]
# Each load and store stays as the source has it, and calls the emulator.
_WATCHED = "-Og -g1 -fsanitize=thread --param tsan-instrument-func-entry-exit=0"
_OWN_FLAGS = {"csrc/bindings.cpp": "-O0"}  # it takes long to optimise, and little time to run


@FileLock(FOLDER.with_suffix(".lock"))  # the tests' workers share the folder
def build(name, sources, watched=False):
    """A library of the emulator and these sources. If `watched`, it sees the first's accesses."""
    flags = [*FLAGS, "-O2", "-march=native", "-fPIC", "-fvisibility=hidden"]
    flags += ["-fopenmp-simd", "-fno-trapping-math"]
    flags += ["-DDCGP_MODULE=emulated", '-DDCGP_CUDA=""', "-Ddcgp=dcgp_emulated"]
    flags += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    command = ninja.escape(f"{COMPILER} {shlex.join(flags)}")
    sources = [*sources, "tests/emulator/emulator.cpp"]
    objects = [f"{name}.o", *(f"{Path(source).stem}.o" for source in sources[1:])]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / f"{name}.ninja").open("w") as file:
        writer = ninja.Writer(file, width=10_000)
        compiling = f"{command} $more -MD -MF $out.d -x c++ -c $in -o $out"
        writer.rule("compile", compiling, depfile="$out.d")
        writer.rule("link", f"{command} -shared $in -o $out")
        for target, source in zip(objects, sources, strict=True):
            more = _WATCHED if watched and source == sources[0] else _OWN_FLAGS.get(source, "")
            writer.build(target, "compile", f"../../{source}", variables={"more": more})
        writer.build(f"{name}.so", "link", objects)
    program = Path(ninja.BIN_DIR) / "ninja"
    subprocess.run([program, "--quiet", "-f", f"{name}.ninja"], cwd=FOLDER, check=True, stdout=2)
    return FOLDER / f"{name}.so"


@functools.cache
def load(watched=False):
    """The extension module, with the emulated CUDA back ends in BACKENDS.

    A `watched` one is slower, and its traces have the bank conflicts of plain loads and stores.
    """
    sources = "csrc/cuda/backend.cu", "csrc/bindings.cpp"
    path = build("watched" if watched else "emulated", sources, watched)
    spec = importlib.util.spec_from_file_location(f"{path.stem}.emulated", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Launch(ctypes.Structure):
    """As in trace.h."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            *("entry", "blocks", "threads", "shared_bytes", "tf32", "bf16", "fma", "weight_bytes"),
            *("passes", "least_passes", "ways", "site"),
        )
    ]


@contextlib.contextmanager
def tracing(library, most_blocks=0):
    """Yields a list that gains each `Launch`. At most so many of its blocks are run, to count."""
    launches, switch = [], ctypes.CDLL(str(library)).emulator_trace
    listener = ctypes.CFUNCTYPE(None, ctypes.POINTER(Launch))(
        lambda launch: launches.append(Launch.from_buffer_copy(launch.contents))
    )
    switch(listener, most_blocks)
    try:
        yield launches
    finally:
        switch(None, 0)


@functools.cache
def sources_of(library, address):
    """The function and the FILE:LINE of an address, and then those that it was inlined into."""
    command = ["addr2line", "--functions", "--inlines", "--basenames", "-e", library, hex(address)]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [(name, place.split()[0]) for name, place in zip(lines[::2], lines[1::2], strict=True)]
