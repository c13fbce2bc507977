// E[log p(y | f)] under the softmax and the robust-max, and the softmax's prediction, for all back
// ends.
//
// A team of lanes takes one row of classes. It has a type `Values`, which holds what one member has
// of the row at a time: a vector on a CPU, and a number in a warp. The forward pass saves each
// row's slopes by its means and then by its variances, and the backward pass only scales them.
#pragma once

#include "functions.h"

// A warp's reductions exist on the device alone.
#ifdef __CUDACC__
#define DCGP_TEAM __device__ __forceinline__
#else
#define DCGP_TEAM DCGP_INLINE
#endif

namespace dcgp {

constexpr double kVarianceFloor = 1e-10;
constexpr double kSquash = 1e-6;  // keeps each normal CDF off 0 and 1, as GPflow does

template <class T>
struct ClassRows {
  Index rows, n;  // draws · n rows share n labels
  int classes, points;
  T smoothing;  // the probability that is spread over the classes: the label smoothing, or ε
  const T *mean, *var, *noise, *quadrature;
  const int64_t* labels;
  T *out, *saved;

  DCGP_INLINE explicit ClassRows(const Call<T>& call)
      : rows(call.shape.draws * call.shape.n),
        n(call.shape.n),
        classes(call.shape.r),
        points(call.shape.points),
        smoothing(call.shape.smoothing),
        mean(call.value.mean),
        var(call.value.var),
        noise(call.value.noise),
        quadrature(call.value.quadrature),
        labels(call.value.labels),
        out(call.value.out),
        saved(call.value.saved) {}

  static DCGP_INLINE Index count_saved(const Shape& s) { return 2 * s.draws * s.n * s.r; }

  DCGP_INLINE void scale(Index row, Index i, const T* upstream, T* by_mean, T* by_var) const {
    if (by_mean) by_mean[i] = upstream[row] * saved[i];
    if (by_var) by_var[i] = upstream[row] * saved[rows * classes + i];
  }
};

// One row. A label that is no class's counts as the first, and makes the result NaN.
template <class T>
struct ClassRow {
  const T *mean, *var;
  T *by_mean, *by_var;  // null if no gradient is wanted
  int label;
  bool known;

