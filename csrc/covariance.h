// The covariance functions, for every back end. Each is one functor here, and one class with the
// same `name` in dcgp_cuda/kernels.py.
//
// With r = |a - b| / lengthscale, k(a, b) = variance * value, and the value is 1 at r = 0. The
// slope is -2 d value / d r^2, so that
//
//   dk/da = variance * slope * (b - a) / lengthscale^2
//   dk/dlengthscale = variance * slope * r^2 / lengthscale
//
// A functor takes t = kScale * r^2, which folds its constant into the division by the lengthscale.
// V is a float or a double on CUDA, and a `Lockstep` of vectors on the CPU. Both have +, -, * and /
// with each other and with constants, and the functions `decay` and `bounded_root`.
#pragma once

#include <math.h>

#include "params.h"

namespace dcgp {

constexpr double kLog2E = 1.44269504088896340736;

// No correlation is left at this t, even in double. Beyond it, infinity * 0 could give a NaN.
constexpr double kFarAway = 1e6;

// 2^t, for t <= 0.
DCGP_INLINE float decay(float t) { return exp2f(t); }
DCGP_INLINE double decay(double t) { return exp2(t); }

// The root of t, or of kFarAway if that is less. A NaN stays a NaN.
DCGP_INLINE float bounded_root(float t) { return sqrtf(t > float(kFarAway) ? float(kFarAway) : t); }
DCGP_INLINE double bounded_root(double t) { return sqrt(t > kFarAway ? kFarAway : t); }

template <class V>
struct Correlation {
  V value, slope;
};

// exp(-r^2 / 2)
struct Rbf {
  static constexpr const char* kName = "rbf";
  static constexpr double kScale = -0.5 * kLog2E;
  static constexpr bool kSlopeIsValue = true;  // which spares the CPU a matrix of slopes

  template <class V>
  DCGP_INLINE Correlation<V> operator()(V t) const {
    const V value = decay(t);
    return {value, value};
  }
};

// (1 + s) exp(-s), where s = sqrt(3) r
struct Matern32 {
  static constexpr const char* kName = "matern32";
  static constexpr double kScale = 3;
  static constexpr bool kSlopeIsValue = false;

  template <class V>
  DCGP_INLINE Correlation<V> operator()(V t) const {
    const V s = bounded_root(t), tail = decay(s * V(-kLog2E));
    return {(1 + s) * tail, 3 * tail};
  }
};

// (1 + s + s^2 / 3) exp(-s), where s = sqrt(5) r
struct Matern52 {
  static constexpr const char* kName = "matern52";
  static constexpr double kScale = 5;
  static constexpr bool kSlopeIsValue = false;

  template <class V>
  DCGP_INLINE Correlation<V> operator()(V t) const {
    const V s = bounded_root(t), tail = decay(s * V(-kLog2E));
    return {(1 + s + s * s * V(1.0 / 3)) * tail, (1 + s) * tail * V(5.0 / 3)};
  }
};

template <class... Functors>
struct FunctorList {};

// `Shape::kernel` is a place in this list. Exported graphs store it, so a new one goes last.
using Covariances = FunctorList<Rbf, Matern32, Matern52>;

#ifdef __CUDACC__
#pragma nv_exec_check_disable  // the body may be the host's or the device's
#endif
template <class Body, class First, class... Rest>
DCGP_INLINE void with_functor(int place, Body& body, FunctorList<First, Rest...>) {
  if constexpr (sizeof...(Rest) > 0) {
    if (place > 0) return with_functor(place - 1, body, FunctorList<Rest...>{});
  }
  body(First{});
}

// Calls body(functor) for a call's `kernel`. It belongs around a loop, and not inside one.
template <class Body>
DCGP_INLINE void with_covariance(int kernel, Body body) {
  with_functor(kernel, body, Covariances{});
}

// What multiplies a squared distance into a functor's t.
template <class Functor, class T>
DCGP_INLINE T distance_scale(Functor, T lengthscale) {
  return T(Functor::kScale) / (lengthscale * lengthscale);
}

}  // namespace dcgp
