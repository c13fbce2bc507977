// whitener: every launch serves all layers. Two make W for M <= 128, and five its gradients.
//
// Gaussian elimination of [K | I] gives L^T and W together, and one lower triangle E holds both:
// before step k, its columns from k on are what is left of K, and the others are W's, unfinished.
// With v the k-th row of [W | L^T], a step takes v_i v_j off each E_ij below row k.
//
// One block takes 128 such steps on a triangle that it keeps in registers. A larger M is cut into
// panels of that many rows, and two more launches make a panel's rows of v and apply them to E.
#pragma once

#include "../covariance.h"
#include "../whitener.h"
#include "square.cuh"

namespace dcgp::cuda {

constexpr int kFactorSide = 16, kFactorCells = 8, kFactorPanel = kFactorSide * kFactorCells;

template <class T>
struct Whitening {
  Prior<T> prior;
  double* k;          // (M, M), saved: K below the diagonal, and variance * slope above it
  double* v;          // (M, M), saved: W, with L^T above it outside the panels' own squares
  double *e, *other;  // (M, M), scratch
  double* sums;       // (kPriorSums, `terms`)

  static Index saved(const Shape& s) { return 2 * s.m * s.m * sizeof(double) / sizeof(T); }

  DCGP_INLINE Index moments() const { return squares(prior.m) * squares(prior.columns()); }
  DCGP_INLINE Index lower_squares() const { return triangle(squares(prior.m) + 1); }
  DCGP_INLINE Index terms() const { return greater(greater(prior.m, lower_squares()), moments()); }
  DCGP_INLINE Index terms_of(int sum) const {
    return sum == kTrace ? prior.m : sum == kOffDiagonal ? lower_squares() : moments();
  }
  DCGP_INLINE double w(Index i, Index j) const { return j <= i ? v[i * prior.m + j] : 0; }
};

template <class T>
struct ScaledRows {
  const Prior<T>& prior;
  const double per_length = 1 / prior.lengthscale(),
               per_position = 1 / prior.position_lengthscale();

  __device__ __forceinline__ double operator()(Index i, Index d) const {
    return d < prior.depth ? prior.pixel(i * prior.depth + d) * per_length
                           : prior.value.locations[2 * i + d - prior.depth] * per_position;
  }
};

// As many layers as a kernel's parameters have room for.
template <class T>
struct Whitenings {
  static constexpr int kMaxLayers = 8;
  Whitening<T> layers[kMaxLayers];
  int count, m, columns;  // the largest sizes

