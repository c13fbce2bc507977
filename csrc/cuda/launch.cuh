// Launching, and the two plain kernels that do the bookkeeping between tile products.
// No kernel uses an atomic, so results repeat bit for bit.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../params.h"

namespace dcgp::cuda {

constexpr int kThreads = 128, kWarp = 32;

extern __shared__ __align__(16) char shared_memory[];

template <class Layout>
__device__ __forceinline__ Layout& shared() {
  return *reinterpret_cast<Layout*>(shared_memory);
}

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// Layout is what the kernel keeps in shared memory.
template <class Layout, class... Parameters, class... Arguments>
void launch(void* stream, Index blocks, void (*kernel)(Parameters...), Arguments... arguments) {
  static_assert(sizeof(Layout) <= 48 * 1024, "more would have to be asked for, on each device");
  if (blocks > INT32_MAX) throw std::length_error("the operands need more than 2^31 CUDA blocks");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = sizeof(Layout);
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// The sum over each group of Width neighbouring lanes, in all of them.
template <int Width = kWarp, class T>
__device__ __forceinline__ T sum_lanes(T value) {
#pragma unroll
  for (int mask = Width / 2; mask > 0; mask /= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

template <class Body>
__global__ void __launch_bounds__(kThreads) each_kernel(Index count, Body body) {
  const Index i = Index(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) body(i);
}

// body(i) for i < count, with a thread for each.
template <class Body>
void for_each(void* stream, Index count, Body body) {
  launch<char>(stream, ceil_div(count, kThreads), each_kernel<Body>, count, body);
}

template <class T, class Term>
__global__ void __launch_bounds__(kThreads) sums_kernel(T* out, Index terms, Term term) {
  double sum = 0;
  for (Index t = threadIdx.x; t < terms; t += kThreads) sum += term(Index(blockIdx.x), t);
  auto& warp_sums = shared<double[kThreads / kWarp]>();
  sum = sum_lanes(sum);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kThreads / kWarp; ++warp) sum += warp_sums[warp];
  out[blockIdx.x] += sum;
}

// out[i] += sum of term(i, t) over t < terms, with a block for each i. Nothing if out is null.
template <class T, class Term>
void add_sums(void* stream, T* out, Index count, Index terms, Term term) {
  if (out) launch<double[kThreads / kWarp]>(stream, count, sums_kernel<T, Term>, out, terms, term);
}

}  // namespace dcgp::cuda
