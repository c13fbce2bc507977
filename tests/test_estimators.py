"""The classifier in scikit-learn's hands. The regressor's own tests are under tables/."""

import inspect
import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from dcgp_cuda import (
    DeepConvGPClassifier,
    DeepConvGPRegressor,
    DeepGPRegressor,
    Settings,
    estimators,
    train,
)
from dcgp_cuda.errors import InputError, Notice

pytestmark = pytest.mark.usefixtures("brief_novelty")
DIGITS = load_digits(n_class=3)
X, Y = DIGITS.images[:150], np.array(["one", "two", "zero"])[DIGITS.target[:150] - 1]
SMALL = {"layers": "3:2,3:1", "inducing": 12, "channels": 4, "steps": 40, "batch_size": 16}


def small(**changes):
    return DeepConvGPClassifier(**SMALL | {"device": "cpu"} | changes)


def tiny(**changes):
    """The quickest model that takes any shape, and still learns easy classes."""
    return small(**{"layers": "1:1", "inducing": 8, "steps": 10, "learning_rate": 0.3} | changes)


def expected_failures(_):
    return {
        "check_sample_weight_equivalence_on_dense_data": (
            "It shuffles the weighted rows, and the order of the rows decides the minibatches."
        )
    }


@parametrize_with_checks(
    [tiny(batch_size=None)], expected_failed_checks=expected_failures, xfail_strict=True
)
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def test_the_regressor_learns_one_target_or_several():
    ink = X.mean((1, 2))
    options = {"layers": "1:1", "inducing": 8, "steps": 60, "learning_rate": 0.1}
    regressor = DeepConvGPRegressor(image_shape=(8, 8), **options).fit(X.reshape(-1, 64), ink)
    mean, sd = regressor.predict(X.reshape(-1, 64), return_std=True)
    assert mean.shape == sd.shape == ink.shape
    assert regressor.score(X.reshape(-1, 64), ink) > 0.8
    whole = np.column_stack([ink.round(), X[:, 3, 3]]).astype(int)
    assert clone(regressor).set_params(steps=2).fit(X, whole).predict(X[:4]).shape == (4, 2)
    with pytest.raises(InputError, match="not for continuous targets"):
        DeepConvGPRegressor(likelihood="softmax").fit(X, ink)


def test_it_takes_every_setting():
    of_tables = {"target", "files", "group", "label_separator"}
    of_labels = {"minus_one", "spelling", "log_targets"}
    left_out = Settings().as_dict().keys() - small().get_params().keys()
    assert left_out == {"seed", *of_tables, *of_labels}


@pytest.mark.parametrize(
    ("kind", "layers"),
    [(DeepConvGPClassifier, "3:1"), (DeepConvGPRegressor, "3:1"), (DeepGPRegressor, 1)],
)
def test_every_parameter_is_explained_and_kept(kind, layers):
    estimator = kind(layers, inducing=7, random_state=2)
    assert repr(estimator) == f"{kind.__name__}(inducing=7, layers={layers!r}, random_state=2)"
    for copy in clone(estimator), pickle.loads(pickle.dumps(estimator)):
        assert copy.get_params() == estimator.get_params()
    assert inspect.signature(kind).parameters.keys() == estimator.get_params().keys()
    assert not [name for name in estimator.get_params() if f"\n    {name}: " not in kind.__doc__]
    assert "batch_size: The images or rows in a step" in kind.__doc__


def test_a_preset_gives_what_is_left_open():
    model = small(preset="paper-mnist-1", steps=1).fit(X, Y).classifier_
    assert (model.architecture.covariance, model.architecture.inducing) == ("full", 12)


def test_it_is_what_train_gives_and_writes_and_prints_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fitted = small(random_state=3).fit(X, Y)
    model = train((X, Y), settings=Settings(seed=3).updated(**SMALL), device="cpu")
    np.testing.assert_array_equal(fitted.predict_proba(X), model.predict(X).probs)
    assert fitted.classes_.tolist() == fitted.classifier_.classes == model.classes
    assert not list(tmp_path.iterdir())
    assert capsys.readouterr() == ("", "")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))
    assert not hasattr(clone(fitted), "classifier_")
    with pytest.warns(Notice, match="Put them on that scale"):
        fitted.predict(100 * X)


