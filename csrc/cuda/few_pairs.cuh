// patch_rbf_diag for a small batch of images that have few patches, as a deep model's last layer
// does. A tile of pairs would be nearly empty, and would walk over all of a patch's values alone.
// Here many threads share each distance, and all else is plain sums.
#pragma once

#include "patches.cuh"

namespace dcgp::cuda {

// What this file and pairs.cuh read, besides the images.
template <class T>
struct PairOperands {
  const T *w, *lengthscale, *variance;
  Index positions, depth, pixels;
  int kernel;

  explicit PairOperands(const Call<T>& call)
      : w(call.value.w),
        lengthscale(call.value.lengthscale),
        variance(call.value.variance),
        positions(call.shape.positions()),
        depth(call.shape.depth()),
        pixels(call.shape.pixels()),
        kernel(call.shape.kernel) {}

  // From the sum of upstream w_p w_q times the value, for the variance's gradient, or times the
  // slope and the squared distance, for the lengthscale's.
  __device__ __forceinline__ T scalar_gradient(bool of_variance, T sum) const {
    return of_variance ? sum : sum * *variance / (*lengthscale * *lengthscale * *lengthscale);
  }
};

inline bool has_few_pairs(const Shape& s) {
  return s.positions() <= 16 && s.patches() * s.positions() <= 1 << 16;
}

template <class T>
bool has_few_pairs(const Call<T>& call) {
  return !call.value.x2 && has_few_pairs(call.shape);
}

// Each pair's squared distance. Only `head` saves them.
inline Index few_pairs_saved(const Shape& s) {
  return has_few_pairs(s) ? s.patches() * s.positions() : 0;
}

// Pair (p, q) of an image is number (image * positions + p) * positions + q.
template <class T>
struct FewPairs {
  PairOperands<T> o;
  PatchIndex index;
  Divisor<> positions;
  const T* x;
  T* squared;

  __device__ __forceinline__ T weight(int pair) const {
    return o.w[pair / positions % positions] * o.w[pair % positions];
  }
  __device__ __forceinline__ int image(int pair) const { return pair / positions / positions; }
  template <class Functor>
  __device__ __forceinline__ Correlation<T> correlation(Functor functor, int pair) const {
    return functor(squared[pair] * distance_scale(functor, *o.lengthscale));
  }
  __device__ __forceinline__ T value(int image, int position, int d) const {
    return x[image * o.pixels + index.in_image(position) + index.offset(d)];
  }
};

template <class T>
FewPairs<T> few_pairs(const Call<T>& call) {
  const Shape& s = call.shape;
  T* squared = call.value.saved;
  if (!squared) squared = call.workspace->template take<T>(few_pairs_saved(s));
  const Divisor<> positions(s.positions());
  const FewPairs<T> pairs{PairOperands<T>(call), PatchIndex(s), positions, call.value.x, squared};
  if (call.backward && call.value.saved) return pairs;
  run_jobs(call, sums(
                     few_pairs_saved(s), s.depth(),
                     [=] __device__(int pair, int d) {
                       const int image = pairs.image(pair);
                       const T difference = pairs.value(image, pair % positions, d) -
                                            pairs.value(image, pair / positions % positions, d);
                       return difference * difference;
                     },
                     [=] __device__(Index pair, T sum) { squared[pair] = sum; }));
  return pairs;
}

template <class Functor, class T>
void few_pairs_forward(Functor functor, const Call<T>& call) {
  const FewPairs<T> pairs = few_pairs(call);
  const int square = pairs.positions * pairs.positions;
  T* out = call.value.out;
  run_jobs(call, sums(
                     call.shape.n, square,
                     [=] __device__(Index image, Index t) {
                       return pairs.weight(t) *
                              pairs.correlation(functor, image * square + t).value;
                     },
                     [=] __device__(Index image, T sum) { out[image] = *pairs.o.variance * sum; }));
}

template <class Functor, class T>
void few_pairs_backward(Functor functor, const Call<T>& call) {
  const FewPairs<T> pairs = few_pairs(call);
  const PairOperands<T> o = pairs.o;
  const Divisor<> positions = pairs.positions;
  const int patches = call.shape.patches();
  const T* upstream = call.grad.out;
  T *dw = call.grad.w, *d_lengthscale = call.grad.lengthscale, *d_variance = call.grad.variance;
  run_jobs(
      call,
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
      fold(call.shape, {0, patches}, pairs.x, call.grad.x, [=] __device__(int patch, int d, T own) {
        T sum = 0;
#pragma unroll 1
        for (int q = 0, pair = patch * positions; q < positions; ++q, ++pair)
          sum += pairs.weight(pair) * pairs.correlation(functor, pair).slope *
                 (pairs.value(patch / positions, q, d) - own);
        const T factor = 2 * *o.variance / (*o.lengthscale * *o.lengthscale);
        return upstream[patch / positions] * factor * sum;
      }));
}

}  // namespace dcgp::cuda
