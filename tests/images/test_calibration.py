"""Probabilities and intervals bear no marks of how the model was trained."""

import warnings

import numpy as np
import pytest
import torch

from dcgp_cuda import Settings, data, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.images.calibration import ProbabilityCalibration
from tests.helpers import small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")


def bright(count, seed=0):
    """Images, and their brightness a ~ N(0, 1)."""
    random = np.random.default_rng(seed)
    a = random.normal(size=count).clip(-2.5, 2.5)
    return (a[:, None, None] + 0.2 * random.normal(size=(count, 6, 6))).astype(np.float32), a


def test_the_floor_undoes_smoothing_and_keeps_the_order():
    truth = torch.linspace(0, 1, 101).double()
    calibration = ProbabilityCalibration((2,))
    calibration.floor.fill_(0.05)
    smoothed = torch.cat([torch.tensor([0, 0.01, 0.03]), 0.9 * truth + 0.05])
    undone = calibration(torch.stack([1 - smoothed, smoothed], 1))[:, 1]
    assert (undone.diff() > 0).all()
    torch.testing.assert_close(undone[3:], truth, rtol=0, atol=0.006)


def test_a_rare_class_keeps_its_rate_with_nothing_held_out():
    def with_few_of_class_1(count, seed):
        images, labels = stripes(count, 2, seed=seed)
        rows = (labels == 0) | (np.arange(count) % 100 == 1)  # 2%
        return images[rows], labels[rows]

    model = train(with_few_of_class_1(1000, 0), settings=small(steps=120, batch_size=32))
    images, labels = with_few_of_class_1(2000, 1)
    assert model.raw_prediction(Images.of(images)).probs[:, 1].mean() > 0.04
    probs = model.predict(images, novelty=False).probs[:, 1]
    assert probs.mean() == pytest.approx(labels.mean(), rel=0.3)
    assert probs[labels == 1].median() > 0.5


def test_labels_unrelated_to_the_pixels_end_at_their_base_rate_with_a_notice():
    random = np.random.default_rng(0)
    images, labels = random.integers(0, 256, (3000, 6, 6), np.uint8), random.random(3000) < 0.05
    with pytest.warns(Notice, match="no better than a constant"):
        model = train((images[:1500], labels[:1500]), settings=small(steps=60, validation=0.5))
    rate = labels.mean()
    constant = -(rate * np.log(rate) + (1 - rate) * np.log(1 - rate))
    assert model.scores(Images.of(images[1500:], labels[1500:]))["nll"] < 1.1 * constant


def test_a_model_that_has_learnt_gets_no_such_notice():
    with warnings.catch_warnings(action="error", category=Notice):
        model = train(stripes(120), settings=small(steps=40, validation=0.25))
    assert model.task.calibration.temperature < 1


def test_intervals_that_nothing_calibrated_say_so():
    with pytest.warns(Notice, match="intervals are not calibrated"):
        train(bright(20), settings=small())


def test_a_skewed_target_is_as_good_as_its_logarithm(tmp_path):
    (images, a), (new_images, new_a) = bright(300), bright(300, seed=1)
    settings = small(steps=60, validation=0.3)
    with pytest.warns(Notice, match="its logarithm is modelled"):
        train((images, np.exp(2 * a)), tmp_path, settings)
    model, of_logs = load(tmp_path), train((images, 2 * a), settings=settings)
    ours, logs = (each.predict(new_images, novelty=False) for each in (model, of_logs))
    torch.testing.assert_close(ours.mean, (logs.mean + logs.variance / 2).exp(), rtol=0.02, atol=0)
    torch.testing.assert_close(ours.interval[0], logs.interval[0].exp(), rtol=0.02, atol=0)
    scores = model.scores(Images.of(new_images, np.exp(2 * new_a)))
    in_logs = of_logs.scores(Images.of(new_images, 2 * new_a))
    assert scores["log_density"] == pytest.approx(
        in_logs["log_density"] - 2 * new_a.mean(), abs=0.02
    )
    assert scores["coverage"] == pytest.approx(in_logs["coverage"], abs=0.01)


def test_logarithms_can_be_refused_and_need_positive_targets():
    images, a = bright(40)
    assert not train((images, np.exp(2 * a)), settings=small(log_targets=False)).task.is_log.any()
    with pytest.raises(InputError, match="has no logarithm"):
        train((images, a), settings=small(log_targets=True))


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
def test_unknown_labels_are_left_out_of_the_loss_and_the_scores(likelihood):
    images, a = bright(200)
    full = np.column_stack([a > 0, a < 0.5] if likelihood == "bernoulli" else [a, -a]).astype(float)
    partial = full.copy()
    partial[a > 0.8, 1] = partial[::3, 0] = np.nan
    partial[np.isnan(partial).all(1), 0] = full[np.isnan(partial).all(1), 0]
    model = train((images, partial), settings=small(steps=80, validation=0.2))
    assert model.architecture.likelihood == likelihood
    scores = model.scores(Images.of(images, partial))
    if likelihood == "bernoulli":
        assert scores["accuracy"] > 0.9
        assert scores["per_class"]["0"]["count"] == np.nansum(partial[:, 0])
    else:
        errors = model.predict(images).mean.numpy() - partial
        np.testing.assert_allclose(scores["rmse"], np.sqrt(np.nanmean(errors**2, 0)))
        assert max(scores["rmse"]) < 0.4


def test_a_continued_model_follows_targets_that_have_moved():
    (images, a), (new_images, new_a) = bright(200), bright(200, seed=1)
    first = train((images, 8 + 3 * a), settings=small(steps=60))
    second = train((new_images, 50 + 15 * new_a), settings=Settings(steps=20), start_from=first)
    scratch = train((new_images, 50 + 15 * new_a), settings=small(steps=20))
    test = Images.of(images, 50 + 15 * a)
    assert second.scores(test)["rmse"] < min(5, scratch.scores(test)["rmse"])


def test_ten_new_images_do_not_wipe_out_a_trained_model():
    digits = data.training_part("digits")
    first = train(digits[:1000], settings=Settings(steps=80, batch_size=32))
    few, settings = digits[1000:1010], Settings(steps=40)
    with pytest.warns(Notice, match=r"drops 0, 2, 5, 8\. It learns only from the images given"):
        second = train(few, settings=settings, start_from=first)
    test = digits[1100 + np.flatnonzero(np.isin(digits.labels[1100:], few.labels))]
    scratch = train(few, settings=settings).scores(test)["accuracy"]
    assert second.scores(test)["accuracy"] > max(0.9, scratch)
