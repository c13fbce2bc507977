"""Runs: their schedule, their folder, and what happens when they are cut short."""

import errno
import json
import os
import signal

import pytest
import torch

from dcgp_cuda import Classifier, Settings, backends, load, train
from dcgp_cuda.data import Images
from dcgp_cuda.errors import InputError, NotReplayable, TrainingError
from dcgp_cuda.images import recipe, search, transfer
from dcgp_cuda.ops.update import ParameterState
from dcgp_cuda.runs import storage
from dcgp_cuda.runs.folder import RunFolder
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training import cuda_graph, loop, step
from dcgp_cuda.training.reporting import Reporter
from tests.helpers import assert_same, small, stripes

pytestmark = pytest.mark.usefixtures("brief_novelty")
DATA = Images.of(*stripes())
ADAM = {"optimiser": "adam", "learning_rate": 0.04, "covariance_rate": 1, "kl_warm_up": 0}


@pytest.fixture
def single_steps(monkeypatch):
    """Look at signals and save a checkpoint after every step."""
    monkeypatch.setattr(loop, "_BURST_SECONDS", 1e-9)
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", -1)


@pytest.fixture
def rates(monkeypatch):
    """The learning rates of each step: how far Adam moves a number whose gradient is always one."""
    seen, updater = [], step.updater

    def with_probes(states, *others):
        groups = {group for group, *_ in states}
        probes = [ParameterState(group, *(torch.zeros(()) for _ in range(4))) for group in groups]
        update = updater([*states, *probes], *others)

        def probed(gradients, elbo):
            update([*gradients, *[torch.ones(())] * len(probes)], elbo)
            for probe in probes:
                seen.append(-float(probe.value))
                probe.value.zero_()

        return probed

    monkeypatch.setattr(step, "updater", with_probes)
    monkeypatch.setattr(loop, "fastest_way", lambda step, _: step)  # a replay skips Python
    return seen


@pytest.fixture
def no_search(monkeypatch):
    """A timed run on few images would spend some of its time on cross-validation."""
    monkeypatch.setattr(search, "cross_validate", lambda _, given, usual, *__: search.Result(usual))


def at_step(number, action):
    return Reporter(progress=lambda _, record: record["step"] == number and action())


def test_the_learning_rate_falls_over_the_last_part(tmp_path, rates):
    train(DATA, tmp_path, small(steps=10, kl_weight=1, **ADAM), device="cpu")
    assert rates == pytest.approx([0.04 * min(1, (10 - k) / 8) for k in range(10)])


def test_tempered_hidden_layers_start_with_less_noise_and_the_same_mean(tmp_path, rates):
    x = torch.randn(5, 1, 8, 8)
    plain, tempered = (
        Classifier.from_data(DATA, small(kl_weight=w)).model.hidden[0](x) for w in (1, 0.25)
    )
    torch.testing.assert_close(tempered, (plain[0], plain[1] / 4), rtol=1e-3, atol=1e-3)
    train(DATA, tmp_path, small(steps=1, kl_weight=0.25, **ADAM), device="cpu")
    assert sorted(rates) == pytest.approx([0.04, 0.08])


@pytest.mark.usefixtures("no_search")
def test_minutes_fit_the_whole_schedule_and_resume_with_the_time_left(tmp_path, rates, monkeypatch):
    monkeypatch.setattr(loop.time, "monotonic", lambda: 1.0 * len(rates))  # a second a step
    stop = at_step(20, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted):
        train(
            DATA,
            tmp_path,
            small(kl_weight=1, **ADAM).updated(minutes=1, shift=0),
            device="cpu",
            reporter=stop,
        )
    train(
        DATA,
        tmp_path,
        small(kl_weight=1, **ADAM).updated(minutes=1, shift=0),
        device="cpu",
        resume=True,
    )
    assert rates == pytest.approx([0.04 * min(1, (60 - k) / 48) for k in range(60)])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_resumes_to_the_same_bits(tmp_path, single_steps, number):
    settings = small(steps=9, flip=True, shift=1, cutout=3, samples=2)  # three steps to an epoch
    unbroken = train(DATA, tmp_path / "a", settings, device="cpu")
    stop = at_step(4, lambda: signal.raise_signal(number))
    with pytest.raises(Interrupted, match="step 4"):
        train(DATA, tmp_path / "b", settings, device="cpu", reporter=stop)
    resumed = train(DATA, tmp_path / "b", settings, device="cpu", resume=True)
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert [record["step"] for record in RunFolder(tmp_path / "b").records()] == [*range(1, 10)]


