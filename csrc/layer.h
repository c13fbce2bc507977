// What the back ends share of the operator `layer`: a hidden layer, from its input to the next's.
// reference.hidden_layer is its specification. Beside the conditional's tensors it has
//
//   filter (R, C, h, w), or null   a linear mean of the padded patches; it has no gradient
//   noise (noises, R, Hc, Wc)      each serves draws * N / noises consecutive images of `out`
//   key (2), if noise is null      number cell * R + r of each image of `out`, from noise.h
//   running_mean, running_var (R)  normalise by these; null with `by_batch`, or for no normalising
//   out (draws * N, R, Hb, Wb)     the backward pass may read it
//   statistics (2, R)              with `by_batch`: the mean and the unbiased variance
//   level (N, Hc, Wc), or null     the mean of the cells' variance over the channels
//
// A cell is pool_h x pool_w patches, whose moments are averaged, and a block is max_h x max_w
// cells, whose largest draw is taken. Those at the far edges may be partial. Only `out` has an
// upstream gradient.
#pragma once

#include "noise.h"

namespace dcgp {

struct Pooling {
  Index cells_h, cells_w, blocks_h, blocks_w;

  DCGP_INLINE explicit Pooling(const Shape& s)
      : cells_h(ceil_div(s.out_h(), s.pool_h)),
        cells_w(ceil_div(s.out_w(), s.pool_w)),
        blocks_h(ceil_div(cells_h, s.max_h)),
        blocks_w(ceil_div(cells_w, s.max_w)) {}

  DCGP_INLINE Index cells() const { return cells_h * cells_w; }
  DCGP_INLINE Index blocks() const { return blocks_h * blocks_w; }
};

// A draw is mean + sqrt(var + kDrawFloor) * noise.
constexpr double kDrawFloor = 1e-10;

// As in max_pool2d, the first of equals wins, and so does a NaN. V may be a vector.
template <class V>
DCGP_INLINE auto beats(V value, V best) {
  return (value > best) | (value != value);
}

// Normalising takes the mean off, and multiplies by this.
template <class T>
DCGP_INLINE T normalising_scale(T var) {
  return 1 / root(var + T(1e-8));
}

// The gradient before normalising, given the means of dy and of dy * y. Those count as zero if the
// statistics were not the batch's own.
template <class V>
DCGP_INLINE V before_normalising(V dy, V y, V mean_dy, V mean_dy_y, V scale) {
  return (dy - mean_dy - y * mean_dy_y) * scale;
}

}  // namespace dcgp
