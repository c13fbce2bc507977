// prepare_batch. A thread moves and standardises an image into planes with a repeated edge, and
// filters them as if each were one long row.
#pragma once

#include "../batch.h"
#include "matrix.h"

namespace dcgp::DCGP_ISA {

constexpr int kFilterVectors = 8;

// One channel of the whitened image, with the rows as far apart as those of `planes`.
template <class T>
void whiten_plane(const Batch<T>& batch, int channel, Matrix<T> planes, Index pitch, T* out) {
  for (Index first = 0; first < batch.height * pitch; first += kFilterVectors * kLanes<T>) {
    Vec<T> sums[kFilterVectors] = {};
    for (int from = 0; from < batch.channels; ++from) {
      for (int tap = 0; tap < kZcaSide * kZcaSide; ++tap) {
        const Vec<T> weight = splat(batch.taps(channel, from)[tap]);
        const T* source = planes[from] + first + tap / kZcaSide * pitch + tap % kZcaSide;
#pragma GCC unroll 8
        for (int k = 0; k < kFilterVectors; ++k)
          sums[k] = multiply_add(weight, load(source + k * kLanes<T>), sums[k]);
      }
    }
#pragma GCC unroll 8
    for (int k = 0; k < kFilterVectors; ++k) store(out + first + k * kLanes<T>, sums[k]);
  }
}

template <class T>
void batch_forward(const Call<T>& call) {
  const Batch<T> batch(call);
  const int height = batch.height, width = batch.width, margin = batch.side() / 2;
  const Index pitch = width + 2 * margin, workers = lesser(call.threads, batch.n);
  const Index room = (height + 2 * margin + 1) * pitch + kFilterVectors * kLanes<T>;
  const PerWorker<T> scratch(*call.workspace, workers, batch.zca ? batch.channels + 1 : 1, room);
  const PerWorker<int> sources(*call.workspace, workers, 1, pitch);

  parallel_for(call.threads, workers, [&](Index worker) {
    T* const spare = scratch[worker][0];
    const Matrix<T> planes = scratch[worker].from(1);
    int* const source = sources[worker][0];
    for (Index image = batch.n * worker / workers; image < batch.n * (worker + 1) / workers;
         ++image) {
      const MovedAxis down = batch.rows(image), across = batch.columns(image);
      for (int j = 0; j < pitch; ++j) source[j] = across.source(j - margin);
      for (int channel = 0; channel < batch.channels; ++channel) {
        const Index first = batch.plane(image, channel);
        auto standardise = [&](const auto* pixels) {
          const T mean = batch.mean[channel], deviation = batch.deviation[channel];
          const Index count = Index(height) * width;
#pragma omp simd
          for (Index k = 0; k < count; ++k) spare[k] = (T(pixels[k]) - mean) / deviation;
        };
        batch.reals ? standardise(batch.reals + first) : standardise(batch.bytes + first);
        T* to = batch.zca ? planes[channel] : call.value.out + first;
        for (int i = -margin; i < height + margin; ++i, to += pitch) {
          const T* row = spare + down.source(i) * width;
#pragma omp simd
          for (int j = 0; j < int(pitch); ++j) to[j] = row[source[j]];
        }
      }
      for (int channel = 0; channel < batch.channels; ++channel) {
        T* const out = call.value.out + batch.plane(image, channel);
        if (batch.zca) whiten_plane(batch, channel, planes, pitch, spare);
        for (int i = 0; i < height; ++i) {
          if (batch.zca) copy(out + i * width, spare + i * pitch, width);
          if (!down.cuts(i)) continue;
          for (int j = 0; j < width; ++j)
            if (across.cuts(j)) out[i * width + j] = 0;
        }
      }
    }
  });
}

template <class T>
void batch_backward(const Call<T>& call) {
  const Batch<T> batch(call);
  if (!call.grad.x) return;
  parallel_for(call.threads, batch.n * batch.channels, [&](Index plane) {
    const Index image = plane / batch.channels, channel = plane % batch.channels;
    T* to = call.grad.x + batch.plane(image, channel);
    for (int i = 0; i < batch.height; ++i)
      for (int j = 0; j < batch.width; ++j)
        *to++ = batch.gradient(call.grad.out, image, channel, i, j);
  });
}

}  // namespace dcgp::DCGP_ISA
