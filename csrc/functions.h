// The C library's functions in their argument's precision. Unlike those of <cmath>, these leave the
// linker no copy that was compiled for another instruction set.
#pragma once

#include <math.h>

#include "params.h"

namespace dcgp::math {

#define DCGP_BOTH_PRECISIONS(name)                               \
  DCGP_INLINE float name(float value) { return name##f(value); } \
  DCGP_INLINE double name(double value) { return ::name(value); }

DCGP_BOTH_PRECISIONS(sqrt)
DCGP_BOTH_PRECISIONS(exp)
DCGP_BOTH_PRECISIONS(expm1)
DCGP_BOTH_PRECISIONS(log)
DCGP_BOTH_PRECISIONS(log1p)
DCGP_BOTH_PRECISIONS(erfc)

#undef DCGP_BOTH_PRECISIONS

}  // namespace dcgp::math
