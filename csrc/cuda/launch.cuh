// Launching, and the plain kernels that do the bookkeeping between tile products.
// No kernel uses an atomic, so results repeat bit for bit.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "divisor.cuh"

namespace dcgp::cuda {

constexpr int kThreads = 128, kWarp = 32;
constexpr Index kEnoughThreads = 1 << 17;  // about as many as an H100 holds, at 64 registers each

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

inline int of_device(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

// The bytes of shared memory that a block may have on the current device.
inline Index shared_limit() { return of_device(cudaDevAttrMaxSharedMemoryPerBlockOptin); }

inline Index multiprocessors() { return of_device(cudaDevAttrMultiProcessorCount); }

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
__device__ __forceinline__ auto sum_series(int first, int end, int step, Term term) {
  decltype(term(first)) sum{}, lost{};
#pragma unroll 4
  for (int t = first; t < end; t += step) {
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
  Index blocks, count;
  int terms;
  int shift;  // 2^shift threads share a sum
  Term term;
  Store store;

  __device__ __forceinline__ void operator()(Index block) const {
    const Index i = (block * kThreads + threadIdx.x) >> shift;
    const int width = 1 << shift, first = threadIdx.x & (width - 1);
    const auto partial =
        sum_series(first, i < count ? terms : 0, width, [&](int t) { return term(i, t); });
    const auto sum = sum_threads(partial, width);
    if (i < count && first == 0) store(i, sum);
  }
};

// The job of store(i, sum of term(i, t) over t < terms) for i < count. The order of the additions
// follows from the two sizes.
template <class Term, class Store>
Sums<Term, Store> sums(Index count, Index terms, Term term, Store store) {
  constexpr Index kFewTerms = 4;
  int shift = 0;
  while (1 << shift < kThreads && kFewTerms << shift < terms && count << shift < kEnoughThreads)
    ++shift;
  return {ceil_div(count << shift, kThreads), count, count ? narrow(terms) : 0, shift, term, store};
}

// Runs the job that this block belongs to.
template <class... Jobs>
__device__ __forceinline__ void run_own_job(const Jobs&... jobs) {
  unsigned block = blockIdx.x;
  (void)((block < unsigned(jobs.blocks) ? (jobs(block), true) : (block -= jobs.blocks, false)) ||
         ...);
}

// These kernels mostly wait for memory, so many warps must be resident. Eight blocks to a
// multiprocessor leave a thread 64 registers, which is too few for doubles.
template <class T>
constexpr int kResidentJobs = sizeof(T) == 4 ? 8 : 1;

template <class T, class... Jobs>
__global__ void __launch_bounds__(kThreads, kResidentJobs<T>) jobs_kernel(Jobs... jobs) {
  run_own_job(jobs...);
}

// One launch for jobs that do not depend on each other. Any of them may be empty.
template <class T, class... Jobs>
void run_jobs(const Call<T>& call, Jobs... jobs) {
  if (const Index count = (jobs.blocks + ...))
    launch<T[kWarp]>(call.stream, count, jobs_kernel<T, Jobs...>, jobs...);
}

// body(i) for i < count, with a thread for each.
template <class T, class Body>
void for_each(const Call<T>& call, Index count, Body body) {
  run_jobs(call, each(count, body));
}

}  // namespace dcgp::cuda
