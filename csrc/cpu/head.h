// head: the images are the vectors' lanes, so W, q_mu and S are only broadcast, and their zeros are
// skipped. The outputs are dealt to the threads.
#pragma once

#include "../head.h"
#include "kl.h"
#include "pairs.h"
#include "sum.h"

namespace dcgp::DCGP_ISA {

constexpr Index kHeadImages = 128;  // at a time, through one S_r

// What the forward pass leaves for the backward pass.
template <class T>
struct HeadMemory {
  Joined<T> joined;
  T *k, *open;     // (N, M); (N): diag - |a|^2, clipped
  Matrix<T> a, t;  // (M, N); (R * M, N), or null
  T* of_sum;
  Index size;

  HeadMemory(const Shape& s, T* buffer, bool saves) {
    Carver<T> from{buffer};
    const Index pitch = (ceil_div(s.n, kSavedAlign) | 1) * kSavedAlign;
    joined = Joined<T>::carve(from, s, true, true);
    k = from.take(s.n * s.m);
    open = from.take(s.n);
    a = {from.take(s.m * pitch), pitch};
    t = {from.take(saves * if_modest<T>(s.r * s.m * pitch)), pitch};
    of_sum = from.take(saves * sum_saved<T>(joined_shape(s)));
    size = from.used;
  }
};

template <class T>
Index head_saved(const Shape& s) {
  return HeadMemory<T>(s, nullptr, true).size;
}

template <class T>
void join(const Call<T>& call, const Joined<T>& joined) {
  const auto j = Joining<T>::of(call);
  const Index depth = j.channels * j.area, pixels = j.channels * j.plane;
  T* const places = call.workspace->template take<T>(j.axes * j.plane);  // the same in each image
  const T scale = j.scale();
  for (Index u = 0; u < j.axes * j.plane; ++u)
    places[u] = j.x_place(u / j.plane, u % j.plane) * scale;
  for (Index p = 0; p < j.positions; ++p) j.write_weight(joined, p);

  parallel_bands(call.threads, j.n + j.m, [&](Index begin, Index end) {
    for (Index i = begin; i < lesser(end, j.n); ++i) {
      T* const rest = joined.x + j.places(i, j.plane);
      copy(rest - pixels, j.value.x + i * pixels, pixels);
      copy(rest, places, j.axes * j.plane);
    }
    for (Index i = greater(begin - j.n, 0); i < end - j.n; ++i) {
      T* const rest = joined.z + j.places(i, j.area);
      copy(rest - depth, j.value.z + i * depth, depth);
      for (Index axis = 0; axis < j.axes; ++axis)
        for (Index u = 0; u < j.area; ++u) rest[axis * j.area + u] = j.z_place(i, axis, u) * scale;
    }
  });
}

// The opposite of `join`, for the gradients that `sum` and `diag` gave.
template <class T>
void split(const Call<T>& call, const Joined<T>& joined, const Joined<T>& sum,
           const Joined<T>& diag) {
  const auto j = Joining<T>::of(call);
  const Index depth = j.channels * j.area, pixels = j.channels * j.plane;
  double* const moments = call.workspace->template take<double>(j.n + j.m);
  const T scale = j.scale();
  parallel_bands(call.threads, j.n + j.m, [&](Index begin, Index end) {
    for (Index i = begin; i < lesser(end, j.n); ++i) {
      const Index at = j.places(i, j.plane);
      auto both = [&](Index u) { return sum.x[at + u] + diag.x[at + u]; };
      if (T* const dx = j.grad.x)
        for (Index u = 0; u < pixels; ++u) dx[i * pixels + u] = both(u - pixels);
      moments[i] =
          total_of(j.axes * j.plane, [&](Index u) { return double(joined.x[at + u]) * both(u); });
    }
    for (Index i = greater(begin - j.n, 0); i < end - j.n; ++i) {
      const Index at = j.places(i, j.area);
      if (j.grad.z) copy(j.grad.z + i * depth, sum.z + at - depth, depth);
      for (Index axis = 0; axis < j.axes; ++axis)
        j.write_location_gradient(sum, 2 * i + axis, scale);
      moments[j.n + i] = total_of(
          j.axes * j.area, [&](Index u) { return double(joined.z[at + u]) * sum.z[at + u]; });
    }
  });
  for (Index p = 0; p < j.positions; ++p) j.write_weight_gradient(sum, diag, p);
  j.write_scalar_gradients(joined, sum, diag,
                           total_of(j.n + j.m, [&](Index i) { return moments[i]; }));
}

// `pairs`, but an image that is one patch has no distances. Every scalar's gradient is wanted.
template <class T>
void diag_of_head(const Call<T>& call) {
  const Shape& s = call.shape;
  if (s.positions() > 1) return pairs(call);
  const T w = *call.value.w, variance = *call.value.variance;
  for (Index p = 0; !call.backward && p < s.n; ++p) call.value.out[p] = variance * w * w;
  if (!call.backward) return;
  const double total = total_of(s.n, [&](Index p) { return double(call.grad.out[p]); });
  if (call.grad.x) clear(call.grad.x, s.n * s.pixels());
  *call.grad.w = 2 * variance * w * total;
  *call.grad.variance = w * w * total;
  *call.grad.lengthscale = 0;
}

// S_r as a dense matrix.
template <class T>
void unpack_stored(const Call<T>& call, Index r, Matrix<T> lower) {
  const Index m = call.shape.m;
  for (Index i = 0; i < m; ++i) {
    const T* const row = call.value.raw_q_lower + r * triangle(m) + triangle(i);
    T* __restrict const to = lower[i];
    for (Index j = 0; j < i; ++j) to[j] = T(kOffDiagonalScale) * row[j];
    clear(to + i, lesser(kTriangleMargin, m - i));
  }
  for_each_exponential(call.value.log_q_diag + r * m, m, 1,
                       [&](Index i, double value) { lower[i][i] = value; });
}

// The squared norms of a matrix's columns, padding included.
template <class T>
void column_norms(T* norms, Matrix<T> matrix, Index rows, Index columns) {
  constexpr Index kRun = 16;  // short sums round less
  for (Index p = 0; p < columns; p += kLanes<T>) {
    Vec<T> total{};
    for (Index first = 0; first < rows; first += kRun) {
      Vec<T> sum{};
      for (Index i = first; i < lesser(rows, first + kRun); ++i)
        sum = multiply_add(load(matrix[i] + p), load(matrix[i] + p), sum);
      total += sum;
    }
    store(norms + p, total);
  }
}

template <class T>
void head_forward(const Call<T>& call) {
  const Index n = call.shape.n, m = call.shape.m, outputs = call.shape.r;
  Workspace& workspace = *call.workspace;
  T* buffer = call.value.saved;
  if (!buffer) buffer = workspace.take<T>(HeadMemory<T>(call.shape, nullptr, false).size);
  const HeadMemory<T> memory(call.shape, buffer, call.value.saved);
  join(call, memory.joined);
  sum_forward(inner_call(call, memory.joined, {}, memory.k, memory.of_sum));
  diag_of_head(inner_call<T>(call, memory.joined.without_z(), {}, memory.open, nullptr));

  const Matrix<T> k = pack_transposed(call, memory.k, n, m), a = memory.a;
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    product(a, Strided<T>{call.value.whitener, m, 1}, k, {begin, end}, n, m, kLowerA);
  });

  const Index workers = lesser(call.threads, outputs);
  const PerWorker<T> factors(workspace, workers, m, m), scratch(workspace, workers, m, kHeadImages);
  const Matrix<T> mean = take_matrix<T>(workspace, outputs, n);
  const Matrix<T> norms = take_matrix<T>(workspace, outputs + 1, n);  // of each t_r, and of a
  parallel_for(call.threads, workers, [&](Index worker) {
    const Rows own(outputs * worker / workers, outputs * (worker + 1) / workers);
    if (worker == 0) column_norms(norms[outputs], a, m, n);
    product(mean, Strided<T>{call.value.q_mu, m, 1}, a, own, n, m);
    for (Index r = own.begin; r < own.end; ++r) {
      unpack_stored(call, r, factors[worker]);
      for (Index p = 0; p < n; p += kHeadImages) {
        const Index count = lesser(kHeadImages, n - p);
        const Matrix<T> t = memory.t.data ? memory.t.from(r * m, p) : scratch[worker];
        product(t, transposed(factors[worker]), a.from(0, p), m, count, m, kUpperA);
        column_norms(norms[r] + p, t, m, count);
      }
    }
  });
  for (Index p = 0; p < n; ++p) memory.open[p] = clipped(memory.open[p] - norms[outputs][p]);
  for (Index r = 0; r < outputs; ++r) add(norms[r], memory.open, n);
  transpose(Matrix<T>{call.value.out, outputs}, mean, outputs, n);
  transpose(Matrix<T>{call.value.var, outputs}, norms, outputs, n);
}

