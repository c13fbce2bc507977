// patch_conditional, a tile of patches at a time. With W the whitener and a = W k:
//   out_r = q_mu_r . a
//   excess_r = sum_m (s_rm^2 - 1) a_m^2 for a diagonal S, and |S_r^T a|^2 - |a|^2 for a full one
//   var_r = max(variance + excess_r, 0)
// The forward pass saves a or the dot products with Z, and the backward pass computes the other.
#pragma once

#include "covariance.h"
#include "spread.h"

namespace dcgp::DCGP_ISA {

// For each inducing patch, a dot product takes D multiplications. From it, a takes M / 2 and an
// exp.
inline bool dots_cost_more(const Shape& s) { return s.depth() > s.m / 2 + 16; }

// With a full S, what is saved spares little of the work.
template <class T>
Index conditional_saved(const Shape& s) {
  return s.lower ? if_modest<T>(saved_values(s)) : saved_values(s);
}

// (R, M): what multiplies a_m^2 in excess_r.
template <class T>
T* square_weights(const Call<T>& call) {
  const Index count = call.shape.r * call.shape.m;
  T* weights = call.workspace->template take<T>(count);
  const T* s = call.value.q_diag;
  for (Index i = 0; i < count; ++i) weights[i] = call.value.q_lower ? -1 : (s[i] - 1) * (s[i] + 1);
  return weights;
}

template <class T>
Factors<T> unpack_factors(const Call<T>& call) {
  if (!call.value.q_lower) return {};
  const Factors<T> factors(call, call.shape.r);
  parallel_for(call.threads, call.shape.r, [&](Index r) { factors[r].unpack(call, r); });
  return factors;
}

template <class T>
void square(Matrix<T> to, Matrix<T> from, Index rows, Index columns) {
  for (Index p = 0; p < rows; ++p)
    for (Index j = 0; j < columns; j += kLanes<T>)
      store(to[p] + j, load(from[p] + j) * load(from[p] + j));
}

template <class T>
void conditional_forward(const Call<T>& call) {
  const Index m = call.shape.m, outputs = call.shape.r, positions = call.shape.positions();
  const Tiling tiling(call);
  const Covariance<T> covariance(call, tiling, dots_cost_more(call.shape));
  const bool saves_a = call.value.saved && !dots_cost_more(call.shape);
  const Matrix<T> whitener = pack_transposed(call, call.value.whitener, m, m);
  const Matrix<T> q_mu = pack_transposed(call, call.value.q_mu, outputs, m);
  const Matrix<T> weights = pack_transposed(call, square_weights(call), outputs, m);
  const Factors<T> factors = unpack_factors(call);
  const PerWorker<T> unsaved(*call.workspace, tiling.workers, kTile, m);
  const PerWorker<T> results(*call.workspace, tiling.workers, kTile, outputs);

  tiling.run([&](const Tile& tile) {
    const Matrix<T> a = saves_a ? saved_rows(call, tile) : unsaved[tile.worker];
    const Matrix<T> scratch = covariance.scratch(tile), result = results[tile.worker];
    product(a, plain(covariance.values(tile)), whitener, tile.count, m, m, kUpperB);

    product(result, plain(a), q_mu, tile.count, outputs, m);
    write_planes(call.value.out, result, tile, outputs, positions);

    square(scratch, a, tile.count, m);
    product(result, plain(scratch), weights, tile.count, outputs, m);
    for (Index r = 0; call.value.q_lower && r < outputs; ++r)
      factors[r].forward(result, r, a, tile.count, scratch);
    const T variance = *call.value.variance;
    for (Index p = 0; p < tile.count; ++p)
      for (Index r = 0; r < outputs; r += kLanes<T>)
        store(result[p] + r, clipped(variance + load(result[p] + r)));
    write_planes(call.value.var, result, tile, outputs, positions);
  });
}

// The backward pass from the two outputs to a, q_mu, S and the prior's variance.
template <class T>
class MomentGradient {
 public:
  MomentGradient(const Call<T>& call, Index workers)
      : call_(call),
        m_(call.shape.m),
        outputs_(call.shape.r),
        q_mu_(pack(call, call.value.q_mu, outputs_, m_)),
        weights_(pack(call, square_weights(call), outputs_, m_)),
        factors_(unpack_factors(call)),
        upstream_(*call.workspace, workers, 2 * kTile, outputs_),
        unclipped_(*call.workspace, workers, outputs_, kTile),
        dvariance_(*call.workspace, workers, 1, 1) {
    Workspace& workspace = *call.workspace;
    if (call.grad.q_mu) dq_mu_ = PerWorker<T>(workspace, workers, outputs_, m_);
    if (wants_weights()) dweights_ = PerWorker<T>(workspace, workers, outputs_, m_);
    if (call.value.q_lower) transposes_ = PerWorker<T>(workspace, workers, 2 * m_, kTile);
    if (wants_factors()) dfactors_ = PerWorker<T>(workspace, workers, outputs_ * m_, m_);
  }

