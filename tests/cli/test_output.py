"""Commands replace only their own output, and say how far slow work has come."""

import io
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from dcgp_cuda import plots
from dcgp_cuda.cli import csv_output, progress

MODEL = Path(__file__).parents[1] / "stored" / "v1" / "exact"
PREDICT = "predict", MODEL, "new.csv", "--out", "out.csv"
OUT = Path("out.csv")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("new.csv").write_text("x1,x2,y\n0.1,0.2,1\n0.3,0.4,2\n")


@pytest.mark.parametrize(
    "content",
    [
        b"x1,x2,y\n1,2,3\n",
        b"name,label\na.png,cat\n",
        b"index,mean,sd,lower_95,upper_95,truth\n",
        b"\n1,2\n",
        b"\xff\x00" * 200_000,
    ],
    ids=range(5),
)
def test_predictions_replace_no_other_file(dcgp, content):
    OUT.write_bytes(content)
    assert "not a file of predictions" in dcgp(*PREDICT, status=1)
    assert OUT.read_bytes() == content


@pytest.mark.parametrize(
    "header",
    [
        "",
        "index,mean,sd,lower_95,upper_95\n",
        "index,'=y_mean,'=y_sd,'=y_lower_95,'=y_upper_95,a_mean,a_sd,a_lower_95,a_upper_95\n",
        'name,label,p_cat,"p_dog, small",entropy\n',
        "index,label,p_0,p_1,entropy,mutual_information,novelty,unfamiliar\n",
    ],
)
def test_earlier_predictions_are_replaced_through_a_link_and_keep_their_mode(dcgp, header):
    (real := Path("real.csv")).write_text(header)
    real.chmod(0o640)
    OUT.symlink_to(real)
    dcgp(*PREDICT)
    assert OUT.is_symlink()
    assert real.read_text() == dcgp(*PREDICT[:3])
    assert real.stat().st_mode & 0o777 == 0o640


def test_plots_replace_only_their_own(dcgp, monkeypatch):
    monkeypatch.setattr(plots, "figures", lambda *_: [("fit", Figure((1, 1)))])
    path, command = Path("fit.png"), ("plot", MODEL, "--out", ".")
    Figure((2, 2)).savefig(path, dpi=110)  # as the first release did
    assert dcgp(*command) == dcgp(*command) == "fit.png\n"
    for write in Figure((1, 1)).savefig, lambda path: path.write_text("notes"):
        write(path)
        before = path.read_bytes()
        assert "would be overwritten" in dcgp(*command, status=1)
        assert path.read_bytes() == before


def test_rows_are_written_without_being_held():
    tracemalloc.start()
    csv_output.save(OUT, [("index", range(25_000)), ("mean", np.broadcast_to(np.pi, 25_000))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert OUT.read_text().endswith(f"24999,{np.pi}\n")
    assert peak < OUT.stat().st_size / 2


def test_slow_work_shows_its_progress_and_quick_work_does_not(monkeypatch):
    told = threading.Event()

    class Watched(io.StringIO):
        def flush(self):
            if "Scoring: 40%\n" in self.getvalue():
                told.set()

    monkeypatch.setattr("sys.stderr", stderr := Watched())
    monkeypatch.setattr(progress, "_PATIENCE", 1e6)
    with progress.when_slow("Scoring") as note:
        note(0.2)
    assert not stderr.getvalue()
    monkeypatch.setattr(progress, "_PATIENCE", 0.001)
    with progress.when_slow("Scoring") as note:
        note(0.4)
        assert told.wait(60)


def test_a_carriage_return_in_a_name_is_quoted():
    csv_output.write(text := io.StringIO(), [("label", ["a\rb", "c\r\n"]), ("p_a\rb", [1, 0])])
    assert text.getvalue() == 'label,"p_a\rb"\n"a\rb",1\n"c\r\n",0\n'
