// The conditional, a tile of patches at a time, and the operator patch_conditional. With W the
// whitener and a = W k:
//   mean_r = q_mu_r . a
//   excess_r = sum_m (s_rm^2 - 1) a_m^2 for a diagonal S, and |S_r^T a|^2 - |a|^2 for a full one
//   var_r = max(variance + excess_r, 0)
// The forward pass saves a or the squared distances, and the backward pass computes the other.
#pragma once

#include "covariance.h"
#include "spread.h"

namespace dcgp::DCGP_ISA {

// For each inducing patch, a distance takes D multiplications, and a takes M / 2.
inline bool distances_cost_more(const Shape& s) { return s.depth() > s.m / 2 + 16; }

// With a full S, what is saved spares little of the work. A short a is as quick to redo as to read.
template <class T>
Index conditional_saved(const Shape& s) {
  if (!distances_cost_more(s) && s.m <= 32) return 0;
  return s.lower ? if_modest<T>(saved_values(s)) : saved_values(s);
}

// (R, M): what multiplies a_m^2 in excess_r.
template <class T>
T* square_weights(const Call<T>& call) {
  const Index count = call.shape.r * call.shape.m;
  T* weights = call.workspace->template take<T>(count);
  auto weight = [full = call.value.q_lower](Vec<T> s) {
    return full ? splat(T(-1)) : (s - 1) * (s + 1);
  };
  map(weights, count, weight, call.value.q_diag);
  return weights;
}

template <class T>
Factors<T> unpack_factors(const Call<T>& call) {
  if (!call.value.q_lower) return {};
  const Factors<T> factors(call, call.shape.r);
  parallel_for(call.threads, call.shape.r, [&](Index r) { factors[r].unpack(call, r); });
  return factors;
}

// A row for each patch of a tile, and a column for each output.
template <class T>
struct Moments {
  Matrix<T> mean, var;
};

template <class T>
class Conditional {
 public:
  const Covariance<T> covariance;
  const bool means_only;  // then neither a nor the variance is computed

  Conditional(const Call<T>& call, const Tiling& tiling, bool means_only = false)
      : covariance(call, tiling, distances_cost_more(call.shape)),
        means_only(means_only),
        call_(call),
        rows_(tiling.rows),
        saves_a_(call.value.saved && !distances_cost_more(call.shape)),
        unsaved_(*call.workspace, tiling.workers, saves_a_ || means_only ? 0 : rows_, call.shape.m),
        results_(*call.workspace, tiling.workers, 2 * rows_, call.shape.r),
        factors_(means_only ? Factors<T>{} : unpack_factors(call)),
        q_mu_(pack_transposed(call, call.value.q_mu, call.shape.r, call.shape.m)) {
    const Index m = call.shape.m, outputs = call.shape.r;
    if (!means_only) {
      whitener_ = pack_transposed(call, call.value.whitener, m, m);
      weights_ = pack_transposed(call, square_weights(call), outputs, m);
    }
    if (!call.shape.means) return;
    folded_ = take_matrix<T>(*call.workspace, m, outputs);
    parallel_bands(call.threads, m, [&](Index begin, Index end) {
      product(folded_, Strided<T>{call.value.whitener, 1, m}, q_mu_, {begin, end}, outputs, m,
              kUpperA);
    });
  }

  Moments<T> operator()(const Tile& tile) const {
    const Index m = call_.shape.m, outputs = call_.shape.r, rows = tile.count;
    const Matrix<T> a = saves_a_ ? saved_rows(call_, tile) : unsaved_[tile.worker];
    const Matrix<T> mean = results_[tile.worker], var = mean.from(rows_);
    const Matrix<T> scratch = covariance(tile).values;
    if (folded_.data) product(mean, plain(scratch), folded_, rows, outputs, m);
    if (means_only) return {mean, var};
    product(a, plain(scratch), whitener_, rows, m, m, kUpperB);
    if (!folded_.data) product(mean, plain(a), q_mu_, rows, outputs, m);
    for (Index p = 0; p < rows; ++p)
      for (Index j = 0; j < m; j += kLanes<T>)
        store(scratch[p] + j, load(a[p] + j) * load(a[p] + j));
    product(var, plain(scratch), weights_, rows, outputs, m);
    for (Index r = 0; call_.value.q_lower && r < outputs; ++r)
      factors_[r].forward(var, r, a, rows, scratch);
    const T variance = *call_.value.variance;
    for (Index p = 0; p < rows; ++p)
      for (Index r = 0; r < outputs; r += kLanes<T>)
        store(var[p] + r, clipped(variance + load(var[p] + r)));
    return {mean, var};
  }

