"""Deep convolutional Gaussian processes on fused CPU and CUDA kernels."""

from typing import TYPE_CHECKING, Any

from . import backends, data, initialise, ops, reference
from .architecture import Architecture
from .classifier import Classifier
from .data import Table
from .layers import HiddenLayer, OutputLayer
from .likelihoods import RobustMax, Softmax
from .models import DeepConvGP, Prediction
from .regression import priors
from .regression.deep import DeepGP
from .regression.exact import ExactGP
from .regression.fitting import regress
from .regression.gplvm import BayesianGPLVM
from .regression.layers import DenseLayer
from .regression.regressor import Regressor
from .regression.settings import RegressionSettings
from .settings import Settings
from .storage import load
from .training import train

__all__ = [
    "Architecture",
    "BayesianGPLVM",
    "Classifier",
    "DeepConvGP",
    "DeepGP",
    "DeepGPRegressor",
    "DenseLayer",
    "ExactGP",
    "HiddenLayer",
    "OutputLayer",
    "Prediction",
    "RegressionSettings",
    "Regressor",
    "RobustMax",
    "Settings",
    "Softmax",
    "Table",
    "backends",
    "data",
    "initialise",
    "load",
    "ops",
    "priors",
    "reference",
    "regress",
    "train",
]

if TYPE_CHECKING:
    from .regression.estimator import DeepGPRegressor
else:

    def __getattr__(name: str) -> Any:
        """scikit-learn is slow to import, so the estimator comes on demand."""
        if name != "DeepGPRegressor":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .regression.estimator import DeepGPRegressor

        return DeepGPRegressor
