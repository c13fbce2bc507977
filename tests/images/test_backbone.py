"""Models on a pretrained network. The networks are tiny and random, but for the last test's."""

import copy
import json
import pickle
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import constants
from PIL import Image
from sklearn.datasets import load_sample_images

from bench.accuracy.clutter import cluttered, peaks_on_digit
from dcgp_cuda import (
    DeepConvGPClassifier,
    Settings,
    backends,
    cross_validate,
    data,
    errors,
    load,
    train,
)
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.images import features, pretrained, search
from dcgp_cuda.images.backbone import KINDS, Backbone
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training.reporting import Reporter
from tests.data.test_pictures import write
from tests.helpers import assert_same, stripes

X, Y = stripes()
TEST_X, TEST_Y = stripes(30, seed=1)
SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
_TOKENS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SHAPES = {
    "dinov2": _TOKENS | {"image_size": 32},
    "dinov2_with_registers": _TOKENS | {"image_size": 32},
    "vit": _TOKENS | {"image_size": 16, "intermediate_size": 16},
    "convnext": _STAGES | {"num_stages": 2},
    "convnextv2": _STAGES | {"num_stages": 2},
    "regnet": _STAGES | {"embedding_size": 8, "groups_width": 8},
    "resnet": _STAGES | {"embedding_size": 16},
}


def publish(folder, kind, **changes):
    """Write a random network as its makers would, and give it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPES[kind] | changes)
    (network := transformers.AutoModel.from_config(config).eval()).save_pretrained(folder)
    sizes = {"size": {"shortest_edge": 40}, "crop_size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes | SCALING))
    return network


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    publish(folder := tmp_path_factory.mktemp("tiny"), "resnet")
    return folder


@pytest.fixture(scope="module")
def quick(tiny):
    return Settings(backbone=tiny, steps=40, inducing=12)


@pytest.fixture(scope="module")
def run(tmp_path_factory, quick):
    train((X, Y), folder := tmp_path_factory.mktemp("run"), quick, device="cpu")
    return folder


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each batch that goes through a backbone, but for its trial's."""
    counts, forward = [], Backbone.forward

    def counting(backbone, images):
        counts.extend([len(images)] * bool(images.any()))
        return forward(backbone, images)

    monkeypatch.setattr(Backbone, "forward", counting)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_the_features_are_the_networks_own_at_its_size_and_scale(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(backends, "has_fast_bfloat16", lambda device: False)
    network, backbone = publish(tmp_path, kind), Backbone.pretrained(str(tmp_path))
    images = torch.rand(2, 3, 32, 32)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in SCALING.values())
    options = {"interpolate_pos_encoding": True} if kind == "vit" else {}
    hidden = network((images - mean) / std, **options).last_hidden_state
    if hidden.ndim == 3:
        hidden = (hidden[:, -64:] + hidden[:, :1]).mT.unflatten(2, (8, 8))
    expected = torch.nn.functional.adaptive_avg_pool2d(hidden, 4)
    torch.testing.assert_close(backbone(images), expected, atol=1e-4, rtol=1e-4)

    monkeypatch.setattr(backends, "has_fast_bfloat16", lambda device: True)
    error = (copy.deepcopy(backbone)(images) - expected).norm() / expected.norm()
    assert 1e-4 < error < 0.05


def test_a_saved_model_is_whole_and_opens_without_its_backbone(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "network")
    settings = Settings(backbone=tmp_path / "network", steps=60, inducing=12, image_size=40)
    model = train((X, Y), settings=settings)
    model.save(tmp_path / "alone.safetensors")
    shutil.rmtree(tmp_path / "network")
    assert (model.backbone.side, model.image_shape, model.kl_weight) == (40, (1, 8, 8), 1)
    expected = model.predict(TEST_X)
    assert (expected.probs.argmax(1).numpy() == TEST_Y).mean() > 0.9
    for again in load(tmp_path / "alone.safetensors"), pickle.loads(pickle.dumps(model)):
        assert again.predict(TEST_X).probs.equal(expected.probs)
    blank = model.predict(np.full((1, 1, 8, 8), 255, np.uint8))
    assert blank.novelty > expected.novelty.max()
    assert expected.unfamiliar.sum() <= 3
    assert model.novelty_map(TEST_X[:2]).shape == (2, 8, 8)
    assert model.sample_f(TEST_X[:3], 2).shape == (2, 3, 3)
    assert model.predict(X[:0]).probs.shape == (0, 3)
    images = torch.tensor(TEST_X[:2]).float().requires_grad_()
    assert torch.autograd.grad(model.predict(images).probs[0, 0], images)[0][0].any()