def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, single_steps):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    unbroken = train(DATA, tmp_path / "a", small(), device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        fill = at_step(4, lambda: patch.setattr(os, "fsync", full))
        with pytest.raises(OSError, match="No space"):
            train(DATA, tmp_path / "b", small(), device="cpu", reporter=fill)
    assert (
        storage.read(tmp_path / "b" / "checkpoint.safetensors", [Classifier]).tensors["count"] == 3
    )
    resumed = train(DATA, tmp_path / "b", small(), device="cpu", resume=True)
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert [record["step"] for record in RunFolder(tmp_path / "b").records()] == [*range(1, 7)]


def test_a_nan_loss_stops_the_run_and_keeps_the_last_good_checkpoint(
    tmp_path, single_steps, monkeypatch
):
    prepare, started = step.Step.prepare, Classifier.from_data(DATA, small())

    def spoil(self, index):
        prepare(self, index)
        if index == 3:
            started.standardise.std.fill_(torch.nan)

    monkeypatch.setattr(Classifier, "from_data", lambda *_: started)
    monkeypatch.setattr(step.Step, "prepare", spoil)
    with pytest.raises(
        TrainingError, match=r"NaN or infinite by step 4\. Try .*The checkpoint from step 3"
    ):
        train(DATA, tmp_path, small(), device="cpu")
    assert load(tmp_path).predict(DATA.images).probs.isfinite().all()


def test_a_run_is_never_overwritten(tmp_path):
    train(DATA, tmp_path, small())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="already holds a run"):
        train(DATA, tmp_path, small())
    with pytest.raises(InputError, match="other training data"):
        train(DATA[1:], tmp_path, small(), resume=True)
    with pytest.raises(InputError, match="inducing = 13: the run has 12"):
        train(DATA, tmp_path, small(inducing=13), resume=True)
    with RunFolder(tmp_path).claimed(resume=True), pytest.raises(InputError, match="another run"):
        train(DATA, tmp_path, small(), resume=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_folder_holds_settings_and_a_log(tmp_path, device):
    notes = []
    train(
        DATA,
        tmp_path,
        small(validation=0.2),
        device=device,
        reporter=Reporter(notes.append),
    )
    assert notes[0].startswith("Back end: ")
    rounds = backends.has_fast_bfloat16(device)
    chosen = recipe.resolve(small(validation=0.2), DATA, rounds)
    assert chosen.precision == ("bfloat16" if rounds else "float32")
    assert json.loads((tmp_path / "settings.json").read_text()) == chosen.as_dict()
    assert any("bfloat16" in note for note in notes) == rounds
    last = RunFolder(tmp_path).records()[-1]
    assert last["step"] == 6
    assert last.keys() >= {"elbo", "images_per_second", "validation_accuracy", "validation_nll"}


def test_a_seed_decides_a_run_and_the_callers_generator_is_left_alone(tmp_path):
    state = torch.get_rng_state()
    runs = [train(DATA, tmp_path / str(i), small(seed=i // 2), device="cpu") for i in range(3)]
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(runs[0].state_dict(), runs[1].state_dict())
    assert not torch.equal(runs[0].model.output.q_mu, runs[2].model.output.q_mu)


def test_a_grown_model_starts_from_the_trained_hidden_layers(tmp_path):
    shallow = train(DATA, tmp_path, small(layers="3:1,3:1"), device="cpu")
    grown = transfer.grown(shallow, DATA, recipe.resolve(small(layers="3:1,3:1,3:1"), DATA))
    assert_same(grown.model.hidden[0].state_dict(), shallow.model.hidden[0].state_dict())
    with pytest.raises(InputError, match="same hidden layers"):
        train(DATA, None, small(layers="2:1,3:1,3:1"), grow_from=shallow)


def new_step(device):
    settings = small(flip=True, shift=1, whiten=True, mean="linear", positions=True)
    settings = recipe.resolve(settings, DATA)
    return Classifier.from_data(DATA, settings).to(device).training_step(DATA, settings)


def test_a_replay_is_accepted_only_if_it_matches_an_eager_step(monkeypatch):
    eager = new_step("cpu")
    before = {name: tensor.clone() for name, tensor in eager.state().items()}
    monkeypatch.setattr(cuda_graph, "record", lambda work, device: work)
    assert cuda_graph.checked_replay(eager) is eager
    assert_same(eager.state(), before)

    def with_stale_draws():
        eager.prepare(0)
        eager()

    monkeypatch.setattr(cuda_graph, "record", lambda work, device: with_stale_draws)
    with pytest.raises(NotReplayable, match="disagree"):
        cuda_graph.checked_replay(eager)
    assert_same(eager.state(), before)


def test_a_step_never_synchronises(gpu):
    eager = new_step(gpu)
    eager.prepare(0)
    eager()
    torch.cuda.set_sync_debug_mode("error")
    try:
        eager()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert int(eager.count) == 2


def test_a_step_replays_as_one_graph(gpu):
    eager = new_step(gpu)
    advance = cuda_graph.checked_replay(eager)
    eager.prepare(0)
    advance()
    assert int(eager.count) == 1


def test_a_failed_cholesky_names_its_layer_and_keeps_the_checkpoint(
    tmp_path, single_steps, monkeypatch
):
    prepare, jitter = step.Step.prepare, torch.tensor(1e-4)  # a replay reads a tensor anew

    def make_singular(self, index):
        prepare(self, index)
        layer = self.model.hidden[1]
        layer.jitter = jitter
        if index == 3:
            layer.jitter.zero_(), layer.z.data.zero_()

    monkeypatch.setattr(step.Step, "prepare", make_singular)
    with pytest.raises(
        TrainingError, match=r"Cholesky factorisation of layer 2 failed.*from step 3"
    ):
        train(DATA, tmp_path, small(layers="3:1,3:1,3:1"), device="cpu")
    assert load(tmp_path).predict(DATA.images).probs.isfinite().all()


def test_tensorboard_gets_the_log(tmp_path, single_steps):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train(DATA, tmp_path, small(), tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("elbo")
    expected = {record["step"]: record["elbo"] for record in RunFolder(tmp_path).records()}
    assert {event.step: event.value for event in events} == pytest.approx(expected)


@pytest.mark.usefixtures("no_search")
def test_minutes_count_training_alone(tmp_path, rates, monkeypatch):
    set_up, start = [], Classifier.from_data
    monkeypatch.setattr(loop.time, "monotonic", lambda: 1000.0 * len(set_up) + len(rates))
    monkeypatch.setattr(Classifier, "from_data", lambda *a: (set_up.append(1), start(*a))[1])
    train(DATA, tmp_path, small(kl_weight=1, **ADAM).updated(minutes=0.25, shift=0), device="cpu")
    assert len(rates) == 15


def test_ctrl_c_during_the_set_up_is_not_put_off(tmp_path, monkeypatch):
    monkeypatch.setattr(Classifier, "from_data", lambda *_: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with pytest.raises(KeyboardInterrupt):
            train(DATA, tmp_path, small())
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_run_grows_from_a_path_even_without_gradients(tmp_path, mode):
    train(DATA, tmp_path / "a", small(layers="3:1,3:1"))
    with mode():
        grown = train(DATA, tmp_path / "b", small(layers="3:1,3:1,3:1"), grow_from=tmp_path / "a")
    assert grown.model.output.q_mu.abs().min() > 0


def test_a_step_restores_its_buffers():
    eager = new_step("cpu")
    before = {name: tensor.clone() for name, tensor in eager.state().items()}
    eager.prepare(0)
    eager()
    name = "hidden.0.running_statistics"
    assert not torch.equal(eager.model.state_dict()[name], before[name])
    eager.state()[name].copy_(before[name])
    assert torch.equal(eager.model.state_dict()[name], before[name])


def test_open_settings_are_those_of_the_run_that_is_resumed(tmp_path):
    train(DATA, tmp_path, small(**ADAM))
    train(DATA, tmp_path, Settings(steps=8), resume=True)
    stored = json.loads((tmp_path / "settings.json").read_text())
    assert (stored["optimiser"], stored["inducing"], stored["steps"]) == ("adam", 12, 8)


def test_a_finished_model_stays_when_a_resumed_run_is_killed(tmp_path, single_steps):
    def kill():
        raise SystemExit

    train(DATA, tmp_path, small())
    finished = (tmp_path / storage.MODEL_FILE).read_bytes()
    with pytest.raises(SystemExit):
        train(DATA, tmp_path, small(steps=12), resume=True, reporter=at_step(9, kill))
    assert RunFolder(tmp_path).read_checkpoint(Classifier).tensors["count"] == 8
    assert (tmp_path / storage.MODEL_FILE).read_bytes() == finished
    resumed = train(DATA, tmp_path, small(steps=12), resume=True)
    assert (tmp_path / storage.MODEL_FILE).read_bytes() != finished
    assert_same(load(tmp_path).state_dict(), resumed.state_dict())


def test_a_run_is_replayed(monkeypatch):
    steps, take = [], step.Step.__call__
    monkeypatch.setattr(step.Step, "__call__", lambda self: (steps.append(1), take(self))[1])
    train(DATA, None, small(steps=20), device="cpu")
    assert len(steps) == 2  # a plain step, and the recording that is compared with it
