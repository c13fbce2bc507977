// The one matrix product behind the CPU operators: C = A B.
//
// Rows of B and C are read as vectors. A is only ever broadcast, one element at a time, so it can
// be a matrix, its transpose, or patches that are read straight from the image. A micro-kernel
// keeps kBlockRows x kBlockVectors of C in registers; a block of B stays in the first-level cache
// while all rows of A pass over it.
#pragma once

#include "matrix.h"

namespace dcgp::DCGP_ISA {

constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kVectorBytes == 64 ? 4 : 2;  // of 32 registers, or of 16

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

template <class T, class A, int Rows, int Vectors>
void micro_kernel(T* c, Index c_pitch, const A& a, Index first_row, const T* b, Index b_pitch,
                  Index k_begin, Index k_end, bool accumulate) {
  const A source = a;
  const T* rows[Rows];
  Vec<T> sums[Rows][Vectors] = {};
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) rows[i] = source.row(first_row + i);
  Index k = k_begin;
  do {
    const Index column = source.column(k);
    Vec<T> right[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) right[j] = load(b + j * kLanes<T>);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec<T> left = splat(rows[i][column]);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) sums[i][j] = multiply_add(left, right[j], sums[i][j]);
    }
    b += b_pitch;
  } while (++k < k_end);
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      T* target = c + i * c_pitch + j * kLanes<T>;
      store(target, accumulate ? load(target) + sums[i][j] : sums[i][j]);
    }
  }
}

template <class T, class A, int... I>
auto choose_micro_kernel(Index rows, Index vectors, std::integer_sequence<int, I...>) {
  static constexpr decltype(&micro_kernel<T, A, 1, 1>) kTable[] = {
      micro_kernel<T, A, I / kBlockVectors + 1, I % kBlockVectors + 1>...};
  return kTable[(rows - 1) * kBlockVectors + vectors - 1];
}

struct Rows {
  Index begin, end;
  Rows(Index count) : begin(0), end(count) {}
  Rows(Index begin, Index end) : begin(begin), end(end) {}
};

// Computes the given rows of C, padding included.
template <class T, class A>
void product(Matrix<T> c, A a, Matrix<T> b, Rows rows, Index columns, Index depth,
             unsigned flags = 0) {
  constexpr Index kPanel = kBlockVectors * kLanes<T>, kDiagonalStep = kTriangleMargin;
  constexpr auto kShapes = std::make_integer_sequence<int, kBlockRows * kBlockVectors>();
  // Where B's diagonal crosses a wide panel, take short steps and leave out the zero vectors.
  const bool steps = kPanel > kDiagonalStep && flags & (kLowerB | kUpperB);
  // Whether the first block of terms may fail to reach some of C.
  const bool gaps = flags & (kLowerA | kUpperA) || (steps && flags & kLowerB);
  columns = padded<T>(columns);
  if (gaps && !(flags & kAdd))
    for (Index i = rows.begin; i < rows.end; ++i) clear(c[i], columns);

  for (Index left = 0; left < columns; left += kPanel) {
    const Index right = lesser(left + kPanel, columns);
    const Index k_begin = flags & kLowerB ? left : 0;
    const Index k_end = flags & kUpperB ? lesser(right, depth) : depth;
    const Index block = depth_block(k_end - k_begin);
    for (Index k0 = k_begin, k1; k0 < k_end; k0 = k1) {
      const bool on_diagonal = steps && k0 >= left && k0 < right;
      const bool accumulate = gaps || flags & kAdd || k0 > k_begin;
      k1 = lesser(k_end, k0 + (on_diagonal ? kDiagonalStep : block));
      if (steps && k0 < left) k1 = lesser(k1, left);
      const Index j0 = on_diagonal && flags & kUpperB ? k0 : left;
      const Index j1 = on_diagonal && flags & kLowerB ? lesser(right, k0 + kDiagonalStep) : right;

      for (Index i = rows.begin; i < rows.end; i += kBlockRows) {
        const Index count = lesser(kBlockRows, rows.end - i);
        const Index j_end = flags & kLowerC ? lesser(j1, padded<T>(i + count)) : j1;
        const Index from = flags & kUpperA ? greater(k0, i) : k0;
        const Index to = flags & kLowerA ? lesser(k1, i + count) : k1;
        if (j_end <= j0 || to <= from) continue;
        choose_micro_kernel<T, A>(count, (j_end - j0) / kLanes<T>, kShapes)(
            c[i] + j0, c.pitch, a, i, b[from] + j0, b.pitch, from, to, accumulate);
      }
    }
  }
}

// |row i of A|^2, with exactly the roundings that `product` makes in the row's dot product with
// itself. So the distance between two equal patches is exactly zero. If V is a vector, lane l
// has the norm of the row that starts l values after row i.
template <class V, class A>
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
          sums[i] = multiply_add(value, value, sums[i]);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kChains; ++i) totals[i] += sums[i];
    }
    copy(norms + first, totals, lesser(kChains, rows - first));
  }
}

}  // namespace dcgp::DCGP_ISA
