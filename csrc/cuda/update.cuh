// The update. Each launch serves up to kGroup parameters, whose addresses are among its arguments,
// so a graph can capture it. One launch plans the moves, one does Adam and starts Muon, and each
// product of a Newton–Schulz step takes one for all matrices. Clipping adds one before them.
#pragma once

#include <vector>

#include "../update.h"
#include "launch.cuh"

namespace dcgp::cuda::updating {

constexpr int kGroup = 32;
constexpr int kPiece = 8 * kThreads;  // the entries of a block
constexpr int kSide = 32;  // of a product's tile, and of the slabs that it is summed over

template <class Member>
struct Group {
  Member members[kGroup];
  int ends[kGroup];  // of each member's blocks
  int count = 0;

  int blocks() const { return count ? ends[count - 1] : 0; }
  void add(const Member& member, Index blocks) {
    members[count] = member, ends[count] = this->blocks() + blocks;
    ++count;
  }
};

struct Assignment {
  int member, block;
};

template <class Member>
__device__ __forceinline__ Assignment assignment_of_block(const Group<Member>& group) {
  int member = 0, first = 0;
  while (int(blockIdx.x) >= group.ends[member]) first = group.ends[member++];
  return {member, int(blockIdx.x) - first};
}

// In every thread. `sums` is in shared memory, and is used once.
template <class T>
__device__ __forceinline__ T sum_block(T value, T* sums) {
  value = sum_lanes(value);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  T total = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) total += sums[warp];
  return total;
}

template <class T>
__device__ __forceinline__ T total_of(const T* terms, int count, T* sums) {
  T total = 0;
  for (int i = threadIdx.x; i < count; i += kThreads) total += terms[i];
  return sum_block(total, sums);
}

template <class T>
using WarpSums = T[kThreads / kWarp];

template <class T>
struct Entry {
  Parameter<T> parameter;
  T* direction;  // Muon's, laid out as the parameter
};

// Each block leaves the sum of the squares of term(entry, its index, i) over its piece.
template <class T, class Term>
__global__ void __launch_bounds__(kThreads, kResidentJobs<T>)
    pieces_kernel(Group<Entry<T>> group, T* squares, Term term) {
  const Assignment assignment = assignment_of_block(group);
  const Entry<T> entry = group.members[assignment.member];
  const Index first = Index(assignment.block) * kPiece;
  T sum = 0;
  for (Index i = first + threadIdx.x; i < lesser(first + kPiece, entry.parameter.size);
       i += kThreads) {
    const T value = term(entry, assignment.member, i);
    sum += value * value;
  }
  sum = sum_block(sum, shared<WarpSums<T>>());
  if (threadIdx.x == 0) squares[blockIdx.x] = sum;
}

template <class T, class Term>
void for_pieces(void* stream, const Group<Entry<T>>& group, T* squares, Term term) {
  if (group.blocks())
    launch<WarpSums<T>>(stream, group.blocks(), pieces_kernel<T, Term>, group, squares, term);
}

// One block, with a thread for each parameter.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    plan_kernel(Group<Entry<T>> group, Run<T> run, const T* squares, int terms, Move<T>* moves,
                bool last) {
  const T total = total_of(squares, terms, shared<WarpSums<T>>());
  if (int(threadIdx.x) < group.count) {
    const Parameter<T> parameter = group.members[threadIdx.x].parameter;
    moves[threadIdx.x] = parameter.plan(run, total);
  }
  __syncthreads();
  if (last && threadIdx.x == 0) run.finish();
}

// G has few tiles and long sums, so several blocks share each. The next stage adds up their parts.
constexpr int kMaxGramParts = 4;
DCGP_INLINE int gram_parts(int length) {
  return lesser(kMaxGramParts, (length - 1) / (4 * kSide) + 1);
}

// One of Muon's matrices. Both copies of Y are laid out as the parameter.
template <class T>
struct Orthogonal {
  T *value, *memory;  // Y twice, then P, then the parts of G
  const Move<T>* move;
  const T* squares;
  int pieces, length, side;
  bool wide;
};

template <class T>
struct View {
  T* data;
  int down, across;  // steps; one of them is 1
  int parts = 1;     // square matrices, one after another, that it is the sum of

  __device__ __forceinline__ T& at(int i, int j) const { return data[i * down + j * across]; }
  __device__ __forceinline__ View part(int i) const {
    return {data + Index(i) * down * down, down, across};
  }
  __device__ __forceinline__ T sum(int i, int j) const {
    T total = at(i, j);
#pragma unroll
    for (int p = 1; p < kMaxGramParts; ++p) total += p < parts ? part(p).at(i, j) : 0;
    return total;
  }
  __device__ __forceinline__ View turned() const { return {data, across, down}; }
};

