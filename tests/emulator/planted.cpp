// Small kernels whose bank conflicts and rounding are known, for the emulator's own tests, and a
// way to give `Divisor` numbers that no test's tensors are large enough for.
#include "../../csrc/cuda/divisor.cuh"
#include "ptx.cuh"

namespace dcgp::cuda {

extern char shared_memory[];

template <int Words>
struct alignas(4 * Words) Item {
  float values[Words];
};

template <int Words>
void read_items(float* out, int stride) {
  const Item<Words> item = reinterpret_cast<Item<Words>*>(shared_memory)[threadIdx.x * stride];
  out[threadIdx.x] = fma(item.values[0], item.values[Words - 1], 1.0f);
}

void copy_words(float* from, int stride) {
  copy_async<4>(shared_memory + 4 * stride * threadIdx.x, from, 4);
  commit_copies();
  wait_copies<0>();
}

// values[0] += the sum of values[1 to 8], as row 0 of a product with ones.
void add_up(float* values, int) {
  float c[4] = {values[0]};
  const int t = threadIdx.x % 4;
  const uint32_t one = __float_as_uint(1);
  mma_tf32(c, {__float_as_uint(values[1 + t]), 0, __float_as_uint(values[5 + t]), 0}, {one, one});
  if (threadIdx.x == 0) values[0] = c[0];
}

extern "C" __attribute__((visibility("default"))) bool run(int kernel, float* values, int stride) {
  void (*kernels[])(float*, int) = {add_up, read_items<1>, read_items<2>, copy_words,
                                    read_items<4>};
  const cudaLaunchConfig_t config = {kernel ? 100u : 1u, 32, 8192};
  return cudaLaunchKernelEx(&config, kernels[kernel], values, stride) == cudaSuccess;
}

extern "C" __attribute__((visibility("default"))) void divide(Index n, Index by, Index* results) {
  const Divisor<Index> wide(by);
  const Divisor<> usual(by);
  const int low = n & INT32_MAX;
  results[0] = n / wide, results[1] = n % wide, results[2] = low / usual, results[3] = low % usual;
}

}  // namespace dcgp::cuda
