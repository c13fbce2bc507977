"""A model whose prior is invariant to mirroring."""

import numpy as np
import pytest
import torch

from dcgp_cuda import Architecture, load, train
from dcgp_cuda.errors import InputError
from dcgp_cuda.models import initialise
from tests.helpers import small, stripes

LAYERS = "3:1:max2:m8:c3,2:1:same:m8:c2,2:1:m8"


def started(symmetric=True):
    torch.manual_seed(0)
    x = torch.randn(12, 2, 9, 8, dtype=torch.float64)
    architecture = Architecture(layers=LAYERS, normalise=True, symmetric=symmetric)
    model = initialise.from_data(x, 3, architecture).eval()
    model.output.q_mu.data.normal_()
    return model, x


@pytest.mark.parametrize("symmetric", [True, False])
def test_the_mirror_image_has_the_same_f_only_in_a_symmetric_model(symmetric):
    model, x = started(symmetric)
    own, mirrored = (torch.cat(model(view, samples=0)) for view in (x, x.flip(3)))
    assert torch.allclose(own, mirrored) == symmetric


def test_the_last_layer_takes_the_mean_of_two_views_with_independent_noise():
    model, x = started()
    noise = model.shared_noise(3)
    noises = [noise(model.hidden[0], x), noise(model.hidden[1], x.new_zeros(1, 3, 4, 3))]
    assert not noises[0][0].equal(noises[0][1])

    def hidden(view, group):
        for layer, each in zip(model.hidden, noises, strict=True):
            view = layer.draw(view, each[group : group + 1])[0]
        return view

    mean, var = model(x, 3, noise=model.shared_noise(3))
    for sample in range(3):
        both = hidden(x, 2 * sample) + hidden(x.flip(3), 2 * sample + 1)
        torch.testing.assert_close((mean[sample], var[sample]), model.output(both / 2))


def test_the_joint_covariance_has_the_marginal_variances():
    model, x = started()
    mean, covariance = model.predict_f(x, full_cov=True)
    torch.testing.assert_close((mean, covariance.diagonal(0, 1, 2).T), model.predict_f(x))


def test_a_symmetric_run_is_stored_updated_and_scores_novelty_whatever_the_samples(tmp_path):
    images, labels = stripes(90)
    settings = small(layers=LAYERS, symmetric=True, kl_weight=1, steps=60)
    expected = train((images, labels), tmp_path, settings, device="cpu").predict(images)
    model = load(tmp_path, "cpu")
    assert model.model.symmetric
    torch.testing.assert_close(model.predict(images).probs, expected.probs)
    torch.testing.assert_close(
        model.predict(images, samples=3).novelty, expected.novelty, atol=1e-3, rtol=1e-3
    )
    model.update(stripes(9, seed=2)[0], stripes(9, seed=2)[1])
    assert np.mean(model.predict(images).probs.argmax(1).numpy() == labels) > 0.9


def test_a_symmetric_model_needs_a_hidden_layer():
    with pytest.raises(InputError, match="needs a hidden layer"):
        train(stripes(), settings=small(layers="3:1", symmetric=True), device="cpu")
