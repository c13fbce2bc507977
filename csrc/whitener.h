// What the back ends share of the operator `whitener`: W = L^-1, where L L^T = K + jitter I, for
// each of the calls that go together. All of its arithmetic is in double.
//
// K_ij = variance * value(|u_i - u_j|^2), with the value and the slope of covariance.h. u_i is
// z_i / lengthscale, followed by locations_i / position lengthscale if there are any. The
// lengthscale and the variance come as they are or as logarithms, and are 1 if both are null.
// Without `jitter`, it is kRelativeJitter * variance. A pivot that is not positive gives NaN.
//
// With G = dK * variance * slope off the diagonal, du_i = 2 sum_j G_ij (u_j - u_i).
#pragma once

#include "functions.h"

namespace dcgp {

constexpr double kRelativeJitter = 1e-4;

// Sums over the backward pass, from which the scalars' gradients follow.
enum PriorSum {
  kTrace,        // of dK
  kOffDiagonal,  // dK * K
  kPatchMoment,  // u . du over the patches' columns
  kPlaceMoment,  // the same over the locations'
  kPriorSums
};

template <class T>
struct Prior {
  struct Pointers {
    T *z, *locations, *lengthscale, *log_lengthscale, *variance, *log_variance,
        *log_position_lengthscale, *out;
    double* jitter;
  } value, grad;
  int m, depth, kernel;
  bool rounded;

  static DCGP_INLINE Pointers pointers(const Tensors<T>& t) {
    return {t.z,
            t.locations,
            t.lengthscale,
            t.log_lengthscale,
            t.variance,
            t.log_variance,
            t.log_position_lengthscale,
            t.out,
            t.jitter};
  }
  static DCGP_INLINE Prior of(const Call<T>& call) {
    const Shape& s = call.shape;
    return {pointers(call.value), pointers(call.grad), int(s.m),
            int(s.depth()),       int(s.kernel),       s.rounded != 0};
  }
  static DCGP_INLINE double either(const T* plain, const T* logarithm) {
    return plain ? *plain : logarithm ? math::exp(double(*logarithm)) : 1;
  }

  DCGP_INLINE double lengthscale() const {
    return either(value.lengthscale, value.log_lengthscale);
  }
  DCGP_INLINE double position_lengthscale() const {
    return either(nullptr, value.log_position_lengthscale);
  }
  DCGP_INLINE double variance() const { return either(value.variance, value.log_variance); }
  DCGP_INLINE double jitter() const {
    return value.jitter ? *value.jitter : kRelativeJitter * variance();
  }

  DCGP_INLINE int columns() const { return depth + (value.locations ? 2 : 0); }
  DCGP_INLINE double pixel(Index at) const {
    return rounded ? to_bfloat16(value.z[at]) : value.z[at];
  }

  DCGP_INLINE void write_scalar_gradients(const double (&sums)[kPriorSums]) const {
    const double on_diagonal = value.jitter ? 1 : 1 + kRelativeJitter;
    const double by_log_variance = sums[kOffDiagonal] + sums[kTrace] * on_diagonal * variance();
    if (grad.jitter) *grad.jitter = sums[kTrace];
    if (grad.log_variance) *grad.log_variance = by_log_variance;
    if (grad.variance) *grad.variance = by_log_variance / variance();
    if (grad.log_lengthscale) *grad.log_lengthscale = -sums[kPatchMoment];
    if (grad.lengthscale) *grad.lengthscale = -sums[kPatchMoment] / lengthscale();
    if (grad.log_position_lengthscale) *grad.log_position_lengthscale = -sums[kPlaceMoment];
  }
};

}  // namespace dcgp
