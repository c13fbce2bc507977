// whitener: each stage is cut into bands of rows, and the bands of all layers are dealt to the
// threads together. So while one thread factors a layer, which is serial, others factor the rest.
#pragma once

#include <new>

#include "../whitener.h"
#include "lockstep.h"
#include "product.h"

namespace dcgp::DCGP_ISA {

// Forward substitution with L = U^T, on columns [begin, end) of the few rows from `first`: each
// loses `earlier`, which is what the rows above `first` contribute, then what its neighbours do.
template <class T, class Pivot>
void substitute(Matrix<T> rows, Matrix<T> upper, Matrix<T> earlier, Index first, Index count,
                Index begin, Index end, Pivot pivot) {
  for (Index i = first; i < first + count; ++i) {
    for (Index j = begin; j < end; j += kLanes<T>) {
      Vec<T> value = load(rows[i] + j) - load(earlier[i - first] + j - begin);
      for (Index k = first; k < i; ++k)
        value = multiply_add(splat(-upper[k][i]), load(rows[k] + j), value);
      store(rows[i] + j, value);
    }
    const T scale = 1 / pivot(i);
    for (Index j = begin; j < end; j += kLanes<T>) store(rows[i] + j, load(rows[i] + j) * scale);
  }
}

// Solves a block of rows from `first`, on columns [begin, end), where those above `top` are zero.
template <class T, class Pivot>
void solve_rows(Matrix<T> rows, Matrix<T> upper, Matrix<T> earlier, Index m, Index top, Index first,
                Index begin, Index end, Pivot pivot) {
  const Index count = lesser(kBlockRows, m - first);
  if (first > top)
    product(earlier, transposed(upper.from(top, first)), rows.from(top, begin), count, end - begin,
            first - top);
  else
    clear(earlier.data, kBlockRows * earlier.pitch);
  substitute(rows, upper, earlier, first, count, begin, end, pivot);
}

// One layer's stages, in order. `saved` holds K's upper triangle, W and, if they differ from K, the
// upper triangle of the slopes times the variance. All are in double.
template <class T>
class Whitening {
  using Doubles = Matrix<double>;
  static constexpr Index kStep = kLanes<double>;

 public:
  static constexpr Index kBand = 24, kPanel = 16;
  const Prior<T> prior;
  const Index m, columns;

  static Index saved(const Shape& s) {
    return (2 + has_own_slopes(s)) * s.m * pitch(s.m) * sizeof(double) / sizeof(T);
  }

  explicit Whitening(const Call<T>& call)
      : prior(Prior<T>::of(call)), m(prior.m), columns(prior.columns()) {
    auto take = [&](Index rows, Index n) { return take_matrix<double>(*call.workspace, rows, n); };
    if (auto* const saved = reinterpret_cast<double*>(call.value.saved)) {
      k_ = {saved, pitch(m)}, w_ = k_.from(m);
      slopes_ = has_own_slopes(call.shape) ? w_.from(m) : k_;
    }
    u_ = take(m + 1, columns);
    first_ = take(m, m);
    if (call.backward) {
      second_ = take(m, m), third_ = take(m, m), sums_ = take(kPriorSums, m);
      scratch_ = PerWorker<double>(*call.workspace, call.threads, kBand, columns);
    } else {
      second_ = take(columns + 1, m), third_ = take(kBlockRows, m);
      scratch_ = PerWorker<double>(*call.workspace, call.threads, m + kBlockRows, kPanel);
    }
  }

  // The patches' mean goes below u. With it taken off, norms and dot products do not cancel.
  void find_centre() const {
    double* __restrict const centre = u_[m];
    clear(centre, columns);
    for (Index i = 0; i < m; ++i) add(centre, prior.value.z + i * prior.depth, prior.depth);
    for (Index d = 0; d < columns; ++d) centre[d] /= m;
  }

  void scale_rows(Index begin, Index end) const {
    const Prior<T> p = prior;
    const double per_length = 1 / p.lengthscale(), per_position = 1 / p.position_lengthscale();
    const double* const centre = u_[m];
    for (Index i = begin, depth = p.depth; i < end; ++i) {
      double* __restrict const u = u_[i];
      for (Index d = 0; d < depth; ++d) u[d] = (p.pixel(i * depth + d) - centre[d]) * per_length;
      for (Index d = depth; d < columns; ++d)
        u[d] = p.value.locations[2 * i + d - depth] * per_position;
    }
    clear_padding(u_.from(begin), end - begin, columns);
  }

