"""Times a step under each covariance function and with ARD, and the covariance between images.

python -m bench.speed.covariances [--device cuda] prints the tables of docs/speed.md.
"""

import argparse
import copy
import functools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor

from dcgp_cuda import DeepConvGP, OutputLayer, reference
from dcgp_cuda.kernels import KERNELS
from dcgp_cuda.modules import unfuse

from ..markdown import table
from . import steps
from .baselines import correlation, patches
from .cases import MNIST, Case, default, random_data
from .measure import MAX_POOL_TOLERANCE, machine, require_agreement, seconds_of

STEP_ROUNDS, JOINT_ROUNDS = 40, 3
_PAIRS_AT_ONCE = 1 << 22  # of patches, in the unfused formula


def _rounds(
    runs: dict[str, Callable[[], object]], count: int, device: torch.device
) -> dict[str, list[float]]:
    """Give each run's seconds in so many rounds, which take the runs in turn."""
    rounds = [[seconds_of(run, device) for run in runs.values()] for _ in range(count)]
    return {name: [each[i] for each in rounds] for i, name in enumerate(runs)}


def _ratio(seconds: list[float], others: list[float]) -> float:
    """Compare round by round, so that a change in the machine's load cancels."""
    return statistics.median(a / b for a, b in zip(seconds, others, strict=True))


def _checked_step(case: Case, device: torch.device) -> Callable[[], object]:
    """Give the step as the trainer runs it, once it agrees with the same on `reference`."""
    ours = steps.stepping(steps.our_step(case, case.classifier().to(device)))
    if device.type == "cuda":
        ours = ours.graphed()
    plain = steps.stepping(steps.our_step(case, unfuse(case.classifier().to(device))))
    require_agreement(case.name, ours.outcome(), plain.outcome(), MAX_POOL_TOLERANCE)
    return ours.run


def step_table(case: Case, device: torch.device, rounds: int = STEP_ROUNDS) -> str:
    """Time a training step under each covariance function, and with ARD, against the RBF's."""
    cases = {f"`--kernel {name}`": case.changed(kernel=name) for name in KERNELS}
    cases["`--ard`"] = case.changed(ard=True)
    runs = {name: _checked_step(each, device) for name, each in cases.items()}
    times = _rounds(runs, rounds, device)
    rbf = times["`--kernel rbf`"]
    rows = [
        (name, f"{1e3 * statistics.median(seconds):.1f}", f"{_ratio(seconds, rbf):.3f}")
        for name, seconds in times.items()
    ]
    return table(f"A step, {case.name}, batch {case.settings.batch_size}|ms|Times the RBF's", rows)


@torch.no_grad()
def unfused_covariance(layer: OutputLayer, x: Tensor) -> Tensor:
    """Compute the (R, N, N) covariance of one RBF layer from the patches, by symmetry too."""
    x, z, lengthscale = layer.compared(x)
    rows, w = patches(x / lengthscale, z.shape[2:], layer.stride, (0, 0)), layer.w.flatten()
    prior, size = x.new_empty(len(x), len(x)), max(1, _PAIRS_AT_ONCE // (len(x) * len(w) ** 2))
    for start in range(0, len(x), size):
        strip, end = slice(start, start + size), start + size
        k = correlation(rows[:end].flatten(0, 1), rows[strip].flatten(0, 1))
        sums = w @ (k.unflatten(1, (-1, len(w))) @ w).unflatten(0, (-1, len(w)))
        prior[:end, strip], prior[strip, :end] = sums, sums.T
    k = w @ correlation(rows, z.flatten(1) / lengthscale)
    a = layer.variance * k @ reference.whiteners([layer.prior()])[0].T
    spread = a @ layer.q_sqrt
    return torch.baddbmm(layer.variance * prior - a @ a.T, spread, spread.mT)


def _joint_row(case: Case, count: int, device: torch.device, rounds: int) -> list[str]:
    """Time the last layer alone, on what the hidden layers pass it."""
    classifier = case.classifier().to(device).eval()
    layer, pixels = classifier.model.output, torch.from_numpy(random_data(case.image, count).images)
    inputs = [classifier.standardise(pixels.to(device))]
    with torch.no_grad():
        classifier.model(inputs[0], observer=lambda sample, _: inputs.append(sample))
    model, x = DeepConvGP([], copy.deepcopy(layer), classifier.model.likelihood), inputs[-1]
    runs = {
        "fused": lambda: model.predict_f(x, full_cov=True)[1],
        "unfused": functools.partial(unfused_covariance, layer, x),
    }
    require_agreement(case.name, *({"covariance": run()} for run in runs.values()))
    times = _rounds(runs, rounds, device)
    milliseconds = [f"{1e3 * statistics.median(seconds):,.0f}" for seconds in times.values()]
    ratio = _ratio(times["unfused"], times["fused"])
    return [case.name, str(layer.w.numel()), f"{count:,}", *milliseconds, f"{ratio:.1f}"]


def joint_table(
    cases: list[tuple[Case, int]], device: torch.device, rounds: int = JOINT_ROUNDS
) -> str:
    """Time the covariance between so many images of each case, against the unfused formula."""
    rows = [_joint_row(case, count, device, rounds) for case, count in cases]
    return table("The last layer of|Patches|Images|Fused, ms|Unfused, ms|Speed-up", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device, usual = parser.parse_args().device, default()
    spelt = [
        (Case.of(f"`--layers {layers}`", MNIST, 60_000, usual.settings, layers=layers), count)
        for layers, count in (("5:2:same,5:1", 128), ("5:1", 32))
    ]
    about = machine(device)
    print(f"On {about['cpu' if device.type == 'cpu' else 'device']}, with", end=" ")
    print(f"the back end `{about['backend']}` and {torch.get_num_threads()} of torch's threads.\n")
    print(step_table(usual.changed(batch_size=64), device), end="\n\n", flush=True)
    print(joint_table([(usual, 1000), *spelt], device))


if __name__ == "__main__":
    main()
