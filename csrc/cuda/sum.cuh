// patch_rbf_sum: out[n, m] = sum_p w_p k(z_m, x_np).
#pragma once

#include "rbf.cuh"

namespace dcgp::cuda {

template <class Policy>
Index sum_saved(const Shape& s) {
  return rbf_saved<Policy>(s);
}

template <class Functor, class T>
void sum_chunk(Functor functor, const Call<T>& call, Chunk chunk, Panel<T> distances) {
  const Divisor<Index> m(call.shape.m);
  const Index positions = call.shape.positions();
  const Images images(call.shape, chunk);
  const Index start = images.first * positions - chunk.first;
  const Parameters<T> parameters(call);
  const T* w = call.value.w;
  T* out = call.value.out + images.first * m;
  run_jobs(call, sums(
                     images.count * m, positions,
                     [=] __device__(Index at, Index pixel) {
                       const Index p = start + at / m * positions + pixel;
                       if (p < 0 || p >= chunk.count) return T(0);
                       const T scale = distance_scale(functor, parameters.lengthscale());
                       return w[pixel] * functor(distances.at(at % m, p) * scale).value;
                     },
                     [=] __device__(Index at, T sum) {
                       const bool begun = start < 0 && at < m;  // by an earlier chunk
                       out[at] = (begun ? out[at] : 0) + parameters.variance() * sum;
                     }));
}

template <class Policy, class T>
void sum_forward(const Call<T>& call) {
  const auto o = place_layout<Operands<Policy>>(call);
  prepare(call, o);
  Tiling<T> tiling = forward_tiling(call, o);
  const int rows = padded(o.m);
  const Index capacity = tiling.make_room(call, rows);
  const Panel<T> unsaved{
      o.squared.data ? nullptr : call.workspace->template take<T>(rows * capacity), rows};
  for_each_chunk(call.shape, capacity, [&](Chunk chunk) {
    const Panel<T> distances = unsaved.data ? unsaved : o.squared.from(0, chunk.first);
    forward_chunk(call, o, tiling, chunk, {distances});
    with_covariance(call.shape.kernel,
                    [&](auto functor) { sum_chunk(functor, call, chunk, distances); });
  });
}

template <class Policy, class T>
void sum_backward(const Call<T>& call) {
  backward_pass(call, place_layout<Operands<Policy>>(call), {call.grad.out, call.value.w});
}

}  // namespace dcgp::cuda
