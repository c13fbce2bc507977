"""Training on the plain ELBO: its defaults, its warm-up, and the bound that a run ends with."""

import json

import numpy as np
import pytest
import torch

from dcgp_cuda import ImageModel, Settings, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.images import presets, recipe, timing
from dcgp_cuda.models import bound
from tests.helpers import small, stripes

DATA = Images.of(*stripes(90))


def test_a_kl_weight_of_one_has_defaults_of_its_own_which_the_user_may_override():
    images = Images.of(*stripes(shape=(3, 32, 32)))
    plain, tempered = (recipe.resolve(Settings(kl_weight=each), images) for each in (1, 0.5))
    assert len(plain.layers.split(",")) == len(tempered.layers.split(",")) - 1
    assert plain.kl_warm_up > tempered.kl_warm_up == 0
    assert plain.covariance_rate > tempered.covariance_rate == 1
    own = recipe.resolve(Settings(kl_weight=1, layers="3:1", kl_warm_up=0), images)
    assert (own.layers, own.kl_warm_up) == ("3:1", 0)


@pytest.mark.parametrize("name", [name for name in presets.PRESETS if name.startswith("paper")])
def test_the_papers_presets_take_none_of_those_defaults(name):
    suited = recipe.resolve(presets.preset(name), Images.of(*stripes(shape=(1, 32, 32))))
    assert (suited.kl_warm_up, suited.covariance_rate, suited.mean_rate) == (0, 1, 1)
    assert suited.learning_rate == 0.01


@pytest.mark.parametrize("name", ["mnist-elbo", "cifar-elbo"])
def test_the_elbo_presets_train_on_every_image_as_it_is_and_do_not_calibrate(name):
    settings = presets.preset(name).updated(steps=4, layers="3:1:m8:c2,3:1:m8")
    images = Images.of(*stripes(300))
    images = images[(images.labels > 0) | (np.arange(300) < 9)]  # one class is rare
    suited = recipe.resolve(settings, images)
    assert not any([suited.flip, suited.shift, suited.cutout, suited.smoothing, suited.balance])
    model = train(images, settings=settings, device="cpu")
    assert len(model.input_spec.seen.trained) == len(images)
    raw = model.raw_prediction(images).probs
    torch.testing.assert_close(model.predict(images, novelty=False).probs, raw)


@pytest.mark.parametrize(("index", "weight"), [(0, 0.01), (25, 0.1), (50, 1), (80, 1)])
def test_the_warm_up_weighs_the_gradient_but_not_the_logged_elbo(index, weight):
    def at_step(**changes):
        step = model.training_step(DATA, settings.updated(**changes))
        step.plan(0, 1, 1 / 100)
        step.prepare(index)
        return step.elbo_and_gradients()

    settings = recipe.resolve(small(kl_weight=1, kl_warm_up=0.5, normalise=False), DATA)
    model = ImageModel.from_data(DATA, settings)
    elbo, gradients = at_step()
    torch.testing.assert_close(gradients, at_step(kl_weight=weight, kl_warm_up=0)[1])
    torch.testing.assert_close(elbo, at_step(kl_warm_up=0)[0])


def test_a_run_that_is_resumed_within_its_warm_up_repeats_an_unbroken_one(tmp_path, monkeypatch):
    from dcgp_cuda.training import loop

    settings = small(kl_weight=1, steps=12, kl_warm_up=0.9)
    unbroken = train(DATA, settings=settings, device="cpu")
    take_steps = loop.Loop._take_steps

    def until_the_fifth(self, advance, count):
        if self.done == 5:
            self.checkpoint()
            raise KeyboardInterrupt
        return take_steps(self, advance, 1)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Loop, "_take_steps", until_the_fifth)
        with pytest.raises(KeyboardInterrupt):
            train(DATA, tmp_path, settings, device="cpu")
    resumed = train(DATA, tmp_path, settings, device="cpu", resume=True)
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict())


def test_the_bound_is_the_saved_models_elbo_and_its_error_is_honest(tmp_path, dcgp):
    np.savez(source := tmp_path / "data.npz", x_train=DATA.images, y_train=DATA.labels,
             x_test=stripes(seed=1)[0], y_test=stripes(seed=1)[1])  # fmt: skip
    options = "--kl-weight", 1, "--smoothing", 0.3, "--validation", 0, "--inducing", 8
    printed = dcgp("train", source, "--out", run := tmp_path / "run", "--steps", 40, *options)
    assert "ELBO -" in printed
    assert "tempered" not in printed
    scores = json.loads(dcgp("evaluate", run, source, "--json"))

    saved = load(run, "cpu")
    x, y = saved.standardise(torch.tensor(DATA.images)), saved.task.encode(DATA)
    estimates = torch.tensor([bound.measure(saved.model, [(x, y)], seed) for seed in range(60)])
    assert float(estimates[:, 0].std()) == pytest.approx(float(estimates[:, 1].mean()), rel=0.3)
    saved.model.likelihood.smoothing = 0
    torch.manual_seed(0)
    with torch.no_grad():
        expected = float(saved.model.elbo(x, y, len(x), samples=200)) / len(x)
    assert abs(scores["elbo"] - expected) < 4 * scores["elbo_se"] < 0.3
    assert abs(estimates[:, 0].mean() - expected) < 0.6 * scores["elbo_se"]


def test_a_tempered_run_claims_no_bound(tmp_path, capsys):
    model = train(DATA, tmp_path, small(), device="cpu", progress=True)
    printed = capsys.readouterr().out
    assert "tempered objective -" in printed
    assert "ELBO" not in printed
    assert "elbo" not in model.scores(Images.of(*stripes(seed=1)))
    assert "elbo" in json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])


@pytest.mark.parametrize(("epochs", "shift"), [(1, 0), (100, 2)])
def test_a_timed_run_is_regularised_for_its_own_speed_and_resumes_so(
    epochs, shift, tmp_path, monkeypatch
):
    data = Images.of(*stripes(shape=(1, 28, 28)))
    measure, measured = timing.epochs_in_time, []

    def on_another_machine(*arguments):
        measured.append(measure(*arguments))
        return epochs

    monkeypatch.setattr(timing, "epochs_in_time", on_another_machine)
    train(data, tmp_path, small().updated(minutes=0.002), device="cpu")
    train(data, tmp_path, Settings(minutes=0.003), device="cpu", resume=True)
    assert json.loads((tmp_path / "settings.json").read_text())["shift"] == shift
    assert len(measured) == 1
    assert measured[0] > 0
