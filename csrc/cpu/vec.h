// The vector type that all CPU kernels are written over, for the instruction set being compiled.
#pragma once

#include <type_traits>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../params.h"

namespace dcgp::DCGP_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class T>
struct VectorTypes {
  using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  typedef T Real __attribute__((vector_size(kVectorBytes)));
  typedef Integer Bits __attribute__((vector_size(kVectorBytes)));
};

template <class T>
using Vec = typename VectorTypes<T>::Real;

template <class T>
using Bits = typename VectorTypes<T>::Bits;

template <class T>
constexpr Index kLanes = kVectorBytes / sizeof(T);

template <class T>
DCGP_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};
}

template <class T>
DCGP_INLINE Vec<T> load(const T* from) {
  Vec<T> vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class T>
DCGP_INLINE void store(T* to, Vec<T> vector) {
  typedef Vec<T> Unaligned __attribute__((aligned(sizeof(T))));
  *reinterpret_cast<Unaligned*>(to) = vector;
}

// The first `count` lanes, of at most kLanes. The others are zero, and their memory is not touched.
template <class T>
DCGP_INLINE Vec<T> load(const T* from, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps((1u << count) - 1, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd((1u << count) - 1, from);
#else
  if (count == kLanes<T>) return load(from);
#if defined(__AVX2__)
  const auto mask = __m256i(__v8si{0, 1, 2, 3, 4, 5, 6, 7} < int(count * sizeof(T) / 4));
  return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), mask));
#else
  Vec<T> vector{};
  for (Index i = 0; i < count; ++i) vector[i] = from[i];
  return vector;
#endif
#endif
}

template <class T>
DCGP_INLINE void store(T* to, Vec<T> vector, Index count) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, (1u << count) - 1, vector);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, (1u << count) - 1, vector);
#else
  // AVX2's masked store is very slow on some processors.
  if (count == kLanes<T>) return store(to, vector);
#pragma GCC unroll 8
  for (int i = 0; i < kLanes<T> - 1; ++i)
    if (i < count) to[i] = vector[i];
#endif
}

// to[i] = body(from[i]...) for i < count, a vector at a time, with no need of padding.
template <class T, class Body, class... From>
DCGP_INLINE void map(T* to, Index count, Body body, const From*... from) {
  Index i = 0;
  for (; i + kLanes<T> < count; i += kLanes<T>) store(to + i, body(load(from + i)...));
  store(to + i, body(load(from + i, count - i)...), count - i);
}

// a * b + c, rounded alike for scalars and vectors. The build turns the compiler's own contraction
// off, because a patch's norm must equal its dot product with itself, bit for bit.
template <class V>
DCGP_INLINE V multiply_add(V a, V b, V c) {
#if defined(__AVX2__) || defined(__aarch64__)
  if constexpr (std::is_same_v<V, float>) return __builtin_fmaf(a, b, c);
  if constexpr (std::is_same_v<V, double>) return __builtin_fma(a, b, c);
#if defined(__aarch64__)
  if constexpr (std::is_same_v<V, Vec<float>>) return vfmaq_f32(c, a, b);
  if constexpr (std::is_same_v<V, Vec<double>>) return vfmaq_f64(c, a, b);
#elif defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm512_fmadd_pd(a, b, c);
#else
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_fmadd_ps(a, b, c);
  if constexpr (std::is_same_v<V, Vec<double>>) return _mm256_fmadd_pd(a, b, c);
#endif
#else
  return a * b + c;
#endif
}

// A sum of products for each lane, kept in double.
template <class T>
class WideSum {
  static constexpr int kParts = sizeof(double) / sizeof(T);
  Vec<double> sums_[kParts] = {};

  template <int First, int... I>
  static DCGP_INLINE Vec<double> widen(Vec<T> values, std::integer_sequence<int, I...>) {
    return Vec<double>{values[First + I]...};
  }

 public:
  DCGP_INLINE void add(Vec<T> values, double weight) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes<double>>();
    sums_[0] = multiply_add(widen<0>(values, lanes), splat(weight), sums_[0]);
    if constexpr (kParts == 2)
      sums_[1] = multiply_add(widen<kLanes<double>>(values, lanes), splat(weight), sums_[1]);
  }
  double operator[](Index lane) const {
    return sums_[lane / kLanes<double>][lane % kLanes<double>];
  }
  double total() const {
    double sum = 0;
    for (Index lane = 0; lane < kLanes<T>; ++lane) sum += (*this)[lane];
    return sum;
  }
};

