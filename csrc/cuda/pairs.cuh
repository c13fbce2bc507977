// patch_rbf_diag and patch_rbf_gram: sum_pq w_p w_q k(a_p, b_q) for pairs of images (a, b).
//
// A block owns 16 patches of a, which gives a batch of 32 small images enough blocks, and walks
// over b's patches 64 at a time. Both are gathered into shared memory, and each thread keeps 2 x 4
// squared distances in registers. They are sums of squared differences, because pairs of images
// have no common centre. For the pixels' gradient the same threads then multiply the tile of
// slopes, which never leaves shared memory, against b's patches.
#pragma once

#include "patches.cuh"

namespace dcgp::cuda {

constexpr int kPairRows = 16, kPairColumns = 64;
// Resident on a multiprocessor. Left to choose, the compiler spills registers to fit more.
constexpr int kPairBlocks = 4;

template <class T>
struct alignas(16) PairMemory {
  T left[kPairColumns][kPairRows];          // a's patches by (d, p), or the slopes by (q, p)
  T right[kPairColumns][kPairColumns + 4];  // b's patches by (d, q), or by (q, d)
};

template <class T>
struct PairTile {
  const Index *origins, *offsets;
  const T *w, *lengthscale, *variance;
  Index positions, depth, pixels;

  DCGP_INLINE Index row_tiles() const { return ceil_div(positions, kPairRows); }
  static __device__ __forceinline__ int row(int i) { return threadIdx.x / 16 * 2 + i; }
  static __device__ __forceinline__ int column(int j) { return threadIdx.x % 16 * 4 + j; }

  // Patches past the last one repeat it, with a weight of zero.
  __device__ __forceinline__ T weight(Index p) const { return p < positions ? w[p] : 0; }
  __device__ __forceinline__ const T* patch(const T* image, Index p) const {
    return image + __ldg(origins + lesser(p, positions - 1));
  }

  // Calls put(d, p, value) for `count` values, from d0, of Patches patches from p0.
  template <int Patches, class Put>
  __device__ __forceinline__ void gather(const T* image, Index p0, Index d0, int count,
                                         Put put) const {
    const T* source = patch(image, p0 + threadIdx.x % Patches);
#pragma unroll 4
    for (int d = threadIdx.x / Patches; d < count; d += kThreads / Patches)
      put(d, threadIdx.x % Patches, __ldg(source + __ldg(offsets + d0 + d)));
  }

  // totals[i][j] += sum over k < count of term(left[k][row(i)], right[k][column(j)], i, j).
  template <class Term>
  static __device__ __forceinline__ void accumulate(T (&totals)[2][4], int count, Term term) {
    const auto& memory = shared<PairMemory<T>>();
    T sums[2][4] = {};
#pragma unroll 4
    for (int k = 0; k < count; ++k)
#pragma unroll
      for (int n = 0; n < 8; ++n)
        sums[n / 4][n % 4] +=
            term(memory.left[k][row(n / 4)], memory.right[k][column(n % 4)], n / 4, n % 4);
#pragma unroll
    for (int n = 0; n < 8; ++n) totals[n / 4][n % 4] += sums[n / 4][n % 4];
  }

  // Calls body(i, j, squared distance, k / variance) on this thread's share of the tile. Shared
  // memory is free again by then.
  template <class Body>
  __device__ __forceinline__ void for_each(const T* a, Index p0, const T* b, Index q0,
                                           Body body) const {
    auto& memory = shared<PairMemory<T>>();
    T squared[2][4] = {};
    for (Index d0 = 0; d0 < depth; d0 += kPairColumns) {
      const int count = lesser(kPairColumns, depth - d0);
      gather<kPairRows>(a, p0, d0, count,
                        [&](int d, int p, T value) { memory.left[d][p] = value; });
      gather<kPairColumns>(b, q0, d0, count,
                           [&](int d, int q, T value) { memory.right[d][q] = value; });
      __syncthreads();
      accumulate(squared, count,
                 [](T left, T right, int, int) { return (left - right) * (left - right); });
      __syncthreads();
    }
    const T scale = exponent_scale(*lengthscale);
#pragma unroll
    for (int n = 0; n < 8; ++n)
      body(n / 4, n % 4, squared[n / 4][n % 4], exp2(squared[n / 4][n % 4] * scale));
  }