def test_it_learns_in_cross_validation_and_in_a_search_over_a_pipeline():
    assert cross_val_score(small(), X, Y, cv=2).min() > 0.8
    pipeline, rows = make_pipeline(StandardScaler(), small(image_shape=(8, 8))), X.reshape(-1, 64)
    grid = {"deepconvgpclassifier__steps": np.array([1, 40])}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss").fit(rows, Y)
    assert search.best_index_ == 1
    assert search.score(rows, Y) > -0.5


def test_it_refuses_what_are_no_classes():
    with pytest.raises(ValueError, match="continuous"):
        small().fit(X, np.linspace(0, 1, len(X)))
    with pytest.raises(InputError, match="not for classes"):
        small(likelihood="gaussian").fit(X, Y)


def test_the_reading_options_take_effect():
    signals = np.random.default_rng(0).random((30, 20, 6))
    assert tiny().fit(signals, Y[:30]).classifier_.image_shape == (1, 20, 6)
    for rows, shape in (signals, None), (signals.reshape(30, -1), (20, 6)):
        fitted = tiny(layout="NLC", image_shape=shape).fit(rows, Y[:30])
        assert fitted.classifier_.image_shape == (6, 1, 20)
        np.testing.assert_array_equal(
            fitted.predict_proba(rows), fitted.classifier_.predict(signals).probs
        )
    signals[4, 2, 1] = -9999
    with pytest.raises(InputError, match="keep_outliers"):
        tiny(layout="NLC").fit(signals, Y[:30])
    tiny(layout="NLC", keep_outliers=True).fit(signals, Y[:30])


@pytest.mark.parametrize(
    ("width", "options", "shape", "guess"),
    [
        (60, {}, (1, 1, 60), "read as signals"),
        (4, {}, (4, 1, 1), "read as plain features"),
        (4, {"layout": "NL"}, (1, 1, 4), None),
        (4, {"image_shape": (2, 2)}, (1, 2, 2), None),
        (60, {"image_shape": (60,)}, (1, 1, 60), None),
        (60, {"image_shape": (5, 12)}, (1, 5, 12), None),
        (60, {"image_shape": (2, 5, 6)}, (2, 5, 6), None),
        (60, {"image_shape": (4, 5, 3)}, (3, 4, 5), None),
    ],
)
def test_only_a_guess_gets_a_notice(width, options, shape, guess, recwarn):
    rows, labels = np.random.default_rng(0).random((50, width)), np.arange(50) % 25
    fitted = tiny(steps=1, validation=0, **options).fit(rows, labels)
    fitted.predict(rows)
    assert fitted.classifier_.image_shape == shape
    notices = [str(each.message) for each in recwarn if each.category is Notice]
    assert [guess in notice for notice in notices] == ([True] if guess else [])


def test_rows_that_do_not_fill_the_image_shape_are_refused():
    with pytest.raises(InputError, match="64 values"):
        small(image_shape=(7, 7)).fit(X.reshape(-1, 64), Y)


def test_paths_give_what_their_pictures_give(tmp_path):
    pixels, y, weights = (15 * X[:40]).astype(np.uint8), Y[:40], np.arange(40) % 3
    pixels[:, 0, 0] = 255
    paths = [tmp_path / f"{index}.png" for index in range(40)]
    for path, picture in zip(paths, pixels, strict=True):
        Image.fromarray(picture).save(path)
    estimator = small(steps=3).fit(pixels, y, weights)
    expected = estimator.predict_proba(pixels)
    np.testing.assert_array_equal(estimator.predict_proba(paths), expected)
    for files in paths, pd.Series(map(str, paths), index=range(100, 140)):
        estimator.fit(files, y, weights)
        np.testing.assert_array_equal(estimator.predict_proba(files), expected)
    assert not hasattr(estimator, "n_features_in_")
    with pytest.raises(ValueError, match="inconsistent"):
        estimator.fit(paths[1:], y)


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_weights_are_repeats_and_zero_removes_a_row(scale):
    counts = np.arange(len(X)) % 4
    weighted = small(steps=3).fit(X, Y, scale * counts)
    repeated = small(steps=3).fit(X.repeat(counts, 0), Y.repeat(counts))
    np.testing.assert_array_equal(weighted.predict_proba(X), repeated.predict_proba(X))