def test_folds_choose_the_objective_from_features_that_are_computed_once(tiny, passes, monkeypatch):
    monkeypatch.setattr(pretrained, "_MIN_STEPS", 10)
    monkeypatch.setattr(search, "_MIN_FOLD_STEPS", 10)
    with pytest.warns(Notice, match="out of: the plain ELBO; a KL weight of 0.1"):
        model = train((X, Y), settings=Settings(backbone=tiny, inducing=8))
    assert sum(passes) == len(X)
    assert model.task.calibration.temperature != 1


def test_cross_validation_computes_the_features_once(quick, passes):
    found = cross_validate((X, Y), 2, quick)
    assert sum(passes) == len(X)
    assert found.scores["accuracy"] > 0.9


def test_features_on_disk_give_the_same_model(run, quick, monkeypatch):
    monkeypatch.setattr(features, "MAX_HELD_BYTES", 0)
    model = train((X, Y), settings=quick, device="cpu")
    assert not model.encoded(data.Images.of(X, Y)).in_memory
    assert_same(model.state_dict(), load(run, "cpu").state_dict())


def test_a_run_resumes_with_the_features_that_it_has(run, quick, tmp_path, passes, monkeypatch):
    def interrupt(fraction):
        if fraction > 0.5:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Backbone, "batch_size", lambda backbone: 20)
        patch.setattr(pretrained, "_noting", lambda reporter: interrupt)
        with pytest.raises(KeyboardInterrupt):
            train((X, Y), tmp_path, quick, device="cpu")
    reporter = Reporter(progress=lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(Interrupted):
        train((X, Y), tmp_path, quick, device="cpu", reporter=reporter)
    model = train((X, Y), tmp_path, device="cpu", resume=True)
    assert passes == [20, 20, 20]
    assert not list(tmp_path.glob("features*"))
    expected = load(run, "cpu").predict(TEST_X).probs
    torch.testing.assert_close(model.predict(TEST_X).probs, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("likelihood", ["robust-max", "bernoulli", "gaussian"])
def test_every_likelihood_learns_and_is_updated(likelihood, quick):
    def labels(y):
        return np.column_stack([y == 0, y < 2]) if likelihood == "bernoulli" else y

    model = train((X, labels(Y)), settings=quick.updated(likelihood=likelihood, steps=100))
    more, more_y = stripes(9, seed=2)
    model.update(more, labels(more_y))
    test = data.Images.of(TEST_X, labels(TEST_Y))
    scores = model.scores(test)
    assert scores["rmse"] < 0.4 if likelihood == "gaussian" else scores["accuracy"] > 0.85
    first = model.explain(TEST_X[:4], model.classes[0]).sum((1, 2))
    mean = model.model.predict_f(next(model.inputs(TEST_X, 4)))[0][:, 0]
    torch.testing.assert_close(first, mean.cpu(), atol=2e-3, rtol=1e-3)


def test_the_map_adds_up_to_the_predicted_class_and_mostly_peaks_on_the_digit(tmp_path):
    publish(
        tmp_path, "resnet", hidden_sizes=[32], depths=[1], embedding_size=32, layer_type="basic"
    )
    digits = data.training_part("digits")
    two = digits[np.flatnonzero(np.isin(digits.labels, (0, 7))).repeat(2)]
    images, boxes = cluttered(two.images, seed=0, fragments=3)
    settings = Settings(backbone=tmp_path, image_size=64, inducing=32, kl_weight=0.01, steps=400)
    with pytest.warns(Notice, match="0 as black, and one of 16 as white"):
        model = train((images[60:], two.labels[60:]), settings=settings, device="cpu")
    maps, predicted = model.explain(images[:60]), model.predict(images[:60]).probs.argmax(1)
    mean = model.model.predict_f(torch.cat([*model.inputs(images[:60], 60)]))[0]
    torch.testing.assert_close(maps.sum((1, 2)), mean[range(60), predicted], atol=2e-3, rtol=1e-3)
    assert peaks_on_digit(maps, boxes[:60]) > 3 * boxes.mean()


def test_a_model_goes_on_with_its_own_backbone(run, tiny, passes):
    model = train(stripes(20, classes=4, seed=3), settings=Settings(steps=5), start_from=run)
    assert (model.backbone.name, model.classes, sum(passes)) == (str(tiny), [0, 1, 2, 3], 20)
    assert len(model.input_spec.seen.used) == 80
    with pytest.raises(InputError, match="cannot be grown"):
        train((X, Y), grow_from=run)
    with pytest.raises(InputError, match="image_size = 64"):
        train((X, Y), settings=Settings(image_size=64), start_from=run)


def test_the_tutorial_runs_on_a_folder_of_large_pictures(dcgp, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("dcgp_cuda.plots._save", lambda *_: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_: None)
    write(tmp_path / "photos", shape=(3, 130, 195), count=24)
    write(tmp_path / "more", count=3, seed=1, classes=["stork"])
    page, outputs = (Path(__file__).parents[2] / "docs/pictures.md").read_text(), []
    for line in re.findall("^dcgp (.*)", page, re.M):
        short = line.replace("facebook/dinov2-small", f"{tiny} --steps 3 --inducing 6")
        outputs.append(dcgp(*short.split()))
    expected = "of 24 images", "32×48, with 3", "of 5 images", "evidence.png", "Saved", "p_stork"
    assert all(text in output for text, output in zip(expected, outputs, strict=True))
    exec(re.search("```py\n(.*?)```", page, re.S)[1], names := {})
    assert names["maps"].shape == (3, 32, 48)
    assert_same(load("birds-3").state_dict(), load("birds-2").state_dict())
    assert "Resuming" in dcgp("train", "photos", "--out", "birds", "--resume", "--steps", 4)
    assert "cannot be exported" in dcgp("export", "birds", "--out", "model.onnx", status=1)


def test_the_estimator_takes_a_backbone(tiny):
    estimator = DeepConvGPClassifier(backbone=str(tiny), steps=40, inducing=12).fit(X, Y)
    assert estimator.score(TEST_X, TEST_Y) > 0.9


def test_it_trains_updates_and_explains_on_a_gpu(gpu, quick, monkeypatch):
    monkeypatch.setattr(backends, "has_fast_bfloat16", lambda device: False)
    settings = quick.updated(steps=1, inducing=4, kl_weight=0.1)
    model = train((X[:6], Y[:6]), settings=settings, device=gpu)
    model.update(TEST_X[:2], ["new", "new"])
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    host = copy.deepcopy(model).cpu()
    torch.testing.assert_close(model.explain(X[:2]), host.explain(X[:2]), atol=1e-3, rtol=1e-2)


def _with_pickled_weights(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def _with_a_tensor_less(folder):
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["embedder.embedder.convolution.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def _with_config(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_with_pickled_weights, "never read"),
        (_with_a_tensor_less, "convolution.weight is missing"),
        (_with_config(hidden_sizes=[8, 32]), "has another shape"),
        (_with_config(depths="many"), "cannot build"),
        (_with_config(model_type="own", auto_map={"AutoModel": "own.Own"}), "of the kind 'own'"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"short"), "cannot read"),
        (lambda folder: (folder / "preprocessor_config.json").write_text("{}"), "lacks 'size'"),
    ],
)
def test_a_folder_that_is_no_usable_network_is_refused(change, message, tiny, tmp_path):
    change(shutil.copytree(tiny, tmp_path / "network"))
    with pytest.raises(InputError, match=message):
        train((X, Y), tmp_path / "run", Settings(backbone=tmp_path / "network"))
    assert not (tmp_path / "run").exists()


def test_what_cannot_work_is_refused_with_the_reason(run, quick, monkeypatch):
    with pytest.raises(InputError, match="shift does not go with a backbone"):
        quick.updated(shift=2)
    with pytest.raises(InputError, match="at least 32"):
        train((X, Y), settings=quick.updated(image_size=8))
    with pytest.raises(InputError, match="grey or colour images"):
        train((X.reshape(60, 1, 64), Y), settings=quick)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="neither a folder, nor a name"):
        train((X, Y), settings=Settings(backbone="/no/such/folder"))
    with pytest.raises(InputError, match="Check the name and the network"):
        train((X, Y), settings=Settings(backbone="nobody/nothing"))
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    for action in lambda: train((X, Y), settings=quick), lambda: load(run).predict(X):
        with pytest.raises(InputError, match=r"^this needs the pretrained extra"):
            action()


def test_a_real_network_tells_two_photographs_apart():
    try:
        Backbone.pretrained(name := "facebook/dinov2-small", 56)
    except InputError as error:
        pytest.skip(str(error))
    random, crops = np.random.default_rng(0), []
    for photograph in load_sample_images().images * 12:
        top, left = random.integers(150), random.integers(100, 250)
        crop = Image.fromarray(photograph[top : top + 270, left : left + 270]).convert("L")
        crops.append(np.asarray(crop.resize((56, 56))))
    images, labels = np.stack(crops), np.arange(24) % 2
    settings = Settings(backbone=name, image_size=56, steps=20, inducing=8)
    model = train((images[:8], labels[:8]), settings=settings)
    assert model.predict(images[8:]).probs.argmax(1).tolist() == labels[8:].tolist()
