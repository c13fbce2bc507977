"""Runs the speed benchmark, and rewrites its JSON and its tables after each case."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from dcgp_cuda import backends

from . import cases, measure, operators, peers, report, steps

SECTIONS = {
    "workspace": operators.workspace,
    "operators": operators.speed,
    "training": steps.training,
    "prediction": steps.prediction,
    "scaling": steps.scaling,
    "recipes": steps.recipes,
    "threads": steps.threads,
}
OPTIONAL = {"keops": peers.keops, "gpflow": peers.gpflow}


def _fill(
    found: measure.Record, names: list[str], suite: cases.Suite, device: torch.device
) -> Iterator[tuple[str, measure.Record]]:
    """Adds the sections to `found`, and yields after each of their records."""
    for name in names:
        found["gflops"] = max(found["gflops"], measure.matmul_rate(suite, device))
        found[name] = []
        for record in (SECTIONS | OPTIONAL)[name](suite, device):
            found[name].append(record)
            yield name, record


def rehearse(names: list[str], device: torch.device) -> None:
    """Everything is checked, timed and tabulated as usual, but the figures mean nothing."""
    found = {"machine": measure.machine(device), "gflops": 0.0}
    for name, record in _fill(found, names, cases.MINIATURE, device):
        report.parts(found)
        print(f"{name}: checked {', '.join(record.get('results', ['fused']))}", flush=True)


def run(names: list[str], device: torch.device, out: Path) -> None:
    began, page = time.monotonic(), out.with_suffix(".md")
    found = {"machine": measure.machine(device), "gflops": 0.0}
    if set(names) != set(SECTIONS) and out.exists():  # keep this machine's other sections
        earlier = json.loads(out.read_text())
        found = earlier if earlier["machine"] == found["machine"] else found
    out.parent.mkdir(parents=True, exist_ok=True)
    for name, record in _fill(found, names, cases.FULL, device):
        times = {who: round(each["ms"], 1) for who, each in record.get("results", {}).items()}
        case = list(record.values())[:6]
        print(f"{time.monotonic() - began:4.0f} s", name, *case, times or "", flush=True)
        out.write_text(json.dumps(found, indent=1) + "\n")
        page.unlink(missing_ok=True)
        report.write_tables(found, page)
    report.write_chart(found, page)
    print(f"The tables are in {page}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"any of {', '.join(SECTIONS)} (the default is all), {', '.join(OPTIONAL)}",
    )
    parser.add_argument("--out", type=Path, default=Path("reports/speed.json"))
    parser.add_argument("--device")
    parser.add_argument("--miniature", action="store_true", help="tiny cases, and no figures")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS | OPTIONAL):
        parser.error(f"there is no section {unknown.pop()!r}")
    names, device = arguments.sections or list(SECTIONS), backends.choose_device(arguments.device)
    torch.backends.cudnn.allow_tf32 = False  # the same maths: plain TF32 errs by up to 44% here
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000
    with backends.selected(device):
        if arguments.miniature:
            measure.ROUNDS = 1, 1
            rehearse(names, device)
        else:
            run(names, device, arguments.out)
