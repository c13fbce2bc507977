// pooled_draw, with a thread for each pooled block.
#pragma once

#include "../draw.h"
#include "launch.cuh"

namespace dcgp::cuda {

template <class T>
void draw_forward(const Call<T>& call) {
  const Draw<T> draw{call.shape};
  const Tensors<T> value = call.value;
  for_each(call.stream, draw.planes() * draw.blocks(), [=] __device__(Index i) {
    const Index plane = i / draw.blocks(), block = i % draw.blocks();
    const Index first = plane % draw.moment_planes() * draw.pixels();
    const T* noise = value.noise + draw.noise_plane(plane) * draw.pixels();
    T best = 0;
    Winner winner = 0;
    for (Index k = 0; k < draw.area(); ++k) {
      const Winner at = draw.member(block, k);
      const T drawn = draw.value(value.mean[first + at], value.var[first + at], noise[at]);
      if (k == 0 || draw.beats(drawn, best)) best = drawn, winner = at;
    }
    value.out[i] = best;
    if (draw.area() > 1 && value.saved) reinterpret_cast<Winner*>(value.saved)[i] = winner;
  });
}

// A thread takes a block of the moments, and adds up the draws from it in order.
template <class T>
void draw_backward(const Call<T>& call) {
  const Draw<T> draw{call.shape};
  const Tensors<T> value = call.value, grad = call.grad;
  const Index count = draw.moment_planes() * draw.blocks();
  for_each(call.stream, count, [=] __device__(Index source) {
    const Index first = source / draw.blocks() * draw.pixels();
    for (Index i = source; i < draw.planes() * draw.blocks(); i += count) {
      const Index at =
          draw.area() == 1 ? i % draw.blocks() : reinterpret_cast<const Winner*>(value.saved)[i];
      const T noise = value.noise[draw.noise_plane(i / draw.blocks()) * draw.pixels() + at];
      if (grad.mean) grad.mean[first + at] += grad.out[i];
      if (grad.var) grad.var[first + at] += grad.out[i] * draw.by_var(value.var[first + at], noise);
    }
  });
}

}  // namespace dcgp::cuda
