"""A step under each covariance function and with ARD, and the covariance between images."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dcgp_cuda import DeepConvGP, OutputLayer, reference
from dcgp_cuda.kernels import KERNELS
from dcgp_cuda.modules import unfuse

from . import steps
from .baselines import correlation, patches
from .cases import Case, Suite, random_data
from .measure import MAX_POOL_TOLERANCE, OURS, Contender, Record, race, require_agreement
from .timing import rounds, turn_of

_PAIRS_AT_ONCE = 1 << 22  # of patches, in the unfused formula


def _checked_step(case: Case, device: torch.device) -> Callable[[], object]:
    """Give the step as the trainer runs it, once it agrees with the same on `reference`."""
    ours = steps.stepping(steps.our_step(case, case.classifier().to(device)))
    if device.type == "cuda":
        ours = ours.graphed()
    plain = steps.stepping(steps.our_step(case, unfuse(case.classifier().to(device))))
    require_agreement(case.name, ours.outcome(), plain.outcome(), MAX_POOL_TOLERANCE)
    return ours.run


def functions(suite: Suite, device: torch.device) -> Iterator[Record]:
    """Our step under each covariance function, with the RBF first, and with ARD."""
    case = suite.recipes[0].changed(batch_size=suite.batches[0])
    cases = {f"--kernel {name}": case.changed(kernel=name) for name in KERNELS}
    cases["--ard"] = case.changed(ard=True)
    turns = {name: turn_of(_checked_step(each, device), device) for name, each in cases.items()}
    yield case.record() | {"times": rounds(turns)}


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


def _contender(covariance: Callable[[], Tensor]) -> Contender:
    return Contender(covariance, lambda: {"covariance": covariance()})


def _joint_race(case: Case, count: int, device: torch.device) -> Record:
    classifier = case.classifier().to(device).eval()
    layer, pixels = classifier.model.output, torch.from_numpy(random_data(case.image, count).images)
    inputs = [classifier.standardise(pixels.to(device))]
    with torch.no_grad():
        classifier.model(inputs[0], observer=lambda sample, _: inputs.append(sample))
    model, x = DeepConvGP([], copy.deepcopy(layer), classifier.model.likelihood), inputs[-1]
    contenders = {
        OURS: _contender(lambda: model.predict_f(x, full_cov=True)[1]),
        "unfused": _contender(functools.partial(unfused_covariance, layer, x)),
    }
    name = f"{case.name}, with {layer.w.numel()} patch{'es' * (layer.w.numel() > 1)}"
    return {"name": name, "batch": count, "results": race(contenders, device)}


def joint(suite: Suite, device: torch.device) -> Iterator[Record]:
    """The last layer's covariance between images, on what the hidden layers pass it."""
    return (_joint_race(case, count, device) for case, count in suite.joint)
