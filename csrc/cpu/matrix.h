// Row-major matrices in the workspace, with rows padded to whole vectors.
#pragma once

#include "threads.h"

namespace dcgp::DCGP_ISA {

template <class T>
constexpr Index padded(Index columns) {
  return round_up(columns, kLanes<T>);
}

template <class T>
struct Matrix {
  T* data = nullptr;
  Index pitch = 0;

  T* operator[](Index row) const { return data + row * pitch; }
  Matrix from(Index row, Index column = 0) const { return {(*this)[row] + column, pitch}; }
};

// An odd number of cache lines a row spreads a column over all of the cache's sets.
template <class T>
Matrix<T> take_matrix(Workspace& workspace, Index rows, Index columns) {
  constexpr Index kLine = 64 / sizeof(T);
  const Index pitch = (ceil_div(columns, kLine) | 1) * kLine;
  return {workspace.take<T>(rows * pitch), pitch};
}

template <class T>
void clear(T* values, Index count) {
  __builtin_memset(values, 0, count * sizeof(T));
}

template <class T>
void copy(T* to, const T* from, Index count) {
  __builtin_memcpy(to, from, count * sizeof(T));
}

template <class T, class U>
void add(T* __restrict to, const U* __restrict from, Index count) {
  for (Index i = 0; i < count; ++i) to[i] += from[i];
}

// The sum of term(i) over i < count, in an order that the compiler may vectorise.
template <class Term>
auto total_of(Index count, Term term) {
  decltype(term(0)) total = 0;
#pragma omp simd reduction(+ : total)
  for (Index i = 0; i < count; ++i) total += term(i);
  return total;
}

// to[j][i] = from[i][j] for a rows x columns source. Neither side needs padding.
template <class T>
void transpose(Matrix<T> to, Matrix<T> from, Index rows, Index columns) {
  constexpr Index kSide = kLanes<T>;
  if (lesser(rows, columns) < (kSide == 16 ? 3 : kSide)) {
    for (Index j = 0; j < columns; ++j)
      for (Index i = 0; i < rows; ++i) to[j][i] = from[i][j];
    return;
  }
  const Index height = lesser(rows, kSide), width = lesser(columns, kSide);
  for (Index left = 0; left < columns; left += kSide) {
    for (Index top = 0; top < rows; top += kSide) {
      // The last square of each axis overlaps the one before it.
      const Index i = lesser(top, rows - height), j = lesser(left, columns - width);
      Vec<T> square[kSide];
#pragma GCC unroll 16
      for (int k = 0; k < kSide; ++k)
        square[k] = k < height ? load(from[i + k] + j, kSide == 16 ? width : kSide) : Vec<T>{};
      transpose_square<T>(square);
#pragma GCC unroll 16
      for (int k = 0; k < kSide; ++k)
        if (k < width) store(to[j + k] + i, square[k], kSide == 16 ? height : kSide);
    }
  }
}

template <class T>
void clear_padding(Matrix<T> matrix, Index rows, Index columns) {
  if (columns == padded<T>(columns)) return;
  for (Index i = 0; i < rows; ++i) clear(matrix[i] + columns, padded<T>(columns) - columns);
}

// A zero-padded copy of a contiguous rows x columns array.
template <class T>
Matrix<T> pack(const Call<T>& call, const T* source, Index rows, Index columns) {
  const auto packed = take_matrix<T>(*call.workspace, rows, columns);
  parallel_bands(call.threads, rows, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) copy(packed[i], source + i * columns, columns);
    clear_padding(packed.from(begin), end - begin, columns);
  });
  return packed;
}

// A zero-padded copy of the transpose of a contiguous rows x columns array.
template <class T>
Matrix<T> pack_transposed(const Call<T>& call, T* source, Index rows, Index columns) {
  const auto packed = take_matrix<T>(*call.workspace, columns, rows);
  parallel_bands(call.threads, columns, [&](Index begin, Index end) {
    transpose(packed.from(begin), Matrix<T>{source + begin, columns}, rows, end - begin);
    clear_padding(packed.from(begin), end - begin, rows);
  });
  return packed;
}

// One matrix for each worker: scratch space, or its share of a sum.
template <class T>
class PerWorker {
 public:
  PerWorker() = default;
  PerWorker(Workspace& workspace, Index workers, Index rows, Index columns)
      : all_(take_matrix<T>(workspace, workers * rows, columns)),
        workers_(workers),
        rows_(rows),
        columns_(columns) {}

  Matrix<T> operator[](Index worker) const { return all_.from(worker * rows_); }

  void reset(Index worker) const {
    if (all_.data) clear((*this)[worker].data, rows_ * all_.pitch);
  }

  // Adds the first `columns` of every worker's row into worker 0's, which it returns. Call it once.
  T* total(Index row, Index columns) const {
    for (Index worker = 1; worker < workers_; ++worker)
      add(all_[row], (*this)[worker][row], columns);
    return all_[row];
  }
  T* total(Index row) const { return total(row, columns_); }

 private:
  Matrix<T> all_;
  Index workers_ = 0, rows_ = 0, columns_ = 0;
};

}  // namespace dcgp::DCGP_ISA
