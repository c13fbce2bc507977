// From a hidden layer's moments to its results, and back: pooled, drawn and normalised as layer.h
// describes.
//
// A thread takes whole pooling blocks. The kernels here give each channel up to kMaxParts blocks of
// threads, which take equal shares of its values, and the next launch adds up their statistics.
#pragma once

#include "../layer.h"
#include "operands.cuh"

namespace dcgp::cuda {

// What the backward pass reads of the sampling. With `var_slopes`, it needs no noise.
template <class T>
struct Samples {
  T* var;            // (N, R, Ho, Wo)
  T* scales;         // (R), of the normalising
  T* var_slopes;     // for each value of `out`, its draw's slope by its cell's variance
  int32_t* winners;  // and that cell; null if a block is one cell

  Samples(Arena& arena, const Shape& s, bool saved) {
    const Index values = saved ? s.draws * s.n * s.r * Pooling(s).blocks() : 0;
    var = arena.take<T>(s.r * s.patches());
    scales = arena.take<T>(s.r);
    var_slopes = arena.take<T>(values);
    winners = arena.take<int32_t>(s.max_h * s.max_w > 1 ? values : 0);
  }
};

// How the blocks of a launch share `count` values in each of some groups of channels.
struct Partition {
  static constexpr int kMaxParts = 4 * kWarp;
  int count, length;
  Divisor<> parts;
  Index blocks;

  // A block's statistics cost as much as many values, so there are no more blocks than fill a card.
  Partition(Index count, Index groups)
      : count(narrow(count)),
        length(round_up(
            ceil_div(count, lesser(kMaxParts, ceil_div(kEnoughThreads / kThreads, groups))),
            kThreads)),
        parts(ceil_div(count, length)),
        blocks(groups * parts) {}

  __device__ __forceinline__ int group(int block) const { return block / parts; }
  __device__ __forceinline__ int part(int block) const { return block % parts; }
  __device__ __forceinline__ int size(int part) const { return min(length, count - part * length); }
  __device__ __forceinline__ int first(int block) const {
    return part(block) * length + threadIdx.x;
  }
  __device__ __forceinline__ int end(int block) const {
    return min(count, (part(block) + 1) * length);
  }

  // body(i) for this thread's values.
  template <class Body>
  __device__ __forceinline__ void for_each(int block, Body body) const {
#pragma unroll 1
    for (int i = first(block); i < end(block); i += kThreads) body(i);
  }
  // The sums of the two values of term(i) over a block's share, in all of its threads.
  template <class Term>
  __device__ __forceinline__ auto sums(int block, Term term) const {
    auto both = sum_series(first(block), end(block), kThreads, term);
    return decltype(both){sum_threads(both.first), sum_threads(both.second)};
  }
  // The mean over a channel, given the sum of each part. Each warp finds it for itself.
  template <class T, class Part>
  __device__ __forceinline__ T mean(Part part) const {
    T sum = 0;
#pragma unroll 1
    for (int i = threadIdx.x % kWarp; i < parts; i += kWarp) sum += part(i);
    return sum_lanes(sum) / T(count);
  }
};

// Two numbers that are summed side by side.
template <class T>
struct alignas(2 * sizeof(T)) Two {
  T first, second;

  __device__ __forceinline__ Two operator+(Two other) const {
    return {first + other.first, second + other.second};
  }
  __device__ __forceinline__ Two operator-(Two other) const {
    return {first - other.first, second - other.second};
  }
};

// A layer's cells and their noise. Places within one channel of the batch fit 32 bits.
template <class T>
struct Cells {
  int outputs, images;  // of `out`
  int out_h, out_w, pool_h, pool_w, max_h, max_w, cells_h;
  Divisor<> n, cells_w, cells, blocks_w, blocks;
  Divisor<> noise_run;  // so many consecutive images share their noise
  const T *noise, *key;

