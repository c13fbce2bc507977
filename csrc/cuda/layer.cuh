// A hidden layer: the tile kernels' moments, and their samples.
#pragma once

#include "gradients.cuh"
#include "sampling.cuh"

namespace dcgp::cuda {

// What the backward pass reads.
template <class Policy>
struct Layer {
  using T = typename Policy::Real;
  Operands<Policy> operands;
  Samples<T> samples;

  Layer(Arena& arena, const Shape& s, bool saved)
      : operands(arena, s, saved, s.r, true), samples(arena, s, saved) {}
};

template <class Policy>
Index layer_saved(const Shape& s) {
  return layout_size<Layer<Policy>>(s);
}

template <class Policy, class T>
void layer_forward(const Call<T>& call) {
  const auto layer = place_layout<Layer<Policy>>(call);
  T* mean = call.workspace->template take<T>(call.shape.r * call.shape.patches());
  const bool means_only = call.shape.means && !call.value.saved && !call.value.level;
  forward_pass(call, layer.operands, {{}, nullptr, mean, layer.samples.var, means_only});
  sample<T>(call, mean, layer.samples);
}

template <class Policy, class T>
void layer_backward(const Call<T>& call) {
  const auto layer = place_layout<Layer<Policy>>(call);
  const Index size = call.shape.r * call.shape.patches();
  T *dmean = call.workspace->template take<T>(2 * size), *dvar = dmean + size;
  through_samples<T>(call, layer.samples, dmean, dvar);
  backward_pass(call, layer.operands, {nullptr, nullptr, dmean, dvar, layer.samples.var});
}

}  // namespace dcgp::cuda
