// A hidden layer: the tile kernels' moments, pooled, drawn and normalised as layer.h describes.
//
// The kernels here give each channel up to kThreads blocks, which take equal shares of its values.
// So the next launch can add up a channel's partial statistics with one thread for each.
#pragma once

#include "../layer.h"
#include "gradients.cuh"

namespace dcgp::cuda {

// What the backward pass reads.
template <class Policy>
struct Layer {
  using T = typename Policy::Real;
  Operands<Policy> operands;
  T* var;            // (N, R, Ho, Wo)
  T* scales;         // (R), of the normalising
  int32_t* winners;  // for each value of `out`, its cell; null if a block is one cell

  Layer(Arena& arena, const Shape& s, bool saved)
      : operands(arena, s, saved, s.r, true),
        var(arena.take<T>(s.r * s.patches())),
        scales(arena.take<T>(s.r)),
        winners(arena.take<int32_t>(
            saved && s.max_h * s.max_w > 1 ? s.draws * s.n * s.r * Pooling(s).blocks() : 0)) {}
};

template <class Policy>
Index layer_saved(const Shape& s) {
  return layout_size<Layer<Policy>>(s);
}

// How the blocks of a launch share `count` values of each channel.
struct Partition {
  Index count, length;
  int parts;

  explicit Partition(Index count)
      : count(count),
        length(round_up(ceil_div(count, kThreads), kThreads)),
        parts(ceil_div(count, length)) {}

  __device__ __forceinline__ int channel(unsigned block) const { return block / parts; }
  __device__ __forceinline__ Index size(int part) const {
    return lesser(length, count - part * length);
  }
  __device__ __forceinline__ Index first(unsigned block) const {
    return block % parts * length + threadIdx.x;
  }
  __device__ __forceinline__ Index end(unsigned block) const {
    return lesser(count, (block % parts + 1) * length);
  }

  // The sum of term(i) over a block's share, in all of its threads.
  template <class Term>
  __device__ __forceinline__ auto sum(Index block, Term term) const {
    return sum_threads(sum_series(first(block), end(block), kThreads, term));
  }
  // The mean over a channel, given the sum of each part.
  template <class T, class Part>
  __device__ __forceinline__ T mean(Part part) const {
    return sum_threads(int(threadIdx.x) < parts ? T(part(threadIdx.x)) : T(0)) / T(count);
  }
};

// A layer's cells and their noise. Places within one plane fit 32 bits.
template <class T>
struct Cells {
  Index n, outputs, draws, noise_run;  // `noise_run` consecutive images share their noise
  int out_h, out_w, pool_h, pool_w, max_h, max_w, cells_h, cells_w, blocks_w, cells, blocks;
  const T *noise, *key;

  explicit Cells(const Call<T>& call) : noise(call.value.noise), key(call.value.key) {
    const Shape& s = call.shape;
    const Pooling pooling(s);
    if (s.positions() >> 30) throw std::length_error("a layer takes up to 2^30 patches an image");
    n = s.n, outputs = s.r, draws = s.draws, noise_run = noise ? s.draws * s.n / s.noises : 1;
    out_h = s.out_h(), out_w = s.out_w();
    pool_h = lesser(s.pool_h, out_h), pool_w = lesser(s.pool_w, out_w);
    cells_h = pooling.cells_h, cells_w = pooling.cells_w, blocks_w = pooling.blocks_w;
    max_h = lesser(s.max_h, cells_h), max_w = lesser(s.max_w, cells_w);
    cells = pooling.cells(), blocks = pooling.blocks();
  }

  // Calls body(index) for each patch of a cell, in an array of shape (N, R, Ho, Wo).
  template <class Body>
  __device__ __forceinline__ void for_patches(Index image, int r, int y, int x, Body body) const {
    const Index plane = (image * outputs + r) * out_h * out_w;
#pragma unroll 1
    for (int row = y * pool_h; row < min(out_h, (y + 1) * pool_h); ++row)
#pragma unroll 1
      for (int column = x * pool_w; column < min(out_w, (x + 1) * pool_w); ++column)
        body(plane + row * out_w + column);
  }
  __device__ __forceinline__ T inverse_area(int y, int x) const {
    return 1 / T(min(pool_h, out_h - y * pool_h) * min(pool_w, out_w - x * pool_w));
  }
  __device__ __forceinline__ T average(const T* moment, Index image, int r, int y, int x) const {
    T sum = 0;
    for_patches(image, r, y, x, [&](Index at) { sum += moment[at]; });
    return sum * inverse_area(y, x);
  }
  // Patches are drawn independently.
  __device__ __forceinline__ T variance(const T* var, Index image, int r, int y, int x) const {
    return average(var, image, r, y, x) * inverse_area(y, x);
  }
  __device__ __forceinline__ T deviation(const T* var, Index image, int r, int y, int x) const {
    return root(variance(var, image, r, y, x) + T(kDrawFloor));
  }

