// inverse_cholesky: W = L^-1 where L L^T = K + jitter I and K is symmetric. A pivot that is not
// positive gives NaN.
#pragma once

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

template <class T>
void inverse_cholesky_forward(const Call<T>& call) {
  constexpr Index kPanel = kBlockVectors * kLanes<T>;
  const Index m = call.shape.m, panels = ceil_div(m, kPanel);
  const Matrix<T> upper = pack(call, call.value.x, m, m);
  for (Index i = 0; i < m; ++i) upper[i][i] += *call.value.jitter;

  // Solves the rows from `first`, on columns [begin, end), where those above `top` are zero.
  auto solve = [&](Matrix<T> rows, Matrix<T> earlier, Index top, Index first, Index begin,
                   Index end, auto pivot) {
    const Index count = lesser(kBlockRows, m - first);
    if (first > top)
      product(earlier, transposed(upper.from(top, first)), rows.from(top, begin), count,
              end - begin, first - top);
    else
      clear(earlier.data, kBlockRows * earlier.pitch);
    substitute(rows, upper, earlier, first, count, begin, end, pivot);
  };

  // U = L^-1 K replaces K, and each row supplies its own pivot.
  const Matrix<T> earlier = take_matrix<T>(*call.workspace, kBlockRows, m);
  for (Index first = 0; first < m; first += kBlockRows) {
    [[maybe_unused]] const FlushDenormals flush;
    solve(upper, earlier, 0, first, first / kLanes<T> * kLanes<T>, m, [&](Index i) {
      return T(upper[i][i] > 0 ? __builtin_sqrt(upper[i][i]) : __builtin_nan(""));
    });
  }

  // W = L^-1 I, whose panels of columns are independent.
  const PerWorker<T> inverse(*call.workspace, panels, m + kBlockRows, kPanel);
  parallel_for(call.threads, panels, [&](Index panel) {
    const Index left = panel * kPanel, width = lesser(kPanel, m - left);
    const Matrix<T> columns = inverse[panel];
    inverse.reset(panel);
    for (Index j = 0; j < width; ++j) columns[left + j][j] = 1;
    for (Index first = left; first < m; first += kBlockRows)
      solve(columns, columns.from(m), left, first, 0, width, [&](Index i) { return upper[i][i]; });
    for (Index i = 0; i < m; ++i) copy(call.value.out + i * m + left, columns[i], width);
  });
}

// dK is the symmetric part of -W^T Phi(dW W^T) W, where Phi keeps the lower triangle and halves
// the diagonal. `saved` is W.
template <class T>
void inverse_cholesky_backward(const Call<T>& call) {
  const Index m = call.shape.m;
  const Matrix<T> w = pack(call, call.value.saved, m, m);
  const Matrix<T> phi = take_matrix<T>(*call.workspace, m, m);
  const Matrix<T> inner = take_matrix<T>(*call.workspace, m, m);
  const Matrix<T> w_transposed = pack_transposed(call, call.value.saved, m, m);
  const Matrix<T> dw{call.grad.out, m}, dk{call.grad.x, m};
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    product(phi, plain(dw), w_transposed, {begin, end}, m, m, kUpperB | kLowerC);
    for (Index i = begin; i < end; ++i) {
      phi[i][i] /= 2;
      clear(phi[i] + i + 1, m - i - 1);
    }
    product(inner, plain(phi), w, {begin, end}, m, m, kLowerA | kLowerB | kLowerC);
  });
  const Matrix<T> outer = phi;
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    product(outer, plain(w_transposed), inner, {begin, end}, m, m, kUpperA | kLowerB);
  });
  for (Index i = 0; call.grad.jitter && i < m; ++i) *call.grad.jitter -= outer[i][i];
  if (!dk.data) return;
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    transpose(dk.from(begin), outer.from(0, begin), m, end - begin);
    for (Index i = begin; i < end; ++i)
      for (Index j = 0; j < m; ++j) dk[i][j] = (dk[i][j] + outer[i][j]) * T(-0.5);
  });
}

}  // namespace dcgp::DCGP_ISA
