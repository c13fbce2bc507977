// Stands in for CUDA's header, so that a host compiler builds the kernels and their launchers.
#pragma once

#include <math.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>

#define __global__
#define __device__
#define __shared__
#ifdef __SANITIZE_THREAD__  // a trace tells instructions apart by their addresses
#define __forceinline__ inline __attribute__((always_inline))
#else
#define __forceinline__ inline
#endif
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define CUDART_VERSION 0

using std::max;
using std::min;

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

inline dim3 threadIdx, blockIdx;

using cudaError_t = const char*;  // the message, or null
using cudaStream_t = void*;
constexpr cudaError_t cudaSuccess = nullptr;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

constexpr int kWarp = 32, kMultiprocessors = 132;  // an H100's
using Words = uint32_t[10];

cudaError_t launch(const cudaLaunchConfig_t& config, const void* entry,
                   const std::function<void()>& kernel);
int shared_limit();
cudaError_t allow_shared(const void* kernel, int bytes);
bool is_allowed(const void* kernel, size_t bytes);
void barrier();
void fault(const char* message);

// Waits for the whole warp, and returns what each of its lanes offered.
const Words* exchange(const void* offer, size_t bytes);

void start_copy(void* to, const void* from, int bytes, int valid);
void commit_copies();
void wait_copies(int pending);

// c += a b on a warp's tensor core: m16n8k8 for TF32, and m16n8k16 for bfloat16.
enum class Format { tf32, bf16 };
void multiply(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], Format format);

// For a trace, in trace.h: an access by the instruction at `site`, the float multiply-adds so far,
// and the bytes of packed weights that were read.
void touch(const void* address, int bytes, const void* site);
inline int64_t multiply_adds, weight_bytes;

}  // namespace emulator

namespace dcgp::cuda {
__forceinline__ float fma(float a, float b, float c) {
  return ++emulator::multiply_adds, __builtin_fmaf(a, b, c);
}
__forceinline__ double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
}  // namespace dcgp::cuda

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "CUDA's limit on a kernel's parameters");
  if (!emulator::is_allowed(reinterpret_cast<const void*>(kernel), config->dynamicSmemBytes))
    return "too much shared memory";
  return emulator::launch(*config, reinterpret_cast<void*>(kernel), [&] { kernel(arguments...); });
}

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMultiProcessorCount };

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared(reinterpret_cast<const void*>(kernel), bytes);
}

inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const bool counts = attribute == cudaDevAttrMultiProcessorCount;
  return *value = counts ? emulator::kMultiprocessors : emulator::shared_limit(), cudaSuccess;
}

inline const char* cudaGetErrorString(cudaError_t error) { return error; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return device ? "no such device" : cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }

inline void __syncthreads() { emulator::barrier(); }

template <class T>
T __ldg(const T* address) {
  return *address;
}

// Only packed weights are read 16 bytes at a time.
inline uint4 __ldg(const uint4* address) { return emulator::weight_bytes += 16, *address; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  if (mask != ~0u) emulator::fault("only whole warps can shuffle here");
  const auto* offers = emulator::exchange(&value, sizeof value);
  std::memcpy(&value, offers[lane % emulator::kWarp], sizeof value);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  return __shfl_sync(mask, value, threadIdx.x ^ lanes);
}

// Each hex digit of `choice` picks a byte: 0 to 3 are low's, and 4 to 7 are high's.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t both = uint64_t(high) << 32 | low;
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= uint32_t(both >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return word;
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }

inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
