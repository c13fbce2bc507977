"""Deep convolutional Gaussian processes on fused CPU and CUDA kernels."""

from . import backends, data, initialise, ops, reference
from .architecture import Architecture
from .classifier import Classifier
from .layers import HiddenLayer, OutputLayer
from .likelihoods import RobustMax, Softmax
from .models import DeepConvGP, Prediction
from .settings import Settings
from .storage import load
from .training import train

__all__ = [
    "Architecture",
    "Classifier",
    "DeepConvGP",
    "HiddenLayer",
    "OutputLayer",
    "Prediction",
    "RobustMax",
    "Settings",
    "Softmax",
    "backends",
    "data",
    "initialise",
    "load",
    "ops",
    "reference",
    "train",
]