template <class T>
struct Slabs {
  T a[kSide][kSide + 1], b[kSide][kSide + 1];  // [term][row or column of the tile]
  WarpSums<T> sums;
};

// A slab of `from`, whose first axis is summed over, on its way to shared memory. A warp reads
// along whichever axis is contiguous.
template <class T>
struct SlabInFlight {
  static constexpr int kEach = kSide * kSide / kThreads;
  T values[kEach];

  template <class Body>
  static __device__ __forceinline__ void each(const View<T>& from, Body body) {
#pragma unroll
    for (int e = 0; e < kEach; ++e) {
      const int near = threadIdx.x % kSide, far = threadIdx.x / kSide + e * (kThreads / kSide);
      body(e, from.across == 1 ? far : near, from.across == 1 ? near : far);
    }
  }
  __device__ __forceinline__ void read(const View<T>& from, int k0, int end, int j0, int width) {
    auto load = [&](auto value) {
      each(from, [&](int e, int k, int j) {
        values[e] = k0 + k < end && j0 + j < width ? value(k0 + k, j0 + j) : 0;
      });
    };
    // A sum waits for its loads, which would keep them from overlapping the product.
    if (from.parts == 1) return load([&](int k, int j) { return from.at(k, j); });
    load([&](int k, int j) { return from.sum(k, j); });
  }
  __device__ __forceinline__ void write(const View<T>& from, T (&to)[kSide][kSide + 1]) const {
    each(from, [&](int e, int k, int j) { to[k][j] = values[e]; });
  }
};

enum Stage { kGram, kPolynomial, kApply };  // G = YᵀY, P = b G + c G², Y ← a Y + Y P

constexpr int kTileRows = 4, kTileColumns = 2;  // of a thread
constexpr int kAcross = kSide / kTileColumns, kDown = kSide / kTileRows;
static_assert(kAcross * kDown == kThreads);

// A block takes a tile. Of a symmetric result it takes one of the lower triangle, and mirrors it.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    stage_kernel(Group<Orthogonal<T>> group, Stage stage, int step) {
  const Assignment assignment = assignment_of_block(group);
  const Orthogonal<T> m = group.members[assignment.member];
  const Move<T> move = *m.move;
  if (!move.finite) return;
  auto& slabs = shared<Slabs<T>>();
  const T scale = step ? 1 : inverse_norm(total_of(m.squares, m.pieces, slabs.sums));
  const T of_product = stage == kGram ? scale * scale : stage == kPolynomial ? T(kMuonC) : scale;
  const T of_left = stage == kGram ? 0 : stage == kPolynomial ? T(kMuonB) : T(kMuonA) * scale;

  const Index size = Index(m.length) * m.side;
  auto like_y = [&](T* data) { return View<T>{data, m.wide ? 1 : m.side, m.wide ? m.length : 1}; };
  const View<T> y = like_y(m.memory + step % 2 * size), polynomial{m.memory + 2 * size, m.side, 1};
  const View<T> gram{polynomial.data + m.side * m.side, m.side, 1, gram_parts(m.length)};
  const int parts = stage == kGram ? gram.parts : 1, part = assignment.block % parts;
  const bool last = stage == kApply && step == kNewtonSchulzSteps - 1;
  const View<T> a = stage == kGram ? y : stage == kPolynomial ? gram : y.turned();  // Aᵀ
  const View<T> b = stage == kGram ? y : stage == kPolynomial ? gram : polynomial;
  const View<T> c = stage == kGram ? gram.part(part)
                    : stage == kPolynomial
                        ? polynomial
                        : like_y(last ? m.value : m.memory + (step + 1) % 2 * size);
  const int rows = stage == kApply ? m.length : m.side, terms = stage == kGram ? m.length : m.side;
  const int span = ((terms - 1) / (parts * kSide) + 1) * kSide;
  const int begin = part * span, end = begin + min(span, terms - begin);

  int down = 0, across = assignment.block / parts;
  if (stage == kApply) {
    const int tiles = (m.side + kSide - 1) / kSide;
    down = across / tiles, across %= tiles;
  } else {
    while (across > down) across -= ++down;
  }
  const int top = down * kSide, left = across * kSide;
  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross;

  T totals[kTileRows][kTileColumns] = {};
  SlabInFlight<T> next_a, next_b;
  next_a.read(a, begin, end, top, rows), next_b.read(b, begin, end, left, m.side);
  for (int k0 = begin; k0 < end; k0 += kSide) {
    next_a.write(a, slabs.a), next_b.write(b, slabs.b);
    __syncthreads();
    next_a.read(a, k0 + kSide, end, top, rows), next_b.read(b, k0 + kSide, end, left, m.side);
    T sums[kTileRows][kTileColumns] = {};  // a slab's own, to keep the rounding error low
#pragma unroll 8
    for (int k = 0; k < kSide; ++k)
      for (int i = 0; i < kTileRows; ++i)
        for (int j = 0; j < kTileColumns; ++j)
          sums[i][j] += slabs.a[k][row + i * kDown] * slabs.b[k][column + j * kAcross];
    for (int i = 0; i < kTileRows; ++i)
      for (int j = 0; j < kTileColumns; ++j) totals[i][j] += sums[i][j];
    __syncthreads();
  }

