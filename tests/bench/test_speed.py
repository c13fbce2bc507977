"""The benchmark's baselines are right, and its checks can fail. Nothing here is about speed."""

import itertools
import json
import math
import multiprocessing
import re
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from matplotlib.image import imread
from scipy import stats
from torch.utils._python_dispatch import TorchDispatchMode

from bench import markdown
from bench.speed import (
    anatomy,
    baseline_prediction,
    baselines,
    busy,
    cases,
    covariances,
    measure,
    mixed_precision,
    operators,
    peak,
    prediction,
    report,
    run,
    steps,
    timing,
)
from bench.speed.problems import OPERATORS, Problem
from dcgp_cuda import backends, reference
from dcgp_cuda.errors import NotReplayable

pytestmark = pytest.mark.usefixtures("brief_novelty")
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
    suite = cases.full()
    default, cifar = (case.name.split(" = ") for case in suite.main_recipes)
    assert (default, cifar) == (["default on MNIST", "mnist"], ["cifar"])
    assert len(cases.distinct(suite.recipes * 2)) == len(suite.recipes)
    assert suite.main_recipes[1].settings.whiten


def test_products_are_counted_as_direct_ones():
    case = TINY.recipes[0].changed(layers="3:1,2:1", batch_size=1)
    first = 25 * (2 * 6 * 18 + 3 * (6 * 6 / 2 + 2 * 3 * 6))  # 25 patches of 18, M = 6 and R = 3
    assert case.products() == first + 16 * 3 * 6 * 12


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


def rounds_of(monkeypatch, seconds, beaten=measure._beaten):
    """Takes rounds on a clock that only the turns move. Each contender's seconds are a cycle."""
    order, clock = [], SimpleNamespace(now=0.0, sleep=lambda _: None)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(timing, "time", clock)

    def turn(name, cycle):
        order.append(name)
        clock.now += (passed := next(cycle))
        return passed

    turns = {name: partial(turn, name, itertools.cycle(each)) for name, each in seconds.items()}
    return timing.rounds(turns, beaten), order


def test_rounds_go_on_until_the_ratio_is_steady_or_the_time_is_up(monkeypatch):
    drifting, order = rounds_of(monkeypatch, {"fused": [0.1, 0.3], "unfold": [0.2, 0.6]})
    assert order == ["fused", "unfold", "unfold", "fused"] * 2 + ["fused", "unfold"]
    assert timing.ratio(drifting["unfold"], drifting["fused"]) == pytest.approx((2, 0))

    ours, noisy = rounds_of(monkeypatch, {"fused": [0.1], "unfold": [0.19, 0.21]})[0].values()
    assert timing.ratio(noisy, ours).spread <= 0.03 < timing.ratio(noisy[:-1], ours).spread

    ours, wild = rounds_of(monkeypatch, {"fused": [1], "unfold": [1, 3]})[0].values()
    assert sum(ours[:-1] + wild[:-1]) <= timing.MAX_SECONDS < sum(ours + wild)
    assert report._with_spread(timing.ratio(wild, ours)).endswith("*")


def test_the_spread_is_students_interval():
    seconds = [2.0, 2.2, 1.9, 2.4]
    interval = stats.ttest_1samp([math.log(each) for each in seconds], 0).confidence_interval()
    value, spread = timing.ratio(seconds, [1] * 6)
    assert [value / (1 + spread), value * (1 + spread)] == pytest.approx([*map(math.exp, interval)])


def test_a_baseline_drops_out_only_behind_one_of_like_precision(monkeypatch):
    seconds = {"fused": 1, "unfold": 6, "conv2d": 4, "unfold in TF32": 3, "conv2d in TF32": 2}
    times, _ = rounds_of(monkeypatch, {name: [each / 100] for name, each in seconds.items()})
    assert [len(each) for each in times.values()] == [5, 2, 5, 2, 5]
    results = {name: {"seconds": each} for name, each in times.items()}
    rows = report._race_rows({"name": "a", "batch": 1, "results": results})
    assert [row["Speed-up"] for row in rows] == ["**4.00×** ±0%", "**2.00×** ±0%"]


@pytest.fixture
def one_round():
    with timing.one_round():
        yield


