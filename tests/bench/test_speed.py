"""The benchmark's baselines are right, and its checks can fail. Nothing here is about speed."""

import json
from pathlib import Path

import pytest
import torch

from bench import markdown
from bench.speed import baselines, cases, measure, operators, report, run, steps
from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import reference

CPU = torch.device("cpu")
each_form = pytest.mark.parametrize("form", ["unfold", "conv2d"])


@each_form
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_baseline_operator_is_the_reference(operator, form):
    problem = Problem(operator, patch=(3, 2), stride=(2, 1))
    inputs = problem.inputs(torch.float64)
    modules = baselines.Operators(form), reference
    torch.testing.assert_close(*(operators.contender(problem, m, inputs).run() for m in modules))


@each_form
@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_a_baseline_step_is_the_fused_one(form, covariance):
    case = cases.Case("tiny", (2, 9, 9), "3:2,2:1,2:1", 6, covariance, draws=2, batch=4)
    classifiers = (
        steps.classifier_of(case, case.settings, each).double() for each in (form, "fused")
    )
    torch.testing.assert_close(
        *(steps.stepping(c, case, case.settings).outcome() for c in classifiers)
    )


@pytest.mark.parametrize("wrong", [1.02, torch.nan])
def test_a_wrong_contender_is_never_timed(wrong):
    timed = []
    contenders = {
        name: measure.Contender(lambda: timed.append(1), lambda v=value: {"k": torch.full((3,), v)})
        for name, value in {"unfold": 1.0, "fused": wrong}.items()
    }
    with pytest.raises(AssertionError, match="fused is wrong"):
        measure.race(contenders, CPU)
    assert not timed


@pytest.mark.parametrize("on_gpu", [False, True])
def test_peak_memory_counts_what_is_held_at_once(request, on_gpu):
    device = request.getfixturevalue("gpu") if on_gpu else CPU

    def run():
        for _ in range(3):
            pair = [torch.empty(1 << 18, device=device) for _ in range(2)]
            del pair

    assert measure.peak_bytes(run, device)[1] == 2 << 20


def test_publishing_changes_only_the_marked_parts(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("a\n<!-- x -->\nold\n<!-- end -->\nb\n<!-- y -->\nkept\n<!-- end -->\n")
    markdown.publish(page, {"x": "new"})
    assert (
        page.read_text() == "a\n<!-- x -->\nnew\n<!-- end -->\nb\n<!-- y -->\nkept\n<!-- end -->\n"
    )


@pytest.fixture
def one_round(monkeypatch):
    monkeypatch.setattr(measure, "ROUNDS", (1, 1))


@pytest.mark.parametrize("section", [operators.speed, steps.training])
def test_on_a_gpu_every_contender_is_graphed_and_weighed(gpu, one_round, section):
    results = next(section(cases.MINIATURE, gpu))["results"]
    for name in "unfold", "conv2d", "fused":
        assert results[f"{name} graph"]["mb"] >= results[name]["mb"] / 2 > 0


def test_a_failed_capture_leaves_the_eager_tables(
    machine, one_round, monkeypatch, tmp_path, capsys
):
    cholesky = torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda a: cholesky(a, check_errors=True))
    monkeypatch.setattr(cases, "FULL", cases.MINIATURE)
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    run.run(["training", "recipes"], torch.device("cuda:0"), tmp_path / "steps.json")
    tables, output = (tmp_path / "steps.md").read_text(), capsys.readouterr().out
    assert "| tiny, full, 2 draws |" in tables
    assert "| tiny |" in tables
    assert "graph" not in tables
    assert "No graph for fused" in output
    assert "needs matplotlib" in output


def test_a_benchmark_that_is_cut_short_anywhere_has_tables():
    stored = json.loads((Path(report.__file__).parents[1] / "results" / "speed.json").read_text())
    for name in run.SECTIONS:
        for count in range(1, len(stored[name]) + 1):
            so_far = {key: stored[key] for key in ("machine", "gflops")} | {
                name: stored[name][:count]
            }
            assert len(report.parts(so_far)[name].splitlines()) == 2 + count
