// The two ways to multiply a pair of slabs into registers. Each sums one slab from zero and then
// adds that to its totals, which keeps the rounding error of a long sum low.
#pragma once

#include "operands.cuh"

namespace dcgp::cuda {

// Fused multiply-adds. The threads form an 8 x 16 grid, and each holds 8 x 4 results.
template <class T>
struct Fma {
  using Real = T;
  static constexpr int kStages = sizeof(T) == 4 ? 3 : 2;
  static constexpr int kLeastBlocks = sizeof(T) == 4 ? 3 : 1;  // resident on a multiprocessor

  T totals[2][4][4] = {};

  // The i-th of the four rows that belong to `owner`, out of 16: neighbours if the slab is stored
  // along its rows, else interleaved. Either way a thread reads 16 bytes at a time.
  template <class Stage>
  static __device__ __forceinline__ int row_of(int owner, int i) {
    return Stage::kAlongK ? owner + 16 * i : 4 * owner + i;
  }

  // out[i][k] for the owner's four rows, and four values of k.
  template <class Stage>
  static __device__ __forceinline__ void read(T (&out)[4][4], const Stage& slab, int owner,
                                              int k0) {
    struct alignas(16) Quad {
      T values[4];
    };
#pragma unroll
    for (int line = 0; line < 4; ++line) {
      const T& first = Stage::kAlongK ? slab.at(row_of<Stage>(owner, line), k0)
                                      : slab.at(row_of<Stage>(owner, 0), k0 + line);
      const Quad quad = reinterpret_cast<const Quad&>(first);
#pragma unroll
      for (int i = 0; i < 4; ++i) (Stage::kAlongK ? out[line][i] : out[i][line]) = quad.values[i];
    }
  }

  template <class Left, class Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right) {
    T sums[2][4][4] = {};
#pragma unroll
    for (int k0 = 0; k0 < kSlab; k0 += 4) {
      T a[4][4], b[4][4];
      read(b, right, threadIdx.x % 16, k0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        read(a, left, threadIdx.x / 16 + 8 * half, k0);
#pragma unroll
        for (int k = 0; k < 4; ++k)
#pragma unroll
          for (int i = 0; i < 16; ++i)
            sums[half][i / 4][i % 4] = fma(a[i / 4][k], b[i % 4][k], sums[half][i / 4][i % 4]);
      }
    }
#pragma unroll
    for (int i = 0; i < 32; ++i) totals[i / 16][i / 4 % 4][i % 4] += sums[i / 16][i / 4 % 4][i % 4];
  }

  template <class Left, class Right>
  __device__ __forceinline__ void write(T (&result)[kTile][kTile + 1]) const {
#pragma unroll
    for (int i = 0; i < 32; ++i)
      result[row_of<Left>(threadIdx.x / 16 + 8 * (i / 16), i / 4 % 4)]
            [row_of<Right>(threadIdx.x % 16, i % 4)] = totals[i / 16][i / 4 % 4][i % 4];
  }
};

// Tensor cores, at float32's accuracy: each operand is split into two TF32 numbers, and
// a b = a_low b_high + a_high b_low + a_high b_high. Each warp holds a 32 x 32 quarter of the tile.
struct Tf32x3 {
  using Real = float;
  static constexpr int kStages = 3, kLeastBlocks = 3, kSteps = kSlab / 8;

  float totals[2][4][4] = {};

  template <int Count>
  struct Fragment {
    uint32_t high[Count], low[Count];

    // Adding half of the last place that the tensor core reads makes it round to nearest. That
    // would carry a NaN's bits into a zero, so the low part, which the NaN reaches, is not rounded.
    __device__ __forceinline__ void set(int i, float value) {
      high[i] = (__float_as_uint(value) + 0x1000u) & 0xffffe000u;
      low[i] = __float_as_uint(value - __uint_as_float(high[i]));
    }
  };

  template <class Left, class Right>
  __device__ __forceinline__ void add(const Left& left, const Right& right) {
    const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
    Fragment<4> a[2][kSteps];
#pragma unroll
    for (int i = 0; i < 2; ++i)
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
#pragma unroll
        for (int e = 0; e < 4; ++e)
          a[i][step].set(e,
                         left.at(warp / 2 * 32 + 16 * i + g + e % 2 * 8, 8 * step + t + e / 2 * 4));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      Fragment<2> b[kSteps];
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
#pragma unroll
        for (int e = 0; e < 2; ++e)
          b[step].set(e, right.at(warp % 2 * 32 + 8 * j + g, 8 * step + t + 4 * e));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        // A tensor core truncates its sum, so the small terms go first.
        float sums[4] = {};
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          mma_tf32(sums, a[i][step].low, b[step].high);
          mma_tf32(sums, a[i][step].high, b[step].low);
        }
#pragma unroll
        for (int step = 0; step < kSteps; ++step) mma_tf32(sums, a[i][step].high, b[step].high);
#pragma unroll
        for (int e = 0; e < 4; ++e) totals[i][j][e] += sums[e];
      }
    }
  }

  template <class Left, class Right>
  __device__ __forceinline__ void write(float (&result)[kTile][kTile + 1]) const {
    const int warp = threadIdx.x / kWarp, g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int n = 0; n < 32; ++n) {
      const int i = n / 16, j = n / 4 % 4, e = n % 4;
      result[warp / 2 * 32 + 16 * i + g + e / 2 * 8][warp % 2 * 32 + 8 * j + 2 * t + e % 2] =
          totals[i][j][e];
    }
  }
};

}  // namespace dcgp::cuda
