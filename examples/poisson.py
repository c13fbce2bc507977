"""Counts the blobs in images, with a likelihood of its own. Run: python examples/poisson.py"""

import torch

from dcgp_cuda import Architecture, Likelihood, Settings, fit, initialise


class Poisson(Likelihood):
    """y ~ Poisson(exp f). The moments of f are (samples, N, 1)."""

    def expected_log_prob(self, mean, var, y):
        mean, var = mean[..., 0], var[..., 0]
        return y * mean - torch.exp(mean + var / 2) - torch.lgamma(y + 1)

    def predictive(self, mean, var):
        return torch.exp(mean + var / 2).mean(0)[:, 0]  # the expected count


def blobs(count):
    """Make standardised 12×12 images, and the number of blobs in each."""
    centres = (torch.rand(count, 1, 12, 12) < 0.06 * torch.rand(count, 1, 1, 1)).float()
    bell = torch.tensor([0.5, 1.0, 0.5])
    images = torch.conv2d(centres, torch.outer(bell, bell)[None, None], padding=1)
    images += 0.1 * torch.randn_like(images)
    return (images - 0.1) / 0.3, centres.sum((1, 2, 3))


torch.manual_seed(0)
(x, y), (test_x, test_y) = blobs(2000), blobs(500)
layers = Architecture("3:1,3:1", inducing=32, channels=4)
model = initialise.from_data(x, 1, layers, likelihood=Poisson())
fit(model, x, y, Settings(steps=300))

error = (model.predict(test_x) - test_y).abs().mean()
constant_error = (y.median() - test_y).abs().mean()
print(f"Mean absolute error: {error:.2f} blobs, against {constant_error:.2f} for a constant")
