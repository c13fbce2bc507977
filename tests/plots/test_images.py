"""The pictures."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.image import imread

from dcgp_cuda import Classifier, plots, train
from dcgp_cuda.data import Images
from dcgp_cuda.plots import layers, results
from dcgp_cuda.runs.folder import RunFolder
from tests.helpers import small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")


def test_every_picture_is_written_whatever_the_labels(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "_POINTS", 40)
    images, indices = stripes(shape=(3, 8, 8))
    data = Images.of(images, np.array(["$\\bad{$", "_b", "c"])[indices])
    classifier = train(data, tmp_path, small(layers="3:1,3:1", validation=0.2), device="cpu")
    records = RunFolder(tmp_path).records()
    paths = list(plots.write_all(classifier, records, data, tmp_path / "plots"))
    assert " ".join(path.stem for path in paths) == (
        "training inducing weights reliability confusion novelty unsure evidence draws-1 "
        "representations patches"
    )
    assert all(imread(path).std() > 0.02 for path in paths)


def test_the_default_embedding_keeps_the_distances_in_a_plane():
    torch.manual_seed(0)
    flat = torch.randn(30, 2).double() @ torch.randn(2, 50).double() + 7
    places = torch.from_numpy(layers._embedding(flat, by_umap=False))
    torch.testing.assert_close(torch.pdist(places), torch.pdist(flat))
    assert layers._embedding(flat[:, :1], by_umap=False).shape == (30, 2)


def test_umap_is_used_only_on_request(dcgp, tmp_path, monkeypatch):
    """It is stood in for, as it takes half a minute to compile."""
    given = []
    embedding = SimpleNamespace(fit_transform=lambda matrix: given.append(matrix) or matrix[:, :2])
    umap = SimpleNamespace(UMAP=lambda *_, **__: embedding, __spec__=sys.__spec__)
    monkeypatch.setitem(sys.modules, "umap", umap)
    monkeypatch.setattr(layers, "_POINTS", 20)
    monkeypatch.setattr(plots, "_save", lambda *_: None)
    images, labels = stripes()
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    train(stripes(seed=1), tmp_path / "run", small(layers="3:1", steps=1), device="cpu")
    dcgp("plot", tmp_path / "run", tmp_path / "data.npz")
    assert not given
    dcgp("plot", tmp_path / "run", tmp_path / "data.npz", "--umap")
    assert [matrix.shape for matrix in given] == [(20, 20), (20, 20), (32, 32)]


def test_the_reliability_diagram_sets_accuracy_against_confidence():
    probs = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.3, 0.7]]).double()
    curve = results.reliability_diagram(probs, torch.tensor([0, 1, 1])).axes[0].lines[1]
    np.testing.assert_allclose(curve.get_xydata(), [[0.7, 1], [0.9, 0.5]])


def test_the_least_sure_image_comes_first():
    data = Images.of(*stripes())
    classifier = Classifier.from_data(data, small())
    prediction = classifier.predict(data.images)._replace(entropy=torch.eye(len(data))[17])
    shown = results.least_sure(data, prediction, classifier).axes[0].images[0].get_array()
    assert np.corrcoef(shown[..., 0].ravel(), data.images[17].ravel())[0, 1] > 0.9999
