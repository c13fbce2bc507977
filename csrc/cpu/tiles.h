// Deals a batch's patches out to workers, and walks each worker's share a tile at a time.
#pragma once

#include "../layer.h"
#include "matrix.h"

namespace dcgp::DCGP_ISA {

constexpr Index kTile = 192;

// An image's patches go block by block, and within a block cell by cell, so that what a layer pools
// lies together. Without pooling, each block is one patch and the order is the plain one.
struct Order {
  const Pooling grid;
  Index* const corners;       // of each patch: its first pixel in a padded plane
  Index* const cell_places;   // of each cell: its place among the cells, row by row
  Index* const cell_starts;   // its first patch
  Index* const block_starts;  // of each block: its first cell

  Order(const Shape& s, Workspace& workspace)
      : grid(s),
        corners(workspace.take<Index>(s.positions())),
        cell_places(workspace.take<Index>(grid.cells())),
        cell_starts(workspace.take<Index>(grid.cells() + 1)),
        block_starts(workspace.take<Index>(grid.blocks() + 1)) {
    // Calls body(y, x) for the members of square (row, column) that lie inside the limits.
    auto each = [](Index row, Index column, Index down, Index across, Index rows, Index columns,
                   auto body) {
      for (Index y = row * down; y < lesser(rows, (row + 1) * down); ++y)
        for (Index x = column * across; x < lesser(columns, (column + 1) * across); ++x) body(y, x);
    };
    const Index out_h = s.out_h(), out_w = s.out_w();
    Index patch = 0, cell = 0, block = 0;
    each(0, 0, grid.blocks_h, grid.blocks_w, grid.blocks_h, grid.blocks_w, [&](Index i, Index j) {
      block_starts[block++] = cell;
      each(i, j, s.max_h, s.max_w, grid.cells_h, grid.cells_w, [&](Index row, Index column) {
        cell_places[cell] = row * grid.cells_w + column;
        cell_starts[cell++] = patch;
        each(row, column, s.pool_h, s.pool_w, out_h, out_w, [&](Index y, Index x) {
          corners[patch++] = y * s.stride_h * s.padded_w() + x * s.stride_w;
        });
      });
    });
    block_starts[block] = cell, cell_starts[cell] = patch;
  }

  Index first_patch(Index block) const { return cell_starts[block_starts[block]]; }
};

// The part of a tile that lies in one image.
struct Span {
  Index image, slot;    // the images of one tile have different slots
  Index row, length;    // in the tile
  Index position;       // of its first patch in the image's order
  Index block, blocks;  // likewise, and how many
  bool opens, closes;   // whether it is this worker's first of the image, and its last
};

// Whole images whose tiles follow one another on one worker.
struct Group {
  Index first, images;
  bool opens, closes;  // whether the present tile is its first, and its last
};

// Consecutive patches, counted through the whole batch. A tile may span several images.
struct Tile {
  Index worker, first, count;
  Span *spans, *spans_end;
  Group group;  // if the tiling has groups

  const Span* begin() const { return spans; }
  const Span* end() const { return spans_end; }
};

// Operators without pooling leave its sizes at zero.
inline Shape with_pooling(Shape s) {
  if (!s.pool_h) s.pool_h = s.pool_w = s.max_h = s.max_w = 1;
  return s;
}

class Tiling {
  static constexpr Index kMinPatches = 24;  // patches that are worth another thread
  const Shape shape_;
  const int threads_;

 public:
  const Order order;
  const Index group;  // the most images in a group, or zero for none
  const Index workers;
  const Index rows;   // the most in a tile: fewer where they are wide, but never less than a block
  const Index slots;  // the most images in a tile

  template <class T>
  explicit Tiling(const Call<T>& call, Index group = 0)
      : shape_(with_pooling(call.shape)),
        threads_(call.threads),
        order(shape_, *call.workspace),
        group(group),
        workers(lesser(lesser(threads_, group ? shape_.n : blocks()),
                       ceil_div(shape_.patches(), kMinPatches))),
        rows(greater(shape_.m > 32 && shape_.m <= 128 ? kTile / 2 : kTile, order.first_patch(1))),
        slots(lesser(shape_.n, ceil_div(rows - 1, shape_.positions()) + 1)),
        spans_(call.workspace->template take<Span>(workers * slots)) {}

