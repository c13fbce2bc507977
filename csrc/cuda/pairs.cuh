// patch_rbf_diag and patch_rbf_gram: sum_pq w_p w_q k(a_p, b_q) for pairs of images (a, b).
//
// A block owns 16 patches of a, which gives a batch of 32 small images enough blocks, and walks
// over b's patches 64 at a time. Both are gathered into shared memory, and each thread keeps 2 x 4
// squared distances in registers. They are sums of squared differences, because pairs of images
// have no common centre. For the pixels' gradient the same threads then multiply the tile of
// slopes, which never leaves shared memory, against b's patches.
#pragma once

#include "few_pairs.cuh"

namespace dcgp::cuda {

constexpr int kPairRows = 16, kPairColumns = 64;
// Resident on a multiprocessor. Left to choose, the compiler spills registers to fit more.
constexpr int kPairBlocks = 4;

template <class T>
struct alignas(16) PairMemory {
  static constexpr int kPitch = kPairColumns + 4;
  union {
    T left[kPairColumns][kPairRows];  // a's patches by (d, p)
    T slopes[kPairRows][kPitch];      // by (p, q)
  };
  T right[kPairColumns][kPitch];  // b's patches by (d, q), or by (q, d)
};

template <class T>
struct PairTile : PairOperands<T> {
  using PairOperands<T>::w, PairOperands<T>::lengthscale;
  using PairOperands<T>::positions, PairOperands<T>::depth;
  Index *origins, *offsets;

  // It fills the two tables, in a launch.
  explicit PairTile(const Call<T>& call)
      : PairOperands<T>(call),
        origins(call.workspace->template take<Index>(positions + depth)),
        offsets(origins + positions) {
    run_jobs(call, IndexPatches(call.shape, origins, positions, offsets, depth).job());
  }

  DCGP_INLINE Index row_tiles() const { return ceil_div(positions, kPairRows); }
  static __device__ __forceinline__ int row(int i) { return threadIdx.x / 16 * 2 + i; }
  static __device__ __forceinline__ int column(int j) { return threadIdx.x % 16 * 4 + j; }

  // Patches past the last one repeat it, with a weight of zero.
  __device__ __forceinline__ T weight(Index p) const { return p < positions ? w[p] : 0; }
  __device__ __forceinline__ const T* patch(const T* image, Index p) const {
    return image + __ldg(origins + lesser(p, positions - 1));
  }

  // Calls put(d, p, value) for `count` values, from d0, of Patches patches from p0. Neighbouring
  // lanes take Run patches, and then the next d.
  template <int Patches, int Run, class Put>
  __device__ __forceinline__ void gather(const T* image, Index p0, Index d0, int count,
                                         Put put) const {
#pragma unroll 1
    for (int p = threadIdx.x % Run; p < Patches; p += Run) {
      const T* source = patch(image, p0 + p);
#pragma unroll 4
      for (int d = threadIdx.x / Run; d < count; d += kThreads / Run)
        put(d, p, __ldg(source + __ldg(offsets + d0 + d)));
    }
  }

  // totals[i][j] += sum over k < count of term(k, right[k][column(j)], i, j).
  template <class Term>
  static __device__ __forceinline__ void accumulate(T (&totals)[2][4], int count, Term term) {
    const auto& right = shared<PairMemory<T>>().right;
    T sums[2][4] = {};
#pragma unroll 4
    for (int k = 0; k < count; ++k) {
      const Vector<T, 4> values = reinterpret_cast<const Vector<T, 4>&>(right[k][column(0)]);
#pragma unroll
      for (int n = 0; n < 8; ++n) sums[n / 4][n % 4] += term(k, values[n % 4], n / 4, n % 4);
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) totals[n / 4][n % 4] += sums[n / 4][n % 4];
  }

  // Calls body(i, j, squared distance, correlation) on this thread's part of the tile. Shared
  // memory is free again by then.
  template <class Body>
  __device__ __forceinline__ void for_each(const T* a, Index p0, const T* b, Index q0,
                                           Body body) const {
    auto& memory = shared<PairMemory<T>>();
    T squared[2][4] = {};
    for (Index d0 = 0; d0 < depth; d0 += kPairColumns) {
      const int count = lesser(kPairColumns, depth - d0);
      gather<kPairRows, kPairRows>(a, p0, d0, count,
                                   [&](int d, int p, T value) { memory.left[d][p] = value; });
      gather<kPairColumns, kPairColumns>(
          b, q0, d0, count, [&](int d, int q, T value) { memory.right[d][q] = value; });
      __syncthreads();
      accumulate(squared, count, [&](int d, T value, int i, int) {
        const T difference = memory.left[d][row(i)] - value;
        return difference * difference;
      });
      __syncthreads();
    }
    with_covariance(this->kernel, [&](auto functor) {
      const T scale = distance_scale(functor, *lengthscale);
#pragma unroll
      for (int n = 0; n < 8; ++n)
        body(n / 4, n % 4, squared[n / 4][n % 4], functor(squared[n / 4][n % 4] * scale));
    });
  }

