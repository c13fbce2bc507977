"""The likelihood of several labels for one image."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .base import Likelihood, require_shape
from .predictions import LabelPrediction, as_two_classes, entropy

_POINTS = 20  # of the Gauss–Hermite quadrature
_VARIANCE_FLOOR = 1e-10


class Bernoulli(Likelihood):
    """Each label is present or absent by itself: p(label r | f) = sigmoid(f_r + offset_r).

    y is (N, labels), of zeros and ones. NaN stands for a label that is not known.

    Args:
        labels: How many there are. The last layer needs an output for each.
        smoothing: The fraction of each training label that is replaced by its base rate.

    Attributes:
        offset: (labels,): fixed log odds, zero at first. `set_base_rate` sets them from the data,
            so that f need not learn how rare each label is.
    """

    offset: Tensor
    nodes: Tensor
    weights: Tensor

    def __init__(self, labels: int, smoothing: float = 0.0) -> None:
        super().__init__()
        self.smoothing = smoothing
        nodes, weights = np.polynomial.hermite_e.hermegauss(_POINTS)
        self.register_buffer("offset", torch.zeros(labels))
        self.register_buffer("nodes", torch.tensor(nodes), persistent=False)
        self.register_buffer("weights", torch.tensor(weights / weights.sum()), persistent=False)

    def set_base_rate(self, y: Tensor) -> None:
        """Set each label's offset to its log odds in the (N, labels) training labels."""
        self.offset.copy_(((y.nansum(0) + 1) / (y.isfinite().sum(0) + 2)).logit())

    def _logits(self, mean: Tensor, var: Tensor) -> Tensor:
        """The logits at the quadrature's nodes, which make a new last axis."""
        sd = (var + _VARIANCE_FLOOR).sqrt()
        return torch.addcmul((mean + self.offset)[..., None], sd[..., None], self.nodes.to(mean))

    def expected_log_prob(self, mean: Tensor, var: Tensor, y: Tensor) -> Tensor:
        """Sum E[log p(y_r | f_r)] over the known labels, by Gauss–Hermite quadrature."""
        require_shape(y, mean.shape[-2:])
        y = y.to(mean)
        smoothed = y.nan_to_num().lerp(self.offset.to(mean).sigmoid(), self.smoothing)
        softplus = functional.softplus(self._logits(mean, var)) @ self.weights.to(mean)
        return (smoothed * (mean + self.offset) - softplus).masked_fill(y.isnan(), 0).sum(-1)

    def predictive(self, mean: Tensor, var: Tensor) -> LabelPrediction:
        """Give each label's probability. The entropies are sums over the labels."""
        at_nodes, weights = self._logits(mean, var).sigmoid(), self.weights.to(mean)
        probs = (at_nodes @ weights).mean(0).clamp(1e-15, 1 - 1e-15)
        noise = (entropy(as_two_classes(at_nodes)) @ weights).mean(0).sum(1)
        total = LabelPrediction.entropy_of(probs)
        return LabelPrediction(probs, total, (total - noise).clamp_min(0))
