"""Layers that are large enough for the CPU's kernels to take Winograd's way."""

from dataclasses import replace

import pytest
import torch

from dcgp_cuda import ops, reference, selfcheck
from tests.conftest import CPU, running_on
from tests.helpers import evaluate
from tests.ops.test_layer import Layer

WIDE = Layer((12, 32, 7, 7), padding=(1, 1), inducing=64, outputs=3)
LAYERS = {
    "whole vectors": WIDE,
    "ragged sizes": Layer((4, 35, 13, 15), padding=(0, 1), inducing=59, max_pool=(3, 2), seed=1),
    "several groups": replace(WIDE, images=(13, 32, 7, 7), max_pool=(1, 1)),
    "all at once": replace(WIDE, pool=(2, 1), draws=2, full=True, linear=True, kernel="matern32"),
    "distances that are not saved": replace(WIDE, images=(12, 16, 7, 7), inducing=260, outputs=1),
}


@pytest.fixture(autouse=True)
def _on_one_thread(threads):
    """More would need more images."""
    threads(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_it_meets_the_accuracy_rule_on_each_instruction_set(name, dtype):
    layer = LAYERS[name]
    inputs = layer.inputs(dtype)
    rule = selfcheck.standard(layer.call, inputs, layer.seed + 1)
    for backend in CPU:
        with running_on(backend):
            found = evaluate(layer, ops, inputs)
        for key, (truth, allowed) in rule.items():
            assert (found[key][0] - truth).abs().max() <= allowed, f"{key} on {backend}"


def test_workers_that_share_the_images_agree_with_one(threads):
    layer = replace(WIDE, images=(41, 32, 7, 7))
    inputs = layer.inputs(torch.float64)
    expected = evaluate(layer, ops, inputs)
    threads(3)
    with running_on(CPU[0]):
        torch.testing.assert_close(evaluate(layer, ops, inputs), expected)


@pytest.mark.parametrize("name", LAYERS)
def test_those_layers_do_take_that_way(name):
    """One image alone takes the direct way, so it differs from its batch, by rounding alone."""
    layer = replace(LAYERS[name], noise="shared", draws=1, normalise="")
    inputs = layer.inputs(torch.float32)
    together = layer.results(ops, inputs)[0][:1]
    alone = layer.results(ops, inputs | {"x": inputs["x"][:1]})[0]
    assert 0 < (together - alone).abs().max() < 1e-3


@pytest.mark.parametrize("wanted", ["x", "z", "q_mu"])
def test_any_gradient_may_be_asked_for_alone(wanted):
    inputs = WIDE.inputs(torch.float64)
    expected = evaluate(WIDE, ops, inputs)[f"gradient of {wanted}"]
    inputs = {name: t.detach().requires_grad_(name == wanted) for name, t in inputs.items()}
    torch.testing.assert_close(evaluate(WIDE, ops, inputs)[f"gradient of {wanted}"], expected)


def test_a_wild_pixel_does_not_spoil_the_patches_beside_it():
    inputs = WIDE.inputs(torch.float32)
    inputs["x"].detach()[3, 2, 2, 2] = 1e7
    found = evaluate(WIDE, ops, inputs)
    exact = {name: t.detach().double().requires_grad_() for name, t in inputs.items()}
    for name, truth in evaluate(WIDE, reference, exact).items():
        assert (found[name] - truth).abs().max() <= 1e-3 * truth.abs().max(), name
