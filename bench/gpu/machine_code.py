"""What the compiler made of each CUDA kernel, for compute capability 9.0.

It needs nvcc, and cuobjdump and nvdisasm on PATH, but no GPU. It fails if a kernel spills in an
innermost loop, or if one for the tensor cores has no loop of their instructions.
"""

import argparse
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..markdown import publish, table
from .commands import ROOT

_FLAGS = "-std=c++17 -O3 --extended-lambda -Icsrc/cuda/ptx -arch=sm_90 -cubin"
PRODUCTS = {"TF32": r"HMMA\S*TF32", "bfloat16": r"HMMA\S*BF16"}


def _output(*command: object) -> str:
    return subprocess.check_output([str(part) for part in command], text=True, cwd=ROOT)


def innermost_loops(code: str, having: str = "") -> Iterator[list[str]]:
    """The instructions of each loop that has such an instruction, and no such loop inside it."""
    lines = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/(.*?);", code)]
    places = [at for at, text in lines if re.search(having, text)]
    jumps = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), at) for at, text in lines)
    loops = [range(int(jump[1], 16), end + 1) for jump, end in jumps if jump]
    loops = [loop for loop in loops if loop and any(at in loop for at in places)]
    for loop in loops:
        if not any(other != loop and other[0] in loop and other[-1] in loop for other in loops):
            yield [text for at, text in lines if at in loop]


def instructions_per(product: str, code: str) -> Iterator[float]:
    """For each innermost loop that has the instruction: its length over its count of them."""
    for loop in innermost_loops(code, product):
        yield len(loop) / sum(bool(re.search(product, text)) for text in loop)


def spills_in_a_loop(code: str) -> bool:
    return any(re.search(r"\b(LDL|STL)\b", " ".join(loop)) for loop in innermost_loops(code))


def _kind(symbol: str) -> tuple[str, str]:
    """A kernel's name, and the arithmetic that it is a template of."""
    text = _output("c++filt", "--no-recurse-limit", symbol)
    text = re.sub(r"^void |dcgp::(cuda::)?", "", text)
    policy = re.match(r"[\w:]+<(Tf32x3|Fma<\w+>|float|double)", text)
    name = re.match(r"(?:\w+::)?(\w+)", text)[1].removesuffix("_kernel")
    return f"`{name}`", f"`{policy[1]}`" if policy else "–"


def _range(values: list[float]) -> str:
    ends = dict.fromkeys(f"{pick(values):.1f}" for pick in (min, max)) if values else "–"
    return " to ".join(ends)


def describe(cubin: Path) -> str:
    usage = _output("cuobjdump", "--dump-resource-usage", cubin)
    _, *parts = re.split(r"Function : (\S+)", _output("cuobjdump", "--dump-sass", cubin))
    code, groups = dict(zip(parts[::2], parts[1::2], strict=True)), defaultdict(list)
    for symbol, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage):
        kind = _kind(symbol)
        loops = [[*instructions_per(product, code[symbol])] for product in PRODUCTS.values()]
        spills = int(stack) and spills_in_a_loop(code[symbol])
        if spills or (kind[1] == "`Tf32x3`" and not loops[0]):
            raise SystemExit(f"{' '.join(kind)}: {stack} B of stack, {len(loops[0])} loops of HMMA")
        groups[kind].append((int(registers), int(stack), *loops))
    rows = []
    for kind, variants in sorted(groups.items()):
        registers, stacks, *loops = zip(*variants, strict=True)
        ratios = (_range([ratio for each in kernels for ratio in each]) for kernels in loops)
        rows.append([*kind, len(variants), max(registers), max(stacks), *ratios])
    columns = "|".join(f"Instructions for each {name} HMMA" for name in PRODUCTS)
    version = re.search(r"release (\S+),", _output("nvcc", "--version"))[1]
    return (
        f"From nvcc {version}, for compute capability 9.0. No innermost loop spills.\n\n"
        + table(f"Kernel|Arithmetic|Instances|Most registers|Bytes spilt|{columns}", rows)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubin", type=Path, nargs="?", help="default: compile csrc/cuda/backend.cu")
    parser.add_argument("--page", type=Path, help="a page whose table to fill")
    arguments = parser.parse_args()
    if missing := [name for name in ("nvcc", "cuobjdump", "nvdisasm") if not shutil.which(name)]:
        parser.error(f"put {' and '.join(missing)} from the CUDA toolkit on PATH")
    with tempfile.TemporaryDirectory() as folder:
        cubin = (arguments.cubin or Path(folder, "kernels.cubin")).resolve()
        if not arguments.cubin:
            _output("nvcc", *_FLAGS.split(), "csrc/cuda/backend.cu", "-o", cubin)
        print(text := describe(cubin))
    if arguments.page:
        publish(arguments.page, {"kernels": text})
