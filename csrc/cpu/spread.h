// |S_r^T a|^2 for a full lower-triangular S_r, on a tile of the conditional.
#pragma once

#include "product.h"
#include "tiles.h"

namespace dcgp::DCGP_ISA {

// One S_r as a dense matrix.
template <class T>
struct Factor {
  Matrix<T> lower;
  Index m;

  void unpack(const Call<T>& call, Index r) const {
    for (Index i = 0; i < m; ++i) {
      copy(lower[i], call.value.q_lower + r * triangle(m) + triangle(i), i);
      lower[i][i] = call.value.q_diag[r * m + i];
      clear(lower[i] + i + 1, lesser(kTriangleMargin, padded<T>(m) - i - 1));
    }
  }

  // out[p][r] += |S^T a_p|^2, with t as scratch.
  void forward(Matrix<T> out, Index r, Matrix<T> a, Index rows, Matrix<T> t) const {
    product(t, plain(a), lower, rows, m, m, kLowerB);
    for (Index p = 0; p < rows; ++p) {
      Vec<T> sum{};
      for (Index j = 0; j < m; j += kLanes<T>)
        sum = multiply_add(load(t[p] + j), load(t[p] + j), sum);
      out[p][r] += sum_lanes<T>(sum);
    }
  }

  // With t_p = 2 upstream[p][r] S^T a_p: column p of da gains S t_p, and ds gains a_p t_p^T unless
  // it is null. t and its transpose are scratch. Without `add_to_ds`, ds starts from zero.
  void backward(Matrix<T> da, Matrix<T> ds, bool add_to_ds, Matrix<T> upstream, Index r,
                Matrix<T> a, Index rows, Matrix<T> t, Matrix<T> t_transposed) const {
    product(t, plain(a), lower, rows, m, m, kLowerB);
    for (Index p = 0; p < rows; ++p) {
      const T factor = 2 * upstream[p][r];
      for (Index j = 0; j < m; j += kLanes<T>) store(t[p] + j, load(t[p] + j) * factor);
    }
    transpose(t_transposed, t, rows, m);
    clear_padding(t_transposed, m, rows);
    product(da, plain(lower), t_transposed, m, rows, m, kAdd | kLowerA);
    if (ds.data) product(ds, transposed(a), t, m, m, rows, kLowerC | (add_to_ds ? kAdd : 0));
  }
};

template <class T>
class Factors {
 public:
  Factors() = default;
  Factors(const Call<T>& call, Index count)
      : m_(call.shape.m), lower_(*call.workspace, count, m_, m_) {}

  Factor<T> operator[](Index i) const { return {lower_[i], m_}; }

 private:
  Index m_ = 0;
  PerWorker<T> lower_;
};

// Splits row i of the gradient of S_r into its diagonal and packed parts.
template <class T>
void write_factor_gradient(const Call<T>& call, Index r, Index i, const T* row) {
  const Index m = call.shape.m;
  if (call.grad.q_lower) copy(call.grad.q_lower + r * triangle(m) + triangle(i), row, i);
  if (call.grad.q_diag) call.grad.q_diag[r * m + i] = row[i];
}

}  // namespace dcgp::DCGP_ISA
