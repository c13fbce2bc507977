// The one matrix product behind the CPU operators: C = A B.
//
// Rows of B and C are read as vectors. A is only ever broadcast, one element at a time, so it can
// be a matrix, its transpose, or patches that are read straight from the image. A micro-kernel
// keeps a few rows of a panel of C in registers; a block of B stays in the first-level cache
// while all rows of A pass over it.
#pragma once

#include "bfloat16.h"
#include "matrix.h"

namespace dcgp::DCGP_ISA {

constexpr int kBlockRows = 6;
#ifdef __aarch64__
// NEON multiplies by a lane of a register, so each row takes one too: 18 + 3 + 6 of the 32.
constexpr int kBlockVectors = 3;
#else
constexpr int kBlockVectors = kVectorRegisters / 8;  // the sums take three quarters of them
#endif
constexpr int kNarrowRows = 8;  // of a panel with fewer vectors

// A sum is taken in blocks of this many terms, which also keeps its rounding error low.
constexpr Index kDepthBlock = kVectorBytes == 64 ? 96 : 128;
constexpr Index depth_block(Index depth) { return ceil_div(depth, ceil_div(depth, kDepthBlock)); }

template <class T>
struct Strided {
  const T* data;
  Index row_step, column_step;

  const T* row(Index i) const { return data + i * row_step; }
  Index column(Index k) const { return k * column_step; }
};

template <class T>
struct Gathered {
  const T* data;
  const Index *rows, *columns;

  const T* row(Index i) const { return data + rows[i]; }
  Index column(Index k) const { return columns[k]; }
};

template <class T>
Strided<T> plain(Matrix<T> matrix) {
  return {matrix.data, matrix.pitch, 1};
}

template <class T>
Strided<T> transposed(Matrix<T> matrix) {
  return {matrix.data, 1, matrix.pitch};
}

constexpr Index kTriangleMargin = 16;

enum ProductFlags : unsigned {
  kAdd = 1,  // C += A B
  // These operands hold zeros outside the triangle. Those over kTriangleMargin away are not read.
  kLowerA = 2,
  kUpperA = 4,
  kLowerB = 8,
  kUpperB = 16,
  kLowerC = 32,  // only C's lower triangle is wanted; the rest holds anything
};

// Where a product goes. Given `places`, row i starts at data[places[i]], and rows may overlap.
template <class T>
struct Target {
  T* data;
  Index pitch;
  const Index* places = nullptr;
};

// What a micro-kernel has to do: `repeats` times its rows, from `row` on.
template <class T, class A>
struct Job {
  Target<T> c;
  A a;
  Matrix<T> b;
  Index row, repeats, k_begin, k_end;
  bool accumulate;
  // Within a triangle of B, the first vectors alone are read from k = rising, one more at each
  // kLanes terms. From k = falling, they are left out one by one.
  Index rising, falling;
};

template <class T, class A, class Dot, int Rows, int Vectors>
struct MicroKernel {
  const T* rows[Rows];
  Vec<T> sums[Rows][Vectors];

  template <int First, int End>
  DCGP_INLINE void add_terms(const A& a, Matrix<T> b, Index& k, Index k_end) {
    for (const T* line = b[k]; k < k_end; ++k, line += b.pitch) {
      const Index column = a.column(k);
      Vec<T> right[Vectors];
#pragma GCC unroll 8
      for (int j = First; j < End; ++j) right[j] = load(line + j * kLanes<T>);
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        const Vec<T> left = splat(rows[i][column]);
#pragma GCC unroll 8
        for (int j = First; j < End; ++j) sums[i][j] = Dot::add(left, right[j], sums[i][j]);
      }
    }
  }

  template <int Step = 1>
  DCGP_INLINE void climb(const Job<T, A>& job, Index& k) {
    constexpr int kFallen = Step > Vectors ? Step - Vectors : 0;
    const Index end =
        Step < Vectors ? job.rising + Step * kLanes<T> : job.falling + (kFallen + 1) * kLanes<T>;
    add_terms<kFallen, (Step < Vectors ? Step : Vectors)>(job.a, job.b, k, lesser(end, job.k_end));
    if constexpr (Step + 1 < 2 * Vectors) climb<Step + 1>(job, k);
  }

  template <bool Stairs>
  static void run(const Job<T, A>& job) {
    for (Index row = job.row, end = row + job.repeats * Rows; row < end; row += Rows) {
      MicroKernel kernel;
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        kernel.rows[i] = job.a.row(row + i);
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) kernel.sums[i][j] = Vec<T>{};
      }
      Index k = job.k_begin;
      if constexpr (Stairs)
        kernel.climb(job, k);
      else
        kernel.template add_terms<0, Vectors>(job.a, job.b, k, job.k_end);
      const Target<T> c = job.c;
      const bool accumulate = job.accumulate;
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
        T* to = c.data + (c.places ? c.places[row + i] : (row + i) * c.pitch);
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j, to += kLanes<T>)
          store(to, accumulate ? load(to) + kernel.sums[i][j] : kernel.sums[i][j]);
      }
    }
  }
};

constexpr int rows_for(Index vectors) { return vectors < kBlockVectors ? kNarrowRows : kBlockRows; }

