// whitener: W = L^-1, where L L^T = K + jitter I and K is the kernel matrix of the patches z.
// A pivot that is not positive gives NaN. `saved` holds K's upper triangle, then W.
#pragma once

#include "covariance.h"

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

// The patches less their mean, so that norms and dot products do not cancel. As (M, D).
template <class T>
Matrix<T> centred_rows(const Call<T>& call) {
  const Index m = call.shape.m, depth = call.shape.depth();
  const Matrix<T> rows = take_matrix<T>(*call.workspace, m + 1, depth);
  T* const sum = rows[m];
  clear(sum, depth);
  for (Index i = 0; i < m; ++i) add(sum, call.value.z + i * depth, depth);
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    const T share = T(1) / m;
    for (Index i = begin; i < end; ++i)
      for (Index d = 0; d < depth; ++d) rows[i][d] = call.value.z[i * depth + d] - sum[d] * share;
    clear_padding(rows.from(begin), end - begin, depth);
  });
  return rows;
}

inline Index saved_pitch(const Shape& s) { return round_up(s.m, kSavedAlign) + kSavedAlign / 2; }
inline Index whitener_saved(const Shape& s) {
  return 2 * round_up(s.m, kSavedAlign) * saved_pitch(s);
}

template <class T>
Matrix<T> saved_matrix(const Call<T>& call, Index which) {
  return {call.value.saved + which * whitener_saved(call.shape) / 2, saved_pitch(call.shape)};
}

// The upper triangle of K, in a matrix of its own and in `saved`.
template <class T>
Matrix<T> kernel_matrix(const Call<T>& call) {
  const Index m = call.shape.m, depth = call.shape.depth();
  const Matrix<T> rows = centred_rows(call), k = take_matrix<T>(*call.workspace, m, m);
  const Matrix<T> columns = take_matrix<T>(*call.workspace, depth + 1, m);
  T* const norms = columns[depth];
  clear_padding(columns, depth + 1, m);
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    transpose(columns.from(0, begin), rows.from(begin), end - begin, depth);
    squared_norms(norms + begin, plain(rows.from(begin)), end - begin, depth);
  });
  const Vec<T> scale = splat(exponent_scale(*call.value.lengthscale));
  const T variance = *call.value.variance;
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    const Index left = begin / kLanes<T> * kLanes<T>;
    product(k.from(0, left), plain(rows), columns.from(0, left), {begin, end}, m - left, depth);
    for (Index i = begin; i < end; ++i) {
      for (Index j = left; j < m; j += kLanes<T>) {
        const Vec<T> squared = squared_distance(load(k[i] + j), norms[i] + load(norms + j));
        store(k[i] + j, variance * exp2_negative<T>(squared * scale));
      }
      if (call.value.saved) copy(saved_matrix(call, 0)[i] + i, k[i] + i, m - i);
    }
  });
  return k;
}

template <class T>
void whitener_forward(const Call<T>& call) {
  constexpr Index kPanel = 16;
  const Index m = call.shape.m, panels = ceil_div(m, kPanel);
  const Matrix<T> upper = kernel_matrix(call);
  for (Index i = 0; i < m; ++i) upper[i][i] += *call.value.jitter;

  // U = L^-1 K replaces K, and each row supplies its own pivot.
  const Matrix<T> earlier = take_matrix<T>(*call.workspace, kBlockRows, m);
  for (Index first = 0; first < m; first += kBlockRows) {
    [[maybe_unused]] const FlushDenormals flush;
    solve_rows(upper, upper, earlier, m, 0, first, first / kLanes<T> * kLanes<T>, m, [&](Index i) {
      return T(upper[i][i] > 0 ? __builtin_sqrt(upper[i][i]) : __builtin_nan(""));
    });
  }

  // W = L^-1 I, whose panels of columns are independent.
  const Index workers = lesser(call.threads, panels);
  const PerWorker<T> inverse(*call.workspace, workers, m + kBlockRows, kPanel);
  parallel_for(call.threads, workers, [&](Index worker) {
    for (Index left = worker * kPanel; left < m; left += workers * kPanel) {
      const Index width = lesser(kPanel, m - left);
      const Matrix<T> columns = inverse[worker];
      inverse.reset(worker);
      for (Index j = 0; j < width; ++j) columns[left + j][j] = 1;
      for (Index first = left; first < m; first += kBlockRows)
        solve_rows(columns, upper, columns.from(m), m, left, first, 0, width,
                   [&](Index i) { return upper[i][i]; });
      for (Index i = 0; i < m; ++i) copy(call.value.out + i * m + left, columns[i], width);
      if (!call.value.saved) continue;
      const Matrix<T> w = saved_matrix(call, 1);
      for (Index i = 0; i < m; ++i) copy(w[i] + left, columns[i], kPanel);
    }
  });
}

