// What a block of a tile kernel keeps on chip: matrices with a column for each of its patches.
#pragma once

#include <ptx.cuh>

#include "launch.cuh"

namespace dcgp::cuda {

constexpr int kTileWarps = 8, kTileThreads = kTileWarps * kWarp;
constexpr int kStrip = 16;  // rows are padded to a multiple of this, with zeros

DCGP_INLINE constexpr int padded(int rows) { return (rows + kStrip - 1) & -kStrip; }

// A matrix in bands of eight columns, each stored row by row. Any four rows of a band fill the 32
// banks once, so neither a product nor a `Place` meets a conflict, and no row needs padding. The
// same layout serves in global memory, where four rows are one cache line.
template <class T>
struct Panel {
  static constexpr int kBand = 8;
  T* data;
  int rows;

  DCGP_INLINE T& at(int row, int column) const {
    // Unsigned, the product is one instruction.
    const size_t band = size_t(unsigned(column & -kBand)) * unsigned(rows);
    return (data + band + (column & (kBand - 1)))[row * kBand];
  }
  // `column` starts a band.
  DCGP_INLINE Panel from(int row, Index column) const {
    return {data ? data + column * rows + row * kBand : nullptr, rows};
  }
};

// A thread's share of panels that are 16, 32 or 64 columns wide: every step-th row of one column.
struct Place {
  int width, column, first, step;

  __device__ __forceinline__ explicit Place(int width) : width(width), step(kTileThreads / width) {
    const unsigned warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, bands = width / 8;
    column = warp % bands * 8 + lane % 8;
    first = warp / bands * 4 + lane / 8;
  }

  template <class Body>
  __device__ __forceinline__ void for_rows(int rows, Body body) const {
#pragma unroll 2
    for (int row = first; row < rows; row += step) body(row);
  }

  // The sum over the threads of a column, in all of them. It is also a barrier.
  template <class T>
  __device__ __forceinline__ T column_sum(T value) const {
    auto& sums = shared<T[kTileWarps * 8]>();
    value += __shfl_xor_sync(~0u, value, 8);
    value += __shfl_xor_sync(~0u, value, 16);
    __syncthreads();  // an earlier sum may still be in use
    if (first % 4 == 0) sums[first / 4 * width + column] = value;
    __syncthreads();
    T sum = 0;
#pragma unroll 1
    for (int at = column; at < kTileWarps * 8; at += width) sum += sums[at];
    return sum;
  }
};

// A block's shared memory has room for sums, then a ring of slabs of a gathered operand, then its
// panels.
constexpr int kSumBytes = kTileWarps * 8 * sizeof(double), kRingBytes = 32 * 1024;

// How many rows of an operand are gathered at a time. The more slabs are fetched `ahead`, the
// thinner they are.
template <class T>
DCGP_INLINE int slab_rows(int depth, int width, int ahead) {
  return lesser(padded(depth), kRingBytes / int(sizeof(T)) / ((ahead + 1) * width));
}

template <class T>
DCGP_INLINE int ring_values(int depth, int width, int ahead) {
  const int rows = slab_rows<T>(depth, width, ahead);
  return lesser(ahead + 1, (depth + rows - 1) / rows) * rows * width;
}

template <class T>
__device__ __forceinline__ T* after_sums() {
  return reinterpret_cast<T*>(shared_memory + kSumBytes);
}

}  // namespace dcgp::cuda