  // pulls[d][p] = (or +=) sum_q slopes[p][q] (b_q - a_p), with the slopes in shared memory.
  __device__ __forceinline__ void pull(const T* a, Index p0, const T* b, Index q0, T* pulls,
                                       Index pitch, bool first) const {
    auto& memory = shared<PairMemory<T>>();
    for (Index d0 = 0; d0 < depth; d0 += kPairColumns) {
      const int count = lesser(kPairColumns, depth - d0);
      gather<kPairColumns, 8>(b, q0, d0, count,
                              [&](int d, int q, T value) { memory.right[q][d] = value; });
      T own[2][4], sums[2][4] = {};
#pragma unroll
      for (int n = 0; n < 8; ++n)
        own[n / 4][n % 4] = patch(a, p0 + row(n / 4))[offsets[d0 + min(column(n % 4), count - 1)]];
      __syncthreads();
      accumulate(sums, lesser(kPairColumns, positions - q0), [&](int q, T value, int i, int j) {
        return memory.slopes[row(i)][q] * (value - own[i][j]);
      });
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
    tile.for_each(a, p0, b, q0, [&](int i, int j, T, Correlation<T> correlation) {
      const Index p = p0 + tile.row(i), q = q0 + tile.column(j);
      const T multiplicity = x2 || q < p0 + kPairRows ? 1 : 2;
      sum += multiplicity * tile.weight(p) * tile.weight(q) * correlation.value;
    });
    total += sum;
  }
  total = sum_lanes(total * *tile.variance);
  if (threadIdx.x % kWarp == 0)
    warp_sums[(Index(blockIdx.x) * kThreads + threadIdx.x) / kWarp] = total;
}

template <class T>
void pairs_forward(const Call<T>& call) {
  if (has_few_pairs(call))
    return with_covariance(call.shape.kernel,
                           [&](auto functor) { few_pairs_forward(functor, call); });
  const PairTile<T> tile(call);
  const Index partners = call.value.x2 ? call.shape.m : 1, pairs = call.shape.n * partners;
  const Index warps = tile.row_tiles() * kThreads / kWarp;  // for each pair
  const Index capacity = lesser(pairs, ceil_div(call.chunk_bytes, warps * sizeof(T)));
  T* warp_sums = call.workspace->template take<T>(capacity * warps);
  for (Index first = 0; first < pairs; first += capacity) {
    const Index count = lesser(capacity, pairs - first);
    launch<PairMemory<T>>(call.stream, count * tile.row_tiles(), pair_sums_kernel<T>, tile,
                          call.value.x, call.value.x2, partners, first, warp_sums);
    T* out = call.value.out + first;
    run_jobs(call,
             sums(
                 count, warps,
                 [=] __device__(Index pair, Index warp) { return warp_sums[pair * warps + warp]; },
                 [=] __device__(Index pair, T sum) { out[pair] = sum; }));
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
  T* sums;     // by (layer, patch in the chunk): sum_q upstream w_q k
  T* scalars;  // by block: the two sums that `scalar_gradient` takes
  T* pulls;    // by (layer, d, patch in the chunk), or null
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
  auto& slopes = shared<PairMemory<T>>().slopes;
  T sums[2] = {}, moments[2] = {};
  for (Index partner = layer; partner < side.partners; partner += side.layers) {
    const T* b = side.b ? side.b + partner * tile.pixels : a;
    const T upstream = side.upstream[image * side.a_step + partner * side.b_step];
    for (Index q0 = 0; q0 < tile.positions; q0 += kPairColumns) {
      Vector<T, 4> own[2];
      tile.for_each(a, p0, b, q0, [&](int i, int j, T squared, Correlation<T> correlation) {
        const T weight = upstream * tile.weight(q0 + tile.column(j));
        const T term = weight * correlation.slope;
        sums[i] += weight * correlation.value;
        moments[i] += term * squared;
        own[i].values[j] = term * tile.weight(p0 + tile.row(i)) * factor;
      });
      if (!side.pulls) continue;
#pragma unroll
      for (int i = 0; i < 2; ++i)
        reinterpret_cast<Vector<T, 4>&>(slopes[tile.row(i)][tile.column(0)]) = own[i];
      tile.pull(a, p0, b, q0, side.pulls + layer * tile.depth * side.pitch + local * tile.positions,
                side.pitch, partner == layer && q0 == 0);
    }
  }
  T moment = 0, total = 0;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Index p = p0 + tile.row(i), at = layer * side.pitch + local * tile.positions + p;
    moment += tile.weight(p) * moments[i], total += tile.weight(p) * sums[i];
    const T sum = sum_lanes<16>(sums[i]);
    if (tile.column(0) == 0 && p < tile.positions) side.sums[at] = sum;
  }
  moment = sum_threads(moment), total = sum_threads(total);
  T* scalars = side.scalars + 2 * Index(blockIdx.x);
  if (threadIdx.x == 0) scalars[0] = moment, scalars[1] = total;
}

// One side's part of dx, grad.w and, where they are not null, the scalars' gradients. The second
// side adds to grad.w.
template <class T>
void pair_side(const Call<T>& call, PairTile<T> tile, PairSide<T> side, Index images, T* dx,
               T* d_lengthscale, T* d_variance, bool second) {
  constexpr Index kEnoughPairBlocks = 4 * 132;  // for an H100
  if (!dx && !call.grad.w && !d_lengthscale && !d_variance) return;
  const Index positions = tile.positions;
  const Index image_bytes = positions * (2 + (dx ? tile.depth : 0)) * sizeof(T);
  const Index room = greater(1, call.chunk_bytes / image_bytes), capacity = lesser(images, room);
  side.layers = lesser(lesser(side.partners, room / capacity),
                       ceil_div(kEnoughPairBlocks, capacity * tile.row_tiles()));
  side.pitch = capacity * positions;
  side.sums = call.workspace->template take<T>(side.layers * side.pitch);
  side.scalars = call.workspace->template take<T>(2 * capacity * side.layers * tile.row_tiles());
  if (dx) side.pulls = call.workspace->template take<T>(side.layers * tile.depth * side.pitch);
  T* dw = call.grad.w;

  for (Index first = 0; first < images; first += capacity) {
    const Index count = lesser(capacity, images - first);
    const Index blocks = count * side.layers * tile.row_tiles();
    const bool adds = first > 0;
    launch<PairMemory<T>>(call.stream, blocks, pair_slopes_kernel<T>, tile, side, first);
    run_jobs(
        call,
        sums(
            2, blocks, [=] __device__(Index i, Index block) { return side.scalars[2 * block + i]; },
            [=] __device__(Index i, T sum) {
              if (T* to = i ? d_variance : d_lengthscale)
                *to = (adds ? *to : 0) + tile.scalar_gradient(i, sum);
            }),
        sums(
            dw ? positions : 0, side.layers * count,
            [=] __device__(Index p, Index t) {
              return side.sums[t / count * side.pitch + t % count * positions + p];
            },
            [=] __device__(Index p, T sum) {
              dw[p] = (adds || second ? dw[p] : 0) + (side.b ? 1 : 2) * *tile.variance * sum;
            }),
        fold(call.shape, {first * positions, count * positions}, side.a, dx,
             [=] __device__(int p, int d, T) {
               T total = 0;
#pragma unroll 1
               for (Index layer = 0; layer < side.layers; ++layer)
                 total += side.pulls[(layer * tile.depth + d) * side.pitch + p];
               return total;
             }));
  }
}

template <class T>
void pairs_backward(const Call<T>& call) {
  if (has_few_pairs(call))
    return with_covariance(call.shape.kernel,
                           [&](auto functor) { few_pairs_backward(functor, call); });
  const Tensors<T>&value = call.value, &grad = call.grad;
  const Index n = call.shape.n, partners = value.x2 ? call.shape.m : 1;
  const PairTile<T> tile(call);
  pair_side<T>(call, tile, {value.x, value.x2, grad.out, partners, 1, partners}, n, grad.x,
               grad.lengthscale, grad.variance, false);
  if (value.x2)
    pair_side<T>(call, tile, {value.x2, value.x, grad.out, 1, partners, n}, partners, grad.x2,
                 nullptr, nullptr, true);
}

}  // namespace dcgp::cuda
