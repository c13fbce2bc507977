// The Python module. It takes addresses and sizes, and does not link libtorch.
#include <pybind11/pybind11.h>

#include <string>
#include <string_view>
#include <utility>

#include "params.h"

namespace py = pybind11;

namespace dcgp {
namespace {

constexpr std::pair<std::string_view, Index Shape::*> kSizes[] = {
    {"n", &Shape::n},
    {"channels", &Shape::channels},
    {"height", &Shape::height},
    {"width", &Shape::width},
    {"patch_h", &Shape::patch_h},
    {"patch_w", &Shape::patch_w},
    {"stride_h", &Shape::stride_h},
    {"stride_w", &Shape::stride_w},
    {"m", &Shape::m},
    {"r", &Shape::r},
    {"lower", &Shape::lower},
    {"draws", &Shape::draws},
    {"copies", &Shape::copies},
    {"noises", &Shape::noises},
    {"pad_h", &Shape::pad_h},
    {"pad_w", &Shape::pad_w},
    {"pool_h", &Shape::pool_h},
    {"pool_w", &Shape::pool_w},
    {"max_h", &Shape::max_h},
    {"max_w", &Shape::max_w},
    {"by_batch", &Shape::by_batch},
    {"rounded", &Shape::rounded},
};

template <class T>
constexpr std::pair<std::string_view, T * Tensors<T>::*> kTensors[] = {
    {"x", &Tensors<T>::x},
    {"x2", &Tensors<T>::x2},
    {"z", &Tensors<T>::z},
    {"w", &Tensors<T>::w},
    {"lengthscale", &Tensors<T>::lengthscale},
    {"variance", &Tensors<T>::variance},
    {"jitter", &Tensors<T>::jitter},
    {"whitener", &Tensors<T>::whitener},
    {"a", &Tensors<T>::a},
    {"q_mu", &Tensors<T>::q_mu},
    {"q_diag", &Tensors<T>::q_diag},
    {"q_lower", &Tensors<T>::q_lower},
    {"mean", &Tensors<T>::mean},
    {"var", &Tensors<T>::var},
    {"noise", &Tensors<T>::noise},
    {"out", &Tensors<T>::out},
    {"log_lengthscale", &Tensors<T>::log_lengthscale},
    {"log_variance", &Tensors<T>::log_variance},
    {"log_q_diag", &Tensors<T>::log_q_diag},
    {"raw_q_lower", &Tensors<T>::raw_q_lower},
    {"filter", &Tensors<T>::filter},
    {"key", &Tensors<T>::key},
    {"running_mean", &Tensors<T>::running_mean},
    {"running_var", &Tensors<T>::running_var},
    {"statistics", &Tensors<T>::statistics},
    {"level", &Tensors<T>::level},
    {"saved", &Tensors<T>::saved},
};

// Fills a struct from integers by the names of its fields. The other fields are zero.
template <class Struct, class Field, size_t kCount>
Struct from_names(const py::dict& given,
                  const std::pair<std::string_view, Field Struct::*> (&fields)[kCount]) {
  Struct filled{};
  for (const auto& [key, value] : given) {
    const auto name = py::cast<std::string_view>(key);
    size_t i = 0;
    while (i < kCount && fields[i].first != name) ++i;
    if (i == kCount) throw py::key_error("params.h has no field " + std::string(name));
    filled.*fields[i].second = Field(py::cast<Index>(value));
  }
  return filled;
}

template <class T>
const Operator<T>& find(const Operator<T>* list, std::string_view name) {
  for (; list->name; ++list)
    if (list->name == name) return *list;
  throw py::value_error("this back end has no operator " + std::string(name));
}

// The back ends that were built and that this processor can run; the CPU's go fastest first.
py::dict backends() {
  py::dict found;
  auto add = [&](const char* name, const Backend& backend) {
    found[name] = py::cast(&backend, py::return_value_policy::reference);
  };
#ifdef DCGP_X86
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
    add("avx512", avx512_backend);
  if (avx2) add("avx2", avx2_backend);
#endif
#ifdef DCGP_CPU
  add("portable", portable_backend);
#endif
#ifdef DCGP_CUDA
  add("cuda-fma", cuda_fma_backend);
  add("cuda-tf32x3", cuda_tf32_backend);
#endif
  return found;
}

void* ask_python(void* allocate, size_t bytes) {
  py::gil_scoped_acquire gil;
  return reinterpret_cast<void*>((*static_cast<py::function*>(allocate))(bytes).cast<uintptr_t>());
}

Index saved(const Backend& backend, std::string_view name, bool is_double, const py::dict& sizes) {
  const auto count =
      is_double ? find(backend.doubles, name).saved : find(backend.floats, name).saved;
  return count ? count(from_names(sizes, kSizes)) : 0;
}

template <class T>
void run_as(const Operator<T>& op, Call<T> call, const py::dict& values, const py::dict& grads) {
  call.value = from_names(values, kTensors<T>);
  call.grad = from_names(grads, kTensors<T>);
  py::gil_scoped_release released;
  call.backward ? op.backward(call) : op.forward(call);
}

void run(const Backend& backend, std::string_view name, bool backward, bool is_double,
         const py::dict& sizes, const py::dict& values, const py::dict& grads,
         py::function allocate, int threads, int device, uintptr_t stream, Index chunk_bytes) {
  Workspace workspace(ask_python, &allocate);
  auto run_from = [&](const auto* list) {
    run_as(find(list, name),
           {backward,
            from_names(sizes, kSizes),
            {},
            {},
            &workspace,
            threads,
            device,
            reinterpret_cast<void*>(stream),
            chunk_bytes},
           values, grads);
  };
  is_double ? run_from(backend.doubles) : run_from(backend.floats);
}

}  // namespace
}  // namespace dcgp

PYBIND11_MODULE(DCGP_MODULE, module) {
  using namespace dcgp;
  py::class_<Backend>(module, "Backend", py::module_local()).def("run", run).def("saved", saved);
  module.attr("BACKENDS") = backends();
#ifdef DCGP_CUDA
  module.attr("CUDA_ARCHITECTURES") = DCGP_CUDA;  // as in TORCH_CUDA_ARCH_LIST
  module.def("cuda_runtime_version", cuda_runtime_version);
  module.def("cuda_driver_version", cuda_driver_version);
#else
  module.attr("CUDA_ARCHITECTURES") = "";
#endif
}
