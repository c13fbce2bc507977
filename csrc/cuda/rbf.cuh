// patch_rbf: out[n, m, p] = k(z_m, x_np).
#pragma once

#include "gradients.cuh"

namespace dcgp::cuda {

// rbf and sum save their distances only if there are few. Otherwise they find them again.
constexpr Index kFewDistances = 1 << 24;

template <class Policy>
Index rbf_saved(const Shape& s) {
  return s.m * s.patches() > kFewDistances ? 0 : layout_size<Operands<Policy>>(s);
}

template <class Policy, class T>
void rbf_forward(const Call<T>& call) {
  forward_pass(call, place_layout<Operands<Policy>>(call), {{}, call.value.out});
}

template <class Policy, class T>
void rbf_backward(const Call<T>& call) {
  backward_pass(call, place_layout<Operands<Policy>>(call), {call.grad.out});
}

}  // namespace dcgp::cuda
