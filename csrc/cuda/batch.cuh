// prepare_batch, with a thread for each value. The filter reads raw pixels through the cache.
#pragma once

#include "../batch.h"
#include "patches.cuh"

namespace dcgp::cuda {

template <class T, class Raw>
__device__ __forceinline__ T prepared(const Batch<T>& batch, const Raw* pixels, Pixel at) {
  const MovedAxis down = batch.rows(at.image), across = batch.columns(at.image);
  if (down.cuts(at.row) && across.cuts(at.column)) return 0;
  const Raw* plane = pixels + batch.plane(at.image, 0);
  const int area = batch.height * batch.width;
  if (!batch.zca) {
    const int source = down.source(at.row) * batch.width + across.source(at.column);
    const T value = plane[Index(at.channel) * area + source];
    return (value - batch.mean[at.channel]) / batch.deviation[at.channel];
  }
  unsigned columns[kZcaSide];
#pragma unroll
  for (int j = 0; j < kZcaSide; ++j) columns[j] = across.source(at.column + j - kZcaSide / 2);
  T sum = 0;
  const T* taps = batch.taps(at.channel, 0);
#pragma unroll 1
  for (int from = 0; from < batch.channels; ++from, plane += area) {
    const T mean = batch.mean[from];
    T part = 0;
#pragma unroll 1
    for (int i = 0; i < kZcaSide; ++i, taps += kZcaSide) {
      const Raw* row = plane + down.source(at.row + i - kZcaSide / 2) * batch.width;
#pragma unroll
      for (int j = 0; j < kZcaSide; ++j) part += taps[j] * (T(row[columns[j]]) - mean);
    }
    sum += part / batch.deviation[from];
  }
  return sum;
}

template <class T>
void batch_forward(const Call<T>& call) {
  const Batch<T> batch(call);
  const Pixels pixels(batch.channels, batch.height, batch.width);
  T* out = call.value.out;
  for_each(call, batch.plane(batch.n, 0), [=] __device__(Index i) {
    const Pixel at = pixels(i);
    out[i] = batch.reals ? prepared(batch, batch.reals, at) : prepared(batch, batch.bytes, at);
  });
}

template <class T>
void batch_backward(const Call<T>& call) {
  const Batch<T> batch(call);
  const Pixels pixels(batch.channels, batch.height, batch.width);
  T *upstream = call.grad.out, *gradient = call.grad.x;
  if (!gradient) return;
  for_each(call, batch.plane(batch.n, 0), [=] __device__(Index i) {
    const Pixel at = pixels(i);
    gradient[i] = batch.gradient(upstream, at.image, at.channel, at.row, at.column);
  });
}

}  // namespace dcgp::cuda
