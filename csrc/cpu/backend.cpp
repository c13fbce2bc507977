// The CPU back end. It is compiled once for each instruction set, each time in the namespace that
// DCGP_ISA names, so that the linker cannot mix their code.
#include <sys/mman.h>

#include "conditional.h"
#include "pairs.h"
#include "rbf.h"
#include "spread.h"
#include "sum.h"
#include "whitener.h"

namespace dcgp::DCGP_ISA {

// malloc maps a large block afresh each time, and filling it 4 KB a fault costs a twentieth of a
// step.
inline void ask_for_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Index kPage = 2 << 20;
  const Index begin = round_up(Index(memory), kPage), end = (Index(memory) + bytes) / kPage * kPage;
  if (bytes >= 4 * kPage) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

template <class T>
void run(const Call<T>& call) {
  if (!call.backward && call.op != Op::whitener) {
    const Index bytes = call.shape.patches() * call.shape.m * sizeof(T);
    if (call.value.saved) ask_for_huge_pages(call.value.saved, bytes);
    if (call.op == Op::rbf) ask_for_huge_pages(call.value.out, bytes);
  }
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
    case Op::whitener:
      return call.backward ? whitener_backward(call) : whitener_forward(call);
    case Op::spread:
      return call.backward ? spread_backward(call) : spread_forward(call);
  }
}

}  // namespace dcgp::DCGP_ISA

const dcgp::Backend dcgp::DCGP_BACKEND{DCGP_ISA::run<float>, DCGP_ISA::run<double>};
