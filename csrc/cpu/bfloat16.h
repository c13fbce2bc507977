// Products of bfloat16 numbers. Two of them lie in each word, which travels as a float, so that
// one matrix product serves both kinds of number.
#pragma once

#include "vec.h"

namespace dcgp::DCGP_ISA {

struct RealDot {
  template <class V>
  static DCGP_INLINE V add(V a, V b, V c) {
    return multiply_add(a, b, c);
  }
};

// Whether this build has a product of pairs for T. Elsewhere, rounded values are multiplied as
// they are.
template <class T>
constexpr bool kHasPairs = kVectorBytes == 64 && sizeof(T) == 4;

template <class T>
bool multiplies_pairs(const Shape& s) {
#ifdef __AVX512F__
  return kHasPairs<T> && s.rounded && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

struct PairDot {
  template <class V>
  static DCGP_INLINE V add(V a, V b, V c) {
#ifdef __AVX512F__
    // Not the intrinsic, with which the whole file would need a processor that has it.
    asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
#endif
    return c;
  }
};

template <class T>
using PairDotOf = std::conditional_t<kHasPairs<T>, PairDot, RealDot>;

typedef uint32_t Words __attribute__((vector_size(kVectorBytes)));

// to_bfloat16 of each lane.
template <class V>
DCGP_INLINE V rounded(V values) {
  if constexpr (sizeof(values[0]) == 4) {
    const Words bits = Words(values);
    return values == values ? V((bits + 0x7fffu + (bits >> 16 & 1)) & 0xffff0000u) : values;
  } else {
    for (Index i = 0; i < kLanes<double>; ++i) values[i] = to_bfloat16(values[i]);
    return values;
  }
}

// One word of each two rounded values.
constexpr auto paired = [](auto first, auto second) {
  return decltype(first)(Words(first) >> 16 | (Words(second) & 0xffff0000u));
};

// Writes a vector of rounded values as half as many words, of neighbours.
template <class T>
DCGP_INLINE void store_neighbours(T* to, Vec<T> values) {
  typedef uint16_t Halves __attribute__((vector_size(kVectorBytes / 2)));
  const Halves halves = __builtin_convertvector(Words(values) >> 16, Halves);
  __builtin_memcpy(to, &halves, sizeof halves);
}

}  // namespace dcgp::DCGP_ISA