  // u^T goes to `second`, with the squared norms below it.
  void transpose_rows(Index begin, Index end) const {
    scale_rows(begin, end);
    transpose(second_.from(0, begin), u_.from(begin), end - begin, columns);
    squared_norms(second_[columns] + begin, plain(u_.from(begin)), end - begin, columns);
    if (end == m) clear_padding(second_, columns + 1, m);
  }

  // The upper triangle of K + jitter I goes to `first`.
  void kernel_rows(Index begin, Index end) const {
    const double variance = prior.variance(), jitter = prior.jitter();
    const double* const norms = second_[columns];
    const Index left = begin / kStep * kStep;
    product(first_.from(0, left), plain(u_), second_.from(0, left), {begin, end}, m - left,
            columns);
    with_covariance(prior.kernel, [&](auto functor) {
      const double scale = distance_scale(functor, 1.0);
      for (Index i = begin; i < end; ++i) {
        for (Index j = left; j < m; j += kStep) {
          const Vec<double> squared = norms[i] + load(norms + j) - 2 * load(first_[i] + j);
          const auto correlation =
              correlation_of<double>(functor, at_least(squared, Vec<double>{}) * scale);
          store(first_[i] + j, variance * correlation.value);
          if (!functor.kSlopeIsValue && slopes_.data)
            store(slopes_[i] + j, variance * correlation.slope);
        }
      }
    });
    for (Index i = begin; i < end; ++i) {
      if (k_.data) copy(k_[i] + i, first_[i] + i, m - i);
      first_[i][i] += jitter;
    }
  }

  // U = L^-1 K replaces K, and each row supplies its own pivot.
  void factor() const {
    for (Index top = 0; top < m; top += kBlockRows)
      solve_rows(first_, first_, third_, m, 0, top, top / kStep * kStep, m, [&](Index i) {
        return first_[i][i] > 0 ? __builtin_sqrt(first_[i][i]) : __builtin_nan("");
      });
  }

  // W = L^-1 I, whose panels of columns are independent.
  void invert_columns(Index left, Index right) const {
    const Doubles panel = scratch_[pool::thread_index()];
    clear(panel.data, m * panel.pitch);
    for (Index j = left; j < right; ++j) panel[j][j - left] = 1;
    for (Index top = left; top < m; top += kBlockRows)
      solve_rows(panel, first_, panel.from(m), m, left, top, 0, right - left,
                 [&](Index i) { return first_[i][i]; });
    for (Index i = 0; i < m; ++i) {
      for (Index j = left; j < right; ++j) prior.value.out[i * m + j] = panel[i][j - left];
      if (w_.data) copy(w_[i] + left, panel[i], kPanel);
    }
  }

  // -W^T Phi(dW W^T) W, where Phi keeps the lower triangle and halves the diagonal, has dK as its
  // symmetric part. The next three stages leave it in `first`, without the sign.
  void transpose_inverse(Index begin, Index end) const {
    scale_rows(begin, end);
    transpose(third_.from(begin), w_.from(0, begin), m, end - begin);
    clear_padding(third_.from(begin), end - begin, m);
  }

  void inner_rows(Index begin, Index end) const {
    for (Index i = begin; i < end; ++i)
      for (Index j = 0; j < m; ++j) second_[i][j] = prior.grad.out[i * m + j];
    product(first_, plain(second_), third_, {begin, end}, m, m, kUpperB | kLowerC);
    for (Index i = begin; i < end; ++i) {
      first_[i][i] /= 2;
      clear(first_[i] + i + 1, m - i - 1);
    }
    product(second_, plain(first_), w_, {begin, end}, m, m, kLowerA | kLowerB | kLowerC);
  }

  void outer_rows(Index begin, Index end) const {
    product(first_, plain(third_), second_, {begin, end}, m, m, kUpperA | kLowerB);
  }

