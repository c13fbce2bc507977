"""Builds the CUDA kernels and launchers for the CPU, against the stand-in headers here."""

import functools
import importlib.util
import os
import shlex
import subprocess
import sysconfig
from pathlib import Path

import ninja
import pybind11

HERE = Path(__file__).resolve().parent
FOLDER = HERE.parents[1] / "build" / "emulator"
SOURCES = ["csrc/cuda/backend.cu", "csrc/bindings.cpp", "tests/emulator/emulator.cpp"]
COMPILER = os.environ.get("CXX", "c++")
# Fortified longjmp refuses to change stacks.
FLAGS = ["-std=c++17", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE", f"-I{HERE}"]


@functools.cache
def load():
    """The extension module, with the emulated CUDA back ends in BACKENDS."""
    flags = [*FLAGS, "-O2", "-march=native", "-fPIC", "-fvisibility=hidden"]
    flags += ["-DDCGP_MODULE=emulated", '-DDCGP_CUDA=""', "-Ddcgp=dcgp_emulated"]
    flags += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    command = ninja.escape(f"{COMPILER} {shlex.join(flags)}")
    objects = [f"{Path(source).stem}.o" for source in SOURCES]
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "build.ninja").open("w") as file:
        writer = ninja.Writer(file, width=10_000)
        writer.rule("compile", f"{command} -MD -MF $out.d -x c++ -c $in -o $out", depfile="$out.d")
        writer.rule("link", f"{command} -shared $in -o $out")
        for name, source in zip(objects, SOURCES, strict=True):
            writer.build(name, "compile", f"../../{source}")
        writer.build("emulated.so", "link", objects)
    subprocess.run([Path(ninja.BIN_DIR) / "ninja"], cwd=FOLDER, check=True)
    spec = importlib.util.spec_from_file_location("emulated", FOLDER / "emulated.so")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
