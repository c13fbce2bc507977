// head: four launches forward and up to five back, beside those of `sum` and `diag`. S is read in
// its packed form.
#pragma once

#include "../head.h"
#include "pairs.cuh"
#include "square.cuh"
#include "sum.cuh"

namespace dcgp::cuda {

// What the forward pass leaves for the backward pass.
template <class T>
struct HeadMemory {
  Joined<T> joined;
  T *k, *a;     // (N, M)
  T *open, *t;  // (N): diag - |a|^2, clipped; (R, N, M), or null
  T *of_sum, *of_diag;
  Index size;

  template <class Policy>
  static HeadMemory in(T* buffer, const Shape& s, bool saves) {
    Carver<T> from{buffer};
    return {Joined<T>::carve(from, s, true, true),
            from.take(s.n * s.m),
            from.take(s.n * s.m),
            from.take(s.n),
            from.take(saves * s.r * s.n * s.m),
            from.take(saves * sum_saved<Policy>(joined_shape(s))),
            from.take(saves * few_pairs_saved(joined_shape(s))),
            from.used};
  }
};

template <class Policy, class T = typename Policy::Real>
Index head_saved(const Shape& s) {
  return HeadMemory<T>::template in<Policy>(nullptr, s, true).size;
}

template <class T>
struct PackedFactors {
  const T *log_q_diag, *raw_q_lower;
  Index m;

