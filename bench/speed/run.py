"""Runs the speed benchmark, and rewrites its JSON and its tables after each case."""

import argparse
import contextlib
import json
import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from unittest import mock

import torch

from dcgp_cuda import Settings, backends
from dcgp_cuda.errors import BackendError, InputError
from dcgp_cuda.images.presets import preset

from ..markdown import publish
from . import (
    anatomy,
    busy,
    cases,
    covariances,
    measure,
    operators,
    peers,
    prediction,
    report,
    steps,
    timing,
)

_ONLY_AVX2 = {  # torch's own kernels, and its two libraries. Each reads this once, as it starts.
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def _on_avx2(suite: cases.Suite) -> list[measure.Record]:
    _fair_settings()
    if (capability := torch.backends.cpu.get_cpu_capability()) != "AVX2":
        raise BackendError(f"the section avx2 needs a torch that runs on AVX2; found {capability}")
    with backends.use("avx2"):
        return list(steps.recipes(suite, torch.device("cpu")))


def avx2(suite: cases.Suite, device: torch.device) -> Iterator[measure.Record]:
    """The section `recipes`, in a process where neither side uses AVX-512."""
    suite = replace(suite, mixed=False)
    spawned = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    # Inductor's cache would hand it loops that were made for AVX-512, which then skip half.
    with (
        TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, _ONLY_AVX2, TORCHINDUCTOR_CACHE_DIR=cache),
        spawned,
    ):
        yield from spawned.submit(_on_avx2, suite).result()


SECTIONS = {
    "recipes": steps.recipes,
    "paper": steps.paper,
    "prediction": prediction.prediction,
    "busy": busy.busy,
    "covariances": covariances.functions,
    "anatomy": anatomy.anatomy,
}
OPTIONAL = {
    "joint": covariances.joint,
    "training": steps.others,
    "avx2": avx2,
    "three": steps.three,
    "workspace": operators.workspace,
    "operators": operators.speed,
    "scaling": steps.scaling,
    "keops": peers.keops,
    "gpflow": peers.gpflow,
}


def _fill(
    measured: measure.Record, names: list[str], suite: cases.Suite, device: torch.device
) -> Iterator[tuple[str, measure.Record]]:
    """Adds the sections to `measured`, and yields after each of their records."""
    for name in names:
        measured[name] = []
        for record in (SECTIONS | OPTIONAL)[name](suite, device):
            measured[name].append(record)
            yield name, record


def rehearse(names: list[str], device: torch.device) -> None:
    """Everything is checked, timed and tabulated as usual, but the figures mean nothing."""
    measured = {"machine": measure.machine(device)}
    with timing.one_round():
        for name, record in _fill(measured, names, cases.miniature(), device):
            report.summary(measured)
            print(f"{name}: checked {', '.join(record.get('results', ['fused']))}", flush=True)


def run(names: list[str], suite: cases.Suite, device: torch.device, out: Path) -> None:
    """Measure these sections. The file keeps the others that it has from the same machine."""
    began, page = time.monotonic(), out.with_suffix(".md")
    measured = {"machine": measure.machine(device)}
    if out.exists() and (earlier := json.loads(out.read_text()))["machine"] == measured["machine"]:
        measured = earlier
    out.parent.mkdir(parents=True, exist_ok=True)
    for name, record in _fill(measured, names, suite, device):
        times = (
            f"{who} {1e3 * geometric_mean(each['seconds']):.4g} ms ({len(each['seconds'])} rounds)"
            for who, each in record.get("results", {}).items()
        )
        case = f"{record['name']}, batch {record['batch']}" if "batch" in record else record["name"]
        print(f"{time.monotonic() - began:4.0f} s {name}: {case}", *times, sep="; ", flush=True)
        out.write_text(json.dumps(measured, indent=1) + "\n")
        page.unlink(missing_ok=True)
        publish(page, report.parts(measured))
    report.write_chart(measured, page)
    print(f"The tables are in {page}")


def _image(text: str) -> cases.Image:
    if not (match := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", text)):
        raise argparse.ArgumentTypeError(f"expected CxHxW, as in 3x32x32; found {text!r}")
    return int(match[1]), int(match[2]), int(match[3])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"any of {', '.join(SECTIONS)} (the default is these), {', '.join(OPTIONAL)}"
    parser.add_argument("sections", nargs="*", help=names)
    parser.add_argument("--out", type=Path, help="default: reports/speed.json, or own.json there")
    parser.add_argument("--device")
    parser.add_argument("--backend", help="default: the device's fastest")
    parser.add_argument(
        "--compile",
        choices=("none", "main", "all"),
        help="the cases that have torch.compile as a baseline; default: main, or none of your own",
    )
    parser.add_argument(
        "--mixed",
        action=argparse.BooleanOptionalAction,
        help="whether to time mixed precision too; default: if the device gains by it",
    )
    parser.add_argument("--batch-size", type=int, nargs="+", help="default: 64 512")
    parser.add_argument("--miniature", action="store_true", help="tiny cases, and no figures")
    own = parser.add_argument_group("your own model in place of ours, set as in `dcgp train`")
    own.add_argument("--image", type=_image, metavar="CxHxW", help="default: 1x28x28")
    own.add_argument("--count", type=int, help="of training images; default: 50000")
    for name in "preset", "layers", "covariance":
        own.add_argument(f"--{name}")
    for name in "inducing", "channels", "samples":
        own.add_argument(f"--{name}", type=int)
    return parser


def _own_case(arguments: argparse.Namespace) -> cases.Case | None:
    names = "image", "count", "preset", "layers", "covariance", "inducing", "channels", "samples"
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if not given:
        return None
    image, count = given.pop("image", cases.MNIST), given.pop("count", 50_000)
    settings = preset(given.pop("preset")) if "preset" in given else Settings()
    case = cases.Case.of("", image, max(count, cases.CLASSES), settings, **given)
    return replace(case, name=f"{case.settings.layers} on {'×'.join(map(str, image))}")


def _start(arguments: argparse.Namespace) -> None:
    device, own = backends.choose_device(arguments.device), _own_case(arguments)
    names, suite = arguments.sections or (["recipes"] if own else list(SECTIONS)), cases.full()
    if own:
        suite = replace(suite, recipes=[own], operators=[own], compiles="none")
    suite = replace(suite, compiles=arguments.compile or suite.compiles, mixed=arguments.mixed)
    suite = replace(suite, batches=tuple(arguments.batch_size or suite.batches))
    chosen = backends.use(arguments.backend) if arguments.backend else contextlib.nullcontext()
    with backends.selected(device), chosen:
        if arguments.miniature:
            rehearse(names, device)
        else:
            out = arguments.out or Path("reports", "own.json" if own else "speed.json")
            run(names, suite, device, out)


def _fair_settings() -> None:
    # Float32 means the same maths: plain TF32 errs by up to 44% here. Setting both flags also keeps
    # the keys of torch.compile's cache from depending on which sections came before.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 1000


def main() -> None:
    arguments = (parser := _parser()).parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS | OPTIONAL):
        parser.error(f"there is no section {unknown.pop()!r}")
    _fair_settings()
    try:
        _start(arguments)
    except (InputError, BackendError) as error:
        parser.error(str(error))
