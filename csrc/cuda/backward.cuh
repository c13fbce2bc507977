// The backward kernel of rbf, sum, conditional and layer: from the results' gradients to the
// patches', on chip. It starts from the saved distances, and makes k and a again.
//
//   da = q_mu^T dmean + 2 a (weights^T dvar) + 2 sum_r dvar_r S_r S_r^T a,   dk = W^T da
//   G = dk variance slope / lengthscale^2,   dx_p = sum_m G_mp (z_m - x_p)
//
// What the parameters' gradients need is left in the workspace, packed for patch_sums.cuh.
#pragma once

#include "tiling.cuh"

namespace dcgp::cuda {

template <class T>
struct Upstream {
  const T* k;                  // (N, M, Ho, Wo) for rbf; (N, M) for sum
  const T* w;                  // sum's
  const T *mean, *var, *clip;  // (N, R, Ho, Wo). `clip` is the forward pass's variance.
};

// What a chunk leaves for the later launches. Those that are not needed are null.
template <class Policy>
struct Slopes {
  using T = typename Policy::Real;
  Packed<Policy> g, da, dmean, dvar, packed_a;
  Panel<T> k, a, scales;  // `scales` is dvar
  Panel<T> pulls;         // sum_m G_mp z_m, and the linear mean's part
  T* g_sums;              // sum_m G_mp
  // These two are for the whole batch.
  T* totals;   // sum_m upstream k, of each patch
  T* scalars;  // the gradients of the lengthscale and the variance, from each tile
};

// Returns dk, and adds to this thread's part of the variance's gradient.
template <int Side, class Policy, class T>
__device__ __forceinline__ Panel<T> through_moments(const Operands<Policy>& o, Tile<T>& tile,
                                                    const Upstream<T>& upstream,
                                                    const Slopes<Policy>& slopes, Panel<T> k,
                                                    Panel<T> dmean, T& dvariance) {
  const int column = tile.column, width = tile.width, p = tile.start + column;
  const Panel<T> dvar = tile.take(o.outputs), a = tile.take(o.m), da = k, dk = a;
  tile.for_rows(dmean.rows, [&](int r) {
    const Index at = (tile.image * o.outputs + r) * o.positions + tile.pixel;
    const bool inside = tile.inside && r < o.outputs;
    const T by_mean = dmean.at(r, column) = inside ? upstream.mean[at] : 0;
    const T by_var = dvar.at(r, column) =
        inside ? through_clip(upstream.var[at], upstream.clip[at]) : 0;
    dvariance += by_var;
    if (slopes.dmean.data) slopes.dmean.put(r, p, by_mean);
    if (slopes.dvar.data) slopes.dvar.put(r, p, by_var);
    if (slopes.scales.data) slopes.scales.at(r, p) = by_var;
  });
  __syncthreads();
  multiply<Side>(a, o.whitener.plain, k, width);
  __syncthreads();
  multiply<Side>(da, o.weights.transposed, dvar, width);
  __syncthreads();
  tile.for_rows(a.rows, [&](int i) {
    const T value = a.at(i, column);
    da.at(i, column) *= 2 * value;
    if (slopes.a.data) slopes.a.at(i, p) = value;
    if (slopes.packed_a.data) slopes.packed_a.put(i, p, value);
  });
  __syncthreads();
  multiply<Side>(da, o.q_mu.transposed, dmean, width, true);
  if (o.full()) {
    const Panel<T> spread = tile.take(o.m);
#pragma unroll 1
    for (int r = 0; r < o.outputs; ++r) {
      __syncthreads();
      multiply<Side>(spread, o.factors.transposed.number(r), a, width);
      __syncthreads();
      const T factor = 2 * dvar.at(r, column);
      tile.for_rows(o.m, [&](int i) { spread.at(i, column) *= factor; });
      __syncthreads();
      multiply<Side>(da, o.factors.plain.number(r), spread, width, true);
    }
  }
  __syncthreads();
  if (slopes.da.data) tile.for_rows(da.rows, [&](int i) { slopes.da.put(i, p, da.at(i, column)); });
  multiply<Side>(dk, o.whitener.transposed, da, width);
  __syncthreads();
  return dk;
}

// Blocks that share a tile each find all of G, and take some of the patches' values.
template <class Policy, int Side, class T = typename Policy::Real>
__global__ void __launch_bounds__(kTileThreads, kResident<Policy, Side>)
    backward_kernel(Operands<Policy> o, Parameters<T> parameters, Tiling<T> tiling, Chunk chunk,
                    Panel<T> distances, Upstream<T> upstream, Slopes<Policy> slopes,
                    bool filtered) {
  Tile<T> tile(tiling, chunk, o.positions);
  const int column = tile.column, p = tile.start + column;
  const T lengthscale = parameters.lengthscale(), variance = parameters.variance();
  const Panel<T> dmean = tile.take(o.outputs);
  Panel<T> g = tile.take(o.m);
  T dvariance = 0;
  if (o.outputs) {
    with_covariance(parameters.kernel, [&](auto functor) {
      const T scale = distance_scale(functor, lengthscale);
      tile.for_rows(g.rows, [&](int i) {
        const T k =
            tile.inside && i < o.m ? variance * functor(distances.at(i, p) * scale).value : 0;
        g.at(i, column) = k;
        if (slopes.k.data) slopes.k.at(i, p) = k;
      });
    });
    g = through_moments<Side>(o, tile, upstream, slopes, g, dmean, dvariance);
  }

  const T weight = upstream.w ? upstream.w[tile.pixel] : 1;
  const T factor = weight * variance / (lengthscale * lengthscale);
  const Index dk_step = upstream.w ? 1 : o.positions;
  const Index dk_first = tile.image * o.m * dk_step + (upstream.w ? 0 : tile.pixel);
  const bool rounds = !std::is_same_v<Policy, typename Policy::Rounded> && o.inducing.plain.rounded;
  T total = 0, moment = 0, g_sum = 0;
  with_covariance(parameters.kernel, [&](auto functor) {
    const T scale = distance_scale(functor, lengthscale);
    tile.for_rows(g.rows, [&](int i) {
      T entry = 0;
      if (tile.inside && i < o.m) {
        const T squared = distances.at(i, p);
        const T dk = o.outputs ? g.at(i, column) : upstream.k[dk_first + i * dk_step];
        const Correlation<T> correlation = functor(squared * scale);
        const T term = dk * correlation.slope;
        total += dk * correlation.value;
        moment += term * squared;
        entry = rounds ? to_bfloat16(term * factor) : term * factor;
      }
      g_sum += g.at(i, column) = entry;
      if (slopes.g.data && tile.part == 0) slopes.g.put(i, p, entry);
    });
  });
  g_sum = tile.column_sum(g_sum);

  if (slopes.pulls.data) {
    const int d0 = tile.part * tiling.part_rows;
    const Panel<T> pulls = slopes.pulls.from(d0, tile.start);
    multiply<Side>(pulls, o.inducing.transposed.some_rows(d0, tiling.part_rows), g, tile.width);
    if (filtered) multiply<Side>(pulls, o.filter.transposed, dmean, tile.width, true);
    if (tile.part == 0 && tile.first == 0) slopes.g_sums[p] = g_sum;
  }
  if (tile.part) return;
  if (slopes.totals) {
    const T sum = tile.column_sum(total);
    if (tile.first == 0 && tile.inside) slopes.totals[tile.patch] = sum * variance;
  }
  const T by_lengthscale = sum_threads(moment * factor / lengthscale, kTileThreads);
  const T by_variance = sum_threads(dvariance + total * weight, kTileThreads);
  T* scalars = slopes.scalars + (chunk.first + tile.start) / tile.width * 2;
  if (threadIdx.x == 0) scalars[0] = by_lengthscale, scalars[1] = by_variance;
}

template <class Policy, class T>
Tiling<T> backward_tiling(const Call<T>& call, const Operands<Policy>& o) {
  const int panels = !o.outputs ? 1 : o.full() ? 3 : 2;
  Tiling<T> tiling(Policy{}, call.shape, panels * padded(o.m) + 2 * padded(o.outputs), 0);
  tiling.part_rows = padded(o.depth);
  if (!o.outputs && call.grad.x) tiling.split_rows(call.shape, o.depth, o.depth);
  return tiling;
}

template <class Policy, class T>
void backward_chunk(const Call<T>& call, const Operands<Policy>& o, const Tiling<T>& tiling,
                    Chunk chunk, Panel<T> distances, Upstream<T> upstream,
                    const Slopes<Policy>& slopes) {
  const bool filtered = call.value.filter && call.grad.x;
  with_side<Policy>(tiling.side, [&](auto side) {
    launch_sized(call.stream, tiling.blocks(chunk), kTileThreads, tiling.shared_bytes(),
                 backward_kernel<Policy, decltype(side)::value>, o, Parameters<T>(call), tiling,
                 chunk, distances, upstream, slopes, filtered);
  });
}

}  // namespace dcgp::cuda
