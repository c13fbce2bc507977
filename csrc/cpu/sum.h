// patch_rbf_sum: out[n, m] = sum_p w_p k(z_m, x_np).
#pragma once

#include "covariance.h"

namespace dcgp::DCGP_ISA {

template <class T>
Index sum_saved(const Shape& s) {
  return if_modest<T>(saved_dots(s));
}

template <class T>
void sum_forward(const Call<T>& call) {
  const Index m = call.shape.m;
  const Tiling tiling(call);
  const Covariance<T> covariance(call, tiling, true);
  const ImageSums<T> out(*call.workspace, tiling, call.value.out, m);
  clear(call.value.out, call.shape.n * m);
  auto add_tile = [&](const Tile& tile) {
    const Distances<T> distances = covariance.distances(tile);
    tile.for_each_image([&](Index first, Index length) {
      T* target = out.row(tile.worker, tile.images[first]);
      const T* w = call.value.w + tile.positions[first];
      for (Index j = 0; j < m; j += kLanes<T>) {
        Vec<T> sum{};
        for (Index p = 0; p < length; ++p)
          sum = multiply_add(splat(w[p]), distances[first + p].correlation(j), sum);
        T lanes[kLanes<T>];
        store(lanes, sum * *call.value.variance);
        add(target + j, lanes, lesser(kLanes<T>, m - j));
      }
    });
  };
  tiling.run([&](Index worker) { out.reset(worker); }, add_tile);
  out.finish();
}

template <class T>
void sum_backward(const Call<T>& call) {
  const Shape& s = call.shape;
  const Tiling tiling(call);
  const Covariance<T> covariance(call, tiling, true);
  const CovarianceGradient<T> gradient(call, tiling, covariance);
  const Matrix<T> upstream = pack(call, call.grad.out, s.n, s.m);
  const PerWorker<double> dw(*call.workspace, tiling.workers, 1, s.positions());
  auto start = [&](Index worker) {
    gradient.reset(worker);
    dw.reset(worker);
  };
  tiling.run(start, [&](const Tile& tile) {
    T totals[kTile];
    gradient.add_tile(
        tile, covariance.distances(tile), covariance.scratch(tile), totals, [&](Index p) {
          return Upstream<T>{upstream[tile.images[p]], call.value.w[tile.positions[p]]};
        });
    for (Index p = 0; p < tile.count; ++p) dw[tile.worker].data[tile.positions[p]] += totals[p];
  });
  gradient.finish();
  if (call.grad.w) add(call.grad.w, dw.total(0), s.positions());
}

}  // namespace dcgp::DCGP_ISA
