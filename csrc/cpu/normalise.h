// The last part of a hidden layer: each channel of `out` gets a mean of zero and a variance of one.
#pragma once

#include "tiles.h"

namespace dcgp::DCGP_ISA {

template <class T>
class Normalising {
 public:
  const bool wanted;

  Normalising(const Call<T>& call, Index blocks)
      : wanted(call.shape.by_batch || call.value.running_mean),
        call_(call),
        images_(call.shape.draws * call.shape.n),
        channels_(call.shape.r),
        blocks_(blocks),
        workers_(lesser(call.threads, images_)),
        rows_(take_matrix<T>(*call.workspace, 3, channels_)) {
    clear(rows_.data, 3 * rows_.pitch);
  }

  // In place. A backward pass needs `scales`, which may be null.
  void forward(T* scales) const {
    T *out = call_.value.out, *mean = rows_[0], *scale = rows_[1];
    // Less its first value, a channel's sums do not cancel.
    for (Index r = 0; r < channels_; ++r) mean[r] = out[r * blocks_];
    const double* sums =
        !call_.shape.by_batch ? nullptr : means_of([&, first = spread(mean)](Index at, Index i) {
          const double value = double(out[at]) - first[i];
          return Normals<double>{value, value * value};
        });
    for (Index r = 0, count = images_ * blocks_; r < channels_; ++r) {
      const T var = sums ? sums[channels_ + r] - sums[r] * sums[r] : call_.value.running_var[r];
      mean[r] = sums ? mean[r] + sums[r] : call_.value.running_mean[r];
      scale[r] = normalising_scale(var);
      if (!sums) continue;
      call_.value.statistics[r] = mean[r];
      call_.value.statistics[channels_ + r] = var * (double(count) / (count - 1));
    }
    if (scales) copy(scales, scale, channels_);
    for_each_image([&, means = spread(mean), factors = spread(scale)](Index, Index first) {
      map(
          out + first, size(), [](Vec<T> y, Vec<T> m, Vec<T> f) { return (y - m) * f; },
          out + first, means, factors);
    });
  }

  void start_backward(const T* scales) const {
    copy(rows_[2], scales, channels_);
    if (!call_.shape.by_batch) return;
    const double* sums = means_of([dy = call_.grad.out, y = call_.value.out](Index at, Index) {
      return Normals<double>{dy[at], double(dy[at]) * y[at]};
    });
    for (Index r = 0; r < channels_; ++r) rows_[0][r] = sums[r], rows_[1][r] = sums[channels_ + r];
  }

  // For the channels from r on.
  DCGP_INLINE Vec<T> backward(Vec<T> dy, Vec<T> y, Index r) const {
    return before_normalising(dy, y, load(rows_[0] + r), load(rows_[1] + r), load(rows_[2] + r));
  }

 private:
  Index size() const { return channels_ * blocks_; }

  // An image that has one value in each channel.
  const T* spread(const T* values) const {
    T* image = call_.workspace->template take<T>(size());
    for (Index r = 0; r < channels_; ++r)
      map(image + r * blocks_, blocks_, [value = values[r]] { return splat(value); });
    return image;
  }

  template <class Body>
  void for_each_image(Body body) const {
    parallel_for(call_.threads, workers_, [&](Index worker) {
      for (Index i = images_ * worker / workers_; i < images_ * (worker + 1) / workers_; ++i)
        body(worker, i * size());
    });
  }

  // (2, R): each channel's means of both terms(offset in the batch, offset in the image).
  template <class Terms>
  const double* means_of(Terms terms) const {
    const PerWorker<double> sums(*call_.workspace, workers_, 2, size());
    const PerWorker<double> means(*call_.workspace, workers_, 1, 2 * channels_);
    parallel_for(call_.threads, workers_, [&, terms](Index worker) {
      sums.reset(worker);
      double *first = sums[worker][0], *second = sums[worker][1];
      const Index count = size(), end = images_ * (worker + 1) / workers_;
      for (Index image = images_ * worker / workers_; image < end; ++image) {
#pragma omp simd
        for (Index i = 0; i < count; ++i) {
          first[i] += terms(image * count + i, i).first;
          second[i] += terms(image * count + i, i).second;
        }
      }
      for (Index r = 0; r < 2 * channels_; ++r) {
        const double* own =
            r < channels_ ? first + r * blocks_ : second + (r - channels_) * blocks_;
        means[worker].data[r] =
            total_of(blocks_, [=](Index i) { return own[i]; }) / (images_ * blocks_);
      }
    });
    return means.total(0);
  }

  const Call<T>& call_;
  const Index images_, channels_, blocks_, workers_;
  const Matrix<T> rows_;
};

}  // namespace dcgp::DCGP_ISA
