// kl: the parameters are cut into pieces, which are dealt to the threads and added up in order.
#pragma once

#include "../kl.h"
#include "matrix.h"

namespace dcgp::DCGP_ISA {

// Calls body(i, exp(factor * logs[i])) for i < count, in double.
template <class T, class Body>
void for_each_exponential(const T* logs, Index count, double factor, Body body) {
  constexpr Index kRun = 32 * kLanes<double>;
  const Vec<double> overflow = splat(1024.0);
  double run[kRun];
  for (Index first = 0; first < count; first += kRun) {
    const Index length = lesser(kRun, count - first);
    for (Index i = 0; i < length; ++i) run[i] = logs[first + i] * (factor * M_LOG2E);
    for (Index i = length; i < padded<double>(length); ++i) run[i] = 0;
    for (Index i = 0; i < length; i += kLanes<double>) {
      const Vec<double> power = load(run + i);
      store(run + i, exp2_negative<double>(power > overflow ? overflow : power));
    }
    for (Index i = 0; i < length; ++i) body(first + i, run[i]);
  }
}

template <class T>
double kl_of(KlPart<T> piece) {
  const T* const value = piece.value;
  if (piece.scale)
    return piece.scale / 2 * total_of(piece.count, [&](Index i) { return value[i] * value[i]; });
  double total = 0;
  for_each_exponential(value, piece.count, 2, [&](Index i, double variance) {
    total += piece.diagonal_term(double(value[i]), variance - 1);
  });
  return total;
}

template <class T>
void write_kl_gradient(KlPart<T> piece, T upstream) {
  if (!piece.grad) return;
  if (!piece.scale)
    return for_each_exponential(piece.value, piece.count, 2, [&](Index i, double variance) {
      piece.grad[i] = upstream * (variance - 1);
    });
  const T slope = upstream * piece.scale;
  for (Index i = 0; i < piece.count; ++i) piece.grad[i] = slope * piece.value[i];
}

template <class T>
void kl(const Call<T>& first) {
  constexpr Index kPiece = 2048;
  auto for_each_piece = [&](auto body) {
    for (const Call<T>* call = &first; call; call = call->next)
      for (int which = 0; which < kKlParts; ++which) {
        const KlPart<T> part = kl_part(*call, which);
        for (Index at = 0; at < part.count; at += kPiece)
          body(KlPart<T>{part.value + at, part.grad ? part.grad + at : nullptr,
                         lesser(kPiece, part.count - at), part.scale});
      }
  };
  Index count = 0;
  for_each_piece([&](KlPart<T>) { ++count; });
  auto* const pieces = first.workspace->template take<KlPart<T>>(count);
  double* const totals = first.workspace->template take<double>(count);
  count = 0;
  for_each_piece([&](KlPart<T> piece) { pieces[count++] = piece; });

  // A thread takes neighbouring pieces, which its prefetcher can follow.
  constexpr Index kRun = 8;
  parallel_for(first.threads, ceil_div(count, kRun), [&](Index run) {
    for (Index i = run * kRun; i < lesser(count, (run + 1) * kRun); ++i)
      if (first.backward)
        write_kl_gradient(pieces[i], *first.grad.out);
      else
        totals[i] = kl_of(pieces[i]);
  });
  if (!first.backward) *first.value.out = total_of(count, [&](Index i) { return totals[i]; });
}

}  // namespace dcgp::DCGP_ISA
