"""The figures of docs/pretrained.md: python -m bench.accuracy.pretrained EXPERIMENT DATA …"""

import argparse
import copy
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV

from dcgp_cuda import ImageModel, Settings, data, train
from dcgp_cuda.data import Images
from dcgp_cuda.images import metrics
from dcgp_cuda.images.backbone import Backbone

from .clutter import cluttered, peaks_on_digit

UPDATES = 5  # each with other new images


@contextmanager
def timed(figures: dict[str, Any]) -> Iterator[None]:
    """Add the processor seconds that a block spends in a backbone, and outside of it."""
    forward, inside, began = Backbone.forward, [0.0], time.process_time()

    def timed_forward(backbone: Backbone, images: torch.Tensor) -> torch.Tensor:
        inside[0] -= time.process_time()
        features = forward(backbone, images)
        inside[0] += time.process_time()
        return features

    Backbone.forward = timed_forward
    try:
        yield
    finally:
        Backbone.forward = forward
    figures |= {"backbone_seconds": inside[0], "seconds": time.process_time() - began - inside[0]}


def probe(model: ImageModel, training: Images, test: Images) -> dict[str, float]:
    """Score a cross-validated logistic regression on the mean of the model's own features."""
    x, test_x = (model.encoded(part).images.mean((2, 3)) for part in (training, test))
    options = {"Cs": np.logspace(-4, 3, 8), "cv": 3, "scoring": "neg_log_loss", "max_iter": 300}
    fitted = LogisticRegressionCV(**options).fit(x, model.task.encode(training))
    return metrics.scores(torch.tensor(fitted.predict_proba(test_x)), model.task.encode(test))


def accuracy(training: Images, test: Images, settings: Settings) -> dict[str, Any]:
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder, timed(figures):
        model = train(training, folder, settings)
    test = model.encoded(test)
    scores = model.scores(test)
    figures |= {key: scores[key] for key in ("accuracy", "nll", "ece", "unfamiliar")}
    return figures | {"kl_weight": model.kl_weight, "probe": probe(model, training, test)}


def unseen(training: Images, test: Images, settings: Settings) -> dict[str, Any]:
    """Train on the first six classes, and tell the others from them."""
    model = train(training[np.flatnonzero(training.labels < 6)], settings=settings)
    found, is_unseen = model.predict(test), torch.tensor(test.labels >= 6)
    return {
        "auroc": metrics.auroc(found.novelty[~is_unseen], found.novelty[is_unseen]),
        "flagged_known": float(found.unfamiliar[~is_unseen].double().mean()),
        "flagged_unseen": float(found.unfamiliar[is_unseen].double().mean()),
    }


def update(training: Images, test: Images, settings: Settings) -> dict[str, Any]:
    """Train on 1,000 images of nine classes. Then add ten more, or twenty of the tenth class."""
    known, other = (np.flatnonzero(mask) for mask in (training.labels < 9, training.labels == 9))
    model = train(training[known[:1000]], settings=settings)
    test, is_new = model.encoded(test), test.labels == 9

    def scores(model: ImageModel) -> dict[str, float]:
        found = model.predict(test)
        right, flagged = found.probs.argmax(1).numpy() == test.labels, found.unfamiliar.numpy()
        old = metrics.scores(found.probs[~is_new], torch.tensor(test.labels[~is_new]))
        new = {"recall": right[is_new].mean(), "flagged_new": flagged[is_new].mean()}
        return old | new | {"flagged_old": flagged[~is_new].mean()}

    def after(rows: np.ndarray) -> dict[str, Any]:
        updated, figures = copy.deepcopy(model), {}
        with timed(figures):
            updated.update(training[rows])
        return figures | scores(updated)

    return {
        "before": scores(model),
        "ten_more": [after(rows) for rows in np.split(known[1000:][: 10 * UPDATES], UPDATES)],
        "new_class": [after(rows) for rows in np.split(other[: 20 * UPDATES], UPDATES)],
    }


def explain(training: Images, test: Images, settings: Settings) -> dict[str, Any]:
    """Place the digits in clutter, and see where the maps peak."""
    model = train((cluttered(training.images, 0)[0], training.labels), settings=settings)
    images, boxes = cluttered(test.images, 1)
    encoded = model.encoded(Images.of(images, test.labels))
    peaks = peaks_on_digit(model.explain(encoded), boxes)
    return {"peaks": peaks, "chance": boxes.mean(), "accuracy": model.scores(encoded)["accuracy"]}


EXPERIMENTS = {each.__name__: each for each in (accuracy, unseen, update, explain)}


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("data")
    parser.add_argument("--only", type=int, nargs="+", help="use only these classes")
    parser.add_argument("--train", type=int, help="use the first so many training images")
    parser.add_argument("--each", type=int, help="and of those, so many of each class")
    parser.add_argument("--test", type=int, help="use the first so many test images")
    parser.add_argument("--backbone")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--steps", type=int)
    given = parser.parse_args(words)
    parts = [data.training_part(given.data), data.test_part(given.data)]
    if given.only:
        parts = [part[np.flatnonzero(np.isin(part.labels, given.only))] for part in parts]
    parts = [parts[0][: given.train], parts[1][: given.test]]
    training, test = (Images.of(part.images, part.labels, "NCHW") for part in parts)
    firsts = [
        np.flatnonzero(training.labels == c)[: given.each] for c in np.unique(training.labels)
    ]
    training = training[np.sort(np.concatenate(firsts))]
    settings = Settings(backbone=given.backbone, image_size=given.image_size, steps=given.steps)
    print(json.dumps(EXPERIMENTS[given.experiment](training, test, settings)), flush=True)


if __name__ == "__main__":
    main()
