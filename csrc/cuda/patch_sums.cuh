// The parameters' gradients are sums over patches, and one launch makes them all.
//
// Each is left * right^T, where both have a column for each patch of the chunk. A block takes up to
// 64 rows of `right`, as many of `left` as fit on chip, and one split of the patches. The splits'
// partial sums are added afterwards, in a fixed order.
#pragma once

#include "tiling.cuh"

namespace dcgp::cuda {

enum class Right : char {
  patches,  // the values of each patch, and then a one
  panel,
  squares,  // of the panel
  scaled,   // the panel times one row of `scales`; there is a sum for each row
};

// The partial sums, by split, copy, row and column.
template <class T>
struct Partials {
  T* data;
  int rows, columns, copies;

  DCGP_INLINE Index size() const { return data ? Index(copies) * rows * columns : 0; }
  DCGP_INLINE T& at(Index split, Index i) const { return data[split * size() + i]; }
};

template <class Policy>
struct PatchSum {
  using T = typename Policy::Real;
  static constexpr int kResultBytes = 30 * 1024;  // with the slabs, within every card's 64 KB
  Packed<Policy> left;
  Right kind;
  Panel<T> right;
  int columns, copies;
  bool lower;  // whether only the lower triangle is wanted
  int width, height, across, down;
  Partials<T> partials;

  void cut(int side) {
    if (!left.data) return void(copies = 0);
    width = greater(side, columns > 32 ? 64 : columns > 16 ? 32 : 16);
    const int most = kResultBytes / sizeof(T) / width / side * side;
    height = round_up(ceil_div(left.rows, ceil_div(left.rows, most)), side);
    across = ceil_div(columns, width), down = ceil_div(left.rows, height);
  }
  DCGP_INLINE Index blocks() const { return Index(copies) * across * down; }

  // A triangle's blocks start at its diagonal, so some have no rows left.
  DCGP_INLINE int first_row(int i, int column0) const { return (lower ? column0 : 0) + i * height; }
};

inline int split_length(Index patches, Index splits) {
  return round_up(ceil_div(patches, greater(splits, 1)), kDrain);
}

// A split has so many `blocks`, and the card holds `slots` of them at a time. A last wave takes as
// long as a full one, and each split costs memory, so this takes the fewest waves that are 90%
// full.
inline int length_for_waves(Index patches, Index blocks, Index slots) {
  constexpr int kMaxWaves = 8;
  for (int waves = 1; waves <= kMaxWaves; ++waves) {
    const int length = split_length(patches, waves * slots / blocks);
    const Index all = blocks * ceil_div(patches, length);
    if (10 * all >= 9 * round_up(all, slots)) return length;
  }
  return split_length(patches, slots / blocks);  // there are too few patches
}

template <class Policy>
struct PatchSums {
  using T = typename Policy::Real;
  static constexpr int kCount = 4;
  PatchSum<Policy> sums[kCount];
  Panel<T> scales;
  const T* images;
  const Index *origins, *offsets;
  int side, ahead, length, splits;  // `length` is a split's patches

  DCGP_INLINE int ring(int width) const { return ring_values<T>(length, width, ahead); }

  // Fills in the rest, once the sums and their operands are set.
  void plan(const Call<T>& call, int capacity) {
    const Shape& s = call.shape;
    side = warp_side<Policy>(s, kWidestTile, s.m % 32 == 0 && s.m >= 96 && capacity >= 1 << 14);
    ahead = slabs_ahead(s);
    Index blocks = 0;
    for (PatchSum<Policy>& sum : sums) sum.cut(side), blocks += sum.blocks();
    const Index patches = lesser(capacity, s.patches());
    Index slots = multiprocessors();
    with_side<Policy>(side,
                      [&](auto known) { slots *= kResident<Policy, decltype(known)::value>; });
    blocks = greater(blocks, 1);
    length = s.splits > 0 ? split_length(patches, s.splits / blocks)
                          : length_for_waves(patches, blocks, slots);
    splits = ceil_div(patches, length);
    for (PatchSum<Policy>& sum : sums) {
      const Index size = Index(splits) * sum.copies * sum.left.rows * sum.columns;
      sum.partials = {size ? call.workspace->template take<T>(size) : nullptr, sum.left.rows,
                      sum.columns, sum.copies};
    }
  }
};

// The first chunk writes the partial sums, and the others add to them.
template <class Policy, int Side, class T = typename Policy::Real>
__global__ void __launch_bounds__(kTileThreads, kResident<Policy, Side>)
    patch_sums_kernel(const PatchSums<Policy> all, Chunk chunk, unsigned blocks_in_split) {
  const int split = blockIdx.x / blocks_in_split, p0 = split * all.length;
  int block = blockIdx.x % blocks_in_split, which = 0;
#pragma unroll 1
  while (block >= all.sums[which].blocks()) block -= all.sums[which++].blocks();
  const PatchSum<Policy>& sum = all.sums[which];  // a copy would take registers
  const int column0 = block % sum.across * sum.width, copy = block / sum.across / sum.down;
  const int row0 = sum.first_row(block / sum.across % sum.down, column0);
  if (row0 >= sum.left.rows) return;

  Packed<Policy> left =
      sum.left.some_rows(row0, sum.height).some_terms(p0, lesser(all.length, chunk.count - p0));
  if (sum.lower && row0 == column0) left.form = Form::lower_result;
  const Place place(sum.width);
  const int column = place.column, j = column0 + column;
  const Panel<T> out{after_sums<T>() + all.ring(sum.width), sum.height};
  // Columns past the last one repeat it.
  const bool of_patches = sum.kind == Right::patches, ones = of_patches && j == sum.columns - 1;
  const Gathered<T> values{of_patches ? all.images + __ldg(all.offsets + min(j, sum.columns - 2))
                                      : sum.right.from(min(j, sum.columns - 1), p0).data,
                           all.origins + chunk.first + p0, sum.right.rows, all.ahead};
  multiply_gathered<Side>(
      out, left, place, min(sum.width, (sum.columns - column0 + Side - 1) & -Side), false, values,
      ones || sum.kind == Right::squares || sum.kind == Right::scaled, [&](int p, T value) {
        return ones ? 1 : value * (sum.kind == Right::scaled ? all.scales.at(copy, p0 + p) : value);
      });
  const int columns = sum.columns, rows = j < columns ? left.rows : 0;
  const int skipped = sum.lower ? j - row0 : 0;
  T* partials = &sum.partials.at(split, (Index(copy) * sum.left.rows + row0) * columns + j);
  place.for_rows(rows, [&](int i) {
    if (i < skipped) return;
    T& partial = partials[Index(i) * columns];
    partial = (chunk.first ? partial : 0) + out.at(i, column);
  });
}

template <class Policy, class T>
void add_patch_sums(const Call<T>& call, const PatchSums<Policy>& all, Chunk chunk) {
  Index blocks = 0, values = 0;
  for (const PatchSum<Policy>& sum : all.sums) {
    if (!sum.copies) continue;
    blocks += sum.blocks();
    values = greater(values, all.ring(sum.width) + sum.height * sum.width);
  }
  if (!blocks) return;
  with_side<Policy>(all.side, [&](auto side) {
    launch_sized(call.stream, blocks * ceil_div(chunk.count, all.length), kTileThreads,
                 kSumBytes + values * sizeof(T), patch_sums_kernel<Policy, decltype(side)::value>,
                 all, chunk, unsigned(blocks));
  });
}

}  // namespace dcgp::cuda
