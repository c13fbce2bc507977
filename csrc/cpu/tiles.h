// Deals a batch's patches out to workers, and walks each worker's share a tile at a time.
#pragma once

#include "matrix.h"

namespace dcgp::DCGP_ISA {

constexpr Index kTile = 192;

// Consecutive patches, counted through the whole batch. A tile may span several images.
struct Tile {
  Index worker, first, count;
  Index images[kTile], positions[kTile];
  Index origins[kTile];  // the offset of each patch's first pixel in the batch

  // Calls body(row, length) for each run of rows that lie in one image.
  template <class Body>
  void for_each_image(Body body) const {
    for (Index row = 0, end; row < count; row = end) {
      for (end = row + 1; end < count && images[end] == images[row];) ++end;
      body(row, end - row);
    }
  }
};

class Tiling {
 public:
  template <class T>
  explicit Tiling(const Call<T>& call)
      : workers(lesser(call.threads, ceil_div(call.shape.patches(), kLeastShare))),
        shape_(call.shape),
        threads_(call.threads) {}

  const Index workers;

  Index first_patch(Index worker) const { return shape_.patches() * worker / workers; }
  Index first_image(Index worker) const { return first_patch(worker) / shape_.positions(); }

  // On each worker: start(worker), then body(tile) for each of its tiles.
  template <class Start, class Body>
  void run(Start start, Body body) const {
    parallel_for(threads_, workers, [&](Index worker) {
      start(worker);
      const Shape& s = shape_;
      const Index out_h = s.out_h(), out_w = s.out_w(), end = first_patch(worker + 1);
      Tile tile;
      tile.worker = worker;
      tile.first = first_patch(worker);
      Index image = first_image(worker);
      Index y = tile.first / out_w % out_h, x = tile.first % out_w;
      for (; tile.first < end; tile.first += kTile) {
        tile.count = lesser(kTile, end - tile.first);
        for (Index p = 0; p < tile.count; ++p) {
          tile.images[p] = image;
          tile.positions[p] = y * out_w + x;
          tile.origins[p] = image * s.pixels() + y * s.stride_h * s.width + x * s.stride_w;
          if (++x == out_w) x = 0, ++y;
          if (y == out_h) y = 0, ++image;
        }
        body(tile);
      }
    });
  }

  template <class Body>
  void run(Body body) const {
    run([](Index) {}, body);
  }

 private:
  static constexpr Index kLeastShare = 24;  // patches that are worth another thread
  const Shape shape_;
  const int threads_;
};

// Sums into an array with one row for each image. A worker may share its first image with the
// worker before it, so it adds into a private copy of that row.
template <class T>
class ImageSums {
 public:
  ImageSums(Workspace& workspace, const Tiling& tiling, T* target, Index size)
      : tiling_(tiling), target_(target), size_(size) {
    if (target) heads_ = PerWorker<T>(workspace, tiling.workers, 1, size);
  }

  void reset(Index worker) const { heads_.reset(worker); }

  T* row(Index worker, Index image) const {
    return image == tiling_.first_image(worker) ? heads_[worker].data : target_ + image * size_;
  }

  void finish() const {
    for (Index worker = 0; target_ && worker < tiling_.workers; ++worker)
      add(target_ + tiling_.first_image(worker) * size_, heads_[worker].data, size_);
  }

 private:
  const Tiling& tiling_;
  T* const target_;
  const Index size_;
  PerWorker<T> heads_;
};

// Copies a tile's rows into, and out of, an array of shape (N, channels, P).
template <class T>
void write_planes(T* planes, Matrix<T> rows, const Tile& tile, Index channels, Index positions) {
  tile.for_each_image([&](Index p, Index length) {
    T* start = planes + tile.images[p] * channels * positions + tile.positions[p];
    transpose(Matrix<T>{start, positions}, rows.from(p), length, channels);
  });
}

template <class T>
void read_planes(Matrix<T> rows, T* planes, const Tile& tile, Index channels, Index positions) {
  tile.for_each_image([&](Index p, Index length) {
    T* start = planes + tile.images[p] * channels * positions + tile.positions[p];
    transpose(rows.from(p), Matrix<T>{start, positions}, channels, length);
  });
  clear_padding(rows, tile.count, channels);
}

}  // namespace dcgp::DCGP_ISA
