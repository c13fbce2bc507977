"""Models with a Matérn kernel, or with a lengthscale for each channel (ARD)."""

import copy

import gpytorch
import numpy as np
import pytest
import torch
from torch.nn import functional

from dcgp_cuda import Architecture, HiddenLayer, Settings, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError
from dcgp_cuda.estimators import DeepConvGPClassifier, DeepGPRegressor
from dcgp_cuda.images import recipe
from dcgp_cuda.kernels import Kernel, Matern32, Matern52
from dcgp_cuda.models.dense_layers import DenseLayer
from dcgp_cuda.models.novelty_features import unexplained
from dcgp_cuda.reference import to_bfloat16
from dcgp_cuda.tables.settings import RegressionSettings
from dcgp_cuda.training import replay
from tests.helpers import assert_gradient, assert_value, small, stripes

OPTIONS = {"kernel": "matern32", "ard": True}


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def hidden_layer(channels=3, **options):
    torch.manual_seed(0)
    lengthscale = 2 + 3 * torch.rand(channels, dtype=torch.float64)
    z = normal(5, channels, 3, 3)
    layer = HiddenLayer(z, 2, lengthscale=lengthscale, padding=1, kernel="matern32", **options)
    layer.q_mu.data = normal(2, 5)
    return layer, normal(4, channels, 4, 4).requires_grad_()


def dense_moments(layer, x, rounded=lambda rows: rows):
    """Each function's mean and variance, (N, R, P), by GPyTorch's Matérn 3/2 on all patches."""
    scale, unit = layer.lengthscale[:, None, None], gpytorch.kernels.MaternKernel(1.5).double()
    unit.lengthscale = 1.0
    rows = functional.unfold(rounded(x / scale), 3, padding=1).mT
    z = rounded(layer.z / scale).flatten(1)
    kuu = layer.variance * (unit(z).to_dense() + 1e-4 * torch.eye(len(z)).to(z))
    kuf = layer.variance * unit(z.expand(len(x), -1, -1), rows).to_dense()
    a = torch.linalg.solve_triangular(torch.linalg.cholesky(kuu), kuf, upper=False)
    return layer.q_mu @ a, layer.variance + (layer.q_sqrt.square() - 1) @ a.square()


@pytest.mark.parametrize(("channels", "has_mean"), [(1, True), (3, False), (3, True)])
def test_a_hidden_layers_sample_and_gradients_are_the_dense_formulas(channels, has_mean):
    mean_filter = normal(2, channels, 3, 3) if has_mean else None
    (layer, x), noise = hidden_layer(channels, mean_filter=mean_filter), normal(4, 2, 4, 4)
    mean, var = (each.view_as(noise) for each in dense_moments(layer, x))
    if has_mean:
        mean = mean + functional.conv2d(x, mean_filter, padding=1)
    assert_value(layer(x), (mean, var))
    found, expected = layer.draw(x, noise)[0], mean + (var + 1e-10).sqrt() * noise
    assert_value(found, expected)
    inputs, upstream = [x, *layer.parameters()], normal(*noise.shape)
    assert_gradient(*(torch.autograd.grad(each, inputs, upstream) for each in (found, expected)))


def test_bfloat16_rounds_the_scaled_patches_alike_in_the_layer_and_its_whitener():
    mean_filter = normal(2, 3, 3, 3)
    layer, x = hidden_layer(mean_filter=mean_filter)
    layer.rounded = True
    linear = functional.conv2d(to_bfloat16(x), mean_filter, padding=1).flatten(2)
    sample = layer.draw(x, torch.zeros(1, 2, 4, 4))[0].flatten(2)
    assert_value(sample, dense_moments(layer, x, to_bfloat16)[0] + linear)


def test_the_novelty_map_uses_the_layers_kernel():
    torch.manual_seed(0)
    lengthscale, x = torch.tensor([0.5, 3.0]).double(), normal(3, 2, 4, 4)
    layer = HiddenLayer(normal(5, 2, 1, 1), 1, lengthscale=lengthscale, q_std=1e-9, **OPTIONS)
    assert_value(unexplained(layer, x), layer(x)[1][:, 0].detach())


def test_a_dense_layer_uses_its_kernel_in_moments_and_in_joint_samples():
    torch.manual_seed(0)
    layer, x = DenseLayer(normal(4, 2), 1, kernel="matern32").requires_grad_(False), normal(3, 2)
    unit = gpytorch.kernels.MaternKernel(1.5).double()
    unit.lengthscale = 1.0
    assert_value(layer.kernel_matrix(x, x), unit(x).to_dense().detach())
    covariance = layer.joint(x)[1][0] - layer.noise * torch.eye(3)
    assert_value(layer(x)[1][:, 0], covariance.diagonal())
    samples = layer.draw(x.expand(20_000, -1, -1))[..., 0]
    torch.testing.assert_close(samples.T.cov(), covariance, rtol=0, atol=0.03)


