"""The package imports lightly, so that Ctrl-C is quiet from the start."""

import pydoc
import signal
import subprocess
import sys
from dataclasses import fields

import pytest

import dcgp_cuda

INTERRUPT_AT_TORCH = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def hook(event, arguments):
    if event == "import" and arguments[0] == "torch":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(hook)
"""


@pytest.mark.parametrize(
    "start",
    ["from dcgp_cuda.cli import main; main()", "runpy.run_module('dcgp_cuda', None, '__main__')"],
)
def test_ctrl_c_during_import_is_quiet(start):
    done = subprocess.run([sys.executable, "-c", INTERRUPT_AT_TORCH + start], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (130, b"", b"")


def test_ctrl_c_during_set_up_is_quiet(dcgp, monkeypatch):
    monkeypatch.setattr(
        "dcgp_cuda.Table.read", lambda *_, **__: signal.default_int_handler(signal.SIGINT, None)
    )
    assert not dcgp("regress", "train.csv", "--target", "y", status=130).strip()


def test_every_public_name_comes_on_demand():
    for name in *dcgp_cuda.__all__, "errors":
        assert dcgp_cuda.__getattr__(name).__name__
    assert set(dcgp_cuda.__all__) <= set(dir(dcgp_cuda))
    assert not hasattr(dcgp_cuda, "nothing")


IMPORT_THE_CORE_AND_THEN_THE_REST = """
import sys
from dcgp_cuda import (
    Architecture, DeepConvGP, Likelihood, Sample, Settings, fit, initialise, ops, reference
)
print(sorted({"pandas", "PIL", "typer", "dcgp_cuda.torch_internals"} & sys.modules.keys()))
from dcgp_cuda import *
print(sorted({"gpytorch", "matplotlib", "onnx"} & sys.modules.keys()))
"""


def test_the_core_loads_no_reader_and_no_public_name_needs_an_extra():
    command = [sys.executable, "-c", IMPORT_THE_CORE_AND_THEN_THE_REST]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.split() == ["[]", "[]"], done.stderr


@pytest.mark.parametrize("name", ["export", "gpytorch", "plots"])
def test_a_module_of_an_extra_comes_on_demand(name):
    assert dcgp_cuda.__getattr__(name).__name__ == f"dcgp_cuda.{name}"


@pytest.mark.parametrize("name", ["Settings", "RegressionSettings", "Architecture"])
def test_help_explains_every_keyword(name):
    kind = getattr(dcgp_cuda, name)
    text = " ".join(pydoc.plain(pydoc.render_doc(kind)).replace("|", " ").split())
    for declared in fields(kind):
        assert f"{declared.name}: {declared.metadata['help'][:20]}" in text
        assert kind(**{declared.name: declared.default}) == kind()
