"""What can be told of the CUDA kernels without a card."""

import pytest

from bench.gpu import machine_code, tracing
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
