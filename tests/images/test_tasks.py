"""Continuous targets and several labels, from the user's arrays to predictions in their terms."""

import numpy as np
import pandas
import pytest
import torch
from scipy import stats

from dcgp_cuda import Bernoulli, Estimate, Heteroscedastic, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError
from dcgp_cuda.images.tasks import MultiLabel, Regression
from tests.helpers import assert_same, small, stripes


def bars(count, seed=0):
    """Images with a bright row and a bright column, and (N, 2): how bright each is, from 0 to 1."""
    random = np.random.default_rng(seed)
    levels, images = random.random((count, 2)), random.normal(30, 5, (count, 8, 8))
    images[:, 2] += 100 * levels[:, :1]
    images[:, :, 5] += 100 * levels[:, 1:]
    return images.clip(0, 255).astype(np.uint8), levels


def measured(count, seed=0):
    images, levels = bars(count, seed)
    return images, pandas.DataFrame(levels * [0.01, 500] + [0, 1e9], columns=["mass", "time"])


def tagged(count, seed=0):
    images, levels = bars(4 * count, seed)
    clear = np.flatnonzero((abs(levels - 0.5) > 0.2).all(1))[:count]
    return images[clear], pandas.DataFrame(levels[clear] > 0.5, columns=["row", "column"])


SETTINGS = small(steps=150, batch_size=32, channels=6, layers="3:1:max2,3:1", validation=0.25)


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    train(measured(400), folder := tmp_path_factory.mktemp("run"), SETTINGS, device="cpu")
    return load(folder, "cpu")


def test_fractions_are_regressed_in_the_users_units_with_honest_intervals(regression):
    images, truth = measured(500, seed=1)
    scores = regression.scores(Images.of(images, truth[["time", "mass"]]))
    mean, variance = found = regression.predict(images)
    errors = truth.to_numpy() - mean.numpy()
    assert regression.targets == ["mass", "time"]
    assert (errors.std(0) < 0.3 * truth.std()).all()
    assert scores["rmse"] == pytest.approx((errors**2).mean(0) ** 0.5, rel=1e-4)
    densities = stats.norm.logpdf(errors, 0, variance.sqrt())
    assert scores["log_density"] == pytest.approx(densities.sum(1).mean(), rel=1e-4)
    np.testing.assert_allclose(found.interval, stats.norm.interval(0.95, mean, found.sd))
    assert 0.9 < scores["coverage"] < 0.99


def test_an_unfamiliar_image_gets_a_wide_interval(regression):
    found = regression.predict(np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8))
    assert found.unfamiliar.all()
    assert (found.sd > 0.9 * torch.tensor(measured(400)[1].std().to_numpy())).all()


def test_several_labels_are_learnt_each_by_itself():
    model = train(tagged(200), settings=SETTINGS, device="cpu")
    images, truth = tagged(200, seed=1)
    scores, probs = model.scores(Images.of(images, truth)), model.predict(images).probs.numpy()
    assert model.classes == ["row", "column"]
    assert scores["accuracy"] == ((probs > 0.5) == truth).all(axis=1).mean() > 0.95
    assert scores["nll"] == pytest.approx(-stats.bernoulli.logpmf(truth, probs).mean())
    assert scores["per_class"]["row"]["count"] == truth["row"].sum()
    single = (truth.sum(axis=1) == 1).to_numpy()  # these rows look one-hot
    assert model.scores(Images.of(images[single], truth[single]))["auc"] > 0.99
    noise = model.predict(np.random.default_rng(0).integers(0, 256, (20, 8, 8), np.uint8))
    assert noise.unfamiliar.all()
    assert abs(noise.probs.numpy() - tagged(200)[1].mean().to_numpy()).max() < 0.05


@pytest.mark.parametrize(
    ("likelihood", "kind", "outputs"),
    [(Bernoulli(2), MultiLabel, 2), (Heteroscedastic(), Regression, 4)],
    ids=["bernoulli", "gaussian"],
)
def test_the_expected_log_probability_is_the_mean_over_samples(likelihood, kind, outputs):
    torch.manual_seed(0)
    task, y = kind("ab"), torch.tensor([[0.0, 1], [1, 1], [0, 0]])
    images = Images.of(stripes(3)[0], pandas.DataFrame(y.numpy(), columns=[*"ab"]))
    task.start(images, small(), likelihood)
    mean, var = torch.randn(3, outputs), 2 * torch.rand(3, outputs)
    draws = mean + var.sqrt() * torch.randn(50_000, *mean.shape)
    sampled = likelihood.expected_log_prob(draws, 0 * var, y).mean(0)
    found = likelihood.expected_log_prob(mean, var, y)
    torch.testing.assert_close(found, sampled, rtol=0, atol=0.02)
    # Where f is known, it is the log of the predictive distribution.
    losses = task.losses(likelihood.predictive(mean[None].double(), 0 * var[None]), y)
    units = task.scale.log().sum() if kind is Regression else 0
    torch.testing.assert_close(
        likelihood.expected_log_prob(mean, 0 * var, y), (units - losses).float()
    )


def test_calibration_finds_a_factor_and_an_addend_for_each_target():
    torch.manual_seed(0)
    task, claimed = Regression("ab"), torch.rand(20_000, 2).double() ** 2
    y = (claimed * torch.tensor([4, 0.5]) + torch.tensor([0.2, 1])).sqrt() * torch.randn(20_000, 2)
    task.calibrate(Estimate(0 * claimed, claimed), y)
    fitted = torch.stack([task.calibration.factor, task.calibration.addend], 1)
    np.testing.assert_allclose(fitted, [[4, 0.2], [0.5, 1]], rtol=0.15)


@pytest.mark.parametrize(
    ("labels", "likelihood", "cause"),
    [
        ([0.5, 1] * 3, "softmax", "gaussian or bernoulli"),
        ([[0, 1], [1, 1]] * 3, "robust-max", "gaussian or bernoulli"),
        (["cat", "dog"] * 3, "gaussian", "needs numbers.*'dog'"),
        ([0, 1, 2] * 2, "bernoulli", "0 and 1 for each label; found 2"),
        ([[0.5, 1], [0.7, 1]] * 3, None, "'y2' is 1 for every image"),
    ],
)
def test_labels_that_do_not_suit_the_likelihood(labels, likelihood, cause):
    with pytest.raises(InputError, match=cause):
        train((stripes(6)[0], labels), settings=small(likelihood=likelihood))


@pytest.mark.parametrize("data", [measured, tagged])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, data, monkeypatch):
    settings = SETTINGS.updated(steps=8)
    whole = train(data(60), settings=settings, device="cpu")
    with monkeypatch.context() as patch:
        patch.setattr("dcgp_cuda.training.loop.Loop.fraction_done", lambda loop: loop.done / 4)
        train(data(60), tmp_path, settings, device="cpu")
    resumed = train(data(60), tmp_path, settings, device="cpu", resume=True)
    assert_same(resumed.state_dict(), whole.state_dict())
    assert resumed.description() == whole.description()
