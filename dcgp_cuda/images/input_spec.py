"""What images a model takes, how data is brought to that form, and which images it has seen."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from ..data import (
    Images,
    Reading,
    Shape,
    as_images,
    datasets,
    format_1,
    image_tables,
    picture_lists,
    sources,
)
from ..data.hashes import NO_HASHES, SeenImages, content_hashes
from ..data.parts import OPTIONS
from ..data.pixels import LazyPixels, PixelSpec
from ..data.scale import BYTE, PixelRange
from ..errors import InputError, notify


def _options_of(data: Images, settings: Any) -> dict[str, Any]:
    """The options by which other sources are read as this one was."""
    options = {name: getattr(data.reading, name) or getattr(settings, name) for name in OPTIONS}
    columns = [name for name in data.columns if isinstance(name, str)]
    has_label_names = data.numeric and data.columns != (0,)  # a lone 0 in a cell is a number
    return options | {
        "target": list(data.reading.target) or columns,
        "label_names": [*map(str, data.columns)] if has_label_names else [],
    }


@dataclass
class InputSpec:
    """All that a model knows about its input.

    Attributes:
        shape: (C, H, W) of an image, or (C, 1, L) of a signal.
        pixel_range: The range of the training pixels, which other images must suit.
        resizes: Whether arrays of another size are resized, or refused.
        white: The value that a picture's white is given. None leaves its values as stored.
        pads: Whether signals of another length are padded or cut, or refused.
        seen: The hashes of the images and the groups that it has met.
        reading: The fields of `data.Reading` with which its training data was read.
    """

    shape: Shape
    pixel_range: PixelRange
    resizes: bool = False
    white: float | None = BYTE
    pads: bool = False
    seen: SeenImages = field(default_factory=SeenImages)
    reading: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Images, settings: Any) -> Self:
        """Make the spec of a new model, which has seen nothing yet.

        Args:
            data: Its training images.
            settings: The run's settings, of which it takes `image_size` and the reading options.

        Returns:
            The spec.
        """
        pixel_range, resizes = data.pixel_range, bool(settings.image_size)
        if pixel_range.low == pixel_range.high:
            raise InputError(f"every pixel in {data.name} is {pixel_range.low:g}")
        if white := data.white:  # pictures have one scale, however dark these were
            low, high = min(pixel_range.low, 0.0), max(pixel_range.high, float(white))
            pixel_range = replace(pixel_range, low=low, high=high)
            resizes = resizes or data.names is not None
        else:
            white = BYTE if pixel_range.are_bytes else 1 if pixel_range.is_unit else None
        reading = _options_of(data, settings)
        return cls(data.shape, pixel_range, resizes, white, data.padded, reading=reading)

    def description(self) -> dict[str, Any]:
        """Give the entries that stand for this spec in a model's file."""
        return self.seen.description() | {
            "image_shape": self.shape,
            "pixel_range": astuple(self.pixel_range),
            "resizes": self.resizes,
            "white": self.white,
            "pads": self.pads,
            "reading": self.reading,
        }

    @classmethod
    def described(cls, description: dict[str, Any]) -> Self:
        """Rebuild a spec from the entries that `description` gave."""
        return cls(
            tuple(description["image_shape"]),
            PixelRange(*description["pixel_range"]),
            description["resizes"],
            description["white"],
            description["pads"],
            SeenImages.described(description),
            description["reading"],
        )

    @property
    def pixel_spec(self) -> PixelSpec:
        """What the readers convert images to."""
        # Unless two axes are equally long, the shape tells the layout, and any will do.
        layout = self.reading.get("layout") if self.shape[0] == self.shape[2] else None
        return PixelSpec(self.shape, self.resizes, layout, self.white, self.pads)

    def inherit(self, other: Self, data: Images) -> None:
        """Take over, in place, what a trained model knows.

        Args:
            other: The spec of the model that this one starts or grows from.
            data: The new training images, which must suit that model.
        """
        if data.shape != other.shape:
            raise InputError(
                f"the trained model takes (C, H, W) = {other.shape}; found {data.shape}"
            )
        if other.pixel_range.factor_for(data[:500].images) != 1:
            raise InputError("the trained model takes 0–1 floats; found bytes. Divide them by 255.")
        own, old = self.pixel_range, other.pixel_range
        self.pixel_range = replace(old, low=min(own.low, old.low), high=max(own.high, old.high))
        self.resizes = self.resizes or other.resizes
        self.pads = self.pads or other.pads
        self.white = other.white
        self.seen = replace(other.seen, has_hashes=True)
        self.reading["group"] = self.reading.get("group") or other.reading.get("group")

    def remember(self, images: Images, training: Images, validation: Images | None) -> None:
        """Record, in place, the images and the groups of a run.

        Args:
            images: What `read_for_training` gave, which knows what was held out for a test.
            training: The images that the run trains on.
            validation: Those that it validates on.
        """
        validated = validation.all_hashes() if validation else NO_HASHES
        self.seen = self.seen.adding(training.all_hashes(), validated, images.splits.test_hashes)

    def _known(self, data: Images) -> tuple[np.ndarray, np.ndarray]:
        """(N,) bool twice: the images that it has seen, and the others of groups that it has."""
        if self.pads and data.in_memory and data.shape != self.shape:
            padded = replace(self.pixel_spec, layout="NCHW").convert(data.images)
            data = replace(data, hashes=content_hashes(padded))
        used = self.seen.used
        images = data.among(used) | format_1.known_files(data, self.seen)
        return images, data.in_groups(used) & ~images

    def warn_if_seen(self, data: Images) -> None:
        """Count, in a `Notice`, the images that the model has seen or whose group it has seen."""
        images, relatives = (int(known.sum()) for known in self._known(data))
        if images:
            notify(
                f"The model was trained or validated on {images:,} of these {len(data):,} images, "
                "so its scores on those are no test"
            )
        if relatives:
            notify(
                f"{relatives:,} of these {len(data):,} images are in groups that the model was "
                "trained or validated on, so its scores on those are no test"
            )

    def _unseen(self, data: Images) -> Images:
        data = data.noting(*format_1.notes_on_unknown_arrays(data, self.seen))
        images, relatives = self._known(data)
        if not (known := images | relatives).any():
            return data
        if known.all():
            groups = ", or on its group" if relatives.any() else ""
            raise InputError(
                f"the model was trained on every image in {data.name}{groups}. Evaluate it on "
                "others."
            )
        unseen = data[np.flatnonzero(~known)].noting(
            f"Using the {(~known).sum():,} of {len(data):,} images that were held out from training"
        )
        if relatives.any():
            return unseen.noting(
                f"Left out {relatives.sum():,} new images, since they are in groups that the "
                "model was trained or validated on"
            )
        return unseen

    def _options(self) -> dict[str, Any]:
        """Another source may have another layout, and may lack the column of groups."""
        group = self.reading.get("group")
        return self.reading | {"layout": None, "group": None, "inherited_group": group}

    def test_part(self, source: str | Path, numeric: bool = False) -> Images:
        """Read what the model is to be scored on.

        Args:
            source: DATA, as `dcgp evaluate` takes it.
            numeric: Whether the model predicts numbers, or classes.

        Returns:
            The test or validation part. Of a source without parts, the images that the model
            never saw, and whose groups it never saw.
        """
        options = self._options() | {"numeric": numeric}
        return sources.test_part(source, self.pixel_spec, self._unseen, **options)

    def additions(self, data: Any, numeric: bool) -> Images:
        """Read all of a training part as the model's own was read, to add it to that."""
        options: dict[str, Any] = self._options() | {"numeric": numeric}
        if not (
            isinstance(data, str | Path) and image_tables.parts(Path(data), Reading(**options))
        ):
            options |= dict.fromkeys(("target", "files", "label_separator"))  # only a table's
        return sources.for_training(data, None, Reading(**options), self.pixel_spec, whole=True)

    def unlabelled(self, source: str | Path) -> Images:
        """Read what is to be predicted: a picture, a folder, a table, or DATA's test part."""
        return sources.unlabelled(source, self.pixel_spec, **self._options())

    def _arrays(self, images: Any, layout: str | None) -> Iterable[np.ndarray]:
        spec = replace(self.pixel_spec, layout=layout or self.pixel_spec.layout)
        if isinstance(images, str | Path):
            images = self.unlabelled(images)
        elif picture_lists.are_paths(images):
            images = picture_lists.read(images, spec)
        if isinstance(images, Images):
            if isinstance(pixels := images.pixels, LazyPixels):
                return replace(pixels, spec=replace(spec, layout=pixels.spec.layout)).chunks()
            return [replace(spec, layout="NCHW").convert(pixels)]
        if datasets.is_dataset(images):
            return datasets.chunks(images, spec)
        if isinstance(images, Image):
            return [spec.convert_one(images)[None]]
        return [spec.convert(images)]

    def tensor(self, images: Tensor, layout: str | None) -> Tensor:
        """Reorder a tensor's axes by steps that autograd can follow.

        Args:
            images: One image or many, of the model's own size.
            layout: One of `data.LAYOUTS`, or None if the shape tells.

        Returns:
            (N, C, H, W), on the same device.
        """
        self.pixel_range.factor_for(as_images(images, self.shape, layout))  # for its errors
        size = math.prod(self.shape)
        places = np.arange(images.numel()).reshape(images.shape) % size
        order = torch.from_numpy(as_images(places, self.shape, layout)[0]).long()
        return images.reshape(-1, size)[:, order]

    def batches(self, images: Any, size: int, layout: str | None = None) -> Iterator[Tensor]:
        """Bring anything that `predict` takes to the model's shape and scale.

        Args:
            images: An array, a tensor, a Pillow image, one path or many, `Images` or a Dataset.
            size: The most images in a batch.
            layout: One of `data.LAYOUTS`, or None if the shape tells.

        Yields:
            (B, C, H, W) on the CPU, in the order given.
        """
        on_scale = isinstance(images, Images) and images.on_scale
        for array in self._arrays(images, layout):
            factor = 1 if on_scale else self.pixel_range.factor_for(array)
            for start in range(0, max(len(array), 1), size):
                batch = torch.tensor(array[start : start + size])
                yield batch if factor == 1 else batch * factor


