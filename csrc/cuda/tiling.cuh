// How a batch is cut into tiles of patches, and where a block keeps its panels.
#pragma once

#include "operands.cuh"

namespace dcgp::cuda {

constexpr Index kEnoughBlocks = 132;  // an H100's multiprocessors

// Blocks that a kernel is compiled to share a multiprocessor with, which bounds its registers.
template <class Policy, int Side>
constexpr int kResident = Side == 16 && sizeof(typename Policy::Real) == 4 ? 2 : 1;

// Calls body(side), with a warp's side as a constant.
template <class Policy, class Body>
void with_side(int side, Body body) {
  if (side == 16) return body(std::integral_constant<int, 16>{});
  body(std::integral_constant<int, Policy::kWidestSide>{});
}

// What was asked for or else the rule's choice, as far as the policy and the width allow.
template <class Policy>
int warp_side(const Shape& s, int width, bool prefers_wide) {
  const bool wide = s.warp_tile ? s.warp_tile == 32 : prefers_wide;
  return wide && width >= 32 ? Policy::kWidestSide : 16;
}

inline int slabs_ahead(const Shape& s) {
  if (s.stages && s.stages != 2 && s.stages != 4)
    throw std::invalid_argument("stages must be 2 or 4; found " + std::to_string(s.stages));
  return s.stages ? s.stages - 1 : 1;
}

template <class T>
struct Tiling {
  int width, side;    // of a block's tile, and of a warp's square
  int rows;           // of all its panels together
  int slab_depth;     // of what it gathers
  int ahead;          // slabs of that
  int parts = 1;      // blocks that share a tile
  int part_rows = 0;  // of the product that they share
  int cuts = 0;       // of its terms, among a block's warps; see `multiply`
  bool on_chip;
  T* overflow = nullptr;  // the panels, if they do not fit

  template <class Policy>
  Tiling(Policy, const Shape& s, int rows, int slab_depth)
      : rows(rows), slab_depth(slab_depth), ahead(slabs_ahead(s)) {
    if (s.tile && s.tile != 16 && s.tile != 32 && s.tile != kWidestTile)
      throw std::invalid_argument("tile must be 16, 32 or 64; found " + std::to_string(s.tile));
    const Index limit = shared_limit();
    for (width = s.tile ? s.tile : kWidestTile;; width /= 2) {
      on_chip = true;
      on_chip = shared_bytes() <= limit;
      if (s.tile || width == 16 || (on_chip && tiles(s.patches()) >= kEnoughBlocks)) break;
    }
    // Large squares read half as much, but there are fewer, and only one block is resident.
    const bool plenty = s.m / 32 * (width / 32) >= 6 && tiles(s.patches()) >= 4 * kEnoughBlocks;
    side = warp_side<Policy>(s, width, plenty);
  }

  DCGP_INLINE int slabs() const {
    return slab_depth ? ring_values<T>(slab_depth, width, ahead) : 0;
  }
  Index shared_bytes() const {
    return kSumBytes + (slabs() + (on_chip ? Index(rows) * width : 0)) * sizeof(T);
  }
  Index tiles(Index patches) const { return ceil_div(patches, width); }
  Index blocks(Chunk chunk) const { return tiles(chunk.count) * parts; }

  // Shares out a product's rows: at most `max_rows` to a block, and fewer if there are few tiles.
  void split_rows(const Shape& s, int product_rows, int max_rows) {
    const Index even = product_rows * tiles(s.patches()) / kEnoughBlocks / side * side;
    part_rows = lesser(greater(even, side), padded(lesser(product_rows, max_rows)));
    parts = ceil_div(product_rows, part_rows);
  }

  // Gives the warps that have no square of that product a share of a slab's terms.
  void split_terms() {
    const int squares = ceil_div(part_rows, side) * (width / side);
    const int terms = slab_rows<T>(slab_depth, width, ahead);
    while (side == kStrip && squares << (cuts + 1) <= kTileWarps && terms >> (cuts + 1) >= kDrain)
      ++cuts;
    rows = greater(rows, part_rows << cuts);
  }

  // How many patches a chunk holds, if each needs so many values besides its panels.
  Index make_room(const Call<T>& call, Index values) {
    const Index spilt = on_chip ? 0 : Index(rows) * parts;
    const Index fitting = call.chunk_bytes / greater(1, (values + spilt) * sizeof(T) * width);
    const Index all = tiles(call.shape.patches()), max_tiles = lesser(greater(fitting, 1), 1 << 20);
    const Index capacity = ceil_div(all, ceil_div(all, max_tiles)) * width;
    place_panels(*call.workspace, capacity);
    return capacity;
  }

  void place_panels(Workspace& workspace, Index capacity) {
    if (!on_chip) overflow = workspace.take<T>(blocks({0, capacity}) * rows * width);
  }
};

// A thread's place in a tile kernel.
template <class T>
struct Tile : Place {
  int part, start;     // `start` is its first patch, counted in the chunk
  bool inside;         // whether this thread's column is a patch; if not, it repeats the last one
  Index patch;         // counted in the batch
  Index image, pixel;  // of that patch in the results
  T* free;

  __device__ __forceinline__ Tile(const Tiling<T>& tiling, Chunk chunk, Index positions)
      : Place(tiling.width),
        part(blockIdx.x % tiling.parts),
        start(blockIdx.x / tiling.parts * width),
        inside(start + column < chunk.count),
        patch(chunk.first + lesser(start + column, chunk.count - 1)),
        image(patch / positions),
        pixel(patch - image * positions),
        free(tiling.on_chip ? after_sums<T>() + tiling.slabs()
                            : tiling.overflow + Index(blockIdx.x) * tiling.rows * width) {}

  __device__ __forceinline__ Panel<T> take(int rows) {
    const Panel<T> panel{free, padded(rows)};
    free += Index(panel.rows) * width;
    return panel;
  }
};

}  // namespace dcgp::cuda
