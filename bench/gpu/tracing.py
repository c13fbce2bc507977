"""Traces the launches of a real training step, as for an H100. It needs no GPU."""

import argparse
import json
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from dcgp_cuda.images.presets import PRESETS
from tests import emulator, standin

from ..markdown import publish, table
from ..speed import cases
from ..speed.anatomy import Counted, around_kernels
from ..speed.steps import our_step

RECIPES = "default", "mnist", "cifar", "paper-cifar-3"
BACKEND, BATCH = "cuda-tf32x3", 64
LARGE = 0.05  # of a step's products
_SAMPLED_BLOCKS, _MULTIPROCESSORS = 24, 132
_WITHOUT_PATCHES = "whitener", "kl", "update", "batch"


class _Zeroed(Counted):
    """Most blocks are not run, so what they leave unwritten must be harmless as an index."""

    def allocated(self, tensor: torch.Tensor) -> None:
        tensor.zero_()


def products(launch: emulator.Launch) -> float:
    """Multiply-adds of float32 numbers. Each takes three in TF32."""
    return launch.tf32 / 3 + launch.bf16 + launch.fma


@dataclass
class Trace:
    case: cases.Case
    library: str
    torch_nodes: Counter[str]
    launches: list[tuple[str, emulator.Launch]]  # each under the call that made it

    @property
    def issued(self) -> float:
        own = (each for call, each in self.launches if not call.startswith(_WITHOUT_PATCHES))
        return sum(map(products, own))

    def summary(self) -> dict[str, float]:
        return {
            "layers": self.case.settings.layers.count(",") + 1,
            "nodes": self.torch_nodes.total() + len(self.launches),
            "useful_share": round(self.case.products() / self.issued, 4),
            "patch_sums_fill": round(self.fill("patch_sums"), 4),
            "weight_bytes": sum(each.weight_bytes for _, each in self.launches),
        }

    def fill(self, kernel: str) -> float:
        """The share of the resident blocks' slots that a tile kernel's launches fill."""
        blocks = slots = 0
        for _, launch in self.launches:
            # Only tile kernels read weights, and looking a symbol up is slow.
            if launch.weight_bytes and self.kernel(launch) == kernel:
                has_small_squares = "Li16E" in self.symbol(launch)  # see kResident in tiling.cuh
                wave = _MULTIPROCESSORS * (2 if has_small_squares else 1)
                blocks += launch.blocks
                slots += math.ceil(launch.blocks / wave) * wave
        return blocks / slots

    def nodes(self) -> str:
        ours = Counter(call.split(",")[0] for call, _ in self.launches)
        return "; torch's: ".join(
            ", ".join(f"{name} {count}" for name, count in each.most_common())
            for each in (ours, self.torch_nodes)
        )

    def large(self) -> list[tuple[str, emulator.Launch]]:
        return [pair for pair in self.launches if products(pair[1]) > LARGE * self.issued]

    def symbol(self, launch: emulator.Launch) -> str:
        return emulator.sources_of(self.library, launch.entry)[-1][0]

    def kernel(self, launch: emulator.Launch) -> str:
        symbol = self.symbol(launch)
        return re.search(r"\d([a-z_]+)_kernel|$", symbol)[1] or symbol

    def conflict(self, launch: emulator.Launch) -> str:
        if launch.ways < 2:
            return "none"
        places = [place for _, place in emulator.sources_of(self.library, launch.site)]
        place = next((p for p in places if ".cuh" in p and "ptx" not in p), places[0])
        return f"{launch.ways} ways, `{place}`"


