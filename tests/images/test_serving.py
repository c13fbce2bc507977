"""A trained model outside `predict`: as an ONNX file, and differentiated."""

import copy
import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from dcgp_cuda import RobustMax, Settings, train
from dcgp_cuda.errors import BackendError, InputError
from dcgp_cuda.runs import storage

STORED = Path(__file__).parents[1] / "stored"
DIGITS = load_digits(n_class=3)
GREY, Y = DIGITS.images[:240, None] * 15, DIGITS.target[:240]
COLOUR = np.concatenate([GREY, GREY[..., ::-1], GREY.swapaxes(2, 3)], 1)[..., :7].astype(np.uint8)
TARGETS = np.c_[
    Y + 0.5, -30 * Y, 30.0 ** (Y + np.linspace(0, 1, 240) % 0.1 * 9)
]  # the last is skewed
ROUGH = {"kernel": "matern32", "ard": True}
CASES = {
    "softmax": (COLOUR, Y, {"layers": "3:1:same:max2,3:1:same,2:1", "flip": True, "whiten": True}),
    "robust-max": (
        GREY,
        Y,
        {"layers": "2:1:pool2,3:1", "covariance": "full", "mean": "linear", "symmetric": True}
        | ROUGH,
    ),
    "gaussian": (GREY.reshape(-1, 1, 1, 64), TARGETS, {"layers": "1x4:1x2,1x5:1", "centre": True}),
    "bernoulli": (GREY, np.c_[Y > 0, Y < 2], {"layers": "4:2", "positions": False}),
}
each_case = pytest.mark.parametrize("name", CASES)


@functools.cache
def trained(name):
    """A model, and images for it of which the last are unfamiliar."""
    x, y, changes = CASES[name]
    small = {"inducing": 10, "channels": 3, "steps": 40, "batch_size": 16, "normalise": True}
    settings = Settings().updated(likelihood=name, **small, **changes)
    model = train((x[:200], y[:200]), settings=settings, device="cpu")
    shares = np.r_[np.zeros(10), np.linspace(0, 1, 30)][:, None, None, None]
    noise = np.random.default_rng(0).uniform(0, 240, x[200:].shape)
    images = ((1 - shares) * x[200:] + shares * noise).astype(np.float32)
    assert 3 < model.predict(images).unfamiliar.sum() < 37
    return model, images


@each_case
def test_the_onnx_file_predicts_the_same_for_any_batch(name, dcgp, tmp_path):
    import onnx
    import onnxruntime

    (model, images), path = trained(name), tmp_path / "model.onnx"
    model.save(tmp_path / storage.MODEL_FILE)
    dcgp("export", tmp_path, "--out", path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    outputs = [each.name for each in session.get_outputs()]
    if name == "gaussian":
        assert model.task.is_log.tolist() == [False, False, True]
        assert outputs == ["mean", "variance", "novelty", "unfamiliar"]
    else:
        assert outputs == ["probs", "novelty", "unfamiliar"]
    assert json.loads(session.get_modelmeta().custom_metadata_map["names"]) == model.classes
    expected = model.predict(images)
    for count in 0, 1, len(images):
        for key, found in zip(outputs, session.run(None, {"images": images[:count]}), strict=True):
            truth = getattr(expected, key)[:count].numpy()
            np.testing.assert_allclose(found, truth, 1e-4, 1e-4, strict=True)


def test_the_novelty_score_can_be_left_out_of_the_file(dcgp, tmp_path):
    import onnxruntime

    (model, images), path = trained("bernoulli"), tmp_path / "model.onnx"
    model.save(tmp_path / storage.MODEL_FILE)
    dcgp("export", tmp_path, "--out", path, "--no-novelty")
    (probs,) = onnxruntime.InferenceSession(path).run(None, {"images": images})
    np.testing.assert_allclose(probs, model.predict(images, novelty=False).probs, 1e-4, 1e-4)
    assert abs(probs - model.predict(images).probs.numpy()).max() > 0.01


def test_the_robust_max_of_many_classes_is_exported():
    import onnxruntime

    from dcgp_cuda.export.tracing import batched_onnx

    def probs(moments):
        return RobustMax().expected_probs(moments[0], moments[1].exp())[:1]

    x = 3 * torch.randn(20, 2, 150, generator=torch.manual_seed(0)).double()
    x[:, 1] -= 10
    session = onnxruntime.InferenceSession(batched_onnx(probs, x[0], "x", "p").SerializeToString())
    np.testing.assert_allclose(
        session.run(None, {"x": x.numpy()})[0], probs(x.unbind(1))[0], 0, 3e-5
    )


def test_a_faulty_conversion_is_not_written(tmp_path, monkeypatch):
    from dcgp_cuda.export import save_onnx, tracing

    monkeypatch.setitem(tracing._REWRITTEN, torch.ops.aten.sigmoid.default, torch.cos)
    with pytest.raises(BackendError, match="nothing was written"):
        save_onnx(trained("bernoulli")[0], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_export_overwrites_nothing_else_and_refuses_a_table(dcgp, tmp_path):
    run, path = STORED / "v2", tmp_path / "theirs.onnx"
    path.write_text("precious")
    assert "would overwrite" in dcgp("export", run, "--out", path, status=1)
    assert path.read_text() == "precious"
    assert "must be a .onnx" in dcgp("export", run, "--out", run / storage.MODEL_FILE, status=1)
    assert "of a table" in dcgp("export", run / "deep", "--out", tmp_path / "a.onnx", status=1)


@each_case
def test_asking_for_a_gradient_does_not_change_a_prediction(name):
    model, images = trained(name)
    both = model.predict(torch.tensor(images, requires_grad=True)), model.predict(images)
    torch.testing.assert_close(*([*each, each.novelty] for each in both), rtol=1e-12, atol=1e-12)


@each_case
def test_the_gradient_of_a_prediction_is_its_slope(name):
    model, images = trained(name)
    x = torch.tensor(images[::4], requires_grad=True)
    exact = copy.deepcopy(model).double()

    def results(x):
        found = exact.predict(x)
        return torch.column_stack([*found, found.novelty])

    # Noise keeps the images off the kinks at which neighbouring pixels are equal.
    x = x.double() + torch.rand(x.shape, generator=torch.manual_seed(0))
    direction = torch.randn(x.shape, dtype=x.dtype)
    slopes = (results(x + 1e-5 * direction) - results(x - 1e-5 * direction)) / 2e-5
    for column, slope in zip(results(x).T, slopes.T, strict=True):
        (gradient,) = torch.autograd.grad(column.sum(), x, retain_graph=True)
        found = (gradient * direction).sum((1, 2, 3))
        torch.testing.assert_close(found, slope, atol=1e-7, rtol=1e-4)


def test_a_gradient_has_the_layout_of_its_image():
    model, images = trained("softmax")
    first = torch.tensor(images[:2], requires_grad=True)
    last = first.detach()[1].movedim(0, -1).contiguous().requires_grad_()
    for x in first, last:
        model.predict(x).probs[-1, 0].backward()
    assert first.grad[1].abs().max() > 0 == first.grad[0].abs().max()
    torch.testing.assert_close(last.grad.movedim(-1, 0), first.grad[1], rtol=1e-2, atol=1e-7)
    with pytest.raises(InputError, match="on that scale"):
        model.predict(first / 255)