// -W^T Phi(dW W^T) W, where Phi keeps the lower triangle and halves the diagonal, has dK as its
// symmetric part. This returns it without the sign.
template <class T>
Matrix<T> through_cholesky(const Call<T>& call) {
  const Index m = call.shape.m;
  const Matrix<T> w = saved_matrix(call, 1), dw{call.grad.out, m};
  const PerWorker<T> all(*call.workspace, 3, m, m);
  const Matrix<T> phi = all[0], inner = all[1], w_transposed = all[2];
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    transpose(w_transposed.from(begin), w.from(0, begin), m, end - begin);
    clear_padding(w_transposed.from(begin), end - begin, m);
  });
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    product(phi, plain(dw), w_transposed, {begin, end}, m, m, kUpperB | kLowerC);
    for (Index i = begin; i < end; ++i) {
      phi[i][i] /= 2;
      clear(phi[i] + i + 1, m - i - 1);
    }
    product(inner, plain(phi), w, {begin, end}, m, m, kLowerA | kLowerB | kLowerC);
  });
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    product(phi, plain(w_transposed), inner, {begin, end}, m, m, kUpperA | kLowerB);
  });
  return phi;
}

// With G = dK * K off the diagonal: dz_i = 2 sum_j G_ij (z_j - z_i) / lengthscale^2. K depends on
// z / lengthscale alone, so dlengthscale = -sum_i z_i . dz_i / lengthscale.
template <class T>
void whitener_backward(const Call<T>& call) {
  const Index m = call.shape.m, depth = call.shape.depth();
  const Tensors<T>& grad = call.grad;
  const T lengthscale = *call.value.lengthscale;
  const Matrix<T> outer = through_cholesky(call), k = saved_matrix(call, 0);
  const Matrix<T> rows = centred_rows(call), g = take_matrix<T>(*call.workspace, m, m);
  const Matrix<T> pulls = take_matrix<T>(*call.workspace, m, depth);
  const Matrix<T> sums = take_matrix<T>(*call.workspace, 2, m);  // of G, and of z * dz, by rows
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    transpose(g.from(begin, begin), outer.from(begin, begin), m - begin, end - begin);
    for (Index i = begin; i < end; ++i) {
      for (Index j = i + 1; j < m; ++j) g[i][j] = (g[i][j] + outer[i][j]) * T(-0.5) * k[i][j];
      g[i][i] = 0;
    }
  });
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    transpose(g.from(begin), g.from(0, begin), begin, end - begin);
    for (Index i = begin; i < end; ++i)
      for (Index j = begin; j < i; ++j) g[i][j] = g[j][i];
    product(pulls, plain(g), rows, {begin, end}, depth, m);
    for (Index i = begin; i < end; ++i) {
      const T sum = sums[0][i] = total_of(m, [&](Index j) { return g[i][j]; });
      const T slope = 2 / (lengthscale * lengthscale);
      for (Index d = 0; d < depth; ++d) pulls[i][d] = (pulls[i][d] - sum * rows[i][d]) * slope;
      sums[1][i] = total_of(depth, [&](Index d) { return pulls[i][d] * rows[i][d]; });
      if (grad.z) copy(grad.z + i * depth, pulls[i], depth);
    }
  });
  const T trace = -total_of(m, [&](Index i) { return outer[i][i]; });
  auto total_of_row = [&](Index row) { return total_of(m, [&](Index i) { return sums[row][i]; }); };
  if (grad.jitter) *grad.jitter = trace;
  if (grad.variance) *grad.variance = trace + total_of_row(0) / *call.value.variance;
  if (grad.lengthscale) *grad.lengthscale = -total_of_row(1) / lengthscale;
}

}  // namespace dcgp::DCGP_ISA
