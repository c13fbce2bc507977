// Where patches lie in their images, and the way back from patches' gradients to pixels.
#pragma once

#include "../covariance.h"
#include "launch.cuh"

namespace dcgp::cuda {

// Consecutive patches, counted through the whole batch.
struct Chunk {
  Index first, count;

  DCGP_INLINE Index end() const { return first + count; }
};

// Calls body(chunk) for each chunk of the batch.
template <class Body>
void for_each_chunk(const Shape& s, Index capacity, Body body) {
  for (Index first = 0; first < s.patches(); first += capacity)
    body(Chunk{first, lesser(capacity, s.patches() - first)});
}

// The job that fills two tables for padded images, to keep divisions out of the tile loops.
// Entries past the last patch or value are zero.
struct IndexPatches {
  Shape s;
  Index* origins;  // of each patch in the batch
  Index* offsets;  // of each value in a patch
  Index origin_count, offset_count;

  auto job() const { return each(greater(origin_count, offset_count), *this); }

  __device__ __forceinline__ void operator()(Index i) const {
    const Index height = s.padded_h(), width = s.padded_w();
    if (i < origin_count) {
      const Index image = i / s.positions(), at = i % s.positions();
      const Index line = image * s.channels * height + at / s.out_w() * s.stride_h;
      origins[i] = image < s.n ? line * width + at % s.out_w() * s.stride_w : 0;
    }
    if (i < offset_count) {
      const Index row = i / s.patch_w, line = row / s.patch_h * height + row % s.patch_h;
      offsets[i] = i < s.depth() ? line * width + i % s.patch_w : 0;
    }
  }
};

// The images that a chunk has patches of.
struct Images {
  Index first, count;

  Images(const Shape& s, Chunk chunk)
      : first(chunk.first / s.positions()), count(ceil_div(chunk.end(), s.positions()) - first) {}
};

template <class T, class Pull>
struct Fold {
  Shape s;
  Chunk chunk;
  Index first_image, out_h, out_w;
  T* dx;
  Pull pull;

  __device__ __forceinline__ void operator()(Index pixel) const {
    const Index line = pixel / s.width, plane = line / s.height;
    const Index x = pixel - line * s.width + s.pad_w, y = line - plane * s.height + s.pad_h;
    const Index c = plane % s.channels, image = first_image + plane / s.channels;
    const Index top = ceil_div(greater(0, y - s.patch_h + 1), s.stride_h);
    const Index left = ceil_div(greater(0, x - s.patch_w + 1), s.stride_w);
    const Index bottom = lesser(out_h, y / s.stride_h + 1);
    const Index right = lesser(out_w, x / s.stride_w + 1);
    const Index start = image * out_h * out_w - chunk.first;
    T total = 0;
    for (Index row = top; row < bottom; ++row) {
      for (Index column = left; column < right; ++column) {
        const Index p = start + row * out_w + column;
        const Index d =
            (c * s.patch_h + y - row * s.stride_h) * s.patch_w + x - column * s.stride_w;
        if (p >= 0 && p < chunk.count) total += pull(p, d);
      }
    }
    T& target = dx[first_image * s.pixels() + pixel];
    target = start < 0 ? target + total : total;  // an earlier chunk began this image
  }
};

// The job in which each pixel collects pull(p, d) from the chunk's patches that cover it.
template <class T, class Pull>
auto fold(const Shape& s, Chunk chunk, T* dx, Pull pull) {
  const Images images(s, chunk);
  return each(dx ? images.count * s.pixels() : 0,
              Fold<T, Pull>{s, chunk, images.first, s.out_h(), s.out_w(), dx, pull});
}

}  // namespace dcgp::cuda
