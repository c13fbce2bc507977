// The Python module. It takes addresses and sizes, and does not link libtorch.
#include <pybind11/pybind11.h>

#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "covariance.h"
#include "params.h"

namespace py = pybind11;

namespace dcgp {
namespace {

// A field of Shape or of Tensors. One that is no double is an integer or a pointer, of the same
// size.
struct Field {
  size_t offset;
  bool is_real;
};
using Fields = std::unordered_map<std::string_view, Field>;
static_assert(sizeof(Index) == sizeof(void*));

// One field to a line.
#define FIELD(name)                                                                 \
  {                                                                                 \
    #name, { offsetof(Shape, name), std::is_same_v<decltype(Shape::name), double> } \
  }
const Fields kSizes = {
    // clang-format off
    FIELD(n),
    FIELD(channels),
    FIELD(height),
    FIELD(width),
    FIELD(patch_h),
    FIELD(patch_w),
    FIELD(stride_h),
    FIELD(stride_w),
    FIELD(m),
    FIELD(r),
    FIELD(lower),
    FIELD(kernel),
    FIELD(axes),
    FIELD(draws),
    FIELD(noises),
    FIELD(pad_h),
    FIELD(pad_w),
    FIELD(pool_h),
    FIELD(pool_w),
    FIELD(max_h),
    FIELD(max_w),
    FIELD(by_batch),
    FIELD(rounded),
    FIELD(means),
    FIELD(cutout),
    FIELD(points),
    FIELD(smoothing),
    FIELD(rate),
    FIELD(held),
    FIELD(warm_up),
    FIELD(beta2),
    FIELD(max_grad_norm),
    FIELD(tile),
    FIELD(warp_tile),
    FIELD(stages),
    FIELD(splits),
    FIELD(fetches),
    // clang-format on
};
#undef FIELD

#define FIELD(name)                                  \
  {                                                  \
    #name, { offsetof(Tensors<float>, name), false } \
  }
const Fields kTensors = {
    // clang-format off
    FIELD(x),
    FIELD(x2),
    FIELD(z),
    FIELD(w),
    FIELD(lengthscale),
    FIELD(variance),
    FIELD(jitter),
    FIELD(whitener),
    FIELD(raw_w),
    FIELD(locations),
    FIELD(log_position_lengthscale),
    FIELD(q_mu),
    FIELD(q_diag),
    FIELD(q_lower),
    FIELD(mean),
    FIELD(var),
    FIELD(noise),
    FIELD(out),
    FIELD(log_lengthscale),
    FIELD(log_variance),
    FIELD(log_q_diag),
    FIELD(raw_q_lower),
    FIELD(filter),
    FIELD(key),
    FIELD(running_mean),
    FIELD(running_var),
    FIELD(statistics),
    FIELD(level),
    FIELD(deviation),
    FIELD(flips),
    FIELD(cuts),
    FIELD(quadrature),
    FIELD(entropy),
    FIELD(first),
    FIELD(second),
    FIELD(bytes),
    FIELD(moves),
    FIELD(labels),
    FIELD(steps),
    FIELD(age),
    FIELD(left),
    FIELD(elbo_sum),
    FIELD(saved),
    // clang-format on
};
#undef FIELD

// Fills a struct from a dict of numbers by the names of its fields. The other fields are zero.
template <class Struct>
Struct from_names(py::handle given, const Fields& fields) {
  Struct filled{};
  for (const auto& [key, value] : py::cast<py::dict>(given)) {
    const auto name = py::cast<std::string_view>(key);
    const auto field = fields.find(name);
    if (field == fields.end()) throw py::key_error("params.h has no field " + std::string(name));
    auto write = [&](auto number) {
      std::memcpy(reinterpret_cast<char*>(&filled) + field->second.offset, &number, sizeof number);
    };
    field->second.is_real ? write(py::cast<double>(value)) : write(py::cast<Index>(value));
  }
  return filled;
}

template <class... Functors>
py::tuple names_of(FunctorList<Functors...>) {
  return py::make_tuple(Functors::kName...);
}

template <class... Functors>
constexpr Index length_of(FunctorList<Functors...>) {
  return sizeof...(Functors);
}

// A graph that another build exported may name a covariance function that this one lacks.
Shape shape_from(py::handle sizes) {
  const Shape shape = from_names<Shape>(sizes, kSizes);
  if (shape.kernel < 0 || shape.kernel >= length_of(Covariances{}))
    throw py::value_error("this build has no covariance function " + std::to_string(shape.kernel));
  return shape;
}

template <class T>
const Operator<T>& find(const Operator<T>* list, std::string_view name) {
  for (; list->name; ++list)
    if (list->name == name) return *list;
  throw py::value_error("this back end has no operator " + std::string(name));
}

// The back ends that were built and that this processor can run; the CPU's go fastest first.
py::dict backends() {
  py::dict usable;
  auto add = [&](const char* name, const Backend& backend) {
    usable[name] = py::cast(&backend, py::return_value_policy::reference);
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
  return usable;
}

void* ask_python(void* allocate, size_t bytes) {
  py::gil_scoped_acquire gil;
  return reinterpret_cast<void*>((*static_cast<py::function*>(allocate))(bytes).cast<uintptr_t>());
}

template <class T>
Index saved_by(const Operator<T>& op, const Shape& shape) {
  return op.saved ? round_up(op.saved(shape), kSavedAlign) : 0;
}

// Calls that go together share one buffer.
Index saved(const Backend& backend, std::string_view name, bool is_double, const py::list& sizes) {
  Index total = 0;
  for (py::handle each : sizes) {
    const Shape shape = shape_from(each);
    total += is_double ? saved_by(find(backend.doubles, name), shape)
                       : saved_by(find(backend.floats, name), shape);
  }
  return total;
}

template <class T>
void run_as(const Operator<T>& op, const Call<T>& common, const py::list& sizes,
            const py::list& values, const py::list& grads) {
  std::vector<Call<T>> calls(sizes.size(), common);
  T* saved = nullptr;
  for (size_t i = 0; i < calls.size(); ++i) {
    Call<T>& call = calls[i];
    call.shape = shape_from(sizes[i]);
    call.value = from_names<Tensors<T>>(values[i], kTensors);
    if (call.backward) call.grad = from_names<Tensors<T>>(grads[i], kTensors);
    if (i == 0) saved = call.value.saved;
    const Index count = saved ? saved_by(op, call.shape) : 0;
    call.value.saved = count ? saved : nullptr;
    saved += count;
    if (i > 0) calls[i - 1].next = &call;
  }
  py::gil_scoped_release released;
  common.backward ? op.backward(calls.at(0)) : op.forward(calls.at(0));
}

// Each list has a dict for each call. `grads` is empty for a forward pass.
void run(const Backend& backend, std::string_view name, bool is_double, const py::list& sizes,
         const py::list& values, const py::list& grads, uintptr_t block, Index block_bytes,
         py::function allocate, int threads, int device, uintptr_t stream, Index chunk_bytes) {
  Workspace workspace(reinterpret_cast<char*>(block), block_bytes, ask_python, &allocate);
  void* const queue = reinterpret_cast<void*>(stream);
  auto run_from = [&](const auto* list) {
    run_as(find(list, name),
           {!grads.empty(), {}, {}, {}, &workspace, threads, device, queue, chunk_bytes, nullptr},
           sizes, values, grads);
  };
  is_double ? run_from(backend.doubles) : run_from(backend.floats);
}

}  // namespace
}  // namespace dcgp

PYBIND11_MODULE(DCGP_MODULE, module) {
  using namespace dcgp;
  py::class_<Backend>(module, "Backend", py::module_local()).def("run", run).def("saved", saved);
  module.attr("BACKENDS") = backends();
  module.attr("COVARIANCES") = names_of(Covariances{});
#ifdef DCGP_X86
  // AMD's have twice float32's rate. Intel's published throughput is no higher than float32's.
  module.attr("FAST_BFLOAT16") = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  module.attr("FAST_BFLOAT16") = false;
#endif
#ifdef DCGP_CUDA
  module.attr("CUDA_ARCHITECTURES") = DCGP_CUDA;  // as in TORCH_CUDA_ARCH_LIST
  module.def("cuda_runtime_version", cuda_runtime_version);
  module.def("cuda_driver_version", cuda_driver_version);
#else
  module.attr("CUDA_ARCHITECTURES") = "";
#endif
}
