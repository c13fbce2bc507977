// What Python hands to a back end: sizes, pointers and a source of scratch memory.
#pragma once

#include <cstddef>
#include <cstdint>

// Every instruction set includes this header. Forced inlining leaves the linker no out-of-line
// AVX-512 copy to hand to the others.
#ifdef __CUDACC__
#define DCGP_INLINE __host__ __device__ __forceinline__
#else
#define DCGP_INLINE inline __attribute__((always_inline))
#endif

namespace dcgp {

using Index = int64_t;

DCGP_INLINE constexpr Index lesser(Index a, Index b) { return a < b ? a : b; }
DCGP_INLINE constexpr Index greater(Index a, Index b) { return a > b ? a : b; }
DCGP_INLINE constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
DCGP_INLINE constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Where row i starts in a strictly lower triangle that is packed row by row.
DCGP_INLINE constexpr Index triangle(Index i) { return i * (i - 1) / 2; }

// The conditional's variance is kept from going below zero. A NaN passes, both ways.
template <class T>
DCGP_INLINE T clipped(T var) {
  return var < 0 ? T{} : var;
}
template <class T>
DCGP_INLINE T through_clip(T gradient, T var) {
  return var == 0 ? T{} : gradient;
}

// A layer stores the part of S below its diagonal divided by this.
constexpr double kOffDiagonalScale = 0.1;

// To the nearest bfloat16, with ties to even. A double is first rounded to a float.
template <class T>
DCGP_INLINE T to_bfloat16(T value) {
  union {
    float real;
    uint32_t bits;
  } single{float(value)};
  single.bits = (single.bits + 0x7fffu + (single.bits >> 16 & 1)) & 0xffff0000u;
  return value == value ? T(single.real) : value;
}

// Rows of `saved` start at multiples of this.
constexpr Index kSavedAlign = 16;

// Sizes that an operator does not have are zero.
struct Shape {
  Index n;                        // images
  Index channels, height, width;  // without the padding
  Index patch_h, patch_w, stride_h, stride_w;
  Index pad_h, pad_w;  // zeros on each side; diag and gram take images that are already padded
  Index m;             // inducing patches, or images in gram's second batch
  Index r;             // outputs
  Index lower;         // values below the diagonal of one S: triangle(m), or zero if S is diagonal

  Index kernel;  // which covariance function; see covariance.h

  Index draws, noises;  // of a layer; see layer.h
  Index means;          // whether its noise is all zeros, so that `out` needs no variance

  Index pool_h, pool_w, max_h, max_w;  // a layer's blocks: to average, and then to take the largest
  Index by_batch;                      // whether a layer normalises by its own statistics
  Index rounded;                       // whether x and z are rounded to bfloat16 first
  Index axes;                          // of `locations`: 2, or 0 if there are none

  Index cutout;                                      // the side of the square that a batch loses
  Index points;                                      // a likelihood's pairs of draws, or its nodes
  double smoothing;                                  // its label smoothing, or its ε
  double rate, held, warm_up, beta2, max_grad_norm;  // see update.h

  // CUDA: the choices that only timing can settle. Zero leaves one to the launch code's rule.
  Index tile;       // patches in a block: 16, 32 or 64
  Index warp_tile;  // the side of a warp's square of results: 16 or 32
  Index stages;     // slabs that a gathered operand comes through: 2 or 4
  Index splits;     // how many blocks the sums over patches are to make
  Index fetches;    // 1, or 2 if a warp fetches its next weights while it multiplies

