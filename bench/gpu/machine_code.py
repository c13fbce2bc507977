"""What the compiler made of each CUDA kernel.

It needs nvcc, and cuobjdump and nvdisasm on PATH, but no GPU. It fails if a kernel spills, or if a
tile kernel lacks its asynchronous copies or its tensor-core instructions.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from ..markdown import table

ROOT = Path(__file__).resolve().parents[2]
THREADS = 128
# An H100's multiprocessor. Registers are dealt in eights, and each block loses 1 KB to the system.
REGISTERS, SHARED_BYTES, MOST_THREADS = 65536, 228 * 1024, 2048
POLICIES = "Tf32x3", "Fma<float>", "Fma<double>"
LAYOUTS = [f"TileMemory<{policy}>" for policy in POLICIES] + [
    "PairMemory<float>",
    "PairMemory<double>",
]


def _output(*command: object, text: str | None = None) -> str:
    return subprocess.check_output([str(part) for part in command], input=text, text=True, cwd=ROOT)


def _shared_sizes(folder: Path) -> dict[str, int]:
    """The kernels ask for shared memory at launch, so the machine code does not say how much."""
    lines = "".join(f'printf("%zu ", sizeof({layout}));' for layout in LAYOUTS)
    source = '#include <cstdio>\n#include "csrc/cuda/pairs.cuh"\n#include "csrc/cuda/tile.cuh"\n'
    source += f"using namespace dcgp::cuda; int main() {{ {lines} }}"
    _output(
        "c++",
        "-std=c++17",
        "-I.",
        "-Itests/emulator",
        "-xc++",
        "-",
        "-o",
        folder / "sizes",
        text=source,
    )
    return dict(zip(LAYOUTS, map(int, _output(folder / "sizes").split()), strict=True))


def _describe(symbol: str, sizes: dict[str, int]) -> tuple[str, str, int]:
    """A kernel's name, its arithmetic, and its bytes of shared memory."""
    text = re.sub(r"dcgp::(cuda::)?", "", symbol)
    kind, arguments = re.match(r"void (\w+)_kernel<(.*)", text).groups()
    real = "double" if re.search(r"(Fma|Call|Tile|PairSide)<double|fold<double", text) else "float"
    if kind.startswith("pair"):
        return kind, real, sizes[f"PairMemory<{real}>"]
    if kind != "tile":
        return f"{kind} (bookkeeping)", "any", 32 if kind == "sums" else 1
    policy, body = arguments.split(", ", 1)
    while "<" in (body := re.sub(r"<[^<>]*>", "", body)):
        pass
    return f"{body.split('(')[0]}", policy, sizes[f"TileMemory<{policy}>"]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        cubin, sizes = Path(name) / "kernels.cubin", _shared_sizes(Path(name))
        flags = "-std=c++17 -O3 --extended-lambda -Icsrc/cuda/ptx -arch=sm_90 -cubin"
        _output("nvcc", *flags.split(), "csrc/cuda/backend.cu", "-o", cubin)
        usage = _output("cuobjdump", "--dump-resource-usage", cubin)
        _, *parts = re.split(r"Function : (\S+)", _output("cuobjdump", "--dump-sass", cubin))
    code = dict(zip(parts[::2], parts[1::2], strict=True))
    groups = defaultdict(list)
    for symbol, registers, stack in re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+)", usage):
        name, product, shared = _describe(_output("c++filt", "--no-recurse-limit", symbol), sizes)
        mma, copies = (
            len(re.findall(op, code[symbol])) for op in (r"HMMA\.1688\.F32\.TF32", "LDGSTS")
        )
        if int(stack) or bool(mma) != (product == "Tf32x3") or (product in POLICIES and not copies):
            raise SystemExit(f"{name}, {product}: {stack} B of stack, {mma} HMMA, {copies} LDGSTS")
        groups[product, name, shared].append((int(registers), mma, copies))

    rows = []
    for (product, name, shared), variants in sorted(groups.items()):
        registers, mma, copies = map(max, zip(*variants, strict=True))
        by_registers = REGISTERS // (-(-registers // 8) * 8 * THREADS)
        blocks = min(by_registers, SHARED_BYTES // (shared + 1024), MOST_THREADS // THREADS)
        occupancy = f"{blocks} ({blocks * THREADS / MOST_THREADS:.0%})"
        rows.append(
            [
                f"`{name}`",
                f"`{product}`",
                len(variants),
                registers,
                f"{shared:,}",
                occupancy,
                mma,
                copies,
            ]
        )
    version = re.search(r"release (\S+),", _output("nvcc", "--version"))[1]
    print(f"""# The CUDA kernels' resources

Made by `python -m bench.kernels` from nvcc {version}'s machine code for compute capability 9.0.
Every block has {THREADS} threads, and no kernel spills. A row gives the most of its variants.
Occupancy is computed from an H100's limits, not measured. `HMMA` counts TF32 tensor-core
instructions, and `LDGSTS` asynchronous copies.
""")
    print(
        table(
            "Kernel|Arithmetic|Variants|Registers|Shared bytes|Blocks (occupancy)|HMMA|LDGSTS", rows
        )
    )
