"""From the user's table to predictions in its units."""

import signal
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.utils.estimator_checks import parametrize_with_checks

from dcgp_cuda import DeepGPRegressor, RegressionSettings, Table, load, regress
from dcgp_cuda.errors import InputError, Notice
from dcgp_cuda.runs.run import Interrupted
from dcgp_cuda.tables import seen
from dcgp_cuda.training import loop
from dcgp_cuda.training.reporting import Reporter
from tests.helpers import assert_same

each_depth = pytest.mark.parametrize("layers", [0, 1, 2, 3])


def fan(count=80, seed=0):
    """A curve of the first input, whose noise grows with it."""
    generator = np.random.default_rng(seed)
    x = generator.uniform(0, 1, (count, 2))
    return x, np.sin(4 * x[:, 0]) + (0.02 + 0.6 * x[:, 0] ** 2) * generator.normal(size=count)


def quick(table, out=None, device="cpu", **changes):
    settings = RegressionSettings(**{"steps": 10, "inducing": 12} | changes)
    return regress(table, out, settings, device=device)


@pytest.fixture
def few_samples(monkeypatch):
    """For tests in which the accuracy of a prediction's mixture plays no part."""
    monkeypatch.setattr("dcgp_cuda.tables.regressor.SAMPLES", 16)
    monkeypatch.setattr("dcgp_cuda.tables.regressor._FEWER_SAMPLES", (8,))


def test_error_bars_follow_the_noise():
    table, test = Table.of(*fan(300)), Table.of(*fan(1000, seed=1))
    deep, exact = quick(table, steps=600, inducing=30), quick(table, layers=0)
    quiet, loud = deep.predict([[0.15, 0.5], [0.9, 0.5]]).variance.sqrt()[:, 0]
    assert loud > 3 * quiet
    assert deep.scores(test)["log_density"] > exact.scores(test)["log_density"] + 0.2
    low, high = deep.quantiles(test.x, [0.05, 0.95]).numpy()
    assert ((low < test.y) & (test.y < high)).mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.parametrize("layers", [1, 2])
def test_fine_detail_survives_training(layers):
    x = np.linspace(0, 1, 300)
    y = np.sin(150 * x) + 0.1 * np.random.default_rng(0).normal(size=len(x))
    regressor = regress(Table.of(x, y), settings=RegressionSettings(layers=layers, steps=200))
    assert regressor.scores(Table.of(x + 0.001, np.sin(150 * (x + 0.001))))["rmse"] < 0.12


@each_depth
def test_all_that_it_predicts_is_one_distribution(layers, device):
    x, y = fan()
    regressor = quick(Table.of(x, 300 + 50 * y), device=device, layers=layers)
    grid, row = torch.linspace(-200, 800, 2001).double(), x[:1]
    density = regressor.log_density(row.repeat(len(grid), 0), grid).exp() * 0.5
    mean, variance = map(float, regressor.predict(row, 256))
    moments = [float(density @ each) for each in (grid**0, grid, (grid - mean) ** 2)]
    assert moments == pytest.approx([1, mean, variance], rel=1e-3)
    quantiles = regressor.quantiles(row, [0.1, 0.5, 0.9]).flatten()
    assert [float(density[grid < q].sum()) for q in quantiles] == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.02
    )
    draws = regressor.sample(x[:3], 4000)[:, 0, 0]
    assert [float((draws < q).double().mean()) for q in quantiles] == pytest.approx(
        [0.1, 0.5, 0.9], abs=0.04
    )


@each_depth
@pytest.mark.usefixtures("few_samples")
def test_units_change_nothing(layers):
    x, y = fan()
    plain, scaled = (
        quick(Table.of(a, b), layers=layers) for a, b in ((x, y), (1e9 + 1e3 * x, 7 + 1e-6 * y))
    )
    (mean, variance), found = plain.predict(x), scaled.predict(1e9 + 1e3 * x)
    torch.testing.assert_close((found.mean - 7) * 1e6, mean, atol=0.02, rtol=0)
    torch.testing.assert_close(found.variance * 1e12, variance, atol=0, rtol=0.05)


@each_depth
def test_the_model_file_alone_predicts_and_no_row_depends_on_its_batch(tmp_path, layers):
    x, y = fan()
    regressor = quick(Table.of(x, np.c_[y, x.sum(1)]), tmp_path, layers=layers)
    found = load(tmp_path / "model.safetensors", "cpu").predict(np.tile(x, (40, 1))[::-1])
    torch.testing.assert_close([part.flip(0)[:80] for part in found], list(regressor.predict(x)))
    assert regressor.predict(x[:0]).mean.shape == (0, 2)
    with pytest.raises(InputError, match="already holds a run"):
        quick(Table.of(x, y), tmp_path, layers=layers)


