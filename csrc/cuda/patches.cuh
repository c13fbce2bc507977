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

// A stride that is no longer than the image, and gives the same patches.
inline int stride_h(const Shape& s) { return narrow(lesser(s.stride_h, s.padded_h())); }
inline int stride_w(const Shape& s) { return narrow(lesser(s.stride_w, s.padded_w())); }

// In a batch of padded images, value d of patch p lies at origin(p) + offset(d).
struct PatchIndex {
  Divisor<Index> positions;
  Divisor<> out_w, area, patch_w;
  int width, plane, down, across;  // `down` and `across` lead to the next patch
  Index image;

  explicit PatchIndex(const Shape& s)
      : positions(s.positions()),
        out_w(s.out_w()),
        area(s.patch_h * s.patch_w),
        patch_w(s.patch_w),
        width(s.padded_w()),
        plane(narrow(s.padded_h() * s.padded_w())),
        down(stride_h(s) * s.padded_w()),
        across(stride_w(s)),
        image(s.channels * plane) {}

  __device__ __forceinline__ int in_image(int position) const {
    return position / out_w * down + position % out_w * across;
  }
  __device__ __forceinline__ Index origin(Index p) const {
    return p / positions * image + in_image(p % positions);
  }
  __device__ __forceinline__ Index offset(int d) const {
    const int at = d % area;
    return Index(d / area) * plane + (at / patch_w * width + at % patch_w);
  }
};

// The job that fills a table of each, to keep divisions out of the tile loops. Entries past the
// last patch or value are zero.
struct IndexPatches {
  PatchIndex index;
  Index* origins;
  Index origin_count, patches;
  Index* offsets;
  Index offset_count, depth;

  IndexPatches(const Shape& s, Index* origins, Index origin_count, Index* offsets,
               Index offset_count)
      : index(s),
        origins(origins),
        origin_count(origin_count),
        patches(s.patches()),
        offsets(offsets),
        offset_count(narrow(offset_count)),
        depth(s.depth()) {}

  auto job() const { return each(greater(origin_count, offset_count), *this); }

  __device__ __forceinline__ void operator()(Index i) const {
    if (i < origin_count) origins[i] = i < patches ? index.origin(i) : 0;
    if (i < offset_count) offsets[i] = i < depth ? index.offset(i) : 0;
  }
};

// A value's place in a batch of images.
struct Pixel {
  Index image;
  int channel, row, column;
};

// Finds that place from the value's number.
struct Pixels {
  Divisor<Index> area, channels;
  Divisor<> width;

  Pixels(Index channels, Index height, Index width)
      : area(height * width), channels(channels), width(width) {}

  __device__ __forceinline__ Pixel operator()(Index i) const {
    const Index plane = i / area;
    const int at = i % area;
    return {plane / channels, plane % channels, at / width, at % width};
  }
};

// The images that a chunk has patches of.
struct Images {
  Index first, count;

  Images(const Shape& s, Chunk chunk)
      : first(chunk.first / s.positions()), count(ceil_div(chunk.end(), s.positions()) - first) {}
};

// One axis of an image, and of the patches that lie along it.
struct PatchAxis {
  int pad, patch, count;
  Divisor<> stride;

  // The patches from first(place) to before end(place) cover that place of the padded image.
  __device__ __forceinline__ int first(int place) const {
    return (max(0, place - patch + 1) + stride - 1) / stride;
  }
  __device__ __forceinline__ int end(int place) const { return min(count, place / stride + 1); }
};

template <class T, class Pull>
struct Fold {
  Pixels pixels;
  PatchAxis down, across;
  int padded_h, padded_w;
  int skipped, count;  // the first image's patches before the chunk, and the chunk's own
  const T* images;
  T* dx;
  Pull pull;

  __device__ __forceinline__ void operator()(Index i) const {
    const Pixel pixel = pixels(i);
    const int y = pixel.row + down.pad, x = pixel.column + across.pad;
    const Index plane = i / pixels.area;
    const T value = images[plane * (padded_h * padded_w) + (y * padded_w + x)];
    const int start = int(pixel.image) * down.count * across.count - skipped;
    const int left = across.first(x), right = across.end(x), bottom = down.end(y);
    T total = 0;
#pragma unroll 1
    for (int row = down.first(y); row < bottom; ++row) {
      const int line = pixel.channel * down.patch + y - row * down.stride;
      const int first = start + row * across.count, d = line * across.patch + x;
      const int end = min(right, count - first);
#pragma unroll 1
      for (int column = max(left, -first); column < end; ++column)
        total += pull(first + column, d - column * across.stride, value);
    }
    dx[i] = start < 0 ? dx[i] + total : total;  // an earlier chunk began this image
  }
};

// The job in which each pixel collects pull(p, d, its value in the padded `images`) from the
// chunk's patches that cover it.
template <class T, class Pull>
auto fold(const Shape& s, Chunk chunk, const T* images, T* dx, Pull pull) {
  const Images own(s, chunk);
  const PatchAxis down{int(s.pad_h), int(s.patch_h), int(s.out_h()), Divisor<>(stride_h(s))};
  const PatchAxis across{int(s.pad_w), int(s.patch_w), int(s.out_w()), Divisor<>(stride_w(s))};
  return each(dx ? own.count * s.pixels() : 0,
              Fold<T, Pull>{{s.channels, s.height, s.width},
                            down,
                            across,
                            int(s.padded_h()),
                            int(s.padded_w()),
                            int(chunk.first % s.positions()),
                            narrow(chunk.count),
                            images + own.first * PatchIndex(s).image,
                            dx ? dx + own.first * s.pixels() : nullptr,
                            pull});
}

}  // namespace dcgp::cuda
