// k(Z, patches) for one chunk, and its backward pass: what rbf, sum and conditional share.
// Tiles and workspaces have a row for each inducing patch and a column for each patch.
#pragma once

#include "patches.cuh"
#include "tile.cuh"

namespace dcgp::cuda {

// How many patches a chunk holds, if each needs this many values of workspace.
template <class T>
Index chunk_capacity(const Call<T>& call, Index values) {
  constexpr Index kTableBytes = sizeof(Index) + sizeof(T);
  const Index tiles = call.chunk_bytes / (values * sizeof(T) + kTableBytes) / kTile;
  return lesser(greater(tiles, 1), ceil_div(call.shape.patches(), kTile)) * kTile;
}

// Small enough to pass to a kernel by value.
template <class Policy>
struct Covariance {
  using T = typename Policy::Real;
  const T *x, *z, *lengthscale, *variance;
  Index m, depth, capacity;
  Index *origins, *offsets;
  T *x_norms, *z_norms;
  Chunk chunk;

  Covariance(const Call<T>& call, Index capacity)
      : x(call.value.x),
        z(call.value.z),
        lengthscale(call.value.lengthscale),
        variance(call.value.variance),
        m(call.shape.m),
        depth(call.shape.depth()),
        capacity(capacity),
        origins(call.workspace->template take<Index>(capacity)),
        offsets(call.workspace->template take<Index>(depth)),
        x_norms(call.workspace->template take<T>(capacity)),
        z_norms(call.workspace->template take<T>(m)),
        chunk{0, 0} {}

  DCGP_INLINE Dense<T, true> inducing() const { return {z, depth, m}; }
  DCGP_INLINE Gathered<T, false> patches() const { return {x, origins, offsets, chunk.count}; }
  Grid grid() const { return {m, chunk.count}; }

  // Moves on to the next chunk, if there is one.
  bool advance(const Call<T>& call) {
    chunk.first += chunk.count;
    chunk.count = lesser(capacity, call.shape.patches() - chunk.first);
    if (chunk.count == 0) return false;
    index_patches(call.stream, call.shape, chunk, origins, offsets);
    if (chunk.first == 0) find_norms(call.stream, inducing(), z_norms);
    find_norms(call.stream, patches(), x_norms);
    return true;
  }

  // Norms come from the same product as the dot products, and so carry the same roundings: the
  // distance between two equal patches is exactly zero under either policy.
  template <class Operand>
  void find_norms(void* stream, Operand operand, T* norms) const {
    const Index k_end = depth;
    for_each_tile<Policy>(stream, {operand.rows, 1}, [=] __device__(Block block) {
      block.column0 = block.row0;
      const auto& result = multiply<Policy>(block, operand, operand, 0, k_end);
      const int i = threadIdx.x;
      if (i < block.rows) norms[block.row0 + i] = result.values[i][i];
    });
  }

  // Calls body(row, column, squared distance, k / variance) on this thread's share of a tile.
  template <class Body>
  __device__ __forceinline__ void for_each(const Block& block, Body body) const {
    const auto& dots = multiply<Policy>(block, inducing(), patches(), 0, depth);
    const T scale = exponent_scale(*lengthscale);
    block.for_each([&](int i, int j) {
      const T norms = __ldg(z_norms + block.row0 + i) + __ldg(x_norms + block.column0 + j);
      const T difference = fma(dots.values[i][j], T(-2), norms);
      const T squared = difference < 0 ? 0 : difference;  // a NaN stays a NaN
      body(i, j, squared, exp2(squared * scale));
    });
  }

  // Writes k through a view of the chunk: view(p) is a patch's first value, `step` from the next.
  template <class View>
  void write(void* stream, View view) const {
    const Covariance self = *this;
    for_each_tile<Policy>(stream, grid(), [=] __device__(Block block) {
      T* column = view(block.column0 + block.column()) + block.row0 * view.step;
      const T variance = *self.variance;
      self.for_each(block, [&](int i, int, T, T k) { column[i * view.step] = variance * k; });
    });
  }
};

// A chunk's columns in a workspace of shape (rows, step).
template <class T>
struct Columns {
  T* data;
  Index step;

  DCGP_INLINE T* operator()(Index p) const { return data + p; }
  DCGP_INLINE T& at(Index row, Index p) const { return data[row * step + p]; }
  DCGP_INLINE Dense<T, true> summed_over_patches(Index rows) const { return {data, step, rows}; }
  DCGP_INLINE Dense<T, false> summed_over_rows(Index count) const { return {data, step, count}; }
};

template <class T>
Columns<T> take_columns(const Call<T>& call, Index rows, Index capacity) {
  return {call.workspace->template take<T>(rows * capacity), capacity};
}

// A chunk's columns in an array of shape (N, channels, step).
template <class T>
struct Planes {
  T* data;
  Index channels, step, first;

