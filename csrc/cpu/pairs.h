// patch_rbf_diag and patch_rbf_gram: sum_pq w_p w_q k(a_p, b_q) for pairs of images (a, b).
//
// For a fixed shift between p and q, the squared distances are a box filter of one image of
// squared differences. That takes the patch's area out of the cost, and nothing cancels. Each
// vector lane holds a pair of its own, so no loop over pixels needs a shuffle or a remainder.
#pragma once

#include "lockstep.h"
#include "matrix.h"

namespace dcgp::DCGP_ISA {

// One thread's pairs. Its sums are for a variance and an upstream gradient of one.
template <class T>
class PairLanes {
  using V = Vec<T>;

 public:
  V *a, *b;    // (H, W, C); one array if both images are the same
  V *da, *db;  // likewise: sum_pq w_p w_q slope (b_q - a_p) and its opposite; null if not wanted
  V* dw;       // (P): the derivative of `sum`
  double sum[kLanes<T>];     // sum_pq w_p w_q k
  double moment[kLanes<T>];  // sum_pq w_p w_q slope |a_p - b_q|^2

  void allocate(const Call<T>& call) {
    const Shape& s = call.shape;
    auto take = [&](Index count) { return call.workspace->template take<V>(count); };
    call_ = &call;
    symmetric_ = !call.value.x2;
    a = take(s.pixels());
    b = symmetric_ ? a : take(s.pixels());
    da = call.grad.x || call.grad.x2 ? take(s.pixels()) : nullptr;
    db = symmetric_ || !da ? da : take(s.pixels());
    dw = take(s.positions());
    recent_da_ = da ? take(s.pixels()) : nullptr;
    recent_db_ = symmetric_ || !da ? recent_da_ : take(s.pixels());
    recent_dw_ = take(s.positions());
    line_ = take(s.width);
    boxes_ = take(s.height * s.out_w());
    slopes_ = take(s.positions());
  }

  // Sums over one of `parts` interleaved sets of the shifts. By symmetry, diag needs half.
  void run(Index part, Index parts) {
    const Shape& s = call_->shape;
    clear(sum, kLanes<T>), clear(moment, kLanes<T>), clear(dw, s.positions());
    if (da) clear(da, s.pixels()), clear(db, s.pixels());
    for (Index down = (symmetric_ ? 0 : 1 - s.out_h()) + part; down < s.out_h(); down += parts) {
      clear(recent_dw_, s.positions());
      if (da) clear(recent_da_, s.pixels());
      if (db != da) clear(recent_db_, s.pixels());
      for (Index across = symmetric_ && !down ? 0 : 1 - s.out_w(); across < s.out_w(); ++across) {
        const Shift shift = overlap(down, across);
        filter_rows(shift);
        with_covariance(s.kernel, [&](auto functor) {
          call_->backward ? add_kernels<true>(functor, shift) : add_kernels<false>(functor, shift);
        });
        if (da) pull_pixels(shift);
      }
      add(dw, recent_dw_, s.positions());
      if (da) add(da, recent_da_, s.pixels());
      if (db != da) add(db, recent_db_, s.pixels());
    }
  }

 private:
  // The patches p of a whose partner q, one shift away, lies inside b.
  struct Shift {
    Index rows, columns;              // in patches
    Index pixel_rows, pixel_columns;  // what they cover
    Index p, q;                       // the first position on each side
    Index a_start, b_start;           // the first pixel on each side
    T multiplicity;
  };

  Shift overlap(Index down, Index across) const {
    const Shape& s = call_->shape;
    const Index ay = greater(0, -down), ax = greater(0, -across), by = ay + down, bx = ax + across;
    const Index rows = s.out_h() - ay - by, columns = s.out_w() - ax - bx;
    return {rows,
            columns,
            (rows - 1) * s.stride_h + s.patch_h,
            (columns - 1) * s.stride_w + s.patch_w,
            ay * s.out_w() + ax,
            by * s.out_w() + bx,
            (ay * s.stride_h * s.width + ax * s.stride_w) * s.channels,
            (by * s.stride_h * s.width + bx * s.stride_w) * s.channels,
            T(symmetric_ && (down || across) ? 2 : 1)};
  }

