"""The benchmark's baselines are right, and its checks can fail. Nothing here is about speed."""

import pytest
import torch

from bench import gpu_check, markdown
from bench.speed import baselines, cases, measure, operators, steps
from dcgp_cuda import reference
from dcgp_cuda.selfcheck import OPERATORS, Problem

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


def test_peak_memory_counts_what_is_held_at_once(device):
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


def test_the_gpu_report_tells_passed_from_failed_and_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "REPORTS", tmp_path)
    assert gpu_check.run_stage("build", ["python -c 'print(6 * 7)'"])
    assert not gpu_check.run_stage("tests", ["python -c 'exit(1)'", "python -c 'print(7 * 8)'"])
    assert not gpu_check.run_stage("sanitizer", ["no-such-program"])
    report = gpu_check.write_report().read_text()
    verdicts = "build: passed", "\n42\n", "tests: FAILED", "sanitizer: FAILED", "train: not run"
    assert all(text in report for text in verdicts)
    assert "\n56\n" not in report
