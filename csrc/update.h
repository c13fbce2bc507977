// The update of all parameters, for all back ends. Each of the calls that go together is one
// parameter, and the first also has what they share.
//
// Muon works on Y, its direction with the longer axis first, divided by its norm. Each
// Newton–Schulz step is Y ← Y (a + b G + c G²), where G = YᵀY.
#pragma once

#include "functions.h"

namespace dcgp {

constexpr double kDecayFraction =
    0.8;  // the rate falls linearly to zero over this last part of a run
constexpr double kAdamBeta1 = 0.9, kAdamEpsilon = 1e-8, kMuonMomentum = 0.8;
constexpr int kNewtonSchulzSteps = 4;
constexpr double kMuonA = 3.4445, kMuonB = -4.775, kMuonC = 2.0315;  // Keller Jordan's

// What one step does to one parameter.
template <class T>
struct Move {
  T clip;        // multiplies the gradient
  T rate;        // with Adam's first correction, or Muon's length
  T correction;  // Adam's second: 1 / √(1 − β₂^age)
  bool finite;   // if not, nothing changes
};

// What all parameters share. The schedule's few numbers are doubles, as a run may be long.
template <class T>
struct Run {
  const T* elbo;
  const double* left;  // the fraction of the run that is left at step k is left[0] + k · left[1]
  int64_t* count;
  double* elbo_sum;
  T max_grad_norm;  // a longer gradient is shortened to this, unless it is zero

  DCGP_INLINE explicit Run(const Call<T>& first)
      : elbo(first.grad.out),
        left(first.value.left),
        count(first.value.steps),
        elbo_sum(first.value.elbo_sum),
        max_grad_norm(first.shape.max_grad_norm) {}

  DCGP_INLINE void finish() const { *elbo_sum += *elbo, ++*count; }
};

template <class T>
struct Parameter {
  T* value;
  const T* gradient;
  T *first, *second;  // the moments; Muon has no second
  float* age;
  Index size;
  double held, warm_up;
  T beta2_complement, rate;
  int rows;  // Muon's

  Parameter() = default;
  DCGP_INLINE explicit Parameter(const Call<T>& call)
      : value(call.value.x),
        gradient(call.grad.x),
        first(call.value.first),
        second(call.value.second),
        age(call.value.age),
        size(call.shape.n),
        held(call.shape.held),
        warm_up(call.shape.warm_up),
        beta2_complement(1 - call.shape.beta2),
        rate(call.shape.rate),
        rows(call.shape.m) {}

  DCGP_INLINE bool muon() const { return rows; }
  DCGP_INLINE int columns() const { return size / rows; }
  DCGP_INLINE int shorter() const { return lesser(rows, columns()); }
  DCGP_INLINE int longer() const { return greater(rows, columns()); }

  // Call it once in a step, as it counts Adam's age. `squares` is that of all gradients' length.
  DCGP_INLINE Move<T> plan(const Run<T>& run, T squares) const {
    const double left = run.left[0] + *run.count * run.left[1];
    double fraction = within(left / kDecayFraction, 0);
    if (warm_up) fraction *= within((1 - left) / warm_up, 0.1);
    if (held && left > 1 - held) fraction = 0;
    const T clip = run.max_grad_norm ? run.max_grad_norm / math::sqrt(squares) : 1;
    Move<T> move{clip > 1 ? 1 : clip, T(fraction) * rate, 0, *run.elbo - *run.elbo == 0};
    if (muon()) {
      move.rate *= math::sqrt(T(longer()));  // so that each entry moves by about the rate
    } else if (move.finite && age) {
      const T steps = ++*age;
      move.rate /= -math::expm1(steps * math::log1p(T(kAdamBeta1 - 1)));
      move.correction = 1 / math::sqrt(-math::expm1(steps * math::log1p(-beta2_complement)));
    }
    return move;
  }

  DCGP_INLINE void adam(Index i, const Move<T>& move) const {
    const T g = gradient[i] * move.clip;
    const T mean = first[i] + T(1 - kAdamBeta1) * (g - first[i]);
    const T square = second[i] + beta2_complement * (g * g - second[i]);
    value[i] -= move.rate * mean / (math::sqrt(square) * move.correction + T(kAdamEpsilon));
    first[i] = mean, second[i] = square;
  }

  // Updates Muon's momentum, and looks ahead along it.
  DCGP_INLINE T direction(Index i, const Move<T>& move) const {
    const T g = gradient[i] * move.clip;
    const T momentum = first[i] + T(1 - kMuonMomentum) * (g - first[i]);
    first[i] = momentum;
    return momentum + T(1 - kMuonMomentum) * (g - momentum);
  }

 private:
  static DCGP_INLINE double within(double fraction, double floor) {
    return fraction < floor ? floor : fraction > 1 ? 1 : fraction;
  }
};

// What Muon's direction is multiplied by. The floor is above any norm whose squares underflow, with
// which the steps would diverge.
template <class T>
DCGP_INLINE T inverse_norm(T squares) {
  return 1 / (math::sqrt(squares) + T(1e-15));
}

}  // namespace dcgp
