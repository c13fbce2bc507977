// The small matrix products of the M x M algebra and of the head.
//
// They have too few results to fill a card with large tiles. So a block owns a square of 16 x 16,
// and its four warps share the terms, 64 at a time. Operands are functions of two indices, which
// may unpack, scale or mask. The next slab is loaded while the last one is multiplied.
#pragma once

#include "launch.cuh"

namespace dcgp::cuda {

constexpr int kSquare = 16, kSquareSlab = 64, kRowThreads = kThreads / kSquare;

DCGP_INLINE constexpr Index squares(Index side) { return ceil_div(side, kSquare); }

template <class T>
struct alignas(16) SquareMemory {
  // With this pitch, neither way to fill a slab has a bank conflict.
  using Slab = T[kSquareSlab][kSquare + 16 / sizeof(T)];
  Slab left, right;
};

// Which of an operand's two indices is the one that is contiguous in memory.
enum Contiguous { kTerms, kSide };

struct Product {
  template <class T>
  __device__ __forceinline__ T operator()(T a, T b, T sum) const {
    return fma(a, b, sum);
  }
};

template <class T>
struct Square {
  int top, left;      // of this block's square
  int rows, columns;  // of the whole result
  T values[2];        // this thread's, at row() and at column(0) and column(1)

  __device__ __forceinline__ int row() const { return top + threadIdx.x / kRowThreads; }
  __device__ __forceinline__ int column(int c) const {
    return left + threadIdx.x % kRowThreads + c * kRowThreads;
  }
  __device__ __forceinline__ bool leads_row() const {
    return threadIdx.x % kRowThreads == 0 && row() < rows;
  }

  // Square `index` of a result, counted row by row.
  static __device__ __forceinline__ Square at(int index, int rows, int columns) {
    const int across = squares(columns);
    return {index / across * kSquare, index % across * kSquare, rows, columns, {}};
  }

  // Sets the values to the sum over k in [begin, end) of a(row, k) * b(column, k).
  template <Contiguous kA, Contiguous kB, class A, class B, class Add = Product>
  __device__ __forceinline__ void multiply(int begin, int end, A a, B b, Add add = {}) {
    auto& memory = shared<SquareMemory<T>>();
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const int i0 = lane / 4 * 2, j0 = lane % 4 * 4;
    T totals[2][4] = {};
    Loader<kA> of_a;
    Loader<kB> of_b;
    of_a.load(a, top, rows, begin, end);
    of_b.load(b, left, columns, begin, end);
    for (int first = begin; first < end; first += kSquareSlab) {
      __syncthreads();
      of_a.store(memory.left);
      of_b.store(memory.right);
      __syncthreads();
      of_a.load(a, top, rows, first + kSquareSlab, end);
      of_b.load(b, left, columns, first + kSquareSlab, end);
      T sums[2][4] = {};
#pragma unroll 4
      for (int k = warp; k < min(kSquareSlab, end - first); k += kWarps) {
        const auto down = reinterpret_cast<const Run<2>&>(memory.left[k][i0]);
        const auto across = reinterpret_cast<const Run<4>&>(memory.right[k][j0]);
#pragma unroll
        for (int n = 0; n < 8; ++n)
          sums[n / 4][n % 4] = add(down.at[n / 4], across.at[n % 4], sums[n / 4][n % 4]);
      }
#pragma unroll
      for (int n = 0; n < 8; ++n) totals[n / 4][n % 4] += sums[n / 4][n % 4];
    }

    __syncthreads();
#pragma unroll
    for (int n = 0; n < 8; ++n)
      memory.left[warp * kSquare + i0 + n / 4][j0 + n % 4] = totals[n / 4][n % 4];
    __syncthreads();
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      values[c] = 0;
#pragma unroll
      for (int w = 0; w < kWarps; ++w)
        values[c] += memory.left[w * kSquare + row() - top][column(c) - left];
    }
  }

  // body(row, column, value) for this thread's values that lie inside the result.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
#pragma unroll
    for (int c = 0; c < 2; ++c)
      if (row() < rows && column(c) < columns) body(Index(row()), Index(column(c)), values[c]);
  }

  // The sum of term(row(), k) over k < count. The whole block must call it.
  template <class Term>
  __device__ __forceinline__ T row_sum(int count, Term term) const {
    const Index i = row();
    return sum_lanes<kRowThreads>(sum_series(threadIdx.x % kRowThreads, i < rows ? count : 0,
                                             kRowThreads, [&](Index k) { return term(i, k); }));
  }

 private:
  static constexpr int kWarps = kThreads / kWarp;

  template <int kCount>
  struct alignas(lesser(16, kCount * sizeof(T))) Run {
    T at[kCount];
  };

  // A thread's share of a slab: one row or column, and every eighth term.
  template <Contiguous kOrder>
  struct Loader {
    static constexpr int kStep = kRowThreads, kCount = kSquareSlab / kStep;
    T held[kCount];

    static __device__ __forceinline__ int side() {
      return kOrder == kTerms ? threadIdx.x / kStep : threadIdx.x % kSquare;
    }
    static __device__ __forceinline__ int term() {
      return kOrder == kTerms ? threadIdx.x % kStep
                              : threadIdx.x / kSquare % 2 * kWarps + threadIdx.x / kWarp;
    }
    template <class Operand>
    __device__ __forceinline__ void load(Operand operand, int start, int size, int first, int end) {
      const int i = start + side();
#pragma unroll
      for (int n = 0; n < kCount; ++n) {
        const int k = first + term() + n * kStep;
        held[n] = i < size && k < end ? T(operand(Index(i), Index(k))) : T(0);
      }
    }
    __device__ __forceinline__ void store(typename SquareMemory<T>::Slab& slab) const {
#pragma unroll
      for (int n = 0; n < kCount; ++n) slab[term() + n * kStep][side()] = held[n];
    }
  };
};

template <class T, class... Jobs>
__global__ void __launch_bounds__(kThreads, 1) squares_kernel(Jobs... jobs) {
  run_own_job(jobs...);
}

// `run_jobs`, for jobs that multiply squares.
template <class T, class... Jobs>
void run_squares(void* stream, Jobs... jobs) {
  if (const Index count = (jobs.blocks + ...))
    launch<SquareMemory<T>>(stream, count, squares_kernel<T, Jobs...>, jobs...);
}

}  // namespace dcgp::cuda