def test_more_rows_are_predicted_in_more_batches_of_the_same_size():
    x, y = fan()
    regressor, sizes = quick(Table.of(x, y)), []
    regressor.model.output.register_forward_pre_hook(lambda _, h: sizes.append(h[0].numel()))
    regressor.predict(x.repeat(20, 0), 256)
    largest = max(sizes)
    regressor.predict(x.repeat(100, 0), 256)
    assert max(sizes) == largest


def test_a_side_node_shapes_its_hidden_layer():
    x, y = fan()
    side = np.cos(5 * x[:, 1])
    regressor = quick(Table.of(x, y, side), layers=3, side_layer=1, steps=60, inducing=20)
    assert (regressor.targets, regressor.main_targets) == (("y", "side"), ("y",))
    assert np.corrcoef(regressor.predict(x).mean[:, 1], side)[0, 1] > 0.95
    with pytest.warns(Notice, match="80 of these 80"):
        assert regressor.log_density(x, y).shape == (80,)

    def gradients(targets):
        torch.manual_seed(0)
        rows = regressor.x_units(torch.tensor(x)), regressor.y_units(torch.tensor(targets))
        elbo = regressor.model.elbo(*rows, 80, samples=1) / 80
        return torch.autograd.grad(elbo, [layer.q_mu for layer in regressor.model.hidden])

    (first, second), (other_first, other_second) = (
        gradients(np.c_[y, side]),
        gradients(np.c_[y, -side]),
    )
    assert not torch.allclose(first, other_first)
    torch.testing.assert_close(second, other_second)  # it lies above the side node
    with pytest.raises(InputError, match="needs at least 2 layers"):
        quick(Table.of(x, y, side), layers=1)


@pytest.mark.usefixtures("few_samples")
def test_the_noise_is_held_at_first_and_a_run_resumes_to_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_BURST_SECONDS", 1e-9)
    table, settings = Table.of(*fan()), RegressionSettings(layers=3, inducing=9, steps=20)
    states = {}
    for last in 1, 5, 10:

        def stop(_, record, last=last):
            if record["step"] == last:
                signal.raise_signal(signal.SIGTERM)

        with pytest.raises(Interrupted):
            regress(
                table,
                tmp_path,
                settings,
                device="cpu",
                resume=True,
                reporter=Reporter(progress=stop),
            )
        states[last] = load(tmp_path).model.output
    assert states[1].log_noise == states[5].log_noise != states[10].log_noise
    assert states[1].variance != states[5].variance
    resumed = regress(table, tmp_path, settings, device="cpu", resume=True)
    assert_same(resumed.state_dict(), regress(table, None, settings, device="cpu").state_dict())


@pytest.mark.parametrize("layers", [0, 2])
@pytest.mark.parametrize(
    ("x", "y", "changes"),
    [
        ([[1.0, 2.0]], [3.0], {}),
        ([1.0, 2.0], [3.0, 5.0], {"inducing": 40}),
        (np.c_[fan()[0], np.full(80, 0.1)], fan()[1], {}),
        (fan()[0], np.full(80, 0.1), {}),
        (np.arange(80) % 2, fan()[1], {}),
        (*fan(), {"width": 1}),
        (*fan(), {"width": 7, "batch_size": 1}),
        (np.random.default_rng(0).normal(size=(5, 300)), np.arange(5), {}),
    ],
)
@pytest.mark.usefixtures("few_samples")
def test_unusual_tables_train(layers, x, y, changes):
    mean, variance = quick(Table.of(x, y), layers=layers, **changes).predict(x)
    assert abs(float(mean.mean()) - np.mean(y)) < 0.5 * np.std(y) + 0.05
    assert (variance.isfinite() & (variance > 0)).all()


def test_a_frames_columns_are_matched_by_name_and_bad_values_are_named():
    x, y = fan()
    frame = pd.DataFrame(x, columns=["a", "b"])
    regressor = quick(Table.of(frame, y))
    torch.testing.assert_close(
        regressor.predict(frame.assign(c="text")[["c", "b", "a"]]), regressor.predict(x)
    )
    with pytest.raises(InputError, match="no column named 'b'"):
        regressor.predict(frame[["a"]])
    with pytest.raises(InputError, match=r"shape \(rows, 2\)"):
        regressor.predict(x.T)
    with pytest.raises(InputError, match=r"column 'c'.*column 'd'"):
        Table.of(frame.assign(c="text", d="more"), y)
    frame.loc[7, "b"] = np.nan
    with pytest.raises(InputError, match="nan in row 7, column 'b'"):
        Table.of(frame, y)
    with pytest.raises(InputError, match="joint draw must be from 1 to 5000"):
        regressor.sample(x.repeat(100, 0))