def trace(case: cases.Case, watched: bool = False) -> Trace:
    """Only a `watched` trace has the bank conflicts."""
    module, classifier, labelled = emulator.load(watched), case.classifier(), []

    def labelling(run: Callable[..., None], op: str, is_double: bool, sizes, values, grads, *rest):
        launches.clear()
        run(op, is_double, sizes, values, grads, *rest)
        shape = ", {channels}×{height}×{width}".format(**sizes[0]) if "height" in sizes[0] else ""
        labelled.extend((op + " backward" * bool(grads) + shape, each) for each in launches)

    with (
        _Zeroed() as counted,  # below the stand-in, it sees what torch would launch
        standin.gpus(kernels=module.BACKENDS),
        around_kernels(BACKEND, labelling),
        emulator.tracing(module.__file__, _SAMPLED_BLOCKS) as launches,
    ):
        step = our_step(case, classifier.to("cuda"))
        step.prepare(0)
        counted.operators.clear()
        labelled.clear()
        step()
        return Trace(case, module.__file__, counted.operators.copy(), labelled)


def _extra_passes(launches: list[emulator.Launch]) -> str:
    least = sum(each.least_passes for each in launches)
    return f"{sum(each.passes for each in launches) / least - 1:.1%}" if least else "–"


def parts(traces: dict[str, Trace]) -> dict[str, str]:
    overview, details = [], []
    for name, traced in traces.items():
        summary, launches = traced.summary(), [each for _, each in traced.launches]
        overview.append(
            [
                name,
                summary["layers"],
                f"{traced.torch_nodes.total()} + {len(launches)}",
                f"{summary['nodes'] / summary['layers']:.1f}",
                f"{summary['useful_share']:.0%}",
                f"{summary['patch_sums_fill']:.0%}",
                f"{summary['weight_bytes'] / 1e9:.2f}",
                min((each.blocks for _, each in traced.large()), default="–"),
                traced.conflict(max(launches, key=lambda each: each.ways)),
                _extra_passes(launches),
            ]
        )
        details += [
            [
                name,
                call,
                f"`{traced.kernel(each)}`",
                f"{products(each) / traced.issued:.0%}",
                f"{each.blocks:,} × {each.threads}",
                f"{each.shared_bytes / 1024:.0f}",
                traced.conflict(each),
                _extra_passes([each]),
            ]
            for call, each in traced.large()
        ]
    conflicts = "Worst bank conflict|Passes lost to conflicts"
    nodes = "Graph nodes: torch's + ours|For each layer"
    shares = "Useful products|Slots that `patch_sums` fills|GB of weights read"
    return {
        "launches": table(
            f"Recipe|Layers|{nodes}|{shares}|Fewest blocks in a large launch|{conflicts}",
            overview,
        ),
        "large": table(
            f"Recipe|Call|Kernel|Of the products|Blocks × threads|Shared KB|{conflicts}", details
        ),
    }


def recipe(name: str, batch: int = BATCH) -> cases.Case:
    case = cases.default() if name == "default" else cases.named(name)
    return case.changed(
        batch_size=batch, precision="bfloat16" if case.settings.normalise else "float32"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", help=f"default: {' '.join(RECIPES)}")
    parser.add_argument(
        "--json", action="store_true", help="only the counts, and no bank conflicts"
    )
    parser.add_argument("--batch-size", type=int, default=BATCH, help=f"default: {BATCH}")
    parser.add_argument("--page", type=Path, help="a page whose tables to fill")
    arguments = parser.parse_args()
    if unknown := set(arguments.recipes) - {"default", *PRESETS}:
        parser.error(f"there is no recipe {unknown.pop()!r}; give default or a preset")
    names = arguments.recipes or RECIPES
    chosen = [replace(recipe(name, arguments.batch_size), name=name) for name in names]
    traces = {case.name: trace(case, not arguments.json) for case in cases.distinct(chosen)}
    if arguments.json:
        each = ((name, traced) for names, traced in traces.items() for name in names.split(" = "))
        print(json.dumps({name: traced.summary() for name, traced in each}))
        return
    print(*(f"Nodes of {name}: {traced.nodes()}" for name, traced in traces.items()), "", sep="\n")
    print(*(made := parts(traces)).values(), sep="\n\n")
    if arguments.page:
        publish(arguments.page, made)
