"""The layers that are asked for, and those that are chosen."""

import numpy as np
import pytest
import torch

from dcgp_cuda import Architecture, Settings, initialise, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.images import recipe
from dcgp_cuda.models.architecture import unread_pixels
from dcgp_cuda.training.reporting import Reporter
from tests.helpers import small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")


@pytest.mark.parametrize("count", [100, 100_000])
def test_default_layers_read_every_pixel_of_any_shape(count):
    sides = [*range(1, 70), *range(70, 1025, 13), 1024]
    for height, width in [(s, t) for s in sides for t in (s, 1, 7, 40)] + [(1, s) for s in sides]:
        shape = 3, height, width
        plans = Architecture().suited_to(shape, count).plan(shape, 10)
        assert unread_pixels(plans) == 0, shape
        assert 3 <= len(plans) <= 9
        assert np.prod(plans[-1].grid) <= 64
        assert plans[0].size[1] > 1 or width == 1  # patches lie along a signal


@pytest.mark.parametrize(
    "layers", ["4:2,3:2,2:1", "2:3,2x1:1x2", "3:2:same:max2,2:2", "3:1:pool2,1:2"]
)
def test_the_unread_pixels_are_those_without_a_gradient(layers):
    x = torch.randn(20, 1, 15, 18, generator=torch.manual_seed(0)).double().requires_grad_()
    architecture = Architecture(layers, inducing=5, channels=2)
    model = initialise.from_data(x, 2, architecture)
    model.output.q_mu.data.normal_()
    model(x)[0].sum().backward()
    blind = int((x.grad == 0).all(0).sum())
    assert 0 < blind == unread_pixels(architecture.plan((1, 15, 18), 2))


def test_chosen_layers_that_leave_pixels_out_say_so(tmp_path):
    notes = []
    with pytest.warns(Notice, match="never read 15 of each image's 64 pixels"):
        train(stripes(), tmp_path, small(layers="3:2,3:1"), reporter=Reporter(notes.append))
    assert {"Layers: 3:2,3:1", "3 classes: 0 (20), 1 (20), 2 (20)"} <= set(notes)


@pytest.mark.parametrize("shape", [(1, 60, 60), (1, 1, 40)])
def test_a_class_at_the_far_edge_is_learnt(tmp_path, shape):
    def bars(seed):
        images = np.random.default_rng(seed).integers(0, 100, (40, *shape), np.uint8)
        images[::2, :, -4:, -4 if shape[1] == 1 else 0 :] = 255
        return images, np.arange(40) % 2

    classifier = train(bars(0), tmp_path, Settings(steps=30, batch_size=16))
    assert classifier.predict(bars(1)[0]).probs.argmax(1).tolist() == [0, 1] * 20


@pytest.mark.parametrize(
    ("count", "classes", "changes", "rates"),
    [
        (2999, 20, {}, (0.1, 0.125)),
        (2999, 21, {}, (0.025, 1)),
        (3000, 3, {}, (0.025, 1)),
        (60, 3, {"likelihood": "gaussian"}, (0.025, 1)),
        (60, 3, {"optimiser": "adam"}, (0.025, 1)),
        (60, 3, {"mean_rate": 2}, (0.1, 2)),
    ],
)
def test_only_scarce_images_of_few_classes_have_rates_of_their_own(count, classes, changes, rates):
    suited = recipe.resolve(Settings(**changes), Images.of(*stripes(count, classes)))
    assert (suited.learning_rate, suited.mean_rate) == rates


@pytest.mark.parametrize("optimiser", ["muon", "adam"])
def test_the_mean_rate_slows_the_means_alone(optimiser):
    def after_a_step(**rates):
        settings = small(steps=1, optimiser=optimiser, kl_weight=0.01, **rates)
        return dict(train(stripes(), settings=settings, device="cpu").named_parameters())

    start = after_a_step(learning_rate=1e-12)
    usual, slow = (after_a_step(learning_rate=0.1, mean_rate=rate) for rate in (1, 0.25))
    assert (usual["model.output.q_mu"] - start["model.output.q_mu"]).abs().max() > 0.01
    for name, first in start.items():
        fraction = 0.25 if name.endswith("q_mu") else 1
        expected = first + fraction * (usual[name] - first)
        torch.testing.assert_close(slow[name], expected, rtol=1e-5, atol=1e-5)


def test_each_layer_has_its_own_sizes():
    first, last = Architecture("1x5:1x2:same:max1x2:m7:c3,1x2:1").plan((2, 1, 40), 4)
    assert (first.grid, first.output_shape, first.inducing) == ((1, 20), (3, 1, 10), 7)
    assert (last.grid, last.inducing, last.outputs) == ((1, 9), 128, 4)
    with pytest.raises(InputError, match="last layer"):
        Architecture("3:1:c4").plan((1, 8, 8), 2)
