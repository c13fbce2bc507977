// pooled_draw, for all back ends: the largest of mean + sqrt(var + 1e-10) * noise in each block of
// patch_h x patch_w values. A plane is one channel of one image in one draw.
#pragma once

#include <math.h>

#include "params.h"

namespace dcgp {

// Where in its plane each block's largest value lies. `saved` holds these, and not reals.
using Winner = int32_t;

template <class T>
struct Draw {
  Shape s;

  static DCGP_INLINE T deviation(T var) {
    if constexpr (sizeof(T) == 4) return sqrtf(var + T(1e-10));
    if constexpr (sizeof(T) == 8) return sqrt(var + T(1e-10));
  }
  static DCGP_INLINE T value(T mean, T var, T noise) { return mean + deviation(var) * noise; }
  static DCGP_INLINE T by_var(T var, T noise) { return T(0.5) * noise / deviation(var); }

  // As in max_pool2d, the first of equals wins, and so does a NaN.
  static DCGP_INLINE bool beats(T value, T best) { return (value > best) | (value != value); }

  DCGP_INLINE Index area() const { return s.patch_h * s.patch_w; }
  DCGP_INLINE Index pixels() const { return s.height * s.width; }
  DCGP_INLINE Index across() const { return ceil_div(s.width, s.patch_w); }
  DCGP_INLINE Index blocks() const { return ceil_div(s.height, s.patch_h) * across(); }

  // Where in a plane a block's k-th value lies. A partial block repeats its last row or column.
  DCGP_INLINE Winner member(Index block, Index k) const {
    return lesser(block / across() * s.patch_h + k / s.patch_w, s.height - 1) * s.width +
           lesser(block % across() * s.patch_w + k % s.patch_w, s.width - 1);
  }

  // Plane p of the result is drawn from plane p % moment_planes() of the moments.
  DCGP_INLINE Index planes() const { return s.draws * s.n * s.r; }
  DCGP_INLINE Index moment_planes() const { return s.copies * s.n * s.r; }
  DCGP_INLINE Index noise_plane(Index plane) const {
    return s.noises == s.n ? plane : plane / (s.n * s.r) * s.r + plane % s.r;
  }

  static DCGP_INLINE Index saved(const Shape& s) {
    const Draw draw{s};
    return draw.area() == 1 ? 0 : draw.planes() * draw.blocks();
  }
};

}  // namespace dcgp
