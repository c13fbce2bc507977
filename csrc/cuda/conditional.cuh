// patch_conditional, a chunk of patches at a time. With W the whitener and a = W k:
//   out_r = q_mu_r . a
//   excess_r = sum_m (s_rm^2 - 1) a_m^2 for a diagonal S, and |S_r^T a|^2 - |a|^2 for a full one
//   var_r = max(variance + excess_r, 0)
// The forward pass saves a. The backward pass computes k again. Products with W and S stop at the
// tile that holds the diagonal.
#pragma once

#include "covariance.cuh"

namespace dcgp::cuda {

// `saved` is a, with a column for each patch.
inline Index conditional_saved(const Shape& s) {
  return round_up(s.m, kSavedAlign) * round_up(s.patches(), kSavedAlign);
}

template <class T>
Columns<T> saved_columns(const Call<T>& call, Chunk chunk) {
  return {call.value.saved + chunk.first, round_up(call.shape.patches(), kSavedAlign)};
}

// (R, M): what multiplies a_m^2 in excess_r.
template <class T>
T* square_weights(const Call<T>& call) {
  const Index count = call.shape.r * call.shape.m;
  T* weights = call.workspace->template take<T>(count);
  const T *s = call.value.q_diag, *full = call.value.q_lower;
  for_each(call.stream, count,
           [=] __device__(Index i) { weights[i] = full ? -1 : (s[i] - 1) * (s[i] + 1); });
  return weights;
}

// All S_r side by side in one matrix of M rows: S_r[i][j] is in column r * r_step + j * j_step.
template <class T>
struct Factors {
  T* data;
  Index pitch, r_step, j_step;

  DCGP_INLINE T& at(Index r, Index i, Index j) const {
    return data[i * pitch + r * r_step + j * j_step];
  }
};

template <class T>
Factors<T> unpack_factors(const Call<T>& call, Index r_step, Index j_step) {
  if (!call.value.q_lower) return {};
  const Index m = call.shape.m, pitch = call.shape.r * round_up(m, 4);
  const Factors<T> factors{call.workspace->template take<T>(m * pitch), pitch, r_step, j_step};
  const T *diag = call.value.q_diag, *lower = call.value.q_lower;
  for_each(call.stream, call.shape.r * m * m, [=] __device__(Index at) {
    const Index r = at / m / m, i = at / m % m, j = at % m;
    factors.at(r, i, j) =
        j < i ? lower[r * triangle(m) + triangle(i) + j] : (j == i ? diag[r * m + i] : 0);
  });
  return factors;
}

template <class Policy, class T>
void conditional_forward(const Call<T>& call) {
  const Index m = call.shape.m, outputs = call.shape.r, tiles = ceil_div(m, kTile);
  const bool full = call.value.q_lower, needs_a = full && !call.value.saved;
  const Index capacity = chunk_capacity(call, (needs_a ? 2 : 1) * m + 2 * tiles * outputs);
  const Columns<T> k = take_columns(call, m, capacity);
  const Columns<T> unsaved = needs_a ? take_columns(call, m, capacity) : Columns<T>{};
  // What each tile of rows adds to each output.
  const Columns<T> means = take_columns(call, tiles * outputs, capacity);
  const Columns<T> excesses = take_columns(call, tiles * outputs, capacity);
  const T *q_mu = call.value.q_mu, *weights = square_weights(call);
  const Dense<T, true> whitener{call.value.whitener, m, m};
  const Factors<T> factors = unpack_factors(call, round_up(m, 4), 1);

  Covariance<Policy> covariance(call, capacity);
  while (covariance.advance(call)) {
    const Chunk chunk = covariance.chunk;
    const Columns<T> a = call.value.saved ? saved_columns(call, chunk) : unsaved;
    covariance.write(call.stream, k);

    for_each_tile<Policy>(call.stream, covariance.grid(), [=] __device__(Block block) {
      const auto& result = multiply<Policy>(block, whitener, k.summed_over_rows(chunk.count), 0,
                                            block.row0 + block.rows);
      const Index p = block.column0 + block.column();
      if (a.data)
        block.for_each([&](int i, int j) { a.at(block.row0 + i, p) = result.values[i][j]; });
      for (Index r = block.half(); r < outputs; r += 2) {
        T mean = 0, excess = 0;
#pragma unroll 8
        for (int i = 0; i < block.rows; ++i) {
          const T value = result.values[i][block.column()];
          mean += __ldg(q_mu + r * m + block.row0 + i) * value;
          excess += __ldg(weights + r * m + block.row0 + i) * (value * value);
        }
        means.at(block.row0 / kTile * outputs + r, p) = mean;
        excesses.at(block.row0 / kTile * outputs + r, p) = excess;
      }
    });

    if (full) {
      for_each_tile<Policy>(call.stream, {m, chunk.count, outputs}, [=] __device__(Block block) {
        const Dense<T, false> factor{&factors.at(block.layer, 0, 0), factors.pitch, m};
        const auto& t =
            multiply<Policy>(block, factor, a.summed_over_rows(chunk.count), block.row0, m);
        const int j = threadIdx.x;
        if (j >= block.columns) return;
        T sum = 0;
#pragma unroll 8
        for (int i = 0; i < kTile; ++i) sum += t.values[i][j] * t.values[i][j];
        excesses.at(block.row0 / kTile * outputs + block.layer, block.column0 + j) += sum;
      });
    }

    const Planes<T> mean{call.value.out, outputs, call.shape.positions(), chunk.first};
    const Planes<T> var{call.value.var, outputs, mean.step, chunk.first};
    const T* variance = call.value.variance;
    for_each(call.stream, outputs * chunk.count, [=] __device__(Index at) {
      const Index r = at / chunk.count, p = at % chunk.count;
      T mean_sum = 0, excess_sum = 0;
      for (Index row = r; row < tiles * outputs; row += outputs) {
        mean_sum += means.at(row, p);
        excess_sum += excesses.at(row, p);
      }
      mean(p)[r * mean.step] = mean_sum;
      var(p)[r * mean.step] = clipped(*variance + excess_sum);
    });
  }
}

// The backward pass of |S_r^T a|^2. With t_r = 2 dexcess_r S_r^T a: da += sum_r S_r t_r, and
// dS_r += a t_r^T. The factors are interleaved, column j of S_r at j * R + r, so that each of the
// three is one product with one triangle.
template <class Policy>
struct SpreadGradient {
  using T = typename Policy::Real;
  Index m, outputs;
  Factors<T> factors;
  Columns<T> t;

