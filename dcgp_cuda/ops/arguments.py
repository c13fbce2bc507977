"""Checks on the operators' arguments, shared by `ops` and `reference`."""

import math
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import kernels
from ..backends import COVARIANCES
from ..errors import BackendError

Pair = int | tuple[int, int]
Scalar = Tensor | float

RELATIVE_JITTER = 1e-4  # of the kernel's variance; enough for float32 patch kernels
_WHOLE = (int, Integral, torch.SymInt)  # int comes first because it is quick to check
_HALF = (torch.float16, torch.bfloat16)


def pair(name: str, value: Pair, minimum: int) -> tuple[int, int]:
    """Read an int, or a pair of ints, as (rows, columns).

    Args:
        name: The argument's name, for an error message.
        value: What was given for it.
        minimum: The smallest value that is allowed.

    Returns:
        The two ints.
    """
    both = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(both) != 2 or not (isinstance(both[0], _WHOLE) and isinstance(both[1], _WHOLE)):
        raise TypeError(f"{name} must be an int or a (rows, columns) pair of ints; found {value!r}")
    if min(both) < minimum:
        raise ValueError(f"{name} must be at least {minimum}; found {value!r}")
    return int(both[0]), int(both[1])


def by_axis(**pairs: tuple[int, int]) -> dict[str, int]:
    """Turn pairs into an operator's options: pad=(1, 2) becomes pad_h=1 and pad_w=2."""
    options = {}
    for name, (rows, columns) in pairs.items():
        options[f"{name}_h"], options[f"{name}_w"] = rows, columns
    return options


def functor_index(kernel: str) -> int:
    """Return the number by which C++ knows a covariance function, given its name."""
    if kernels.named(kernel).name not in COVARIANCES:
        raise BackendError(f"this build has no functor {kernel!r}: add it to csrc/covariance.h")
    return COVARIANCES.index(kernel)


def cast_up(*arguments: Any) -> list[Any]:
    """Cast half-precision tensors to float32 under autocast, as torch's own cdist and exp do.

    Args:
        *arguments: Anything. All but those tensors pass unchanged.

    Returns:
        The arguments, in order.
    """
    return [
        a.float()
        if getattr(a, "dtype", None) in _HALF and torch.is_autocast_enabled(a.device.type)
        else a
        for a in arguments
    ]


