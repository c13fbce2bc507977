"""Everything that decides a run on images, apart from its data."""

import os
from dataclasses import dataclass

from ..errors import InputError
from ..limits import MAX_SIDE
from ..models.architecture import Architecture
from ..models.preprocessing import ZCA_RIDGE
from ..options import documented, option
from ..training.settings import FitSettings


@documented
@dataclass(frozen=True, kw_only=True)
class Settings(FitSettings, Architecture):
    """The options of `train` and `fit`, which are also those of the command `dcgp train`.

    `train` suits what is left open to the data, and `fit` to the plain ELBO. `updated` makes a
    copy with changes. A `Settings` also serves wherever an `Architecture` is wanted.
    """

    backbone: str | None = option(
        None,
        "A pretrained network whose frozen features take the place of the hidden layers: its name "
        "on the Hugging Face Hub, such as facebook/dinov2-small, or its folder.",
        otherwise="none",
    )
    image_size: int | None = option(
        None,
        "Resize the images to a square with this side.",
        minimum=1,
        maximum=MAX_SIDE,
        otherwise="their own size, or the backbone's",
    )
    whiten: bool = option(False, "Whether to remove the correlation of nearby pixels, by ZCA.")
    whiten_ridge: float = option(
        ZCA_RIDGE, "The larger it is, the less does whitening amplify noise.", minimum=1e-6
    )
    centre: bool | None = option(
        None, "Whether to subtract each signal's or image's own mean, as a baseline."
    )
    calibrate: bool = option(
        True,
        "Whether to calibrate the predictions, on held-out images or on folds, which for small "
        "data also choose among settings.",
    )
    log_targets: bool | None = option(
        None,
        "Whether continuous targets are modelled by their logarithms.",
        otherwise="those that are positive and strongly skewed",
    )
    target: str | tuple[str, ...] | list[str] | None = option(
        None, "In a table: the column to predict, or several.", otherwise="the only one"
    )
    files: str | None = option(
        None, "In a table: the column that names the pictures.", otherwise="the one that does"
    )
    group: str | None = option(
        None,
        "In a table: a column, such as the patient, whose equal rows are never split up.",
        otherwise="none",
    )
    layout: str | None = option(
        None,
        "The axes of arrays: N images or signals, C channels, and H × W pixels or L samples.",
        choices=("NCHW", "NHWC", "NHW", "NCL", "NLC", "NL"),
        otherwise="by their shape",
    )
    label_separator: str | None = option(
        None, "In a table: what stands between several labels in one cell.", otherwise="none"
    )
    minus_one: str | None = option(
        None,
        "What −1 means among labels of 0 and 1.",
        choices=("unknown", "negative", "positive", "keep"),
        otherwise="ask",
    )
    spelling: str | None = option(
        None,
        "What to do with names of classes or groups that are nearly equal, as cat and Cat.",
        choices=("merge", "keep"),
        otherwise="ask",
    )
    keep_outliers: bool = option(False, "Whether signals may have values far from all others.")

    def __post_init__(self) -> None:
        if isinstance(self.backbone, os.PathLike):
            object.__setattr__(self, "backbone", os.fspath(self.backbone))
        super().__post_init__()
        for name in "flip", "shift", "cutout", "whiten", "centre":
            if self.backbone and getattr(self, name):
                raise InputError(
                    f"{name} does not go with a backbone, which sees each image once, as it is"
                )
