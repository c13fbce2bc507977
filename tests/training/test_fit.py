"""`fit`, which trains any model on tensors."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from dcgp_cuda import Architecture, Likelihood, Settings, fit, initialise, train
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.modules import noise_from, noise_on
from dcgp_cuda.training.step import Step
from tests.helpers import assert_same, small, stripes

pytestmark = pytest.mark.filterwarnings("error:Going on without")

IMAGES, LABELS = stripes()
X, Y = (torch.from_numpy(IMAGES) - 128.0) / 50, torch.from_numpy(LABELS)
SHORT = Settings(steps=4, batch_size=16)


def new_model(outputs=3, likelihood=None, x=X):
    shape = Architecture("3:1:max2,2:1", inducing=8, channels=3, normalise=True)
    return initialise.from_data(x, outputs, shape, likelihood=likelihood)


def state_after(model, settings=SHORT, x=X, y=Y):
    return fit(copy.deepcopy(model), x, y, settings).state_dict()


def moved(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.fixture(scope="module")
def start():
    return new_model()


@pytest.fixture
def steps_in_python(monkeypatch):
    """The steps that were not replayed, those that check a replay among them."""
    steps, take = [], Step.__call__
    monkeypatch.setattr(Step, "__call__", lambda step: (steps.append(step), take(step))[1])
    return steps


class Normal(Likelihood):
    def __init__(self):
        super().__init__()
        self.log_noise = nn.Parameter(torch.zeros(()))

    def expected_log_prob(self, mean, var, y):
        misfit = ((y - mean[..., 0]).square() + var[..., 0]) / self.log_noise.exp()
        return -0.5 * (misfit + self.log_noise + math.log(2 * math.pi))


class Sampled(Likelihood):
    def noise(self, mean):
        return torch.randn(mean.shape, device=mean.device)

    def expected_log_prob(self, mean, var, y):
        f = mean + var.sqrt() * self.noise(mean)
        return torch.distributions.Laplace(f[..., 0], 0.3, validate_args=False).log_prob(y)


class Seeded(Sampled):
    def noise(self, mean):
        return torch.randn(mean.shape, **noise_on(mean.device))


class Validated(Likelihood):
    def expected_log_prob(self, mean, var, y):
        f = torch.distributions.Normal(mean[..., 0], var[..., 0].sqrt()).rsample()
        return torch.distributions.Normal(f, 0.3, validate_args=True).log_prob(y)


def error_of(model):
    return (model.predict_f(X.to(model.output.z))[0][:, 0].cpu() - (Y - 1)).abs().mean()


def test_expected_log_prob_is_enough_and_the_likelihoods_parameters_train(steps_in_python):
    model = new_model(1, Normal())
    assert fit(model, X, Y - 1.0, Settings(steps=150, batch_size=20)) is model
    assert len(steps_in_python) == 2
    assert not model.training
    assert error_of(model) < 0.2  # a constant's is 0.67
    assert model.likelihood.log_noise < -0.5
    with pytest.raises(NotImplementedError, match="Normal needs the method predictive"):
        model.predict(X)


@pytest.mark.parametrize("kind", [Sampled, Seeded])
def test_a_likelihood_that_samples_is_replayed_with_fresh_noise(kind):
    model = new_model(1, kind())
    torch.manual_seed(0)
    replayed = state_after(model, y=Y - 1.0)
    torch.manual_seed(1)
    assert bool(moved(replayed, state_after(model, y=Y - 1.0))) == (kind is Sampled)
    model.register_forward_hook(lambda *_: None)
    torch.manual_seed(0)
    with pytest.warns(Notice, match="hooks"):
        assert_same(state_after(model, y=Y - 1.0), replayed)


def test_a_distribution_that_checks_its_values_trains_without_replays():
    torch.manual_seed(0)
    with pytest.warns(Notice, match="without replays.*depends on a tensor's values"):
        model = fit(new_model(1, Validated()), X, Y - 1.0, Settings(steps=60, batch_size=20))
    assert error_of(model) < 0.3


def test_a_likelihood_of_ones_own_is_part_of_the_cuda_graph(machine):
    model = new_model(1, Normal()).to("cuda")
    fit(model, X, Y - 1.0, SHORT)
    assert machine.replays >= SHORT.steps
    assert model.likelihood.log_noise.is_cuda
    assert model.likelihood.log_noise != 0


def test_the_default_is_the_plain_elbo_on_all_rows_as_they_are(start, steps_in_python):
    fit(copy.deepcopy(start), X, Y, Settings(steps=1))
    step = steps_in_python[0]
    step.prepare(0)
    x, y = step.preprocess(step.batches.x, step.batches.y)
    assert torch.equal(x.unique(dim=0), X.unique(dim=0))
    step.model.train()
    elbo, gradients = step.elbo_and_gradients()
    step.prepare(0)
    with noise_from(step.generator):
        expected = step.model.elbo(x, y, len(X)) / len(X)
    torch.testing.assert_close(elbo, expected)
    slopes = torch.autograd.grad(-expected, [*step.model.parameters()])
    torch.testing.assert_close(gradients, slopes, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "change", [{"flip": True}, {"shift": 1}, {"cutout": 3}, {"kl_weight": 0.1}, {"seed": 1}]
)
def test_a_setting_changes_the_run(start, change):
    assert "output.q_mu" in moved(state_after(start), state_after(start, SHORT.updated(**change)))


def test_held_out_rows_are_not_trained_on_and_choose_the_model(start, steps_in_python, capsys):
    fit(copy.deepcopy(start), X, Y, SHORT.updated(validation=0.25), progress=True)
    assert len(steps_in_python[0].batches.inputs.unique(dim=0)) == 45
    assert capsys.readouterr().out.count("validation loss") == SHORT.steps

    trained = (X[:, None] == steps_in_python[0].batches.inputs).flatten(2).all(2).any(1)
    misleading = Y.where(trained, (Y + 1) % 3)
    settings = Settings(steps=40, validation=0.25)
    fit(copy.deepcopy(start), X, misleading, settings, progress=True)
    assert "Keeping the model of step" in capsys.readouterr().out


def test_a_model_in_float64_stays_so_and_a_stale_novelty_score_goes():
    model = new_model(x=X.double())
    model.fit_novelty(X.double())
    fit(model, X.numpy(), LABELS, Settings(steps=40))
    assert {each.dtype for each in model.parameters()} == {torch.float64}
    prediction = model.predict(X.double())
    assert prediction.novelty is None
    assert torch.equal(prediction.probs.argmax(1), Y)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_where_gradients_are_off(start, mode):
    model = copy.deepcopy(start)
    with mode():
        fit(model, X, Y, SHORT.updated(validation=0.2))
    assert_same(model.state_dict(), state_after(start, SHORT.updated(validation=0.2)))


@pytest.mark.parametrize(
    ("x", "y", "changes", "cause"),
    [
        (torch.from_numpy(IMAGES), Y, {}, "standardised images.*torch.uint8"),
        (X[:, 0], Y, {}, r"shape \(60, 8, 8\)"),
        (X[:0], Y[:0], {}, r"shape \(0, 1, 8, 8\)"),
        (X, Y[1:], {}, "a row for each of 60 images"),
        (X.index_fill(0, torch.tensor(7), torch.nan), Y, {}, "image 7 is not finite"),
        (X, Y.float(), {"balance": True}, "balance needs y to be class indices"),
        (X, Y.index_fill(0, torch.tensor(59), 3), {"batch_size": 2}, "from 0 to 2; found 3"),
        (X, Y[:, None], {}, "y must have shape"),
    ],
)
def test_bad_data_is_named_before_the_model_changes(start, x, y, changes, cause):
    model = copy.deepcopy(start)
    with pytest.raises(ValueError, match=cause):
        fit(model, x, y, SHORT.updated(**changes))
    assert_same(model.state_dict(), start.state_dict())


def test_a_model_that_cannot_train_says_why():
    with pytest.raises(NotImplementedError, match="needs the method expected_log_prob"):
        fit(new_model(1, Likelihood()), X, Y, SHORT)
    with pytest.raises(InputError, match="no parameter requires a gradient"):
        fit(new_model().requires_grad_(False), X, Y, SHORT)
    with pytest.raises(InputError, match="fit takes a DeepConvGP; found OutputLayer"):
        fit(new_model().output, X, Y, SHORT)
    summed = type("Summed", (Likelihood,), {"expected_log_prob": lambda _, m, v, y: m.sum()})
    with pytest.raises(ValueError, match=r"must give the shape \(samples, N\) = \(1, 16\)"):
        fit(new_model(1, summed()), X, Y, SHORT)


def test_seeded_runs_in_threads_are_the_serial_ones_and_leave_torchs_generator_alone(start):
    def run(seed):
        if seed % 2:
            return train((IMAGES, LABELS), None, small(seed=seed), device="cpu").state_dict()
        return state_after(start, Settings(steps=30, batch_size=16, shift=1, seed=seed))

    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(run, range(4)))
    for seed, result in enumerate(together):
        assert_same(result, run(seed))
    assert torch.equal(torch.get_rng_state(), state)