  DCGP_INLINE Index padded_h() const { return height + 2 * pad_h; }
  DCGP_INLINE Index padded_w() const { return width + 2 * pad_w; }
  DCGP_INLINE Index out_h() const { return (padded_h() - patch_h) / stride_h + 1; }
  DCGP_INLINE Index out_w() const { return (padded_w() - patch_w) / stride_w + 1; }
  DCGP_INLINE Index positions() const { return out_h() * out_w(); }
  DCGP_INLINE Index patches() const { return n * positions(); }
  DCGP_INLINE Index depth() const { return channels * patch_h * patch_w; }
  DCGP_INLINE Index pixels() const { return channels * height * width; }
};

// Contiguous arrays. Those that an operator does not use, and unwanted gradients, are null.
template <class T>
struct Tensors {
  T* x;            // (N, C, H, W)
  T* x2;           // (M, C, H, W)
  T* z;            // (M, C, h, w), with the same centre taken off as x
  T* w;            // (Ho, Wo)
  T* lengthscale;  // ()
  T* variance;     // ()
  double* jitter;  // (): whitener adds it to the diagonal
  T* whitener;     // (M, M): the inverse Cholesky factor, zero above the diagonal
  T* q_mu;         // (R, M)
  T* q_diag;       // (R, M): the diagonal of S
  T* q_lower;      // (R, triangle(M)): the rest of S, or null if S is diagonal
  T* mean;         // (copies, N, R, H, W)
  T* var;          // the same; or the conditional's second result, which its backward pass reads
  T* noise;        // (draws, noises, R, H, W)
  T* out;          // the result; the conditional's mean

  // A layer's parameters as it stores them, and what else layer.h describes.
  T *log_lengthscale, *log_variance, *log_q_diag, *raw_q_lower;
  T *filter, *key, *running_mean, *running_var, *statistics, *level;
  T *raw_w, *locations, *log_position_lengthscale;  // the last layer's; see head.h

  // See batch.h, classes.h and update.h.
  T *deviation, *flips, *cuts, *quadrature, *entropy, *first, *second;
  uint8_t* bytes;
  int64_t *moves, *labels, *steps;
  float* age;
  double *left, *elbo_sum;

  T* saved;  // as many values as Operator::saved asks for, or null
};

// Scratch memory on the call's device, valid until the call returns. It comes from torch's
// allocator, so it is counted by torch's tools, ordered on the stream and capturable.
class Workspace {
 public:
  using Source = void* (*)(void* owner, size_t bytes);
  // It asks the source only for what does not fit in the first block.
  Workspace(char* block, Index bytes, Source source, void* owner)
      : source_(source), owner_(owner), next_(block), left_(bytes) {}

  // Uninitialised, and aligned to a cache line. Only the calling thread may ask.
  template <class T>
  DCGP_INLINE T* take(Index count) {
    const Index bytes = round_up(count * sizeof(T), 64);
    if (bytes > left_) {
      if (bytes > kBlock / 2) return static_cast<T*>(source_(owner_, bytes));
      next_ = static_cast<char*>(source_(owner_, kBlock));
      left_ = kBlock;
    }
    left_ -= bytes;
    return reinterpret_cast<T*>(next_ + left_);
  }

 private:
  static constexpr Index kBlock = 1 << 18;  // small requests share a trip to Python
  Source source_;
  void* owner_;
  char* next_;
  Index left_;
};

template <class T>
struct Call {
  bool backward;
  Shape shape;  // no result is empty
  Tensors<T> value;
  Tensors<T> grad;  // those of the results come in; the kernels write all others that are not null
  Workspace* workspace;
  int threads;        // CPU
  int device;         // CUDA
  void* stream;       // CUDA
  Index chunk_bytes;  // CUDA: the bound on what passes between an operator's kernels
  const Call* next;   // the next of the calls that go together, or null
};

// One operator of one back end. Its operands and results are in dcgp_cuda/ops/operators.py.
template <class T>
struct Operator {
  const char* name;
  void (*forward)(const Call<T>&);
  void (*backward)(const Call<T>&);
  // How many values the backward pass needs from the forward pass; null if it never needs any.
  Index (*saved)(const Shape&);
};

// Each list ends with an operator that has no name.
struct Backend {
  const Operator<float>* floats;
  const Operator<double>* doubles;
};

extern const Backend portable_backend, avx2_backend, avx512_backend;
extern const Backend cuda_fma_backend, cuda_tf32_backend;

// The version of the CUDA runtime in this build, and the newest that the driver supports.
int cuda_runtime_version();
int cuda_driver_version();

}  // namespace dcgp
