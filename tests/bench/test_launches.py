"""What can be told of the CUDA kernels without a card."""

import runpy
from unittest import mock

import pytest

from bench.gpu import commands, machine_code, tracing
from bench.speed import cases

SASS = """
  /*0000*/ MOV R0, RZ ;
  /*0010*/ LDS R1, [R0] ;
  /*0020*/ LDS R2, [R0] ;
  /*0030*/ HMMA.1688.F32.TF32 R4, R1, R2, R4 ;
  /*0040*/ HMMA.1688.F32.TF32 R8, R1, R2, R8 ;
  /*0050*/ IADD3 R0, R0, 0x4, RZ ;
  /*0060*/ @P0 BRA 0x20 ;
  /*0070*/ @P1 BRA 0x90 ;
  /*0080*/ @P2 BRA 0x10 ;
  /*0090*/ HMMA.16816.F32.BF16 R8, R1, R2, R8 ;
  /*00a0*/ BRA 0xa0 ;
"""


def test_only_the_innermost_loop_of_a_product_is_measured():
    found = [[*machine_code.instructions_per(p, SASS)] for p in machine_code.PRODUCTS.values()]
    assert found == [[2.5], []]


def test_a_spill_counts_only_in_an_innermost_loop():
    outer, inner = (SASS.replace(f"LDS R{i}", f"LDL R{i}") for i in (1, 2))
    assert [*map(machine_code.spills_in_a_loop, (outer, inner))] == [False, True]


def test_a_strict_build_allows_only_small_spills_of_named_kernels():
    with mock.patch("setuptools.setup"):
        forbidden = runpy.run_path(commands.ROOT / "setup.py")["forbidden_warnings"]
    lines = [
        f"ptxas warning : Registers are spilled to local memory in function '_ZN4dcgp{name}Ij', "
        f"{size} bytes spill stores, 8 bytes spill loads"
        for name, size in (("patch_sums_kernel", 20), ("patch_sums_kernel", 120), ("kl_kernel", 4))
    ]
    lines.append("ptxas warning : Stack size cannot be statically determined")
    assert forbidden("\n".join(["[1/6] cuda.o", *lines])) == lines[1:]


@pytest.mark.standin
def test_a_trace_finds_the_padding_of_a_step():
    def summary(inducing):
        sizes = {"layers": "3:1:c16,2:1", "inducing": inducing, "batch_size": 4}
        found = tracing.trace(cases.miniature().recipes[0].changed(**sizes))
        assert "| tiny | 2 |" in tracing.parts({"tiny": found})["launches"]
        assert found.launches
        return found.summary()

    fitting, padded = summary(32), summary(3)
    assert fitting["layers"] == 2
    assert 0 < 2 * padded["useful_share"] < fitting["useful_share"] < 1


@pytest.mark.standin
def test_the_cifar_step_fills_its_waves_and_reads_each_weight_as_one_word():
    traced = tracing.trace(tracing.recipe("cifar", 128))
    found = traced.summary()
    assert found["patch_sums_fill"] >= 0.9
    assert found["nodes"] <= 100
    # The first layer has no bfloat16, and a weight serves the 16 columns of a warp's square.
    first = next(each for _, each in traced.launches if each.weight_bytes)
    assert first.weight_bytes * 16 <= 4 * tracing.products(first)
