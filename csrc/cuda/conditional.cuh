// patch_conditional: the tile kernels' mean and variance, as they are.
#pragma once

#include "gradients.cuh"

namespace dcgp::cuda {

template <class Policy>
struct Conditional {
  using T = typename Policy::Real;
  Operands<Policy> operands;

  Conditional(Arena& arena, const Shape& s, bool saved) : operands(arena, s, saved, s.r) {}
};

template <class Policy>
Index conditional_saved(const Shape& s) {
  return layout_size<Conditional<Policy>>(s);
}

template <class Policy, class T>
void conditional_forward(const Call<T>& call) {
  forward_pass(call, place_layout<Conditional<Policy>>(call).operands,
               {{}, nullptr, call.value.out, call.value.var});
}

template <class Policy, class T>
void conditional_backward(const Call<T>& call) {
  backward_pass(call, place_layout<Conditional<Policy>>(call).operands,
                {nullptr, nullptr, call.grad.out, call.grad.var, call.value.var});
}

}  // namespace dcgp::cuda
