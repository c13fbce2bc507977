"""The emulator rounds as Hopper does, sees bank conflicts, and can trace without running."""

import ctypes
import functools

import numpy as np
import pytest

from tests import emulator

ADD_UP, WORDS, PAIRS, COPIES, QUADS = range(5)  # the kernels of planted.cpp


@functools.cache
def library():
    return emulator.build("planted", ["tests/emulator/planted.cpp"], watched=True)


def run(kernel, values=(0,) * 32, stride=1):
    values = np.array(values, np.float32)
    assert ctypes.CDLL(str(library())).run(kernel, values.ctypes, stride) & 1
    return values


@pytest.mark.parametrize(
    ("addends", "total"),
    [
        ([2**-25] * 8, 1 + 2**-22),
        ([2**-26] * 8, 1),  # each is cut off, although their sum is a whole last place
        ([-(2**-26)] * 8, 1),
        ([2**-25] * 7 + [0], 1 + 2**-23),  # the nearest would be 1 + 2⁻²²
        ([np.inf] + [0] * 7, np.inf),
    ],
)
def test_a_tensor_core_cuts_each_addend_and_then_the_sum(addends, total):
    assert run(ADD_UP, [1, *addends])[0] == total


@pytest.mark.parametrize(
    ("kernel", "stride", "ways"),
    [
        *((WORDS, stride, ways) for stride, ways in {0: 1, 1: 1, 2: 2, 32: 32, 33: 1}.items()),
        *((kernel, n, n) for kernel in (PAIRS, QUADS, COPIES) for n in (1, 4)),
    ],
)
def test_a_planted_bank_conflict_is_seen(kernel, stride, ways):
    with emulator.tracing(library(), most_blocks=8) as launches:
        run(kernel, stride=stride)
    (launch,) = launches
    assert launch.ways == launch.passes / launch.least_passes == ways
    assert "planted.cpp" in emulator.sources_of(library(), launch.site)[-1][1]


def test_a_trace_runs_only_the_blocks_that_it_is_allowed():
    with emulator.tracing(library()) as launches:
        assert not run(WORDS).any()
    with emulator.tracing(library(), most_blocks=2) as sampled:
        run(WORDS)
        run(ADD_UP)
    found = [(each.blocks, each.fma, each.tf32) for each in launches + sampled]
    assert found == [(100, 0, 0), (100, 100 * 32, 0), (1, 0, 16 * 8 * 8)]


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 225, 2**16 + 1, 2**29, 2**29 + 1, 2**30 - 1])
def test_a_divisor_is_exact_up_to_the_largest_numbers(divisor):
    divide, found = ctypes.CDLL(str(library())).divide, np.zeros(4, np.int64)
    for top in divisor, 2**31 - 1, 2**32 + divisor, 2**63 - 1:
        for n in top, top // divisor * divisor, top // divisor * divisor - 1:
            divide(ctypes.c_int64(n), ctypes.c_int64(divisor), found.ctypes)
            assert found.tolist() == [*divmod(n, divisor), *divmod(n % 2**31, divisor)]