// Writes the gradients of q_mu and S, and returns each worker's share of da, as (M, N).
template <class T>
PerWorker<T> through_posterior(const Call<T>& call, const HeadMemory<T>& memory) {
  const Index n = call.shape.n, m = call.shape.m, outputs = call.shape.r;
  const Index workers = lesser(call.threads, outputs);
  const Tensors<T>& grad = call.grad;
  Workspace& workspace = *call.workspace;
  const Matrix<T> a = memory.a, a_rows = take_matrix<T>(workspace, n, m);
  const Matrix<T> dmean = pack_transposed(call, grad.out, n, outputs);
  const Matrix<T> dvar = pack_transposed(call, grad.var, n, outputs);
  const Matrix<T> dq_mu = take_matrix<T>(workspace, outputs, m);
  const PerWorker<T> da(workspace, workers, m, n), factors(workspace, workers, m, m);
  const PerWorker<T> dt(workspace, workers, m, kHeadImages), ds(workspace, workers, m, m);
  const PerWorker<T> dt_rows(workspace, workers, kHeadImages, m);
  const bool wants_s = grad.log_q_diag || grad.raw_q_lower;
  if (grad.q_mu) transpose(a_rows, a, m, n), clear_padding(a_rows, n, m);

  auto through_output = [&](Index worker, Index r) {
    const Matrix<T> lower = factors[worker], g = dt[worker];
    unpack_stored(call, r, lower);
    for (Index p = 0; p < n; p += kHeadImages) {
      const Index count = lesser(kHeadImages, n - p);
      const Matrix<T> t = memory.t.data ? memory.t.from(r * m, p) : g;
      if (!memory.t.data) product(t, transposed(lower), a.from(0, p), m, count, m, kUpperA);
      for (Index i = 0; i < m; ++i)
        for (Index q = 0; q < count; q += kLanes<T>)
          store(g[i] + q, 2 * load(dvar[r] + p + q) * load(t[i] + q));
      product(da[worker].from(0, p), plain(lower), g, m, count, m, kAdd | kLowerA);
      if (!wants_s) continue;
      transpose(dt_rows[worker], g, m, count);
      clear_padding(dt_rows[worker], count, m);
      product(ds[worker], plain(a.from(0, p)), dt_rows[worker], m, m, count,
              kLowerC | (p ? kAdd : 0));
    }
    for (Index i = 0; i < m; ++i) {
      const T* const row = ds[worker][i];
      if (grad.log_q_diag) grad.log_q_diag[r * m + i] = row[i] * lower[i][i];
      if (!grad.raw_q_lower) continue;
      T* __restrict const to = grad.raw_q_lower + r * triangle(m) + triangle(i);
      for (Index j = 0; j < i; ++j) to[j] = T(kOffDiagonalScale) * row[j];
    }
  };
  parallel_for(call.threads, workers, [&](Index worker) {
    const Rows own(outputs * worker / workers, outputs * (worker + 1) / workers);
    product(da[worker], Strided<T>{call.value.q_mu + own.begin * m, 1, m}, dmean.from(own.begin), m,
            n, own.end - own.begin);
    if (grad.q_mu) product(dq_mu, plain(dmean), a_rows, own, m, n);
    for (Index r = own.begin; r < own.end; ++r) {
      if (grad.q_mu) copy(grad.q_mu + r * m, dq_mu[r], m);
      through_output(worker, r);
    }
  });
  return da;
}