  // pulls[d][p] = (or +=) sum_q slopes[q][p] (b_q - a_p), with the slopes in shared memory.
  __device__ __forceinline__ void pull(const T* a, Index p0, const T* b, Index q0, T* pulls,
                                       Index pitch, bool first) const {
    auto& memory = shared<PairMemory<T>>();
    for (Index d0 = 0; d0 < depth; d0 += kPairColumns) {
      const int count = lesser(kPairColumns, depth - d0);
      gather<kPairColumns>(b, q0, d0, count,
                           [&](int d, int q, T value) { memory.right[q][d] = value; });
      T own[2][4], sums[2][4] = {};
#pragma unroll
      for (int n = 0; n < 8; ++n)
        own[n / 4][n % 4] = patch(a, p0 + row(n / 4))[offsets[d0 + min(column(n % 4), count - 1)]];
      __syncthreads();
      accumulate(sums, lesser(kPairColumns, positions - q0),
                 [&](T slope, T value, int i, int j) { return slope * (value - own[i][j]); });
      __syncthreads();
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const Index p = p0 + row(n / 4);
        if (p >= positions || column(n % 4) >= count) continue;
        T& target = pulls[(d0 + column(n % 4)) * pitch + p];
        target = (first ? 0 : target) + sums[n / 4][n % 4];
      }
    }
  }
};

template <class T>
PairTile<T> pair_tile(const Call<T>& call) {
  const Shape& s = call.shape;
  Index* origins = call.workspace->template take<Index>(s.positions());
  Index* offsets = call.workspace->template take<Index>(s.depth());
  index_patches(call.stream, s, {0, s.positions()}, origins, offsets);
  return {origins,       offsets,   call.value.w, call.value.lengthscale, call.value.variance,
          s.positions(), s.depth(), s.pixels()};
}

// A block for each pair and tile of rows. Without x2, an image is its own partner, and half of the
// columns will do.
template <class T>
__global__ void __launch_bounds__(kThreads, kPairBlocks)
    pair_sums_kernel(PairTile<T> tile, const T* x, const T* x2, Index partners, Index first_pair,
                     T* warp_sums) {
  const Index pair = first_pair + blockIdx.x / tile.row_tiles();
  const Index p0 = blockIdx.x % tile.row_tiles() * kPairRows;
  const T* a = x + pair / partners * tile.pixels;
  const T* b = x2 ? x2 + pair % partners * tile.pixels : a;
  T total = 0;
  for (Index q0 = x2 ? 0 : p0; q0 < tile.positions; q0 += kPairColumns) {
    T sum = 0;
    tile.for_each(a, p0, b, q0, [&](int i, int j, T, T k) {
      const Index p = p0 + tile.row(i), q = q0 + tile.column(j);
      const T multiplicity = x2 || q < p0 + kPairRows ? 1 : 2;
      sum += multiplicity * tile.weight(p) * tile.weight(q) * k;
    });
    total += sum;
  }
  total = sum_lanes(total * *tile.variance);
  if (threadIdx.x % kWarp == 0)
    warp_sums[(Index(blockIdx.x) * kThreads + threadIdx.x) / kWarp] = total;
}

template <class T>
void pairs_forward(const Call<T>& call) {
  const PairTile<T> tile = pair_tile(call);
  const Index partners = call.value.x2 ? call.shape.m : 1, pairs = call.shape.n * partners;
  const Index warps = tile.row_tiles() * kThreads / kWarp;  // for each pair
  const Index capacity = lesser(pairs, ceil_div(call.chunk_bytes, warps * sizeof(T)));
  T* warp_sums = call.workspace->template take<T>(capacity * warps);
  for (Index first = 0; first < pairs; first += capacity) {
    const Index count = lesser(capacity, pairs - first);
    launch<PairMemory<T>>(call.stream, count * tile.row_tiles(), pair_sums_kernel<T>, tile,
                          call.value.x, call.value.x2, partners, first, warp_sums);
    T* out = call.value.out + first;
    for_each(call.stream, count, [=] __device__(Index pair) {
      double total = 0;
      for (Index warp = 0; warp < warps; ++warp) total += warp_sums[pair * warps + warp];
      out[pair] = total;
    });
  }
}

// One side of the backward pass: a chunk of images a, each against all of its partners b. The
// partners are dealt out to layers, whose results are added afterwards.
template <class T>
struct PairSide {
  const T *a, *b;  // b is null if each image is its own partner; it then stands for both sides
  const T* upstream;
  Index a_step, b_step;  // in `upstream`
  Index partners, layers;
  // By (layer, patch in the chunk): sum_q upstream w_q k, and the same times the squared distance.
  T *sums, *moments;
  T* pulls;  // by (layer, d, patch in the chunk), or null
  Index pitch;
};

