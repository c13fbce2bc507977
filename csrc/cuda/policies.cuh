// The ways in which a warp multiplies a packed matrix and a panel.
//
// A warp makes Side x Side results, where Side is 16 or 32. With g = lane / 4 and t = lane % 4, a
// thread holds rows t + 4 i and columns g * Side / 8 + j, whatever the arithmetic.
//
// The left operand, the weights, is packed in strips of 16 rows, in the order in which it is read,
// 16 bytes a lane. A strip has kValues reals for each k. `step` adds kStep terms: `fetch` gives it
// this lane's weights from each strip, and `right` points at this thread's first column in the
// first of those rows. Long says that they are among at least 32.
#pragma once

#include "panel.cuh"

namespace dcgp::cuda {

template <class T, int Side>
using Results = T[Side / 4][Side / 8];

template <int Side, class T>
__device__ __forceinline__ Vector<T, Side / 8> load_row(const T* right, int row) {
  return *reinterpret_cast<const Vector<T, Side / 8>*>(right + row * Panel<T>::kBand);
}

// Through the read-only cache, 16 bytes at a time.
template <class V>
__device__ __forceinline__ V load_constant(const void* from) {
  uint4 words[sizeof(V) / 16];
#pragma unroll
  for (unsigned i = 0; i < sizeof(V) / 16; ++i)
    words[i] = __ldg(static_cast<const uint4*>(from) + i);
  V value;
  memcpy(&value, words, sizeof(V));
  return value;
}

// Fused multiply-adds.
template <class T>
struct Fma {
  using Real = T;
  using Rounded = Fma;     // for operands that are bfloat16 numbers
  using Cancelling = Fma;  // for sums that are far smaller than their terms
  using Weights = Vector<Vector<T, 4>, 4>;
  static constexpr int kValues = kStrip, kStep = 4;
  static constexpr bool kHasSmallSum = false;
  static constexpr int kWidestSide = sizeof(T) == 4 ? 32 : 16;

  static __device__ __forceinline__ int lane_offset() { return threadIdx.x % 4 * 4; }

  static __device__ __forceinline__ void put(T* strip, int row, int k, T value) {
    strip[Index(k) * kValues + row % 4 * 4 + row / 4] = value;
  }

  static __device__ __forceinline__ Weights fetch(const T* strip) {
    Weights weights;
#pragma unroll
    for (int k = 0; k < kStep; ++k)
      weights.values[k] = load_constant<Vector<T, 4>>(strip + k * kValues);
    return weights;
  }

  template <int Side, bool Long>
  static __device__ __forceinline__ void step(Results<T, Side>& sums, Results<T, Side>&,
                                              const Weights (&weights)[Side / 16], const T* right) {
#pragma unroll
    for (int k = 0; k < kStep; ++k) {
      const auto row = load_row<Side>(right, k);
#pragma unroll
      for (int strip = 0; strip < Side / 16; ++strip) {
        const Vector<T, 4> left = weights[strip][k];
#pragma unroll
        for (int i = 0; i < 4; ++i)
#pragma unroll
          for (int j = 0; j < Side / 8; ++j)
            sums[4 * strip + i][j] = fma(left[i], row[j], sums[4 * strip + i][j]);
      }
    }
  }
};

// What the tensor cores' policies share. The panel's columns are the instruction's rows, so its
// columns 2t and 2t + 1 are the rows t and t + 4 of the results.
struct TensorCores {
  using Real = float;
  using Weights = Vector<uint32_t, 4>;  // two words for each eight rows
  static constexpr int kWidestSide = 32;

  static __device__ __forceinline__ int lane_offset() { return threadIdx.x % kWarp * 4; }

  static __device__ __forceinline__ Weights fetch(const float* strip) {
    return load_constant<Weights>(strip);
  }

  // Where the 16 bytes start that hold this row, out of eight, and this k, out of four.
  static __device__ __forceinline__ int owner_offset(int row, int k) {
    return ((row % 4 * 2 + row % 8 / 4) * 4 + k % 4) * 4;
  }

  // One instruction, on eight rows and a pair of this thread's columns.
  template <auto Mma, int Side>
  static __device__ __forceinline__ void add(Results<float, Side>& sums, int tile, int pair,
                                             const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    float c[4];
    const uint32_t b[] = {b0, b1};
#pragma unroll
    for (int e = 0; e < 4; ++e) c[e] = sums[2 * tile + e % 2][2 * pair + e / 2];
    Mma(c, a, b);
#pragma unroll
    for (int e = 0; e < 4; ++e) sums[2 * tile + e % 2][2 * pair + e / 2] = c[e];
  }
};

// Operands that are bfloat16 numbers already, so that their products are exact. A word holds the
// terms k and k + 4.
struct Bfloat16 : TensorCores {
  static constexpr int kValues = kStrip / 2, kStep = 16;
  static constexpr bool kHasSmallSum = false;

