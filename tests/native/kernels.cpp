// A small check of the portable kernels that needs neither Python nor torch, so that it can run on
// an emulated processor. It holds double results to their formulas, double gradients to finite
// differences, and all that is in float to the same in double.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <random>
#include <vector>

#include "../../csrc/cpu/vec.h"

using namespace dcgp;

enum Name { kX, kZ, kW, kLength, kVariance, kWhitener, kMu, kDiag, kLower, kOut, kVar, kNames };
using Array = std::vector<double>;
using Arrays = std::vector<Array>;  // by Name

// The sizes leave a partial vector, a partial register tile and a partial band.
constexpr Index kN = 5, kChannels = 3, kSide = 7, kPatch = 3, kGrid = 5, kM = 37, kR = 3;
constexpr Index kDepth = kChannels * kPatch * kPatch, kPositions = kGrid * kGrid;

struct Case {
  const char* op;
  std::vector<Name> operands;
  size_t results;                                 // values in `out`
  double (*formula)(const Arrays&, Index place);  // of each
};

void require(bool holds, const char* op, const char* what) {
  if (holds) return;
  std::printf("%s: %s\n", op, what);
  std::exit(1);
}

Array random_values(size_t count, double mean, double deviation) {
  static std::mt19937 generator;
  Array values(count);
  for (double& value : values) value = float(std::normal_distribution(mean, deviation)(generator));
  return values;
}

bool is_close(const Array& found, const Array& expected, double tolerance) {
  double error = 0, size = 0;
  for (size_t i = 0; i < expected.size(); ++i)
    error += std::pow(found[i] - expected[i], 2), size += std::pow(expected[i], 2);
  return error <= tolerance * tolerance * size;
}

Array patch(const Arrays& a, Index n, Index p) {
  Array values;
  for (Index c = 0; c < kChannels; ++c)
    for (Index i = p / kGrid; i < p / kGrid + kPatch; ++i)
      for (Index j = p % kGrid; j < p % kGrid + kPatch; ++j)
        values.push_back(a[kX][((n * kChannels + c) * kSide + i) * kSide + j]);
  return values;
}

double rbf(const Arrays& a, const double* u, const double* v) {
  double squared = 0;
  for (Index d = 0; d < kDepth; ++d) squared += (u[d] - v[d]) * (u[d] - v[d]);
  return a[kVariance][0] * std::exp(-squared / (2 * a[kLength][0] * a[kLength][0]));
}

double rbf_at(const Arrays& a, Index place) {
  const Array x = patch(a, place / kPositions / kM, place % kPositions);
  return rbf(a, x.data(), &a[kZ][place / kPositions % kM * kDepth]);
}

double sum_at(const Arrays& a, Index place) {
  double sum = 0;
  for (Index p = 0; p < kPositions; ++p) sum += a[kW][p] * rbf_at(a, place * kPositions + p);
  return sum;
}

double diag_at(const Arrays& a, Index n) {
  double sum = 0;
  for (Index p = 0; p < kPositions; ++p)
    for (Index q = 0; q < kPositions; ++q)
      sum += a[kW][p] * a[kW][q] * rbf(a, patch(a, n, p).data(), patch(a, n, q).data());
  return sum;
}

double mean_at(const Arrays& a, Index place) {
  const Array x = patch(a, place / kPositions / kR, place % kPositions);
  double sum = 0;
  for (Index j = 0; j < kM; ++j) {
    const double k = rbf(a, x.data(), &a[kZ][j * kDepth]);
    for (Index i = j; i < kM; ++i)
      sum += a[kMu][place / kPositions % kR * kM + i] * a[kWhitener][i * kM + j] * k;
  }
  return sum;
}

// The results in `values` and, given those of the results, the gradients in `grads`.
struct Outcome {
  Arrays values, grads;
};

template <class T>
Outcome run(const Operator<T>* op, const char* name, const Arrays& values, const Arrays& grads) {
  while (std::strcmp(op->name, name)) ++op;
  std::list<std::vector<T>> memory;
  auto allocate = [](void* owner, size_t bytes) -> void* {
    auto& block = static_cast<decltype(memory)*>(owner)->emplace_back(bytes / sizeof(T) + 16, NAN);
    return reinterpret_cast<void*>(round_up(Index(block.data()), 64));
  };
  Workspace workspace(nullptr, 0, allocate, &memory);
  Call<T> call{};
  Shape& s = call.shape;
  s.n = kN, s.channels = kChannels, s.height = s.width = kSide, s.m = kM, s.r = kR;
  s.patch_h = s.patch_w = kPatch, s.stride_h = s.stride_w = 1, s.lower = triangle(kM);
  call.workspace = &workspace, call.threads = 3;

  using Of = Tensors<T>;
  T* Of::* const fields[kNames] = {&Of::x,        &Of::z,        &Of::w,    &Of::lengthscale,
                                   &Of::variance, &Of::whitener, &Of::q_mu, &Of::q_diag,
                                   &Of::q_lower,  &Of::out,      &Of::var};
  auto write = [&](Of& tensors, const Arrays& arrays) {
    for (size_t i = 0; i < arrays.size(); ++i)
      if (!arrays[i].empty())
        tensors.*fields[i] = memory.emplace_back(arrays[i].begin(), arrays[i].end()).data();
  };
  auto read = [&](const Of& tensors, Arrays arrays) {
    for (size_t i = 0; i < arrays.size(); ++i)
      arrays[i].assign(tensors.*fields[i], tensors.*fields[i] + arrays[i].size());
    return arrays;
  };
  write(call.value, values);
  if (const Index saved = op->saved ? op->saved(s) : 0) call.value.saved = workspace.take<T>(saved);
  op->forward(call);
  write(call.grad, grads);
  call.backward = true;
  if (!grads.empty()) op->backward(call);
  return {read(call.value, values), read(call.grad, grads)};
}

