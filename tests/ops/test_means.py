"""`hidden_layer` without noise, which passes the means on."""

from dataclasses import dataclass

import pytest
import torch

from dcgp_cuda import ops, reference
from tests.helpers import assert_accurate
from tests.ops.test_layer import Layer


@dataclass(frozen=True)
class Means(Layer):
    def call(self, module, inputs):
        x, normal, r = inputs["x"], self.normal(1), self.outputs
        return module.hidden_layer(
            **{"raw_q_lower": None} | inputs,
            noise=None,
            mean_filter=0.1 * normal(r, x.shape[1], *self.patch).to(x) if self.linear else None,
            normalise=(normal(r).to(x), normal(r).exp().to(x)),
            **{name: getattr(self, name) for name in ("padding", "pool", "max_pool", "draws")},
        )[:1]


LAYERS = {
    "usual": Means(),
    "all at once": Means(pool=(2, 1), draws=2, full=True, linear=True, padding=(1, 2)),
    "by Winograd, though narrow": Means((12, 16, 6, 6), padding=(1, 1), inducing=48),
    "by Winograd": Means((12, 32, 7, 7), padding=(1, 1), inducing=70, outputs=17),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_short_way_meets_the_accuracy_rule(backend, threads, name):
    """Without gradients, the kernels fold L⁻¹ into q_mu."""
    layer = LAYERS[name]
    threads(1)
    with torch.no_grad():
        (found,) = layer.call(ops, layer.inputs(torch.float32, backend.device))
        (plain,), (truth,) = (
            layer.call(reference, layer.inputs(dtype)) for dtype in (torch.float32, torch.float64)
        )
        torch.testing.assert_close(
            layer.call(ops, layer.inputs(torch.float64, backend.device))[0].cpu(), truth
        )
    assert (found.cpu() - truth).abs().max() <= 3 * (plain - truth).abs().max()


def test_the_means_have_gradients(each_kind):
    layer = Means(pool=(2, 1), linear=True)
    inputs = layer.inputs(torch.float64, each_kind.device)
    inputs["log_q_diag"].requires_grad_(False)

    class WithoutVariance:
        seed = 0

        def call(self, module, own):
            return layer.call(module, own | {"log_q_diag": inputs["log_q_diag"].to(own["x"])})

    assert_accurate(WithoutVariance(), {k: t for k, t in inputs.items() if t.requires_grad})


@pytest.mark.parametrize("module", [ops, reference])
def test_they_are_what_a_noise_of_zero_gives(module):
    layer = Layer()
    inputs = {"raw_q_lower": None} | layer.inputs(torch.float64)
    zeros = torch.zeros(1, layer.outputs, *layer.cells(), dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(
            module.hidden_layer(**inputs, noise=None, max_pool=2)[0],
            ops.hidden_layer(**inputs, noise=zeros, max_pool=2)[0],
        )