@pytest.mark.parametrize(
    ("class_weight", "weight_of_b", "expected"),
    [
        (None, 1, 0.2),
        (None, 2.5, 5 / 13),
        ("balanced", 1, 0.5),
        ("balanced", 2.5, 0.5),
        ({"b": 6}, 1, 0.6),
        ({"a": 0.5, "b": 3, "not in this fold": 1}, 2, 0.75),
    ],
)
def test_on_noise_the_probabilities_are_the_weighted_rates(class_weight, weight_of_b, expected):
    rows, y = np.random.default_rng(0).random((600, 2)), np.where(np.arange(600) % 5, "a", "b")
    estimator = tiny(class_weight=class_weight, validation=0.3, batch_size=256, steps=20)
    probs = estimator.fit(rows, y, np.where(y == "b", weight_of_b, 1)).predict_proba(rows)
    assert probs[:, 1].mean() == pytest.approx(expected, abs=0.04)


def test_repeated_rows_do_not_make_new_images_unfamiliar():
    order = np.random.default_rng(0).permutation(len(DIGITS.images))
    own, new = order[:100], order[100:]
    estimator = small(steps=3, validation=0)
    estimator.fit(DIGITS.images[own], DIGITS.target[own], np.where(np.arange(100) < 10, 1, 8))
    assert estimator.classifier_.predict(DIGITS.images[new]).unfamiliar.double().mean() < 0.04


def test_a_class_without_weight_keeps_its_column():
    fitted = tiny(class_weight={"two": 0}).fit(X, Y)
    assert fitted.classes_.tolist() == ["one", "two", "zero"]
    assert fitted.classifier_.classes == ["one", "zero"]
    assert (fitted.predict_proba(X) > 0).all(0).tolist() == [True, False, True]
    assert fitted.predict_proba(X).sum(1) == pytest.approx(1)


@pytest.mark.parametrize(("large_bytes", "growth"), [(1 << 30, 10), (1000, 2)])
def test_very_unequal_weights_take_bounded_memory(large_bytes, growth, monkeypatch):
    monkeypatch.setattr(estimators, "_LARGE_BYTES", large_bytes)
    sizes = []

    def spy(data, **options):
        sizes.append(np.bincount(data[1]))
        return train(data, **options)

    monkeypatch.setattr(estimators, "train", spy)
    weights = np.select([np.arange(len(X)) == 0, Y == "one"], [2e9, 2e6], 1e-9)
    with pytest.warns(Notice, match="lightest rows are left out"):
        tiny(steps=1).fit(X, Y, weights)
    totals = np.bincount(np.unique(Y, return_inverse=True)[1], weights)
    assert sizes[0].min() == 1
    assert sizes[0].sum() <= growth * len(X) + 3
    np.testing.assert_allclose(sizes[0] / sizes[0].sum(), totals / totals.sum(), atol=0.01)


@pytest.mark.parametrize(
    ("class_weight", "sample_weight", "message"),
    [
        (None, np.arange(150) - 1, "sample_weight must not be negative"),
        (None, np.full(150, np.nan), "sample_weight contains NaN"),
        ({"one": -1}, None, "class_weight must not be negative"),
        ({"One": 2}, None, "has the key 'One'"),
        ("even", None, "a dict or 'balanced'"),
        ({"one": 0, "two": 0}, None, "found one class, 'zero'"),
    ],
)
def test_bad_weights_are_refused(class_weight, sample_weight, message):
    with pytest.raises(ValueError, match=message):
        tiny(class_weight=class_weight).fit(X, Y, sample_weight)


def test_it_shows_its_progress_and_its_sizes(capsys):
    model = small(steps=3, verbose=True).fit(X, Y).classifier_
    assert "100%  step 3  tempered objective" in capsys.readouterr().out
    assert "image_shape=(1, 8, 8)" in repr(model)
    assert "inputs=1, outputs=4, inducing=12, patch=(3, 3), stride=(2, 2)" in repr(model)
