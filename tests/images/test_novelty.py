"""A model says what it does not know."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch

from dcgp_cuda import load, train
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.models import metrics
from tests.helpers import small, stripes

SHAPE = 1, 12, 12
KNOWN, TRUTH = stripes(600, 3, SHAPE, seed=1)
RANDOM = np.random.default_rng(0)
GARBAGE = {
    "noise": RANDOM.integers(0, 256, (50, *SHAPE)),
    "flat": np.zeros((50, *SHAPE)) + np.linspace(0, 255, 50)[:, None, None, None],
    "specks": 255 * (RANDOM.random((50, *SHAPE)) < 0.05),
    "blocks": RANDOM.integers(0, 256, (50, 1, 2, 2)).repeat(6, 2).repeat(6, 3),
    "a chequerboard": 255 * (np.indices((50, *SHAPE)).sum(0) % 2),
}
FORMAT_1 = Path(__file__).parents[1] / "stored" / "v1"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(stripes(300, 3, SHAPE), folder, small(steps=80, validation=None), device="cpu")
    return folder


@pytest.fixture(scope="module")
def classifier(run):
    return load(run, "cpu")


@pytest.mark.parametrize("kind", GARBAGE)
def test_garbage_is_flagged_and_gets_even_probabilities(classifier, kind):
    known, found = classifier.predict(KNOWN), classifier.predict(GARBAGE[kind].astype("u1"))
    assert metrics.auroc(known.novelty, found.novelty) > 0.99
    assert found.unfamiliar.all()
    assert found.probs.max() < 0.6
    assert (found.mutual_information > 0.8 * found.entropy).all()


def test_real_images_are_seldom_flagged_and_no_label_changes(run, classifier):
    images = np.concatenate([KNOWN, GARBAGE["noise"].astype("u1")])
    without = load(run, "cpu")
    without.model.novelty = None
    found, plain = classifier.predict(images), without.predict_quietly([images])
    assert found.unfamiliar[: len(KNOWN)].float().mean() < 0.02
    assert torch.equal(found.probs.float().argmax(1), plain.probs.argmax(1))
    torch.testing.assert_close(found.probs[~found.unfamiliar], plain.probs[~found.unfamiliar])
    nll = [metrics.losses(each.probs[: len(KNOWN)], torch.tensor(TRUTH)) for each in (found, plain)]
    assert (nll[0] - nll[1]).mean() < 0.01


@pytest.mark.parametrize(
    "change", [lambda x: (x / 255 - 0.1307) / 0.3081, lambda x: x / 16, lambda x: x * 1e30]
)
def test_another_scale_is_refused_or_flagged(classifier, change):
    try:
        found = classifier.predict(change(KNOWN[:30]))
    except InputError:
        return
    assert found.unfamiliar.all()
    assert found.probs.max() < 0.6


@pytest.mark.parametrize("changes", [{"flip": True}, {"layers": "3:1"}, {"kl_weight": 1}], ids=str)
def test_the_score_depends_on_neither_the_batch_nor_the_draws(tmp_path, device, changes):
    classifier = train(stripes(shape=SHAPE), tmp_path, small(**changes), device=device)
    expected = classifier.predict(KNOWN[:9]).novelty
    alone = torch.cat([classifier.predict(image).novelty for image in KNOWN[:9]])
    for found in alone, *(classifier.predict(KNOWN[:9], samples).novelty for samples in (1, 11)):
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
    assert classifier.predict(GARBAGE["flat"].astype("u1")).unfamiliar.all()


def test_the_map_shows_where(classifier):
    images = KNOWN[:20].copy()
    images[:, :, 8:, :4] = GARBAGE["a chequerboard"][:20, :, :4, :4]
    maps = classifier.novelty_map(images)
    assert maps.shape == (20, 12, 12)
    assert 0 <= maps.min() < maps.max() <= 1
    rows, columns = np.unravel_index(maps.flatten(1).argmax(1).numpy(), (12, 12))
    assert ((rows >= 8) & (columns < 4)).all()


def test_the_commands_count_what_was_flagged(run, dcgp, tmp_path):
    np.savez(tmp_path / "d.npz", x_test=KNOWN[:40], y_test=TRUTH[:40])
    np.save(tmp_path / "noise.npy", GARBAGE["noise"].astype("u1"))
    arguments = "evaluate", run, tmp_path / "d.npz", "--ood", tmp_path / "noise.npy"
    scores = json.loads(dcgp(*arguments, "--json"))
    assert (scores["auroc"], scores["ood_unfamiliar"], scores["ood_count"]) == (1, 50, 50)
    assert f"Flagged as unfamiliar: {scores['unfamiliar']} of 40" in dcgp(*arguments)
    with pytest.warns(Notice, match="Flagged 50 of 50"):
        load(run).tabulate([str(tmp_path / "noise.npy")])
    rows = csv.DictReader(dcgp("predict", run, tmp_path / "noise.npy").splitlines())
    assert {row["unfamiliar"] for row in rows} == {"1"}


def test_a_model_of_format_1_says_that_it_has_no_score(dcgp, tmp_path):
    x = np.load(FORMAT_1 / "expected.npz")["x"]
    with pytest.warns(Notice, match="no novelty score"):
        prediction = load(FORMAT_1).predict(x)
    assert prediction.novelty is prediction.unfamiliar is None
    np.save(tmp_path / "x.npy", x)
    rows = csv.DictReader(dcgp("predict", FORMAT_1, tmp_path / "x.npy").splitlines())
    assert {row["novelty"] + row["unfamiliar"] for row in rows} == {""}
