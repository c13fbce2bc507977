"""The classifier in scikit-learn's hands. The regressor's own tests are under tables/."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dcgp_cuda import DeepConvGPClassifier, Settings, train
from dcgp_cuda.errors import InputError, Notice

DIGITS = load_digits(n_class=3)
X, Y = DIGITS.images[:150], np.array(["one", "two", "zero"])[DIGITS.target[:150] - 1]
SMALL = {"layers": "3:2,3:1", "inducing": 12, "channels": 4, "steps": 40, "batch_size": 16}


def small(**changes):
    return DeepConvGPClassifier(**SMALL | {"device": "cpu"} | changes)


def test_it_takes_every_setting():
    of_tables = {"target", "files", "group"}
    assert Settings().flat().keys() - small().get_params().keys() == {"seed", *of_tables}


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


def test_it_shows_its_progress_and_its_sizes(capsys):
    model = small(steps=3, verbose=True).fit(X, Y).classifier_
    assert "100%  step 3  ELBO" in capsys.readouterr().out
    assert "image_shape=(1, 8, 8)" in repr(model)
    assert "inputs=1, outputs=4, inducing=12, patch=(3, 3), stride=(2, 2)" in repr(model)
