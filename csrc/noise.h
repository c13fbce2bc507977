// Standard normal numbers that follow from a key and a place alone, on every back end.
//
// The bits are Threefry-2x32 with 13 rounds (Salmon et al., 2011), and Box and Muller's transform
// makes two numbers of them. Nothing here branches or calls a library, so a CPU's loop vectorises.
#pragma once

#include <math.h>

#include "params.h"

namespace dcgp {

DCGP_INLINE float root(float value) { return sqrtf(value); }
DCGP_INLINE double root(double value) { return sqrt(value); }

template <class T>
struct Normals {
  T first, second;
};

template <class T>
class Noise {
 public:
  Noise() = default;
  // The key is two reals in [0, 1), of which 24 bits each count.
  DCGP_INLINE explicit Noise(const T* key)
      : key_{uint32_t(Index(key[0] * kRange)), uint32_t(Index(key[1] * kRange))} {}

  // Numbers 2 * pair and 2 * pair + 1 of an image.
  DCGP_INLINE Normals<T> operator()(uint32_t pair, uint32_t image) const {
    scramble(pair, image);
    return turned(root(squared_radius(pair)), image);
  }

  // Its three steps. Each is a long chain, which a CPU overlaps only in a loop of its own.
  DCGP_INLINE void scramble(uint32_t& a, uint32_t& b) const {
    a += key_[0], b += key_[1];
    mix<0>(a, b);
  }
  static DCGP_INLINE T squared_radius(uint32_t a) { return -2 * log_of(int32_t(a >> 8) + 1); }
  static DCGP_INLINE Normals<T> turned(T radius, uint32_t b) {
    // The angle is within an eighth of a turn of zero, and two more bits reflect it.
    const T angle = T(int32_t(b) >> 8) * T(1.57079632679489661923 / kRange);
    const T square = angle * angle;
    const T x = series<0>(square), y = angle * series<1>(square);
    const T length = b & 2 ? -radius : radius;
    return {length * (b & 1 ? y : x), length * (b & 1 ? x : y)};
  }

 private:
  static constexpr int32_t kRange = 1 << 24;
  static constexpr bool kSingle = sizeof(T) == 4;

  template <int Round>
  DCGP_INLINE void mix(uint32_t& a, uint32_t& b) const {
    constexpr int kTurns[] = {13, 15, 26, 6, 17, 29, 16, 24}, kTurn = kTurns[Round % 8];
    a += b;
    b = (b << kTurn | b >> (32 - kTurn)) ^ a;
    if constexpr (Round % 4 == 3) {
      constexpr int kCount = Round / 4 + 1;
      const uint32_t words[] = {key_[0], key_[1], key_[0] ^ key_[1] ^ 0x1bd11bdau};
      a += words[kCount % 3], b += words[(kCount + 1) % 3] + kCount;
    }
    if constexpr (Round < 12) mix<Round + 1>(a, b);
  }

  static DCGP_INLINE T horner(T rest, T x, T coefficient) {
#ifdef __FMA__
    return kSingle ? __builtin_fmaf(rest, x, coefficient) : __builtin_fma(rest, x, coefficient);
#else
    return rest * x + coefficient;
#endif
  }

  // Taylor's series of cos(x) from Power 0, and of sin(x) / x from Power 1.
  template <int Power>
  static DCGP_INLINE T series(T square, double coefficient = 1) {
    if constexpr (Power >= (kSingle ? 8 : 16)) {
      return T(coefficient);
    } else {
      const double next = -coefficient / ((Power + 1) * (Power + 2));
      return horner(series<Power + 2>(square, next), square, T(coefficient));
    }
  }

  // 2 atanh(s) / s
  template <int Power = 1>
  static DCGP_INLINE T log_series(T square) {
    if constexpr (Power > (kSingle ? 7 : 19)) {
      return T(2.0 / Power);
    } else {
      return horner(log_series<Power + 2>(square), square, T(2.0 / Power));
    }
  }

  // log(count / kRange), through a mantissa between the roots of a half and of two.
  static DCGP_INLINE T log_of(int32_t count) {
    union {
      float real;
      int32_t bits;
    } mantissa{float(count)};
    const int32_t exponent = (mantissa.bits - 0x3f3504f3) >> 23;
    mantissa.bits -= exponent << 23;
    const T s = (T(mantissa.real) - 1) / (T(mantissa.real) + 1);
    return horner(log_series(s * s), s, T(exponent - 24) * T(0.693147180559945309417));
  }

  uint32_t key_[2];
};

}  // namespace dcgp
