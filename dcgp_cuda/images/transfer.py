"""Starts a run from a trained model: from its hidden layers, or from all that it knows."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..data import Images
from ..data.labels import listed
from ..errors import InputError, notify
from ..models import initialise
from ..models.architecture import Architecture, Shape
from ..runs import storage
from .features import Features
from .model import ImageModel
from .settings import Settings
from .tasks import Regression, task_for


def opened(model: ImageModel | str | Path | None) -> ImageModel | None:
    """Give the model itself, or read it from its file or run folder."""
    if isinstance(model, str | Path):
        return storage.read(storage.model_file(model), [ImageModel]).predictor
    if model is not None and not isinstance(model, ImageModel):
        raise InputError("the model to start or grow from is no model of images")
    return model


def _hidden_layers(architecture: Architecture, shape: Shape) -> list[Any]:
    kind = architecture.covariance, architecture.mean, bool(architecture.normalise)
    kernel = architecture.kernel, architecture.ard
    return [(*plan, *kind, *kernel) for plan in architecture.plan(shape, 2)[:-1]]


def settings_to_grow(shallower: ImageModel, settings: Settings) -> Settings:
    """Fill in the open settings that a grown model must share with the shallower one."""
    if shallower.backbone or settings.backbone:
        raise InputError("a model on a backbone cannot be grown. Use --start-from.")
    shared = {"normalise": shallower.architecture.normalise, "centre": shallower.standardise.centre}
    return settings.filled_from(shared)


def grown(shallower: ImageModel, images: Images, settings: Settings) -> ImageModel:
    """Build a model whose first hidden layers, and preprocessing, are those of a trained one."""
    old = _hidden_layers(shallower.architecture, shallower.image_shape)
    new, standardise = _hidden_layers(settings, images.shape), shallower.standardise
    if not old:
        raise InputError("the model to grow from has no hidden layer to pass on")
    preprocessing = standardise.zca is not None, standardise.centre
    if new[: len(old)] != old or (settings.whiten, settings.centre) != preprocessing:
        raise InputError(
            "a grown model must begin with the same hidden layers, images and whitening; the "
            f"trained one has {shallower.architecture} on images of {shallower.image_shape}"
        )
    standardise, trained = copy.deepcopy(standardise).cpu(), shallower.model.layers[:-1]
    predictor = ImageModel.from_data(images, settings, standardise, trained)
    predictor.input_spec.inherit(shallower.input_spec, images)
    return predictor


def settings_to_continue(earlier: ImageModel, settings: Settings) -> Settings:
    """Give the settings with the trained model's own, for all that `continued` cannot change."""
    own = earlier.architecture.as_dict()
    own |= {"whiten": earlier.standardise.zca is not None, "centre": earlier.standardise.centre}
    own["backbone"] = earlier.backbone.name if earlier.backbone else None
    if earlier.backbone:
        own["image_size"] = earlier.backbone.side
    del own["likelihood"], own["smoothing"]
    asked, usual = settings.as_dict(), Settings().as_dict()
    for name, value in own.items():
        if asked[name] not in (usual[name], value):
            raise InputError(
                f"cannot start from that model with {name} = {asked[name]!r}: it has "
                f"{value!r}. Leave the option out, or use --grow-from."
            )
    # The variances that it has learnt, and so the learning rates, suit its KL weight.
    return settings.updated(**own).filled_from({"kl_weight": earlier.kl_weight})


def rate_factor(earlier: ImageModel, images: Images, settings: Settings) -> float:
    """Give the factor on the default learning rate of a run that continues a trained model.

    At the full rate, a few new images would wipe out what many taught it. A new class or target
    does need the full rate.
    """
    names = task_for(settings.likelihood).names_in(images)
    if len(_shared_outputs(earlier, names, settings)) < len(names):
        return 1.0
    known = np.union1d(earlier.input_spec.seen.trained, images.all_hashes())
    return min(1.0, math.sqrt(2 * len(images) / max(len(known), 1)))


def _shared_outputs(
    earlier: ImageModel, names: Sequence[Any], settings: Settings
) -> dict[int, int]:
    """From the place of each name that the trained model knows too, to its place there."""
    if type(earlier.task) is not task_for(settings.likelihood):
        return {}
    known = {str(name): place for place, name in enumerate(earlier.classes)}
    return {place: known[str(name)] for place, name in enumerate(names) if str(name) in known}


def _tell_changes(earlier: ImageModel, names: Sequence[Any], shared: dict[int, int]) -> None:
    changes = {
        "keeps": [names[place] for place in shared],
        "adds": [name for place, name in enumerate(names) if place not in shared],
        "drops": [
            name for place, name in enumerate(earlier.classes) if place not in shared.values()
        ],
    }
    said = (f"{verb} {listed([*map(str, each)])}" for verb, each in changes.items() if each)
    notify(
        f"Going on from a trained model. It {'; '.join(said)}. It learns only from the images "
        "given now, and may forget the others."
    )


def _keep_units(new: Regression, old: Regression, shared: dict[int, int], count: int) -> None:
    """Keep a target's centre and scale, unless so many new images show that it has moved."""
    chance = 0.2 + 3 / math.sqrt(count)
    for place, before in shared.items():
        centre, scale = float(old.centre[before]), float(old.scale[before])
        shifted = abs(float(new.centre[place]) - centre) / scale
        moved = max(shifted, abs(math.log(float(new.scale[place]) / scale)))
        if bool(new.is_log[place]) == bool(old.is_log[before]) and moved < chance:
            new.centre[place], new.scale[place] = centre, scale


@torch.no_grad()
def continued(earlier: ImageModel, images: Images, settings: Settings) -> ImageModel:
    """Copy a trained model for new data. It keeps the outputs whose names remain.

    The copy has the original's hooks and subclasses, and what was frozen stays frozen.
    """
    names = task_for(settings.likelihood).names_in(images)
    shared = _shared_outputs(earlier, names, settings)
    model = copy.deepcopy(earlier.model).cpu()
    standardise = copy.deepcopy(earlier.standardise).cpu()
    fresh = initialise.build(settings, earlier.input_shape, len(names)).to(model.output.z.dtype)
    trained_likelihood, model.likelihood, model.novelty = model.likelihood, fresh.likelihood, None
    predictor = ImageModel.around(model, standardise, images, settings)
    if not isinstance(images, Features):  # which bring the trained model's own spec
        predictor.input_spec.inherit(earlier.input_spec, images)
    _tell_changes(earlier, names, shared)

    def keep_shared(new: torch.Tensor, old: torch.Tensor) -> None:
        rows = old.view(len(earlier.classes), -1)[[*shared.values()]]
        new.view(len(names), -1)[[*shared]] = rows

    for name in "q_mu", "log_q_diag", "raw_q_lower":
        new, old = getattr(fresh.output, name), getattr(model.output, name)
        if shared:
            keep_shared(new, old)
        setattr(model.output, name, new.requires_grad_(old.requires_grad))
    if shared:  # the outputs were learnt beside these offsets
        for name, tensor in model.likelihood.state_dict().items():
            keep_shared(tensor, trained_likelihood.state_dict()[name])
    if isinstance(predictor.task, Regression) and isinstance(earlier.task, Regression):
        _keep_units(predictor.task, earlier.task, shared, len(images))
    return predictor
