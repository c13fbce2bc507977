// The number type on which the CPU evaluates the functors of ../covariance.h.
#pragma once

#include "../covariance.h"
#include "vec.h"

namespace dcgp::DCGP_ISA {

// A few vectors that take each step together. One alone would be a long chain of dependent steps.
template <class T, int Count = 1>
struct Lockstep {
  Vec<T> vectors[Count];

  Lockstep() = default;
  // GCC would copy the whole array through memory, 16 bytes at a time.
  DCGP_INLINE Lockstep(const Lockstep& other) { *this = other; }
  DCGP_INLINE Lockstep& operator=(const Lockstep& other) {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) vectors[i] = other.vectors[i];
    return *this;
  }
  DCGP_INLINE Lockstep(double constant) {
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) vectors[i] = splat(T(constant));
  }

  DCGP_INLINE Vec<T>& operator[](int i) { return vectors[i]; }
  DCGP_INLINE Vec<T> operator[](int i) const { return vectors[i]; }

#define DCGP_ELEMENTWISE(op)                                                              \
  friend DCGP_INLINE Lockstep operator op(const Lockstep& a, const Lockstep& b) {         \
    Lockstep result;                                                                      \
    _Pragma("GCC unroll 8") for (int i = 0; i < Count; ++i) { result[i] = a[i] op b[i]; } \
    return result;                                                                        \
  }
  DCGP_ELEMENTWISE(+)
  DCGP_ELEMENTWISE(-)
  DCGP_ELEMENTWISE(*)
  DCGP_ELEMENTWISE(/)
#undef DCGP_ELEMENTWISE

  friend DCGP_INLINE Lockstep decay(Lockstep t) {
    exp2_negative<T>(t.vectors);
    return t;
  }

  friend DCGP_INLINE Lockstep bounded_root(Lockstep t) {
    const Vec<T> bound = splat(T(kFarAway));
#pragma GCC unroll 8
    for (int i = 0; i < Count; ++i) t[i] = square_root(t[i] > bound ? bound : t[i]);
    return t;
  }
};

// A functor's value and slope for one vector of t.
template <class T, class Functor>
DCGP_INLINE Correlation<Vec<T>> correlation_of(Functor functor, Vec<T> t) {
  Lockstep<T> one;
  one[0] = t;
  const Correlation<Lockstep<T>> result = functor(one);
  return {result.value[0], result.slope[0]};
}

// Whether a backward pass needs room for the slopes, beside the values.
inline bool has_own_slopes(const Shape& s) {
  bool own = false;
  with_covariance(s.kernel, [&](auto functor) { own = !functor.kSlopeIsValue; });
  return own;
}

}  // namespace dcgp::DCGP_ISA
