// Launching, and the plain kernels that do the bookkeeping between tile products.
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

// Neighbours that are read or written together.
template <class T, int Count>
struct alignas(sizeof(T) * Count < 16 ? sizeof(T) * Count : 16) Vector {
  T values[Count];

  __device__ __forceinline__ T operator[](int i) const { return values[i]; }
};

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// The bytes of shared memory that a block may have on the current device.
inline Index shared_limit() {
  int device = 0, bytes = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return bytes;
}

template <class... Parameters, class... Arguments>
void launch_sized(void* stream, Index blocks, int threads, Index shared_bytes,
                  void (*kernel)(Parameters...), Arguments... arguments) {
  if (blocks > INT32_MAX) throw std::length_error("the operands need more than 2^31 CUDA blocks");
  // Always the card's limit: a smaller one could undercut another thread's launch.
  if (shared_bytes > 48 * 1024)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               int(shared_limit())));
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...));
}

// Layout is what the kernel keeps in shared memory.
template <class Layout, class... Parameters, class... Arguments>
void launch(void* stream, Index blocks, void (*kernel)(Parameters...), Arguments... arguments) {
  static_assert(sizeof(Layout) <= 64 * 1024, "the most that every card gives a block");
  launch_sized(stream, blocks, kThreads, sizeof(Layout), kernel, arguments...);
}

// The sum over each group of Width neighbouring lanes, in all of them.
template <int Width = kWarp, class T>
__device__ __forceinline__ T sum_lanes(T value) {
#pragma unroll
  for (int mask = Width / 2; mask > 0; mask /= 2) value += __shfl_xor_sync(~0u, value, mask);
  return value;
}

// The sum over each group of `width` neighbouring threads, a power of two, in all of them. The
// whole block must call it.
template <class T>
__device__ __forceinline__ T sum_threads(T value, int width = kThreads) {
  for (int mask = min(width, kWarp) / 2; mask > 0; mask /= 2)
    value += __shfl_xor_sync(~0u, value, mask);
  if (width <= kWarp) return value;
  auto& warp_sums = shared<T[kWarp]>();
  __syncthreads();  // an earlier sum may still be in use
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  const int first = (threadIdx.x & -width) / kWarp;
  T sum = 0;
  for (int warp = first; warp < first + width / kWarp; ++warp) sum += warp_sums[warp];
  return sum;
}

// The sum of term(t) for t = first, first + step, ... below end. It is compensated, so its error
// does not grow with its length. An infinite term gives NaN.
template <class Term>
__device__ __forceinline__ auto sum_series(Index first, Index end, Index step, Term term) {
  decltype(term(first)) sum = 0, lost = 0;
#pragma unroll 4
  for (Index t = first; t < end; t += step) {
    const auto next = term(t) - lost, total = sum + next;
    lost = (total - sum) - next;
    sum = total;
  }
  return sum;
}

// A job is some blocks of a launch that it shares with others. Each calls body(block).
template <class Body>
struct Blocks {
  Index blocks;
  Body body;

  __device__ __forceinline__ void operator()(Index block) const { body(block); }
};

template <class Body>
Blocks<Body> blocks(Index count, Body body) {
  return {count, body};
}

template <class Body>
struct Each {
  Index blocks, count;
  Body body;

  __device__ __forceinline__ void operator()(Index block) const {
    if (const Index i = block * kThreads + threadIdx.x; i < count) body(i);
  }
};

// The job of body(i) for i < count.
template <class Body>
Each<Body> each(Index count, Body body) {
  return {ceil_div(count, kThreads), count, body};
}

template <class Term, class Store>
struct Sums {
  Index blocks, count, terms;
  int shift;  // 2^shift threads share a sum
  Term term;
  Store store;

  __device__ __forceinline__ void operator()(Index block) const {
    const Index i = (block * kThreads + threadIdx.x) >> shift;
    const int width = 1 << shift, first = threadIdx.x & (width - 1);
    const auto partial =
        sum_series(first, i < count ? terms : 0, width, [&](Index t) { return term(i, t); });
    const auto sum = sum_threads(partial, width);
    if (i < count && first == 0) store(i, sum);
  }
};

// The job of store(i, sum of term(i, t) over t < terms) for i < count. The order of the additions
// follows from the two sizes.
template <class Term, class Store>
Sums<Term, Store> sums(Index count, Index terms, Term term, Store store) {
  constexpr Index kFewTerms = 4, kEnoughThreads = 1 << 17;
  int shift = 0;
  while (1 << shift < kThreads && kFewTerms << shift < terms && count << shift < kEnoughThreads)
    ++shift;
  return {ceil_div(count << shift, kThreads), count, terms, shift, term, store};
}

template <class... Jobs>
__global__ void __launch_bounds__(kThreads, 1) jobs_kernel(Jobs... jobs) {
  Index block = blockIdx.x;
  (void)((block < jobs.blocks ? (jobs(block), true) : (block -= jobs.blocks, false)) || ...);
}

// One launch for jobs that do not depend on each other. Any of them may be empty.
template <class... Jobs>
void run_jobs(void* stream, Jobs... jobs) {
  if (const Index count = (jobs.blocks + ...))
    launch<double[kWarp]>(stream, count, jobs_kernel<Jobs...>, jobs...);
}

// body(i) for i < count, with a thread for each.
template <class Body>
void for_each(void* stream, Index count, Body body) {
  run_jobs(stream, each(count, body));
}

// out[i] += sum of term(i, t) over t < terms. Nothing if out is null.
template <class T, class Term>
void add_sums(void* stream, T* out, Index count, Index terms, Term term) {
  run_jobs(stream,
           sums(out ? count : 0, terms, term, [=] __device__(Index i, T sum) { out[i] += sum; }));
}

}  // namespace dcgp::cuda