def check_tensor(
    name: str, tensor: Tensor, x: Tensor, shape: tuple[int | str, ...], x_name: str = "x"
) -> None:
    """Raise an error that names the argument, unless it is a real tensor that fits.

    Args:
        name: The argument's name.
        tensor: What was given for it.
        x: The tensor whose dtype and device it must have.
        shape: The shape that it must have. A string stands for any size.
        x_name: The name of `x`.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; found {type(tensor).__name__}")
    if tensor.dtype not in (torch.float32, torch.float64):
        raise TypeError(f"{name} must be float32 or float64; found {tensor.dtype}")
    if tensor.dtype != x.dtype:
        raise TypeError(f"{name} is {tensor.dtype} but {x_name} is {x.dtype}; convert one of them")
    if tensor.device != x.device:
        raise ValueError(
            f"{name} is on {tensor.device} but {x_name} is on {x.device}; move one of them"
        )
    actual = tensor.shape
    fits = len(actual) == len(shape)
    for size, has in zip(shape, actual, strict=False):
        fits = fits and (isinstance(size, str) or size == has)
    if not fits:
        expected = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape ({expected}); found {tuple(tensor.shape)}")


def scalar(name: str, value: Scalar, x: Tensor) -> Tensor:
    """Return a positive number, or a 0-d tensor, as a 0-d tensor with the dtype and device of x.

    A tensor's value is not checked, as that would make the host wait for a GPU.
    """
    if not isinstance(value, Tensor) and isinstance(value, Real):
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite; found {value}")
        return x.new_full((), value)
    (tensor,) = cast_up(value)
    check_tensor(name, tensor, x, ())
    return tensor


class Patches(NamedTuple):
    """How a batch of images is cut into patches. Each attribute is (rows, columns).

    Attributes:
        size: A patch's size, (h, w).
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.
        grid: The number of patches, (Ho, Wo).
    """

    size: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    grid: tuple[int, int]

    @property
    def window(self) -> dict[str, int]:
        """The options of an operator that takes images which are already padded."""
        return by_axis(patch=self.size, stride=self.stride)

    @property
    def padded_window(self) -> dict[str, int]:
        """The options of an operator that pads the images itself."""
        return self.window | by_axis(pad=self.padding)

    def pad(self, x: Tensor) -> Tensor:
        """Return (N, C, H, W) images with the padding around them."""
        rows, columns = self.padding
        return functional.pad(x, (columns, columns, rows, rows)) if rows or columns else x


def patches_of(x: Tensor, size: Pair, stride: Pair, padding: Pair) -> Patches:
    """Check a batch of images, and work out how patches of a given size cover it.

    Args:
        x: The images, (N, C, H, W).
        size: A patch's size.
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.

    Returns:
        The patches' geometry.
    """
    check_tensor("x", x, x, ("N", "C", "H", "W"))
    return _cut(x, size, stride, padding, "patch_size")


def _cut(x: Tensor, size: Pair, stride: Pair, padding: Pair, name: str) -> Patches:
    if x.shape[1] == 0:
        raise ValueError(f"x must have at least one channel; found shape {tuple(x.shape)}")
    size, stride = pair(name, size, 1), pair("stride", stride, 1)
    padding = pair("padding", padding, 0)
    height, width = x.shape[2] + 2 * padding[0], x.shape[3] + 2 * padding[1]
    if size[0] > height or size[1] > width:
        raise ValueError(
            f"{name} is {size[0]}×{size[1]}, which is larger than x's "
            f"{height}×{width} images, padding included"
        )
    grid = (height - size[0]) // stride[0] + 1, (width - size[1]) // stride[1] + 1
    return Patches(size, stride, padding, grid)


def patches_like(x: Tensor, z: Tensor, stride: Pair, padding: Pair) -> Patches:
    """Check images and inducing patches, and work out how patches of their size cover the images.

    Args:
        x: The images, (N, C, H, W).
        z: The inducing patches, (M, C, h, w).
        stride: The step from one patch to the next.
        padding: The zeros on each side of an image.

    Returns:
        The patches' geometry.
    """
    check_tensor("x", x, x, ("N", "C", "H", "W"))
    check_tensor("z", z, x, ("M", "C", "h", "w"))
    if z.shape[1] != x.shape[1]:
        raise ValueError(f"z has {z.shape[1]} channels but x has {x.shape[1]}; they must agree")
    if z.shape[0] == 0:
        raise ValueError("z must hold at least one inducing patch")
    return _cut(x, (z.shape[2], z.shape[3]), stride, padding, "the patch size of z")


def check_posterior(x: Tensor, z: Tensor, q_mu: Tensor, q_sqrt: Tensor) -> None:
    """Check q_mu, (R, M), and q_sqrt, (R, M) or (R, M, M), against x and z."""
    check_tensor("q_mu", q_mu, x, ("R", z.shape[0]))
    full = isinstance(q_sqrt, Tensor) and q_sqrt.ndim == 3
    check_tensor("q_sqrt", q_sqrt, x, (*q_mu.shape, z.shape[0]) if full else tuple(q_mu.shape))


def check_packed(
    x: Tensor, z: Tensor, factor: Tensor, q_mu: Tensor, q_diag: Tensor, q_lower: Tensor | None
) -> None:
    """Check L⁻¹, q_mu and the packed S against x and z."""
    m = z.shape[0]
    check_tensor("factor", factor, x, (m, m))
    check_tensor("q_mu", q_mu, x, ("R", m))
    check_tensor("q_diag", q_diag, x, tuple(q_mu.shape))
    if q_lower is not None:
        check_tensor("q_lower", q_lower, x, (q_mu.shape[0], m * (m - 1) // 2))


class Prior(NamedTuple):
    """What a layer's k(Z, Z) + jitter·I depends on, as the layer stores it.

    Attributes:
        z: The inducing patches, (M, C, h, w).
        log_lengthscale: 0-d, or None for a lengthscale of 1.
        log_variance: 0-d.
        jitter: What is added to the diagonal. None means 1e-4 · variance.
        locations: The inducing patches' positions in an image, (M, 2), or None.
        log_position_lengthscale: 0-d, with `locations`. The squared distance between two
            positions, divided by the square of this lengthscale, is added to r².
        rounded: Whether z is first rounded to bfloat16.
        kernel: The name of the covariance function.
    """

    z: Tensor
    log_lengthscale: Tensor | None
    log_variance: Tensor
    jitter: float | None = None
    locations: Tensor | None = None
    log_position_lengthscale: Tensor | None = None
    rounded: bool = False
    kernel: str = "rbf"


Posterior = tuple[Tensor, Tensor, Tensor | None]
"""A layer's q_mu (R, M), log_q_diag (R, M), and raw_q_lower (R, M(M − 1)/2) or None."""


