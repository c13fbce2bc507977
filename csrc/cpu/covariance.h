// k(Z, patches) for one tile, and its backward pass: what rbf, sum and conditional share.
// A tile has a row for each patch and a column for each inducing patch.
#pragma once

#include <sys/mman.h>

#include "product.h"
#include "tiles.h"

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

// `saved` has a row for each patch, and a column for each inducing patch.
inline Index saved_values(const Shape& s) {
  return round_up(s.patches(), kSavedAlign) * round_up(s.m, kSavedAlign);
}

// Dot products are kept where they cost more to redo than to read.
inline Index saved_dots(const Shape& s) { return s.depth() >= 64 ? saved_values(s) : 0; }

// What saves little time is kept only up to 24 MB.
template <class T>
Index if_modest(Index values) {
  return values * sizeof(T) <= 24 << 20 ? values : 0;
}

// The rows of `saved` that belong to a tile.
template <class T>
Matrix<T> saved_rows(const Call<T>& call, const Tile& tile) {
  return Matrix<T>{call.value.saved, round_up(call.shape.m, kSavedAlign)}.from(tile.first);
}

// A tile's dot products and norms, from which distances and kernel values follow.
template <class T>
struct Distances {
  Matrix<T> dots;
  const T* z_norms;
  T scale;
  T x_norms[kTile];

  // The same for one patch, small enough to stay in registers.
  struct Row {
    const T *dots, *z_norms;
    Vec<T> x_norm, scale;

    DCGP_INLINE Vec<T> squared(Index j) const {
      const Vec<T> norms = x_norm + load(z_norms + j);
      return at_least(multiply_add(load(dots + j), splat(T(-2)), norms), Vec<T>{});
    }
    DCGP_INLINE Vec<T> correlation(Vec<T> squared) const {
      return exp2_negative<T>(squared * scale);
    }
    DCGP_INLINE Vec<T> correlation(Index j) const { return correlation(squared(j)); }
  };

  Row operator[](Index p) const { return {dots[p], z_norms, splat(x_norms[p]), splat(scale)}; }
};

template <class T>
class Covariance {
 public:
  // With `save_dots`, the forward pass leaves its dot products in `saved`, if there is one.
  Covariance(const Call<T>& call, const Tiling& tiling, bool save_dots)
      : call_(call),
        m_(call.shape.m),
        depth_(call.shape.depth()),
        cached_(save_dots && call.value.saved),
        offsets_(call.workspace->template take<Index>(depth_)),
        z_norms_(call.workspace->template take<T>(padded<T>(m_))),
        scratch_(*call.workspace, tiling.workers, kTile, m_) {
    const Shape& s = call.shape;
    if (call.value.saved && !call.backward)
      ask_for_huge_pages(call.value.saved, saved_values(s) * sizeof(T));
    for (Index c = 0, d = 0; c < s.channels; ++c)
      for (Index i = 0; i < s.patch_h; ++i)
        for (Index j = 0; j < s.patch_w; ++j) offsets_[d++] = (c * s.height + i) * s.width + j;
    if (!(cached_ && call.backward)) z_columns_ = pack_transposed(call, call.value.z, m_, depth_);
    clear(z_norms_, padded<T>(m_));
    parallel_bands(call.threads, m_, [&](Index begin, Index end) {
      const Strided<T> z{call.value.z + begin * depth_, depth_, 1};
      squared_norms(z_norms_ + begin, z, end - begin, depth_);
    });
  }

  const Index* offsets() const { return offsets_; }  // of each value in a patch, from its origin

  // The worker's own tile of memory. `distances` may use it, and `values` fills it.
  Matrix<T> scratch(const Tile& tile) const { return scratch_[tile.worker]; }

  Distances<T> distances(const Tile& tile) const {
    Distances<T> found;
    found.dots = cached_ ? saved_rows(call_, tile) : scratch(tile);
    found.z_norms = z_norms_;
    found.scale = exponent_scale(*call_.value.lengthscale);
    const Gathered<T> patches{call_.value.x, tile.origins, offsets_};
    find_norms(found.x_norms, tile, patches);
    if (z_columns_.data) product(found.dots, patches, z_columns_, tile.count, m_, depth_);
    return found;
  }

  Matrix<T> values(const Tile& tile) const { return values(distances(tile), tile, scratch(tile)); }

