// The Python module. It takes addresses and sizes, and does not link libtorch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <map>
#include <string>

#include "params.h"

namespace py = pybind11;

namespace dcgp {
namespace {

using Addresses = std::map<std::string, uintptr_t>;

const std::map<std::string, Op> kOps = {
    {"rbf", Op::rbf},
    {"sum", Op::sum},
    {"diag", Op::diag},
    {"gram", Op::gram},
    {"conditional", Op::conditional},
    {"whitener", Op::whitener},
    {"spread", Op::spread},
};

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

template <class T>
Tensors<T> tensors(const Addresses& addresses) {
  auto at = [&](const char* name) {
    const auto entry = addresses.find(name);
    return entry == addresses.end() ? nullptr : reinterpret_cast<T*>(entry->second);
  };
  return {at("x"),        at("x2"),     at("z"),        at("w"),    at("lengthscale"),
          at("variance"), at("jitter"), at("whitener"), at("q_mu"), at("q_diag"),
          at("q_lower"),  at("out"),    at("excess"),   at("saved")};
}

void* ask_python(void* allocate, size_t bytes) {
  py::gil_scoped_acquire gil;
  return reinterpret_cast<void*>((*static_cast<py::function*>(allocate))(bytes).cast<uintptr_t>());
}

void run(const Backend& backend, const std::string& name, bool backward, bool is_double,
         const std::array<Index, 10>& sizes, const Addresses& values, const Addresses& grads,
         py::function allocate, int threads, int device, uintptr_t stream, Index chunk_bytes) {
  const Shape shape{sizes[0], sizes[1], sizes[2], sizes[3], sizes[4],
                    sizes[5], sizes[6], sizes[7], sizes[8], sizes[9]};
  const Op op = kOps.at(name);
  Workspace workspace(ask_python, &allocate);
  auto call = [&](auto zero) {
    using T = decltype(zero);
    return Call<T>{op,
                   backward,
                   shape,
                   tensors<T>(values),
                   tensors<T>(grads),
                   &workspace,
                   threads,
                   device,
                   reinterpret_cast<void*>(stream),
                   chunk_bytes};
  };
  py::gil_scoped_release released;
  is_double ? backend.run_double(call(0.0)) : backend.run_float(call(0.0f));
}

}  // namespace
}  // namespace dcgp

PYBIND11_MODULE(DCGP_MODULE, module) {
  using namespace dcgp;
  py::class_<Backend>(module, "Backend", py::module_local()).def("run", run);
  module.attr("BACKENDS") = backends();
  module.attr("SAVED_ALIGN") = kSavedAlign;
#ifdef DCGP_CUDA
  module.attr("CUDA_ARCHITECTURES") = DCGP_CUDA;  // as in TORCH_CUDA_ARCH_LIST
  module.def("cuda_runtime_version", cuda_runtime_version);
  module.def("cuda_driver_version", cuda_driver_version);
#else
  module.attr("CUDA_ARCHITECTURES") = "";
#endif
}