  explicit Cells(const Call<T>& call) : Cells(call.shape, Pooling(call.shape), call.value) {}
  Cells(const Shape& s, const Pooling& pooling, const Tensors<T>& value)
      : outputs(s.r),
        images(narrow(s.draws * s.n)),
        out_h(s.out_h()),
        out_w(s.out_w()),
        pool_h(lesser(s.pool_h, out_h)),
        pool_w(lesser(s.pool_w, out_w)),
        max_h(lesser(s.max_h, pooling.cells_h)),
        max_w(lesser(s.max_w, pooling.cells_w)),
        cells_h(pooling.cells_h),
        n(s.n),
        cells_w(pooling.cells_w),
        cells(pooling.cells()),
        blocks_w(pooling.blocks_w),
        blocks(pooling.blocks()),
        noise_run(value.noise ? images / s.noises : 1),
        noise(value.noise),
        key(value.key) {
    narrow(s.patches());  // refuses too many
  }

  // Calls body(y, x) for each cell of an image's pooling block.
  template <class Body>
  __device__ __forceinline__ void for_cells(int block, Body body) const {
    const int top = block / blocks_w * max_h, left = block % blocks_w * max_w;
    const int bottom = min(cells_h, top + max_h), right = min(int(cells_w), left + max_w);
#pragma unroll 1
    for (int y = top; y < bottom; ++y)
#pragma unroll 1
      for (int x = left; x < right; ++x) body(y, x);
  }

  // Where a channel of an image starts, in an array of shape (N, R, Ho, Wo).
  __device__ __forceinline__ Index plane(int image, int r) const {
    return (Index(image) * outputs + r) * (out_h * out_w);
  }
  // Where the i-th value of a channel lies in `out`.
  __device__ __forceinline__ Index in_out(int r, int i) const {
    return (Index(i / blocks) * outputs + r) * blocks + i % blocks;
  }

  __device__ __forceinline__ bool averages() const { return pool_h * pool_w > 1; }
  // Calls body(place in the plane) for each patch of a cell.
  template <class Body>
  __device__ __forceinline__ void for_patches(int y, int x, Body body) const {
#pragma unroll 1
    for (int row = y * pool_h; row < min(out_h, (y + 1) * pool_h); ++row)
#pragma unroll 1
      for (int column = x * pool_w; column < min(out_w, (x + 1) * pool_w); ++column)
        body(row * out_w + column);
  }
  __device__ __forceinline__ T inverse_area(int y, int x) const {
    return 1 / T(min(pool_h, out_h - y * pool_h) * min(pool_w, out_w - x * pool_w));
  }

  // A cell's mean and variance, from the planes of its patches'. Patches are drawn independently.
  __device__ __forceinline__ Two<T> moments(const T* mean, const T* var, int y, int x) const {
    if (!averages()) return {mean[y * out_w + x], var[y * out_w + x]};
    Two<T> sum{};
    for_patches(y, x, [&](int at) { sum = sum + Two<T>{mean[at], var[at]}; });
    const T share = inverse_area(y, x);
    return {sum.first * share, sum.second * share * share};
  }
  // The way back, for their gradients.
  __device__ __forceinline__ void spread(Two<T> slopes, T* dmean, T* dvar, int y, int x) const {
    auto write = [&](int at) { dmean[at] = slopes.first, dvar[at] = slopes.second; };
    if (!averages()) return write(y * out_w + x);
    const T share = inverse_area(y, x);
    slopes = {slopes.first * share, slopes.second * share * share};
    for_patches(y, x, write);
  }

  // For a cell in the channels r and `next`, where r is even. `drawn` counts the images of `out`.
  __device__ __forceinline__ Normals<T> normals(const Noise<T>& source, int drawn, int r, int next,
                                                int cell) const {
    if (noise) {
      const T* own = noise + Index(drawn / noise_run) * outputs * cells + cell;
      return {own[Index(r) * cells], own[Index(next) * cells]};
    }
    const Index number = Index(cell) * outputs + r;
    const Normals<T> pair = source(number >> 1, drawn);
    // With an odd R, the channels of every other cell lie across two pairs.
    return number & 1 ? Normals<T>{pair.second, source((number >> 1) + 1, drawn).first} : pair;
  }
};

// The largest draw of a pooling block so far.
template <class T>
struct Winner {
  int cell = -1;
  T value = 0, normal = 0, deviation = 0;

