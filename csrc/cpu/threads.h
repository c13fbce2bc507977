// Parallel loops. Partial results belong to a piece of the work, whichever thread takes it, and are
// added in a fixed order. So a result depends on the thread count and on nothing else. The kernels
// call one of `threads` such pieces a worker.
#pragma once

#include "pool.h"
#include "vec.h"

namespace dcgp::DCGP_ISA {

// Calls body(0) ... body(count - 1), in parallel.
template <class Body>
void parallel_for(int threads, Index count, Body body) {
  pool::run(threads, count, pool::Task<Index>(&body));
}

// Calls work(slot, i) in parallel, each followed by merge(slot, i) in the order of i.
template <class Work, class Merge>
void parallel_ordered(int threads, Index count, Work work, Merge merge) {
  pool::run_ordered(threads, count, pool::Task<int, Index>(&work), pool::Task<int, Index>(&merge));
}

// Calls body(begin, end) on consecutive bands of rows, in parallel.
template <class Body>
void parallel_bands(int threads, Index rows, Body body) {
  constexpr Index kBand = 24;
  parallel_for(threads, ceil_div(rows, kBand),
               [&](Index band) { body(band * kBand, lesser(rows, (band + 1) * kBand)); });
}

}  // namespace dcgp::DCGP_ISA
