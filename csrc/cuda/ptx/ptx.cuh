// All inline PTX. This header has a folder of its own so that the emulator can stand in for it.
#pragma once

#include <cstdint>

namespace dcgp::cuda {

// Starts to copy `valid` bytes from global to shared memory, and zeros up to Bytes. Both addresses
// are multiples of Bytes. Cards before Ampere copy at once.
template <int Bytes>
__device__ __forceinline__ void copy_async(void* to, const void* from, int valid) {
#if __CUDA_ARCH__ >= 800
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared),
               "l"(__cvta_generic_to_global(from)), "n"(Bytes), "r"(valid)
               : "memory");
#else
#pragma unroll
  for (int i = 0; i < Bytes / 4; ++i)
    static_cast<uint32_t*>(to)[i] = 4 * i < valid ? static_cast<const uint32_t*>(from)[i] : 0;
#endif
}

// Closes a group of this thread's copies.
__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until only this thread's newest Pending groups are unfinished.
template <int Pending>
__device__ __forceinline__ void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// (word & Keep) | Set in one instruction. Left to itself, the compiler takes one for each constant.
template <uint32_t Keep, uint32_t Set>
__device__ __forceinline__ uint32_t keep_and_set(uint32_t word) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(Keep), "n"(Set));
  return word;
}

// c += a b for a warp: a is 16 x 8 and b is 8 x 8. The low 13 bits of each operand are ignored.
// With g = lane / 4 and t = lane % 4, a thread holds
//   a: (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)     b: (t, g), (t + 4, g)
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
__device__ __forceinline__ void mma_tf32(float (&c)[4], const uint32_t (&a)[4],
                                         const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  __trap();
#endif
}

// The same for bfloat16: a is 16 x 16 and b is 16 x 8. Where a word above holds term k, here it
// holds 2k in its low half and 2k + 1 in its high half.
__device__ __forceinline__ void mma_bf16(float (&c)[4], const uint32_t (&a)[4],
                                         const uint32_t (&b)[2]) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
  __trap();
#endif
}

}  // namespace dcgp::cuda
