// The whole backward pass of rbf, sum, conditional and layer. A chunk of patches takes three
// launches: backward.cuh, patch_sums.cuh, and one that folds the patches' gradients into pixels
// and, after the last chunk, adds up the parameters'. Every wanted gradient is written in full.
//
//   dz_m = sum_p G_mp (x_p - z_m),   dW = tril(da k^T),   dq_mu = dmean a^T
//   ds_rm = 2 s_rm sum_p dvar_rp a_mp^2,  or  dS_r = 2 tril(B_r S_r) with B_r = a diag(dvar_r) a^T
#pragma once

#include "backward.cuh"
#include "forward.cuh"
#include "patch_sums.cuh"

namespace dcgp::cuda {

// Where the gradients of `Parameters` go.
template <class T>
struct ParameterGradients {
  T *lengthscale, *variance, *diagonal, *lower;

  explicit ParameterGradients(const Call<T>& call) {
    const Tensors<T>& grad = call.grad;
    const bool stored = Parameters<T>::are_stored(call);
    lengthscale = stored ? grad.log_lengthscale : grad.lengthscale;
    variance = stored ? grad.log_variance : grad.variance;
    diagonal = stored ? grad.log_q_diag : grad.q_diag;
    lower = stored ? grad.raw_q_lower : grad.q_lower;
  }
};

// Takes what the wanted gradients need from a Workspace, or counts it with an Arena.
template <class Policy, class T, class Source>
Slopes<Policy> take_slopes(Source& source, const Call<T>& call, const Operands<Policy>& o,
                           int capacity) {
  const Tensors<T>& grad = call.grad;
  const ParameterGradients<T> parameters(call);
  const bool by_s = parameters.diagonal || parameters.lower, by_full = by_s && o.full();
  auto packed = [&](bool wanted, int rows, bool rounded = false) {
    return take_packed<Policy>(source, call.shape, rows, capacity, Form::dense, rounded, wanted);
  };
  auto panel = [&](bool wanted, int rows) {
    const Index size = Index(padded(rows)) * capacity;
    return Panel<T>{wanted ? source.template take<T>(size) : nullptr, padded(rows)};
  };
  return {packed(grad.z, o.m, call.shape.rounded),
          packed(grad.whitener, o.m),
          packed(grad.q_mu, o.outputs),
          packed(by_s && !o.full(), o.outputs),
          packed(by_full, o.m),
          panel(grad.whitener, o.m),
          panel(grad.q_mu || by_s, o.m),
          panel(by_full, o.outputs),
          panel(grad.x, o.depth),
          source.template take<T>(capacity)};
}

enum { kByZ, kByWhitener, kByMean, kBySpread };

template <class Policy, class T>
PatchSums<Policy> plan_sums(const Call<T>& call, const Operands<Policy>& o,
                            const Slopes<Policy>& slopes, int capacity) {
  PatchSums<Policy> all{{}, slopes.scales, o.images, o.origins, o.offsets};
  all.sums[kByZ] = {slopes.g, Right::patches, {}, o.depth + 1, 1, false};
  all.sums[kByWhitener] = {slopes.da, Right::panel, slopes.k, o.m, 1, true};
  all.sums[kByMean] = {slopes.dmean, Right::panel, slopes.a, o.m, 1, false};
  all.sums[kBySpread] = {slopes.dvar, Right::squares, slopes.a, o.m, 1, false};
  if (o.full())
    all.sums[kBySpread] = {slopes.packed_a, Right::scaled, slopes.a, o.m, o.outputs, true};
  all.plan(call, capacity);
  return all;
}

// dS_r = 2 tril(B_r S_r), from the whole of the symmetric B_r.
template <class T>
void write_factor_gradients(const Call<T>& call, const T* b) {
  const Parameters<T> parameters(call);
  const ParameterGradients<T> out(call);
  const Divisor<Index> m(call.shape.m);
  for_each(call, call.shape.r * m * m, [=] __device__(Index at) {
    const Index line = at / m, r = line / m, i = line % m, j = at % m;
    if (j > i) return;
    const T diagonal = parameters.factor(r, j, j);
    const T below = sum_series(j + 1, m, 1, [&](Index l) {
      return b[line * m + l] * parameters.lower[parameters.lower_index(r, l, j)];
    });
    const T slope = 2 * (b[at] * diagonal + parameters.lower_scale() * below);
    if (j == i && out.diagonal) out.diagonal[line] = slope * parameters.slope(diagonal);
    if (j < i && out.lower)
      out.lower[parameters.lower_index(r, i, j)] = slope * parameters.lower_scale();
  });
}

template <class Policy, class T>
void finish_chunk(const Call<T>& call, const Operands<Policy>& o, const Slopes<Policy>& slopes,
                  const PatchSums<Policy>& all, Chunk chunk, Index tiles) {
  const Shape& s = call.shape;
  const Index m = o.m, depth = o.depth, positions = o.positions, splits = all.splits;
  const bool last = chunk.end() == s.patches(), full = o.full();
  const Parameters<T> parameters(call);
  const ParameterGradients<T> out(call);
  const Partials<T> by_z = all.sums[kByZ].partials, by_whitener = all.sums[kByWhitener].partials;
  const Partials<T> by_mean = all.sums[kByMean].partials, by_spread = all.sums[kBySpread].partials;
  const T *z = o.z, *g_sums = slopes.g_sums;
  const T *totals = slopes.totals, *scalars = slopes.scalars;
  const Divisor<Index> by_depth(depth), by_m(m);
  const Panel<T> pulls = slopes.pulls;
  T *dz = call.grad.z, *dwhitener = call.grad.whitener, *dq_mu = call.grad.q_mu, *dw = call.grad.w;
  const Index b_size = last && full ? by_spread.size() : 0;
  T* b = b_size ? call.workspace->template take<T>(b_size) : nullptr;

  run_jobs(
      call,
      sums(
          last ? 2 : 0, tiles,
          [=] __device__(Index i, Index tile) { return scalars[2 * tile + i]; },
          [=] __device__(Index i, T sum) {
            if (T* to = i ? out.variance : out.lengthscale)
              *to = sum * parameters.slope(i ? parameters.variance() : parameters.lengthscale());
          }),
      sums(
          last && dw ? positions : 0, s.n,
          [=] __device__(Index pixel, Index image) { return totals[image * positions + pixel]; },
          [=] __device__(Index pixel, T sum) { dw[pixel] = sum; }),
      sums(
          last && dz ? m * depth : 0, splits,
          [=] __device__(Index at, int split) {
            const Index i = at / by_depth;
            return by_z.at(split, at + i) - z[at] * by_z.at(split, (i + 1) * depth + i);
          },
          [=] __device__(Index at, T sum) { dz[at] = sum; }),
      sums(
          last ? by_whitener.size() : 0, splits,
          [=] __device__(Index at, int split) {
            return at % by_m > at / by_m ? T(0) : by_whitener.at(split, at);
          },
          [=] __device__(Index at, T sum) { dwhitener[at] = sum; }),
      sums(
          last ? by_mean.size() : 0, splits,
          [=] __device__(Index at, int split) { return by_mean.at(split, at); },
          [=] __device__(Index at, T sum) { dq_mu[at] = sum; }),
      sums(
          last ? by_spread.size() : 0, splits,
          [=] __device__(Index at, int split) {
            const Index above = full ? max(0, at % by_m - at / by_m % by_m) : 0;
            return by_spread.at(split, at + above * (m - 1));
          },
          [=] __device__(Index at, T sum) {
            if (full) {
              b[at] = sum;
            } else {
              const T deviation = parameters.positive(parameters.diagonal + at);
              out.diagonal[at] = 2 * deviation * sum * parameters.slope(deviation);
            }
          }),
      fold(s, chunk, o.images, call.grad.x,
           [=] __device__(int p, int d, T value) { return pulls.at(d, p) - g_sums[p] * value; }));
  if (b) write_factor_gradients(call, b);
}

// If the forward pass saved nothing, each chunk's distances are found again.
template <class Policy, class T>
void backward_pass(const Call<T>& call, const Operands<Policy>& o, Upstream<T> upstream) {
  const bool again = !o.squared.data;
  if (again) prepare(call, o);
  Workspace& workspace = *call.workspace;
  Tiling<T> tiling = backward_tiling(call, o), forward = forward_tiling(call, o);
  Arena counter;
  take_slopes(counter, call, o, kWidestTile);
  const Index values = counter.bytes / sizeof(T) / kWidestTile + again * padded(o.m);
  const Index capacity = tiling.make_room(call, values), tiles = tiling.tiles(call.shape.patches());
  if (again) forward.place_panels(workspace, capacity);
  const Panel<T> recomputed{again ? workspace.take<T>(padded(o.m) * capacity) : nullptr,
                            padded(o.m)};

  Slopes<Policy> slopes = take_slopes(workspace, call, o, capacity);
  slopes.totals = call.grad.w ? workspace.take<T>(call.shape.patches()) : nullptr;
  slopes.scalars = workspace.take<T>(2 * tiles);
  const PatchSums<Policy> all = plan_sums(call, o, slopes, capacity);
  for_each_chunk(call.shape, capacity, [&](Chunk chunk) {
    if (again) forward_chunk(call, o, forward, chunk, {recomputed});
    const Panel<T> distances = again ? recomputed : o.squared.from(0, chunk.first);
    backward_chunk(call, o, tiling, chunk, distances, upstream, slopes);
    add_patch_sums(call, all, chunk);
    finish_chunk(call, o, slopes, all, chunk, tiles);
  });
}

}  // namespace dcgp::cuda