  static __device__ __forceinline__ void put(float* strip, int row, int k, float value) {
    float* word = strip + Index(k / 16) * 128 + owner_offset(row, k) + row / 8 * 2 + k % 16 / 8;
    reinterpret_cast<uint16_t*>(word)[k % 8 / 4] = __float_as_uint(value) >> 16;
  }

  template <int Side, bool Long>
  static __device__ __forceinline__ void step(Results<float, Side>& sums, Results<float, Side>&,
                                              const Weights (&weights)[Side / 16],
                                              const float* right) {
    uint32_t a[Side / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = threadIdx.x % 4 + 8 * half;
      const auto low = load_row<Side>(right, row), high = load_row<Side>(right, row + 4);
#pragma unroll
      for (int j = 0; j < Side / 8; ++j)
        a[j / 2][2 * half + j % 2] =
            __byte_perm(__float_as_uint(low[j]), __float_as_uint(high[j]), 0x7632);
    }
#pragma unroll
    for (int strip = 0; strip < Side / 16; ++strip) {
      const Weights b = weights[strip];
#pragma unroll
      for (int n = 0; n < Side / 8; ++n)
        add<mma_bf16, Side>(sums, 2 * strip + n % 2, n / 2, a[n / 2], b[n % 2 * 2],
                            b[n % 2 * 2 + 1]);
    }
  }
};

// float32's accuracy from three TF32 products: a b = a_low b_high + a_high b_low + a_high b_high.
// That leaves out a_low b_low, up to four roundings of the term, so sums that cancel take all four.
// A tensor core truncates its sum, so the small products have a sum of their own.
//
// A weight is one word, which halves what is read. The bits that a tensor core reads are its high
// part. The other 13 are its low part plus half of the high part's last place, so two instructions
// give the low part.
template <int Products>
struct Tf32 : TensorCores {
  using Rounded = Bfloat16;
  using Cancelling = Tf32<4>;
  static constexpr int kValues = kStrip, kStep = 8;
  static constexpr bool kHasSmallSum = true;
  static constexpr uint32_t kMask = 0xffffe000u, kHalfPlace = 0x1000u;

  // The word whose low part is zero.
  static __device__ __forceinline__ float middle(uint32_t word) {
    return __uint_as_float(keep_and_set<kMask, kHalfPlace>(word));
  }

  // Rounding may carry a NaN's bits into a zero, but the low part brings the NaN back.
  static __device__ __forceinline__ void put(float* strip, int row, int k, float value) {
    const uint32_t high = (__float_as_uint(value) + kHalfPlace) & kMask;
    strip[Index(k / 8) * 128 + owner_offset(row, k) + row / 8 * 2 + k % 8 / 4] =
        middle(high) + (value - __uint_as_float(high));
  }

  template <int Side, bool Long>
  static __device__ __forceinline__ void step(Results<float, Side>& sums,
                                              Results<float, Side>& small,
                                              const Weights (&weights)[Side / 16],
                                              const float* right) {
    // Rounding costs an instruction for each value. A small square saves it in long sums, where the
    // tensor core's own truncation is the larger error.
    constexpr uint32_t kRounding = Products == 3 && Side == 16 && Long ? 0 : kHalfPlace;
    uint32_t high[Side / 16][4], low[Side / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto row = load_row<Side>(right, threadIdx.x % 4 + 4 * half);
#pragma unroll
      for (int j = 0; j < Side / 8; ++j) {
        const uint32_t bits = (__float_as_uint(row[j]) + kRounding) & kMask;
        high[j / 2][2 * half + j % 2] = bits;
        low[j / 2][2 * half + j % 2] = __float_as_uint(row[j] - __uint_as_float(bits));
      }
    }
#pragma unroll
    for (int tile = 0; tile < Side / 8; ++tile) {
      uint32_t b_high[2], b_low[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t word = b_high[half] = weights[tile / 2][tile % 2 * 2 + half];
        b_low[half] = __float_as_uint(__uint_as_float(word) - middle(word));
      }
#pragma unroll
      for (int pair = 0; pair < Side / 16; ++pair) {
        add<mma_tf32, Side>(small, tile, pair, low[pair], b_high[0], b_high[1]);
        add<mma_tf32, Side>(sums, tile, pair, high[pair], b_high[0], b_high[1]);
        add<mma_tf32, Side>(small, tile, pair, high[pair], b_low[0], b_low[1]);
        if constexpr (Products == 4)
          add<mma_tf32, Side>(small, tile, pair, low[pair], b_low[0], b_low[1]);
      }
    }
  }
};

struct Tf32x3 : Tf32<3> {};

}  // namespace dcgp::cuda
