// The arithmetic of mma.sync, in a model of Hopper's rounding.
#pragma once

#include "cuda_runtime.h"

namespace emulator {

constexpr int kRows = 16, kColumns = 8;

// The power of two that a number's exponent stands for.
inline double binade(float value) { return __uint_as_float(__float_as_uint(value) & 0x7f800000u); }

// c += a b for one row. Products are exact. Each of them, and c, is cut to 25 bits below the
// largest of their exponents, where a product's is the sum of its factors'. The sum is rounded
// towards zero.
template <int K>
void add_truncated(float (&c)[kColumns], const float (&a)[K], const float (&b)[K][kColumns]) {
#pragma omp simd
  for (int j = 0; j < kColumns; ++j) {
    double largest = std::max(binade(c[j]), 0x1p-300), exact = c[j];
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) {
      largest = std::max(largest, binade(a[k]) * binade(b[k][j]));
      exact += double(a[k]) * b[k][j];
    }
    const double scale = 0x1p25 / largest;
    double units = trunc(c[j] * scale);
#pragma GCC unroll 16
    for (int k = 0; k < K; ++k) units += trunc(double(a[k]) * b[k][j] * scale);
    const double sum = fabs(exact) < INFINITY ? units * (0x1p-25 * largest) : exact;
    const float nearest = sum;
    c[j] = __uint_as_float(__float_as_uint(nearest) - (fabs(double(nearest)) > fabs(sum)));
  }
}

// Number k of row or column `group` of an operand. Four lanes hold that line, each in two of its
// words, and a word is one TF32 number or two of bfloat16.
template <int K>
float unpacked(const Words* lanes, int group, int k, int first_word, int second_word) {
  const int place = k / (K / 8);
  const uint32_t word = lanes[4 * group + place % 4][place < 4 ? first_word : second_word];
  return __uint_as_float(K == 8 ? word & 0xffffe000u : word >> k % 2 * 16 << 16);
}

// Each lane has offered its four words of a, its two of b and its four of c.
template <int K>
void multiply_offers(float (&c)[kRows][kColumns], const Words* lanes) {
  float a[K], b[K][kColumns];
  for (int k = 0; k < K; ++k)
    for (int j = 0; j < kColumns; ++j) b[k][j] = unpacked<K>(lanes, j, k, 4, 5);
  for (int i = 0; i < kRows; ++i) {
    for (int k = 0; k < K; ++k) a[k] = unpacked<K>(lanes, i % 8, k, i / 8, i / 8 + 2);
    for (int t = 0; t < 4; ++t) std::memcpy(&c[i][2 * t], &lanes[i % 8 * 4 + t][6 + i / 8 * 2], 8);
    add_truncated(c[i], a, b);
  }
}

}  // namespace emulator
