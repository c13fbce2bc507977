// The one tile loop behind the CUDA operators.
//
// A block of 128 threads owns a 64 x 64 tile of left * right^T. Slabs of both operands stream
// through shared memory, a few stages ahead of the policy that multiplies them into registers. The
// finished tile goes back to shared memory, so that an epilogue need not know the policy.
#pragma once

#include "policies.cuh"

namespace dcgp::cuda {

template <class T>
struct Result {
  T values[kTile][kTile + 1];
  T left_sums[kTile];  // of each row of `left`, if they were asked for
};

template <class Policy>
union TileMemory {
  using T = typename Policy::Real;
  Slab<T, true> slabs[Policy::kStages][2];  // the larger of the two orientations
  Result<T> result;
};

// A block's place among tiles of rows x columns, repeated in layers.
struct Block {
  Index row0, column0, layer;
  int rows, columns;  // how much of the tile lies inside the matrix

  // Calls body(row, column) on this thread's share of the tile: every other row of one column.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
    if (column() >= columns) return;
#pragma unroll 4
    for (int row = half(); row < rows; row += 2) body(row, column());
  }
  static __device__ __forceinline__ int column() { return threadIdx.x % kTile; }
  static __device__ __forceinline__ int half() { return threadIdx.x / kTile; }
};

struct Grid {
  Index rows, columns, layers = 1;

  DCGP_INLINE Index blocks() const {
    return ceil_div(rows, kTile) * ceil_div(columns, kTile) * layers;
  }

  __device__ __forceinline__ Block block() const {
    const unsigned down = ceil_div(rows, kTile), across = ceil_div(columns, kTile);
    const Index row0 = Index(blockIdx.x % down) * kTile;
    const Index column0 = Index(blockIdx.x / down % across) * kTile;
    return {row0, column0, blockIdx.x / down / across, int(lesser(kTile, rows - row0)),
            int(lesser(kTile, columns - column0))};
  }
};

// values[i][j] = sum of left(row0 + i, k) * right(column0 + j, k) for k in [k_begin, k_end), where
// k_begin is a multiple of kSlab. The whole block must call it.
template <class Policy, bool SumLeft = false, class Left, class Right>
__device__ __forceinline__ Result<typename Policy::Real>& multiply(const Block& block, Left left,
                                                                   Right right, Index k_begin,
                                                                   Index k_end) {
  using T = typename Policy::Real;
  using LeftStage = typename Left::Stage;
  using RightStage = typename Right::Stage;
  constexpr int kStages = Policy::kStages;
  auto& memory = shared<TileMemory<Policy>>();
  auto left_slab = [&](int i) -> auto& { return reinterpret_cast<LeftStage&>(memory.slabs[i][0]); };
  auto right_slab = [&](int i) -> auto& {
    return reinterpret_cast<RightStage&>(memory.slabs[i][1]);
  };

  Policy product;
  T left_sum = 0;
  __syncthreads();  // an earlier result may still be in use
  // The first turns only fill the pipeline.
  int stage = 1 % kStages, free_stage = 0;
#pragma unroll 1
  for (Index k = k_begin - (kStages - 1) * kSlab; k < k_end; k += kSlab) {
    wait_copies<kStages - 2>();
    __syncthreads();  // this slab has arrived, and the last one has been read
    if (const Index ahead = k + (kStages - 1) * kSlab; ahead < k_end) {
      left.copy(left_slab(free_stage), block.row0, ahead, k_end);
      right.copy(right_slab(free_stage), block.column0, ahead, k_end);
    }
    commit_copies();
    if (k >= k_begin) {
      product.add(left_slab(stage), right_slab(stage));
      if (SumLeft && threadIdx.x < kTile) {
        T sum = 0;
#pragma unroll
        for (int i = 0; i < kSlab; ++i) sum += left_slab(stage).at(threadIdx.x, i);
        left_sum += sum;
      }
    }
    free_stage = stage;
    stage = stage + 1 == kStages ? 0 : stage + 1;
  }
  __syncthreads();
  product.template write<LeftStage, RightStage>(memory.result.values);
  if (SumLeft && threadIdx.x < kTile) memory.result.left_sums[threadIdx.x] = left_sum;
  __syncthreads();
  return memory.result;
}

template <class Policy, class Body>
__global__ void __launch_bounds__(kThreads, Policy::kLeastBlocks)
    tile_kernel(Grid grid, Body body) {
  body(grid.block());
}

// Runs body(block) for each tile of the grid, with the shared memory that `multiply` needs.
template <class Policy, class Body>
void for_each_tile(void* stream, Grid grid, Body body) {
  launch<TileMemory<Policy>>(stream, grid.blocks(), tile_kernel<Policy, Body>, grid, body);
}

// A sum over patches has few tiles of results, so it is cut into layers that are added afterwards.
struct SplitSum {
  static constexpr Index kEnoughBlocks = 2 * 132;  // for an H100
  Index length, layers;

  SplitSum(Index rows, Index columns, Index depth) {
    const Index wanted = ceil_div(kEnoughBlocks, Grid{rows, columns}.blocks());
    length = greater(2 * kTile, round_up(ceil_div(depth, wanted), kSlab));
    layers = ceil_div(depth, length);
  }
};

// Adds sums over patches into a rows x columns gradient.
template <class Policy>
struct PatchSum {
  using T = typename Policy::Real;
  Index rows, columns;
  bool lower;  // only the lower triangle is wanted
  SplitSum split;
  T* partials;

  PatchSum(Workspace& workspace, bool wanted, Index rows, Index columns, Index most_patches,
           bool lower = false)
      : rows(rows), columns(columns), lower(lower), split(rows, columns, most_patches) {
    partials = wanted ? workspace.take<T>(split.layers * rows * columns) : nullptr;
  }

  // out += left * right^T. With Relative, out[i][j] += sum_k left(i, k) (right(j, k) - own[i][j]).
  template <bool Relative = false, class Left, class Right>
  void add(void* stream, T* out, Left left, Right right, Index patches,
           const T* own = nullptr) const {
    const PatchSum sum = *this;
    const Index layers = ceil_div(patches, split.length), size = rows * columns;
    for_each_tile<Policy>(stream, {rows, columns, layers}, [=] __device__(Block block) {
      if (sum.lower && block.column0 > block.row0) return;
      const Index begin = block.layer * sum.split.length;
      const auto& result = multiply<Policy, Relative>(block, left, right, begin,
                                                      lesser(patches, begin + sum.split.length));
      block.for_each([&](int i, int j) {
        const Index at = (block.row0 + i) * sum.columns + block.column0 + j;
        sum.partials[block.layer * size + at] =
            result.values[i][j] - (Relative ? result.left_sums[i] * own[at] : 0);
      });
    });
    for_each(stream, size, [=] __device__(Index at) {
      if (sum.lower && at % sum.columns > at / sum.columns) return;
      T total = 0;
      for (Index layer = 0; layer < layers; ++layer) total += sum.partials[layer * size + at];
      out[at] += total;
    });
  }
};

}  // namespace dcgp::cuda
