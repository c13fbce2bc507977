// The one product behind the tile kernels: a packed matrix times a panel.
//
// The matrix was packed by an earlier launch, and each warp reads its strips straight into
// registers, through the caches. The panel is on chip. The warps of a block take turns at the
// squares of the result.
#pragma once

#include <type_traits>

#include "policies.cuh"

namespace dcgp::cuda {

enum class Form : char {
  dense,
  lower,         // zero where k > row
  upper,         // zero where k < row
  lower_result,  // dense, but results above the diagonal are not wanted
};

template <class Policy>
struct Packed {
  using T = typename Policy::Real;
  using Rounded = typename Policy::Rounded;
  T* data;
  int rows, depth;
  int pitch;  // the padded depth of the whole matrix
  Form form;
  bool rounded;  // whether it, and any panel that it meets, holds bfloat16 numbers

  DCGP_INLINE int values() const { return rounded ? Rounded::kValues : Policy::kValues; }
  DCGP_INLINE Index size() const { return Index(padded(rows) / kStrip) * pitch * values(); }
  DCGP_INLINE T* strip(int row) const { return data + Index(row / kStrip) * pitch * values(); }

  __device__ __forceinline__ void put(unsigned row, unsigned k, T value) const {
    if (rounded) return Rounded::put(strip(row), row % kStrip, k, value);
    Policy::put(strip(row), row % kStrip, k, value);
  }

  // At most `count` rows or terms, from a multiple of kStrip.
  DCGP_INLINE Packed some_rows(int first, int count) const {
    return {strip(first), int(lesser(count, rows - first)), depth, pitch, form, rounded};
  }
  DCGP_INLINE Packed some_terms(int first, int count) const {
    const int terms = lesser(count, depth - first);
    return {data + Index(first) * values(), rows, terms, pitch, form, rounded};
  }
  // One of several that lie one after another.
  DCGP_INLINE Packed number(int i) const {
    return {data + i * size(), rows, depth, pitch, form, rounded};
  }

  // The terms that the `side` rows from `row` need.
  DCGP_INLINE int begin(int row) const { return form == Form::upper ? row : 0; }
  DCGP_INLINE int end(int row, int side) const {
    return form == Form::lower && row + side < depth ? row + side : depth;
  }
};

// Every kDrain terms are summed from zero and then added to the totals, which keeps the rounding
// error of a long sum low, and the truncation in a tensor core's sum harmless.
constexpr int kDrain = 32;

template <class Math, int Side, class T>
__device__ __forceinline__ void add_terms(Results<T, Side>& totals, const T* first_strip,
                                          const T* last_strip, const T* right, int terms) {
  const T* strips[Side / 16];
  strips[0] = first_strip + Math::lane_offset();
  strips[Side / 16 - 1] = last_strip + Math::lane_offset();
  Results<T, Side> small = {};
  auto step = [&](Results<T, Side>& sums, auto is_long) {
    Math::template step<Side, decltype(is_long)::value>(sums, small, strips, right);
    right += Math::kStep * Panel<T>::kBand;
#pragma unroll
    for (const T*& strip : strips) strip += Math::kStep * Math::kValues;
  };
  auto drain = [&](const Results<T, Side>& sums) {
#pragma unroll
    for (int i = 0; i < Side / 4; ++i)
#pragma unroll
      for (int j = 0; j < Side / 8; ++j) totals[i][j] += sums[i][j];
  };
#pragma unroll 1
  for (; terms >= kDrain; terms -= kDrain) {
    Results<T, Side> sums = {};
#pragma unroll 2  // more would spill
    for (int k = 0; k < kDrain; k += Math::kStep) step(sums, std::true_type{});
    drain(sums);
  }
  Results<T, Side> sums = {};
#pragma unroll 1
  for (; terms > 0; terms -= Math::kStep) step(sums, std::false_type{});
  drain(sums);
  if constexpr (std::is_same_v<Math, Tf32x3>) drain(small);
}

// out = (or +=) left * right, in `columns` columns, a multiple of Side. The whole block calls it,
// between barriers of its own. One copy of its code serves all of a kernel's products.
template <int Side, class Policy, class T>
__device__ __attribute__((noinline)) void multiply(Panel<T> out, Packed<Policy> left,
                                                   Panel<T> right, int columns, bool add = false) {
  using Row = Vector<T, Side / 8>;
  // The shuffle tells the compiler that a warp's lanes stay together.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int down = (left.rows + Side - 1) / Side, across = columns / Side;
  // The longest sums go first, and every other round is dealt backwards.
#pragma unroll 1
  for (int round = 0;; ++round) {
    const int task = round * kTileWarps + (round % 2 ? kTileWarps - 1 - warp : warp);
    if (task >= down * across) break;
    const int rank = task / across, column = (task - rank * across) * Side;
    const int row = (left.form == Form::lower ? down - 1 - rank : rank) * Side;
    if (left.form == Form::lower_result && column > row) continue;
    const int last_strip = min(row + Side, padded(left.rows)) - kStrip;
    const int begin = left.begin(row), terms = left.end(row, Side) - begin;
    const T* first = left.strip(row) + Index(begin) * left.values();
    const T* last = left.strip(last_strip) + Index(begin) * left.values();
    const T* source = &right.at(begin, column + g * (Side / 8));

    Results<T, Side> totals = {};
    if (!std::is_same_v<Policy, typename Policy::Rounded> && left.rounded) {
      add_terms<typename Policy::Rounded, Side>(totals, first, last, source, terms);
    } else {
      add_terms<Policy, Side>(totals, first, last, source, terms);
    }

    T* target = &out.at(row + t, column + g * (Side / 8));
#pragma unroll
    for (int i = 0; i < Side / 4; ++i) {
      if (i >= 4 && last_strip == row) break;
      Row sum = add ? load_row<Side>(target, 4 * i) : Row{};
#pragma unroll
      for (int j = 0; j < Side / 8; ++j) sum.values[j] += totals[i][j];
      *reinterpret_cast<Row*>(target + 4 * i * Panel<T>::kBand) = sum;
    }
  }
}

// A thread copies every fourth row of a strip, so that most offsets are constants.
constexpr int kRun = kStrip / 4;

// One column of a right operand in global memory. Its row k is at data + table[k] or, without a
// table, in column k of a panel. Both may be read up to the end of a strip.
template <class T>
struct Gathered {
  const T* data;
  const Index* table;
  int panel_rows;
  int ahead;  // slabs that are on their way while one is multiplied: 1 or 3

