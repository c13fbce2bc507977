"""Trains any `DeepConvGP` on tensors."""

import math
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..likelihoods.categorical import Categorical, require_classes
from ..models.convolutional import DeepConvGP
from ..models.preprocessing import Standardise
from ..modules import noise_from
from ..options import resolved
from .batches import Batches, balanced_rows
from .distributed import joined
from .loop import Loop
from .reporting import Reporter, display
from .settings import FitSettings
from .step import Step
from .validation import Score, Validation

_PLAIN = {
    "steps": 1000,
    "batch_size": 64,
    "samples": 1,
    "learning_rate": 0.025,
    "kl_weight": 1.0,
    "optimiser": "muon",
    "mean_rate": 1.0,
    "covariance_rate": 1.0,
    "shift": 0,
}
VALIDATION_SAMPLES = 2
NORMALISING_IMAGES = 512  # that set the running statistics for a validation
FINAL_NORMALISING_IMAGES = 3000


def _check_arguments(model: DeepConvGP, x: Tensor, y: Tensor) -> None:
    if not isinstance(model, DeepConvGP):
        raise InputError(
            f"fit takes a DeepConvGP; found {type(model).__name__}. That of a trained model of "
            "images is its attribute `model`."
        )
    if x.ndim != 4 or not len(x) or not x.is_floating_point():
        raise InputError(
            f"x must be standardised images, as (N, C, H, W) floats; found {x.dtype} of shape "
            f"{tuple(x.shape)}"
        )
    if y.shape[:1] != x.shape[:1]:
        raise InputError(f"y must have a row for each of {len(x)} images; found {tuple(y.shape)}")
    if not x.isfinite().all():
        raise InputError(
            f"image {int(x.isfinite().flatten(1).all(1).int().argmin())} is not finite"
        )
    if isinstance(model.likelihood, Categorical):  # a replayed step cannot look at its batch
        require_classes(y, len(model.output.q_mu))


def fit(
    model: DeepConvGP,
    x: Tensor,
    y: Tensor,
    settings: FitSettings | None = None,
    *,
    progress: bool = False,
) -> DeepConvGP:
    """Train a model in place, on its own device, with the fused update and a replayed step.

    Any likelihood will do. Parameters that do not require a gradient stay as they are. A model with
    hooks, or with a `forward` of your own, trains without replays, and a `Notice` says so.

    Unless the settings say otherwise, it takes 1,000 steps on the plain ELBO, with batches of 64
    from all rows, in float32 or the model's dtype, and without augmentation.

    Args:
        model: The model, for example from `initialise.from_data`.
        x: Standardised images, (N, C, H, W).
        y: Their observations, with N rows, as the model's likelihood takes them.
        settings: A `Settings`. Its options that shape a model or read data play no part here.
        progress: Whether to show a progress bar.

    Returns:
        The model itself, in `eval()` mode, with its running statistics measured anew. A novelty
        score no longer fits it, and is removed.
    """
    x, y = torch.as_tensor(x), torch.as_tensor(y)
    _check_arguments(model, x, y)
    settings, like = (settings or FitSettings()).filled_from(_PLAIN), model.output.z
    x, size = x.to(like), resolved(settings.batch_size)
    y = y.to(like) if y.is_floating_point() else y.to(like.device)

    order = np.random.default_rng(0).permutation(len(x))
    held_out, rows = np.split(order, [math.floor((settings.validation or 0) * len(x))])
    if settings.balance:
        if y.ndim != 1 or y.is_floating_point():
            raise InputError("balance needs y to be class indices")
        rows = rows[balanced_rows(y[rows].numpy(force=True))]
    x_train, y_train = (x[rows], y[rows]) if settings.validation or settings.balance else (x, y)

    def normalise(count: int) -> None:
        model.fit_normalisation(x[order[len(held_out) :][:count]].split(size))

    @torch.no_grad()
    def evaluate() -> Score:
        normalise(NORMALISING_IMAGES)
        losses = []
        for images, seen in zip(x[held_out].split(size), y[held_out].split(size), strict=True):
            mean, var = model(
                images, VALIDATION_SAMPLES, None, model.shared_noise(VALIDATION_SAMPLES)
            )
            with noise_from(step.generator):
                losses.append(-model.likelihood.expected_log_prob(mean, var, seen).mean(0))
        each = torch.cat(losses).double().cpu()
        return Score({"loss": float(each.mean())}, each)

    augmentation = settings.flip, settings.shift, settings.cutout
    augment = Standardise(x.shape[1]).to(like)  # it is not fitted, so it only augments

    def preprocess(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        return augment(x, *augmentation) if any(augmentation) else x, y

    model.novelty = None
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        joined(like.device, alone=True) as group,
        display() if progress else nullcontext(Reporter()) as reporter,
    ):
        batches = Batches(x_train, y_train, size, settings.seed, group)
        step = Step(model, batches, settings, preprocess)
        validation = Validation(model, evaluate, len(held_out), settings) if held_out.size else None
        Loop(step, validation, reporter).run()
    normalise(FINAL_NORMALISING_IMAGES)
    return model
