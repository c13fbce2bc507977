"""Checks and times each variant of the CUDA kernels on the calls of the recipes' steps, and writes
the winners in the form of dcgp_cuda/ops/winners.json."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from dcgp_cuda import backends, selfcheck
from dcgp_cuda.ops import native, variants
from dcgp_cuda.ops.operators import OPERATORS, Fields

from ..speed import cases
from ..speed.measure import captured, require_agreement, seconds_of
from ..speed.steps import our_step

_MARGIN = 0.97  # of the rule's time; a smaller gain may be noise


class Call(NamedTuple):
    """The arguments of `native.run`."""

    op: str
    like: Tensor
    sizes: list[Fields]
    values: native.Tensors
    grads: native.Tensors

    def key(self, backend: str) -> str:
        return variants.key(backend, self.op, bool(self.grads), False, self.sizes[0])

    def outputs(self) -> dict[str, Tensor]:
        operator = OPERATORS[self.op]
        names = operator.operands if self.grads else operator.results
        return {k: t.detach() for k, t in (self.grads or self.values)[0].items() if k in names}


def calls_of(case: cases.Case, device: torch.device) -> list[Call]:
    """Those of a real step that have variants, in order, with their own tensors."""
    step = our_step(case, case.classifier().to(device))
    step.prepare(0)
    with mock.patch.object(native, "run", wraps=native.run) as run:
        step.elbo_and_gradients()
    calls = [Call(*each.args) for each in run.call_args_list]
    return [call for call in calls if call.op in variants.TUNED]


def times_of(call: Call, repeats: int) -> Iterator[float]:
    """Each variant's seconds under a graph. Its results must match those of the first, the rule."""
    device, outputs, expected = call.like.device, call.outputs(), {}
    for variant in variants.VARIANTS:
        with variants.forced(variant):
            replay = captured(lambda: [native.run(*call) for _ in range(repeats)], device)
        for tensor in outputs.values():
            tensor.fill_(torch.nan)
        replay()
        # Scalars go together, as one alone may be all rounding.
        actual = {name: t.clone() for name, t in outputs.items() if t.ndim}
        if scalars := [t for t in outputs.values() if not t.ndim]:
            actual["scalars"] = torch.stack(scalars)
        expected = expected or actual
        require_agreement(f"{call.op} with {variant}", actual, expected)
        yield min(seconds_of(replay, device) for _ in range(repeats)) / repeats


def winner(times: list[float]) -> int:
    best = times.index(min(times))
    return best if times[best] < _MARGIN * times[0] else 0


def tune(chosen: list[cases.Case], device: torch.device, out: Path, rehearsal: bool) -> None:
    card = torch.cuda.get_device_name(device)
    table, measured = {**variants.WINNERS, card: {}}, {}
    for backend in backends.available(device):
        for variant in [] if rehearsal else variants.VARIANTS:
            print(f"Checking {variant} with {backend}", flush=True)
            selfcheck.check(device, backend, variant)
        for case in chosen:
            before = after = 0.0
            with backends.use(backend):
                for call in calls_of(case, device):
                    if (key := call.key(backend)) not in measured:
                        measured[key] = list(times_of(call, 1 if rehearsal else 5))
                    if best := winner(times := measured[key]):
                        table[card][key] = variants.VARIANTS[best]
                    before, after = before + times[0], after + times[best]
            out.write_text(json.dumps(table, indent=1, sort_keys=True) + "\n")
            gain = f": {1e3 * before:.3f} ms by the rule, {1e3 * after:.3f} ms by the winners"
            what = f"{case.name}, batch {case.settings.batch_size}, {case.settings.precision}"
            print(f"Tuned {what}, {backend}{gain * (not rehearsal)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--miniature", action="store_true", help="a tiny case, and no figures")
    arguments = parser.parse_args()
    suite = cases.miniature() if arguments.miniature else cases.full()
    chosen = [*suite.recipes]
    if not arguments.miniature:
        others = [*suite.recipes, suite.three_layers]
        chosen += [case.changed(batch_size=size) for case in others for size in suite.batches]
        chosen += suite.paper
        chosen += [case.changed(precision="bfloat16") for case in chosen]
    tune(chosen, backends.choose_device("cuda"), arguments.out, arguments.miniature)


if __name__ == "__main__":
    main()
