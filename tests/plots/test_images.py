"""The pictures."""

import numpy as np
import torch
from matplotlib.image import imread

from dcgp_cuda import Classifier, plots, train
from dcgp_cuda.data import Split
from dcgp_cuda.plots import layers, results
from dcgp_cuda.training.run_folder import RunFolder
from tests.helpers import small, stripes


def test_every_picture_is_written_whatever_the_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_POINTS", 40)
    images, indices = stripes(shape=(3, 8, 8))
    data = Split.of(images, np.array(["$\\bad{$", "_b", "c"])[indices])
    classifier = train(data, tmp_path, small(layers="3:1,3:1", validation=0.2), device="cpu")
    records = RunFolder(tmp_path).records()
    paths = list(plots.write_all(classifier, records, data, tmp_path / "plots"))
    assert " ".join(path.stem for path in paths) == (
        "training inducing weights reliability confusion novelty unsure draws-1 "
        "representations patches"
    )
    assert all(imread(path).std() > 0.02 for path in paths)


def test_the_reliability_diagram_sets_accuracy_against_confidence():
    probs = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]]).double()
    curve = results.reliability_diagram(probs, torch.tensor([0, 1, 1])).axes[0].lines[1]
    np.testing.assert_allclose(curve.get_xydata(), [[0.7, 1], [0.9, 0.5]])


def test_the_least_sure_image_comes_first():
    data = Split.of(*stripes())
    classifier = Classifier.from_data(data, small())
    prediction = classifier.predict(data.images)._replace(entropy=torch.eye(len(data))[17])
    shown = results.least_sure(data, prediction, classifier).axes[0].images[0].get_array()
    assert np.corrcoef(shown[..., 0].ravel(), data.images[17].ravel())[0, 1] > 0.9999
