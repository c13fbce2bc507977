// What the back ends share of the operator `head`: the last layer's moments, from its parameters as
// it stores them. reference.output_layer is its specification. x is already padded.
//
//   k = sum(x, z, w),  a = W k,  t_r = S_r^T a,  w = raw_w / P
//   out_r = q_mu_r . a,  var_r = max(diag(x, w) - |a|^2, 0) + |t_r|^2
//
// `sum` and `diag` run as whole operators on joined copies of x and z. Given `locations`, those
// have two more channels that hold each pixel's row and column. So positions join the distance:
// r^2 = |difference of patches|^2 / lengthscale^2 + |difference of positions|^2 / p^2, where p is
// the position lengthscale.
#pragma once

#include "functions.h"

namespace dcgp {

// Deals aligned arrays out of one buffer. On a null buffer it only counts.
template <class T>
struct Carver {
  T* buffer;
  Index used = 0;

  DCGP_INLINE T* take(Index count) {
    T* const start = buffer && count ? buffer + used : nullptr;
    used += round_up(count, kSavedAlign);
    return start;
  }
};

DCGP_INLINE Shape joined_shape(Shape s) {
  s.channels += s.axes;
  s.r = s.lower = s.axes = 0;
  return s;
}

// The operands of `sum` or of `diag`, or their gradients.
template <class T>
struct Joined {
  T *x, *z, *w, *lengthscale, *variance;

  static DCGP_INLINE Joined carve(Carver<T>& from, const Shape& head, bool with_x, bool with_z) {
    const Shape s = joined_shape(head);
    return {from.take(with_x * s.n * s.pixels()), from.take(with_z * s.m * s.depth()),
            from.take(s.positions()), from.take(1), from.take(1)};
  }

  DCGP_INLINE Joined without_z() const { return {x, nullptr, w, lengthscale, variance}; }

  DCGP_INLINE Tensors<T> tensors(T* out) const {
    Tensors<T> t{};
    t.x = x, t.z = z, t.w = w, t.lengthscale = lengthscale, t.variance = variance, t.out = out;
    return t;
  }
};

// A call of `sum`, or of `diag` if there is no z. `out` is the result, or else its gradient.
template <class T>
DCGP_INLINE Call<T> inner_call(Call<T> call, Joined<T> value, Joined<T> grad, T* out, T* saved) {
  call.shape = joined_shape(call.shape);
  if (!value.z) call.shape.m = 0;
  call.value = value.tensors(call.backward ? nullptr : out);
  call.value.saved = saved;
  call.grad = grad.tensors(call.backward ? out : nullptr);
  return call;
}

// Room for the gradients that `sum` or `diag` gives. The positions' need those of x and z.
template <class T>
inline __attribute__((always_inline)) Joined<T> inner_gradients(const Call<T>& call, bool with_z) {
  const bool of_x = call.grad.x || call.shape.axes,
             of_z = with_z && (call.grad.z || call.shape.axes);
  Carver<T> counter{};
  Joined<T>::carve(counter, call.shape, of_x, of_z);
  Carver<T> room{call.workspace->template take<T>(counter.used)};
  return Joined<T>::carve(room, call.shape, of_x, of_z);
}

// The head's operands that are joined, or their gradients.
template <class T>
struct Unjoined {
  T *x, *z, *raw_w, *log_lengthscale, *log_variance, *locations, *log_position_lengthscale;

  static DCGP_INLINE Unjoined of(const Tensors<T>& t) {
    return {t.x,
            t.z,
            t.raw_w,
            t.log_lengthscale,
            t.log_variance,
            t.locations,
            t.log_position_lengthscale};
  }
};

template <class T>
struct Joining {
  Unjoined<T> value, grad;
  Index n, m, channels, axes, positions;
  Index plane, width, area, patch_w;  // of one channel of x, and of z
  T down, across;                     // what a pixel is worth, where the patches span -1 to 1

  static DCGP_INLINE Joining of(const Call<T>& call) {
    const Shape& s = call.shape;
    return {Unjoined<T>::of(call.value),
            Unjoined<T>::of(call.grad),
            s.n,
            s.m,
            s.channels,
            s.axes,
            s.positions(),
            s.height * s.width,
            s.width,
            s.patch_h * s.patch_w,
            s.patch_w,
            T(2) / (greater(s.out_h() - 1, 1) * s.stride_h),
            T(2) / (greater(s.out_w() - 1, 1) * s.stride_w)};
  }

  // With it, the position channels add |difference of positions|^2 / p^2 to r^2.
  DCGP_INLINE T scale() const {
    return axes ? math::exp(*value.log_lengthscale - *value.log_position_lengthscale) /
                      math::sqrt(T(area))
                : 0;
  }
  DCGP_INLINE T offset(Index axis, int pixel, int pitch) const {
    return axis ? pixel % pitch * across : pixel / pitch * down;
  }
  // A position channel's value, before the scale.
  DCGP_INLINE T x_place(Index axis, Index pixel) const { return offset(axis, pixel, width) - 1; }
  DCGP_INLINE T z_place(Index i, Index axis, Index pixel) const {
    return value.locations[2 * i + axis] + offset(axis, pixel, patch_w);
  }

  // Where the position channels of row i start, in a joined array with channels of this size.
  DCGP_INLINE Index places(Index i, Index size) const {
    return (i * (channels + axes) + channels) * size;
  }

  DCGP_INLINE void write_weight(const Joined<T>& joined, Index p) const {
    joined.w[p] = value.raw_w[p] / positions;
    if (p > 0) return;
    *joined.lengthscale = math::exp(*value.log_lengthscale);
    *joined.variance = math::exp(*value.log_variance);
  }

  // The rest take the gradients that `sum` and `diag` gave.
  DCGP_INLINE void write_weight_gradient(const Joined<T>& sum, const Joined<T>& diag,
                                         Index p) const {
    if (grad.raw_w) grad.raw_w[p] = (sum.w[p] + diag.w[p]) / positions;
  }
  DCGP_INLINE void write_location_gradient(const Joined<T>& sum, Index at, T scale) const {
    const T* const channel = sum.z + places(at / 2, area) + at % 2 * area;
    T total = 0;
    for (Index pixel = 0; pixel < area; ++pixel) total += channel[pixel];
    if (grad.locations) grad.locations[at] = total * scale;
  }
  // by_log_scale is the sum of value * gradient over the position channels of x and of z.
  DCGP_INLINE void write_scalar_gradients(const Joined<T>& joined, const Joined<T>& sum,
                                          const Joined<T>& diag, T by_log_scale) const {
    if (grad.log_lengthscale)
      *grad.log_lengthscale =
          (*sum.lengthscale + *diag.lengthscale) * *joined.lengthscale + by_log_scale;
    if (grad.log_variance) *grad.log_variance = (*sum.variance + *diag.variance) * *joined.variance;
    if (grad.log_position_lengthscale) *grad.log_position_lengthscale = -by_log_scale;
  }
};

}  // namespace dcgp
