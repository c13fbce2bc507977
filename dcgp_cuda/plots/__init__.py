"""Pictures of a run. They need the `plot` extra: matplotlib and umap-learn."""

from collections.abc import Iterator
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from ..classifier import Classifier
from ..data import Split
from . import layers, results


def _figures(
    classifier: Classifier, records: list[dict[str, float]], data: Split | None
) -> Iterator[tuple[str, Figure]]:
    if records:
        yield "training", results.training_curves(records)
    yield "inducing", layers.inducing_patches(classifier.model)
    yield "weights", layers.patch_weights(classifier.model)
    if data is None:
        return
    y, prediction = classifier.class_indices(data), classifier.predict(data.images, layout="NCHW")
    yield "reliability", results.reliability_diagram(prediction.probs, y)
    yield "unsure", results.least_sure(data, prediction, classifier.classes)
    trace = layers.Trace.of(classifier, data)
    for depth in range(1, len(trace.inputs)):
        yield f"draws-{depth}", layers.draws(trace, depth)
    yield "representations", layers.representations(trace)
    yield "patches", layers.patch_spaces(trace, classifier.model)


def write_all(
    classifier: Classifier, records: list[dict[str, float]], data: Split | None, folder: Path
) -> Iterator[Path]:
    """Write PNGs for a classifier on the CPU and its log, and yield each path."""
    folder.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # labels stay text
        for name, figure in _figures(classifier, records, data):
            figure.savefig(path := folder / f"{name}.png", dpi=110)
            yield path
