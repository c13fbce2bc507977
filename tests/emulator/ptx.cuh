// Stands in for csrc/cuda/ptx/ptx.cuh.
#pragma once

#include "cuda_runtime.h"

namespace dcgp::cuda {

template <int Bytes>
__attribute__((always_inline)) inline void copy_async(void* to, const void* from, int valid) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::start_copy(to, from, Bytes, valid);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

template <uint32_t Keep, uint32_t Set>
uint32_t keep_and_set(uint32_t word) {
  return (word & Keep) | Set;
}

inline void mma_tf32(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::multiply(c, a, b, emulator::Format::tf32);
}

inline void mma_bf16(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  emulator::multiply(c, a, b, emulator::Format::bf16);
}

}  // namespace dcgp::cuda
