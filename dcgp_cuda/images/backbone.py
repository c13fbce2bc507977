"""A frozen pretrained network, which turns images into a small grid of features."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import backends
from ..data import Shape
from ..errors import InputError, require_extra
from . import published

GRID = 4  # the features are averaged down to at most so many rows and columns
_TRANSFORMERS = "dinov2", "dinov2_with_registers", "vit"
KINDS = *_TRANSFORMERS, "convnext", "convnextv2", "regnet", "resnet"
_BATCH_PIXELS = 4 * 224**2  # on a CPU. A GPU takes 32 times as many.


@contextmanager
def _transformers(name: str) -> Iterator[Any]:
    """Import the library, and keep it from reporting the classifier that is left out."""
    require_extra("pretrained", "transformers")
    import transformers  # slow to import

    logging = transformers.utils.logging
    verbosity, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except MemoryError:
        raise
    except Exception as error:  # a wrong value in a config raises errors of many kinds
        raise InputError(f"cannot build the backbone {name!r}: {error}") from error
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()


def _as_grid(hidden: Tensor) -> Tensor:
    """Give (N, D, h, w) features. A transformer's class token is added to each patch's token.

    That token sums the image up better than the patches' mean does, above all for novelty.
    """
    if hidden.ndim == 4:
        return hidden
    side = math.isqrt(hidden.shape[1])
    patches = hidden[:, -(side**2) :]  # after the class token and any registers
    return (patches + hidden[:, :1]).mT.unflatten(2, (side, side))


class Backbone(nn.Module):
    """A frozen pretrained network. Calling it on raw (N, C, H, W) pixels gives their features.

    Its buffers are the network's tensors under their published names, with / for each dot. Those
    outlast the names that a release of `transformers` uses. The network itself is built from them
    when it is first needed.

    Args:
        name: The name or the folder that it came from.
        config: Its shape, as `transformers` spells it.
        side: The side of the square that images are stretched to.
        mean: For each colour, what is subtracted from the raw pixels.
        std: What they are then divided by.
        weights: Its tensors.
        shape: The (D, h, w) of an image's features. By default, it is found by running the network.
    """

    def __init__(
        self,
        name: str,
        config: dict[str, Any],
        side: int,
        mean: list[float],
        std: list[float],
        weights: dict[str, Tensor],
        shape: Shape | None = None,
    ) -> None:
        super().__init__()
        if config.get("model_type") not in KINDS or config.get("num_channels", 3) != 3:
            raise InputError(
                f"the backbone {name!r} is of the kind {config.get('model_type')!r}. It must take "
                f"colour images, and be one of {', '.join(KINDS)}."
            )
        # The other keys may name code that `transformers` would fetch.
        self.config = {
            key: value
            for key, value in config.items()
            if not key.startswith(("_", "auto_map", "quantization")) and "implementation" not in key
        }
        self.name, self.side, self.mean, self.std = name, side, mean, std
        for key, tensor in weights.items():
            self.register_buffer(key.replace(".", "/"), tensor)
        self._built: dict[torch.device, nn.Module] = {}
        self.register_load_state_dict_post_hook(_forget_network)
        channels, rows, columns = shape or self._measured_shape()
        self.shape = channels, rows, columns

    @classmethod
    def pretrained(cls, name: str, side: int | None = None) -> Self:
        """Read a network for pixels from 0 to 1, at its own image size unless `side` is given."""
        require_extra("pretrained", "transformers", "huggingface_hub")
        found = published.read(name)
        return cls(name, found.config, side or found.side, found.mean, found.std, found.weights)

    def take_pixels_from(self, black: float, white: float) -> None:
        """Make a network for pixels from 0 to 1 take them on another scale."""
        self.mean = [black + (white - black) * each for each in self.mean]
        self.std = [(white - black) * each for each in self.std]

    def description(self) -> dict[str, Any]:
        """Give the arguments, but for the weights, that build it again."""
        keys = "name", "config", "side", "mean", "std", "shape"
        return {key: getattr(self, key) for key in keys}

    def adopt(self, description: dict[str, Any]) -> None:
        """Take over the name, the image size and the scale from a network of the same shape."""
        for key in "name", "side", "mean", "std":
            setattr(self, key, description[key])

    def extra_repr(self) -> str:
        """Show its name and sizes when it is printed."""
        return f"{self.name!r}, side={self.side}, features={self.shape}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_built": {}}

    def batch_size(self) -> int:
        """Choose how many images go through the network at a time."""
        return max(1, _BATCH_PIXELS * (32 if next(self.buffers()).is_cuda else 1) // self.side**2)

    def _build(self, device: torch.device) -> nn.Module:
        dtype = torch.bfloat16 if backends.has_fast_bfloat16(device) else torch.float32
        weights = {key.replace("/", "."): tensor.cpu() for key, tensor in self.named_buffers()}
        with _transformers(self.name) as library, torch.random.fork_rng([]):
            config = library.CONFIG_MAPPING[self.config["model_type"]].from_dict(dict(self.config))
            network, report = library.MODEL_MAPPING[type(config)].from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        # The library would leave these random. The pooler's result is not used.
        wrong = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        if wrong := {key for key in wrong if not key.startswith("pooler.")}:
            raise InputError(
                f"the weights of the backbone {self.name!r} do not fit its config.json: "
                f"{min(wrong)} is missing, or has another shape"
            )
        return network.requires_grad_(False).eval().to(device)

    def _measured_shape(self) -> tuple[int, ...]:
        patch = self.config.get("patch_size", 1)
        least = 3 * patch if self.config["model_type"] in _TRANSFORMERS else 32
        if self.side < least:
            raise InputError(f"this backbone needs an image size of at least {least}")
        return tuple(self(torch.zeros(1, 3, self.side, self.side)).shape[1:])

    def forward(self, images: Tensor) -> Tensor:
        """Map raw pixels, in grey or colour and of any size, to (N, D, h, w) float32 features."""
        if not len(images):
            return images.new_zeros(0, *self.shape, dtype=torch.float32)
        if images.device not in self._built:
            with torch.inference_mode(False):
                self._built = {images.device: self._build(images.device)}
        network = self._built[images.device]
        x = functional.interpolate(images.float(), (self.side,) * 2, mode="bicubic", antialias=True)
        mean, std = (x.new_tensor(values).view(3, 1, 1) for values in (self.mean, self.std))
        options = {"interpolate_pos_encoding": True} if self.config["model_type"] == "vit" else {}
        x = ((x - mean) / std).to(next(network.parameters()).dtype)
        grid = _as_grid(network(x, return_dict=True, **options).last_hidden_state.float())
        return functional.adaptive_avg_pool2d(grid, min(GRID, grid.shape[2])).contiguous()


def _forget_network(backbone: Backbone, _: Any) -> None:
    backbone._built = {}