  // `drawn` counts the images of `out`.
  __device__ __forceinline__ T normal(Index drawn, int r, int cell) const {
    if (noise) return noise[(drawn / noise_run * outputs + r) * cells + cell];
    const Index number = cell * outputs + r;
    const Normals<T> pair = Noise<T>(key)(number / 2, drawn);
    return number % 2 ? pair.second : pair.first;
  }

  // Where the i-th value of a channel lies in `out`.
  __device__ __forceinline__ Index in_out(int r, Index i) const {
    return i + (i / blocks * (outputs - 1) + r) * blocks;
  }
};

template <class T>
void draw_cells(const Call<T>& call, const T* mean, const T* var, T* scales, int32_t* winners) {
  const Cells<T> c(call);
  const Partition partition(c.draws * c.n * c.blocks);
  const Index count = c.outputs * partition.parts;
  const T *running_mean = call.value.running_mean, *running_var = call.value.running_var;
  T *out = call.value.out, *level = call.value.level, *statistics = call.value.statistics;
  // Each part's sum, and the sum of squares about its own mean.
  T* partials = call.shape.by_batch ? call.workspace->template take<T>(2 * count) : nullptr;

  const auto draw = [=] __device__(Index block) {
    const int r = partition.channel(block);
    const bool by_running = running_var && !partials;
    const T centre = by_running ? running_mean[r] : 0;
    const T scale = by_running ? normalising_scale(running_var[r]) : 1;
    if (partition.first(block) == 0) scales[r] = scale;
    T sum = 0;
#pragma unroll 1
    for (Index i = partition.first(block); i < partition.end(block); i += kThreads) {
      const Index drawn = i / c.blocks, image = drawn % c.n;
      const int at = i - drawn * c.blocks;
      const int top = at / c.blocks_w * c.max_h, left = at % c.blocks_w * c.max_w;
      T best = 0;
      int winner = -1;
#pragma unroll 1
      for (int y = top; y < min(c.cells_h, top + c.max_h); ++y) {
#pragma unroll 1
        for (int x = left; x < min(c.cells_w, left + c.max_w); ++x) {
          const int cell = y * c.cells_w + x;
          const T value = c.average(mean, image, r, y, x) +
                          c.deviation(var, image, r, y, x) * c.normal(drawn, r, cell);
          if (winner < 0 || beats(value, best)) best = value, winner = cell;
        }
      }
      const Index to = (drawn * c.outputs + r) * c.blocks + at;
      out[to] = (best - centre) * scale;
      if (winners) winners[to] = winner;
      sum += best;
    }
    if (!partials) return;
    sum = sum_threads(sum);
    const T own_mean = sum / T(partition.size(block % partition.parts));
    const T squares = partition.sum(block, [&](Index i) {
      const T difference = out[c.in_out(r, i)] - own_mean;
      return difference * difference;
    });
    if (threadIdx.x == 0) partials[2 * block] = sum, partials[2 * block + 1] = squares;
  };
  run_jobs(call.stream, blocks(count, draw),
           sums(
               level ? c.n * c.cells : 0, c.outputs,
               [=] __device__(Index at, Index r) {
                 const int cell = at % c.cells;
                 return c.variance(var, at / c.cells, r, cell / c.cells_w, cell % c.cells_w);
               },
               [=] __device__(Index at, T sum) { level[at] = sum / T(c.outputs); }));

  const auto normalise = [=] __device__(Index block) {
    const int r = partition.channel(block);
    const T* parts = partials + 2 * Index(r) * partition.parts;
    const T centre = partition.template mean<T>([&](int part) { return parts[2 * part]; });
    const T variance = partition.template mean<T>([&](int part) {
      const T size = partition.size(part), shift = parts[2 * part] / size - centre;
      return parts[2 * part + 1] + size * shift * shift;
    });
    const T scale = normalising_scale(variance);
    if (partition.first(block) == 0) {
      scales[r] = scale;
      statistics[r] = centre;
      statistics[c.outputs + r] = variance * (T(partition.count) / T(partition.count - 1));
    }
    for (Index i = partition.first(block); i < partition.end(block); i += kThreads) {
      T& value = out[c.in_out(r, i)];
      value = (value - centre) * scale;
    }
  };
  run_jobs(call.stream, blocks(partials ? count : 0, normalise));
}

// A thread takes a cell, and adds up the draws that it won, in order.
template <class T>
void through_draws(const Call<T>& call, const T* var, const T* scales, const int32_t* winners,
                   T* dmean, T* dvar) {
  const Cells<T> c(call);
  const Partition values(c.draws * c.n * c.blocks), cells(c.n * c.cells);
  const Index count = call.shape.by_batch ? c.outputs * values.parts : 0;
  const T *out = call.value.out, *dout = call.grad.out;
  // Each part's sums of dy and of dy * y.
  T* partials = count ? call.workspace->template take<T>(2 * count) : nullptr;

  const auto sum_slopes = [=] __device__(Index block) {
    const int r = values.channel(block);
    const T plain = values.sum(block, [&](Index i) { return dout[c.in_out(r, i)]; });
    const T weighted =
        values.sum(block, [&](Index i) { return dout[c.in_out(r, i)] * out[c.in_out(r, i)]; });
    if (threadIdx.x == 0) partials[2 * block] = plain, partials[2 * block + 1] = weighted;
  };
  run_jobs(call.stream, blocks(count, sum_slopes));

  const auto spread = [=] __device__(Index block) {
    const int r = cells.channel(block);
    T mean_dy = 0, mean_dy_y = 0;
    if (partials) {
      const T* parts = partials + 2 * Index(r) * values.parts;
      mean_dy = values.template mean<T>([&](int part) { return parts[2 * part]; });
      mean_dy_y = values.template mean<T>([&](int part) { return parts[2 * part + 1]; });
    }
#pragma unroll 1
    for (Index i = cells.first(block); i < cells.end(block); i += kThreads) {
      const Index image = i / c.cells;
      const int cell = i - image * c.cells, y = cell / c.cells_w, x = cell % c.cells_w;
      const int own_block = y / c.max_h * c.blocks_w + x / c.max_w;
      T by_mean = 0, by_deviation = 0;
#pragma unroll 1
      for (Index drawn = image; drawn < c.draws * c.n; drawn += c.n) {
        const Index at = (drawn * c.outputs + r) * c.blocks + own_block;
        if (winners && winners[at] != cell) continue;
        const T slope =
            before_normalising(dout[at], partials ? out[at] : 0, mean_dy, mean_dy_y, scales[r]);
        by_mean += slope;
        by_deviation += slope * c.normal(drawn, r, cell);
      }
      const T inverse_area = c.inverse_area(y, x);
      const T by_var =
          by_deviation * inverse_area * inverse_area / (2 * c.deviation(var, image, r, y, x));
      c.for_patches(image, r, y, x,
                    [&](Index at) { dmean[at] = by_mean * inverse_area, dvar[at] = by_var; });
    }
  };
  run_jobs(call.stream, blocks(c.outputs * cells.parts, spread));
}

template <class Policy, class T>
void layer_forward(const Call<T>& call) {
  const auto layer = place_layout<Layer<Policy>>(call);
  T* mean = call.workspace->template take<T>(call.shape.r * call.shape.patches());
  forward_pass(call, layer.operands, {{}, nullptr, mean, layer.var});
  draw_cells<T>(call, mean, layer.var, layer.scales, layer.winners);
}

template <class Policy, class T>
void layer_backward(const Call<T>& call) {
  const auto layer = place_layout<Layer<Policy>>(call);
  const Index size = call.shape.r * call.shape.patches();
  T *dmean = call.workspace->template take<T>(2 * size), *dvar = dmean + size;
  through_draws<T>(call, layer.var, layer.scales, layer.winners, dmean, dvar);
  backward_pass(call, layer.operands, {nullptr, nullptr, dmean, dvar, layer.var});
}

}  // namespace dcgp::cuda
