"""Which models predict without samples, and what that changes."""

import copy
import functools
import io

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from dcgp_cuda import Prediction, load, train
from dcgp_cuda.errors import InputError
from dcgp_cuda.images import finishing
from dcgp_cuda.images.tasks import Classification
from tests.helpers import small, stripes

DIGITS = load_digits(n_class=4)
X, Y = DIGITS.images[:, None].astype(np.float32) * 15, DIGITS.target
SETTINGS = small(steps=60, validation=0.25, flip=True, kl_weight=1e-4)
UNSEEN = X[600:]


@functools.cache
def tempered():
    return train((X[:600], Y[:600]), settings=SETTINGS, device="cpu")


def test_a_tempered_model_predicts_by_its_means_and_about_as_samples_do():
    model = tempered()
    assert model.samples == 0
    by_default, sampled = model.predict(UNSEEN), model.predict(UNSEEN, 8)
    assert by_default.probs.equal(model.predict(UNSEEN, 0).probs)
    assert 0 < (by_default.probs - sampled.probs).abs().mean() < 0.005
    assert by_default.mutual_information.min() > 0  # from the last layer's variance
    with pytest.raises(InputError, match="samples must be"):
        model.predict(UNSEEN, -1)


@pytest.mark.parametrize("samples", [1, 3, 8])
def test_novelty_does_not_depend_on_the_samples(samples):
    expected = tempered().predict(UNSEEN).novelty
    torch.testing.assert_close(tempered().predict(UNSEEN, samples).novelty, expected)


def test_eight_samples_give_what_they_do_in_a_model_that_keeps_them(monkeypatch):
    monkeypatch.setattr(finishing, "_MAX_EXCESS", -np.inf)
    keeping = train((X[:600], Y[:600]), settings=SETTINGS, device="cpu")
    assert keeping.samples == 8
    expected = keeping.predict(UNSEEN, novelty=False).probs
    assert tempered().predict(UNSEEN, 8, novelty=False).probs.equal(expected)


def test_the_choice_is_saved_and_is_in_the_state_dict(tmp_path):
    expected = tempered().predict(UNSEEN).probs
    tempered().save(path := tmp_path / "model.safetensors")
    assert load(path, "cpu").predict(UNSEEN).probs.equal(expected)
    other = train((X[:100], Y[:100]), settings=SETTINGS.updated(steps=1, validation=0))
    assert other.samples == 8  # nothing was held out to choose on
    torch.save(tempered().state_dict(), stream := io.BytesIO())
    other.cpu().load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
    assert other.predict(UNSEEN).probs.equal(expected)


def test_a_model_on_the_plain_elbo_keeps_its_samples():
    settings = SETTINGS.updated(kl_weight=1, steps=5)
    assert train((X[:200], Y[:200]), settings=settings, device="cpu").samples == 8


def test_folds_choose_where_nothing_is_held_out(tmp_path):
    settings = small(kl_weight=1e-4, shift=0, validation=None).updated(steps=None)
    model = train(stripes(), tmp_path, settings, device="cpu")
    resumed = train(stripes(), tmp_path, device="cpu", resume=True)
    assert model.samples == resumed.samples == 0
    assert model.predict(stripes()[0]).probs.equal(resumed.predict(stripes()[0]).probs)


@pytest.mark.parametrize(
    ("count", "blur", "suffices"), [(2000, 0.0, True), (2000, 0.6, False), (10, 0.0, False)]
)
def test_means_suffice_only_where_enough_images_show_it(count, blur, suffices):
    generator = torch.Generator().manual_seed(0)
    logits, noise = torch.randn(2, count, 3, generator=generator, dtype=torch.float64)
    y = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
    sampled, of_means = (
        [*Prediction(each.softmax(1), torch.ones(count), torch.zeros(count))]
        for each in (logits, logits + blur * noise)
    )
    task = Classification("abc")
    assert finishing._means_suffice(task, task, finishing.Unseen(sampled, of_means), y) == suffices


@pytest.mark.parametrize("name", ["z", "kernel.log_lengthscale", "kernel.log_variance"])
def test_a_parameter_that_changes_between_predictions_takes_effect(name):
    warm, cold = copy.deepcopy(tempered()), copy.deepcopy(tempered())
    before = warm.predict(UNSEEN[:5]).probs
    cold._whiteners = type(cold._whiteners)()
    for model in warm, cold:
        model.model.hidden[0].get_parameter(name).data.add_(0.2)  # which no version counter sees
    after = warm.predict(UNSEEN[:5]).probs
    assert after.equal(cold.predict(UNSEEN[:5]).probs)
    assert not after.equal(before)
