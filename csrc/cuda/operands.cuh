// What a tile product can multiply, and how a slab of it reaches shared memory.
//
// Both operands are indexed (row, k), where k is summed over. AlongK says that neighbours in k are
// neighbours in memory; a slab keeps that orientation, so that its copies are coalesced.
#pragma once

#include <ptx.cuh>

#include "launch.cuh"

namespace dcgp::cuda {

constexpr int kTile = 64;  // a block's result is kTile x kTile
constexpr int kSlab = 16;  // values of k in each stage of the pipeline

template <class T, bool AlongK>
struct alignas(16) Slab {
  static constexpr bool kAlongK = AlongK;
  static constexpr int kLines = AlongK ? kTile : kSlab, kLength = AlongK ? kSlab : kTile;
  // The padding keeps both policies' reads free of bank conflicts.
  T values[kLines][kLength + (AlongK ? 4 : 8)];

  __device__ __forceinline__ const T& at(int row, int k) const {
    return AlongK ? values[row][k] : values[k][row];
  }
};

// A row-major matrix: (row, k) if AlongK, else (k, row).
template <class T, bool AlongK>
struct Dense {
  using Stage = Slab<T, AlongK>;
  const T* data;
  Index pitch, rows;

  // Starts to copy the slab at (row0, k0). What lies past `rows` or `k_end` becomes zero.
  __device__ __forceinline__ void copy(Stage& slab, Index row0, Index k0, Index k_end) const {
    constexpr int kPack = 16 / sizeof(T), kPacks = Stage::kLength / kPack;
    const int rows_left = lesser(kTile, rows - row0), k_left = lesser(kSlab, k_end - k0);
    const int lines = AlongK ? rows_left : k_left, length = AlongK ? k_left : rows_left;
    const int first_line = threadIdx.x / kPacks, at = threadIdx.x % kPacks * kPack;
    const T* from = data + ((AlongK ? row0 : k0) + first_line) * pitch + (AlongK ? k0 : row0) + at;
    const bool aligned = pitch % kPack == 0 && reinterpret_cast<uintptr_t>(data) % 16 == 0;
#pragma unroll
    for (int step = 0; step < Stage::kLines; step += kThreads / kPacks) {
      const int valid = first_line + step < lines ? max(0, min(kPack, length - at)) : 0;
      T* to = &slab.values[first_line + step][at];
      if (aligned) {
        copy_async<16>(to, valid ? from + step * pitch : data, valid * sizeof(T));
      } else {
#pragma unroll
        for (int i = 0; i < kPack; ++i)
          copy_async<sizeof(T)>(to + i, i < valid ? from + step * pitch + i : data,
                                i < valid ? sizeof(T) : 0);
      }
    }
  }
};

// Patches, read straight from the images. With AlongK the sum runs over patches and a row is a
// value within the patch; without, it is the other way round.
template <class T, bool AlongK>
struct Gathered {
  using Stage = Slab<T, AlongK>;
  const T* data;
  const Index* origins;  // of each patch in the batch
  const Index* offsets;  // of each value in a patch
  Index rows;

  __device__ __forceinline__ void copy(Stage& slab, Index row0, Index k0, Index k_end) const {
    const int rows_left = lesser(kTile, rows - row0), k_left = lesser(kSlab, k_end - k0);
    const int lines = AlongK ? rows_left : k_left, length = AlongK ? k_left : rows_left;
    const int first_line = threadIdx.x / Stage::kLength, at = threadIdx.x % Stage::kLength;
    const T* patch = data + __ldg(origins + (AlongK ? k0 : row0) + min(at, length - 1));
    const Index* slab_offsets = offsets + (AlongK ? row0 : k0);
#pragma unroll
    for (int step = 0; step < Stage::kLines; step += kThreads / Stage::kLength) {
      const int line = first_line + step;
      copy_async<sizeof(T)>(&slab.values[line][at],
                            patch + __ldg(slab_offsets + min(line, lines - 1)),
                            line < lines && at < length ? sizeof(T) : 0);
    }
  }
};

}  // namespace dcgp::cuda