// Does a job on `count` rows, with the tallest micro-kernels that fit.
template <class Dot, bool Stairs, int Vectors = kBlockVectors, class T, class A>
void run_rows(Job<T, A> job, Index count, Index vectors) {
  if constexpr (Vectors > 1)
    if (vectors < Vectors) return run_rows<Dot, Stairs, Vectors - 1>(job, count, vectors);
  auto take = [&](auto rows) {
    if (!(job.repeats = count / rows)) return;
    MicroKernel<T, A, Dot, rows, Vectors>::template run<(Stairs && Vectors > 1)>(job);
    job.row += job.repeats * rows, count %= rows;
  };
  take(std::integral_constant<int, rows_for(Vectors)>());
  take(std::integral_constant<int, 4>());
  take(std::integral_constant<int, 2>());
  take(std::integral_constant<int, 1>());
}

struct Rows {
  Index begin, end;
  Rows(Index count) : begin(0), end(count) {}
  Rows(Index begin, Index end) : begin(begin), end(end) {}
};

// Computes the given rows of C, padding included.
template <class Dot = RealDot, class T, class A>
void product(Target<T> c, A a, Matrix<T> b, Rows rows, Index columns, Index depth,
             unsigned flags = 0) {
  constexpr bool kMayBeTriangular = std::is_same_v<A, Strided<T>> && std::is_same_v<Dot, RealDot>;
  const bool gaps = flags & (kLowerA | kUpperA);  // the first terms may not reach all of C
  columns = padded<T>(columns);
  if (gaps && !(flags & kAdd))
    for (Index i = rows.begin; i < rows.end; ++i) clear(c.data + i * c.pitch, columns);

  const Index panels = ceil_div(columns, kBlockVectors * kLanes<T>);
  for (Index panel = panels, left = 0, right; panel > 0; --panel, left = right) {
    right = left + padded<T>(ceil_div(columns - left, panel));
    const Index k_begin = flags & kLowerB ? left : 0;
    const Index k_end = flags & kUpperB ? lesser(right, depth) : depth;
    const Index block = depth_block(k_end - k_begin);
    for (Index k0 = k_begin; k0 < k_end; k0 += block) {
      const Index k1 = lesser(k_end, k0 + block);
      for (Index i = rows.begin, end; i < rows.end; i = end) {
        // Rows of a triangle go together while they need the same terms and vectors.
        end = gaps                                       ? i + rows_for((right - left) / kLanes<T>)
              : flags & kLowerC && i < left              ? left
              : flags & kLowerC && i < right - kLanes<T> ? padded<T>(i + 1)
                                                         : rows.end;
        end = lesser(end, rows.end);
        const Index j_end = flags & kLowerC ? lesser(right, padded<T>(end)) : right;
        const Job<T, A> job{{c.data + left, c.pitch, c.places},
                            a,
                            b.from(0, left),
                            i,
                            0,
                            flags & kUpperA ? greater(k0, i) : k0,
                            flags & kLowerA ? lesser(k1, end) : k1,
                            gaps || flags & kAdd || k0 > k_begin,
                            flags & kLowerB ? left : -kBlockVectors * kLanes<T>,
                            flags & kUpperB ? left : depth};
        if (j_end <= left || job.k_end <= job.k_begin) continue;
        if (flags & (kLowerB | kUpperB))
          run_rows<Dot, kMayBeTriangular>(job, end - i, (j_end - left) / kLanes<T>);
        else
          run_rows<Dot, false>(job, end - i, (j_end - left) / kLanes<T>);
      }
    }
  }
}

template <class Dot = RealDot, class T, class A>
void product(Matrix<T> c, A a, Matrix<T> b, Rows rows, Index columns, Index depth,
             unsigned flags = 0) {
  product<Dot>(Target<T>{c.data, c.pitch}, a, b, rows, columns, depth, flags);
}

// |row i of A|^2, with exactly the roundings that `product` makes in the row's dot product with
// itself. So the distance between two equal patches is exactly zero. If V is a vector, lane l
// has the norm of the row that starts l values after row i.
template <class Dot = RealDot, class V, class A>
void squared_norms(V* norms, A a, Index rows, Index depth) {
  constexpr int kChains = 8;  // independent sums, to hide the latency of each
  const Index block = depth_block(depth);
  for (Index first = 0; first < rows; first += kChains) {
    decltype(a.data) row[kChains];
    V totals[kChains] = {};
    for (int i = 0; i < kChains; ++i) row[i] = a.row(lesser(first + i, rows - 1));
    for (Index k0 = 0; k0 < depth; k0 += block) {
      V sums[kChains] = {};
      for (Index k = k0, end = lesser(k0 + block, depth); k < end; ++k) {
        const Index column = a.column(k);
#pragma GCC unroll 8
        for (int i = 0; i < kChains; ++i) {
          V value;
          __builtin_memcpy(&value, row[i] + column, sizeof value);
          sums[i] = Dot::add(value, value, sums[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kChains; ++i) totals[i] += sums[i];
    }
    copy(norms + first, totals, lesser(kChains, rows - first));
  }
}

}  // namespace dcgp::DCGP_ISA
