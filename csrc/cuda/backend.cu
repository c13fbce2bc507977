// The CUDA back ends. They run on the caller's stream and device, read scalars from device memory
// and never synchronise, so a call can be captured in a graph.
#include "batch.cuh"
#include "classes.cuh"
#include "conditional.cuh"
#include "head.cuh"
#include "kl.cuh"
#include "layer.cuh"
#include "pairs.cuh"
#include "rbf.cuh"
#include "sum.cuh"
#include "update.cuh"
#include "whitener.cuh"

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

template <class T, void (*kPass)(const Call<T>&)>
void on_device(const Call<T>& call) {
  const DeviceGuard guard(call.device);
  kPass(call);
}

template <class Policy, class T = typename Policy::Real>
const Operator<T>* operators() {
  static const Operator<T> list[] = {
      {"rbf", on_device<T, rbf_forward<Policy>>, on_device<T, rbf_backward<Policy>>,
       rbf_saved<Policy>},
      {"sum", on_device<T, sum_forward<Policy>>, on_device<T, sum_backward<Policy>>,
       sum_saved<Policy>},
      {"diag", on_device<T, pairs_forward<T>>, on_device<T, pairs_backward<T>>, nullptr},
      {"gram", on_device<T, pairs_forward<T>>, on_device<T, pairs_backward<T>>, nullptr},
      {"conditional", on_device<T, conditional_forward<Policy>>,
       on_device<T, conditional_backward<Policy>>, conditional_saved<Policy>},
      {"layer", on_device<T, layer_forward<Policy>>, on_device<T, layer_backward<Policy>>,
       layer_saved<Policy>},
      {"batch", on_device<T, batch_forward<T>>, on_device<T, batch_backward<T>>, nullptr},
      {"softmax", on_device<T, classes_forward<T, Softmax>>, on_device<T, classes_backward<T>>,
       ClassRows<T>::count_saved},
      {"robust_max", on_device<T, classes_forward<T, RobustMax>>, on_device<T, classes_backward<T>>,
       ClassRows<T>::count_saved},
      {"softmax_moments", on_device<T, softmax_moments<T, false>>,
       on_device<T, softmax_moments<T, true>>, nullptr},
      {"update", nullptr, on_device<T, updating::update<T>>, nullptr},
      {"whitener", on_device<T, whitener<T>>, on_device<T, whitener<T>>, Whitening<T>::saved},
      {"kl", on_device<T, kl<T>>, on_device<T, kl<T>>, nullptr},
      {"head", on_device<T, head_forward<Policy>>, on_device<T, head_backward<Policy>>,
       head_saved<Policy>},
      {},
  };
  return list;
}

}  // namespace cuda

const Backend cuda_fma_backend{cuda::operators<cuda::Fma<float>>(),
                               cuda::operators<cuda::Fma<double>>()};
const Backend cuda_tf32_backend{cuda::operators<cuda::Tf32x3>(),
                                cuda::operators<cuda::Fma<double>>()};

int cuda_runtime_version() { return CUDART_VERSION; }

int cuda_driver_version() {
  int version = 0;
  cuda::check(cudaDriverGetVersion(&version));
  return version;
}

}  // namespace dcgp