def test_a_rough_baseline_is_left_out_but_our_rough_step_is_an_error(one_round, capsys):
    def race(name):
        outcomes = {"fused": 1.0, "conv2d": 1.0, "unfold in TF32": 1.09, name: 1.11}
        contenders = {
            name: measure.Contender(
                list, partial(dict.fromkeys, measure._MIXED_KEYS, torch.tensor(v))
            )
            for name, v in outcomes.items()
        }
        return measure.race(contenders, CPU)

    assert [*race("conv2d in TF32")] == ["fused", "conv2d", "unfold in TF32"]
    assert "Skipped a baseline: conv2d in TF32 is wrong" in capsys.readouterr().out
    with pytest.raises(AssertionError, match="fused in bfloat16 is wrong"):
        race("fused in bfloat16")


@pytest.mark.parametrize("name", baselines.FORMS)
def test_a_baseline_in_bfloat16_takes_the_products_of_autocast(name):
    x, z, q_mu, q_sqrt, *kernel = Problem("conditional").inputs(torch.float32).values()
    plain, rounded = baselines.Form(name), baselines.Form(f"{name} in bfloat16")
    k = rounded.correlations(x, z, kernel[0], (1, 1), (0, 0))
    exact = plain.correlations(x, z, kernel[0], (1, 1), (0, 0))
    assert 1e-4 < (k - exact).abs().max() < 0.02
    with torch.autocast("cpu", torch.bfloat16):
        expected = plain.moments(k, q_mu, q_sqrt, kernel[1])
    torch.testing.assert_close(
        rounded.moments(k, q_mu, q_sqrt, kernel[1]), expected, rtol=0, atol=0
    )
    assert rounded.linear(k, q_mu).equal(plain.linear(k, q_mu))  # which the whitening takes


def test_tf32_is_on_for_a_baselines_whole_step_and_for_no_longer():
    seen = set()

    class Watched(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "convolution" in (name := func.overloadpacket.__name__):
                seen.add((name, *flags()))
            return func(*args, **kwargs or {})

    def flags():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    before, entry = flags(), steps.entrants(TINY.recipes[0], CPU)
    for precision, on in {"": False, " in TF32": True}.items():
        contender = entry(f"conv2d{precision}")
        seen.clear()
        with Watched():
            contender.run()
        assert seen == {("convolution", on, on), ("convolution_backward", on, on)}
        assert flags() == before


def test_a_precision_that_learns_less_gives_way_to_one_that_rounds_less(monkeypatch, capsys):
    def that_learn():
        return mixed_precision.that_learn(case, ["conv2d"], TINY.trial_steps, CPU)

    case = TINY.recipes[0].changed(batch_size=32, flip=False, shift=0)
    moments = baselines.Form.moments
    assert that_learn() == ["fused in bfloat16", "conv2d in bfloat16"]

    def with_much_noise(form, *arguments):
        mean, var = moments(form, *arguments)
        return mean, var + 100 if form.precision.bfloat16_moments else var

    monkeypatch.setattr(baselines.Form, "moments", with_much_noise)
    assert that_learn() == ["fused in bfloat16", "conv2d in bfloat16 distances"]
    assert "Skipped conv2d in bfloat16 for tiny: it gains" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("section", "forms"), [(operators.speed, baselines.FORMS), (steps.recipes, ["all conv2d"])]
)
def test_on_a_gpu_every_contender_is_graphed(gpu, one_round, monkeypatch, section, forms):
    monkeypatch.setattr(steps, "FORMS", forms)
    results = next(section(TINY, gpu))["results"]
    assert {f"{name} graph" for name in ("fused", *forms)} <= results.keys()
    assert results["fused graph"]["mb"] >= results["fused"]["mb"] / 2 > 0


def test_on_a_gpu_mixed_precision_is_tried_compiled_and_graphed(gpu, one_round, monkeypatch):
    """Inductor cannot compile for the stand-in, so there `compiled` leaves a function as it is."""
    monkeypatch.setattr(steps, "FORMS", ["conv2d"])
    monkeypatch.setattr("bench.speed.baseline_step.compiled", lambda function: function)
    monkeypatch.setattr(mixed_precision, "_SCORED_BATCHES", 1)
    case = TINY.paper[0].changed(normalise=True, batch_size=16, learning_rate=0.05)
    record = steps.timed(case, replace(TINY, trial_steps=1, mixed=None, compiles="all"), gpu)
    names = {name.removesuffix(" graph") for name in record["results"] if name.endswith("graph")}
    assert names > {"fused in bfloat16", "conv2d in TF32", "conv2d in bfloat16 and TF32"}
    assert {measure.is_mixed(name) for name in names if "compiled" in name} == {False, True}
    assert ["mixed" in row["Case"] for row in report._race_rows(record)] == [False, True]


