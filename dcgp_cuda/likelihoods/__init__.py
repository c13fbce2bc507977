"""Likelihoods, which link the last layer's outputs f to the observations y."""

from .base import Likelihood
from .bernoulli import Bernoulli
from .categorical import Categorical, RobustMax, Softmax
from .gaussian import Gaussian, Mixture
from .heteroscedastic import Heteroscedastic
from .predictions import Estimate, Forecast, LabelPrediction, Prediction

__all__ = [
    "Bernoulli",
    "Categorical",
    "Estimate",
    "Forecast",
    "Gaussian",
    "Heteroscedastic",
    "LabelPrediction",
    "Likelihood",
    "Mixture",
    "Prediction",
    "RobustMax",
    "Softmax",
]
