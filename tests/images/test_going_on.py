"""A run that starts from a trained model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from dcgp_cuda import Settings, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError
from tests.helpers import assert_same, small, stripes
from tests.images.test_tasks import SETTINGS, measured

pytestmark = pytest.mark.usefixtures("brief_novelty")
NAMES = np.array(["d", "c", "b", "a"])
STILL = Settings(steps=1, learning_rate=1e-12)


def named(classes, count=120, seed=0):
    images, labels = stripes(count, 4, seed=seed)
    rows = np.isin(NAMES[labels], [*classes])
    return Images.of(images[rows], NAMES[labels[rows]])


@pytest.fixture(scope="module")
def first():
    return train(named("bcd"), settings=small(steps=60, layers="3:1,3:1"), device="cpu")


def test_the_classes_that_remain_keep_their_outputs_and_a_new_one_is_learnt(first):
    before = {name: tensor.clone() for name, tensor in first.state_dict().items()}
    second = train(named("acd", seed=1), settings=STILL, start_from=first, device="cpu")
    assert second.classes == ["a", "c", "d"]
    old, new = (dict(each.named_parameters()) for each in (first, second))
    for name in old:
        rows = slice(1, None) if "output" in name and "q_" in name else ...
        torch.testing.assert_close(new[name][rows], old[name][rows], rtol=0, atol=1e-7)
    assert second.model.output.q_mu[0].abs().max() < 1e-7
    third = train(named("abcd", seed=1), settings=Settings(steps=40), start_from=first)
    assert third.scores(named("abcd", seed=2))["accuracy"] == 1
    assert_same(first.state_dict(), before)


def test_targets_are_kept_by_name_with_their_units():
    first = train(measured(60), settings=SETTINGS.updated(steps=10), device="cpu")
    images, values = measured(60, seed=1)
    values = values.assign(area=values["mass"] ** 2)[["area", "time"]]
    second = train((images, values), settings=STILL, start_from=first, device="cpu")
    assert second.targets == ["area", "time"]
    assert second.task.centre[1] == first.task.centre[1]
    assert second.task.scale[1] == first.task.scale[1]
    assert second.task.centre[0] == pytest.approx(values["area"].mean(), rel=0.2)
    torch.testing.assert_close(second.model.output.q_mu[2:], first.model.output.q_mu[2:])


def test_another_kind_of_target_keeps_all_but_the_outputs(first):
    second = train(measured(40), settings=STILL, start_from=first, device="cpu")
    assert second.architecture.likelihood == "gaussian"
    torch.testing.assert_close(second.model.output.z, first.model.output.z)
    assert second.model.output.q_mu.abs().max() < 1e-7


def test_what_cannot_change_is_refused(first):
    for data, settings, cause in [
        (named("ab"), Settings().updated(layers="3:1"), "layers = '3:1': it has '3:1,3:1'"),
        (named("ab"), Settings(whiten=True), "whiten = True"),
        (Images.of(*stripes(shape=(1, 9, 9))), STILL, r"takes \(C, H, W\) = \(1, 8, 8\)"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(data, settings=settings, start_from=first)
    with pytest.raises(InputError, match="not both"):
        train(named("ab"), start_from=first, grow_from=first)


def test_images_stay_in_their_splits_when_more_are_added(dcgp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = stripes(200, 4)
    np.savez("few.npz", x=images[:160][labels[:160] < 3], y=labels[:160][labels[:160] < 3])
    np.savez("more.npz", x=images[::-1], y=labels[::-1])
    dcgp("train", "few.npz", "--out", "a", "--steps", 2, "--layers", "3:1,3:1", "--inducing", 4)
    dcgp("train", "more.npz", "--out", "b", "--steps", 2, "--start-from", "a")
    assert "It keeps 0, 1, 2; adds 3" in dcgp.stderr
    seen = [load(run, "cpu").input_spec.seen for run in "ab"]
    old, new = ((each.trained, each.validated, each.tested) for each in seen)
    assert all({*before} < {*after} for before, after in zip(old, new, strict=True))
    assert sum(map(len, new)) == 200
    assert json.loads(dcgp("evaluate", "b", "more.npz", "--json"))["count"] == len(new[2]) == 40
    dcgp("train", "more.npz", "--out", "b", "--steps", 4, "--resume")
    assert json.loads(Path("b/metrics.jsonl").read_text().split("\n")[-2])["step"] == 4


@pytest.mark.parametrize("option", ["--start-from", "--grow-from"])
def test_a_run_resumes_after_the_model_that_it_began_from_has_moved(first, dcgp, tmp_path, option):
    first.save(earlier := tmp_path / "first.safetensors")
    data = named("abcd", seed=1)
    np.savez(tmp_path / "data.npz", x=data.images, y=data.labels)
    command = "train", tmp_path / "data.npz", "--out", tmp_path / "run", option, earlier
    dcgp(*command, "--steps", 2, "--layers", "3:1,3:1", "--inducing", 12, "--channels", 3)
    earlier.unlink()
    assert "Resuming at step 2" in dcgp(*command, "--steps", 4, "--resume")