template <class T>
__global__ void __launch_bounds__(kThreads, kPairBlocks)
    pair_slopes_kernel(PairTile<T> tile, PairSide<T> side, Index first_image) {
  const Index p0 = blockIdx.x % tile.row_tiles() * kPairRows;
  const Index layer = blockIdx.x / tile.row_tiles() % side.layers;
  const Index local = blockIdx.x / tile.row_tiles() / side.layers, image = first_image + local;
  const T* a = side.a + image * tile.pixels;
  const T factor = (side.b ? 1 : 2) * *tile.variance / (*tile.lengthscale * *tile.lengthscale);
  auto& slopes = shared<PairMemory<T>>().left;
  T sums[2] = {}, moments[2] = {};
  for (Index partner = layer; partner < side.partners; partner += side.layers) {
    const T* b = side.b ? side.b + partner * tile.pixels : a;
    const T upstream = side.upstream[image * side.a_step + partner * side.b_step];
    for (Index q0 = 0; q0 < tile.positions; q0 += kPairColumns) {
      tile.for_each(a, p0, b, q0, [&](int i, int j, T squared, T k) {
        const T term = upstream * tile.weight(q0 + tile.column(j)) * k;
        sums[i] += term;
        moments[i] += term * squared;
        if (side.pulls)
          slopes[tile.column(j)][tile.row(i)] = term * tile.weight(p0 + tile.row(i)) * factor;
      });
      if (side.pulls)
        tile.pull(a, p0, b, q0,
                  side.pulls + layer * tile.depth * side.pitch + local * tile.positions, side.pitch,
                  partner == layer && q0 == 0);
    }
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const T sum = sum_lanes<16>(sums[i]), moment = sum_lanes<16>(moments[i]);
    const Index p = p0 + tile.row(i), at = layer * side.pitch + local * tile.positions + p;
    if (tile.column(0) == 0 && p < tile.positions) side.sums[at] = sum, side.moments[at] = moment;
  }
}

// Adds one side's share to dx, grad.w and, where they are not null, the scalars' gradients.
template <class T>
void add_side(const Call<T>& call, PairTile<T> tile, PairSide<T> side, Index images, T* dx,
              T* d_lengthscale, T* d_variance) {
  constexpr Index kEnoughBlocks = 4 * 132;  // for an H100
  if (!dx && !call.grad.w && !d_lengthscale && !d_variance) return;
  const Index positions = tile.positions;
  const Index image_bytes = positions * (2 + (dx ? tile.depth : 0)) * sizeof(T);
  const Index room = greater(1, call.chunk_bytes / image_bytes), capacity = lesser(images, room);
  side.layers = lesser(lesser(side.partners, room / capacity),
                       ceil_div(kEnoughBlocks, capacity * tile.row_tiles()));
  side.pitch = capacity * positions;
  side.sums = call.workspace->template take<T>(2 * side.layers * side.pitch);
  side.moments = side.sums + side.layers * side.pitch;
  if (dx) side.pulls = call.workspace->template take<T>(side.layers * tile.depth * side.pitch);

  for (Index first = 0; first < images; first += capacity) {
    const Index count = lesser(capacity, images - first), patches = count * positions;
    launch<PairMemory<T>>(call.stream, count * side.layers * tile.row_tiles(),
                          pair_slopes_kernel<T>, tile, side, first);
    if (dx)
      fold(call.stream, call.shape, {first * positions, patches}, side.pulls, side.pitch,
           side.layers, dx);
    add_sums(call.stream, call.grad.w, positions, side.layers * count,
             [=] __device__(Index p, Index t) {
               return (side.b ? 1 : 2) * *tile.variance *
                      side.sums[t / count * side.pitch + t % count * positions + p];
             });
    add_sums(call.stream, d_variance, 1, side.layers * patches, [=] __device__(Index, Index t) {
      return tile.w[t % positions] * side.sums[t / patches * side.pitch + t % patches];
    });
    add_sums(call.stream, d_lengthscale, 1, side.layers * patches, [=] __device__(Index, Index t) {
      const T l = *tile.lengthscale, factor = *tile.variance / (l * l * l);
      return factor * tile.w[t % positions] * side.moments[t / patches * side.pitch + t % patches];
    });
  }
}

template <class T>
void pairs_backward(const Call<T>& call) {
  const Tensors<T>&value = call.value, &grad = call.grad;
  const Index n = call.shape.n, partners = value.x2 ? call.shape.m : 1;
  const PairTile<T> tile = pair_tile(call);
  add_side<T>(call, tile, {value.x, value.x2, grad.out, partners, 1, partners}, n, grad.x,
              grad.lengthscale, grad.variance);
  if (value.x2)
    add_side<T>(call, tile, {value.x2, value.x, grad.out, 1, partners, n}, partners, grad.x2,
                nullptr, nullptr);
}

}  // namespace dcgp::cuda
