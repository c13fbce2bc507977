"""Small data choose their own settings, by cross-validation."""

import json
import signal

import numpy as np
import pytest

from dcgp_cuda import Settings, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import Notice
from dcgp_cuda.images import recipe, search
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training import loop
from dcgp_cuda.training.reporting import Reporter
from tests.helpers import assert_same, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
TINY = Settings(inducing=12, channels=4, batch_size=32)


@pytest.fixture
def short(monkeypatch):
    """Runs that take a moment, though their length is left open."""

    def of(steps):
        monkeypatch.setattr(recipe, "_MAX_IMAGES", 64 * steps)
        monkeypatch.setattr(recipe, "_MIN_STEPS", steps)
        monkeypatch.setattr(search, "_MIN_FOLD_STEPS", steps)

    of(4)
    return of


@pytest.fixture
def folds(monkeypatch):
    """Each fold that is trained: its candidate's settings, its images and its rows."""
    seen, predict_fold = [], search._Candidate.predict_fold

    def watched(candidate, images, fold, length):
        seen.append((candidate.settings, images, fold))
        predict_fold(candidate, images, fold, length)

    monkeypatch.setattr(search._Candidate, "predict_fold", watched)
    return seen


def peaks(count, seed=0, length=32):
    random = np.random.default_rng(seed)
    places = random.uniform(10, length - 10, count)
    return np.exp(-((np.arange(length) - places[:, None]) ** 2) / 8).astype(np.float32), places


def test_positions_choose_no_shifts(short, tmp_path):
    short(80)
    with pytest.warns(Notice, match="chose no shifts, out of: shifts of 2; no shifts"):
        model = train(peaks(90), tmp_path, TINY)
    assert json.loads((tmp_path / "settings.json").read_text())["shift"] == 0
    scores = model.scores(Images.of(*peaks(200, seed=1)))
    assert scores["rmse"] < 0.5  # a shift of up to 2 adds noise of 1.4
    assert scores["coverage"] > 0.85


def test_the_candidate_with_the_lowest_loss_wins(short, monkeypatch, tmp_path):
    losses = search._Candidate.losses
    monkeypatch.setattr(
        search._Candidate,
        "losses",
        lambda c, images: losses(c, images) - 9 * ("long shifts" in c.name),
    )
    signals, places = peaks(30, length=70)
    train((signals, places > 35), tmp_path, TINY)
    chosen = json.loads((tmp_path / "settings.json").read_text())
    assert (chosen["positions"], chosen["shift"], chosen["layers"].count("max")) == (True, 5, 3)


def test_what_the_user_gave_is_never_varied(short, folds):
    signals, places = peaks(30, length=70)
    train((signals, places > 35), settings=TINY.updated(shift=1, positions=True))
    assert len({settings.layers for settings, *_ in folds}) == 3
    assert {(s.shift, s.positions, s.batch_size) for s, *_ in folds} == {(1, True, 32)}


def test_steps_leave_no_search_and_no_shifts_for_continuous_targets(folds, tmp_path):
    train(peaks(20), tmp_path, TINY.updated(steps=20))
    assert not folds
    assert json.loads((tmp_path / "settings.json").read_text())["shift"] == 0


def test_groups_stay_whole_and_test_images_stay_out(short, folds, tmp_path):
    images, labels = stripes(90)
    np.savez(
        tmp_path / "a.npz", x=images[:60], y=labels[:60], x_test=images[60:], y_test=labels[60:]
    )
    model = train(tmp_path / "a.npz", settings=TINY)
    assert sorted(np.concatenate([fold for *_, fold in folds])) == [*range(60)]
    assert len(model.input_spec.seen.trained) == 60  # the last run holds nothing out

    folds.clear()
    train(Images.of(images, labels, groups=np.arange(90) // 9), settings=TINY)
    assert [len(fold) % 9 for *_, fold in folds] == [0, 0, 0]
    assert sum(len({*(fold // 9)}) for *_, fold in folds) == 10


def test_a_searched_run_resumes_exactly_without_searching_again(
    short, folds, tmp_path, monkeypatch
):
    monkeypatch.setattr(loop, "_BURST_SECONDS", 1e-9)
    stop = Reporter(progress=lambda _, r: r["step"] == 2 and signal.raise_signal(signal.SIGTERM))
    whole = train(data := stripes(shape=(1, 14, 14)), settings=TINY, device="cpu")
    with pytest.raises(Interrupted):
        train(data, tmp_path, TINY, device="cpu", reporter=stop)
    folds.clear()
    resumed = train(data, tmp_path, TINY, device="cpu", resume=True)
    assert not folds
    assert whole.task.calibration.temperature != 1
    assert_same(resumed.state_dict(), whole.state_dict())


def test_a_timed_run_counts_its_search(folds, tmp_path, monkeypatch):
    monkeypatch.setattr(search, "_MIN_MINUTES", 0)
    records = []
    reporter = Reporter(progress=lambda fraction, record: records.append((fraction, record)))
    train(stripes(), tmp_path, TINY.updated(minutes=0.02), reporter=reporter)
    (fraction, first), (end, last) = records[0], records[-1]
    assert folds
    assert first["seconds"] / 1.2 > fraction  # the schedule starts after the search
    assert end == 1
    assert last["seconds"] >= 1.2


def test_a_rare_class_gets_folds_though_there_is_no_search(short, folds, monkeypatch):
    monkeypatch.setattr(recipe, "SCARCE_IMAGES", 10)
    images, labels = stripes(300)
    train((images, labels), settings=TINY)
    assert not folds
    rows = np.flatnonzero((labels < 2) | (np.arange(300) < 18))
    train((images[rows], labels[rows]), settings=TINY)
    assert len(folds) == 3


def test_signals_on_baselines_of_their_own_are_learnt():
    random = np.random.default_rng(0)
    labels = np.arange(240) % 2
    phases = np.arange(32) * (0.4 + 0.6 * labels[:, None]) + random.uniform(0, 7, (240, 1))
    signals = (np.sin(phases) + random.normal(0, 300, (240, 1))).astype(np.float32)
    with pytest.warns(Notice, match="own mean is subtracted"):
        model = train((signals[:120], labels[:120]), settings=TINY.updated(steps=40))
    assert model.scores(Images.of(signals[120:], labels[120:]))["accuracy"] > 0.95
