// A call's operands as the tile kernels read them: padded, centred and packed once. They lie
// in `saved` if there is one, so that the backward pass finds them ready.
#pragma once

#include "patches.cuh"
#include "product.cuh"

namespace dcgp::cuda {

constexpr int kWidestTile = 64;  // patches

// Deals out consecutive arrays. Without memory, it only counts their bytes.
struct Arena {
  char* memory = nullptr;
  Index bytes = 0;

  template <class T>
  T* take(Index count) {
    char* start = memory && count ? memory + bytes : nullptr;
    bytes += round_up(count * sizeof(T), 128);
    return reinterpret_cast<T*>(start);
  }
};

// How many reals a Layout needs. It is built from an Arena, a shape, and whether it is saved.
template <class Layout>
Index layout_size(const Shape& s, bool saved = true) {
  Arena counter;
  Layout(counter, s, saved);
  return counter.bytes / sizeof(typename Layout::T);
}

template <class Layout, class T>
Layout place_layout(const Call<T>& call) {
  T* memory = call.value.saved;
  if (!memory) memory = call.workspace->template take<T>(layout_size<Layout>(call.shape, false));
  Arena arena{reinterpret_cast<char*>(memory)};
  return Layout(arena, call.shape, call.value.saved);
}

template <class Policy, class Source>
Packed<Policy> take_packed(Source& source, const Shape& s, int rows, int depth, Form form,
                           bool rounded, Index copies) {
  if (s.fetches < 0 || s.fetches > 2)
    throw std::invalid_argument("fetches must be 1 or 2; found " + std::to_string(s.fetches));
  Packed<Policy> matrix{nullptr, rows, depth, padded(depth), form, rounded, s.fetches != 1};
  if (copies) matrix.data = source.template take<typename Policy::Real>(copies * matrix.size());
  return matrix;
}

// Some matrices of one shape, and their transposes.
template <class Policy>
struct BothWays {
  Packed<Policy> plain, transposed;

  BothWays() = default;
  BothWays(Arena& arena, const Shape& s, int rows, int depth, Index copies, bool lower = false,
           bool rounded = false)
      : plain(take_packed<Policy>(arena, s, rows, depth, lower ? Form::lower : Form::dense, rounded,
                                  copies)),
        transposed(take_packed<Policy>(arena, s, depth, rows, lower ? Form::upper : Form::dense,
                                       rounded, copies)) {}
};

template <class Policy, class Value>
struct Pack {
  BothWays<Policy> to;
  Divisor<Index> columns, rows;  // with the padding
  Value value;

  __device__ __forceinline__ void operator()(Index at) const {
    const Index line = at / columns;
    const int k = at % columns, copy = line / rows, row = line % rows;
    const bool inside = row < to.plain.rows && k < to.plain.end(row, 1);
    const typename Policy::Real entry = inside ? value(copy, row, k) : 0;
    to.plain.number(copy).put(row, k, entry);
    to.transposed.number(copy).put(k, row, entry);
  }
};

// The job that packs value(copy, row, k).
template <class Policy, class Value>
auto pack(const BothWays<Policy>& to, Index copies, Value value) {
  const Divisor<Index> columns(to.plain.pitch), rows(to.transposed.pitch);
  return each(copies * to.plain.pitch * to.transposed.pitch,
              Pack<Policy, Value>{to, columns, rows, value});
}

// The kernel's parameters and S, from either of the forms in which an operator takes them.
template <class T>
struct Parameters {
  const T *given_lengthscale, *given_variance, *diagonal, *lower;
  Index m;
  int kernel;
  bool stored;  // as a layer stores them

  // From a call's values. The same names pick out its gradients.
  static bool are_stored(const Call<T>& call) { return call.value.log_variance; }
  explicit Parameters(const Call<T>& call)
      : m(call.shape.m), kernel(call.shape.kernel), stored(are_stored(call)) {
    const Tensors<T>& v = call.value;
    given_lengthscale = stored ? v.log_lengthscale : v.lengthscale;
    given_variance = stored ? v.log_variance : v.variance;
    diagonal = stored ? v.log_q_diag : v.q_diag;
    lower = stored ? v.raw_q_lower : v.q_lower;
  }

  __device__ __forceinline__ T positive(const T* at) const { return stored ? exp(*at) : *at; }
  __device__ __forceinline__ T lengthscale() const { return positive(given_lengthscale); }
  __device__ __forceinline__ T variance() const { return positive(given_variance); }
  __device__ __forceinline__ T lower_scale() const { return stored ? T(kOffDiagonalScale) : 1; }
  __device__ __forceinline__ Index lower_index(Index r, Index i, Index j) const {
    return r * triangle(m) + triangle(i) + j;
  }
  // S_r[i][j], for j <= i.
  __device__ __forceinline__ T factor(Index r, Index i, Index j) const {
    return i == j ? positive(diagonal + r * m + i) : lower_scale() * lower[lower_index(r, i, j)];
  }
  // The slope of a positive parameter by what was given for it.
  __device__ __forceinline__ T slope(T value) const { return stored ? value : 1; }
};

// What the distances see of a value of x or z.
template <class T>
struct Centring {
  T* centres;  // of each channel; null if values are rounded instead

