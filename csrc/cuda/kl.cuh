// kl: a block takes a piece of one array. One launch serves all layers, and another adds up.
#pragma once

#include "../functions.h"
#include "../kl.h"
#include "launch.cuh"

namespace dcgp::cuda {

constexpr Index kKlPiece = 16 * kThreads;

// As many arrays as a kernel's parameters have room for.
template <class T>
struct KlParts {
  static constexpr int kMaxParts = 16 * kKlParts;
  KlPart<T> parts[kMaxParts];
  int ends[kMaxParts];  // of each one's blocks
};

// Given `upstream`, it writes gradients. Otherwise it writes each block's total.
template <class T>
__global__ void __launch_bounds__(kThreads)
    kl_kernel(const KlParts<T> all, const T* upstream, T* totals) {
  int which = 0;
  while (all.ends[which] <= int(blockIdx.x)) ++which;
  const KlPart<T> part = all.parts[which];
  const Index start = (blockIdx.x - (which ? all.ends[which - 1] : 0)) * kKlPiece;
  const Index end = lesser(start + kKlPiece, part.count);
  if (upstream) {
    for (Index i = start + threadIdx.x; part.grad && i < end; i += kThreads)
      part.grad[i] =
          *upstream * (part.scale ? part.scale * part.value[i] : math::expm1(2 * part.value[i]));
    return;
  }
  const T total = sum_threads(sum_series(threadIdx.x, end - start, kThreads, [&](int i) {
    const T value = part.value[start + i];
    return part.scale ? part.scale / 2 * value * value
                      : part.diagonal_term(value, math::expm1(2 * value));
  }));
  if (threadIdx.x == 0) totals[blockIdx.x] = total;
}

template <class T>
void kl(const Call<T>& first) {
  Index count = 0;
  for (const Call<T>* call = &first; call; call = call->next)
    for (int which = 0; which < kKlParts; ++which)
      count += ceil_div(kl_part(*call, which).count, kKlPiece);
  T* const totals = first.backward ? nullptr : first.workspace->template take<T>(count);

  Index done = 0;
  for (const Call<T>* call = &first; call;) {
    KlParts<T> all{};
    int pieces = 0;
    for (int i = 0; call && i < all.kMaxParts; call = call->next)
      for (int which = 0; which < kKlParts; ++which, ++i) {
        all.parts[i] = kl_part(*call, which);
        all.ends[i] = pieces += ceil_div(all.parts[i].count, kKlPiece);
      }
    if (pieces)
      launch<T[kWarp]>(first.stream, pieces, kl_kernel<T>, all, first.grad.out,
                       totals ? totals + done : nullptr);
    done += pieces;
  }
  T* const out = first.value.out;
  run_jobs(first, sums(
                      !first.backward, count, [=] __device__(Index, Index t) { return totals[t]; },
                      [=] __device__(Index, T total) { *out = total; }));
}

}  // namespace dcgp::cuda