 private:
  const Call<T>& call_;
  const Index rows_;
  const bool saves_a_;
  const PerWorker<T> unsaved_, results_;
  const Factors<T> factors_;
  const Matrix<T> q_mu_;
  Matrix<T> whitener_, weights_;
  Matrix<T> folded_;  // (M, R): W^T q_mu, the weights of k in the mean, if a layer passes that on
};

// Upstream gradients of which each group of patches has one for each output: `mean` and `var` have
// a row for each group, and `winners` says which of the tile's rows they belong to.
template <class T>
struct SparseMoments {
  Matrix<T> mean, var;
  Matrix<typename VectorTypes<T>::Integer> winners;
  Index groups;
};

// The backward pass from the moments to a, q_mu, S and the prior's variance. The upstream gradient
// of a clipped variance must be zero, and so must the padding.
template <class T>
class MomentGradient {
 public:
  MomentGradient(const Call<T>& call, const Tiling& tiling)
      : call_(call),
        m_(call.shape.m),
        outputs_(call.shape.r),
        q_mu_(pack(call, call.value.q_mu, outputs_, m_)),
        weights_(pack(call, square_weights(call), outputs_, m_)),
        factors_(unpack_factors(call)),
        dvariance_(*call.workspace, tiling.workers, 1, 1),
        dq_mu_(*call.workspace, tiling.workers, outputs_, m_),
        dweights_(*call.workspace, tiling.workers, outputs_, m_) {
    Workspace& workspace = *call.workspace;
    if (call.value.q_lower)
      transposes_ = PerWorker<T>(workspace, tiling.workers, 2 * m_, tiling.rows);
    if (wants_factors()) dfactors_ = PerWorker<T>(workspace, tiling.workers, outputs_ * m_, m_);
  }

  void reset(Index worker) const {
    dvariance_.reset(worker);
    dq_mu_.reset(worker);
    dweights_.reset(worker);
    dfactors_.reset(worker);
  }

  // Sets da, and adds the tile to the other gradients.
  void add_tile(const Tile& tile, Moments<T> upstream, Matrix<T> a, Matrix<T> da,
                Matrix<T> scratch) const {
    const Index rows = tile.count, worker = tile.worker, m = m_;
    add_to_variance(worker, upstream.var, rows);
    product(scratch, plain(upstream.var), weights_, rows, m, outputs_);
    for (Index p = 0; p < rows; ++p) {
      for (Index j = 0; j < m; j += kLanes<T>) {
        const Vec<T> value = load(a[p] + j);
        store(da[p] + j, (value + value) * load(scratch[p] + j));
        store(scratch[p] + j, value * value);
      }
    }
    product(da, plain(upstream.mean), q_mu_, rows, m, outputs_, kAdd);

    if (call_.grad.q_mu)
      product(dq_mu_[worker], transposed(upstream.mean), a, outputs_, m, rows, kAdd);
    if (wants_weights())
      product(dweights_[worker], transposed(upstream.var), scratch, outputs_, m, rows, kAdd);
    if (!call_.value.q_lower) return;
    const Matrix<T> more_da = transposes_[worker];
    clear(more_da.data, m * more_da.pitch);
    for (Index r = 0; r < outputs_; ++r)
      factors_[r].backward(more_da, dfactors_[worker].from(r * m), true, upstream.var, r, a, rows,
                           scratch, more_da.from(m));
    transpose(scratch, more_da, m, rows);
    for (Index p = 0; p < rows; ++p) add(da[p], scratch[p], m);
  }

