"""What a model asks of a likelihood."""

from typing import Any

from torch import Tensor

from ..modules import FusedModule


class Likelihood(FusedModule):
    """The distribution p(y | f) of an observation y, given the last layer's outputs f.

    To train with a likelihood of your own, subclass this and write `expected_log_prob`. Add
    `predictive` if the model is to predict y. It is a `torch.nn.Module`, so its parameters are
    trained with the model's.

    Both methods get a Gaussian over f for each sample through the hidden layers. Its mean and
    variance have the shape (samples, N, R), for N images and R outputs.

    `expected_log_prob` may sample. `torch.randn` then follows `torch.manual_seed`, and
    `torch.randn(shape, **dcgp_cuda.modules.noise_on(mean.device))` follows the run's own seed.
    """

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """Compute E[log p(y | f)] for f ~ N(mean, var), the data's term in the ELBO.

        Args:
            mean: The means of f, (samples, N, R).
            var: The variances of f, (samples, N, R).
            y: The observations, with N rows.

        Returns:
            A value for each sample and image, (samples, N).
        """
        raise NotImplementedError(f"{type(self).__name__} needs the method expected_log_prob")

    def predictive(self, mean: Tensor, var: Tensor) -> Any:
        """Give the distribution of y, where f is an equal mixture of the samples' Gaussians.

        Args:
            mean: The means of f, (samples, N, R).
            var: The variances of f, (samples, N, R).

        Returns:
            Whatever describes y. `DeepConvGP.predict` hands it on.
        """
        raise NotImplementedError(
            f"to predict y, {type(self).__name__} needs the method predictive"
        )


def require_shape(y: Tensor, shape: tuple[int, ...]) -> None:
    """Refuse observations of another shape, which would broadcast to a wrong result."""
    if y.shape != shape:
        raise ValueError(f"y must have shape {tuple(shape)}; found {tuple(y.shape)}")