template <class T>
void head_backward(const Call<T>& call) {
  const Shape& s = call.shape;
  const Index n = s.n, m = s.m;
  Workspace& workspace = *call.workspace;
  const HeadMemory<T> memory(s, call.value.saved, true);
  const PerWorker<T> partial_da = through_posterior(call, memory);
  T *const dopen = workspace.take<T>(n), *const dk = workspace.take<T>(n * m);
  for (Index p = 0; p < n; ++p) {
    const T total = total_of(s.r, [&](Index r) { return call.grad.var[p * s.r + r]; });
    dopen[p] = through_clip(total, memory.open[p]);
  }

  const Matrix<T> da = partial_da[0], k = pack(call, memory.k, n, m);
  const Matrix<T> dw = take_matrix<T>(workspace, m, m),
                  dk_columns = take_matrix<T>(workspace, m, n);
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      T* __restrict const row = partial_da.total(i);
      for (Index p = 0; p < n; ++p) row[p] -= 2 * dopen[p] * memory.a[i][p];
    }
    if (!call.grad.whitener) return;
    product(dw, plain(da), k, {begin, end}, m, n, kLowerC);
    for (Index i = begin; i < end; ++i) {
      copy(call.grad.whitener + i * m, dw[i], i + 1);
      clear(call.grad.whitener + i * m + i + 1, m - i - 1);
    }
  });
  parallel_bands(call.threads, m, [&](Index begin, Index end) {
    product(dk_columns, Strided<T>{call.value.whitener, 1, m}, da, {begin, end}, n, m, kUpperA);
    transpose(Matrix<T>{dk + begin, m}, dk_columns.from(begin), end - begin, n);
  });

  const Joined<T> of_sum = inner_gradients(call, true), of_diag = inner_gradients(call, false);
  sum_backward(inner_call(call, memory.joined, of_sum, dk, memory.of_sum));
  diag_of_head(inner_call<T>(call, memory.joined.without_z(), of_diag, dopen, nullptr));
  split(call, memory.joined, of_sum, of_diag);
}

}  // namespace dcgp::DCGP_ISA