  Matrix<T> values(const Distances<T>& all, const Tile& tile, Matrix<T> k) const {
    const Vec<T> variance = splat(*call_.value.variance);
    for (Index p = 0, m = m_; p < tile.count; ++p) {
      const auto row = all[p];
      for (Index j = 0; j < m; j += kLanes<T>) store(k[p] + j, variance * row.correlation(j));
    }
    return k;
  }

 private:
  // Patches whose origins lie within one vector's length share a vector.
  void find_norms(T* norms, const Tile& tile, Gathered<T> patches) const {
    const Index last_start =
        call_.shape.n * call_.shape.pixels() - offsets_[depth_ - 1] - kLanes<T>;
    if (last_start < 0) return squared_norms(norms, patches, tile.count, depth_);
    Index starts[kTile], places[kTile], count = 0;
    for (Index p = 0; p < tile.count; ++p) {
      if (count == 0 || tile.origins[p] >= starts[count - 1] + kLanes<T>)
        starts[count++] = lesser(tile.origins[p], last_start);
      places[p] = (count - 1) * kLanes<T> + tile.origins[p] - starts[count - 1];
    }
    Vec<T> vectors[kTile];
    patches.rows = starts;
    squared_norms(vectors, patches, count, depth_);
    for (Index p = 0; p < tile.count; ++p) norms[p] = reinterpret_cast<T*>(vectors)[places[p]];
  }

  const Call<T>& call_;
  const Index m_, depth_;
  const bool cached_;
  Index* const offsets_;
  T* const z_norms_;
  const PerWorker<T> scratch_;
  Matrix<T> z_columns_;  // (D, M)
};

// The gradient that arrives at one patch's kernel values: weight * row, zero in the padding.
template <class T>
struct Upstream {
  const T* row;
  T weight;
};

