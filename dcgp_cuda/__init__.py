"""Deep convolutional Gaussian processes on fused CPU and CUDA kernels.

`__init__.pyi` lists the public names. Each is imported on first use, so the core loads no reader of
files, and the command can take charge of Ctrl-C before torch loads.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# These need an extra, which `from dcgp_cuda import *` must not.
__all__ = [name for name in __all__ if name not in ("export", "gpytorch", "plots")]
