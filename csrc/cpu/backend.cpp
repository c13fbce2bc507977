// The CPU back end. It is compiled once for each instruction set, each time in the namespace that
// DCGP_ISA names, so that the linker cannot mix their code.
#include "batch.h"
#include "classes.h"
#include "conditional.h"
#include "head.h"
#include "kl.h"
#include "layer.h"
#include "pairs.h"
#include "rbf.h"
#include "sum.h"
#include "update.h"
#include "whitener.h"

namespace dcgp::DCGP_ISA {

template <class T>
constexpr Operator<T> kOperators[] = {
    {"rbf", rbf_forward<T>, rbf_backward<T>, saved_distances},
    {"sum", sum_forward<T>, sum_backward<T>, sum_saved<T>},
    {"diag", pairs<T>, pairs<T>, nullptr},
    {"gram", pairs<T>, pairs<T>, nullptr},
    {"conditional", conditional_forward<T>, conditional_backward<T>, conditional_saved<T>},
    {"whitener", whitener<T>, whitener<T>, Whitening<T>::saved},
    {"kl", kl<T>, kl<T>, nullptr},
    {"head", head_forward<T>, head_backward<T>, head_saved<T>},
    {"batch", batch_forward<T>, batch_backward<T>, nullptr},
    {"softmax", softmax_forward<T>, classes_backward<T>, classes_saved},
    {"robust_max", robust_max_forward<T>, classes_backward<T>, classes_saved},
    {"softmax_moments", softmax_moments<T, false>, softmax_moments<T, true>, nullptr},
    {"update", nullptr, update<T>, nullptr},
    {"layer", layer_forward<T>, layer_backward<T>, layer_saved<T>},
    {},
};

}  // namespace dcgp::DCGP_ISA

const dcgp::Backend dcgp::DCGP_BACKEND{DCGP_ISA::kOperators<float>, DCGP_ISA::kOperators<double>};