  // out(i, sum of `length` values `step` apart, from values + i * stride), for i < count. The
  // usual lengths are known to the compiler, which then unrolls the sum.
  template <int Known = 7, class Out>
  static DCGP_INLINE void box_sums(const V* values, Index count, Index stride, Index length,
                                   Index step, Out out) {
    if constexpr (Known > 0) {
      if (length != Known)
        return box_sums<(Known > 3 ? Known - 2 : 0)>(values, count, stride, length, step, out);
      length = Known;
    }
    for (Index i = 0; i < count; ++i, values += stride) {
      V total = values[0];
      for (Index k = 1; k < length; ++k) total += values[k * step];
      out(i, total);
    }
  }

  // boxes[y][x]: the squared difference, summed over the channels and a patch's width.
  void filter_rows(const Shift& shift) {
    const Shape s = call_->shape;
    V* const line = line_;
    for (Index y = 0; y < shift.pixel_rows; ++y) {
      const V* left = a + shift.a_start + y * s.width * s.channels;
      const V* right = b + shift.b_start + y * s.width * s.channels;
      for (Index x = 0; x < shift.pixel_columns; ++x, left += s.channels, right += s.channels) {
        V total = (*left - *right) * (*left - *right);
        for (Index c = 1; c < s.channels; ++c)
          total = multiply_add(left[c] - right[c], left[c] - right[c], total);
        line[x] = total;
      }
      V* boxes = boxes_ + y * shift.columns;
      box_sums(line, shift.columns, s.stride_w, s.patch_w, 1,
               [&](Index x, V total) { boxes[x] = total; });
    }
  }

  template <bool Backward, class Functor>
  void add_kernels(Functor functor, const Shift& shift) {
    const Shape s = call_->shape;
    const V scale = splat(T(distance_scale<Functor, double>(functor, *call_->value.lengthscale)));
    const T multiplicity = shift.multiplicity;
    WideSum<T> shift_sum;  // weights of either sign may cancel
    V shift_moment{};
    for (Index y = 0, out_w = s.out_w(); y < shift.rows; ++y) {
      const Index p = shift.p + y * out_w, q = shift.q + y * out_w;
      const T *w_p = call_->value.w + p, *w_q = call_->value.w + q;
      V *dw_p = recent_dw_ + p, *dw_q = recent_dw_ + q, *slopes = slopes_ + y * shift.columns;
      V row_moment{};
      box_sums(boxes_ + y * s.stride_h * shift.columns, shift.columns, 1, s.patch_h, shift.columns,
               [&](Index x, V squared) __attribute__((always_inline)) {
                 const auto correlation = correlation_of<T>(functor, squared * scale);
                 const V k = correlation.value * multiplicity;
                 const V half = k * w_q[x];
                 shift_sum.add(half, w_p[x]);
                 if constexpr (Backward) {
                   const V term = correlation.slope * multiplicity * w_q[x] * w_p[x];
                   row_moment = multiply_add(term, squared, row_moment);
                   dw_q[x] = multiply_add(k, splat(w_p[x]), dw_q[x]);
                   dw_p[x] += half;
                   slopes[x] = term;
                 }
               });
      shift_moment += row_moment;
    }
    for (Index lane = 0; lane < kLanes<T>; ++lane) {
      sum[lane] += shift_sum[lane];
      moment[lane] += shift_moment[lane];
    }
  }

  // The box filter in reverse: each pixel collects the slopes of the patches that cover it.
  void pull_pixels(const Shift& shift) {
    const Shape s = call_->shape;
    V* const line = line_;
    for (Index y = 0; y < shift.pixel_rows; ++y) {
      const Index first = ceil_div(greater(0, y - s.patch_h + 1), s.stride_h);
      const Index end = lesser(shift.rows, y / s.stride_h + 1);
      clear(line, shift.pixel_columns);
      for (Index x = 0; x < shift.columns; ++x) {
        V total{};
        for (Index row = first; row < end; ++row) total += slopes_[row * shift.columns + x];
        for (Index j = 0; j < s.patch_w; ++j) line[x * s.stride_w + j] += total;
      }
      const Index row = y * s.width * s.channels;
      const V *left = a + shift.a_start + row, *right = b + shift.b_start + row;
      V *d_left = recent_da_ + shift.a_start + row, *d_right = recent_db_ + shift.b_start + row;
      for (Index x = 0, i = 0; x < shift.pixel_columns; ++x) {
        const V slope = line[x];
        for (Index c = 0; c < s.channels; ++c, ++i) {
          const V pull = slope * (right[i] - left[i]);
          d_left[i] += pull;
          d_right[i] -= pull;
        }
      }
    }
  }

