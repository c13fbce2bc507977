// The likelihoods of classes. A thread takes whole rows.
#pragma once

#include "../classes.h"
#include "matrix.h"

namespace dcgp::DCGP_ISA {

template <class T>
struct OneLane : SingleValues<T> {
  static constexpr int kStep = 1;
  explicit OneLane(int count) : SingleValues<T>{count} {}

  static int first() { return 0; }
  static T sum(T value) { return value; }
};

template <class T>
struct VectorLanes {
  using Values = Vec<T>;
  static constexpr int kStep = kLanes<T>;
  int count;  // of the values in a row

  static int first() { return 0; }

  // Lanes past the row's end hold `beyond`.
  DCGP_INLINE Values get(const T* row, int r, T beyond) const {
    if (r + kStep <= count) return load(row + r);
    T lanes[kStep];
#pragma omp simd
    for (int i = 0; i < kStep; ++i) lanes[i] = i < count - r ? (row + r)[i] : beyond;
    return load(lanes);
  }
  DCGP_INLINE void put(T* row, int r, Values values) const {
    if (r + kStep <= count) return store(row + r, values);
    T lanes[kStep];
    store(lanes, values);
#pragma omp simd
    for (int i = 0; i < kStep; ++i)
      if (i < count - r) (row + r)[i] = lanes[i];
  }
  DCGP_INLINE Values inside(int r) const {
    Values values;
    for (int i = 0; i < kStep; ++i) values[i] = r + i < count;
    return values;
  }
  static DCGP_INLINE Values one_hot(int r, int label) {
    Values values{};
    if (label >= r && label < r + kStep) values[label - r] = 1;
    return values;
  }

  static DCGP_INLINE Values sqrt(Values values) {
    T lanes[kStep];
    store(lanes, values);
#pragma omp simd
    for (int i = 0; i < kStep; ++i) lanes[i] = math::sqrt(lanes[i]);
    return load(lanes);
  }
  static DCGP_INLINE Values log(Values values) {
    for (int i = 0; i < kStep; ++i) values[i] = math::log(T(values[i]));
    return values;
  }
  static DCGP_INLINE Values exp(Values values) {
    return exp2_negative<T>(values * T(1.44269504088896340736));
  }
  static DCGP_INLINE T sum(Values values) { return sum_lanes<T>(values); }
  static DCGP_INLINE T max(Values values) {
    T most = values[0];
    for (int i = 1; i < kStep; ++i) most = values[i] > most ? values[i] : most;
    return most;
  }
};

constexpr Index kWorthThreads = 1 << 14;  // terms; fewer are done before a thread wakes

template <class T, class Likelihood, class Team>
void classes_forward(const Call<T>& call) {
  const ClassRows<T> all(call);
  const int threads = all.rows * all.classes * all.points < kWorthThreads ? 1 : call.threads;
  parallel_bands(threads, all.rows, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      const ClassRow<T> row(all, i);
      const T value = Likelihood::of(all, row, i, Team{all.classes});
      all.out[i] = row.known ? value : T(NAN);
    }
  });
}

template <class T>
constexpr auto softmax_forward = classes_forward<T, Softmax, VectorLanes<T>>;
template <class T>
constexpr auto robust_max_forward = classes_forward<T, RobustMax, OneLane<T>>;

template <class T>
void classes_backward(const Call<T>& call) {
  const ClassRows<T> all(call);
  for (Index row = 0; row < all.rows; ++row)
    for (Index i = row * all.classes; i < (row + 1) * all.classes; ++i)
      all.scale(row, i, call.grad.out, call.grad.mean, call.grad.var);
}

template <class T, bool kBackward>
void softmax_moments(const Call<T>& call) {
  const SoftmaxMoments<T> all(call);
  const int threads = all.rows * all.classes * all.points < kWorthThreads ? 1 : call.threads;
  parallel_bands(threads, all.rows, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) all.template of<kBackward>(i, VectorLanes<T>{all.points});
  });
}

inline Index classes_saved(const Shape& shape) { return ClassRows<float>::count_saved(shape); }

}  // namespace dcgp::DCGP_ISA
