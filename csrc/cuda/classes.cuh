// The likelihoods of classes, with a warp for each row.
#pragma once

#include "../classes.h"
#include "launch.cuh"

namespace dcgp::cuda {

template <class T>
struct WarpLanes : SingleValues<T> {
  static constexpr int kStep = kWarp;

  static __device__ __forceinline__ int first() { return threadIdx.x % kWarp; }
  static __device__ __forceinline__ T sum(T value) { return sum_lanes(value); }
  static __device__ __forceinline__ T max(T value) {
#pragma unroll
    for (int mask = kWarp / 2; mask > 0; mask /= 2) {
      const T other = __shfl_xor_sync(~0u, value, mask);
      value = other > value ? other : value;
    }
    return value;
  }
};

template <class T, class Likelihood>
void classes_forward(const Call<T>& call) {
  const ClassRows<T> all(call);
  for_each(call, all.rows * kWarp, [=] __device__(Index i) {
    const ClassRow<T> row(all, i / kWarp);
    const T value = Likelihood::of(all, row, i / kWarp, WarpLanes<T>{{all.classes}});
    if (i % kWarp == 0) all.out[i / kWarp] = row.known ? value : T(NAN);
  });
}

template <class T>
void classes_backward(const Call<T>& call) {
  const ClassRows<T> all(call);
  T *upstream = call.grad.out, *by_mean = call.grad.mean, *by_var = call.grad.var;
  for_each(call, all.rows * all.classes,
           [=] __device__(Index i) { all.scale(i / all.classes, i, upstream, by_mean, by_var); });
}

template <class T, bool kBackward>
void softmax_moments(const Call<T>& call) {
  const SoftmaxMoments<T> all(call);
  for_each(call, all.rows * kWarp, [=] __device__(Index i) {
    all.template of<kBackward>(i / kWarp, WarpLanes<T>{{all.points}});
  });
}

}  // namespace dcgp::cuda
