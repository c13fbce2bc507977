// The CPU back end. It is compiled once for each instruction set, each time in the namespace that
// DCGP_ISA names, so that the linker cannot mix their code.
#include "cholesky.h"
#include "conditional.h"
#include "pairs.h"
#include "rbf.h"
#include "spread.h"
#include "sum.h"

namespace dcgp::DCGP_ISA {

template <class T>
void run(const Call<T>& call) {
  switch (call.op) {
    case Op::rbf:
      return call.backward ? rbf_backward(call) : rbf_forward(call);
    case Op::sum:
      return call.backward ? sum_backward(call) : sum_forward(call);
    case Op::diag:
    case Op::gram:
      return pairs(call);
    case Op::conditional:
      return call.backward ? conditional_backward(call) : conditional_forward(call);
    case Op::inverse_cholesky:
      return call.backward ? inverse_cholesky_backward(call) : inverse_cholesky_forward(call);
    case Op::spread:
      return call.backward ? spread_backward(call) : spread_forward(call);
  }
}

}  // namespace dcgp::DCGP_ISA

const dcgp::Backend dcgp::DCGP_BACKEND{DCGP_ISA::run<float>, DCGP_ISA::run<double>};
