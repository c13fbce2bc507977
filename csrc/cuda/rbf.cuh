// patch_rbf: out[n, m, p] = k(z_m, x_np).
#pragma once

#include "covariance.cuh"

namespace dcgp::cuda {

template <class Policy, class T>
void rbf_forward(const Call<T>& call) {
  const Shape& s = call.shape;
  Covariance<Policy> covariance(call, chunk_capacity(call, 0));
  while (covariance.advance(call))
    covariance.write(call.stream,
                     Planes<T>{call.value.out, s.m, s.positions(), covariance.chunk.first});
}

template <class Policy, class T>
void rbf_backward(const Call<T>& call) {
  const Shape& s = call.shape;
  const Index capacity = chunk_capacity(call, CovarianceGradient<Policy>::values_per_patch(call));
  Covariance<Policy> covariance(call, capacity);
  const CovarianceGradient<Policy> gradient(call, capacity);
  while (covariance.advance(call))
    gradient.add_chunk(call, covariance,
                       Planes<T>{call.grad.out, s.m, s.positions(), covariance.chunk.first});
}

}  // namespace dcgp::cuda
