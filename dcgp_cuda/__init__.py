"""Deep convolutional Gaussian processes on fused CPU and CUDA kernels."""

from typing import TYPE_CHECKING, Any

from . import backends, data, ops, reference
from .data import Table
from .images import initialise
from .images.architecture import Architecture
from .images.classifier import Classifier
from .images.fit import train
from .images.settings import Settings
from .loading import load
from .models import priors
from .models.categorical import RobustMax, Softmax
from .models.convolutional import DeepConvGP, Prediction
from .models.dense import DeepGP
from .models.dense_layers import DenseLayer
from .models.exact import ExactGP
from .models.gplvm import BayesianGPLVM
from .models.layers import HiddenLayer, OutputLayer
from .tables.fit import regress
from .tables.regressor import Regressor
from .tables.settings import RegressionSettings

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
    from .tables.estimator import DeepGPRegressor
else:

    def __getattr__(name: str) -> Any:
        """scikit-learn is slow to import, so the estimator comes on demand."""
        if name != "DeepGPRegressor":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .tables.estimator import DeepGPRegressor

        return DeepGPRegressor