  // The same for a diagonal S, in a time that grows with the groups and not with their patches.
  void add_tile(const Tile& tile, const SparseMoments<T>& upstream, Matrix<T> a, Matrix<T> da,
                Matrix<T>) const {
    constexpr Index kMaxVectors = kVectorRegisters == 32 ? 3 : 2;  // at a time
    add_to_variance(tile.worker, upstream.var, upstream.groups);
    clear(da.data, tile.count * da.pitch);
    for (Index j = 0, left; (left = ceil_div(m_ - j, kLanes<T>)) > 0;) {
      const Index vectors = left == 4 ? 2 : lesser(left, kMaxVectors);
      (this->*(vectors == 1   ? &MomentGradient::add_sparse<1>
               : vectors == 2 ? &MomentGradient::add_sparse<2>
                              : &MomentGradient::add_sparse<kMaxVectors>))(tile.worker, upstream, a,
                                                                           da, j);
      j += vectors * kLanes<T>;
    }
  }

  // It adds to the variance's gradient, so it comes after the kernel's.
  void finish() const {
    if (call_.grad.variance) *call_.grad.variance += *dvariance_.total(0);
    parallel_for(call_.threads, call_.threads, [&](Index part) {
      for (Index r = outputs_ * part / call_.threads; r < outputs_ * (part + 1) / call_.threads;
           ++r) {
        if (call_.grad.q_mu) copy(call_.grad.q_mu + r * m_, dq_mu_.total(r), m_);
        if (wants_weights())
          map(
              call_.grad.q_diag + r * m_, m_, [](Vec<T> s, Vec<T> total) { return 2 * s * total; },
              call_.value.q_diag + r * m_, dweights_.total(r));
        for (Index i = 0; wants_factors() && i < m_; ++i)
          write_factor_gradient(call_, r, i, dfactors_.total(r * m_ + i, i + 1));
      }
    });
  }

 private:
  void add_to_variance(Index worker, Matrix<T> dvar, Index rows) const {
    WideSum<T> total;
    for (Index p = 0, outputs = outputs_; p < rows; ++p) {
      Vec<T> sum{};
      for (Index r = 0; r < outputs; r += kLanes<T>) sum += load(dvar[p] + r);
      total.add(sum, 1);
    }
    *dvariance_[worker].data += total.total();
  }

  // Columns from `left` on. An output's own parameters and sums stay in registers.
  template <int Vectors>
  void add_sparse(Index worker, SparseMoments<T> upstream, Matrix<T> a, Matrix<T> da,
                  Index left) const {
    for (Index r = 0; r < outputs_; ++r) {
      Vec<T> q_mu[Vectors], slope[Vectors], dq_mu[Vectors] = {}, dweight[Vectors] = {};
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        q_mu[j] = load(q_mu_[r] + left + j * kLanes<T>);
        slope[j] = 2 * load(weights_[r] + left + j * kLanes<T>);
      }
      for (Index group = 0; group < upstream.groups; ++group) {
        const Vec<T> dmean = splat(upstream.mean[group][r]), dvar = splat(upstream.var[group][r]);
        const Index row = upstream.winners[group][r];
#pragma GCC unroll 4
        for (int j = 0; j < Vectors; ++j) {
          T* to = da[row] + left + j * kLanes<T>;
          const Vec<T> value = load(a[row] + left + j * kLanes<T>), part = dvar * value;
          store(to, multiply_add(part, slope[j], multiply_add(dmean, q_mu[j], load(to))));
          dq_mu[j] = multiply_add(dmean, value, dq_mu[j]);
          dweight[j] = multiply_add(part, value, dweight[j]);
        }
      }
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) {
        T *first = dq_mu_[worker][r] + left + j * kLanes<T>,
          *second = dweights_[worker][r] + left + j * kLanes<T>;
        store(first, load(first) + dq_mu[j]), store(second, load(second) + dweight[j]);
      }
    }
  }

  bool wants_weights() const { return !call_.value.q_lower && call_.grad.q_diag; }
  bool wants_factors() const {
    return call_.value.q_lower && (call_.grad.q_diag || call_.grad.q_lower);
  }

  const Call<T>& call_;
  const Index m_, outputs_;
  const Matrix<T> q_mu_, weights_;
  const Factors<T> factors_;
  const PerWorker<double> dvariance_;
  const PerWorker<T> dq_mu_, dweights_;
  PerWorker<T> dfactors_, transposes_;
};

template <class T>
class ConditionalGradient {
 public:
  const Covariance<T> covariance;
  const CovarianceGradient<T> kernel;

