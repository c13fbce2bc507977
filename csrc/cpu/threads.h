// Threading. Work is dealt out statically and partial results are added in a fixed order, so a
// result depends on the thread count and on nothing else.
#pragma once

#include <omp.h>

#include "vec.h"

namespace dcgp::DCGP_ISA {

// Kernel values underflow all the time, and denormals are slow. Restores the thread's setting.
// It must not be alive when a parallel region starts: a new thread would inherit it for good.
class FlushDenormals {
#if defined(__x86_64__)
  const unsigned previous_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(previous_ | 0x8040); }  // flush to zero, denormals are zero
  ~FlushDenormals() { _mm_setcsr(previous_); }
#elif defined(__aarch64__)
  uint64_t previous_;

 public:
  FlushDenormals() {
    asm volatile("mrs %0, fpcr" : "=r"(previous_));
    asm volatile("msr fpcr, %0" : : "r"(previous_ | 1 << 24));
  }
  ~FlushDenormals() { asm volatile("msr fpcr, %0" : : "r"(previous_)); }
#endif
};

// Calls body(0) ... body(count - 1), dealt out to the threads in turn.
template <class Body>
void parallel_for(int threads, Index count, Body body) {
#pragma omp parallel num_threads(threads) if (count > 1)
  {
    [[maybe_unused]] const FlushDenormals flush;
#pragma omp for schedule(static, 1) nowait
    for (Index i = 0; i < count; ++i) body(i);
  }
}

// Calls work(thread, i) in parallel, each followed by merge(thread, i) in the order of i.
template <class Work, class Merge>
void parallel_ordered(int threads, Index count, Work work, Merge merge) {
#pragma omp parallel num_threads(threads) if (count > 1)
  {
    [[maybe_unused]] const FlushDenormals flush;
#pragma omp for ordered schedule(static, 1) nowait
    for (Index i = 0; i < count; ++i) {
      work(omp_get_thread_num(), i);
#pragma omp ordered
      merge(omp_get_thread_num(), i);
    }
  }
}

// Calls body(begin, end) on consecutive bands of rows, in parallel.
template <class Body>
void parallel_bands(int threads, Index rows, Body body) {
  constexpr Index kBand = 24;
  parallel_for(threads, ceil_div(rows, kBand),
               [&](Index band) { body(band * kBand, lesser(rows, (band + 1) * kBand)); });
}

}  // namespace dcgp::DCGP_ISA
