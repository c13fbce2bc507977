"""A model says what it does not know."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from dcgp_cuda import data, load, train
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.images import metrics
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
FORMAT_1, FORMAT_2 = (Path(__file__).parents[1] / "stored" / name for name in ("v1", "v2"))
HARMLESS = {
    "brightness": lambda x: x + 20,
    "contrast": lambda x: 128 + 0.7 * (x - 128),
    "gamma": lambda x: 255 * (x / 255) ** 0.7,
    "blur": lambda x: gaussian_filter(x, (0, 0, 0.6, 0.6)),
    "noise": lambda x: x + np.random.default_rng(0).normal(0, 15, x.shape),
}


def as_bytes(images):
    return images.round().clip(0, 255).astype(np.uint8)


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
    known, garbage = classifier.predict(KNOWN), classifier.predict(GARBAGE[kind].astype("u1"))
    assert metrics.auroc(known.novelty, garbage.novelty) > 0.99
    assert garbage.unfamiliar.all()
    assert garbage.probs.max() < 0.6
    assert (garbage.mutual_information / garbage.entropy).median() > 0.8
    own = classifier.predict(GARBAGE[kind].astype("u1"), novelty=False)
    noise = garbage.trust * (own.entropy - own.mutual_information)
    torch.testing.assert_close(
        garbage.mutual_information, garbage.entropy - noise, atol=0.01, rtol=0
    )


def test_real_images_are_seldom_flagged_and_keep_their_probabilities(classifier):
    scored, plain = (classifier.predict(KNOWN, novelty=each) for each in (True, False))
    assert scored.unfamiliar.float().mean() < 0.02
    assert torch.equal(scored.probs.argmax(1), plain.probs.argmax(1))
    assert torch.equal(scored.probs[~scored.unfamiliar], plain.probs[~scored.unfamiliar])
    assert plain.novelty is plain.unfamiliar is plain.trust is None


def cost_of_distrust(model, images, labels):
    """What the score adds to the loss of each image, or of each of its labels."""
    test = data.Images.of(images, labels)
    scored, plain = (
        model.task.scores(model.predict(test, novelty=each), test) for each in (True, False)
    )
    if "nll" in plain:
        return scored["nll"] - plain["nll"]
    return plain["log_density"] - scored["log_density"]


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_costs_no_probability(classifier, change):
    assert cost_of_distrust(classifier, as_bytes(HARMLESS[change](KNOWN * 1.0)), TRUTH) < 0.05


@pytest.mark.parametrize("shape", [SHAPE, (1, 1, 48)], ids=["images", "signals"])
@pytest.mark.parametrize("likelihood", ["softmax", "robust-max", "bernoulli", "gaussian"])
def test_brighter_images_are_flagged_but_only_garbage_is_distrusted(likelihood, shape):
    def labelled(count, seed):
        x, y = stripes(count, 2, shape, seed)
        noisy = y + np.random.default_rng(seed).normal(0, 0.1, count)
        return x, {"bernoulli": np.eye(2)[y], "gaussian": noisy}.get(likelihood, y)

    x, y = labelled(200, 1)
    brighter = as_bytes(x + 22.0)
    # The cost comes from a handful of images, and varies tenfold with the seed.
    settings = small(steps=100, validation=0.2, likelihood=likelihood)
    models = [
        train(labelled(200, 0), settings=settings.updated(seed=seed), device="cpu")
        for seed in range(3 if likelihood in ("bernoulli", "gaussian") else 1)
    ]
    assert models[0].predict(brighter).unfamiliar.float().mean() > 0.5
    assert np.mean([cost_of_distrust(model, brighter, y) for model in models]) < 0.05
    specks = as_bytes(255.0 * (np.random.default_rng(0).random(x.shape) < 0.2))
    assert models[0].predict(specks).trust.mean() < 0.1


@pytest.mark.parametrize("count", [20, 600])
def test_without_held_out_images_few_real_ones_are_flagged(count):
    digits = data.training_part("digits")
    rows = np.random.default_rng(0).permutation(len(digits))
    settings = small(steps=100, inducing=24, channels=8)
    model = train(digits[rows[:count]], settings=settings, device="cpu")
    flagged = model.predict(digits[rows[600:]]).unfamiliar.float().mean()
    assert (0.001 if count > 100 else 0) <= flagged < 0.03
    assert model.predict(np.random.default_rng(0).uniform(0, 16, (50, 8, 8))).unfamiliar.all()


@pytest.fixture(scope="module", params=["softmax", "bernoulli"], ids=["a class", "a label"])
def rare(request):
    """A model of 1,000 images, ten of which have their stripes the other way."""
    x, y = stripes(2000, 2, SHAPE)
    rows = np.r_[np.flatnonzero(y == 0)[:990], np.flatnonzero(y == 1)[:10]]
    labels = y[rows] if request.param == "softmax" else np.eye(2)[y[rows]]
    settings = small(steps=150, likelihood=request.param)
    return train((x[rows], labels), settings=settings, device="cpu")


def test_what_is_rare_is_not_flagged_for_that(rare):
    x, y = stripes(1000, 2, SHAPE, seed=1)
    prediction = rare.predict(x)
    assert prediction.probs[y == 1, 1].median() > 0.1
    for each in 0, 1:
        assert prediction.unfamiliar[y == each].float().mean() < 0.05


def test_a_distrusted_image_gets_the_base_rate(rare):
    probs = rare.predict(GARBAGE["a chequerboard"].astype("u1")).probs[:, 1]
    assert 0.009 < probs.min() <= probs.max() < 0.02


def test_the_limits_can_be_changed_and_are_saved(run, tmp_path):
    model, noise = load(run, "cpu"), GARBAGE["noise"].astype("u1")
    brighter = as_bytes(KNOWN + 20.0)
    model.distrust_limit = 0
    assert cost_of_distrust(model, brighter, TRUTH) > 0.2

    model.distrust_limit = math.inf
    model.novelty_limit = float(model.predict(KNOWN).novelty.median())
    model.save(tmp_path / "model.safetensors")
    model = load(tmp_path, "cpu")
    assert model.predict(KNOWN).unfamiliar.float().mean() == pytest.approx(0.5, abs=0.01)
    assert model.predict(noise).unfamiliar.all()
    assert torch.equal(model.predict(noise).probs, model.predict(noise, novelty=False).probs)
    with pytest.raises(InputError, match="novelty_limit must be at least 0; found nan"):
        model.novelty_limit = math.nan


def test_an_exported_model_has_the_changed_limit(run, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from dcgp_cuda.export import save_onnx

    model, images = load(run, "cpu"), as_bytes(KNOWN[:20] + 15.0)
    trusting = model.predict(images).probs
    model.distrust_limit = 0
    save_onnx(model, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (probs,) = session.run(["probs"], {"images": images.astype(np.float32)})
    np.testing.assert_allclose(probs, model.predict(images).probs, atol=1e-3)
    assert abs(probs - trusting.numpy()).max() > 0.1


def test_trust_can_be_differentiated(classifier):
    mixtures = np.linspace(0, 1, 50)[:, None, None, None]
    x = torch.tensor((1 - mixtures) * KNOWN[:1] + mixtures * GARBAGE["specks"][:1]).float()
    trust = classifier.predict(x.requires_grad_()).trust
    trust.sum().backward()
    assert (partly := (trust > 0.01) & (trust < 1)).any()
    assert x.grad.isfinite().all()
    assert x.grad[partly].flatten(1).any(1).all()


@pytest.mark.parametrize("change", [lambda x: (x / 255 - 0.1307) / 0.3081, lambda x: x * 1e30])
def test_pixels_that_are_plainly_on_another_scale_are_refused(classifier, change):
    with pytest.raises(InputError, match="Put them on that scale"):
        classifier.predict(change(KNOWN[:30]))


def test_bytes_that_are_far_too_dark_are_flagged(classifier):
    prediction = classifier.predict(KNOWN[:30] // 16)
    assert prediction.unfamiliar.all()
    assert prediction.probs.max() < 0.6


@pytest.mark.parametrize("changes", [{"flip": True}, {"layers": "3:1"}, {"kl_weight": 1}], ids=str)
def test_the_score_depends_on_neither_the_batch_nor_the_samples(tmp_path, device, changes):
    classifier = train(stripes(shape=SHAPE), tmp_path, small(**changes), device=device)
    expected = classifier.predict(KNOWN[:9]).novelty
    alone = torch.cat([classifier.predict(image).novelty for image in KNOWN[:9]])
    for scores in alone, *(classifier.predict(KNOWN[:9], samples).novelty for samples in (1, 11)):
        torch.testing.assert_close(scores, expected, rtol=1e-2, atol=1e-2)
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


def test_a_model_of_format_2_distrusts_only_what_lies_far_past_its_limit():
    model, x = load(FORMAT_2), np.load(FORMAT_2 / "expected.npz")["x"]
    specks = 255 * (np.random.default_rng(0).random(x.shape) < 0.2)
    images = np.concatenate([as_bytes(x + mix * (specks - x)) for mix in np.linspace(0, 1, 11)])
    prediction = model.predict(images)
    assert (prediction.unfamiliar & (prediction.trust == 1)).any()
    expected = (model.novelty_limit + 3 - prediction.novelty).exp().clamp(1e-3, 1)
    torch.testing.assert_close(prediction.trust, expected, rtol=1e-4, atol=0)
    assert prediction.trust.min() < 0.1
