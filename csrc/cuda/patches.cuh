// Where patches lie in their images, and the way back from patches' gradients to pixels.
#pragma once

#include "launch.cuh"

namespace dcgp::cuda {

// Consecutive patches, counted through the whole batch.
struct Chunk {
  Index first, count;
};

// origins[p]: the offset in the batch of the chunk's p-th patch. offsets[d]: that of the d-th
// value in a patch. The tables keep divisions out of the tile loops.
inline void index_patches(void* stream, Shape s, Chunk chunk, Index* origins, Index* offsets) {
  for_each(stream, greater(chunk.count, s.depth()), [=] __device__(Index i) {
    if (i < chunk.count) {
      const Index image = (chunk.first + i) / s.positions(), at = (chunk.first + i) % s.positions();
      origins[i] =
          image * s.pixels() + at / s.out_w() * s.stride_h * s.width + at % s.out_w() * s.stride_w;
    }
    if (i < s.depth()) {
      const Index line = i / s.patch_w;
      offsets[i] = (line / s.patch_h * s.height + line % s.patch_h) * s.width + i % s.patch_w;
    }
  });
}

// Each pixel collects its share of pulls[layer][d][p] from the chunk's patches that cover it.
template <class T>
void fold(void* stream, Shape s, Chunk chunk, const T* pulls, Index pitch, Index layers, T* dx) {
  const Index positions = s.positions(), out_h = s.out_h(), out_w = s.out_w();
  const Index first_image = chunk.first / positions;
  const Index images = ceil_div(chunk.first + chunk.count, positions) - first_image;
  for_each(stream, images * s.pixels(), [=] __device__(Index pixel) {
    const Index line = pixel / s.width, x = pixel % s.width, y = line % s.height;
    const Index c = line / s.height % s.channels, image = first_image + pixel / s.pixels();
    const Index top = ceil_div(greater(0, y - s.patch_h + 1), s.stride_h);
    const Index left = ceil_div(greater(0, x - s.patch_w + 1), s.stride_w);
    const Index bottom = lesser(out_h, y / s.stride_h + 1),
                right = lesser(out_w, x / s.stride_w + 1);
    T total = 0;
    for (Index row = top; row < bottom; ++row) {
      for (Index column = left; column < right; ++column) {
        const Index p = image * positions + row * out_w + column - chunk.first;
        const Index d =
            (c * s.patch_h + y - row * s.stride_h) * s.patch_w + x - column * s.stride_w;
        if (p < 0 || p >= chunk.count) continue;
        for (Index layer = 0; layer < layers; ++layer)
          total += pulls[(layer * s.depth() + d) * pitch + p];
      }
    }
    dx[first_image * s.pixels() + pixel] += total;
  });
}

// Multiplies a squared distance into the argument of exp2.
template <class T>
__device__ __forceinline__ T exponent_scale(T lengthscale) {
  return T(-0.5 * 1.44269504088896340736) / (lengthscale * lengthscale);
}

}  // namespace dcgp::cuda