  DCGP_INLINE T* operator()(Index p) const {
    return data + (first + p) / step * channels * step + (first + p) % step;
  }
};

// With G = dk * k / lengthscale^2:
//   dz_m = sum_p G_mp (x_p - z_m),  dx_p = sum_m G_mp (z_m - x_p),
//   dlengthscale = sum G |x_p - z_m|^2 / lengthscale,  dvariance = sum dk * k / variance.
template <class Policy>
struct CovarianceGradient {
  using T = typename Policy::Real;
  static constexpr int kWarps = kThreads / kWarp;
  Columns<T> g, pulls;
  Columns<T> totals;  // sum of upstream * k, for each half of each tile of rows
  T* scalars;         // for the lengthscale and the variance, from each warp
  PatchSum<Policy> dz;

  static Index total_rows(const Shape& s) { return 2 * ceil_div(s.m, kTile); }
  static Index values_per_patch(const Call<T>& call) {
    return call.shape.m + total_rows(call.shape) + (call.grad.x ? call.shape.depth() : 0);
  }

  CovarianceGradient(const Call<T>& call, Index capacity)
      : g(take_columns(call, call.shape.m, capacity)),
        pulls(take_columns(call, call.grad.x ? call.shape.depth() : 0, capacity)),
        totals(take_columns(call, total_rows(call.shape), capacity)),
        scalars(
            call.workspace->template take<T>(2 * kWarps * Grid{call.shape.m, capacity}.blocks())),
        dz(*call.workspace, call.grad.z, call.shape.m, call.shape.depth(), capacity) {}

  // Adds a chunk for which dk = upstream, times w at the patch's position if there is a w.
  // `upstream` may be g itself. Leaves k in `values` unless that is null.
  template <class View>
  void add_chunk(const Call<T>& call, const Covariance<Policy>& covariance, View upstream,
                 Columns<T> values = {}) const {
    const CovarianceGradient self = *this;
    const T* w = call.value.w;
    const Index positions = call.shape.positions();
    for_each_tile<Policy>(call.stream, covariance.grid(), [=] __device__(Block block) {
      const Index p = block.column0 + block.column();
      const T lengthscale = *covariance.lengthscale, variance = *covariance.variance;
      const T weight = w ? w[(covariance.chunk.first + p) % positions] : 1;
      const T factor = weight * variance / (lengthscale * lengthscale);
      const T* dk = upstream(p) + block.row0 * upstream.step;
      T sum = 0, moment = 0;
      covariance.for_each(block, [&](int i, int, T squared, T k) {
        const T term = dk[i * upstream.step] * k;
        sum += term;
        moment += term * squared;
        self.g.at(block.row0 + i, p) = term * factor;
        if (values.data) values.at(block.row0 + i, p) = variance * k;
      });
      self.totals.at(block.row0 / kTile * 2 + block.half(), p) = sum * variance;
      moment = sum_lanes(moment * factor / lengthscale);
      sum = sum_lanes(sum * weight);
      T* out = self.scalars + 2 * (Index(blockIdx.x) * kWarps + threadIdx.x / kWarp);
      if (threadIdx.x % kWarp == 0) out[0] = moment, out[1] = sum;
    });

    const Index warps = kWarps * covariance.grid().blocks();
    add_sums(call.stream, call.grad.lengthscale, 1, warps,
             [=] __device__(Index, Index warp) { return self.scalars[2 * warp]; });
    add_sums(call.stream, call.grad.variance, 1, warps,
             [=] __device__(Index, Index warp) { return self.scalars[2 * warp + 1]; });
    if (call.grad.z) {
      const Gathered<T, true> x{covariance.x, covariance.origins, covariance.offsets,
                                covariance.depth};
      dz.template add<true>(call.stream, call.grad.z, g.summed_over_patches(covariance.m), x,
                            covariance.chunk.count, covariance.z);
    }
    if (call.grad.x) pull_patches(call, covariance);
  }

  void pull_patches(const Call<T>& call, const Covariance<Policy>& covariance) const {
    const Index count = covariance.chunk.count, depth = covariance.depth;
    const Dense<T, false> slopes = g.summed_over_rows(count), z{covariance.z, depth, depth};
    const Columns<T> out = pulls;
    for_each_tile<Policy>(call.stream, {count, depth}, [=] __device__(Block block) {
      const auto& result = multiply<Policy, true>(block, slopes, z, 0, covariance.m);
      const Block flipped{block.column0, block.row0, 0, block.columns, block.rows};
      flipped.for_each([&](int j, int i) {
        const Index p = block.row0 + i, d = block.column0 + j;
        const T own = covariance.x[covariance.origins[p] + covariance.offsets[d]];
        out.at(d, p) = result.values[i][j] - result.left_sums[i] * own;
      });
    });
    fold(call.stream, call.shape, covariance.chunk, pulls.data, pulls.step, 1, call.grad.x);
  }
};

}  // namespace dcgp::cuda