  __device__ __forceinline__ T operator()(Index r, Index i, Index j) const {
    if (j >= i) return j > i ? 0 : math::exp(log_q_diag[r * m + i]);
    return T(kOffDiagonalScale) * raw_q_lower[r * triangle(m) + triangle(i) + j];
  }
};

// Into how many parts to cut a loop of `steps`, so that a launch of `count` squares fills a card.
inline int head_parts(Index count, Index steps) { return lesser(steps, ceil_div(1024, count)); }

template <class T>
void join(const Call<T>& call, Joined<T> joined) {
  const auto j = Joining<T>::of(call);
  const Index all = j.channels + j.axes, of_x = j.n * all * j.plane, of_z = j.m * all * j.area;
  auto element = [=] __device__(Index t) {
    const bool is_x = t < of_x;
    const Index size = is_x ? j.plane : j.area, at = is_x ? t : t - of_x, i = at / (all * size);
    const Index past = at - j.places(i, size), axis = past >= size, pixel = past - axis * size;
    (is_x ? joined.x : joined.z)[at] =
        past < 0 ? (is_x ? j.value.x : j.value.z)[at - i * j.axes * size]
                 : (is_x ? j.x_place(axis, pixel) : j.z_place(i, axis, pixel)) * j.scale();
  };
  run_jobs(call, each(of_x + of_z, element),
           each(j.positions, [=] __device__(Index p) { j.write_weight(joined, p); }));
}

// The opposite of `join`, for the gradients that `sum` and `diag` gave.
template <class T>
void split(const Call<T>& call, Joined<T> joined, Joined<T> sum, Joined<T> diag) {
  const auto j = Joining<T>::of(call);
  const Index pixels = j.channels * j.plane, depth = j.channels * j.area;
  const Index of_x = j.grad.x ? j.n * pixels : 0, of_z = j.grad.z ? j.m * depth : 0;
  auto element = [=] __device__(Index t) {
    if (t < of_x) {
      const Index at = t + t / pixels * j.axes * j.plane;
      j.grad.x[t] = sum.x[at] + diag.x[at];
    } else if ((t -= of_x) < of_z) {
      j.grad.z[t] = sum.z[t + t / depth * j.axes * j.area];
    } else if ((t -= of_z) < j.positions) {
      j.write_weight_gradient(sum, diag, t);
    } else {
      j.write_location_gradient(sum, t - j.positions, j.scale());
    }
  };
  // The position channels' share in the scalars' gradients: from each image, and each inducing
  // patch.
  const Index rows = j.axes ? j.n + j.m : 0;
  T* const moments = call.workspace->template take<T>(rows);
  const auto of_images = sums(
      j.axes ? j.n : 0, j.axes * j.plane,
      [=] __device__(Index i, int t) {
        const Index at = j.places(i, j.plane) + t;
        return joined.x[at] * (sum.x[at] + diag.x[at]);
      },
      [=] __device__(Index i, T total) { moments[i] = total; });
  const auto of_inducing = sums(
      j.axes ? j.m : 0, j.axes * j.area,
      [=] __device__(Index i, int t) {
        const Index at = j.places(i, j.area) + t;
        return joined.z[at] * sum.z[at];
      },
      [=] __device__(Index i, T total) { moments[j.n + i] = total; });
  const auto moment = [=] __device__(Index, int row) { return moments[row]; };
  const auto scalars = [=] __device__(Index, T total) {
    j.write_scalar_gradients(joined, sum, diag, total);
  };
  // Without positions, the scalars have nothing to wait for.
  run_jobs(call, of_images, of_inducing, sums(!rows, 0, moment, scalars),
           each(of_x + of_z + j.positions + j.m * j.axes, element));
  run_jobs(call, sums(rows > 0, rows, moment, scalars));
}

// From k and the prior variances to the results.
template <class T>
void head_moments(const Call<T>& call, const HeadMemory<T>& kept, const T* prior) {
  const Index n = call.shape.n, m = call.shape.m, outputs = call.shape.r;
  Workspace& workspace = *call.workspace;
  const T *w = call.value.whitener, *q_mu = call.value.q_mu;
  run_squares<T>(call.stream, blocks(squares(n) * squares(m), [=] __device__(Index block) {
                   auto s = Square<T>::at(block, n, m);
                   s.template multiply<kTerms, kTerms>(
                       0, lesser(s.left + kSquare, m),
                       [&](Index p, Index k) { return kept.k[p * m + k]; },
                       [&](Index i, Index k) { return w[i * m + k]; });
                   s.for_each([&](Index p, Index i, T value) { kept.a[p * m + i] = value; });
                 }));

  const int parts = head_parts(squares(n) * outputs, squares(m));
  T* const spreads = workspace.take<T>(parts * n * outputs);
  const PackedFactors<T> factor{call.value.log_q_diag, call.value.raw_q_lower, m};
  run_squares<T>(call.stream, blocks(squares(n) * outputs * parts, [=] __device__(Index block) {
                   const int images = squares(n), rest = int(block) / images;
                   const int r = rest % int(outputs), part = rest / int(outputs);
                   Square<T> s{int(block) % images * kSquare, part * kSquare, int(n), int(m), {}};
                   T total = 0;
                   for (; s.left < m; s.left += parts * kSquare) {
                     s.template multiply<kTerms, kSide>(
                         s.left, m, [&](Index p, Index i) { return kept.a[p * m + i]; },
                         [&](Index j, Index i) { return factor(r, i, j); });
                     s.for_each([&](Index p, Index j, T value) {
                       total += value * value;
                       if (kept.t) kept.t[(r * n + p) * m + j] = value;
                     });
                   }
                   total = sum_lanes<kRowThreads>(total);
                   if (s.leads_row()) spreads[(part * n + s.row()) * outputs + r] = total;
                 }));

  T *const mean = call.value.out, *const var = call.value.var;
  run_squares<T>(call.stream, blocks(squares(n) * squares(outputs), [=] __device__(Index block) {
                   auto s = Square<T>::at(block, n, outputs);
                   const auto a = [&](Index p, Index i) { return kept.a[p * m + i]; };
                   s.template multiply<kTerms, kTerms>(
                       0, m, a, [&](Index r, Index i) { return q_mu[r * m + i]; });
                   const T explained =
                       s.row_sum(m, [&](Index p, Index i) { return a(p, i) * a(p, i); });
                   s.for_each([&](Index p, Index r, T value) {
                     const T open = clipped(prior[p] - explained);
                     if (r == 0) kept.open[p] = open;
                     mean[p * outputs + r] = value;
                     var[p * outputs + r] = open + sum_series(0, parts, 1, [&](Index part) {
                                              return spreads[(part * n + p) * outputs + r];
                                            });
                   });
                 }));
}

template <class Policy, class T = typename Policy::Real>
void head_forward(const Call<T>& call) {
  using Memory = HeadMemory<T>;
  Workspace& workspace = *call.workspace;
  T* buffer = call.value.saved;
  if (!buffer)
    buffer = workspace.take<T>(Memory::template in<Policy>(nullptr, call.shape, false).size);
  const Memory kept = Memory::template in<Policy>(buffer, call.shape, call.value.saved);
  T* const prior = workspace.take<T>(call.shape.n);
  join(call, kept.joined);
  sum_forward<Policy>(inner_call(call, kept.joined, {}, kept.k, kept.of_sum));
  pairs_forward(inner_call<T>(call, kept.joined.without_z(), {}, prior, kept.of_diag));
  head_moments(call, kept, prior);
}

// The way back, to the gradients of k and of the prior variances.
template <class T>
void through_head_moments(const Call<T>& call, const HeadMemory<T>& kept, T* dk, T* dopen) {
  const Index n = call.shape.n, m = call.shape.m, outputs = call.shape.r;
  Workspace& workspace = *call.workspace;
  const PackedFactors<T> factor{call.value.log_q_diag, call.value.raw_q_lower, m};
  const T *w = call.value.whitener, *q_mu = call.value.q_mu;
  const T *dmean = call.grad.out, *dvar = call.grad.var;
  T *const dw = call.grad.whitener, *const dq_mu = call.grad.q_mu;
  T *const d_diagonal = call.grad.log_q_diag, *const d_lower = call.grad.raw_q_lower;
  const int of_a = squares(n) * squares(m), of_s = squares(m) * squares(m);
  const int parts = head_parts(of_a, outputs);
  T *const partial_da = workspace.take<T>(parts * n * m), *const da = workspace.take<T>(n * m);

  // Some of the outputs' share in da: 2 sum_r dvar_r S_r t_r.
  auto share_of_da = [=] __device__(Index block) {
    auto s = Square<T>::at(int(block) % of_a, n, m), total = s;
    const int part = int(block) / of_a;
    for (Index r = part; r < outputs; r += parts) {
      s.template multiply<kTerms, kTerms>(
          0, lesser(s.left + kSquare, m),
          [&](Index p, Index j) { return kept.t[(r * n + p) * m + j]; },
          [&](Index i, Index j) { return factor(r, i, j); });
      const T slope = s.row() < n ? 2 * dvar[s.row() * outputs + r] : 0;
      total.values[0] += slope * s.values[0], total.values[1] += slope * s.values[1];
    }
    total.for_each([&](Index p, Index i, T value) { partial_da[(part * n + p) * m + i] = value; });
  };
  auto of_factor = [=] __device__(Index block) {
    auto s = Square<T>::at(int(block) % of_s, m, m);
    const Index r = int(block) / of_s;
    if (s.left > s.top) return;
    s.template multiply<kSide, kSide>(
        0, n, [&](Index i, Index p) { return kept.a[p * m + i]; },
        [&](Index j, Index p) { return 2 * dvar[p * outputs + r] * kept.t[(r * n + p) * m + j]; });
    s.for_each([&](Index i, Index j, T value) {
      if (j == i && d_diagonal) d_diagonal[r * m + i] = value * factor(r, i, i);
      if (j < i && d_lower)
        d_lower[r * triangle(m) + triangle(i) + j] = T(kOffDiagonalScale) * value;
    });
  };
  auto of_mean = [=] __device__(Index block) {
    auto s = Square<T>::at(block, outputs, m);
    s.template multiply<kSide, kSide>(
        0, n, [&](Index r, Index p) { return dmean[p * outputs + r]; },
        [&](Index i, Index p) { return kept.a[p * m + i]; });
    s.for_each([&](Index r, Index i, T value) { dq_mu[r * m + i] = value; });
  };
  run_squares<T>(call.stream, blocks(Index(of_a) * parts, share_of_da),
                 blocks(d_diagonal || d_lower ? outputs * of_s : 0, of_factor),
                 blocks(dq_mu ? squares(outputs) * squares(m) : 0, of_mean));

  run_squares<T>(
      call.stream, blocks(of_a, [=] __device__(Index block) {
        auto s = Square<T>::at(block, n, m);
        s.template multiply<kTerms, kSide>(
            0, outputs, [&](Index p, Index r) { return dmean[p * outputs + r]; },
            [&](Index i, Index r) { return q_mu[r * m + i]; });
        const T total = s.row_sum(outputs, [&](Index p, Index r) { return dvar[p * outputs + r]; });
        s.for_each([&](Index p, Index i, T value) {
          const T slope = through_clip(total, kept.open[p]);
          if (i == 0) dopen[p] = slope;
          value += sum_series(0, parts, 1,
                              [&](Index part) { return partial_da[(part * n + p) * m + i]; });
          da[p * m + i] = value - 2 * slope * kept.a[p * m + i];
        });
      }));

  auto of_k = [=] __device__(Index block) {
    auto s = Square<T>::at(block, n, m);
    s.template multiply<kTerms, kSide>(
        s.left, m, [&](Index p, Index i) { return da[p * m + i]; },
        [&](Index j, Index i) { return w[i * m + j]; });
    s.for_each([&](Index p, Index j, T value) { dk[p * m + j] = value; });
  };
  auto of_w = [=] __device__(Index block) {
    auto s = Square<T>::at(block, m, m);
    s.template multiply<kSide, kSide>(
        0, s.left > s.top ? 0 : n, [&](Index i, Index p) { return da[p * m + i]; },
        [&](Index j, Index p) { return kept.k[p * m + j]; });
    s.for_each([&](Index i, Index j, T value) { dw[i * m + j] = j <= i ? value : 0; });
  };
  run_squares<T>(call.stream, blocks(of_a, of_k), blocks(dw ? of_s : 0, of_w));
}

template <class Policy, class T = typename Policy::Real>
void head_backward(const Call<T>& call) {
  const auto kept = HeadMemory<T>::template in<Policy>(call.value.saved, call.shape, true);
  T* const dk = call.workspace->template take<T>(call.shape.n * call.shape.m);
  T* const dopen = call.workspace->template take<T>(call.shape.n);
  through_head_moments(call, kept, dk, dopen);
  const Joined<T> of_sum = inner_gradients(call, true), of_diag = inner_gradients(call, false);
  sum_backward<Policy>(inner_call(call, kept.joined, of_sum, dk, kept.of_sum));
  pairs_backward(inner_call<T>(call, kept.joined.without_z(), of_diag, dopen, kept.of_diag));
  split(call, kept.joined, of_sum, of_diag);
}

}  // namespace dcgp::cuda
