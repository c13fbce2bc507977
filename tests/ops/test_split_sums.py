"""Sums that the CUDA kernels share out among warps or blocks only once they are long."""

import pytest
import torch

from bench.speed.problems import Problem
from dcgp_cuda import ops, reference
from dcgp_cuda.ops.update import ParameterGroup
from tests.helpers import assert_accurate, assert_accurate_at_shape
from tests.ops.test_layer import Layer
from tests.ops.test_update import normal, start


@pytest.mark.parametrize("outputs", [2, 65], ids=["over 32 parts", "several values a thread"])
def test_the_statistics_of_many_values(each_kind, outputs):
    layer = Layer((7, 1, 26, 27), max_pool=(1, 1), inducing=2, outputs=outputs)
    assert_accurate(layer, layer.inputs(torch.float64, each_kind.device))


@pytest.mark.parametrize("inducing", [9, 40])
def test_the_terms_of_a_long_distance(backend, inducing):
    """D = 315 is a slab that eight warps share, and one that leaves some of them no terms."""
    assert_accurate_at_shape(Problem("sum", (3, 35, 4, 4), inducing=inducing), backend.device)


def test_muons_gram_matrix_in_two_to_four_parts(each_kind):
    shapes = (35, 129), (300, 7), (9, 530)
    gradients, moved = normal(*shapes, device=each_kind.device, dtype=torch.float64), []
    for module in ops, reference:
        values, _, _, update = start(module, gradients, [ParameterGroup(muon=True)] * len(shapes))
        update(gradients, gradients[0].new_ones(()))
        moved.append(values)
    assert all(value.any() for value in moved[0])
    torch.testing.assert_close(*moved, rtol=1e-9, atol=1e-11)