  __device__ __forceinline__ T centre(Index channel) const {
    return centres ? centres[channel] : 0;
  }
  __device__ __forceinline__ T operator()(T value, Index channel) const {
    return centres ? value - centres[channel] : to_bfloat16(value);
  }
};

template <class Policy>
struct Operands {
  using T = typename Policy::Real;
  int m, depth, outputs;  // rbf and sum have no outputs
  Index positions;
  Centring<T> centring;
  T *images, *z, *z_norms;  // centred; the images are padded first
  Index *origins, *offsets;
  T* filter_offsets;  // what the linear mean makes of the centre
  BothWays<Policy> inducing, whitener, q_mu, filter, factors;
  BothWays<Policy> weights;  // of a_m^2 in each variance: s_rm^2 - 1, or -1 if S is full
  Panel<T> squared;          // each patch's distances, if they are saved

  Operands(Arena& arena, const Shape& s, bool saved, int outputs = 0, bool may_filter = false)
      : m(s.m), depth(s.depth()), outputs(outputs), positions(s.positions()) {
    if (greater(s.m, s.depth()) >> 27)
      throw std::length_error("CUDA takes up to 2^27 inducing patches, and values in a patch");
    centring = {arena.take<T>(s.rounded ? 0 : s.channels)};
    images = arena.take<T>(s.n * s.channels * s.padded_h() * s.padded_w());
    z = arena.take<T>(s.m * depth);
    z_norms = arena.take<T>(m);
    origins = arena.take<Index>(round_up(s.patches(), kStrip));
    offsets = arena.take<Index>(padded(depth));
    filter_offsets = arena.take<T>(may_filter ? outputs : 0);
    inducing = {arena, s, m, depth, 1, false, bool(s.rounded)};
    whitener = {arena, s, m, m, outputs > 0, true};
    whitener.plain.cancels = true;
    q_mu = {arena, s, outputs, m, 1};
    weights = {arena, s, outputs, m, 1};
    filter = {arena, s, outputs, depth, may_filter};
    factors = {arena, s, m, m, s.lower ? outputs : 0, true};
    squared = {arena.take<T>(saved ? padded(m) * round_up(s.patches(), 8) : 0), padded(m)};
  }

  DCGP_INLINE bool full() const { return factors.plain.data; }
};

// Two launches, or one if there is no centre to find.
template <class Policy, class T>
void prepare(const Call<T>& call, const Operands<Policy>& o) {
  const Shape s = call.shape;
  const Index m = s.m, depth = s.depth();
  const Divisor<> area(s.patch_h * s.patch_w);
  const T *x = call.value.x, *z = call.value.z, *filter = call.value.filter;
  const T *whitener = call.value.whitener, *q_mu = call.value.q_mu;
  const Centring<T> centring = o.centring;
  const Parameters<T> parameters(call);
  T *images = o.images, *centred_z = o.z, *z_norms = o.z_norms, *offsets = o.filter_offsets;
  const bool full = o.full();

  // Taking z's mean off both sides keeps |x|^2 + |z|^2 - 2 x.z from cancelling.
  run_jobs(call,
           sums(
               s.rounded ? 0 : s.channels, m * area,
               [=] __device__(Index c, int t) { return z[t / area * depth + c * area + t % area]; },
               [=] __device__(Index c, T sum) {
                 centring.centres[c] = sum - sum == 0 ? sum / T(m * area) : 0;
               }));

  const Pixels padded_pixels(s.channels, s.padded_h(), s.padded_w());
  const int height = s.height, width = s.width, pad_h = s.pad_h, pad_w = s.pad_w;
  const auto centre_images = [=] __device__(Index at) {
    const Pixel pixel = padded_pixels(at);
    const Index plane = at / padded_pixels.area;
    const int row = pixel.row - pad_h, column = pixel.column - pad_w;
    const bool inside = row >= 0 && row < height && column >= 0 && column < width;
    images[at] =
        centring(inside ? x[plane * (height * width) + (row * width + column)] : 0, pixel.channel);
  };
  run_jobs(
      call,
      sums(
          m, depth,
          [=] __device__(Index i, int d) {
            const T value = centred_z[i * depth + d] = centring(z[i * depth + d], d / area);
            return value * value;
          },
          [=] __device__(Index i, T sum) { z_norms[i] = sum; }),
      sums(
          filter ? o.outputs : 0, depth,
          [=] __device__(Index r, int d) {
            return filter[r * depth + d] * centring.centre(d / area);
          },
          [=] __device__(Index r, T sum) { offsets[r] = sum; }),
      pack(o.inducing, 1,
           [=] __device__(int, int i, int d) { return centring(z[i * depth + d], d / area); }),
      pack(o.whitener, o.outputs > 0,
           [=] __device__(int, int i, int j) { return whitener[i * m + j]; }),
      pack(o.q_mu, 1, [=] __device__(int, int r, int i) { return q_mu[r * m + i]; }),
      pack(o.weights, 1,
           [=] __device__(int, int r, int i) {
             const T deviation = full ? 0 : parameters.factor(r, i, i);
             return (deviation - 1) * (deviation + 1);
           }),
      pack(o.filter, filter != nullptr,
           [=] __device__(int, int r, int d) { return filter[r * depth + d]; }),
      pack(o.factors, full ? o.outputs : 0,
           [=] __device__(int r, int i, int j) { return parameters.factor(r, i, j); }),
      IndexPatches(s, o.origins, round_up(s.patches(), kStrip), o.offsets, padded(depth)).job(),
      each(s.n * s.channels * s.padded_h() * s.padded_w(), centre_images));
}

}  // namespace dcgp::cuda
