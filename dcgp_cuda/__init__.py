"""Deep convolutional Gaussian processes on fused CPU and CUDA kernels."""

from . import ops, reference

__all__ = ["ops", "reference"]