  // Takes calls from the list.
  static Whitenings from(const Call<T>*& call) {
    Whitenings all{};
    for (; call && all.count < kMaxLayers; call = call->next) {
      Whitening<T>& layer = all.layers[all.count++];
      layer.prior = Prior<T>::of(*call);
      const Index size = call->shape.m * call->shape.m;
      auto take = [&](Index count) { return call->workspace->template take<double>(count); };
      layer.k = call->value.saved ? reinterpret_cast<double*>(call->value.saved) : nullptr;
      layer.v = layer.k ? layer.k + size : take(size);
      layer.e = take(size);
      if (call->backward) layer.other = take(size), layer.sums = take(kPriorSums * layer.terms());
      all.m = greater(all.m, layer.prior.m);
      all.columns = greater(all.columns, layer.prior.columns());
    }
    return all;
  }
};

template <class T, class Body>
__global__ void __launch_bounds__(kThreads, 1)
    layer_squares_kernel(const Whitenings<T> all, int top, int across, Body body) {
  const Whitening<T> layer = all.layers[blockIdx.x % all.count];
  const int index = blockIdx.x / all.count, m = layer.prior.m;
  Square<double> square{top + index / across * kSquare, index % across * kSquare, m, m, {}};
  if (square.top < m) body(layer, square, Index(m));
}

// body(layer, square, M) for the squares of rows [top, bottom) that each layer has.
template <class T, class Body>
void for_each_square(void* stream, const Whitenings<T>& all, int top, int bottom, int columns,
                     Body body) {
  const int down = squares(lesser(bottom, all.m) - top), across = squares(columns);
  launch<SquareMemory<double>>(stream, Index(all.count) * down * across,
                               layer_squares_kernel<T, Body>, all, top, across, body);
}

struct FactorMemory {
  double v[2][kFactorPanel], pivots[kFactorPanel];
};

// The panel's own square of W. Thread (y, x) holds E at rows y + 16 a and columns x + 16 b. Rows of
// v are not yet divided by the root of their pivot, which keeps that out of the serial steps.
template <class T>
__global__ void __launch_bounds__(kFactorSide* kFactorSide, 1)
    factor_kernel(const Whitenings<T> all, int top) {
  const Index m = all.layers[blockIdx.x].prior.m, corner = top * (m + 1);
  const int size = lesser(m - top, kFactorPanel);
  if (size <= 0) return;
  auto& memory = shared<FactorMemory>();
  const int y = threadIdx.x / kFactorSide, x = threadIdx.x % kFactorSide;
  const double* const source = all.layers[blockIdx.x].e + corner;
  double e[kFactorCells][kFactorCells];
#pragma unroll
  for (int a = 0; a < kFactorCells; ++a)
#pragma unroll
    for (int b = 0; b <= a; ++b) {
      const int i = y + a * kFactorSide, j = x + b * kFactorSide;
      e[a][b] = i < size && j <= i ? source[i * m + j] : 0;
    }

#pragma unroll
  for (int cell = 0; cell < kFactorCells; ++cell) {
#pragma unroll 1
    for (int step = 0; step < min(kFactorSide, size - cell * kFactorSide); ++step) {
      double* const v = memory.v[step % 2];
#pragma unroll
      for (int b = 0; b <= cell; ++b)
        if (y == step && (b < cell || x < step)) v[x + b * kFactorSide] = e[cell][b];
#pragma unroll
      for (int a = cell; a < kFactorCells; ++a)
        if (x == step && (a > cell || y >= step))
          v[y + a * kFactorSide] = e[a][cell], e[a][cell] = 0;
      __syncthreads();
      const int k = cell * kFactorSide + step;
      const double pivot = v[k] > 0 ? v[k] : NAN, inverse = 1 / pivot;
      if (threadIdx.x == 0) memory.pivots[k] = pivot;
      double across[kFactorCells];
#pragma unroll
      for (int b = 0; b < kFactorCells; ++b)
        across[b] = b == cell && x == step ? 1 : v[x + b * kFactorSide];
#pragma unroll
      for (int a = cell; a < kFactorCells; ++a) {
        if (a * kFactorSide >= size) continue;
        const double down = a > cell || y > step ? -v[y + a * kFactorSide] * inverse : 0;
#pragma unroll
        for (int b = 0; b <= a; ++b) e[a][b] = fma(down, across[b], e[a][b]);
      }
    }
  }

  __syncthreads();
  if (int(threadIdx.x) < size) memory.pivots[threadIdx.x] = 1 / sqrt(memory.pivots[threadIdx.x]);
  __syncthreads();
  double* const w = all.layers[blockIdx.x].v + corner;
  T* const out = all.layers[blockIdx.x].prior.value.out + corner;
#pragma unroll
  for (int a = 0; a < kFactorCells; ++a)
#pragma unroll
    for (int b = 0; b < kFactorCells; ++b) {
      const int i = y + a * kFactorSide, j = x + b * kFactorSide;
      if (i >= size || j >= size) continue;
      const double value = b > a || j > i ? 0 : (i == j ? 1 : e[a][b]) * memory.pivots[i];
      w[i * m + j] = value;
      out[i * m + j] = value;
    }
}

// Writes E = K + jitter I, and what is saved, for a square of squared distances.
template <class T>
__device__ __forceinline__ void write_covariances(const Whitening<T>& l, Square<double>& s) {
  const Index m = l.prior.m;
  const double variance = l.prior.variance();
  with_covariance(l.prior.kernel, [&](auto functor) {
    const double scale = distance_scale(functor, 1.0);
    s.for_each([&](Index i, Index j, double squared) {
      const Correlation<double> correlation = functor(squared * scale);
      const double k = variance * correlation.value;
      l.e[i * m + j] = i == j ? k + l.prior.jitter() : k;
      if (l.k && j < i) l.k[i * m + j] = k, l.k[j * m + i] = variance * correlation.slope;
    });
  });
}

template <class T>
void whiten_layers(void* stream, const Whitenings<T>& all) {
  using Layer = Whitening<T>;
  // Differences are squared as they are, so nothing cancels and no centre is needed.
  for_each_square(stream, all, 0, all.m, all.m,
                  [] __device__(const Layer& l, Square<double> s, Index) {
                    if (s.left > s.top) return;
                    const ScaledRows<T> u{l.prior};
                    s.template multiply<kTerms, kTerms>(
                        0, l.prior.columns(), u, u,
                        [](double a, double b, double sum) { return fma(a - b, a - b, sum); });
                    write_covariances(l, s);
                  });

  for (int top = 0; top < all.m; top += kFactorPanel) {
    const int bottom = top + kFactorPanel;
    launch_sized(stream, all.count, kFactorSide * kFactorSide, sizeof(FactorMemory),
                 factor_kernel<T>, all, top);
    if (all.m <= kFactorPanel) return;
    for_each_square(
        stream, all, top, bottom, all.m, [=] __device__(const Layer& l, Square<double> s, Index m) {
          if (s.left >= m || (s.left >= top && s.left < bottom)) return;
          s.template multiply<kTerms, kSide>(
              top, lesser(s.top + kSquare, m), [&](Index i, Index k) { return l.v[i * m + k]; },
              [&](Index j, Index k) { return l.e[greater(j, k) * m + lesser(j, k)]; });
          s.for_each([&](Index i, Index j, double value) {
            l.v[i * m + j] = value;
            l.prior.value.out[i * m + j] = j < top ? value : 0;
          });
        });
    if (bottom >= all.m) return;
    for_each_square(stream, all, bottom, all.m, all.m,
                    [=] __device__(const Layer& l, Square<double> s, Index m) {
                      if (s.left > s.top) return;
                      const auto v = [&](Index i, Index k) { return l.v[k * m + i]; };
                      s.template multiply<kSide, kSide>(top, bottom, v, v);
                      s.for_each([&](Index i, Index j, double value) {
                        l.e[i * m + j] = (j >= top && j < bottom ? 0 : l.e[i * m + j]) - value;
                      });
                    });
  }
}

// dK = -W^T P W / 2, where P is symmetric, with the lower triangle of dW W^T.
template <class T>
void unwhiten_layers(void* stream, const Whitenings<T>& all) {
  using Layer = Whitening<T>;
  for_each_square(stream, all, 0, all.m, all.m,
                  [] __device__(const Layer& l, Square<double> s, Index m) {
                    if (s.left > s.top) return;
                    s.template multiply<kTerms, kTerms>(
                        0, lesser(s.left + kSquare, m),
                        [&](Index i, Index k) { return l.prior.grad.out[i * m + k]; },
                        [&](Index j, Index k) { return l.w(j, k); });
                    s.for_each([&](Index i, Index j, double value) {
                      if (j <= i) l.e[i * m + j] = l.e[j * m + i] = value;
                    });
                  });
  for_each_square(stream, all, 0, all.m, all.m,
                  [] __device__(const Layer& l, Square<double> s, Index m) {
                    if (s.left > s.top) return;
                    s.template multiply<kTerms, kSide>(
                        s.left, m, [&](Index i, Index k) { return l.e[i * m + k]; },
                        [&](Index j, Index k) { return l.w(k, j); });
                    s.for_each([&](Index i, Index j, double value) { l.other[i * m + j] = value; });
                  });
  // G replaces P.
  for_each_square(stream, all, 0, all.m, all.m,
                  [] __device__(const Layer& l, Square<double> s, Index m) {
                    if (s.left > s.top) return;
                    s.template multiply<kSide, kSide>(
                        s.top, m, [&](Index i, Index k) { return l.w(k, i); },
                        [&](Index j, Index k) { return l.other[k * m + j]; });
                    double off_diagonal = 0;  // each entry below the diagonal stands for two
                    s.for_each([&](Index i, Index j, double value) {
                      if (j < i) {
                        l.e[i * m + j] = l.e[j * m + i] = -0.5 * value * l.k[j * m + i];
                        off_diagonal -= value * l.k[i * m + j];
                      }
                      if (j == i) l.e[i * m + i] = 0, l.sums[kTrace * l.terms() + i] = -0.5 * value;
                    });
                    off_diagonal = sum_threads(off_diagonal);
                    const Index at = triangle(s.top / kSquare + 1) + s.left / kSquare;
                    if (threadIdx.x == 0) l.sums[kOffDiagonal * l.terms() + at] = off_diagonal;
                  });
  for_each_square(
      stream, all, 0, all.m, all.columns, [] __device__(const Layer& l, Square<double> s, Index m) {
        const Prior<T>& prior = l.prior;
        s.columns = prior.columns();
        if (s.left >= s.columns) return;
        const ScaledRows<T> u{prior};
        const auto g = [&](Index i, Index k) { return l.e[i * m + k]; };
        s.template multiply<kTerms, kSide>(0, m, g, [&](Index d, Index k) { return u(k, d); });
        const double sum = s.row_sum(m, g);
        double of_patches = 0, of_places = 0;
        s.for_each([&](Index i, Index d, double pull) {
          // du sums to zero over the rows, so any origin serves the moments.
          const double du = 2 * (pull - sum * u(i, d)), moment = du * (u(i, d) - u(0, d));
          if (d < prior.depth) {
            of_patches += moment;
            if (prior.grad.z) prior.grad.z[i * prior.depth + d] = du * u.per_length;
          } else {
            of_places += moment;
            if (prior.grad.locations)
              prior.grad.locations[2 * i + d - prior.depth] = du * u.per_position;
          }
        });
        of_patches = sum_threads(of_patches), of_places = sum_threads(of_places);
        if (threadIdx.x > 0) return;
        const Index at = s.top / kSquare * squares(s.columns) + s.left / kSquare;
        l.sums[kPatchMoment * l.terms() + at] = of_patches;
        l.sums[kPlaceMoment * l.terms() + at] = of_places;
      });
  for_each_square(stream, all, 0, 1, 1, [] __device__(const Layer& l, Square<double>, Index) {
    double totals[kPriorSums];
#pragma unroll
    for (int row = 0; row < kPriorSums; ++row)
      totals[row] = sum_threads(sum_series(threadIdx.x, l.terms_of(row), kThreads,
                                           [&](Index t) { return l.sums[row * l.terms() + t]; }));
    if (threadIdx.x == 0) l.prior.write_scalar_gradients(totals);
  });
}

template <class T>
void whitener(const Call<T>& first) {
  for (const Call<T>* call = &first; call;)
    (first.backward ? unwhiten_layers<T> : whiten_layers<T>)(first.stream,
                                                             Whitenings<T>::from(call));
}

}  // namespace dcgp::cuda