def test_wrong_names_and_shapes_are_errors():
    for make in Architecture, RegressionSettings:
        with pytest.raises(InputError, match="one of rbf, matern32, matern52; found 'cubic'"):
            make(kernel="cubic")
    with pytest.raises(ValueError, match="each of the 3 input channels"):
        HiddenLayer(normal(5, 3, 3, 3), 2, lengthscale=torch.ones(2))
    layer, x = hidden_layer()
    with pytest.raises(ValueError, match="shape"):
        layer(x[:, :1])


def test_the_first_layers_lengthscales_show_which_of_six_channels_holds_the_class():
    signal, labels = stripes(120)
    images = np.random.default_rng(1).normal(128, signal.std(), (120, 6, 8, 8)).clip(0, 255)
    images = images.astype(np.uint8)
    images[:, 4] = signal[:, 0]
    classifier = train(
        Images.of(images, labels, "NCHW"), settings=Settings(ard=True, steps=25, validation=0)
    )
    lengthscale = classifier.model.layers[0].lengthscale
    assert 2 * lengthscale[4] < lengthscale[[0, 1, 2, 3, 5]].min()


@pytest.fixture(scope="module")
def data():
    return stripes(40, shape=(2, 8, 8))


@pytest.fixture(scope="module")
def settings():
    return small(layers="3:1,3:1", mean="linear", **OPTIONS)


@pytest.fixture(scope="module")
def trained(data, settings):
    return train(data, settings=settings, device="cpu")


def test_a_step_with_ard_replays(trained, data, settings):
    images = Images.of(*data)
    settings = recipe.resolve(settings, images)
    step = copy.deepcopy(trained).train().training_step(images, settings)
    assert replay.fastest_way(step) is not step


def test_a_model_saves_continues_and_grows(trained, data, settings, tmp_path):
    trained.save(tmp_path / "model.safetensors")
    loaded = load(tmp_path / "model.safetensors", device="cpu")
    assert torch.equal(loaded.predict(data[0]).probs, trained.predict(data[0]).probs)
    continued = train(data, settings=Settings(steps=2, validation=0), start_from=loaded)
    deeper = settings.updated(layers="3:1,3:1,3:1")
    for each in loaded, continued, train(data, settings=deeper, grow_from=loaded):
        assert (each.architecture.kernel, each.architecture.ard) == ("matern32", True)
        for layer in each.model.layers:
            assert type(layer.kernel) is Matern32
            assert layer.lengthscale.unique().shape == layer.z.shape[1:2]
    for change in {"kernel": "rbf"}, {"ard": False}:
        with pytest.raises(InputError, match="same hidden layers"):
            train(data, settings=deeper.updated(**change), grow_from=loaded)
    with pytest.raises(InputError, match="kernel = 'matern52'"):
        train(data, settings=Settings(kernel="matern52"), start_from=loaded)


def test_the_command_resumes_with_the_runs_own_kernel(dcgp, data, tmp_path):
    np.savez(source := tmp_path / "data.npz", x=data[0], y=data[1])
    run = "train", source, "--out", tmp_path / "run"
    sizes = "--layers", "3:1", "--inducing", 8, "--validation", 0
    dcgp(*run, *sizes, "--steps", 2, "--kernel", "matern52", "--ard")
    dcgp(*run, "--steps", 4, "--resume")
    kernel = load(tmp_path / "run").model.output.kernel
    assert (type(kernel), kernel.lengthscale.shape) == (Matern52, (2,))


@pytest.mark.parametrize("layers", [0, 2])
def test_a_regressor_has_its_kernel_in_every_layer_and_in_its_file(layers, tmp_path):
    x = np.random.default_rng(0).normal(size=(20, 2))
    estimator = DeepGPRegressor(layers, steps=2, kernel="matern52").fit(x, np.sin(x[:, 0]))
    estimator.regressor_.save(tmp_path / "model.safetensors")
    loaded = load(tmp_path / "model.safetensors", device="cpu")
    for model in estimator.regressor_.model, loaded.model:
        assert {type(part) for part in model.modules() if isinstance(part, Kernel)} == {Matern52}
    np.testing.assert_allclose(loaded.predict(x).mean[:, 0], estimator.predict(x))


def test_the_classifying_estimator_takes_both_options(data):
    estimator = DeepConvGPClassifier("3:1", inducing=8, steps=2, validation=0, **OPTIONS).fit(*data)
    kernel = estimator.classifier_.model.output.kernel
    assert (type(kernel), kernel.lengthscale.shape) == (Matern32, (2,))
