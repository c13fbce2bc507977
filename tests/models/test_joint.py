"""The covariance of f between images and joint samples, against the dense formula."""

import itertools

import pytest
import torch
from torch.nn import functional

from dcgp_cuda import Architecture, DeepConvGP, OutputLayer, Softmax, initialise, limits, train
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.models import joint
from tests.helpers import assert_value, small, stripes


def model_of(layers, x, **options):
    """A model whose posterior, patch weights and lengthscales are all far from their start."""
    model = initialise.from_data(x, 2, Architecture(layers, 7, 3, **options))
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.output.parameters():
            parameter += 0.3 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return model.eval()


def images(count, side=6, dtype=torch.float64):
    return torch.randn(count, 2, side, side, generator=torch.manual_seed(0), dtype=dtype)


@torch.no_grad()
def dense_moments(layer, x):
    """From the kernel matrix of all patches of all images."""
    scale = layer.lengthscale.view(-1, 1, 1)
    patches = functional.unfold(x / scale, layer.z.shape[2:], 1, layer.padding, layer.stride).mT
    z, w = (layer.z / scale).flatten(1), layer.w.flatten()
    if layer.locations is not None:
        places = torch.cartesian_prod(
            *(torch.linspace(-1, 1, n, dtype=x.dtype) for n in layer.w.shape)
        )
        reach = layer.log_position_lengthscale.exp()
        patches = torch.cat([patches, places.expand(len(x), -1, -1) / reach], 2)
        z = torch.cat([z, layer.locations / reach], 1)

    def k(a, b):
        return layer.variance * layer.kernel.correlation((a[:, None] - b).square().sum(2))

    rows, sums = patches.flatten(0, 1), torch.block_diag(*[w] * len(x))
    lower = torch.linalg.cholesky(k(z, z) + 1e-4 * layer.variance * torch.eye(len(z)).to(x))
    a = torch.linalg.solve_triangular(lower, k(z, rows) @ sums.T, upper=False)
    change = layer.q_sqrt @ layer.q_sqrt.mT - torch.eye(len(z))
    return (layer.q_mu @ a).T, sums @ k(rows, rows) @ sums.T + a.T @ change @ a


@pytest.mark.parametrize(
    ("layers", "side", "options"),
    [
        ("3:1", 6, {"positions": False}),
        ("3x2:2x1:same", 5, {"kernel": "matern32", "ard": True}),
        ("2:1:same", 6, {"kernel": "matern52", "ard": True}),  # more patches than `_FEW_PATCHES`
        ("2:1", 8, {"kernel": "matern32", "positions": False}),
    ],
)
def test_with_one_layer_the_covariance_is_the_dense_formulas(layers, side, options):
    x = images(19, side)  # more than one strip
    model = model_of(layers, x, **options)
    mean, covariance = model.predict_f(x, full_cov=True)
    expected = dense_moments(model.output, x)
    assert_value(mean, expected[0])
    assert_value(covariance, expected[1])
    assert_value(covariance.diagonal(0, 1, 2).T, model.predict_f(x)[1])


def test_with_more_layers_each_images_moments_are_those_of_predict_f(monkeypatch):
    monkeypatch.setattr(joint, "_BATCH_VALUES", 1000)  # several batches
    x = images(20)
    model = model_of("3:1,2:1,2:1", x, kernel="matern52", ard=True, normalise=True)
    mean, covariance = model.predict_f(x, 5, full_cov=True)
    expected = model.predict_f(x, 5)
    assert_value(mean, expected[0])
    assert_value(covariance.diagonal(0, 1, 2).T, expected[1])
    assert torch.linalg.eigvalsh(covariance).min() > 0


