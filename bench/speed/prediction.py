"""`predict` with its default settings, from raw data to the user's result, beside the baselines."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dcgp_cuda import Classifier, Table, regress

from .baseline_prediction import ImageBaseline, TableBaseline
from .baselines import FORMS
from .cases import Case, Suite, digits, trained
from .measure import ONNX, OURS, Contender, Record, race, require_agreement

_OF_IMAGES = "probabilities", "entropy", "mutual information", "novelty"
_ONNX_IMAGES = 64  # in a batch
_INPUTS = 8  # of the table


def _contender(
    predict: Callable[[Any], Sequence[Tensor]], data: Any, names: Sequence[str]
) -> Contender:
    run = functools.partial(predict, data)
    return Contender(run, lambda: dict(zip(names, run(), strict=True)))


def _onnx(classifier: Classifier, images: np.ndarray) -> dict[str, Callable[[], object]]:
    """Export the classifier, and give the run of that file once it agrees with `predict`."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        print("Skipped the ONNX file, which needs the onnx extra", flush=True)
        return {}
    import onnxruntime

    from dcgp_cuda.export import save_onnx

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # as others take a turn
    with TemporaryDirectory() as folder:
        save_onnx(classifier, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    names, batches = ["probs", "novelty"], torch.from_numpy(images).float().split(_ONNX_IMAGES)

    def run() -> dict[str, Tensor]:
        results = zip(*(session.run(names, {"images": x.numpy()}) for x in batches), strict=True)
        return {
            n: torch.tensor(np.concatenate(parts)) for n, parts in zip(names, results, strict=True)
        }

    expected = classifier.predict(images)
    require_agreement(ONNX, run(), {name: getattr(expected, name) for name in names})
    return {ONNX: run}


def _of_images(case: Case, count: int, suite: Suite, device: torch.device) -> Record:
    classifier = copy.deepcopy(trained(case)).to(device)
    images = digits(case.image, count, seed=1).images

    def ours(images: np.ndarray) -> list[Tensor]:
        prediction = classifier.predict(images)
        return [*prediction, prediction.novelty]

    def on_one_thread() -> None:
        """Only the caller's memory can be weighed, and a hook keeps all of the work there."""
        with classifier.model.register_forward_hook(lambda *_: None):
            ours(images)

    def baseline(form: str, compiles: bool = False) -> Contender:
        return _contender(ImageBaseline(classifier, form, compiles), images, _OF_IMAGES)

    contenders = {OURS: _contender(ours, images, _OF_IMAGES)._replace(weighed=on_one_thread)}
    contenders |= {form: baseline(form) for form in FORMS}
    compiled = functools.partial(baseline, compiles=True) if suite.compiling(True) else None
    # Only the first recipe is exported, as that takes up to a minute.
    exports = case == suite.recipes[0] and count > 1 and device.type == "cpu"
    beside = _onnx(classifier, images) if exports else None
    results = race(contenders, device, compiled, beside=beside)
    return case.record() | {"batch": count, "results": results}


def _of_a_table(suite: Suite, device: torch.device) -> Record:
    """A deep GP with the default sizes, briefly trained on a smooth function with noise."""
    count, random = suite.predicted, np.random.default_rng(0)
    x = random.normal(size=(2 * count, _INPUTS))
    y = np.sin(x[:, 0] + x[:, 1] ** 2) + x[:, 2] + 0.3 * random.normal(size=len(x))
    regressor = regress(Table.of(x[:count], y[:count]), settings=suite.table, device="cpu")
    regressor = regressor.to(device)

    def contender(predict: Callable[[np.ndarray], Sequence[Tensor]]) -> Contender:
        return _contender(predict, x[count:], ("mean", "variance"))

    def compiled(_: str) -> Contender:
        return contender(TableBaseline(regressor, compiles=True))

    contenders = {
        OURS: contender(regressor.predict),
        "unfused": contender(TableBaseline(regressor)),
    }
    results = race(contenders, device, compiled if suite.compiling(True) else None)
    name = f"a table of {_INPUTS} inputs, {regressor.samples} samples"
    return {"name": name, "batch": count, "results": results}


def prediction(suite: Suite, device: torch.device) -> Iterator[Record]:
    """The main recipes in bulk, the first of them for one image, and a table."""
    for case in suite.main_recipes:
        yield _of_images(case, suite.predicted, suite, device)
    yield _of_images(suite.recipes[0], 1, suite, device)
    yield _of_a_table(suite, device)
