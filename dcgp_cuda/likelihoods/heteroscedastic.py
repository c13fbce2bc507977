"""The likelihood of continuous targets whose noise depends on the image."""

import math

from torch import Tensor

from .base import Likelihood, require_shape
from .predictions import Estimate

# What a unit of the last layer's outputs is worth. It is made for logits, which reach about ±10.
_MEAN_UNIT, _NOISE_UNIT = 0.2, 0.4
_MAX_LOG = 12.0  # of the noise's variance or precision


def _split(mean: Tensor, var: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give the mean and variance of f, then the mean of g and half of its variance."""
    (f, g), (f_var, g_var) = (each.unflatten(-1, (-1, 2)).unbind(-1) for each in (mean, var))
    return _MEAN_UNIT * f, _MEAN_UNIT**2 * f_var, _NOISE_UNIT * g, _NOISE_UNIT**2 / 2 * g_var


class Heteroscedastic(Likelihood):
    """Each target is N(f, exp g), where f and g are neighbouring outputs of the last layer.

    So that layer needs two outputs for each target. y is (N, targets), and should be standardised.
    NaN stands for a value that is not known.
    """

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """Sum E[log N(y | f, exp g)] over the known targets, in closed form."""
        f, f_var, g, half_g_var = _split(mean, var)
        require_shape(y, f.shape[-2:])
        g = g.clamp_min(-_MAX_LOG)  # targets without noise would drive it down for ever
        misfit = ((y.nan_to_num() - f).square() + f_var) * (half_g_var - g).exp()
        return -0.5 * (misfit + g + math.log(2 * math.pi)).masked_fill(y.isnan(), 0).sum(-1)

    def predictive(self, mean: Tensor, var: Tensor) -> Estimate:
        """Give the mean and variance of each target, noise included."""
        f, f_var, g, half_g_var = _split(mean, var)
        centre, noise = f.mean(0), (g + half_g_var).clamp(-_MAX_LOG, _MAX_LOG).exp()
        return Estimate(centre, (f_var + noise + (f - centre).square()).mean(0))
