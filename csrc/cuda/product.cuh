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
  bool rounded;          // whether it, and any panel that it meets, holds bfloat16 numbers
  bool prefetched;       // whether a warp fetches its next weights while it multiplies
  bool cancels = false;  // whether its products may be far smaller than their terms

  DCGP_INLINE int values() const { return rounded ? Rounded::kValues : Policy::kValues; }
  DCGP_INLINE Index size() const { return Index(padded(rows) / kStrip) * pitch * values(); }
  DCGP_INLINE T* strip(int row) const { return data + Index(row / kStrip) * pitch * values(); }

  __device__ __forceinline__ void put(unsigned row, unsigned k, T value) const {
    if (rounded) return Rounded::put(strip(row), row % kStrip, k, value);
    Policy::put(strip(row), row % kStrip, k, value);
  }

  // At most `count` rows or terms, from a multiple of kStrip.
  DCGP_INLINE Packed some_rows(int first, int count) const {
    return part(strip(first), lesser(count, rows - first), depth);
  }
  DCGP_INLINE Packed some_terms(int first, int count) const {
    return part(data + Index(first) * values(), rows, lesser(count, depth - first));
  }
  // One of several that lie one after another.
  DCGP_INLINE Packed number(int i) const { return part(data + i * size(), rows, depth); }
  DCGP_INLINE Packed part(T* start, int own_rows, int own_depth) const {
    return {start, own_rows, own_depth, pitch, form, rounded, prefetched, cancels};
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

// A thread's sum over the terms of one square.
template <class Math, int Side, class T>
class Terms {
 public:
  __device__ __forceinline__ Terms(const T* first_strip, const T* last_strip, const T* right,
                                   int count)
      : right_(right), count_(count) {
    strips_[0] = first_strip + Math::lane_offset();
    strips_[Side / 16 - 1] = last_strip + Math::lane_offset();
  }

  __device__ __forceinline__ void add_to(Results<T, Side>& totals, bool prefetches) {
    if constexpr (std::is_base_of_v<TensorCores, Math>) {
      if (count_ >= kDrain) add_by_halves(totals, prefetches);
    } else {  // fused multiply-adds have no registers to spare for that
#pragma unroll 1
      while (count_ >= kDrain) {
        Results<T, Side> sums = {};
#pragma unroll 2  // more would spill
        for (int k = 0; k < kDrain; k += Math::kStep) add_step<true>(sums);
        drain(totals, sums);
      }
    }
    Results<T, Side> sums = {};
#pragma unroll 1
    while (count_ > 0) add_step<false>(sums);
    drain(totals, sums);
    if constexpr (Math::kHasSmallSum) drain(totals, small_);
  }

 private:
  static constexpr int kHalf = kDrain / 2;

  // The weights of Count terms.
  template <int Count>
  using Held = typename Math::Weights[Count / Math::kStep][Side / 16];

  template <int Count>
  __device__ __forceinline__ void fetch(Held<Count>& held, int ahead) const {
#pragma unroll
    for (int k = 0; k < Count; k += Math::kStep)
#pragma unroll
      for (int i = 0; i < Side / 16; ++i)
        held[k / Math::kStep][i] = Math::fetch(strips_[i] + (ahead + k) * Math::kValues);
  }

  // Adds the next Count terms, and moves on.
  template <int Count, bool Long>
  __device__ __forceinline__ void add(Results<T, Side>& sums, const Held<Count>& held) {
#pragma unroll
    for (int k = 0; k < Count; k += Math::kStep)
      Math::template step<Side, Long>(sums, small_, held[k / Math::kStep],
                                      right_ + k * Panel<T>::kBand);
    count_ -= Count, right_ += Count * Panel<T>::kBand;
#pragma unroll
    for (const T*& strip : strips_) strip += Count * Math::kValues;
  }

  template <bool Long>
  __device__ __forceinline__ void add_step(Results<T, Side>& sums) {
    Held<Math::kStep> held;
    fetch<Math::kStep>(held, 0);
    add<Math::kStep, Long>(sums, held);
  }

  // Two sets of registers take turns, and one may be filled while the other is multiplied. The
  // branch between them keeps the compiler from putting those loads off until they are needed.
  __device__ __forceinline__ void add_by_halves(Results<T, Side>& totals, bool prefetches) {
    Held<kHalf> first, second;
    auto add_half = [&](Results<T, Side>& sums, Held<kHalf>& held) {
      if (!prefetches) fetch<kHalf>(held, 0);
      add<kHalf, true>(sums, held);
      if (prefetches && count_ >= kDrain) fetch<kHalf>(held, kHalf);
    };
    if (prefetches) fetch<kHalf>(first, 0), fetch<kHalf>(second, kHalf);
#pragma unroll 1
    while (count_ >= kHalf) {
      Results<T, Side> sums = {};
      add_half(sums, first);
      if (count_ >= kHalf) add_half(sums, second);
      drain(totals, sums);
    }
  }

  static __device__ __forceinline__ void drain(Results<T, Side>& totals,
                                               const Results<T, Side>& sums) {
#pragma unroll
    for (int i = 0; i < Side / 4; ++i)
#pragma unroll
      for (int j = 0; j < Side / 8; ++j) totals[i][j] += sums[i][j];
  }

  const T *strips_[Side / 16], *right_;
  int count_;  // of the terms that remain
  Results<T, Side> small_ = {};
};

// out = (or +=) left * right, in `columns` columns, a multiple of Side. The whole block calls it,
// between barriers of its own. One copy of its code serves all of a kernel's products.
//
// If there are fewer squares than warps, the terms may be cut into 2^`cuts` shares. Each share's
// result then has padded(left.rows) rows of `out`, and the caller adds them up.
template <int Side, class Policy, class T>
__device__ __attribute__((noinline)) void multiply(Panel<T> out, Packed<Policy> left,
                                                   Panel<T> right, int columns, bool add = false,
                                                   int cuts = 0) {
  using Row = Vector<T, Side / 8>;
  // The shuffle tells the compiler that a warp's lanes stay together.
  const int warp = __shfl_sync(~0u, threadIdx.x / kWarp, 0);
  const int g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4;
  const int down = (left.rows + Side - 1) / Side, across = columns / Side;
  const int span = padded(((left.depth - 1) >> cuts) + 1);
  // The longest sums go first, and every other round is dealt backwards.
#pragma unroll 1
  for (int round = 0;; ++round) {
    const int turn = round * kTileWarps + (round % 2 ? kTileWarps - 1 - warp : warp);
    const int task = turn >> cuts, share = turn - (task << cuts);
    if (task >= down * across) break;
    const int rank = task / across, column = (task - rank * across) * Side;
    const int row = (left.form == Form::lower ? down - 1 - rank : rank) * Side;
    if (left.form == Form::lower_result && column > row) continue;
    const int last_strip = min(row + Side, padded(left.rows)) - kStrip;
    const int begin = max(left.begin(row), share * span);
    const int terms = min(left.end(row, Side), (share + 1) * span) - begin;
    const T* first = left.strip(row) + Index(begin) * left.values();
    const T* last = left.strip(last_strip) + Index(begin) * left.values();
    const T* source = &right.at(begin, column + g * (Side / 8));
    T* target = &out.at(share * padded(left.rows) + row + t, column + g * (Side / 8));

    Results<T, Side> totals = {};
    using Rounded = typename Policy::Rounded;
    using Cancelling = typename Policy::Cancelling;
    if (!std::is_same_v<Policy, Rounded> && left.rounded) {
      Terms<Rounded, Side, T>(first, last, source, terms).add_to(totals, left.prefetched);
    } else if (!std::is_same_v<Policy, Cancelling> && left.cancels) {
      Terms<Cancelling, Side, T>(first, last, source, terms).add_to(totals, left.prefetched);
    } else {
      Terms<Policy, Side, T>(first, last, source, terms).add_to(totals, left.prefetched);
    }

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
                                               bool visits, Change change, int cuts = 0) {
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
      multiply<Side>(out, left.some_terms(turn * rows, rows), slab(turn), columns, add || turn,
                     cuts);
  }
  __syncthreads();
  return squares;
}

}  // namespace dcgp::cuda