#pragma unroll
  for (int e = 0; e < kTileRows * kTileColumns; ++e) {
    const int i = top + row + e / kTileColumns * kDown;
    const int j = left + column + e % kTileColumns * kAcross;
    if (i >= rows || j >= m.side) continue;
    const T result =
        of_product * totals[e / kTileColumns][e % kTileColumns] + of_left * a.sum(j, i);
    c.at(i, j) = last ? c.at(i, j) - move.rate * result : result;
    if (stage != kApply && down != across) c.at(j, i) = result;
  }
}

template <class T>
void orthogonalise(void* stream, const Group<Entry<T>>& group, const Move<T>* moves, T* squares) {
  Group<Orthogonal<T>> of_stage[3];
  for (int i = 0; i < group.count; ++i) {
    const auto& [p, memory] = group.members[i];
    if (!p.muon()) continue;
    const int first = i ? group.ends[i - 1] : 0, tiles = ceil_div(p.shorter(), kSide);
    const Orthogonal<T> m{
        p.value,    memory,      moves + i,           squares + first, group.ends[i] - first,
        p.longer(), p.shorter(), p.rows < p.columns()};
    of_stage[kGram].add(m, triangle(tiles + 1) * gram_parts(m.length));
    of_stage[kPolynomial].add(m, triangle(tiles + 1));
    of_stage[kApply].add(m, ceil_div(p.longer(), kSide) * tiles);
  }
  for (int step = 0; of_stage[kGram].count && step < kNewtonSchulzSteps; ++step) {
    for (Stage stage : {kGram, kPolynomial, kApply}) {
      const auto& matrices = of_stage[stage];
      launch<Slabs<T>>(stream, matrices.blocks(), stage_kernel<T>, matrices, stage, step);
    }
  }
}

template <class T>
void update(const Call<T>& first) {
  Workspace& workspace = *first.workspace;
  std::vector<Group<Entry<T>>> groups;
  int pieces = 0;
  for (const Call<T>* call = &first; call; call = call->next) {
    const Parameter<T> p(*call);
    if (p.muon() && p.size > INT32_MAX) throw std::length_error("Muon's matrix is too large");
    const Index room =
        p.muon() ? 2 * p.size + Index(1 + gram_parts(p.longer())) * p.shorter() * p.shorter() : 0;
    if (groups.empty() || groups.back().count == kGroup) groups.emplace_back();
    groups.back().add({p, room ? workspace.take<T>(room) : nullptr}, ceil_div(p.size, kPiece));
    pieces += ceil_div(p.size, kPiece);
  }

  const Run<T> run(first);
  T *lengths = workspace.take<T>(pieces), *squares = workspace.take<T>(pieces);
  Move<T>* moves = workspace.take<Move<T>>(kGroup);
  int terms = 0;
  for (size_t g = 0; run.max_grad_norm && g < groups.size(); terms += groups[g++].blocks())
    for_pieces(first.stream, groups[g], lengths + terms,
               [] __device__(const Entry<T>& e, int, Index i) { return e.parameter.gradient[i]; });

  for (const auto& group : groups) {
    launch<WarpSums<T>>(first.stream, 1, plan_kernel<T>, group, run, lengths, terms, moves,
                        &group == &groups.back());
    for_pieces(first.stream, group, squares,
               [=] __device__(const Entry<T>& e, int member, Index i) {
                 const Move<T> move = moves[member];
                 if (move.finite && e.parameter.muon())
                   return e.direction[i] = e.parameter.direction(i, move);
                 if (move.finite) e.parameter.adam(i, move);
                 return T(0);
               });
    orthogonalise(first.stream, group, moves, squares);
  }
}

}  // namespace dcgp::cuda::updating