  DCGP_INLINE ClassRow(const ClassRows<T>& all, Index row)
      : mean(all.mean + row * all.classes),
        var(all.var + row * all.classes),
        by_mean(all.saved ? all.saved + row * all.classes : nullptr),
        by_var(all.saved ? by_mean + all.rows * all.classes : nullptr) {
    const int64_t given = all.labels[row % all.n];
    known = given >= 0 && given < all.classes;
    label = known ? given : 0;
  }
};

// The average of (1 − s) f_y + s · mean(f) − log Σ exp f over f = mean ± deviation · noise, where s
// is the smoothing. The noise cancels in the first two terms.
struct Softmax {
  template <class T, class Team>
  static DCGP_TEAM T of(const ClassRows<T>& all, const ClassRow<T>& row, Index index, Team team) {
    using V = typename Team::Values;
    const int count = all.classes;
    const T each = T(0.5) / all.points, even = all.smoothing / count;
    auto deviation = [&](int r) { return team.sqrt(team.get(row.var, r, 1) + T(kVarianceFloor)); };

    V means{};
    for (int r = team.first(); r < count; r += Team::kStep) means += team.get(row.mean, r, 0);
    const T target =
        (1 - all.smoothing) * row.mean[row.label] + (even ? even * team.sum(means) : 0);

    T total = 0;
    for (int pair = 0; pair < all.points; ++pair) {
      const T* noise = all.noise + (pair * all.rows + index) * count;
      auto drawn = [&](int r, V& up, V& down) {
        const V mean = team.get(row.mean, r, -INFINITY);
        const V move = deviation(r) * team.get(noise, r, 0);
        up = mean + move, down = mean - move;
      };
      V up, down, most_up = V{} - T(INFINITY), most_down = most_up, sum_up{}, sum_down{};
      for (int r = team.first(); r < count; r += Team::kStep) {
        drawn(r, up, down);
        most_up = up > most_up ? up : most_up, most_down = down > most_down ? down : most_down;
      }
      const T peak_up = team.max(most_up), peak_down = team.max(most_down);
      for (int r = team.first(); r < count; r += Team::kStep) {
        drawn(r, up, down);
        sum_up += team.exp(up - peak_up), sum_down += team.exp(down - peak_down);
      }
      const T all_up = team.sum(sum_up), all_down = team.sum(sum_down);
      total += (target - peak_up) + (target - peak_down) - math::log(all_up * all_down);

      for (int r = team.first(); row.by_mean && r < count; r += Team::kStep) {
        drawn(r, up, down);
        up = team.exp(up - peak_up) / all_up, down = team.exp(down - peak_down) / all_down;
        V by_mean = up + down, by_var = (down - up) * team.get(noise, r, 0);
        if (pair) by_mean += team.get(row.by_mean, r, 0), by_var += team.get(row.by_var, r, 0);
        if (pair == all.points - 1) {
          by_mean = even + (1 - all.smoothing) * team.one_hot(r, row.label) - each * by_mean;
          by_var = T(0.5) * each * by_var / deviation(r);
        }
        team.put(row.by_mean, r, by_mean), team.put(row.by_var, r, by_var);
      }
    }
    return each * total;
  }
};

// P log(1 − ε) + (1 − P) log(ε / (classes − 1)). P is the chance that f_y is the largest, by
// quadrature over f_y of Π Φ((f_y − mean_r) / deviation_r). Its team's values are single numbers.
struct RobustMax {
  template <class T, class Team>
  static DCGP_TEAM T of(const ClassRows<T>& all, const ClassRow<T>& row, Index, Team team) {
    const int count = all.classes, y = row.label;
    const T best = math::log1p(-all.smoothing), other = math::log(all.smoothing / (count - 1));
    auto deviation = [&](int r) {
      return team.sqrt(row.var[r] < T(kVarianceFloor) ? T(kVarianceFloor) : row.var[r]);
    };
    auto below = [](T t) {
      return T(0.5 - kSquash) * math::erfc(t * T(-0.70710678118654752440)) + T(kSquash);
    };
    for (int r = team.first(); row.by_mean && r < count; r += Team::kStep)
      row.by_mean[r] = row.by_var[r] = 0;

    T chance = 0, own_mean = 0, own_deviation = 0;
    for (int k = 0; k < all.points; ++k) {
      const T node = all.quadrature[k], rise = deviation(y) * node;
      auto lead = [&](int r) { return (row.mean[y] - row.mean[r] + rise) / deviation(r); };
      T logs = 0;
      for (int r = team.first(); r < count; r += Team::kStep)
        if (r != y) logs += math::log(below(lead(r)));
      const T term = all.quadrature[all.points + k] * team.exp(team.sum(logs));
      chance += term;
      for (int r = team.first(); row.by_mean && r < count; r += Team::kStep) {
        if (r == y) continue;
        const T t = lead(r);
        const T density = T((1 - 2 * kSquash) * 0.39894228040143267794) * team.exp(T(-0.5) * t * t);
        const T slope = term * density / (below(t) * deviation(r));
        row.by_mean[r] -= slope, row.by_var[r] -= slope * t;
        own_mean += slope, own_deviation += slope * node;
      }
    }

    own_mean = team.sum(own_mean), own_deviation = team.sum(own_deviation);
    for (int r = team.first(); row.by_mean && r < count; r += Team::kStep) {
      const T by_deviation = (best - other) * (r == y ? own_deviation : row.by_var[r]);
      row.by_mean[r] = (best - other) * (r == y ? own_mean : row.by_mean[r]);
      row.by_var[r] = row.var[r] < T(kVarianceFloor) ? 0 : T(0.5) * by_deviation / deviation(r);
    }
    return chance * best + (1 - chance) * other;
  }
};

// The averages of p = softmax(f) and of its entropy over f = mean + deviation · noise, where the
// noise is (draws, classes, points). Here a team's lanes share the points, and each goes through
// the classes.
template <class T>
struct SoftmaxMoments {
  Index rows, n;
  int classes, points;
  const T *mean, *var, *noise;
  T *probs, *entropy;  // the results or, in the backward pass, their gradients
  T *by_mean, *by_var;

