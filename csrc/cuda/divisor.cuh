// Division by a size that the host knows. A card has no instruction for it, and takes some 20
// others in 32 bits and up to 100 in 64. Here it is a multiplication, an addition and a shift.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>
#include <type_traits>

#include "../params.h"

namespace dcgp::cuda {

// A size that kernels count in 32 bits, with room to add another.
inline int narrow(Index size) {
  if (size >> 30)
    throw std::length_error("CUDA takes under 2^30 values along an axis or in a channel; found " +
                            std::to_string(size));
  return size;
}

// Divides an `Integer`, int or Index, that is not negative. With B bits, s = ceil(log2 d) and
// m = floor(2^B (2^s - d) / d) + 1, the quotient n / d is (n m / 2^B + n) / 2^s.
template <class Integer = int>
class Divisor {
 public:
  explicit Divisor(Index value) : value_(narrow(greater(value, 1))) {
    while (1 << shift_ < value_) ++shift_;
    factor_ = (__uint128_t((1 << shift_) - value_) << 8 * sizeof(Integer)) / value_ + 1;
  }

  DCGP_INLINE operator int() const { return value_; }

  friend __device__ __forceinline__ Integer operator/(Integer n, const Divisor& d) {
    if constexpr (sizeof(Integer) == 4) {
      return (__umulhi(n, d.factor_) + n) >> d.shift_;
    } else {
      return (__umul64hi(n, d.factor_) + n) >> d.shift_;
    }
  }
  friend __device__ __forceinline__ int operator%(Integer n, const Divisor& d) {
    return unsigned(n) - unsigned(n / d) * d.value_;
  }

 private:
  std::make_unsigned_t<Integer> factor_;
  int value_, shift_ = 0;
};

}  // namespace dcgp::cuda
