"""The example scripts run. The lecture's get a generated table and a short run here."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from dcgp_cuda.tables import settings

EXAMPLES = Path(__file__).parents[1] / "examples"
HEADERS = {
    "olympic": "year,pace",
    "gene": "time,expression",
    "motorcycle": "times,accel",
    "step": "",
}


@pytest.mark.parametrize("name", HEADERS)
def test_a_lecture_example_draws_its_picture(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(settings, "MIN_STEPS", 5)
    monkeypatch.setattr(sys, "argv", [name, "t.csv"])
    x = np.linspace(0, 200, 20)
    np.savetxt("t.csv", np.c_[x, np.sin(x / 30)], delimiter=",", header=HEADERS[name], comments="")
    runpy.run_path(f"{EXAMPLES}/{name}.py")
    assert imread(f"{name}.png").std() > 0.02


@pytest.mark.parametrize("name", ["gp_on_cnn", "gpytorch_digits"])
def test_a_digits_example_learns(name):
    assert runpy.run_path(f"{EXAMPLES}/{name}.py")["accuracy"] > 0.93


@pytest.mark.usefixtures("brief_novelty")
def test_active_learning_draws_two_rising_curves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = (EXAMPLES / "active_learning.py").read_text()
    exec(code.replace("= 6, 20, 3", "= 2, 100, 1").replace("steps=100", "steps=20"), names := {})
    curves = [line.get_ydata() for line in names["axes"].lines]
    assert [first < last for first, last in curves] == [True, True]
    assert imread("active_learning.png").std() > 0.02


def test_the_poisson_example_is_short_and_counts_far_better_than_a_constant():
    results = runpy.run_path(path := f"{EXAMPLES}/poisson.py")
    assert results["error"] < 0.4 * results["constant_error"]
    assert len(Path(path).read_text().splitlines()) < 40


def test_thompson_sampling_finds_a_better_digit_than_chance():
    code = (EXAMPLES / "thompson.py").read_text()
    exec(code.replace("= 8, 5, 5", "= 4, 10, 1"), names := {})
    (thompson,), (random,) = names["ranks"].values()
    assert thompson < min(random, 10)