def test_a_failed_capture_leaves_the_eager_tables(
    machine, one_round, monkeypatch, tmp_path, capsys
):
    def refuse(work, device):
        raise NotReplayable("it waits")

    monkeypatch.setattr(measure.cuda_graph, "record", refuse)
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    monkeypatch.setattr(steps, "FORMS", ["conv2d"])
    run.run(["paper"], TINY, torch.device("cuda:0"), tmp_path / "steps.json")
    tables, output = (tmp_path / "steps.md").read_text(), capsys.readouterr().out
    assert "| tiny paper | 4 |" in tables
    assert "graph" not in tables
    assert "No graph for fused" in output
    assert "needs matplotlib" in output


def test_runs_merge_and_fill_the_pages_with_one_figure_for_a_step(one_round, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in "docs", "bench/results":
        Path(folder).mkdir(parents=True)
    page = Path(shutil.copy(Path(__file__).parents[2] / "docs/speed.md", "docs"))
    Path("README.md").write_text("<!-- speed -->\n<!-- end -->\n<!-- other -->\nkept\n<!-- end -->")
    markdown.publish(page, {"joint": "an older table"})
    # The runs are forked, which spares each the seconds that it takes to import torch.
    monkeypatch.setattr(busy, "_SPAWN", multiprocessing.get_context("fork"))
    first, *others = run.SECTIONS
    for names in [first], [*others, "workspace"]:
        run.run(names, TINY, CPU, Path("reports/speed.json"))
    monkeypatch.setattr(sys, "argv", ["report"])
    report.main()

    places = dict(re.findall(r"<!-- (\w+) -->\n(.*?)\n<!-- end", page.read_text(), re.S))
    assert all(places[name].count("\n| ") >= 2 for name in (*run.SECTIONS, "peak"))
    assert places["joint"] == "Not measured."
    assert "The ONNX file takes" in places["prediction"]
    assert imread("docs/speed.png").std() > 0.02
    readme = Path("README.md").read_text()
    assert readme.endswith("kept\n<!-- end -->")
    for name in "recipes", "paper", "prediction":
        for line in places[name].splitlines()[2:]:
            case, batch, ms, _, _, gain, *_ = line[2:].split(" | ")
            assert f": {case} | {batch} | {ms} | {gain} |" in readme
    assert json.loads(report.KEPT.read_text()).keys() == {"machine", "workspace", *run.SECTIONS}


def test_a_user_can_time_their_own_layers(one_round, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(report, "find_spec", lambda name: None)
    monkeypatch.setattr(run, "_fair_settings", lambda: None)

    def main(layers):
        options = f"--layers {layers} --image 2x6x9 --inducing 5 --batch-size 3 --device cpu --out"
        arguments = *options.split(), str(tmp_path / "own.json"), "--no-mixed"
        monkeypatch.setattr(sys, "argv", ["run", *arguments])
        run.main()

    main("3:1,2:1")
    assert "| 3:1,2:1 on 2×6×9 | 3 |" in (tmp_path / "own.md").read_text()
    with pytest.raises(SystemExit):
        main("7:1")
    assert "shrink the image to nothing" in capsys.readouterr().err


def test_a_prediction_without_its_novelty_features_is_never_timed(one_round, monkeypatch):
    outline = baseline_prediction.outline
    monkeypatch.setattr(prediction, "find_spec", lambda name: None)  # which spares an export
    monkeypatch.setattr(baseline_prediction, "outline", lambda x: outline(x.flip(2)))
    with pytest.raises(AssertionError, match="unfold is wrong"):
        next(prediction.prediction(TINY, CPU))


def test_the_peaks_loop_must_do_all_of_its_operations(monkeypatch):
    (loop := peak.loop(backends.current(CPU))).run()
    function = loop.function
    monkeypatch.setattr(loop, "function", lambda rounds, *rest: function(rounds - 1, *rest))
    with pytest.raises(AssertionError, match="the peak's loop did"):
        loop.run()


def test_the_joint_covariance_is_checked_before_it_is_timed(one_round, monkeypatch):
    assert next(covariances.joint(TINY, CPU))["name"] == "tiny, with 9 patches"
    monkeypatch.setattr(covariances, "correlation", lambda a, b: torch.cdist(a, b).neg().exp())
    with pytest.raises(AssertionError, match="its covariance is off"):
        next(covariances.joint(TINY, CPU))


@pytest.mark.parametrize("change", [{"kernel": "matern32"}, {"ard": True}])
def test_the_baselines_refuse_a_kernel_that_they_lack(change):
    with pytest.raises(ValueError, match="only the RBF kernel with one lengthscale"):
        steps.entrants(TINY.recipes[0].changed(**change), CPU)("unfold")
