"""New images and new classes for a trained model."""

import copy
import json
import shutil

import numpy as np
import pytest
import torch

from dcgp_cuda import Heteroscedastic, Softmax, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.models.projection import Projection
from dcgp_cuda.models.refit import Posterior, Refit
from tests.data.test_pictures import write
from tests.helpers import assert_same, small, stripes

X, Y = stripes(120, classes=4)
TEST_X, TEST_Y = stripes(120, classes=4, seed=1)
MORE_X, MORE_Y = stripes(40, classes=4, seed=2)
SETTINGS = small(layers="3:1:c6,3:1", inducing=24, steps=60, validation=0.25)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    train((X[Y < 3], Y[Y < 3]), folder := tmp_path_factory.mktemp("run"), SETTINGS, device="cpu")
    return folder


def _problem(outputs):
    torch.manual_seed(0)
    factor = (torch.eye(5) + 0.2 * torch.randn(outputs, 5, 5).tril(-1)).double()
    images = Projection(torch.randn(30, 5).double(), torch.rand(30).double())
    return Posterior(torch.randn(outputs, 5).double(), factor), images


def test_without_new_images_the_posterior_stays_though_it_was_no_optimum():
    trained, images = _problem(3)
    refit = Refit(trained, Softmax(smoothing=0.1), images, torch.arange(30) % 3, 30, 0, 0.01)
    torch.testing.assert_close(refit.posterior(torch.ones(30).double()), trained)


def test_with_gaussian_noise_the_means_are_those_of_a_ridge_regression():
    class Fixed(Heteroscedastic):
        def expected_log_prob(self, mean, var, y):
            return -0.5 * ((y - mean).square() + var).sum(-1)

    (trained, images), y = _problem(1), torch.randn(30, 1).double()
    found = Refit(trained, Fixed(), images, y, 20, 0, 0.5).posterior(torch.ones(30).double())
    a, new = images.a, images.a[20:]
    residuals = y[20:] - new @ trained.q_mu.T
    step = torch.linalg.solve(a.T @ a + 0.5 * torch.eye(5), new.T @ residuals)
    torch.testing.assert_close(found.q_mu, trained.q_mu + step.T, atol=1e-4, rtol=0)
    before, after = ((each.q_sqrt @ each.q_sqrt.mT).inverse() for each in (trained, found))
    torch.testing.assert_close(after, before + new.T @ new / 0.5)


def test_a_new_class_is_learnt_and_becomes_familiar(run, tmp_path):
    model, is_new = load(run, "cpu"), TEST_Y == 3
    hidden, before = copy.deepcopy(model.model.hidden.state_dict()), model.predict(TEST_X)
    with pytest.warns(Notice, match="Added the class 3"):
        model.update(MORE_X[MORE_Y == 3], MORE_Y[MORE_Y == 3].astype(str))
    after = model.predict(TEST_X)
    assert model.classes == [0, 1, 2, 3]
    assert_same(model.model.hidden.state_dict(), hidden)
    scores = model.scores(Images.of(TEST_X, TEST_Y))
    assert min(each["recall"] for each in scores["per_class"].values()) >= 0.9
    assert scores["nll"] < 0.3
    assert before.unfamiliar[is_new].float().mean() > 0.8
    assert after.unfamiliar[is_new].float().mean() < 0.2
    torch.testing.assert_close(model.model.novelty.base_rate.max().item(), 0.25, atol=0.02, rtol=0)
    with pytest.warns(Notice, match="trained or validated on 10 of these 40"):
        model.scores(Images.of(MORE_X, MORE_Y))

    model.save_run(tmp_path / "again")
    again = load(tmp_path / "again", "cpu")
    assert again.predict(TEST_X).probs.equal(after.probs)
    for each in model, again:
        each.update(MORE_X, MORE_Y)
    assert_same(again.state_dict(), model.state_dict())
    assert (again.predict(TEST_X).probs.argmax(1).numpy() == TEST_Y).mean() > 0.9


def test_the_calibration_follows_labels_that_are_noisier_than_before(run):
    model, (images, labels) = load(run), stripes(150, seed=4)
    before = model.predict(TEST_X[TEST_Y < 3]).probs.amax(1).mean()
    model.update(images, np.random.default_rng(0).permutation(labels))
    assert before > 0.9
    assert model.predict(TEST_X[TEST_Y < 3]).probs.amax(1).mean() < 0.75


def test_the_model_file_holds_nothing_of_the_memory_and_says_when_that_is_missing(run, tmp_path):
    shutil.copy(run / "model.safetensors", tmp_path)
    alone, new = load(tmp_path), (MORE_X, MORE_Y)
    assert alone.state_dict().keys() == load(run).state_dict().keys()
    with pytest.raises(InputError, match=r"without memory\.safetensors"):
        alone.update(*new)
    (tmp_path / "memory.safetensors").write_bytes((run / "memory.safetensors").read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path).update(*new)
    changed = load(run)
    changed.model.output.z.data += 0.1
    with pytest.raises(InputError, match="has been changed"):
        changed.update(*new)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (X[:3], Y[:3], "nothing in the data is new"),
        (MORE_X[:2], ["01", "2"], "nearly the model's class 1"),
        (MORE_X[:2], [0.5, 1.5], "classes must be whole numbers"),
        (MORE_X[:2], [0], "one label, or a row of them, for each of 2"),
        (MORE_X[:2] / 255, [0, 1], "Put them on that scale"),
        (MORE_X[:2, :, :5], [0, 1], "expected images with"),
    ],
)
def test_a_refused_update_leaves_the_model_as_it_was(run, images, labels, message):
    model = load(run)
    with pytest.raises(InputError, match=message):
        model.update(images, labels)
    assert_same(model.state_dict(), load(run).state_dict())


def test_the_command_adds_what_is_new_in_a_folder_and_keeps_the_test(dcgp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "data")
    dcgp("train", "data", "--out", "run", "--steps", 3, "--layers", "3:1", "--inducing", 6)
    write(tmp_path / "data", count=1, seed=1, classes=["other"])
    before = (tmp_path / "run/model.safetensors").read_bytes()
    assert "already holds a run" in dcgp("update", "run", "data", "--out", "run", status=1)
    dcgp("update", "run", "data", "--out", "more")
    assert "Left out 30 of the 31 images" in dcgp.stderr
    assert (tmp_path / "run/model.safetensors").read_bytes() == before
    scores = json.loads(dcgp("evaluate", "more", "data", "--json"))
    assert (scores["count"], list(scores["per_class"])[-1]) == (6, "other")