  ConditionalGradient(const Call<T>& call, const Tiling& tiling)
      : covariance(call, tiling, distances_cost_more(call.shape)),
        kernel(call, tiling, covariance),
        call_(call),
        m_(call.shape.m),
        rows_(tiling.rows),
        saves_a_(call.value.saved && !distances_cost_more(call.shape)),
        moments_(call, tiling),
        whitener_(pack(call, call.value.whitener, m_, m_)),
        scratch_(*call.workspace, tiling.workers, (saves_a_ ? 2 : 3) * rows_, m_) {
    if (!saves_a_) forward_whitener_ = pack_transposed(call, call.value.whitener, m_, m_);
    if (call.grad.whitener) dwhitener_ = PerWorker<T>(*call.workspace, tiling.workers, m_, m_);
  }

  void reset(Index worker) const {
    kernel.reset(worker);
    moments_.reset(worker);
    dwhitener_.reset(worker);
  }

  // `more` may add to the pixels' gradient.
  template <class Given, class More>
  void add_tile(const Tile& tile, const Given& upstream, More more) const {
    const Tensors<T>& grad = call_.grad;
    const Matrix<T> da = scratch_[tile.worker], dk = da.from(rows_);
    const Matrix<T> a = saves_a_ ? saved_rows(call_, tile) : dk.from(rows_);
    const Kernels<T> k = covariance(tile);
    if (!saves_a_) product(a, plain(k.values), forward_whitener_, tile.count, m_, m_, kUpperB);
    moments_.add_tile(tile, upstream, a, da, dk);
    if (grad.whitener)
      product(dwhitener_[tile.worker], transposed(da), k.values, m_, m_, tile.count,
              kAdd | kLowerC);
    if (!(grad.x || grad.z || grad.lengthscale || grad.variance)) return;
    product(dk, plain(da), whitener_, tile.count, m_, m_, kLowerB);
    kernel.add_tile(tile, k, [=](Index p) { return Upstream<T>{dk[p], 1}; }, more);
  }

  void finish() const {
    kernel.finish();
    moments_.finish();
    if (!call_.grad.whitener) return;
    parallel_bands(call_.threads, m_, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        T* row = call_.grad.whitener + i * m_;
        copy(row, dwhitener_.total(i, i + 1), i + 1);
        clear(row + i + 1, m_ - i - 1);
      }
    });
  }

 private:
  const Call<T>& call_;
  const Index m_, rows_;
  const bool saves_a_;
  const MomentGradient<T> moments_;
  const Matrix<T> whitener_;
  const PerWorker<T> scratch_;
  Matrix<T> forward_whitener_;
  PerWorker<T> dwhitener_;
};

template <class T>
void conditional_forward(const Call<T>& call) {
  const Shape& s = call.shape;
  const Tiling tiling(call);
  const Conditional<T> conditional(call, tiling);
  tiling.run([&](Index worker) { conditional.covariance.reset(worker); },
             [&](const Tile& tile) {
               const Moments<T> moments = conditional(tile);
               write_planes(call.value.out, moments.mean, tile, s.r, s.positions());
               write_planes(call.value.var, moments.var, tile, s.r, s.positions());
             });
}

template <class T>
void conditional_backward(const Call<T>& call) {
  const Shape& s = call.shape;
  const Tiling tiling(call);
  const ConditionalGradient<T> gradient(call, tiling);
  const PerWorker<T> rows(*call.workspace, tiling.workers, 2 * tiling.rows, s.r);
  auto add_tile = [&](const Tile& tile) {
    const Matrix<T> dmean = rows[tile.worker], dvar = dmean.from(tiling.rows), var = dmean;
    read_planes(var, call.value.var, tile, s.r, s.positions());
    read_planes(dvar, call.grad.var, tile, s.r, s.positions());
    for (Index p = 0; p < tile.count; ++p)
      map(dvar[p], s.r, [](Vec<T> d, Vec<T> v) { return through_clip(d, v); }, dvar[p], var[p]);
    read_planes(dmean, call.grad.out, tile, s.r, s.positions());
    gradient.add_tile(tile, Moments<T>{dmean, dvar}, [] {});
  };
  tiling.run([&](Index worker) { gradient.reset(worker); }, add_tile);
  gradient.finish();
}

}  // namespace dcgp::DCGP_ISA