def _earlier_splits(known: InputSpec | None) -> SeenImages:
    return known.seen if known and known.seen.has_splits else SeenImages()


def read_for_training(
    data: Any,
    settings: Any,
    known: InputSpec | None,
    numeric: bool | None,
    fingerprint: str | None,
    whole: bool = False,
) -> Images:
    """Read the data of a run.

    Args:
        data: DATA, `Images`, (images, labels), pictures' paths, a Dataset or a DataLoader.
        settings: The run's settings, of which it takes `image_size` and the reading options.
        known: The spec of the model that is resumed or started from. The images are brought to
            its form, its groups are inherited, and what it held out stays held out.
        numeric: Whether the likelihood takes numbers, or classes. None goes by the labels' looks.
        fingerprint: The fingerprint of the checkpoint's data, only if the run is resumed.
        whole: Whether a source that has no test part is not to be given one.

    Returns:
        The training part, at the size that the model will take.
    """
    options = {name: getattr(settings, name) for name in OPTIONS}
    reading = Reading(**options, numeric=numeric, asks=fingerprint is None)
    use: dict[str, Any] = {"for_backbone": bool(settings.backbone), "whole": whole}
    if known is None:
        return sources.for_training(data, settings.image_size, reading, **use)
    return sources.for_training(
        data,
        settings.image_size,
        replace(reading, inherited_group=known.reading.get("group")),
        known.pixel_spec,
        _earlier_splits(known),
        None if known.seen.has_hashes else fingerprint,
        **use,
    )


def validation_split(
    images: Images, fraction: float, known: InputSpec | None
) -> tuple[Images, Images | None]:
    """Choose the images that validate a run.

    Args:
        images: What `read_for_training` gave.
        fraction: The fraction to hold out. At 0, the source's own validation part is used.
        known: The spec of the model that is resumed or started from. Its training images and
            groups stay in training, and those that validated it stay held out.

    Returns:
        The images to train on, and those to validate on, or None if there are none.
    """
    if not fraction:
        return images, images.validation or None
    seen = _earlier_splits(known)
    training, held_out = images.hold_out(fraction, 0, seen.trained, seen.validated)
    return training, held_out or None