  // G's upper triangle goes to `second`.
  void slope_rows(Index begin, Index end) const {
    const Doubles g = second_;
    transpose(g.from(begin, begin), first_.from(begin, begin), m - begin, end - begin);
    for (Index i = begin; i < end; ++i) {
      double* __restrict const row = g[i] + i + 1;
      const double *mirrored = first_[i] + i + 1, *k = k_[i] + i + 1, *slopes = slopes_[i] + i + 1;
      const Index count = m - i - 1;
      // Each entry above the diagonal stands for two.
      sums_[kOffDiagonal][i] =
          -total_of(count, [&](Index j) { return (row[j] + mirrored[j]) * k[j]; });
      for (Index j = 0; j < count; ++j) row[j] = (row[j] + mirrored[j]) * -0.5 * slopes[j];
      g[i][i] = 0;
      sums_[kTrace][i] = -first_[i][i];
    }
  }

  void pull_rows(Index begin, Index end) const {
    const Doubles g = second_, pulls = scratch_[pool::thread_index()];
    const double per_length = 1 / prior.lengthscale(),
                 per_position = 1 / prior.position_lengthscale();
    transpose(g.from(begin), g.from(0, begin), begin, end - begin);
    for (Index i = begin; i < end; ++i)
      for (Index j = begin; j < i; ++j) g[i][j] = g[j][i];
    product(pulls, plain(g.from(begin)), u_, end - begin, columns, m);
    for (Index i = begin, depth = prior.depth; i < end; ++i) {
      const double sum = total_of(m, [&](Index j) { return g[i][j]; });
      // Writes the gradient of some of u's columns, and returns their moment.
      auto write = [&](T* grad, Index from, Index count, double scale) {
        double* __restrict const du = pulls[i - begin] + from;
        const double* const u = u_[i] + from;
        for (Index d = 0; d < count; ++d) du[d] = 2 * (du[d] - sum * u[d]);
        if (grad)
          for (Index d = 0; d < count; ++d) grad[i * count + d] = du[d] * scale;
        return total_of(count, [&](Index d) { return du[d] * u[d]; });
      };
      sums_[kPatchMoment][i] = write(prior.grad.z, 0, depth, per_length);
      sums_[kPlaceMoment][i] = write(prior.grad.locations, depth, columns - depth, per_position);
    }
  }

  void write_scalar_gradients() const {
    double totals[kPriorSums];
    for (int row = 0; row < kPriorSums; ++row)
      totals[row] = total_of(m, [&](Index i) { return sums_[row][i]; });
    prior.write_scalar_gradients(totals);
  }

 private:
  static Index pitch(Index m) { return round_up(m, kPanel) + kPanel / 2; }

  Doubles k_, slopes_, w_, u_, first_, second_, third_, sums_;
  PerWorker<double> scratch_;
};

// Runs a stage on all layers at once, from the last layer, which is the largest. A band's result
// does not depend on which thread takes it.
template <class T>
class Stages {
 public:
  explicit Stages(const Call<T>& first) : threads_(first.threads) {
    for (const Call<T>* call = &first; call; call = call->next) ++count_;
    layers_ = first.workspace->template take<Whitening<T>>(count_);
    Index i = count_;
    for (const Call<T>* call = &first; call; call = call->next)
      new (layers_ + --i) Whitening<T>(*call);
  }

  void operator()(void (Whitening<T>::*stage)() const) const {
    parallel_for(threads_, count_, [&](Index i) { (layers_[i].*stage)(); });
  }

  void operator()(void (Whitening<T>::*stage)(Index, Index) const,
                  Index band = Whitening<T>::kBand) const {
    Index bands = 0;
    for (Index i = 0; i < count_; ++i) bands += ceil_div(layers_[i].m, band);
    parallel_for(threads_, bands, [&](Index piece) {
      const Whitening<T>* layer = layers_;
      while (piece * band >= layer->m) piece -= ceil_div(layer++->m, band);
      (layer->*stage)(piece * band, lesser((piece + 1) * band, layer->m));
    });
  }

 private:
  const int threads_;
  Whitening<T>* layers_;
  Index count_ = 0;
};

template <class T>
void whitener(const Call<T>& call) {
  using Layer = Whitening<T>;
  const Stages<T> run(call);
  run(&Layer::find_centre);
  if (call.backward) {
    run(&Layer::transpose_inverse);
    run(&Layer::inner_rows);
    run(&Layer::outer_rows);
    run(&Layer::slope_rows);
    run(&Layer::pull_rows);
    run(&Layer::write_scalar_gradients);
  } else {
    run(&Layer::transpose_rows);
    run(&Layer::kernel_rows);
    run(&Layer::factor);
    run(&Layer::invert_columns, Layer::kPanel);
  }
}

}  // namespace dcgp::DCGP_ISA
