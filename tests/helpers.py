"""The tolerances, and the oracles' files."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from dcgp_cuda import DeepConvGP, HiddenLayer, Settings, ops, selfcheck
from dcgp_cuda.modules import noise_on

ORACLES = Path(__file__).parent / "oracles"


def oracle(name, device="cpu"):
    with np.load(ORACLES / f"{name}.npz") as arrays:
        return {key: torch.from_numpy(arrays[key]).to(device) for key in arrays}


def draw_with_torch(patch):
    """Hidden layers take their noise from `torch.randn`, as the stored runs went on with."""
    draw = HiddenLayer.draw

    def sources(model, x, generator=None):
        return lambda layer, x: noise_on(x.device, generator)

    def with_noise(layer, x, noise, draws=1, *rest, **options):
        if isinstance(noise, dict):
            shape = draws * len(x), *layer.noise_shape(x)
            noise = torch.randn(*shape, **noise)
        return draw(layer, x, noise, draws, *rest, **options)

    patch.setattr(DeepConvGP, "fresh_noise", sources)
    patch.setattr(HiddenLayer, "draw", with_noise)


def assert_value(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def assert_gradient(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=1e-8)


def evaluate(problem, module, inputs, draws=1):
    """Results and gradients by name, on the CPU in float64, with a first axis for the draws."""
    return selfcheck.differentiate(partial(problem.call, module), inputs, problem.seed + 1, draws)


def excess_errors(problem, *pool):
    """Each result's and gradient's error as a share of the allowed one, both summed over inputs."""
    errors, allowances = Counter(), Counter()
    for inputs in pool:
        found = evaluate(problem, ops, inputs)
        rule = selfcheck.standard(problem.call, inputs, problem.seed + 1)
        for name, (truth, allowed) in rule.items():
            errors[name] += (found[name][0] - truth).abs().max()
            allowances[name] += allowed
    return {name: float(e / allowances[name]) if e else 0.0 for name, e in errors.items()}


def assert_accurate(problem, inputs):
    """The accuracy rule of `dcgp_cuda.selfcheck`, on every result and wanted gradient."""
    shares = excess_errors(problem, inputs)
    over = {name: round(share, 2) for name, share in shares.items() if not share <= 1}
    assert not over, f"{problem} in {inputs['x'].dtype}: multiples of the allowed error: {over}"


def assert_accurate_at_shape(problem, device):
    """The rule on random inputs, in both dtypes.

    In float32 it compares two rounding errors. Ours is typically the size of the reference's, but
    that can be near zero by chance, above all where padding leaves a result few distinct values. So
    where one input is over the rule, the two errors are each summed over it and four more.
    """
    assert_accurate(problem, problem.inputs(torch.float64, device))
    pool = [replace(problem, seed=problem.seed + i).inputs(torch.float32, device) for i in range(5)]
    first = excess_errors(problem, pool[0])
    if suspects := [name for name, share in first.items() if not share <= 1]:
        pooled = excess_errors(problem, *pool)
        over = {name: round(pooled[name], 2) for name in suspects if not pooled[name] <= 1}
        assert not over, f"{problem}: multiples of the allowed error: {over}"


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name in first:
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0, msg=name)


def whitened(case, lower=None):
    """An oracle's q_mu and q_sqrt, converted with L⁻¹ if they are not whitened."""
    if case["whitened"]:
        return case["q_mu"], case["q_sqrt"]
    lower = torch.linalg.cholesky(case["Kuu"]) if lower is None else lower
    q_mu = torch.linalg.solve_triangular(lower, case["q_mu"].T, upper=False).T
    return q_mu, torch.linalg.solve_triangular(lower, case["q_sqrt"].tril(), upper=False)


def stripes(count=60, classes=3, shape=(1, 8, 8), seed=0):
    """Noisy uint8 images, (N, C, H, W), whose class sets the period and direction of stripes."""
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % classes
    rows, columns = np.indices(shape[1:])
    waves = [np.sin((rows, columns)[label % 2] * (1 + label // 2)) for label in labels]
    pixels = 128 + 70 * np.array(waves)[:, None] + generator.normal(0, 20, (count, *shape))
    return pixels.clip(0, 255).astype(np.uint8), labels


def small(**changes):
    """Settings that train in a moment."""
    return Settings().updated(
        **{"inducing": 12, "channels": 3, "batch_size": 16, "steps": 6, "validation": 0} | changes
    )