@parametrize_with_checks([DeepGPRegressor(steps=3, inducing=30, device="cpu")])
@pytest.mark.usefixtures("few_samples")
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("shape", [(), (1,), (2,)])
def test_the_estimator_gives_deviations_and_samples_in_the_shape_of_y(shape):
    x, y = fan()
    y = np.multiply.outer(y, np.ones(shape))
    estimator = DeepGPRegressor(steps=5, inducing=12).fit(x, y)
    mean, sd = estimator.predict(x[:4], return_std=True)
    draws = estimator.sample_y(x[:4], 3000)
    assert draws.shape == (4, *shape, 3000)
    np.testing.assert_allclose((draws.mean(-1) - mean) / sd, 0, atol=0.1)
    np.testing.assert_allclose(draws.std(-1), sd, rtol=0.15)


@pytest.mark.parametrize("changes", [{"layers": 0}, {"validation": 0.25}])
def test_scoring_on_training_rows_is_said(tmp_path, changes):
    (x, y), (new_x, new_y) = fan(), fan(seed=1)
    with warnings.catch_warnings(action="error", category=Notice):
        quick(Table.of(x, y), tmp_path, **changes)
        (regressor := load(tmp_path)).scores(Table.of(new_x, new_y))
        regressor.scores(Table.of(x, new_y))
    mixed = Table.of(np.r_[new_x, np.nextafter(x[::-4], 9)], np.r_[new_y, y[::-4]])
    with pytest.warns(Notice, match="^20 of these 100 rows were in the training table"):
        regressor.scores(mixed)


def test_a_large_table_is_known_by_a_sample(monkeypatch):
    monkeypatch.setattr(seen, "MAX_HASHES", 1000)
    hashes = Table.of(np.arange(20_000), np.zeros(20_000)).hashes()
    known = seen.Seen.described(seen.Seen.of(hashes[:10_000]).description())
    assert len(known.hashes) == 1000
    with warnings.catch_warnings(action="error", category=Notice):
        known.warn_of(hashes[10_000:])
    with pytest.warns(Notice, match=r"About (4,[6-9]|5,[0-3])\d\d of these 10,000"):
        known.warn_of(hashes[5000:15_000])


def test_columns_are_never_swapped():
    x, y = fan()
    frame = pd.DataFrame({"x2": x[:, 0], "x1": x[:, 1], "id": np.arange(80)})
    estimator = DeepGPRegressor(layers=0).fit(frame, y)
    regressor, other = estimator.regressor_, frame[["x1", "id", "x2"]]
    assert regressor.inputs == ("x2", "x1", "id")
    for each in frame, other:
        np.testing.assert_allclose(
            regressor.quantiles(each, [0.5]).flatten(), estimator.predict(frame)
        )
    expected = regressor.scores(Table.of(frame.to_numpy(), y + 1))
    assert regressor.scores(Table.of(other, y + 1, keep="id")) == pytest.approx(expected)
    with pytest.warns(Notice, match="Left out the column 'id'"):
        assert quick(Table.of(frame, y), layers=0).inputs == ("x2", "x1")


@pytest.mark.parametrize(("layers", "shape"), [(0, ()), (1, (2,)), (2, ())])
def test_the_estimators_covariance_is_that_of_its_samples(layers, shape):
    x, y = fan()
    estimator = DeepGPRegressor(layers, steps=5, inducing=12)
    estimator.fit(x, np.multiply.outer(30 * y, np.ones(shape)))
    rows = [[0.5, 0.5], [1.5, 0.5], [1.6, 0.5], [1.6, 0.5]]
    (mean, sd), (same, covariance) = (
        estimator.predict(rows, True),
        estimator.predict(rows, False, True),
    )
    assert covariance.shape == (4, 4, *shape)
    np.testing.assert_array_equal(mean, same)
    np.testing.assert_allclose(covariance.diagonal().T, sd**2)
    draws = estimator.sample_y(rows, 4000).reshape(4, -1, 4000)[:, 0]
    found = covariance.reshape(4, 4, -1)[..., 0]
    assert found[1, 2] > 0.3 * found[1, 1]
    np.testing.assert_allclose(found, np.cov(draws), atol=0.1 * found.max())


@pytest.mark.parametrize("layers", [0, 2])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.usefixtures("few_samples")
def test_fitting_works_where_gradients_are_off(layers, mode):
    estimator, (x, y) = DeepGPRegressor(layers, steps=3, inducing=5), fan(20)
    with mode():
        found = estimator.fit(x, y).predict(x)
    np.testing.assert_array_equal(found, estimator.fit(x, y).predict(x))
