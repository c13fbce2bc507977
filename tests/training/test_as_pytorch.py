"""Training obeys hooks, subclasses and `requires_grad`, as a loop of one's own would."""

import copy
import signal
import sys

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import dcgp_cuda
from dcgp_cuda import DeepConvGP, HiddenLayer, OutputLayer, Settings, fit, load, train
from dcgp_cuda.errors import Notice
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.training import loop
from dcgp_cuda.training.reporting import Reporter
from tests.helpers import assert_same, small
from tests.training.test_fit import IMAGES, LABELS, SHORT, X, Y, moved, new_model, state_after

DATA = IMAGES, LABELS


@pytest.fixture
def model():
    return new_model()


@pytest.fixture(scope="module")
def trained():
    return train(DATA, None, small(layers="3:1:max2,2:1"), device="cpu")


def without_replays(reason):
    return pytest.warns(Notice, match=f"Going on without replays.*{reason}")


@pytest.mark.parametrize("part", ["", "hidden.0", "output"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook"])
@pytest.mark.filterwarnings("ignore:Full backward hook is firing")  # images need no gradient
def test_a_hook_fires_in_every_step_and_changes_nothing(model, part, kind):
    expected, calls = state_after(model), []
    register = getattr(model.get_submodule(part), f"register_{kind}")
    register(lambda module, *_: calls.append(module.training))
    with without_replays("the model has hooks"):
        fit(model, X, Y, SHORT)
    assert sum(calls) == SHORT.steps
    assert_same(model.state_dict(), expected)


def test_a_hook_on_a_parameter_can_mask_its_gradient(model):
    before = model.output.q_mu.detach().clone()
    model.output.q_mu.register_hook(lambda gradient: gradient * torch.tensor([[0], [1], [1]]))
    with without_replays("the model has hooks"):
        fit(model, X, Y, SHORT)
    assert (model.output.q_mu != before).any(1).tolist() == [False, True, True]


def test_a_global_hook_may_read_values(model):
    sizes = []

    def watch(module, inputs, outputs):
        if isinstance(module, OutputLayer):
            sizes.append(outputs[1].mean().item())

    with register_module_forward_hook(watch), without_replays("the model has hooks"):
        fit(model, X, Y, SHORT)
    assert len(set(sizes)) == SHORT.steps


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_detection_changes_nothing(model):
    with torch.autograd.detect_anomaly(), without_replays("anomaly detection is on"):
        watched = state_after(model)
    assert_same(watched, state_after(model))


def test_training_does_without_torchs_private_names(model, monkeypatch):
    expected = state_after(model)
    monkeypatch.delattr(dcgp_cuda, "torch_internals")
    monkeypatch.delitem(sys.modules, "dcgp_cuda.torch_internals")
    monkeypatch.delattr("torch.utils._pytree.tree_map_only")
    with without_replays("lacks what they need.*tree_map_only"):
        assert_same(state_after(model), expected)


def blind_to_the_first(module):
    """Give a layer or model a subclass whose first output has a mean that nothing can change."""

    class Blind(type(module)):
        def forward(self, *arguments):
            mean, var = super().forward(*arguments)
            axis = 2 if isinstance(self, DeepConvGP) else 1
            return mean.index_fill(axis, torch.tensor(0), 0), var

    module.__class__ = Blind
    return module.output if isinstance(module, DeepConvGP) else module


@pytest.mark.parametrize("part", ["", "hidden.0", "output"])
@pytest.mark.parametrize("way", ["fit", "start_from"])
def test_a_subclasss_forward_is_what_trains_and_predicts(trained, part, way):
    predictor = copy.deepcopy(trained)
    layer = blind_to_the_first(predictor.model.get_submodule(part))
    layer.q_mu.data[0] = 0  # where the KL has no slope either
    before = layer.q_mu.detach().clone()
    with without_replays("Blind has a forward method of its own"):
        if way == "fit":
            fit(predictor.model, X, Y, SHORT.updated(optimiser="adam"))
        else:
            settings = SHORT.updated(optimiser="adam", validation=0.2)
            predictor = train(DATA, None, settings, start_from=predictor, device="cpu")
    means = predictor.model.get_submodule(part or "output").q_mu.data
    assert (means != before).any(1).tolist() == [False, True, True]
    expected = predictor.predict(IMAGES).probs
    means[0] = 5
    assert torch.equal(predictor.predict(IMAGES).probs, expected)
    means[1] = 5
    assert not torch.equal(predictor.predict(IMAGES).probs, expected)


def test_a_hidden_subclass_that_takes_only_x_and_changes_nothing_trains_as_its_base(model):
    class Plain(HiddenLayer):
        def forward(self, x):
            return super().forward(x)

    settings = SHORT.updated(optimiser="adam", steps=2)
    expected = state_after(model.double(), settings)
    model.hidden[0].__class__ = Plain
    with without_replays("Plain has a forward"):
        torch.testing.assert_close(state_after(model, settings), expected, rtol=0, atol=1e-6)


FROZEN = {"hidden.0.z", "hidden.0.kernel.log_variance", "output.q_mu"}


def freeze(model, names=FROZEN):
    for name in names:
        model.get_parameter(name).requires_grad_(False)
    return {name: each.detach().clone() for name, each in model.named_parameters()}


@pytest.mark.filterwarnings("error:Going on without")
@pytest.mark.parametrize("frozen", [FROZEN, "hidden", "output"], ids=["some", "hidden", "output"])
def test_frozen_parameters_stay_in_fit(model, frozen):
    if isinstance(frozen, str):
        frozen = {name for name, _ in model.named_parameters() if name.startswith(frozen)}
    before = freeze(model, frozen)
    assert moved(before, state_after(model)) == before.keys() - frozen


def test_frozen_parameters_stay_in_a_run_that_starts_or_grows_from_them(trained):
    earlier = copy.deepcopy(trained)
    before = freeze(earlier.model)
    continued = train(DATA, None, SHORT, start_from=earlier, device="cpu")
    assert moved(before, continued.model.state_dict()) == before.keys() - FROZEN
    grown = train(DATA, None, small(layers="3:1:max2,2:1,2:1"), grow_from=earlier, device="cpu")
    first = {name: each for name, each in before.items() if name.startswith("hidden.0")}
    assert moved(first, grown.model.state_dict()) == first.keys() - FROZEN


def test_frozen_parameters_stay_across_a_resume(trained, tmp_path, monkeypatch):
    def stop(fraction, record):
        if record["step"] == 2:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(loop, "_BURST_SECONDS", 1e-9)
    earlier = copy.deepcopy(trained)
    before = freeze(earlier.model)
    options = {"start_from": earlier, "device": "cpu"}
    with pytest.raises(Interrupted):
        train(DATA, tmp_path, SHORT, reporter=Reporter(progress=stop), **options)
    resumed = train(DATA, tmp_path, Settings(), resume=True, device="cpu")
    assert moved(before, load(tmp_path, "cpu").model.state_dict()) == before.keys() - FROZEN
    assert_same(resumed.state_dict(), train(DATA, None, SHORT, **options).state_dict())
