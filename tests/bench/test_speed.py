"""The benchmark's baselines are right, and its checks can fail. Nothing here is about speed."""

import json
import sys

import pytest
import torch

from bench import markdown
from bench.speed import (
    anatomy,
    baselines,
    cases,
    covariances,
    measure,
    operators,
    report,
    run,
    steps,
)
from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import backends, reference
from dcgp_cuda.errors import NotReplayable

CPU = torch.device("cpu")
TINY = cases.miniature()
FEATURES = {
    "recipe": TINY.recipes[0].changed(layers="3:1:same:max2,2:1,2:1", smoothing=0.1, cutout=3),
    "paper": TINY.paper[0].changed(layers="3:2,2:1,2:1"),
    "others": TINY.recipes[0].changed(layers="2x3:1:pool2,2:1:same", mean="linear", samples=2),
    "one layer": TINY.recipes[0].changed(layers="3:2", flip=False, shift=0, whiten=False),
}


@pytest.mark.parametrize("form", baselines.FORMS)
@pytest.mark.parametrize("operator", OPERATORS)
def test_a_baseline_operator_is_the_reference(operator, form):
    problem = Problem(operator, patch=(3, 2), stride=(2, 1), padding=(1, 0))
    inputs = problem.inputs(torch.float64)
    modules = baselines.Operators(form), reference
    torch.testing.assert_close(*(operators.contender(problem, m, inputs).run() for m in modules))


@pytest.mark.parametrize("name", FEATURES)
def test_the_baseline_takes_our_step_without_our_kernels(name):
    entry = steps.entrants(FEATURES[name], CPU, torch.float64)
    expected, others = entry("fused").outcome(), [entry(form) for form in baselines.FORMS]
    assert all(tensor.any() for key, tensor in expected.items() if "mean_filter" not in key)
    with anatomy.around_kernels(backends.current(CPU), lambda *_: pytest.fail("ours ran")):
        for other in others:
            torch.testing.assert_close(other.outcome(), expected, rtol=1e-5, atol=1e-9)


def test_the_recipes_are_those_of_the_trainer_and_none_is_timed_twice():
    recipes = cases.full().recipes
    names = [name for case in recipes for name in case.name.split(" = ")]
    assert {"default on MNIST", "mnist", "cifar"} <= set(names)
    assert len(cases.distinct(recipes * 2)) == len(recipes)
    assert recipes[-1].settings.whiten


def test_only_operators_that_do_work_are_counted():
    with anatomy.Counted() as counted:
        torch.empty(4, 4).view(16)[:3].zero_().exp()
    assert (dict(counted.operators), counted.allocations) == ({"zero_": 1, "exp": 1}, 1)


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


@pytest.mark.parametrize("section", [operators.speed, steps.recipes])
def test_on_a_gpu_every_contender_is_graphed(gpu, one_round, section):
    results = next(section(TINY, gpu))["results"]
    assert {f"{name} graph" for name in ("fused", *baselines.FORMS)} <= results.keys()
    assert results["fused graph"]["mb"] >= results["fused"]["mb"] / 2 > 0


def test_a_failed_capture_leaves_the_eager_tables(
    machine, one_round, monkeypatch, tmp_path, capsys
):
    def refuse(work, device):
        raise NotReplayable("it waits")

    monkeypatch.setattr(measure.cuda_graph, "record", refuse)
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    run.run(["training"], TINY, torch.device("cuda:0"), tmp_path / "steps.json")
    tables, output = (tmp_path / "steps.md").read_text(), capsys.readouterr().out
    assert "| tiny paper | 4 |" in tables
    assert "graph" not in tables
    assert "No graph for fused" in output
    assert "needs matplotlib" in output


def test_the_page_is_filled_from_a_run_and_keeps_no_older_table(one_round, tmp_path, monkeypatch):
    page = tmp_path / "speed.md"
    page.write_text((report.KEPT.parents[2] / "docs" / "speed.md").read_text())
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    run.run([*run.SECTIONS, "workspace"], TINY, CPU, tmp_path / "run.json")
    found = json.loads((tmp_path / "run.json").read_text())
    report.write_tables(found, page)
    for name in run.SECTIONS:
        assert f"<!-- {name} -->\n| Case" in page.read_text()
        assert name in report.parts({"machine": found["machine"], name: found[name][:1]})
    assert "<!-- avx2 -->\nNot measured" in page.read_text()
    assert len(report.parts(found)["headline"].splitlines()) == 2 + 9 + backends.has_fast_bfloat16(
        CPU
    )


def test_a_user_can_time_their_own_layers(one_round, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    monkeypatch.setattr(run, "_fair_settings", lambda: None)

    def main(layers):
        options = f"--layers {layers} --image 2x6x9 --inducing 5 --batch-size 3 --device cpu --out"
        monkeypatch.setattr(sys, "argv", ["run", *options.split(), str(tmp_path / "own.json")])
        run.main()

    main("3:1,2:1")
    assert "| 3:1,2:1 on 2×6×9 | 3 |" in (tmp_path / "own.md").read_text()
    with pytest.raises(SystemExit):
        main("7:1")
    assert "shrink the image to nothing" in capsys.readouterr().err


def test_the_covariances_are_checked_before_they_are_timed(monkeypatch):
    (case,) = TINY.recipes
    assert "| `--ard` |" in covariances.step_table(case, CPU, rounds=1)
    assert "| tiny | 9 | 20 |" in covariances.joint_table([(case, 20)], CPU, rounds=1)
    monkeypatch.setattr(covariances, "correlation", lambda a, b: torch.cdist(a, b).neg().exp())
    with pytest.raises(AssertionError, match="its covariance is off"):
        covariances.joint_table([(case, 20)], CPU)


@pytest.mark.parametrize("change", [{"kernel": "matern32"}, {"ard": True}])
def test_the_baselines_refuse_a_kernel_that_they_lack(change):
    with pytest.raises(ValueError, match="only the RBF kernel with one lengthscale"):
        steps.entrants(TINY.recipes[0].changed(**change), CPU)("unfold")
