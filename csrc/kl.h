// What the back ends share of the operator `kl`: the sum of KL[q(v) | N(0, I)] over the calls that
// go together, in the first one's `out`. Each stored number adds a term of its own.
#pragma once

#include "params.h"

namespace dcgp {

// An array of parameters. A term is scale * value^2 / 2, or that of a log_q_diag if scale is zero.
template <class T>
struct KlPart {
  const T* value;
  T* grad;
  Index count;
  T scale;

  // `excess` is expm1(2 * log_q_diag), which is also the term's derivative.
  template <class V>
  static DCGP_INLINE V diagonal_term(V log_q_diag, V excess) {
    return excess / 2 - log_q_diag;
  }
};

constexpr int kKlParts = 3;

template <class T>
DCGP_INLINE KlPart<T> kl_part(const Call<T>& call, int which) {
  const Tensors<T>&value = call.value, &grad = call.grad;
  const Shape& s = call.shape;
  if (which == 0) return {value.q_mu, grad.q_mu, s.r * s.m, 1};
  if (which == 1) return {value.log_q_diag, grad.log_q_diag, s.r * s.m, 0};
  constexpr T kScale = kOffDiagonalScale * kOffDiagonalScale;
  return {value.raw_q_lower, grad.raw_q_lower, s.r * s.lower, kScale};
}

}  // namespace dcgp