  void reset(Index worker) const {
    dvariance_.reset(worker);
    dq_mu_.reset(worker);
    dweights_.reset(worker);
    dfactors_.reset(worker);
  }

  // Sets da, and adds the tile to the other gradients.
  void add_tile(const Tile& tile, Matrix<T> a, Matrix<T> da, Matrix<T> scratch) const {
    const Index rows = tile.count, worker = tile.worker, m = m_;
    const Matrix<T> dmean = upstream_[worker], dexcess = dmean.from(kTile);
    read_planes(dmean, call_.grad.out, tile, outputs_, call_.shape.positions());
    read_dexcess(dexcess, tile);

    product(scratch, plain(dexcess), weights_, rows, m, outputs_);
    for (Index p = 0; p < rows; ++p) {
      for (Index j = 0; j < m; j += kLanes<T>) {
        const Vec<T> value = load(a[p] + j);
        store(da[p] + j, (value + value) * load(scratch[p] + j));
        store(scratch[p] + j, value * value);
      }
    }
    product(da, plain(dmean), q_mu_, rows, m, outputs_, kAdd);

    if (call_.grad.q_mu) product(dq_mu_[worker], transposed(dmean), a, outputs_, m, rows, kAdd);
    if (wants_weights())
      product(dweights_[worker], transposed(dexcess), scratch, outputs_, m, rows, kAdd);
    if (!call_.value.q_lower) return;
    const Matrix<T> more_da = transposes_[worker];
    clear(more_da.data, m * more_da.pitch);
    for (Index r = 0; r < outputs_; ++r)
      factors_[r].backward(more_da, dfactors_[worker].from(r * m), true, dexcess, r, a, rows,
                           scratch, more_da.from(m));
    transpose(scratch, more_da, m, rows);
    for (Index p = 0; p < rows; ++p) add(da[p], scratch[p], m);
  }

  // It adds to the variance's gradient, so it comes after the kernel's.
  void finish() const {
    if (call_.grad.variance) *call_.grad.variance += *dvariance_.total(0);
    parallel_for(call_.threads, outputs_, [&](Index r) {
      if (call_.grad.q_mu) copy(call_.grad.q_mu + r * m_, dq_mu_.total(r), m_);
      if (wants_weights()) {
        const T* total = dweights_.total(r);
        for (Index i = 0; i < m_; ++i)
          call_.grad.q_diag[r * m_ + i] = 2 * call_.value.q_diag[r * m_ + i] * total[i];
      }
      for (Index i = 0; wants_factors() && i < m_; ++i)
        write_factor_gradient(call_, r, i, dfactors_.total(r * m_ + i, i + 1));
    });
  }