// With G = dk * k / lengthscale^2:
//   dz_m = sum_p G_pm (x_p - z_m),  dx_p = sum_m G_pm (z_m - x_p),
//   dlengthscale = sum G |x_p - z_m|^2 / lengthscale,  dvariance = sum dk * k / variance.
template <class T>
class CovarianceGradient {
 public:
  CovarianceGradient(const Call<T>& call, const Tiling& tiling, const Covariance<T>& covariance)
      : call_(call),
        tiling_(tiling),
        covariance_(covariance),
        m_(call.shape.m),
        depth_(call.shape.depth()),
        dx_(*call.workspace, tiling, call.grad.x, call.shape.pixels()),
        scalars_(*call.workspace, tiling.workers, 1, 2) {
    if (call.grad.z) dz_ = PerWorker<T>(*call.workspace, tiling.workers, depth_ + 1, m_);
    if (call.grad.x) {
      const Index channels = call.shape.channels, area = depth_ / channels;
      z_rows_ = take_matrix<T>(*call.workspace, m_, depth_);
      parallel_bands(call.threads, m_, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i)
          transpose<T>({z_rows_[i], channels}, {call.value.z + i * depth_, area}, channels, area);
        clear_padding(z_rows_.from(begin), end - begin, depth_);
      });
      images_ = PerWorker<T>(*call.workspace, tiling.workers, 2, call.shape.pixels());
      pulls_ = PerWorker<T>(*call.workspace, tiling.workers, kTile, depth_);
    }
  }

  void reset(Index worker) const {
    dx_.reset(worker);
    dz_.reset(worker);
    scalars_.reset(worker);
  }

  // Adds one tile, given upstream(p) for each patch. Overwrites g, which may hold the upstream
  // rows. Sets totals[p] to sum_m row_m * k_pm; with KeepValues, also leaves k in the scratch tile.
  template <bool KeepValues = false, class UpstreamOf>
  void add_tile(const Tile& tile, const Distances<T>& all, Matrix<T> g, T* totals,
                UpstreamOf upstream) const {
    const Matrix<T> k = covariance_.scratch(tile);
    const T lengthscale = *call_.value.lengthscale, variance = *call_.value.variance;
    const T slope = variance / (lengthscale * lengthscale);
    double* scalars = scalars_[tile.worker].data;
    T g_sums[kTile];
    for (Index p = 0, m = m_; p < tile.count; ++p) {
      const auto row = all[p];
      const Upstream<T> dk = upstream(p);
      const Vec<T> factor = splat(dk.weight * slope);
      Vec<T> sum{}, moment{};
      for (Index j = 0; j < m; j += kLanes<T>) {
        const Vec<T> squared = row.squared(j), correlation = row.correlation(squared);
        const Vec<T> term = load(dk.row + j) * correlation;
        sum += term;
        moment = multiply_add(term, squared, moment);
        store(g[p] + j, term * factor);
        if constexpr (KeepValues) store(k[p] + j, correlation * variance);
      }
      const T total = sum_lanes<T>(sum);
      totals[p] = total * variance;
      g_sums[p] = total * factor[0];
      scalars[0] += double(sum_lanes<T>(moment)) * factor[0];
      scalars[1] += double(total) * dk.weight;
    }
    if (call_.grad.z) pull_inducing(tile, g);
    if (call_.grad.x) pull_patches(tile, g, g_sums);
  }

  void finish() const {
    const Tensors<T>& grad = call_.grad;
    const double* scalars = scalars_.total(0);
    if (grad.lengthscale) *grad.lengthscale = scalars[0] / *call_.value.lengthscale;
    if (grad.variance) *grad.variance = scalars[1];
    dx_.finish();
    if (!grad.z) return;
    const T* g_sums = dz_.total(depth_);
    parallel_bands(call_.threads, depth_, [&](Index begin, Index end) {
      for (Index d = begin; d < end; ++d) dz_.total(d);
      transpose(Matrix<T>{grad.z + begin, depth_}, dz_[0].from(begin), end - begin, m_);
      for (Index i = 0; i < m_; ++i) {
        T* __restrict dz = grad.z + i * depth_;
        const T *z = call_.value.z + i * depth_, sum = g_sums[i];
        for (Index d = begin; d < end; ++d) dz[d] -= sum * z[d];
      }
    });
  }

 private:
  void pull_inducing(const Tile& tile, Matrix<T> g) const {
    const Gathered<T> patches{call_.value.x, covariance_.offsets(), tile.origins};
    const T one = 1;
    const Matrix<T> dz = dz_[tile.worker];
    product(dz, patches, g, depth_, m_, tile.count, kAdd);
    product(dz.from(depth_), Strided<T>{&one, 0, 0}, g, 1, m_, tile.count, kAdd);
  }

  // With the channels last, each row of a patch is one run of values. So a worker keeps its current
  // image and that image's gradient in this order, from its first patch there to its last.
  void pull_patches(const Tile& tile, Matrix<T> g, const T* g_sums) const {
    const Shape& s = call_.shape;
    const Index channels = s.channels, plane = s.height * s.width, run = s.patch_w * channels;
    const Matrix<T> pulls = pulls_[tile.worker];
    const Matrix<T> x{images_[tile.worker][0], channels}, dx{images_[tile.worker][1], channels};
    product(pulls, plain(g), z_rows_, tile.count, depth_, m_);
    tile.for_each_image([&](Index first, Index length) {
      const Index image = tile.images[first], start = image * s.pixels(), end = first + length;
      if (tile.positions[first] == 0 || tile.first + first == tiling_.first_patch(tile.worker)) {
        transpose(x, Matrix<T>{call_.value.x + start, plane}, channels, plane);
        clear(dx.data, s.pixels());
      }
      for (Index p = first; p < end; ++p) {
        for (Index i = 0; i < s.patch_h; ++i) {
          const Index pixel = tile.origins[p] - start + i * s.width;
          const T *from = x[pixel], *pull = pulls[p] + i * run, sum = -g_sums[p];
          T* to = dx[pixel];
#pragma omp simd
          for (Index d = 0; d < run; ++d) to[d] += multiply_add(sum, from[d], pull[d]);
        }
      }
      if (tile.positions[first] + length == s.positions() ||
          tile.first + end == tiling_.first_patch(tile.worker + 1))
        transpose(Matrix<T>{dx_.row(tile.worker, image), plane}, dx, plane, channels);
    });
  }

  const Call<T>& call_;
  const Tiling& tiling_;
  const Covariance<T>& covariance_;
  const Index m_, depth_;
  const ImageSums<T> dx_;
  const PerWorker<double> scalars_;  // for the lengthscale and the variance
  PerWorker<T> dz_;                  // (D + 1, M): X^T G, then the column sums of G
  PerWorker<T> pulls_;               // (kTile, D): G Z
  Matrix<T> z_rows_;                 // (M, D), with the channels last
  PerWorker<T> images_;              // an image and its gradient, likewise
};

}  // namespace dcgp::DCGP_ISA