// A NaN stays a NaN.
template <class V>
DCGP_INLINE V at_least(V value, V floor) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_maskz_max_ps(0xffff, floor, value);
#elif defined(__AVX2__)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(floor, value);
#endif
  return value < floor ? floor : value;
}

template <class V>
DCGP_INLINE V square_root(V value) {
  constexpr bool kSingle = sizeof(value[0]) == 4;
#if defined(__AVX512F__)
  if constexpr (kSingle) return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
  if constexpr (kSingle) return _mm256_sqrt_ps(value);
#endif
  for (unsigned i = 0; i < sizeof value / sizeof value[0]; ++i)
    value[i] = kSingle ? __builtin_sqrtf(value[i]) : __builtin_sqrt(value[i]);
  return value;
}

template <class T, int Bytes = kVectorBytes, class V>
DCGP_INLINE T sum_lanes(V vector) {
  if constexpr (Bytes == 2 * sizeof(T)) {
    return vector[0] + vector[1];
  } else {
    typedef T Half __attribute__((vector_size(Bytes / 2)));
    Half halves[2];
    __builtin_memcpy(halves, &vector, Bytes);
    return sum_lanes<T, Bytes / 2>(halves[0] + halves[1]);
  }
}

// Taylor's series of 2^f from the given term on, by Horner's rule.
template <class T, int Degree, int Term = 0, int Count>
DCGP_INLINE void exp2_series(Vec<T> (&sums)[Count], const Vec<T> (&f)[Count],
                             double coefficient = 1) {
  if constexpr (Term < Degree)
    exp2_series<T, Degree, Term + 1>(sums, f, coefficient * 0.693147180559945309417 / (Term + 1));
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i) {
    const Vec<T> term = splat(T(coefficient));
    sums[i] = Term < Degree ? multiply_add(sums[i], f[i], term) : term;
  }
}

// 2^t for t <= 0, in place, to about one unit in the last place. It underflows to exactly zero.
// One vector is a long chain of steps, so several go in step.
template <class T, int Count>
DCGP_INLINE void exp2_negative(Vec<T> (&t)[Count]) {
  constexpr bool kSingle = sizeof(T) == 4;
  constexpr int kMantissa = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  // Adding this rounds to an integer, and leaves the biased exponent in the lowest bits.
  const Vec<T> shifter = splat(T(1.5 * double(1ll << kMantissa) + kBias));
  Vec<T> rounded[Count], f[Count];
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i) {
    t[i] = at_least(t[i], splat(T(-kBias)));
    rounded[i] = t[i] + shifter;
    f[i] = t[i] - (rounded[i] - shifter);
  }
  exp2_series<T, (kSingle ? 7 : 13)>(t, f);
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i) t[i] *= Vec<T>(Bits<T>(rounded[i]) << kMantissa);
}

template <class T>
DCGP_INLINE Vec<T> exp2_negative(Vec<T> t) {
  Vec<T> one[] = {t};
  exp2_negative<T>(one);
  return one[0];
}

// Interleaves the lanes of a and b, from lane First on.
template <class T, int First, int... I>
DCGP_INLINE Vec<T> zip(Vec<T> a, Vec<T> b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (First + I / 2 + I % 2 * kLanes<T>)...);
#else
  return __builtin_shuffle(a, b,
                           typename VectorTypes<T>::Bits{(First + I / 2 + I % 2 * kLanes<T>)...});
#endif
}

template <class T>
DCGP_INLINE void transpose_square(Vec<T> (&rows)[kLanes<T>]) {
  constexpr int kHalf = kLanes<T> / 2;
  constexpr auto lanes = std::make_integer_sequence<int, kLanes<T>>();
#pragma GCC unroll 4
  for (int span = 1; span <= kHalf; span *= 2) {
    Vec<T> next[kLanes<T>];
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = zip<T, 0>(rows[i], rows[i + kHalf], lanes);
      next[2 * i + 1] = zip<T, kHalf>(rows[i], rows[i + kHalf], lanes);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 2 * kHalf; ++i) rows[i] = next[i];
  }
}

}  // namespace dcgp::DCGP_ISA
