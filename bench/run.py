"""Runs the benchmark: python -m bench.run [SECTION ...] [--out FILE.json] [--device D]"""

import argparse
import json
import time
from pathlib import Path

import torch

from dcgp_cuda import backends

from . import report
from .speed import measure, operators, peers, steps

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="*",
        help=f"any of {', '.join(SECTIONS)} (the default is all), {', '.join(OPTIONAL)}",
    )
    parser.add_argument("--out", type=Path, default=Path("reports/speed.json"))
    parser.add_argument("--device")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS | OPTIONAL):
        parser.error(f"there is no section {unknown.pop()!r}")
    device, began = backends.choose_device(arguments.device), time.monotonic()
    torch.backends.cudnn.allow_tf32 = False  # the same maths: plain TF32 errs by up to 44% here
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000

    found = {"machine": measure.machine(device), "gflops": 0.0}
    if arguments.sections and arguments.out.exists():  # keep this machine's other sections
        earlier = json.loads(arguments.out.read_text())
        found = earlier if earlier["machine"] == found["machine"] else found
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for name in arguments.sections or SECTIONS:
        found["gflops"] = max(found["gflops"], measure.matmul_rate(device))
        found[name] = []
        for record in (SECTIONS | OPTIONAL)[name](device):
            found[name].append(record)
            times = {who: round(each["ms"], 1) for who, each in record.get("results", {}).items()}
            print(
                f"{time.monotonic() - began:4.0f} s",
                name,
                *list(record.values())[:6],
                times or "",
                flush=True,
            )
            arguments.out.write_text(json.dumps(found, indent=1) + "\n")
    (page := arguments.out.with_suffix(".md")).unlink(missing_ok=True)
    report.write(found, page)
    print(f"The tables are in {page}")


if __name__ == "__main__":
    main()
