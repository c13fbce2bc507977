// The forward kernel of rbf, sum, conditional and layer.
//
// A block owns a tile of patches and all M inducing patches, so k and a = W k stay on chip:
//   mean_r = q_mu_r . a
//   excess_r = sum_m (s_rm^2 - 1) a_m^2 for a diagonal S, and |S_r^T a|^2 - |a|^2 for a full one
//   var_r = max(variance + excess_r, 0)
// rbf and sum stop at k, so there several blocks can share a tile's inducing patches, and several
// warps the terms of a distance.
#pragma once

#include <cfloat>

#include "tiling.cuh"

namespace dcgp::cuda {

// Those that are not wanted are null.
template <class T>
struct ForwardResults {
  Panel<T> squared;  // from the chunk's first patch
  T* k;              // (N, M, Ho, Wo)
  T *mean, *var;     // (N, R, Ho, Wo)
  bool means_only;   // whether the variances may be left at zero
  bool filtered;     // whether the mean has a linear part
};

// |x|^2 + |z|^2 - 2 x.z, unless little but rounding is left of that. Then the differences are
// summed instead, so that equal patches are at a distance of exactly zero. A NaN stays a NaN.
template <class Policy, class T>
__device__ __forceinline__ T squared_distance(const Operands<Policy>& o, const T* patch, int i,
                                              T norm, T dot) {
  constexpr T kNoise = 32 * (sizeof(T) == 4 ? FLT_EPSILON : DBL_EPSILON);
  const T norms = norm + __ldg(o.z_norms + i);
  T squared = fma(dot, T(-2), norms);
  if (squared < kNoise * norms) {
    squared = 0;
#pragma unroll 1
    for (int d = 0; d < o.depth; ++d) {
      const T difference = patch[o.offsets[d]] - o.z[Index(i) * o.depth + d];
      squared = fma(difference, difference, squared);
    }
  }
  return squared;
}

template <class Policy, int Side, class T = typename Policy::Real>
__global__ void __launch_bounds__(kTileThreads, kResident<Policy, Side>)
    forward_kernel(Operands<Policy> o, Parameters<T> parameters, Tiling<T> tiling, Chunk chunk,
                   ForwardResults<T> results) {
  Tile<T> tile(tiling, chunk, o.positions);
  const int column = tile.column, width = tile.width, row0 = tile.part * tiling.part_rows;
  const T* patch = o.images + __ldg(o.origins + tile.patch);
  const Gathered<T> values{patch, o.offsets, 0, tiling.ahead};
  const Packed<Policy> inducing = o.inducing.plain.some_rows(row0, tiling.part_rows);
  const Panel<T> k = tile.take(padded(inducing.rows) << tiling.cuts);

  const auto unchanged = [](int, T value) { return value; };
  const T norm = tile.column_sum(multiply_gathered<Side>(k, inducing, tile, width, false, values,
                                                         true, unchanged, tiling.cuts));
#pragma unroll 1
  for (int share = padded(inducing.rows); share < k.rows; share += padded(inducing.rows))
    tile.for_rows(inducing.rows, [&](int i) { k.at(i, column) += k.at(share + i, column); });
  const T variance = parameters.variance(), lengthscale = parameters.lengthscale();
  const Panel<T> saved = results.squared.from(row0, tile.start);
  with_covariance(parameters.kernel, [&](auto functor) {
    const T scale = distance_scale(functor, lengthscale);
    tile.for_rows(inducing.rows, [&](int i) {
      const T squared = squared_distance(o, patch, row0 + i, norm, k.at(i, column));
      const T value = k.at(i, column) = variance * functor(squared * scale).value;
      if (!tile.inside) return;
      if (saved.data) saved.at(i, column) = squared;
      if (results.k) results.k[(tile.image * o.m + row0 + i) * o.positions + tile.pixel] = value;
    });
  });
  if (!o.outputs) return;

  const Panel<T> a = tile.take(o.m), mean = tile.take(o.outputs), excess = tile.take(o.outputs);
  const Panel<T> spare = k;
  __syncthreads();
  multiply<Side>(a, o.whitener.plain, k, width);
  __syncthreads();
  multiply<Side>(mean, o.q_mu.plain, a, width);
  if (!results.means_only) {
    tile.for_rows(a.rows, [&](int i) { spare.at(i, column) = a.at(i, column) * a.at(i, column); });
    __syncthreads();
    multiply<Side>(excess, o.weights.plain, spare, width);
  }
  if (results.filtered)
    multiply_gathered<Side>(mean, o.filter.plain, tile, width, true, values, false, unchanged);
  __syncthreads();
#pragma unroll 1
  for (int r = 0; o.full() && !results.means_only && r < o.outputs; ++r) {
    multiply<Side>(spare, o.factors.transposed.number(r), a, width);
    __syncthreads();
    T sum = 0;
    tile.for_rows(o.m, [&](int i) { sum = fma(spare.at(i, column), spare.at(i, column), sum); });
    sum = tile.column_sum(sum);
    if (r % tile.step == tile.first) excess.at(r, column) += sum;  // the thread that reads it below
  }
  tile.for_rows(tile.inside ? o.outputs : 0, [&](int r) {
    const Index at = (tile.image * o.outputs + r) * o.positions + tile.pixel;
    results.mean[at] = mean.at(r, column) + (results.filtered ? o.filter_offsets[r] : 0);
    results.var[at] = results.means_only ? 0 : clipped(variance + excess.at(r, column));
  });
}

template <class Policy, class T>
Tiling<T> forward_tiling(const Call<T>& call, const Operands<Policy>& o) {
  constexpr int kMaxRows = 128;  // that a block of rbf or sum takes
  const int m = padded(o.m), rows = o.outputs ? 2 * (m + padded(o.outputs)) : min(m, kMaxRows);
  Tiling<T> tiling(Policy{}, call.shape, rows, o.depth);
  tiling.part_rows = m;
  if (o.outputs) return tiling;
  tiling.split_rows(call.shape, o.m, kMaxRows);
  tiling.split_terms();
  return tiling;
}

template <class Policy, class T>
void forward_chunk(const Call<T>& call, const Operands<Policy>& o, const Tiling<T>& tiling,
                   Chunk chunk, ForwardResults<T> results) {
  results.filtered = call.value.filter;
  with_side<Policy>(tiling.side, [&](auto side) {
    launch_sized(call.stream, tiling.blocks(chunk), kTileThreads, tiling.shared_bytes(),
                 forward_kernel<Policy, decltype(side)::value>, o, Parameters<T>(call), tiling,
                 chunk, results);
  });
}

// The whole forward pass, for results that the kernel writes itself.
template <class Policy, class T>
void forward_pass(const Call<T>& call, const Operands<Policy>& o, ForwardResults<T> results) {
  prepare(call, o);
  Tiling<T> tiling = forward_tiling(call, o);
  for_each_chunk(call.shape, tiling.make_room(call, 0), [&](Chunk chunk) {
    results.squared = o.squared.from(0, chunk.first);
    forward_chunk(call, o, tiling, chunk, results);
  });
}

}  // namespace dcgp::cuda
