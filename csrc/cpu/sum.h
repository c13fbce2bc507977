// patch_rbf_sum: out[n, m] = sum_p w_p k(z_m, x_np).
#pragma once

#include "covariance.h"

namespace dcgp::DCGP_ISA {

template <class T>
Index sum_saved(const Shape& s) {
  return if_modest<T>(saved_distances(s));
}

template <class T>
void sum_forward(const Call<T>& call) {
  const Index m = call.shape.m;
  const Tiling tiling(call);
  const Covariance<T> covariance(call, tiling, true);
  const ImageSums<T> out(*call.workspace, tiling, call.value.out, m);
  auto add_tile = [&](const Tile& tile) {
    const Matrix<T> k = covariance(tile).values;
    for (const Span& span : tile) {
      T* target = out.row(tile.worker, span.image);
      const T* w = call.value.w + span.position;
      for (Index j = 0; j < m; j += kLanes<T>) {
        const Index lanes = lesser(kLanes<T>, m - j);
        Vec<T> sum{};
        for (Index p = 0; p < span.length; ++p)
          sum = multiply_add(splat(w[p]), load(k[span.row + p] + j), sum);
        store(target + j, span.opens ? sum : sum + load(target + j, lanes), lanes);
      }
    }
  };
  tiling.run([&](Index worker) { covariance.reset(worker); }, add_tile);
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
    auto of_patch = [&, span = tile.begin()](Index p) mutable {
      span += p == span->row + span->length;
      return Upstream<T>{upstream[span->image], call.value.w[span->position + p - span->row]};
    };
    const T* totals = gradient.template add_tile<true>(tile, covariance(tile), of_patch, [] {});
    for (const Span& span : tile)
      add(dw[tile.worker].data + span.position, totals + span.row, span.length);
  });
  gradient.finish();
  const double* total = dw.total(0);
  for (Index p = 0; call.grad.w && p < s.positions(); ++p) call.grad.w[p] = total[p];
}

}  // namespace dcgp::DCGP_ISA
