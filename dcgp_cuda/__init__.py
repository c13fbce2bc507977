"""Deep convolutional Gaussian processes on fused CPU and CUDA kernels.

Names are imported on first use, so that the command can take charge of Ctrl-C before torch loads.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

__all__ = [
    "Architecture",
    "BayesianGPLVM",
    "Classifier",
    "DeepConvGP",
    "DeepConvGPClassifier",
    "DeepGP",
    "DeepGPRegressor",
    "DenseLayer",
    "Estimate",
    "ExactGP",
    "HiddenLayer",
    "ImageModel",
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

_HOMES = {
    "Table": ".data",
    "DeepConvGPClassifier": ".estimators",
    "DeepGPRegressor": ".estimators",
    "initialise": ".images",
    "Architecture": ".images.architecture",
    "Classifier": ".images.learner",
    "ImageModel": ".images.learner",
    "train": ".images.fit",
    "Settings": ".images.settings",
    "load": ".loading",
    "priors": ".models",
    "RobustMax": ".models.categorical",
    "Softmax": ".models.categorical",
    "DeepConvGP": ".models.convolutional",
    "Estimate": ".models.predictions",
    "Prediction": ".models.predictions",
    "DeepGP": ".models.dense",
    "DenseLayer": ".models.dense_layers",
    "ExactGP": ".models.exact",
    "BayesianGPLVM": ".models.gplvm",
    "HiddenLayer": ".models.hidden",
    "OutputLayer": ".models.output",
    "regress": ".tables.fit",
    "Regressor": ".tables.regressor",
    "RegressionSettings": ".tables.settings",
}

if TYPE_CHECKING:
    from . import backends, data, ops, reference
    from .data import Table
    from .estimators import DeepConvGPClassifier, DeepGPRegressor
    from .images import initialise
    from .images.architecture import Architecture
    from .images.fit import train
    from .images.learner import Classifier, ImageModel
    from .images.settings import Settings
    from .loading import load
    from .models import priors
    from .models.categorical import RobustMax, Softmax
    from .models.convolutional import DeepConvGP
    from .models.dense import DeepGP
    from .models.dense_layers import DenseLayer
    from .models.exact import ExactGP
    from .models.gplvm import BayesianGPLVM
    from .models.hidden import HiddenLayer
    from .models.output import OutputLayer
    from .models.predictions import Estimate, Prediction
    from .tables.fit import regress
    from .tables.regressor import Regressor
    from .tables.settings import RegressionSettings
else:

    def __getattr__(name: str) -> Any:
        if name in _HOMES:
            return getattr(__import__(__name__ + _HOMES[name], fromlist=[name]), name)
        if name.isalpha() and find_spec(f".{name}", __name__):
            return import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
