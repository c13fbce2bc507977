// prepare_batch, with a thread for each value. The filter reads raw pixels through the cache.
#pragma once

#include "../batch.h"
#include "launch.cuh"

namespace dcgp::cuda {

struct BatchPlace {
  Index image;
  int channel, row, column;
};

template <class T>
__device__ __forceinline__ BatchPlace place_in(const Batch<T>& batch, Index i) {
  const Index plane = i / (batch.height * batch.width), image = plane / batch.channels;
  const int pixel = i - plane * (batch.height * batch.width);
  return {image, int(plane - image * batch.channels), pixel / batch.width, pixel % batch.width};
}

template <class T>
__device__ __forceinline__ T prepared(const Batch<T>& batch, BatchPlace at) {
  const MovedAxis down = batch.rows(at.image), across = batch.columns(at.image);
  if (down.cuts(at.row) && across.cuts(at.column)) return 0;
  auto centred = [&](int channel, int row, int column) {
    const int pixel = down.source(row) * batch.width + across.source(column);
    const Index i = batch.plane(at.image, channel) + pixel;
    return (batch.reals ? batch.reals[i] : T(batch.bytes[i])) - batch.mean[channel];
  };
  if (!batch.zca) return centred(at.channel, at.row, at.column) / batch.deviation[at.channel];
  T sum = 0;
  for (int from = 0; from < batch.channels; ++from) {
    const T* taps = batch.taps(at.channel, from);
    T part = 0;
#pragma unroll
    for (int tap = 0; tap < kZcaSide * kZcaSide; ++tap)
      part += taps[tap] * centred(from, at.row + tap / kZcaSide - kZcaSide / 2,
                                  at.column + tap % kZcaSide - kZcaSide / 2);
    sum += part / batch.deviation[from];
  }
  return sum;
}

template <class T>
void batch_forward(const Call<T>& call) {
  const Batch<T> batch(call);
  T* out = call.value.out;
  for_each(call.stream, batch.plane(batch.n, 0),
           [=] __device__(Index i) { out[i] = prepared(batch, place_in(batch, i)); });
}

template <class T>
void batch_backward(const Call<T>& call) {
  const Batch<T> batch(call);
  T *upstream = call.grad.out, *gradient = call.grad.x;
  if (!gradient) return;
  for_each(call.stream, batch.plane(batch.n, 0), [=] __device__(Index i) {
    const BatchPlace at = place_in(batch, i);
    gradient[i] = batch.gradient(upstream, at.image, at.channel, at.row, at.column);
  });
}

}  // namespace dcgp::cuda