  Index first_image(Index worker) const { return first_block(worker) / order.grid.blocks(); }
  bool starts_within_image(Index worker) const { return first_block(worker) % order.grid.blocks(); }

  // On each worker: start(worker), then body(tile) for each of its tiles.
  template <class Start, class Body>
  void run(Start start, Body body) const {
    parallel_for(threads_, workers, [&](Index worker) {
      start(worker);
      const Index each = order.grid.blocks(), begin = first_block(worker);
      const Index end = first_block(worker + 1), images = (end - begin) / each;
      const Index step = group ? ceil_div(images, ceil_div(images, group)) * each : end - begin;
      for (Index at = begin; at < end; at += step) walk(worker, at, lesser(end, at + step), body);
    });
  }

  template <class Body>
  void run(Body body) const {
    run([](Index) {}, body);
  }

 private:
  Index blocks() const { return shape_.n * order.grid.blocks(); }
  Index first_block(Index worker) const {
    return group ? shape_.n * worker / workers * order.grid.blocks() : blocks() * worker / workers;
  }

  // Calls body(tile) for the tiles of the blocks from `begin` to `end`.
  template <class Body>
  void walk(Index worker, Index begin, Index end, const Body& body) const {
    const Index each = order.grid.blocks(), largest = order.first_patch(1);
    Index image = begin / each, block = begin % each, slot = 0;
    Tile tile{worker,  image * shape_.positions() + order.first_patch(block),
              0,       spans_ + worker * slots,
              nullptr, {image, (end - begin) / each, false, false}};
    for (Index at = begin; at < end; tile.first += tile.count) {
      tile.group.opens = group && at == begin;
      for (tile.count = 0, tile.spans_end = tile.spans; at < end;) {
        const Index position = order.first_patch(block), room = rows - tile.count;
        const Index most = lesser(each, block + end - at);
        Index stop = lesser(most, block + room / largest);
        while (stop < most && order.first_patch(stop + 1) - position <= room) ++stop;
        if (stop == block) break;
        const Index length = order.first_patch(stop) - position;
        *tile.spans_end++ = {image,       slot,  tile.count,   length,
                             position,    block, stop - block, !block || at == begin,
                             stop == most};
        tile.count += length, at += stop - block, block = stop;
        if (block < each) break;
        block = 0, ++image, slot = slot + 1 < slots ? slot + 1 : 0;
      }
      tile.group.closes = group && at == end;
      body(tile);
    }
  }

  Span* const spans_;
};

// An array with one row for each image, which the workers fill. One that starts within an image
// has a private copy of that row, and `finish` adds it.
template <class T>
class ImageSums {
 public:
  ImageSums(Workspace& workspace, const Tiling& tiling, T* target, Index size)
      : tiling_(tiling), target_(target), size_(size) {
    if (target) heads_ = PerWorker<T>(workspace, tiling.workers, 1, size);
  }

  T* row(Index worker, Index image) const {
    const bool shared = image == tiling_.first_image(worker) && tiling_.starts_within_image(worker);
    return shared ? heads_[worker].data : target_ + image * size_;
  }

  void finish() const {
    for (Index worker = 1; target_ && worker < tiling_.workers; ++worker)
      if (tiling_.starts_within_image(worker))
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
  for (const Span& span : tile) {
    T* start = planes + span.image * channels * positions + span.position;
    transpose(Matrix<T>{start, positions}, rows.from(span.row), span.length, channels);
  }
}

template <class T>
void read_planes(Matrix<T> rows, T* planes, const Tile& tile, Index channels, Index positions) {
  for (const Span& span : tile) {
    T* start = planes + span.image * channels * positions + span.position;
    transpose(rows.from(span.row), Matrix<T>{start, positions}, channels, span.length);
  }
  clear_padding(rows, tile.count, channels);
}

}  // namespace dcgp::DCGP_ISA