  SpreadGradient(const Call<T>& call, Index capacity)
      : m(call.shape.m),
        outputs(call.shape.r),
        factors(unpack_factors(call, 1, outputs)),
        t(take_columns(call, factors.data ? m * outputs : 0, capacity)) {}

  void add_chunk(const Call<T>& call, Index count, Columns<T> a, Columns<T> dexcess,
                 Columns<T> da) const {
    const SpreadGradient self = *this;
    const Index width = m * outputs;
    const Dense<T, false> columns{factors.data, factors.pitch, width};
    for_each_tile<Policy>(call.stream, {width, count}, [=] __device__(Block block) {
      const auto& result = multiply<Policy>(block, columns, a.summed_over_rows(count),
                                            block.row0 / self.outputs / kSlab * kSlab, self.m);
      const int first_r = block.row0 % self.outputs;
      block.for_each([&](int i, int j) {
        const Index p = block.column0 + j, r = (first_r + i) % int(self.outputs);
        self.t.at(block.row0 + i, p) = 2 * dexcess.at(r, p) * result.values[i][j];
      });
    });

    const Dense<T, true> rows{factors.data, factors.pitch, m};
    for_each_tile<Policy>(call.stream, {m, count}, [=] __device__(Block block) {
      const auto& result = multiply<Policy>(block, rows, self.t.summed_over_rows(count), 0,
                                            (block.row0 + block.rows) * self.outputs);
      block.for_each(
          [&](int i, int j) { da.at(block.row0 + i, block.column0 + j) += result.values[i][j]; });
    });

    T *d_diag = call.grad.q_diag, *d_lower = call.grad.q_lower;
    if (!d_diag && !d_lower) return;
    for_each_tile<Policy>(call.stream, {m, width}, [=] __device__(Block block) {
      if (block.column0 >= (block.row0 + block.rows) * self.outputs) return;
      const auto& result = multiply<Policy>(block, a.summed_over_patches(self.m),
                                            self.t.summed_over_patches(width), 0, count);
      const Index j = (block.column0 + block.column()) / self.outputs;
      const Index r = (block.column0 + block.column()) % self.outputs;
      block.for_each([&](int row, int column) {
        const Index i = block.row0 + row;
        const T value = result.values[row][column];
        if (j < i && d_lower) d_lower[r * triangle(self.m) + triangle(i) + j] += value;
        if (j == i && d_diag) d_diag[r * self.m + i] += value;
      });
    });
  }
};

template <class Policy, class T>
void conditional_backward(const Call<T>& call) {
  constexpr Index kChunkShare = 4;  // more workspaces need more room, to keep the card full
  const Index m = call.shape.m, outputs = call.shape.r;
  const Tensors<T>& grad = call.grad;
  const bool full = call.value.q_lower, wants_weights = grad.q_diag && !full;
  const bool through_k = grad.x || grad.z || grad.lengthscale || grad.variance || grad.whitener;
  const Index values = CovarianceGradient<Policy>::values_per_patch(call) + 2 * (m + outputs) +
                       (full ? outputs * m : 0);
  const Index capacity = chunk_capacity(call, ceil_div(values, kChunkShare));

  Workspace& workspace = *call.workspace;
  const Columns<T> dmean = take_columns(call, outputs, capacity);
  const Columns<T> dexcess = take_columns(call, outputs, capacity);
  const Columns<T> da = take_columns(call, m, capacity);
  const Columns<T> scratch = take_columns(call, m, capacity);  // a^2, and later k
  const Dense<T, false> q_mu{call.value.q_mu, m, m}, weights{square_weights(call), m, m};
  const Dense<T, false> whitener{call.value.whitener, m, m};
  const PatchSum<Policy> moment_sum(workspace, grad.q_mu || wants_weights, outputs, m, capacity);
  const PatchSum<Policy> whitener_sum(workspace, grad.whitener, m, m, capacity, true);
  const SpreadGradient<Policy> spread(call, capacity);
  const CovarianceGradient<Policy> kernel(call, capacity);
  const Columns<T> dk = kernel.g;
  double* dvariances = workspace.take<double>(outputs);  // what each output adds directly
  if (grad.variance) for_each(call.stream, outputs, [=] __device__(Index r) { dvariances[r] = 0; });

  Covariance<Policy> covariance(call, capacity);
  while (covariance.advance(call)) {
    const Chunk chunk = covariance.chunk;
    const Index count = chunk.count;
    const Columns<T> a = saved_columns(call, chunk);
    const Planes<T> mean{grad.out, outputs, call.shape.positions(), chunk.first};
    const Planes<T> dvar{grad.var, outputs, mean.step, chunk.first};
    const Planes<T> var{call.value.var, outputs, mean.step, chunk.first};
    for_each(call.stream, outputs * count, [=] __device__(Index at) {
      const Index r = at / count, p = at % count;
      dmean.at(r, p) = mean(p)[r * mean.step];
      dexcess.at(r, p) = through_clip(dvar(p)[r * mean.step], var(p)[r * mean.step]);
    });
    if (grad.variance) {
      add_sums(call.stream, dvariances, outputs, count,
               [=] __device__(Index r, Index p) { return dexcess.at(r, p); });
    }

    for_each_tile<Policy>(call.stream, covariance.grid(), [=] __device__(Block block) {
      const Index p = block.column0 + block.column();
      const auto& slope =
          multiply<Policy>(block, weights, dexcess.summed_over_rows(count), 0, outputs);
      block.for_each([&](int i, int j) {
        const T value = a.at(block.row0 + i, p);
        da.at(block.row0 + i, p) = 2 * value * slope.values[i][j];
        scratch.at(block.row0 + i, p) = value * value;
      });
      const auto& linear = multiply<Policy>(block, q_mu, dmean.summed_over_rows(count), 0, outputs);
      block.for_each([&](int i, int j) { da.at(block.row0 + i, p) += linear.values[i][j]; });
    });
    if (grad.q_mu)
      moment_sum.add(call.stream, grad.q_mu, dmean.summed_over_patches(outputs),
                     a.summed_over_patches(m), count);
    if (wants_weights)
      moment_sum.add(call.stream, grad.q_diag, dexcess.summed_over_patches(outputs),
                     scratch.summed_over_patches(m), count);
    if (full) spread.add_chunk(call, count, a, dexcess, da);
    if (!through_k) continue;

    for_each_tile<Policy>(call.stream, covariance.grid(), [=] __device__(Block block) {
      const auto& result =
          multiply<Policy>(block, whitener, da.summed_over_rows(count), block.row0, m);
      block.for_each(
          [&](int i, int j) { dk.at(block.row0 + i, block.column0 + j) = result.values[i][j]; });
    });
    kernel.add_chunk(call, covariance, dk, scratch);
    if (grad.whitener)
      whitener_sum.add(call.stream, grad.whitener, da.summed_over_patches(m),
                       scratch.summed_over_patches(m), count);
  }

  add_sums(call.stream, grad.variance, 1, outputs,
           [=] __device__(Index, Index r) { return dvariances[r]; });
  if (!wants_weights) return;
  T* d_diag = grad.q_diag;  // so far the gradient of s^2 - 1
  const T* s = call.value.q_diag;
  for_each(call.stream, outputs * m, [=] __device__(Index i) { d_diag[i] *= 2 * s[i]; });
}

}  // namespace dcgp::cuda