  const Call<T>* call_;
  bool symmetric_;
  V *recent_da_, *recent_db_, *recent_dw_;  // over one row of shifts, for a low rounding error
  V *line_, *boxes_, *slopes_;
};

// Calls visit(offset in a (C, H, W) image, offset in a (H, W, C) one) for every value.
template <class Visit>
void for_each_pixel(const Shape& s, Visit visit) {
  for (Index c = 0, area = s.height * s.width; c < s.channels; ++c)
    for (Index u = 0; u < area; ++u) visit(c * area + u, u * s.channels + c);
}

template <class T>
void pairs(const Call<T>& call) {
  const Shape& s = call.shape;
  const Tensors<T>&value = call.value, &grad = call.grad;
  const bool gram = call.value.x2;
  const Index partners = gram ? s.m : 1, count = s.n * partners;
  const Index groups = ceil_div(count, kLanes<T>);
  const Index parts = lesser(s.out_h(), ceil_div(call.threads, groups));
  const int threads = lesser(call.threads, groups * parts);
  PairLanes<T>* all = call.workspace->template take<PairLanes<T>>(threads);
  for (int slot = 0; slot < threads; ++slot) all[slot].allocate(call);
  auto zeros = [&](Index size) {
    double* values = call.workspace->template take<double>(size);
    clear(values, size);
    return values;
  };
  double* sums = zeros(s.positions() + 2);  // dw, then the two scalars
  // In gram, an image's gradient is a sum over any number of partners.
  double* dx = gram && grad.x ? zeros(s.n * s.pixels()) : nullptr;
  double* dx2 = grad.x2 ? zeros(s.m * s.pixels()) : nullptr;
  double totals[kLanes<T>];  // of the group being merged; its parts may cancel

  auto work = [&](int slot, Index item) {
    PairLanes<T>& lanes = all[slot];
    for (Index lane = 0; lane < kLanes<T>; ++lane) {
      const Index pair = lesser(item / parts * kLanes<T> + lane, count - 1);
      const T* a = value.x + pair / partners * s.pixels();
      for_each_pixel(s, [&](Index from, Index to) { lanes.a[to][lane] = a[from]; });
      if (!gram) continue;
      const T* b = value.x2 + pair % partners * s.pixels();
      for_each_pixel(s, [&](Index from, Index to) { lanes.b[to][lane] = b[from]; });
    }
    lanes.run(item % parts, parts);
  };

  const double variance = *value.variance, lengthscale = *value.lengthscale;
  auto merge = [&](int slot, Index item) {
    const PairLanes<T>& lanes = all[slot];
    const Index first = item / parts * kLanes<T>;
    for (Index lane = 0, pair = first; lane < kLanes<T> && pair < count; ++lane, ++pair) {
      if (!call.backward) {
        totals[lane] = (item % parts ? totals[lane] : 0) + lanes.sum[lane];
        value.out[pair] = variance * totals[lane];
        continue;
      }
      const double upstream = grad.out[pair];
      for (Index p = 0, end = s.positions(); p < end; ++p) sums[p] += upstream * lanes.dw[p][lane];
      sums[s.positions()] += upstream * lanes.moment[lane];
      sums[s.positions() + 1] += upstream * lanes.sum[lane];
      const double factor = upstream * variance / (lengthscale * lengthscale);
      auto add_image = [&](auto* image, const Vec<T>* pulls) {
        for_each_pixel(s, [&](Index to, Index from) { image[to] += factor * pulls[from][lane]; });
      };
      if (grad.x && !gram) {
        if (item % parts == 0) clear(grad.x + pair * s.pixels(), s.pixels());
        add_image(grad.x + pair * s.pixels(), lanes.da);
      }
      if (dx) add_image(dx + pair / partners * s.pixels(), lanes.da);
      if (dx2) add_image(dx2 + pair % partners * s.pixels(), lanes.db);
    }
  };
  parallel_ordered(threads, groups * parts, work, merge);

  for (Index i = 0; dx && i < s.n * s.pixels(); ++i) grad.x[i] = dx[i];
  for (Index i = 0; dx2 && i < s.m * s.pixels(); ++i) grad.x2[i] = dx2[i];
  for (Index p = 0; grad.w && p < s.positions(); ++p) grad.w[p] = variance * sums[p];
  if (grad.lengthscale)
    *grad.lengthscale = sums[s.positions()] * variance / (lengthscale * lengthscale * lengthscale);
  if (grad.variance) *grad.variance = sums[s.positions() + 1];
}

}  // namespace dcgp::DCGP_ISA
