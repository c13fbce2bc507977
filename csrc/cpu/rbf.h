// patch_rbf: out[n, m, p] = k(z_m, x_np).
#pragma once

#include "covariance.h"

namespace dcgp::DCGP_ISA {

template <class T>
void rbf_forward(const Call<T>& call) {
  const Shape& s = call.shape;
  ask_for_huge_pages(call.value.out, s.patches() * s.m * sizeof(T));
  const Tiling tiling(call);
  const Covariance<T> covariance(call, tiling, true);
  tiling.run([&](Index worker) { covariance.reset(worker); },
             [&](const Tile& tile) {
               write_planes(call.value.out, covariance(tile).values, tile, s.m, s.positions());
             });
}

template <class T>
void rbf_backward(const Call<T>& call) {
  const Tiling tiling(call);
  const Covariance<T> covariance(call, tiling, true);
  const CovarianceGradient<T> gradient(call, tiling, covariance);
  const PerWorker<T> upstream(*call.workspace, tiling.workers, tiling.rows, call.shape.m);
  tiling.run([&](Index worker) { gradient.reset(worker); },
             [&](const Tile& tile) {
               const Matrix<T> dk = upstream[tile.worker];
               read_planes(dk, call.grad.out, tile, call.shape.m, call.shape.positions());
               gradient.add_tile(
                   tile, covariance(tile), [=](Index p) { return Upstream<T>{dk[p], 1}; }, [] {});
             });
  gradient.finish();
}

}  // namespace dcgp::DCGP_ISA
