// Stands in for csrc/cuda/ptx/ptx.cuh.
#pragma once

#include "cuda_runtime.h"

namespace dcgp::cuda {

template <int Bytes>
void copy_async(void* to, const void* from, int valid) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::start_copy(to, from, Bytes, valid);
}

inline void commit_copies() { emulator::commit_copies(); }

template <int Pending>
void wait_copies() {
  emulator::wait_copies(Pending);
}

// mma.sync.m16n8k8 with TF32 operands. Products are exact and their sum is rounded towards zero,
// which is how tensor cores are reported to behave (Ootomo and Yokota, 2022).
inline void mma_tf32(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  const uint32_t offer[] = {a[0], a[1], a[2], a[3], b[0], b[1]};
  const auto* lanes = emulator::exchange(offer, sizeof offer);
  auto tf32 = [](uint32_t bits) { return double(__uint_as_float(bits & 0xffffe000u)); };
  const int lane = threadIdx.x % emulator::kWarp;
  for (int e = 0; e < 4; ++e) {
    const int row = lane / 4 + e / 2 * 8, column = lane % 4 * 2 + e % 2;
    double sum = c[e];
    for (int k = 0; k < 8; ++k)
      sum += tf32(lanes[row % 8 * 4 + k % 4][row / 8 + k / 4 * 2]) *
             tf32(lanes[column * 4 + k % 4][4 + k / 4]);
    const float nearest = sum;
    c[e] = __uint_as_float(__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(sum)));
  }
}

}  // namespace dcgp::cuda
