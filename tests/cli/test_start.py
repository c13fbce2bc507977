"""The package imports lightly, so that Ctrl-C is quiet from the start."""

import signal
import subprocess
import sys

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
