"""The models among torch's own modules and transforms."""

import pytest
import torch
from torch import nn

from dcgp_cuda import HiddenLayer, Sample
from tests.training.test_fit import X, Y, new_model


def test_a_sample_trains_between_a_users_own_modules():
    torch.manual_seed(0)
    layer = HiddenLayer(torch.randn(8, 2, 3, 3), 3, lengthscale=4.0, max_pool=2, normalise=True)
    network = nn.Sequential(nn.Conv2d(1, 2, 1), Sample(layer), nn.Flatten(), nn.Linear(27, 3))
    optimiser = torch.optim.Adam(network.parameters(), 0.05)
    for _ in range(60):
        optimiser.zero_grad()
        (nn.functional.cross_entropy(network(X), Y) + 1e-4 * layer.kl()).backward()
        optimiser.step()
    assert all(each.grad.any() for each in network.parameters())
    statistics = layer.running_statistics.clone()
    assert statistics[0].all()
    first, second = network.eval()(X), network(X)
    assert (first.argmax(1) == Y).double().mean() > 0.9
    assert not torch.equal(first, second)
    assert torch.equal(layer.running_statistics, statistics)


def test_a_sample_has_the_moments_that_the_layer_gives():
    torch.manual_seed(0)
    layer = HiddenLayer(torch.randn(8, 1, 3, 3), 2, lengthscale=4.0).requires_grad_(False)
    layer.q_mu.normal_()
    mean, var = layer(X[:1, :, :4, :4])
    samples = Sample(layer)(X[:1, :, :4, :4].expand(10_000, -1, -1, -1))
    torch.testing.assert_close(samples.mean(0), mean[0], rtol=0, atol=0.04)
    torch.testing.assert_close(samples.var(0), var[0], rtol=0.06, atol=0)


@pytest.fixture
def model():
    model = new_model()
    nn.init.normal_(model.output.q_mu, generator=torch.manual_seed(0))
    return model


def seeded(function, *arguments):
    torch.manual_seed(0)
    return function(*arguments)


def test_an_exported_model_takes_any_batch(model):
    shapes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(model.eval(), (X[:3],), dynamic_shapes=shapes).module()
    for x in X[:1], X[:3], X:
        torch.testing.assert_close(seeded(exported, x), seeded(model, x))


def test_a_compiled_model_has_the_same_values_and_gradients(model):
    torch.compiler.reset()
    results = []
    for function in torch.compile(model, fullgraph=True, backend="aot_eager"), model:
        mean, var = seeded(function, X)
        gradients = torch.autograd.grad((mean * var).sum(), [*model.parameters()])
        results.append([mean, var, *gradients])
    torch.testing.assert_close(*results)
