"""How many samples a model of a table predicts with."""

import numpy as np
import torch

from dcgp_cuda import RegressionSettings, Table, load, regress

X = np.random.default_rng(0).uniform(-1, 1, (400, 2))
Y = np.sin(3 * X[:, 0]) + np.random.default_rng(1).normal(0, 0.3, 400)


def test_it_takes_the_fewest_that_do_as_well_and_remembers_them(tmp_path):
    table = Table.of(X[:200], Y[:200])
    model = regress(table, tmp_path, RegressionSettings(steps=40, inducing=12), device="cpu")
    assert model.samples == load(tmp_path, "cpu").samples < 256
    (mean, variance), full = model.predict(X), model.predict(X, 2048)
    assert 0 < ((mean - full.mean).abs() / full.variance.sqrt()).mean() < 0.02
    assert (variance / full.variance - 1).abs().mean() < 0.04
    assert model.log_density(X[200:], Y[200:]).equal(model.log_density(X[200:], Y[200:], 256))

    with torch.no_grad():  # wide hidden noise before a sharp last layer needs more
        model.model.hidden[0].log_noise.fill_(0)
        model.model.output.log_noise.fill_(-12)
        model.model.output.log_q_diag.fill_(-8)
        model.model.output.kernel.log_lengthscale.fill_(1)
    before = model.samples
    model.choose_samples(table.x)
    assert model.samples > before