  // Of the rows k, k + 4, ..., where k is one of a strip's first four.
  __device__ __forceinline__ void locate(Index (&offsets)[kRun], int k) const {
    const Index first = Index(k & -kStrip) * panel_rows + k % 4u;
    const Index* entries = table + k;
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      offsets[i] = panel_rows ? first + i / 2 * 8 * panel_rows + i % 2 * 4 : __ldg(entries + 4 * i);
  }
};

// `multiply`, for a right operand that comes a slab at a time, while an earlier one is multiplied.
// With `visits`, each value is first replaced by change(k, value). Returns the sum of the squares
// of those that this thread visited, and ends with a barrier.
template <int Side, class Policy, class T, class Change>
__device__ __forceinline__ T multiply_gathered(Panel<T> out, Packed<Policy> left, Place place,
                                               int columns, bool add, Gathered<T> source,
                                               bool visits, Change change) {
  constexpr int kApart = 4 * Panel<T>::kBand;
  const int ahead = source.ahead, rows = slab_rows<T>(left.depth, place.width, ahead);
  auto slab = [&](int turn) {
    return Panel<T>{after_sums<T>() + (turn & ahead) * rows * place.width, rows};
  };
  auto for_runs = [&](int turn, auto body) {
    const int count = place.column < columns ? min(rows, left.depth - turn * rows) : 0;
    T* column = &slab(turn).at(0, place.column);
#pragma unroll 1
    for (int row = place.first / 4 * kStrip + place.first % 4; row < padded(count);
         row += place.step * kRun)
      body(column + row * Panel<T>::kBand, turn * rows + row);
  };

  T squares = 0;
#pragma unroll 1
  for (int turn = -ahead; turn * rows < left.depth; ++turn) {
    ahead == 1 ? wait_copies<0>() : wait_copies<2>();
    if (turn >= 0 && visits) {
      T sum = 0;
      for_runs(turn, [&](T* values, int k) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          if (k + 4 * i >= left.depth) continue;
          const T value = values[i * kApart] = change(k + 4 * i, values[i * kApart]);
          sum += value * value;
        }
      });
      squares += sum;
    }
    __syncthreads();  // this slab is whole, and the last one has been read
    for_runs(turn + ahead, [&](T* values, int k) {
      Index offsets[kRun];
      source.locate(offsets, k);
#pragma unroll
      for (int i = 0; i < kRun; ++i)
        copy_async<sizeof(T)>(values + i * kApart, source.data + offsets[i],
                              k + 4 * i < left.depth ? sizeof(T) : 0);
    });
    commit_copies();
    if (turn >= 0)
      multiply<Side>(out, left.some_terms(turn * rows, rows), slab(turn), columns, add || turn);
  }
  __syncthreads();
  return squares;
}

}  // namespace dcgp::cuda
