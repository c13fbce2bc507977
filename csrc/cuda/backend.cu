// The CUDA back ends. They run on the caller's stream and device, read scalars from device memory
// and never synchronise, so a call can be captured in a graph.
#include "conditional.cuh"
#include "pairs.cuh"
#include "rbf.cuh"
#include "sum.cuh"

namespace dcgp {
namespace cuda {

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (device_ != previous_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (device_ != previous_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

template <class Policy>
void run(const Call<typename Policy::Real>& call) {
  const DeviceGuard guard(call.device);
  switch (call.op) {
    case Op::rbf:
      return call.backward ? rbf_backward<Policy>(call) : rbf_forward<Policy>(call);
    case Op::sum:
      return call.backward ? sum_backward<Policy>(call) : sum_forward<Policy>(call);
    case Op::diag:
    case Op::gram:
      return call.backward ? pairs_backward(call) : pairs_forward(call);
    case Op::conditional:
      return call.backward ? conditional_backward<Policy>(call) : conditional_forward<Policy>(call);
    case Op::whitener:
    case Op::spread:
      throw std::logic_error("on CUDA, the M x M algebra is left to torch");
  }
}

}  // namespace cuda

const Backend cuda_fma_backend{cuda::run<cuda::Fma<float>>, cuda::run<cuda::Fma<double>>};
const Backend cuda_tf32_backend{cuda::run<cuda::Tf32x3>, cuda::run<cuda::Fma<double>>};

int cuda_runtime_version() { return CUDART_VERSION; }

int cuda_driver_version() {
  int version = 0;
  cuda::check(cudaDriverGetVersion(&version));
  return version;
}

}  // namespace dcgp