@pytest.mark.parametrize("layers", ["3:1", "3:1,2:1"])
def test_samples_have_the_joint_moments(layers, monkeypatch):
    monkeypatch.setattr(joint, "_DRAWN_VALUES", 50_000)  # several groups of samples
    x = images(5)
    model = model_of(layers, x)
    mean, covariance = model.predict_f(x, full_cov=True)
    f = model.sample_f(x, 40_000)
    assert f.shape == (40_000, 5, 2)
    for output in range(2):  # whitened, so that the small directions count too
        lower = torch.linalg.cholesky(covariance[output])
        white = torch.linalg.solve_triangular(lower, (f - mean)[..., output].T, upper=False)
        assert white.mean(1).abs().max() < 0.025
        assert (white.cov() - torch.eye(5)).abs().max() < 0.04


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layers", ["3:1", "3:1,2:1"])
def test_copies_get_nearly_the_same_sample_and_other_images_do_not(layers, dtype):
    x = images(30, dtype=dtype)
    model = model_of(layers, x, kernel="matern32")
    f = model.sample_f(torch.cat([x, x + 1e-3 * x.flip(0), *[x] * 8]), 50)
    f = (f - f.mean(0)).unflatten(1, (10, 30))
    apart = (f[:, 0] - f[:, 0].roll(1, 1)).std()
    assert apart > 0.1 * f.std()
    assert (f[:, 1:] - f[:, :1]).std() < 0.03 * apart


def test_images_that_the_inducing_patches_explain_fully_can_be_sampled():
    z = images(4, 3, torch.float32)
    layer = OutputLayer(z, 2, (1, 1), lengthscale=4.0, jitter=0.0)
    model = DeepConvGP([], layer, Softmax())
    variance = model.sample_f(z.repeat(20, 1, 1, 1), 2000).var(0)
    torch.testing.assert_close(variance, model.predict_f(z)[1].repeat(20, 1), rtol=0.15, atol=0)


def test_a_classifier_samples_from_raw_pixels_by_its_seed():
    pixels, labels = stripes(30)
    classifier = train((pixels, labels), settings=small(layers="3:1,3:1"), device="cpu")
    f = classifier.sample_f(pixels, 4, seed=3)
    x = classifier.standardise(torch.from_numpy(pixels))
    assert f.shape == (4, 30, 3)
    assert torch.equal(f, classifier.model.sample_f(x, 4, seed=3))
    assert not torch.equal(f, classifier.sample_f(pixels, 4))


def test_on_a_gpu_the_results_are_the_same(gpu):
    x = images(6)
    model = model_of("3:1,2:1", x, ard=True)
    expected = model.predict_f(x, full_cov=True)[1], model.sample_f(x, 3)
    model, x = model.to(gpu), x.to(gpu)
    found = model.predict_f(x, full_cov=True)[1], model.sample_f(x, 3)
    torch.testing.assert_close([each.cpu() for each in found], expected)


def test_what_cannot_fit_is_refused_before_any_work(monkeypatch):
    x = images(10)
    model, many = model_of("3:1", x), x.repeat(500, 1, 1, 1)
    monkeypatch.setattr(model, "whiteners", None)
    with pytest.raises(InputError, match="from 1 to 5,000 images; found more"):
        model.sample_f(itertools.repeat(x), 1)
    with pytest.raises(InputError, match="found none"):
        model.predict_f(x[:0], full_cov=True)
    with pytest.raises(InputError, match="the limit is 1 GiB"):
        model.sample_f(many, 100_000)
    with pytest.raises(InputError, match="samples must be at least 1"):
        model.sample_f(x, 0)
    monkeypatch.setattr(limits, "memory_of", lambda device: 500 << 20)
    with pytest.raises(InputError, match="fewer images"):
        model.predict_f(many, full_cov=True)


def test_long_work_is_announced(monkeypatch):
    monkeypatch.setattr(joint, "_MANY_COMPARISONS", 10_000)
    with pytest.warns(Notice, match="compares 1e\\+04 pairs"):
        model_of("3:1", x := images(10)).sample_f(x, 1)


def test_nan_and_a_last_layer_of_the_users_own_are_errors():
    class Doubled(OutputLayer):
        def forward(self, x):
            return super().forward(2 * x)

    x = images(4, 3)
    with pytest.raises(InputError, match="NaN"):
        model_of("3:1", x).sample_f(x * torch.nan, 1)
    with pytest.raises(TypeError, match="Doubled has a forward"):
        DeepConvGP([], Doubled(x, 2, (1, 1), lengthscale=1.0), Softmax()).sample_f(x, 1)
