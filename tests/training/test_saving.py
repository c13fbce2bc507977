"""`state_dict`, `save` and `load`."""

import copy
import io
import json

import numpy as np
import pytest
import torch

from dcgp_cuda import HiddenLayer, RobustMax, Table, load, train
from dcgp_cuda.errors import InputError
from tests.helpers import assert_same, small, stripes
from tests.images.test_tasks import measured, tagged
from tests.tables.test_regressor import fan, quick
from tests.training.test_fit import X, Y, new_model

pytestmark = pytest.mark.usefixtures("brief_novelty")
SETTINGS = small(layers="3:1:max2,2:1", validation=0.25)


def of_images(make, seed=0, **changes):
    images, labels = make(48, seed=seed)
    settings = SETTINGS.updated(seed=seed, **changes)
    return train((images, labels), None, settings, device="cpu"), images


def of_a_table(layers, seed=0):
    x, y = fan(20, seed)
    return quick(Table.of(x, (1 + seed) * y), layers=layers, steps=2, seed=seed), x


MAKERS = {
    "classes": lambda seed: of_images(stripes, seed, flip=bool(seed)),
    "labels": lambda seed: of_images(tagged, seed),
    "targets": lambda seed: of_images(measured, seed),
    "deep table": lambda seed: of_a_table(2, seed),
    "exact table": lambda seed: of_a_table(0, seed),
}


@pytest.fixture(scope="module")
def classifier():
    return of_images(stripes)[0]


def assert_same_predictions(first, second, x):
    results = [model.predict(x) for model in (first, second)]
    parts = ([*each, getattr(each, "novelty", None)] for each in results)
    torch.testing.assert_close(*parts, rtol=0, atol=0)


@pytest.mark.parametrize("kind", MAKERS)
def test_a_state_dict_and_a_saved_file_each_hold_the_whole_model(kind, tmp_path):
    (model, x), (other, _) = map(MAKERS[kind], (1, 0))
    assert not torch.allclose(other.predict(x)[0], model.predict(x)[0], rtol=0)
    torch.save(model.state_dict(), file := io.BytesIO())
    file.seek(0)
    other.load_state_dict(torch.load(file, weights_only=True))
    model.save(path := tmp_path / "model.safetensors")
    for restored in other, load(path, "cpu"):
        assert_same_predictions(restored, model, x)
        assert restored.description() == model.description()


def test_a_state_dict_brings_its_novelty_score_or_its_lack_of_one():
    plain, scored = new_model(), new_model()
    scored.fit_novelty(X[:40], X[40:])
    without = copy.deepcopy(plain.state_dict())
    plain.load_state_dict(scored.state_dict())
    assert plain.predict(X).novelty is not None
    assert_same_predictions(plain, scored, 3 * X)
    scored.load_state_dict(without)
    assert scored.predict(X).novelty is None


def test_a_loaded_model_changes_only_in_training_mode(classifier, tmp_path):
    classifier.save(path := tmp_path / "model.safetensors")
    loaded = load(path, "cpu")
    assert not any(module.training for module in loaded.modules())
    with torch.no_grad():
        loaded.model.elbo(X, Y, len(X))
    assert_same(loaded.state_dict(), classifier.state_dict())
    loaded.train().model.elbo(X, Y, len(X))
    statistics = (each.model.hidden[0].running_statistics for each in (loaded, classifier))
    assert not torch.equal(*statistics)


def test_the_commands_open_a_saved_file(classifier, dcgp, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    images, labels = stripes(30, seed=1)
    np.savez("data.npz", x_test=images, y_test=labels)
    classifier.save("images.safetensors")
    right = classifier.predict(images).probs.argmax(1).numpy() == labels
    scores = json.loads(dcgp("evaluate", "images.safetensors", "data.npz", "--json"))
    assert scores["accuracy"] == right.mean()
    for layers in 0, 2:
        regressor, x = of_a_table(layers)
        regressor.save("table.safetensors")  # the second replaces the first
        np.savetxt("x.csv", x, delimiter=",", header="x1,x2", comments="")
        rows = dcgp("predict", "table.safetensors", "x.csv").splitlines()[1:]
        means = np.loadtxt(rows, delimiter=",")[:, 1]
        np.testing.assert_allclose(means, regressor.predict(x).mean[:, 0], 1e-5)


def test_saving_overwrites_nothing_but_a_model(classifier, tmp_path):
    train(stripes(), tmp_path, small(steps=1, layers="3:1"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name in "checkpoint.safetensors", "settings.json", "":
        with pytest.raises(InputError, match="would overwrite"):
            classifier.save(tmp_path / name)
    with pytest.raises(InputError, match="a folder that exists"):
        classifier.save(tmp_path / "nowhere" / "model.safetensors")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def own_class(model):
    model.hidden[0].__class__ = type("Own", (HiddenLayer,), {})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (own_class, r"model\.hidden\.0, which is of your own class Own"),
        (lambda model: model.hidden.append(model.hidden[0]), "no longer has the shape"),
        (lambda model: setattr(model, "likelihood", RobustMax()), "model.likelihood"),
        (lambda model: setattr(model.hidden[0], "stride", (2, 2)), "model.hidden.0 is no longer"),
        (lambda model: model.output.raw_q_lower.data.fill_(torch.nan), "raw_q_lower holds NaN"),
    ],
)
def test_a_model_that_its_file_would_not_restore_is_refused(classifier, tmp_path, change, cause):
    changed = copy.deepcopy(classifier)
    change(changed.model)
    with pytest.raises(InputError, match=cause):
        changed.save(tmp_path / "model.safetensors")
    assert not [*tmp_path.iterdir()]