def check_prior(prior: Prior, x: Tensor, x_name: str = "x") -> None:
    """Check the shapes of a prior's tensors, and that they have the dtype and device of x."""
    check_tensor("z", prior.z, x, ("M", "C", "h", "w"), x_name)
    if 0 in prior.z.shape:
        raise ValueError(f"z must not be empty; found shape {tuple(prior.z.shape)}")
    check_tensor("log_variance", prior.log_variance, x, (), x_name)
    if prior.log_lengthscale is not None:
        check_tensor("log_lengthscale", prior.log_lengthscale, x, (), x_name)
    if prior.locations is not None and prior.log_position_lengthscale is not None:
        check_tensor("locations", prior.locations, x, (prior.z.shape[0], 2), x_name)
        check_tensor("log_position_lengthscale", prior.log_position_lengthscale, x, (), x_name)
    elif prior.locations is not None or prior.log_position_lengthscale is not None:
        raise ValueError("locations and log_position_lengthscale go together; found only one")


def check_noise(noise: Tensor, x: Tensor, images: int, cells: tuple[int, ...]) -> None:
    """Check that noise is a key, or has rows of `cells` that the images can share equally."""
    is_key = isinstance(noise, Tensor) and noise.ndim == 1
    check_tensor("noise", noise, x, (2,) if is_key else ("groups", *cells))
    if not is_key and images and (not noise.shape[0] or images % noise.shape[0]):
        raise ValueError(f"noise has {noise.shape[0]} rows, which must divide draws · N = {images}")


def _check_whole(name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.dtype != torch.int64 or tensor.device != x.device or tensor.shape != shape:
        raise ValueError(
            f"{name} must be int64 on {x.device} with shape {shape}; "
            f"found {tensor.dtype} on {tensor.device} with shape {tuple(tensor.shape)}"
        )


def check_batch(pixels: Tensor, mean: Tensor, std: Tensor, *optional: Tensor | None) -> None:
    """Check the arguments of `prepare_batch`. The optional ones are zca, moves, flips and cuts."""
    check_tensor("mean", mean, mean, ("C", 1, 1))
    if pixels.ndim != 4 or pixels.shape[1] != mean.shape[0] or pixels.device != mean.device:
        raise ValueError(
            f"the images must have shape (N, {mean.shape[0]}, H, W) and be on {mean.device}; "
            f"found {tuple(pixels.shape)} on {pixels.device}"
        )
    (n, c), (zca, moves, flips, cuts) = pixels.shape[:2], optional
    reals = {"std": std, "zca": zca, "flips": flips, "cuts": cuts}
    shapes = (c, 1, 1), (c, c, 5, 5), (n, 1), (2, n)
    for (name, tensor), shape in zip(reals.items(), shapes, strict=True):
        if tensor is not None:
            check_tensor(name, tensor, mean, shape, "mean")
    if moves is not None:
        _check_whole("moves", moves, mean, (2, n, 1))


def check_classes(
    mean: Tensor,
    var: Tensor,
    y: Tensor | None,
    name: str,
    points: Tensor,
    shape: tuple[int | str, ...],
) -> None:
    """Check a likelihood's moments and labels, and its `points` against their name and shape."""
    check_tensor("mean", mean, mean, ("draws", "N", "R"))
    check_tensor("var", var, mean, tuple(mean.shape), "mean")
    if y is not None:
        _check_whole("y", y, mean, (mean.shape[1],))
    check_tensor(name, points, mean, shape, "mean")
    if mean.shape[2] == 0 or any(
        isinstance(axis, str) and size == 0 for axis, size in zip(shape, points.shape, strict=True)
    ):
        raise ValueError(f"there must be at least one class, and one point in {name}")


def absolute_jitter(jitter: Scalar | None, variance: Tensor) -> Tensor:
    """Return the jitter as a 0-d tensor in float64, like the rest of the M×M algebra."""
    if jitter is None:
        return RELATIVE_JITTER * variance.double()
    if isinstance(jitter, Tensor):
        return scalar("jitter", jitter, variance).double()
    if not 0 <= jitter < math.inf:
        raise ValueError(f"jitter must be finite and not negative; found {jitter}")
    return variance.new_full((), jitter, dtype=torch.float64)


def centre_of(z: Tensor) -> Tensor:
    """Return each channel's mean over z, as (1, C, 1, 1).

    Taking it off both a and b keeps |a|² + |b|² − 2a·b from cancelling.
    """
    return z.detach().mean((0, 2, 3), keepdim=True).nan_to_num(0, 0, 0)
