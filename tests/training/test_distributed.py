"""Two gloo processes under torchrun."""

import socket
import subprocess
import sys
from pathlib import Path

from dcgp_cuda.runs.folder import RunFolder


def torchrun(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *place, "-m"]
    done = subprocess.run(
        [*command, *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_gradients_stopping_and_resuming(tmp_path):
    assert torchrun("tests.training.two_processes", tmp_path).count("passed") == 2


def test_the_command_trains_for_a_time_and_reports_once(tmp_path):
    options = "--minutes", 0.25, "--inducing", 12, "--device", "cpu"
    output = torchrun("dcgp_cuda", "train", "digits", "--out", tmp_path, *options)
    assert output.count("in each of 2 processes") == output.count("Saved the model") == 1
    steps = [record["step"] for record in RunFolder(tmp_path).records()]
    assert steps == sorted(set(steps))
    assert steps[-1] > 1
