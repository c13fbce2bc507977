"""Pictures of a run. They need the `plot` extra: matplotlib and umap-learn."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from ..data import Images, Table
from ..errors import InputError
from ..images.model import ImageModel
from ..images.tasks import MultiLabel, Regression, Task
from ..models.dense import DeepGP
from ..runs import storage
from ..runs.predictor import Predictor
from ..tables.regressor import Regressor
from . import layers, priors, regression, results
from .results import evidence as evidence

Figures = Iterator[tuple[str, Figure]]
_SOFTWARE, _DPI = "dcgp_cuda", 110
_EXPLAINED = 10  # images


@functools.singledispatch
def figures(model: Predictor, data: Any, by_umap: bool = False) -> Figures:
    """Draw a model's named pictures. Without data, those that need it are left out."""
    raise NotImplementedError


def _some_of_each(task: Task, data: Images) -> np.ndarray:
    """Pick the rows of a few images, of as many different labels as can be."""
    rows = np.random.default_rng(0).permutation(len(data))
    firsts = np.unique(np.array(task.true_labels(data))[rows], return_index=True)[1]
    return np.concatenate([rows[np.sort(firsts)], np.delete(rows, firsts)])[:_EXPLAINED]


@figures.register(ImageModel)
def _of_images(predictor: ImageModel, data: Images | None, by_umap: bool = False) -> Figures:
    if not predictor.backbone:  # whose features are no pictures
        yield "inducing", layers.inducing_patches(predictor.model)
    yield "weights", layers.patch_weights(predictor.model)
    if data is None:
        return
    task = predictor.task
    y, encoded = task.encode(data), predictor.encoded(data)
    prediction = cast(Any, predictor.predict(encoded))
    if isinstance(task, Regression):
        values = task.values(data), prediction.mean, *prediction.interval
        yield "observed", results.against_observed(predictor.targets, *values)
    elif isinstance(task, MultiLabel):
        yield "reliability", results.reliability_diagram(*task.as_classes(prediction.probs, y))
        yield "roc", results.roc_curves(prediction.probs, y, predictor.classes)
    else:
        yield "reliability", results.reliability_diagram(prediction.probs, y)
        yield "confusion", results.confusion_matrix(prediction.probs, y, predictor.classes)
    if prediction.novelty is not None:
        yield "novelty", results.most_novel(data, prediction, predictor)
    yield "unsure", results.least_sure(data, prediction, predictor)
    yield "evidence", evidence(predictor, data[_some_of_each(task, data)])
    trace = layers.Trace.of(predictor, encoded)
    for depth in range(1, len(trace.inputs)):
        yield f"draws-{depth}", layers.draws(trace, depth)
    yield "representations", layers.representations(trace, by_umap)
    yield "patches", layers.patch_spaces(trace, predictor.model, by_umap)


@figures.register(Regressor)
def _of_regressor(regressor: Regressor, table: Table | None, by_umap: bool = False) -> Figures:
    yield "fit", regression.fit(regressor, table)
    yield "samples", regression.samples(regressor, table)
    if table is not None:
        yield "observed", regression.against_observed(regressor, table)
    if isinstance(regressor.model, DeepGP):
        yield "mappings", regression.mappings(regressor)
        yield "pinball", regression.pinball(regressor)
        yield "folding", priors.folding(max(4, len(regressor.model.layers)))


def _is_own(path: Path) -> bool:
    """The first release did not sign its pictures, which are known by their unusual resolution."""
    try:
        with Image.open(path) as picture:
            software, dpi = picture.info.get("Software", ""), picture.info.get("dpi", (0, 0))
    except (OSError, Image.DecompressionBombError):
        return False
    return software == _SOFTWARE or (software.startswith("Matplotlib") and round(dpi[0]) == _DPI)


def _save(figure: Figure, path: Path) -> None:
    if path.exists() and not _is_own(path):
        raise InputError(
            f"{path} is not a picture that dcgp drew, and would be overwritten. "
            "Choose another folder for --out, or remove it."
        )
    with storage.replacing(path) as file:
        figure.savefig(file, format="png", dpi=_DPI, metadata={"Software": _SOFTWARE})


def write_all(
    model: Predictor,
    records: list[dict[str, float]],
    data: Any,
    folder: Path,
    by_umap: bool = False,
) -> Iterator[Path]:
    """Write PNGs for a model and its log, and yield each path."""
    folder.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # labels stay text
        curves = [("training", results.training_curves(records))] if records else []
        for name, figure in itertools.chain(curves, figures(model, data, by_umap)):
            _save(figure, path := folder / f"{name}.png")
            yield path
