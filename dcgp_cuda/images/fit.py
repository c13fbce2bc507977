"""Trains a classifier of images."""

from pathlib import Path
from typing import Any

import torch

from .. import limits
from ..data import Split, Streamed, for_training
from ..errors import InputError
from ..models.sizes import step_memory
from ..training import distributed, loop
from ..training.run_folder import RunFolder
from .classifier import Classifier
from .settings import Settings


def _validate(classifier: Classifier, held_out: Split | Streamed) -> dict[str, float]:
    scores = classifier.scores(held_out, samples=2)
    return {name: scores[name] for name in ("accuracy", "nll")}


def train(
    data: Any,
    out: str | Path,
    settings: Settings | None = None,
    *,
    device: str | torch.device | None = None,
    resume: bool = False,
    grow_from: Classifier | None = None,
    tensorboard: bool = False,
    reporter: loop.Reporter | None = None,
) -> Classifier:
    """Train a classifier into the run folder `out`. `grow_from` lends its hidden layers.

    `data` is what `data.training_part` gives, a pair of images and labels, a torch Dataset of such
    pairs, or a DataLoader over one.
    """
    settings, folder = settings or Settings(), RunFolder(out, tensorboard)
    if grow_from is not None and not isinstance(grow_from, Classifier):
        raise InputError("the model to grow from is no classifier")
    with distributed.joined(device) as processes:
        processes.from_leader(lambda: folder.check_start(resume))
        images = for_training(data, settings.image_size)
        classes = len(set(images.require_labels().tolist()))
        rows = min(settings.batch_size, len(images))
        plans = settings.architecture.plan(images.shape, classes)
        needs = step_memory(settings.architecture.sizes(plans, settings.samples), rows, 4)
        if isinstance(images, Split):
            needs["Lower image size, or stream the images from a Dataset."] = images.images.nbytes
        limits.require_memory(needs, processes.device)

        def start(part: Split | Streamed) -> Classifier:
            classifier = Classifier.from_data(part, settings, grow_from)
            classifier.intake.remember(images)  # those held out for validation too
            return classifier

        job = loop.Job(Classifier, images, settings, start, _validate)
        return loop.run(job, processes, folder, resume, reporter)
