// patch_rbf_sum: out[n, m] = sum_p w_p k(z_m, x_np).
#pragma once

#include "covariance.cuh"

namespace dcgp::cuda {

template <class Policy>
Index sum_saved(const Shape&) {
  return 0;
}

// A tile sums each image's columns while they are still in shared memory. The slot of that partial
// sum is tile + image, both counted from the chunk's start, which no other pair shares.
template <class Policy, class T>
void sum_forward(const Call<T>& call) {
  const Index m = call.shape.m, positions = call.shape.positions();
  const Index capacity = chunk_capacity(call, ceil_div(m, kTile) + ceil_div(m, positions));
  T* slots = call.workspace->template take<T>((capacity / kTile + capacity / positions + 2) * m);
  const T* w = call.value.w;
  T* out = call.value.out;
  Covariance<Policy> covariance(call, capacity);
  while (covariance.advance(call)) {
    const Chunk chunk = covariance.chunk;
    const Index first_image = chunk.first / positions;
    for_each_tile<Policy>(call.stream, covariance.grid(), [=] __device__(Block block) {
      auto& terms = shared<Result<T>>().values;
      const Index start = chunk.first + block.column0;
      const T weight = *covariance.variance * w[(start + block.column()) % positions];
      covariance.for_each(block, [&](int i, int j, T, T k) { terms[i][j] = weight * k; });
      __syncthreads();
      const int i = threadIdx.x;
      if (i >= block.rows) return;
      Index image = start / positions;
      for (int j = 0; j < block.columns; ++image) {
        T sum = 0;
        for (const int end = lesser(block.columns, (image + 1) * positions - start); j < end; ++j)
          sum += terms[i][j];
        slots[(block.column0 / kTile + image - first_image) * m + block.row0 + i] = sum;
      }
    });

    const Index images = ceil_div(chunk.first + chunk.count, positions) - first_image;
    for_each(call.stream, images * m, [=] __device__(Index at) {
      const Index begin = (first_image + at / m) * positions - chunk.first;
      const Index tiles = ceil_div(lesser(begin + positions, chunk.count), kTile);
      T sum = begin < 0 ? out[first_image * m + at] : 0;  // the last chunk began this image
      for (Index tile = greater(begin, 0) / kTile; tile < tiles; ++tile)
        sum += slots[tile * m + at];
      out[first_image * m + at] = sum;
    });
  }
}

// A view in which every patch of an image has the image's row of an (N, M) array.
template <class T>
struct ImageRows {
  static constexpr Index step = 1;
  T* data;
  Index m, positions, first;

  DCGP_INLINE T* operator()(Index p) const { return data + (first + p) / positions * m; }
};

template <class Policy, class T>
void sum_backward(const Call<T>& call) {
  using Gradient = CovarianceGradient<Policy>;
  const Index positions = call.shape.positions(), rows = Gradient::total_rows(call.shape);
  const Index capacity = chunk_capacity(call, Gradient::values_per_patch(call));
  Covariance<Policy> covariance(call, capacity);
  const Gradient gradient(call, capacity);
  const Columns<T> totals = gradient.totals;
  while (covariance.advance(call)) {
    const Chunk chunk = covariance.chunk;
    gradient.add_chunk(call, covariance,
                       ImageRows<T>{call.grad.out, call.shape.m, positions, chunk.first});
    const Index skipped = chunk.first % positions;
    add_sums(call.stream, call.grad.w, positions, rows * ceil_div(skipped + chunk.count, positions),
             [=] __device__(Index position, Index term) {
               const Index p = term / rows * positions + position - skipped;
               return p >= 0 && p < chunk.count ? totals.at(term % rows, p) : T(0);
             });
  }
}

}  // namespace dcgp::cuda