void check(const Case& c, const Arrays& all) {
  Arrays values(kNames), grads(kNames);
  for (Name name : c.operands) values[name] = grads[name] = all[name];
  values[kOut].resize(c.results);
  values[kVar].resize(values[kMu].empty() ? 0 : c.results);
  for (Name name : {kOut, kVar}) grads[name] = random_values(values[name].size(), 1, 1);
  const Outcome doubles = run(portable_backend.doubles, c.op, values, grads);
  const Outcome floats = run(portable_backend.floats, c.op, values, grads);

  Array expected(c.results);
  for (size_t i = 0; c.formula && i < c.results; ++i) expected[i] = c.formula(values, i);
  require(!c.formula || is_close(doubles.values[kOut], expected, 1e-12), c.op, "wrong result");
  for (int name = 0; name < kNames; ++name) {
    require(is_close(floats.values[name], doubles.values[name], 1e-5), c.op, "wrong float result");
    require(is_close(floats.grads[name], doubles.grads[name], 1e-4), c.op, "wrong float gradient");
  }
  for (Name name : c.operands) {
    constexpr double kStep = 1e-6;  // as a fraction of each value, so that zeros stay
    Array direction = random_values(values[name].size(), 1, 1);
    double slope = 0, difference = 0;
    for (size_t i = 0; i < direction.size(); ++i)
      slope += (direction[i] *= values[name][i]) * doubles.grads[name][i];
    for (double sign : {1, -1}) {
      Arrays moved = values;
      for (size_t i = 0; i < direction.size(); ++i) moved[name][i] += sign * kStep * direction[i];
      const Arrays results = run(portable_backend.doubles, c.op, moved, {}).values;
      for (Name result : {kOut, kVar})
        for (size_t i = 0; i < results[result].size(); ++i)
          difference += sign * results[result][i] * grads[result][i] / (2 * kStep);
    }
    require(is_close({slope}, {difference}, 1e-5), c.op, "wrong gradient");
  }
}

// With e = 2^-30, (1 + e)(1 - e) - 1 is zero unless it is rounded only once. In float, e = 2^-15.
template <class T>
bool fuses(T e) {
  using namespace DCGP_ISA;
  return multiply_add(1 + e, 1 - e, T(-1)) != 0 &&
         multiply_add(splat(1 + e), splat(1 - e), splat(T(-1)))[1] != 0;
}

int main() {
#ifdef __aarch64__
  require(fuses(0x1p-15f) && fuses(0x1p-30), "multiply_add", "not fused");
#endif
  Arrays a(kNames);
  a[kX] = random_values(kN * kChannels * kSide * kSide, 0, 1);
  a[kZ] = random_values(kM * kDepth, 0, 1);
  a[kW] = random_values(kPositions, 0.5, 1);
  a[kLength] = {4.5}, a[kVariance] = {1.25};
  a[kMu] = random_values(kR * kM, 0, 1);
  a[kDiag] = random_values(kR * kM, 0.5, 0.1);
  a[kLower] = random_values(kR * triangle(kM), 0, 0.05);

  // The whitener W is right if W (K + jitter I) W^T = I.
  Arrays prior = a;
  prior[kOut].resize(kM * kM);
  a[kWhitener] = run(portable_backend.doubles, "whitener", prior, {}).values[kOut];
  Array wk(kM * kM), product(kM * kM), identity(kM * kM);
  for (Index j = 0; j < kM; ++j) {
    identity[j * kM + j] = 1;
    for (Index l = 0; l < kM; ++l) {
      const double k = rbf(a, &a[kZ][j * kDepth], &a[kZ][l * kDepth]) * (j == l ? 1 + 1e-4 : 1);
      for (Index i = 0; i < kM; ++i) wk[i * kM + j] += a[kWhitener][i * kM + l] * k;
    }
  }
  for (Index i = 0; i < kM * kM; ++i)
    for (Index l = 0; l < kM; ++l)
      product[i] += wk[i / kM * kM + l] * a[kWhitener][i % kM * kM + l];
  require(is_close(product, identity, 1e-12), "whitener", "wrong result");

  const Case cases[] = {
      {"whitener", {kZ, kLength, kVariance}, kM * kM, nullptr},
      {"rbf", {kX, kZ, kLength, kVariance}, kN * kM * kPositions, rbf_at},
      {"sum", {kX, kZ, kW, kLength, kVariance}, kN * kM, sum_at},
      {"diag", {kX, kW, kLength, kVariance}, kN, diag_at},
      {"conditional",
       {kX, kZ, kLength, kVariance, kWhitener, kMu, kDiag, kLower},
       kN * kR * kPositions,
       mean_at},
  };
  for (const Case& c : cases) check(c, a);

  // However short the lengthscale is, a patch is at distance zero from itself.
  const Array first = patch(a, 0, 0);
  std::copy(first.begin(), first.end(), a[kZ].begin());
  a[kLength] = {0x1p-20}, a[kOut].resize(kN * kM * kPositions);
  const double same = run(portable_backend.floats, "rbf", a, {}).values[kOut][0];
  require(same == a[kVariance][0], "rbf", "equal patches are apart");
  std::puts("The kernels pass.");
}
