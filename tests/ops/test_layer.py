"""`hidden_layer` against the reference, and the noise that it makes."""

import math
from dataclasses import dataclass, replace

import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dcgp_cuda import ops, reference
from tests.helpers import assert_accurate, assert_accurate_at_shape, assert_same, evaluate


@dataclass(frozen=True)
class Layer:
    images: tuple = (3, 4, 9, 8)
    patch: tuple = (3, 3)
    stride: tuple = (1, 1)
    padding: tuple = (0, 0)
    pool: tuple = (1, 1)
    max_pool: tuple = (2, 2)
    inducing: int = 20
    outputs: int = 6
    draws: int = 1
    noise: str = "key"  # or "own" for each image, or "shared" by a draw's images
    normalise: str = "batch"  # or "running", or ""
    full: bool = False
    linear: bool = False
    rounded: bool = False
    overshoot: float = 1.0  # of the whitener; above one, some variances are clipped
    seed: int = 0
    kernel: str = "rbf"

    def normal(self, seed):
        generator = torch.Generator().manual_seed(2 * self.seed + seed)
        return lambda *shape: torch.randn(shape, generator=generator)

    def inputs(self, dtype, device="cpu"):
        normal, m, r = self.normal(0), self.inducing, self.outputs
        z = normal(m, self.images[1], *self.patch) + 0.5
        lengthscale = 1.2 * z[0].numel() ** 0.5
        factor = reference.whitener(z, lengthscale, 1.3, 0.02, kernel=self.kernel).float()
        tensors = {
            "x": normal(*self.images) + 0.5,
            "z": z,
            "factor": factor * self.overshoot,
            "q_mu": normal(r, m),
            "log_q_diag": 0.2 * normal(r, m) - 1,
            "log_lengthscale": torch.tensor(math.log(lengthscale)),
            "log_variance": torch.tensor(math.log(1.3)),
        } | ({"raw_q_lower": 0.3 * normal(r, m * (m - 1) // 2)} if self.full and m > 1 else {})
        return {name: t.to(device, dtype).requires_grad_() for name, t in tensors.items()}

    def cells(self):
        axes = self.images[2:], self.patch, self.stride, self.padding, self.pool
        return [
            math.ceil(((n + 2 * pad - size) // step + 1) / pool)
            for n, size, step, pad, pool in zip(*axes, strict=True)
        ]

    def results(self, module, inputs):
        x, normal, r = inputs["x"], self.normal(1), self.outputs
        groups = self.draws * (len(x) if self.noise == "own" else 1)
        noise = normal(2).sigmoid() if self.noise == "key" else normal(groups, r, *self.cells())
        running = normal(r).to(x), normal(r).exp().to(x)
        return module.hidden_layer(
            **{"raw_q_lower": None} | inputs,
            noise=noise.to(x),
            mean_filter=0.1 * normal(r, x.shape[1], *self.patch).to(x) if self.linear else None,
            normalise={"batch": True, "running": running, "": False}[self.normalise],
            level=True,
            kernel=self.kernel,
            **{
                name: getattr(self, name)
                for name in ("stride", "padding", "pool", "max_pool", "draws", "rounded")
            },
        )

    def call(self, module, inputs):
        """The results that have no gradient join the first, so that the same rule judges them."""
        y, *others = self.results(module, inputs)
        return y, *(other + 0 * y.flatten()[0] for other in others if other is not None)


@st.composite
def layers(draw):
    def pair(least, most):
        return draw(st.tuples(st.integers(least, most), st.integers(least, most)))

    patch, padding, room = pair(2, 4), pair(0, 2), pair(0, 11)
    size = [max(1, p + extra - 2 * pad) for p, extra, pad in zip(patch, room, padding, strict=True)]
    return Layer(
        (draw(st.integers(4, 6)), draw(st.integers(1, 7)), *size),
        patch,
        pair(1, 2),
        padding,
        draw(st.sampled_from([(1, 1), (1, 1), (2, 2), (3, 1)])),
        draw(st.sampled_from([(1, 1), (2, 2), (2, 2), (1, 3), (3, 2)])),
        draw(st.integers(2, 70)),
        draw(st.integers(1, 20)),
        draw(st.sampled_from([1, 1, 3])),
        draw(st.sampled_from(["key", "own", "shared"])),
        draw(st.sampled_from(["batch", "running", ""])),
        full=draw(st.booleans()),
        linear=draw(st.booleans()),
        seed=draw(st.integers(0, 1000)),
    )


def test_random_layers_meet_the_accuracy_rule(backend):
    @settings(max_examples=6 if backend.emulated else 25)
    @given(layers())
    def check(layer):
        assert_accurate_at_shape(layer, backend.device)

    check()


EDGES = {
    "a first layer": Layer((2, 3, 20, 20), inducing=32, outputs=32),
    "a late layer": Layer((5, 17, 7, 7), padding=(1, 1), inducing=80, outputs=33),
    "a block larger than a tile": Layer((4, 1, 18, 17), max_pool=(16, 15), pool=(1, 1)),
    "a signal": Layer((2, 2, 1, 900), (1, 16), (1, 3), (0, 8), max_pool=(1, 4), outputs=3),
    "one patch an image": Layer((210, 2, 3, 3), outputs=3),
    "all at once": Layer(pool=(2, 1), draws=2, full=True, linear=True, padding=(1, 2)),
    "Matérn 3/2, with saved distances": Layer((3, 9, 7, 7), inducing=35, kernel="matern32"),
    "Matérn 5/2, with a saved": Layer((3, 1, 9, 8), inducing=40, full=True, kernel="matern52"),
}


@pytest.mark.parametrize("name", EDGES)
def test_edges_meet_the_accuracy_rule(backend, threads, name):
    threads(3)
    assert_accurate_at_shape(EDGES[name], backend.device)


@pytest.mark.parametrize("pool", [(1, 1), (2, 2)])
def test_a_clipped_variance_passes_no_gradient(each_kind, pool):
    layer = Layer(pool=pool, overshoot=1.5)
    inputs = layer.inputs(torch.float64, each_kind.device)
    level = replace(layer, pool=(1, 1), outputs=1)
    levels = level.results(ops, level.inputs(torch.float64, each_kind.device))[2]
    assert 0.1 < (levels == 0).double().mean() < 0.9
    assert_accurate(layer, inputs)


@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 5, 9, 8), inducing=35),
        Layer((3, 32, 7, 7), padding=(1, 1), max_pool=(1, 1), inducing=64, linear=True),
        Layer((2, 2, 9, 12), stride=(1, 2), inducing=81, pool=(1, 2), full=True),
        Layer((3, 5, 9, 8), inducing=35, kernel="matern32"),
    ],
)
def test_a_rounded_layer_is_exact_for_rounded_inputs_and_its_gradients_are_close(backend, layer):
    layer = replace(layer, rounded=True)
    assert_accurate(layer, layer.inputs(torch.float64, backend.device))
    actual = evaluate(layer, ops, layer.inputs(torch.float32, backend.device))
    exact = evaluate(layer, reference, layer.inputs(torch.float64))
    for name, truth in exact.items():
        tolerance = 2**-6 if name in ("gradient of x", "gradient of z") else 2e-4
        assert (actual[name] - truth).norm() <= tolerance * truth.norm(), name
    plain = evaluate(replace(layer, rounded=False), reference, layer.inputs(torch.float64))
    assert (plain["result 0"] - exact["result 0"]).norm() > 1e-3 * exact["result 0"].norm()


def test_results_repeat_and_the_threads_may_change_between_the_passes(each_kind, threads):
    layer = Layer((5, 8, 12, 12))
    inputs = layer.inputs(torch.float64, each_kind.device)
    expected = evaluate(layer, ops, inputs)
    assert_same(evaluate(layer, ops, inputs), expected)
    threads(1)
    y = layer.call(ops, inputs)[0]
    once = torch.autograd.grad(y, inputs["z"], y.detach().cos(), retain_graph=True)
    threads(3)
    torch.testing.assert_close(torch.autograd.grad(y, inputs["z"], y.detach().cos()), once)


@pytest.mark.parametrize("name", ["x", "z", "q_mu", "factor", "log_q_diag"])
def test_one_gradient_alone_is_the_same(each_kind, name):
    inputs = Layer().inputs(torch.float64, each_kind.device)
    alone = {key: tensor.detach().requires_grad_(key == name) for key, tensor in inputs.items()}
    actual, expected = (evaluate(Layer(), ops, each) for each in (alone, inputs))
    torch.testing.assert_close(actual[f"gradient of {name}"], expected[f"gradient of {name}"])


@pytest.mark.parametrize("normalise", ["batch", "running"])
@pytest.mark.parametrize("max_pool", [(1, 1), (2, 2)])
def test_the_reference_normalises_one_image_with_the_right_gradients(normalise, max_pool):
    layer = Layer((1, 2, 6, 5), inducing=3, outputs=2, max_pool=max_pool, normalise=normalise)
    inputs = layer.inputs(torch.float64)

    def samples(*tensors):
        return layer.results(reference, dict(zip(inputs, tensors, strict=True)))[0]

    assert torch.autograd.gradcheck(samples, tuple(inputs.values()))
    assert_accurate(layer, inputs)


@pytest.mark.parametrize("normalise", ["batch", "running", ""])
@pytest.mark.parametrize("noise", ["key", "own", "shared"])
@pytest.mark.parametrize("images", [(0, 2, 6, 5), (1, 2, 3, 3)], ids=["no image", "one value"])
def test_the_reference_agrees_on_a_batch_without_a_spread(normalise, noise, images):
    layer = Layer(images, pool=(2, 1), noise=noise, normalise=normalise, linear=True)
    inputs = layer.inputs(torch.float64)
    outcomes = []
    for module in ops, reference:
        results = layer.results(module, inputs)
        outcomes.append((results, torch.autograd.grad(results[0].sum(), [*inputs.values()])))
    torch.testing.assert_close(*outcomes, equal_nan=True)


def test_a_nan_reaches_what_it_would_in_torch(backend):
    layer = Layer(normalise="")
    inputs = layer.inputs(torch.float32, backend.device)
    inputs["x"].data[1, 2, 3, 4] = torch.nan
    actual, expected = (layer.results(module, inputs)[0] for module in (ops, reference))
    assert 0 < expected.isnan().sum() < expected[1].numel()
    assert torch.equal(actual.isnan(), expected.isnan())


def test_the_noise_is_standard_normal_and_independent():
    keys = torch.tensor([[0.3, 0.7], [0.3 + 2**-24, 0.7]], dtype=torch.float64)
    noise, other = (reference.normal(key, 400, 500) for key in keys)
    assert scipy.stats.kstest(noise.flatten(), "norm").pvalue > 0.01
    assert abs(noise.pow(4).mean() - 3) < 0.1
    for first, second in (
        (noise[1:], noise[:-1]),
        (noise[:, 1:], noise[:, :-1]),
        (noise[:, 2:], noise[:, :-2]),
        (noise, other),
        (noise[:, 2:], other[:, :-2]),
    ):
        assert abs((first * second).mean()) < 0.01
        assert abs((first * second).square().mean() - 1) < 0.03


def test_the_noise_comes_from_the_published_bits_of_threefry():
    """Random123's known answer for 13 rounds, with a counter and a key of zero."""
    a, b = 0x9D1C5EC6, 0x8BD50731
    radius = math.sqrt(-2 * math.log(((a >> 8) + 1) / 2**24))
    angle = ((b >> 8) - 2**24) * math.pi / 2**25
    actual = reference.normal(torch.zeros(2, dtype=torch.float64), 1, 2)[0]
    assert actual.tolist() == pytest.approx([radius * math.sin(angle), radius * math.cos(angle)])