  __device__ __forceinline__ void consider(int other, Two<T> moments, T its_normal) {
    const T its_deviation = root(moments.second + T(kDrawFloor));
    const T its_value = moments.first + its_deviation * its_normal;
    if (cell < 0 || beats(its_value, value)) *this = {other, its_value, its_normal, its_deviation};
  }
};

// A thread takes two channels, as the noise comes in pairs. A last odd channel is drawn twice.
// `partials` gets each part's sum, and its sum of squares about its own mean.
template <class T>
void draw_cells(const Call<T>& call, const Cells<T>& c, const Partition& values, const T* mean,
                const Samples<T>& kept, Two<T>* partials) {
  const T* running_mean = call.value.running_mean;
  const T* running_var = partials ? nullptr : call.value.running_var;
  T *out = call.value.out, *level = call.value.level;

  const auto draw = [=] __device__(int block) {
    const int r = 2 * values.group(block), channels[] = {r, min(r + 1, c.outputs - 1)};
    const int distinct = channels[1] - r + 1;
    const Noise<T> source = c.key ? Noise<T>(c.key) : Noise<T>();
    T centres[2], scales[2], totals[2] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      centres[h] = running_var ? running_mean[channels[h]] : 0;
      scales[h] = running_var ? normalising_scale(running_var[channels[h]]) : 1;
      if (values.first(block) == 0) kept.scales[channels[h]] = scales[h];
    }
    values.for_each(block, [&](int i) {
      const int drawn = i / c.blocks;
      const Index planes[] = {c.plane(drawn % c.n, r), c.plane(drawn % c.n, channels[1])};
      Winner<T> winners[2];
      c.for_cells(i % c.blocks, [&](int y, int x) {
        const int cell = y * c.cells_w + x;
        // These come first, so that making the noise hides the wait for them.
        const Two<T> first = c.moments(mean + planes[0], kept.var + planes[0], y, x);
        const Two<T> second = c.moments(mean + planes[1], kept.var + planes[1], y, x);
        const Normals<T> normals = c.normals(source, drawn, r, channels[1], cell);
        winners[0].consider(cell, first, normals.first);
        winners[1].consider(cell, second, normals.second);
      });
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if (h >= distinct) continue;
        const Index at = c.in_out(r, i) + h * c.blocks;
        out[at] = (winners[h].value - centres[h]) * scales[h];
        if (kept.var_slopes) kept.var_slopes[at] = winners[h].normal / (2 * winners[h].deviation);
        if (kept.winners) kept.winners[at] = winners[h].cell;
        totals[h] += winners[h].value;
      }
    });
    if (!partials) return;
    const int part = values.part(block);
    const Two<T> total{sum_threads(totals[0]), sum_threads(totals[1])};
    const Two<T> own_mean{total.first / values.size(part), total.second / values.size(part)};
    const Two<T> squares = values.sums(block, [&](int i) {
      const T* first = out + c.in_out(r, i);
      const Two<T> gap = Two<T>{first[0], first[(distinct - 1) * c.blocks]} - own_mean;
      return Two<T>{gap.first * gap.first, gap.second * gap.second};
    });
    if (int(threadIdx.x) < distinct)
      partials[Index(r + threadIdx.x) * values.parts + part] =
          threadIdx.x ? Two<T>{total.second, squares.second} : Two<T>{total.first, squares.first};
  };
  run_jobs(call, blocks(values.blocks, draw),
           sums(
               level ? c.n * c.cells : 0, c.outputs,
               [=] __device__(int at, int r) {
                 const Index plane = c.plane(at / c.cells, r);
                 const int cell = at % c.cells, y = cell / c.cells_w, x = cell % c.cells_w;
                 return c.moments(mean + plane, kept.var + plane, y, x).second;
               },
               [=] __device__(Index at, T sum) { level[at] = sum / T(c.outputs); }));
}