 private:
  // The gradient of `var` where that was not clipped. All of it also goes to the prior's variance.
  void read_dexcess(Matrix<T> dexcess, const Tile& tile) const {
    const Matrix<T> planes = unclipped_[tile.worker];
    tile.for_each_image([&](Index first, Index length) {
      for (Index r = 0, step = call_.shape.positions(); r < outputs_; ++r) {
        const Index start = (tile.images[first] * outputs_ + r) * step + tile.positions[first];
        const T *dvar = call_.grad.var + start, *var = call_.value.var + start;
        T* to = planes[r] + first;
#pragma omp simd
        for (Index p = 0; p < length; ++p) to[p] = through_clip(dvar[p], var[p]);
      }
    });
    for (Index r = 0; r < outputs_; ++r)
      *dvariance_[tile.worker].data +=
          total_of(tile.count, [row = planes[r]](Index p) { return double(row[p]); });
    transpose(dexcess, planes, outputs_, tile.count);
    clear_padding(dexcess, tile.count, outputs_);
  }

  bool wants_weights() const { return !call_.value.q_lower && call_.grad.q_diag; }
  bool wants_factors() const {
    return call_.value.q_lower && (call_.grad.q_diag || call_.grad.q_lower);
  }

  const Call<T>& call_;
  const Index m_, outputs_;
  const Matrix<T> q_mu_, weights_;
  const Factors<T> factors_;
  const PerWorker<T> upstream_, unclipped_;
  const PerWorker<double> dvariance_;
  PerWorker<T> dq_mu_, dweights_, dfactors_, transposes_;
};

template <class T>
void conditional_backward(const Call<T>& call) {
  const Index m = call.shape.m;
  const Tensors<T>& grad = call.grad;
  const bool through_k = grad.x || grad.z || grad.lengthscale || grad.variance || grad.whitener;
  const Tiling tiling(call);
  const Covariance<T> covariance(call, tiling, dots_cost_more(call.shape));
  const bool saves_a = call.value.saved && !dots_cost_more(call.shape);
  const CovarianceGradient<T> kernel(call, tiling, covariance);
  const MomentGradient<T> moments(call, tiling.workers);
  const Matrix<T> whitener = pack(call, call.value.whitener, m, m);
  const Matrix<T> forward_whitener =
      saves_a ? Matrix<T>{} : pack_transposed(call, call.value.whitener, m, m);
  const PerWorker<T> scratch(*call.workspace, tiling.workers, (saves_a ? 2 : 3) * kTile, m);
  PerWorker<T> dwhitener;
  if (grad.whitener) dwhitener = PerWorker<T>(*call.workspace, tiling.workers, m, m);

  auto start = [&](Index worker) {
    kernel.reset(worker);
    moments.reset(worker);
    dwhitener.reset(worker);
  };
  tiling.run(start, [&](const Tile& tile) {
    const Matrix<T> da = scratch[tile.worker], dk = da.from(kTile);
    const Matrix<T> a = saves_a ? saved_rows(call, tile) : dk.from(kTile);
    const Distances<T> distances = covariance.distances(tile);
    if (!saves_a)
      product(a, plain(covariance.values(distances, tile, dk)), forward_whitener, tile.count, m, m,
              kUpperB);
    moments.add_tile(tile, a, da, dk);
    if (!through_k) return;
    product(dk, plain(da), whitener, tile.count, m, m, kLowerB);
    T totals[kTile];
    kernel.template add_tile<true>(tile, distances, dk, totals,
                                   [&](Index p) { return Upstream<T>{dk[p], 1}; });
    if (grad.whitener)
      product(dwhitener[tile.worker], transposed(da), covariance.scratch(tile), m, m, tile.count,
              kAdd | kLowerC);
  });

  kernel.finish();
  moments.finish();
  if (!grad.whitener) return;
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i)
      copy(grad.whitener + i * m, dwhitener.total(i, i + 1), i + 1);
  });
}

}  // namespace dcgp::DCGP_ISA
