// patch_rbf_diag for a small batch of images that have few patches, as a deep model's last layer
// does. A tile of pairs would be nearly empty, and would walk over all of a patch's values alone.
// Here many threads share each distance, and all else is plain sums.
#pragma once

#include "patches.cuh"

namespace dcgp::cuda {

// What this file and pairs.cuh read, besides the images.
template <class T>
struct PairOperands {
  const Index *origins, *offsets;
  const T *w, *lengthscale, *variance;
  Index positions, depth, pixels;
  int kernel;

  // From the sum of upstream w_p w_q times the value, for the variance's gradient, or times the
  // slope and the squared distance, for the lengthscale's.
  __device__ __forceinline__ T scalar_gradient(bool of_variance, T sum) const {
    return of_variance ? sum : sum * *variance / (*lengthscale * *lengthscale * *lengthscale);
  }
};

// `tables` has room for the origins and the offsets.
template <class T>
PairOperands<T> pair_operands(const Call<T>& call, Index* tables, bool filled) {
  const Shape& s = call.shape;
  Index *origins = tables, *offsets = tables + s.positions();
  if (!filled)
    run_jobs(call.stream, IndexPatches{s, origins, offsets, s.positions(), s.depth()}.job());
  return {origins,       offsets,   call.value.w, call.value.lengthscale, call.value.variance,
          s.positions(), s.depth(), s.pixels(),   int(s.kernel)};
}

template <class T>
PairOperands<T> pair_operands(const Call<T>& call) {
  const Index count = call.shape.positions() + call.shape.depth();
  return pair_operands(call, call.workspace->template take<Index>(count), false);
}

inline bool has_few_pairs(const Shape& s) {
  return s.positions() <= 16 && s.patches() * s.positions() <= 1 << 16;
}

template <class T>
bool has_few_pairs(const Call<T>& call) {
  return !call.value.x2 && has_few_pairs(call.shape);
}

// The two tables, and then each pair's squared distance. Only `head` saves them.
template <class T>
Index few_pairs_saved(const Shape& s) {
  const Index tables = (s.positions() + s.depth()) * sizeof(Index) / sizeof(T);
  return has_few_pairs(s) ? tables + s.patches() * s.positions() : 0;
}

// Pair (p, q) of an image is number (image * positions + p) * positions + q.
template <class T>
struct FewPairs {
  PairOperands<T> o;
  const T* x;
  T* squared;
  int positions;

  __device__ __forceinline__ T weight(int pair) const {
    return o.w[pair / positions % positions] * o.w[pair % positions];
  }
  __device__ __forceinline__ int image(int pair) const { return pair / positions / positions; }
  template <class Functor>
  __device__ __forceinline__ Correlation<T> correlation(Functor functor, int pair) const {
    return functor(squared[pair] * distance_scale(functor, *o.lengthscale));
  }
  __device__ __forceinline__ T difference(int pair, Index d) const {
    const T* values = x + image(pair) * o.pixels + o.offsets[d];
    return values[o.origins[pair % positions]] - values[o.origins[pair / positions % positions]];
  }
};

template <class T>
FewPairs<T> few_pairs(const Call<T>& call) {
  const Shape& s = call.shape;
  const bool filled = call.backward && call.value.saved;
  T* memory = call.value.saved;
  if (!memory) memory = call.workspace->template take<T>(few_pairs_saved<T>(s));
  Index* tables = reinterpret_cast<Index*>(memory);
  const FewPairs<T> pairs{pair_operands(call, tables, filled), call.value.x,
                          reinterpret_cast<T*>(tables + s.positions() + s.depth()),
                          int(s.positions())};
  run_jobs(call.stream, sums(
                            filled ? 0 : s.patches() * s.positions(), s.depth(),
                            [=] __device__(Index pair, Index d) {
                              const T difference = pairs.difference(pair, d);
                              return difference * difference;
                            },
                            [=] __device__(Index pair, T sum) { pairs.squared[pair] = sum; }));
  return pairs;
}

template <class Functor, class T>
void few_pairs_forward(Functor functor, const Call<T>& call) {
  const FewPairs<T> pairs = few_pairs(call);
  const int square = pairs.positions * pairs.positions;
  T* out = call.value.out;
  run_jobs(call.stream,
           sums(
               call.shape.n, square,
               [=] __device__(Index image, Index t) {
                 return pairs.weight(t) * pairs.correlation(functor, image * square + t).value;
               },
               [=] __device__(Index image, T sum) { out[image] = *pairs.o.variance * sum; }));
}

template <class Functor, class T>
void few_pairs_backward(Functor functor, const Call<T>& call) {
  const FewPairs<T> pairs = few_pairs(call);
  const PairOperands<T> o = pairs.o;
  const int positions = pairs.positions, patches = call.shape.patches();
  const T* upstream = call.grad.out;
  T *dw = call.grad.w, *d_lengthscale = call.grad.lengthscale, *d_variance = call.grad.variance;
  run_jobs(call.stream,
           sums(
               2, patches * positions,
               [=] __device__(Index i, int pair) {
                 const T weight = upstream[pairs.image(pair)] * pairs.weight(pair);
                 const Correlation<T> correlation = pairs.correlation(functor, pair);
                 return i ? weight * correlation.value
                          : weight * correlation.slope * pairs.squared[pair];
               },
               [=] __device__(Index i, T sum) {
                 if (T* to = i ? d_variance : d_lengthscale) *to = o.scalar_gradient(i, sum);
               }),
           sums(
               dw ? positions : 0, patches,
               [=] __device__(int q, int patch) {
                 return upstream[patch / positions] * o.w[patch % positions] *
                        pairs.correlation(functor, patch * positions + q).value;
               },
               [=] __device__(Index q, T sum) { dw[q] = 2 * *o.variance * sum; }),
           fold(call.shape, {0, patches}, call.grad.x, [=] __device__(int patch, Index d) {
             T sum = 0;
#pragma unroll 1
             for (int pair = patch * positions; pair < (patch + 1) * positions; ++pair)
               sum += pairs.weight(pair) * pairs.correlation(functor, pair).slope *
                      pairs.difference(pair, d);
             const T factor = 2 * *o.variance / (*o.lengthscale * *o.lengthscale);
             return upstream[patch / positions] * factor * sum;
           }));
}

}  // namespace dcgp::cuda
