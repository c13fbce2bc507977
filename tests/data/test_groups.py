"""A model knows its groups, such as patients, as it knows its images; and folds keep them whole."""

import base64
import json
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
from PIL import Image

from dcgp_cuda import data
from dcgp_cuda.data import Images
from dcgp_cuda.data.parts import OPTIONS
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.images.input_spec import InputSpec, read_for_training, validation_split
from tests.helpers import stripes

X, Y = stripes(90)
SCANS = pandas.DataFrame(
    {
        "file": [f"{i}.png" for i in range(90)],
        "y": Y,
        "patient": [f"Ann {i % 30}" for i in range(90)],
    }
)


@pytest.fixture
def scans(tmp_path, monkeypatch):
    """Thirty patients with three scans each. first.csv has the first two."""
    monkeypatch.chdir(tmp_path)
    for name, image in zip(SCANS["file"], X, strict=True):
        Image.fromarray(image[0]).save(name)
    SCANS[:60].to_csv("first.csv")
    SCANS[60:].to_csv("later.csv")
    SCANS.to_csv("all.csv")


def run(source, known=None, resumed=None, **options):
    """What a run reads, and the spec as its model's file gives it back."""
    settings = SimpleNamespace(
        **dict.fromkeys(OPTIONS) | {"image_size": None, "backbone": None} | options
    )
    images = read_for_training(source, settings, known, None, resumed)
    training, validation = validation_split(images, 0.25, known)
    spec = InputSpec.of(training, settings)
    if known:
        spec.inherit(known, training)
    spec.remember(images, training, validation)
    spec = InputSpec.described(json.loads(json.dumps(spec.description())))
    return SimpleNamespace(spec=spec, images=images, training=training, validation=validation)


def test_later_scans_of_training_patients_are_left_out_of_the_score(scans):
    first = run("first.csv", target="y", group="patient")
    scored = first.spec.test_part("all.csv")
    assert len(scored) == 18
    assert {*scored.groups}.isdisjoint(first.images.groups)
    assert "Left out 24 new images" in scored.notes[-1]
    with warnings.catch_warnings(action="error"):
        first.spec.warn_if_seen(scored)


def test_a_test_table_that_shares_patients_is_counted_however_it_spells_them(scans):
    SCANS[:20].to_csv("train.csv")
    SCANS[40:55].assign(patient=SCANS["patient"].str.replace(" ", "\xa0")).to_csv("test.csv")
    spec = run(".", target="y", group="patient").spec
    with pytest.warns(Notice, match="10 of these 15 images are in groups"):
        spec.warn_if_seen(spec.test_part("."))
    SCANS[40:55].drop(columns="patient").to_csv("test.csv")
    assert "has no column 'patient'" in spec.test_part(".").notes[0]


@pytest.mark.parametrize("source", ["later.csv", "all.csv"])
def test_a_new_run_inherits_the_column_and_each_patient_keeps_their_place(scans, source):
    first = run(data.training_part("first.csv", target="y", group="patient"))
    second = run(source, first.spec, target="y")
    assert second.spec.reading["group"] == "patient"
    assert {*second.training.groups} == {*first.training.groups}
    assert {*second.validation.groups} == {*first.validation.groups}
    again = run(source, second.spec, second.images.fingerprint(), target="y")
    assert again.training.fingerprint() == second.training.fingerprint()


def test_a_model_holds_no_name_of_a_group(scans):
    description = run("first.csv", target="y", group="patient").spec.description()
    assert "Ann" not in json.dumps(description)
    assert len(base64.b64decode(description["marks"])) == 8 * (48 + 24)


def test_near_equal_groups_are_a_question(scans):
    Path("t.csv").write_text(SCANS.to_csv().replace("Ann 7", "Ann\xa07", 1))
    with pytest.raises(InputError, match=r"one group, or two\? Give --spelling"):
        run("t.csv", target="y", group="patient")
    merged = data.training_part("t.csv", target="y", group="patient", spelling="merge")
    assert len({*merged.splits.whole.groups}) == 30


def test_folds_are_stratified_seeded_and_keep_copies_together():
    images = Images.of(X[np.r_[:90, :15]], Y[np.r_[:90, :15]])
    folds = images.folds(5, seed=0)
    assert folds[:15].tolist() == folds[90:].tolist()
    assert pandas.crosstab(folds, images.labels).to_numpy().tolist() == [[7] * 3] * 5
    assert images.folds(5, 0).tolist() == folds.tolist() != images.folds(5, 1).tolist()


@pytest.mark.parametrize("labels", [Y, np.arange(90) // 30, np.linspace(0, 1, 90)])
def test_a_group_is_in_one_fold(labels):
    folds = Images.of(X, labels, groups=SCANS["patient"]).folds(5, seed=0).reshape(3, 30)
    assert (folds == folds[0]).all()
    assert np.bincount(folds[0]).tolist() == [6] * 5


def test_the_last_of_a_class_is_in_no_fold():
    labels = np.r_[Y[:-3], 7, 8, 8]
    folds = Images.of(X, labels).folds(4, seed=0)
    assert np.flatnonzero(folds == -1).tolist() == [87]
    assert folds[88] != folds[89]