// By the batch's own statistics, from the `partials` that the parts of `drawn` left.
template <class T>
void normalise(const Call<T>& call, const Cells<T>& c, const Partition& drawn,
               const Two<T>* partials, T* scales) {
  const Partition values(drawn.count, c.outputs);
  T *out = call.value.out, *statistics = call.value.statistics;
  const auto rescale = [=] __device__(int block) {
    const int r = values.group(block);
    const Two<T>* parts = partials + Index(r) * drawn.parts;
    const T centre = drawn.template mean<T>([&](int part) { return parts[part].first; });
    const T variance = drawn.template mean<T>([&](int part) {
      const T size = drawn.size(part), shift = parts[part].first / size - centre;
      return parts[part].second + size * shift * shift;
    });
    const T scale = normalising_scale(variance);
    if (values.first(block) == 0) {
      scales[r] = scale;
      statistics[r] = centre;
      statistics[c.outputs + r] = variance * (T(values.count) / T(values.count - 1));
    }
    values.for_each(block, [&](int i) {
      T& value = out[c.in_out(r, i)];
      value = (value - centre) * scale;
    });
  };
  run_jobs(call, blocks(values.blocks, rescale));
}

template <class T>
void sample(const Call<T>& call, const T* mean, const Samples<T>& kept) {
  const Cells<T> c(call);
  const Partition values(Index(c.images) * c.blocks, ceil_div(c.outputs, 2));
  const Index parts = call.shape.by_batch ? Index(c.outputs) * values.parts : 0;
  Two<T>* partials = parts ? call.workspace->template take<Two<T>>(parts) : nullptr;
  draw_cells(call, c, values, mean, kept, partials);
  if (partials) normalise(call, c, values, partials, kept.scales);
}

// Each cell adds up the draws that it won, in order.
template <class T>
void through_samples(const Call<T>& call, const Samples<T>& kept, T* dmean, T* dvar) {
  const Cells<T> c(call);
  const Partition values(Index(c.images) * c.blocks, c.outputs);
  const Partition of_one_draw(c.n * c.blocks, c.outputs);
  const Index count = call.shape.by_batch ? values.blocks : 0;
  const T *out = call.value.out, *dout = call.grad.out;
  // Each part's sums of dy and of dy * y.
  Two<T>* partials = count ? call.workspace->template take<Two<T>>(count) : nullptr;

  const auto sum_slopes = [=] __device__(int block) {
    const Two<T> total = values.sums(block, [&](int i) {
      const Index at = c.in_out(values.group(block), i);
      return Two<T>{dout[at], dout[at] * out[at]};
    });
    if (threadIdx.x == 0) partials[block] = total;
  };
  run_jobs(call, blocks(count, sum_slopes));

  const Index draw_size = Index(c.n) * c.outputs * c.blocks, size = call.shape.draws * draw_size;
  const auto spread = [=] __device__(int block) {
    const int r = of_one_draw.group(block);
    const T scale = kept.scales[r];
    T mean_dy = 0, mean_dy_y = 0;
    if (partials) {
      const Two<T>* parts = partials + Index(r) * values.parts;
      mean_dy = values.template mean<T>([&](int part) { return parts[part].first; });
      mean_dy_y = values.template mean<T>([&](int part) { return parts[part].second; });
    }
    // The cell that won a value of `out`, and the gradients of its mean and variance.
    auto winner = [&](Index at) { return kept.winners ? kept.winners[at] : -1; };
    auto slopes = [&](Index at) {
      const T slope =
          before_normalising(dout[at], partials ? out[at] : 0, mean_dy, mean_dy_y, scale);
      return Two<T>{slope, slope * kept.var_slopes[at]};
    };
    of_one_draw.for_each(block, [&](int i) {
      const Index first = c.in_out(r, i), plane = c.plane(i / c.blocks, r);
      // Mostly there is one draw, so the first is read once for all cells.
      const int first_winner = winner(first);
      const Two<T> first_slopes = slopes(first);
      c.for_cells(i % c.blocks, [&](int y, int x) {
        auto is_own = [&](int cell) { return cell < 0 || cell == y * c.cells_w + x; };
        Two<T> total = is_own(first_winner) ? first_slopes : Two<T>{};
#pragma unroll 1
        for (Index at = first + draw_size; at < size; at += draw_size)
          if (is_own(winner(at))) total = total + slopes(at);
        c.spread(total, dmean + plane, dvar + plane, y, x);
      });
    });
  };
  run_jobs(call, blocks(of_one_draw.blocks, spread));
}

}  // namespace dcgp::cuda