  DCGP_INLINE explicit SoftmaxMoments(const Call<T>& call)
      : rows(call.shape.draws * call.shape.n),
        n(call.shape.n),
        classes(call.shape.r),
        points(call.shape.points),
        mean(call.value.mean),
        var(call.value.var),
        noise(call.value.noise),
        probs(call.backward ? call.grad.out : call.value.out),
        entropy(call.backward ? call.grad.entropy : call.value.entropy),
        by_mean(call.grad.mean),
        by_var(call.grad.var) {}

  template <bool kBackward, class Team>
  DCGP_TEAM void of(Index row, Team team) const {
    using V = typename Team::Values;
    const Index first = row * classes;
    const bool writes = team.first() == 0;
    auto deviation = [&](int r) { return math::sqrt(var[first + r] + T(kVarianceFloor)); };
    T entropies = 0;
    for (int begin = 0; begin < points; begin += Team::kStep) {
      auto add = [&](T* to, int r, T term) {
        if (writes && to) to[first + r] = begin ? to[first + r] + term : term;
      };
      const int k = begin + team.first();
      auto normal = [&](int r) { return team.get(noise + (row / n * classes + r) * points, k, 0); };
      auto drawn = [&](int r) { return mean[first + r] + deviation(r) * normal(r); };
      V peak = drawn(0), total{}, lags{}, pulls{};
      for (int r = 1; r < classes; ++r) {
        const V f = drawn(r);
        peak = f > peak ? f : peak;
      }
      for (int r = 0; r < classes; ++r) {
        const V lag = drawn(r) - peak, odds = team.exp(lag);
        total += odds, lags += odds * lag;
        if constexpr (kBackward) pulls += odds * probs[first + r];
      }
      const V inverse = 1 / total, weight = team.inside(k) * (T(1) / points);
      if constexpr (!kBackward) entropies += team.sum(weight * (team.log(total) - lags * inverse));
      for (int r = 0; r < classes; ++r) {
        const V lag = drawn(r) - peak, part = weight * inverse * team.exp(lag);
        if constexpr (kBackward) {
          const V by_f =
              part * (probs[first + r] - pulls * inverse - entropy[row] * (lag - lags * inverse));
          add(by_mean, r, team.sum(by_f));
          add(by_var, r, T(0.5) * team.sum(by_f * normal(r)) / deviation(r));
        } else {
          add(probs, r, team.sum(part));
        }
      }
    }
    if (!kBackward && writes) entropy[row] = entropies;
  }
};

// What every team of single numbers has. A back end adds `first`, `kStep` and the reductions.
template <class T>
struct SingleValues {
  using Values = T;
  int count;  // of the values in a row

  DCGP_INLINE T inside(int r) const { return r < count; }
  DCGP_INLINE T get(const T* row, int r, T beyond) const { return r < count ? row[r] : beyond; }
  static DCGP_INLINE void put(T* row, int r, T value) { row[r] = value; }
  static DCGP_INLINE T one_hot(int r, int label) { return r == label; }
  static DCGP_INLINE T sqrt(T value) { return math::sqrt(value); }
  static DCGP_INLINE T log(T value) { return math::log(value); }
  static DCGP_INLINE T exp(T value) { return math::exp(value); }
};

}  // namespace dcgp
