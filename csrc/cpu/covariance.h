// k(Z, patches) for one tile, and its backward pass: what rbf, sum, conditional and layer share.
// A tile has a row for each patch and a column for each inducing patch.
#pragma once

#include <sys/mman.h>

#include "images.h"
#include "lockstep.h"
#include "winograd.h"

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

// Distances are kept where they cost more to redo than to read.
inline Index saved_distances(const Shape& s) { return s.depth() >= 64 ? saved_values(s) : 0; }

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

// |a - b|^2 from a . b and |a|^2 + |b|^2.
template <class V>
DCGP_INLINE V squared_distance(V dot, V norms) {
  return at_least(multiply_add(dot, -2 - V{}, norms), V{});
}

// Each channel's mean over Z. Taking it off both sides keeps norms and dot products from
// cancelling. Rounded values stay as they are.
template <class T>
T* centre_of(const Call<T>& call) {
  const Shape& s = call.shape;
  const Index depth = s.depth(), area = s.patch_h * s.patch_w;
  T *centre = call.workspace->template take<T>(s.channels + depth), *sums = centre + s.channels;
  clear(centre, s.channels + depth);
  if (s.rounded) return centre;
  for (Index i = 0; i < s.m; ++i) add(sums, call.value.z + i * depth, depth);
  for (Index c = 0; c < s.channels; ++c) {
    T* own = sums + c * area;
    const T mean = total_of(area, [&](Index i) { return own[i]; }) / (s.m * area);
    centre[c] = __builtin_isfinite(mean) ? mean : 0;
    for (Index i = 0; i < area; ++i) own[i] = centre[c];
  }
  return centre;  // followed by a whole patch of it
}

// The squared distances and the slopes are there only in a backward pass.
template <class T>
struct Kernels {
  Matrix<T> squared, values;
  Matrix<T> slopes;  // times the variance, like the values; null if the two are equal
};

template <class T>
class Covariance {
  const Call<T>& call_;
  const Index m_, depth_;
  const bool cached_, multiplies_, keeps_slopes_;

 public:
  const bool pairs;
  const T* const centre;
  const Images<T> images;
  const Matrix<T> z;  // (M, D), centred or rounded like the images
  Winograd<T> winograd;

  // With `save`, the forward pass leaves its squared distances in `saved`, if there is one.
  Covariance(const Call<T>& call, const Tiling& tiling, bool save)
      : call_(call),
        m_(call.shape.m),
        depth_(call.shape.depth()),
        cached_(save && call.value.saved),
        multiplies_(!(cached_ && call.backward)),
        keeps_slopes_(call.backward && has_own_slopes(call.shape)),
        pairs(multiplies_pairs<T>(call.shape)),
        centre(centre_of(call)),
        images(call, tiling, centre, multiplies_),
        z(take_matrix<T>(*call.workspace, m_, depth_)),
        winograd(call, tiling, centre),
        scratch_(*call.workspace, tiling.workers,
                 (1 + keeps_slopes_ + (call.backward && !cached_)) * tiling.rows, m_),
        rows_(tiling.rows) {
    if (call.value.saved && !call.backward)
      ask_for_huge_pages(call.value.saved, saved_values(call.shape) * sizeof(T));
    if (multiplies_) columns_ = take_matrix<T>(*call.workspace, depth_ + 1, m_);
    parallel_for(call.threads, ceil_div(m_, kLanes<T>), [&](Index panel) {
      prepare(panel * kLanes<T>, lesser(kLanes<T>, m_ - panel * kLanes<T>));
    });
    if (winograd.wanted && multiplies_) winograd.prepare_products(columns_);
    if (winograd.wanted && call.backward && call.grad.x) winograd.prepare_pixel_gradients(z);
  }

  void reset(Index worker) const {
    images.reset(worker);
    winograd.reset(worker);
  }

  // The values lie in the worker's own tile of memory, which the caller may then use.
  Kernels<T> operator()(const Tile& tile) const {
    images.load_tile(tile);
    if (tile.group.opens) winograd.open(tile);
    const Matrix<T> k = scratch_[tile.worker];
    const Matrix<T> slopes = keeps_slopes_ ? k.from(rows_) : Matrix<T>{};
    const Matrix<T> squared =
        cached_ ? saved_rows(call_, tile) : k.from((call_.backward + keeps_slopes_) * rows_);
    const Matrix<T> dots = winograd.serves(tile) ? winograd.rows(tile) : cached_ ? k : squared;
    auto evaluate = [&](auto distance_at) {
      with_covariance(call_.shape.kernel, [&](auto functor) {
        evaluate_rows(functor, k, slopes, tile.count, distance_at);
      });
    };
    if (!multiplies_) {
      evaluate([=](Index p, Index j) { return load(squared[p] + j); });
      return {squared, k, slopes};
    }
    if (winograd.serves(tile)) {
      if (tile.group.opens) winograd.multiply(tile);
    } else if (pairs) {
      product<PairDotOf<T>>(dots, images.patches_of_paired_channels(tile), columns_, tile.count, m_,
                            images.paired_depth());
    } else {
      product(dots, images.patches(tile), columns_, tile.count, m_, depth_);
    }
    const bool keeps = cached_ || call_.backward;
    evaluate([=, x_norms = images.norms(tile), z_norms = columns_[depth_]](Index p, Index j) {
      const Vec<T> distance =
          squared_distance(load(dots[p] + j), *x_norms.row(p) + load(z_norms + j));
      if (keeps) store(squared[p] + j, distance);
      return distance;
    });
    return {squared, k, slopes};
  }

 private:
  // Fills k, and the slopes unless they are null, from distance_at(row, column). It is not inlined,
  // so that the compiler fits each functor's loop to the registers by itself.
  template <class Functor, class DistanceAt>
  __attribute__((noinline)) void evaluate_rows(Functor functor, Matrix<T> k, Matrix<T> slopes,
                                               Index rows, DistanceAt distance_at) const {
    const Vec<T> variance = splat(*call_.value.variance);
    const Vec<T> scale =
        splat(T(distance_scale<Functor, double>(functor, *call_.value.lengthscale)));
    auto rows_from = [=, m = m_](Index p, auto together) __attribute__((always_inline)) {
      constexpr int count = together;
      for (Index j = 0; j < m; j += kLanes<T>) {
        Lockstep<T, count> t;
#pragma GCC unroll 8
        for (int i = 0; i < count; ++i) t[i] = distance_at(p + i, j) * scale;
        const Correlation<Lockstep<T, count>> correlation = functor(t);
#pragma GCC unroll 8
        for (int i = 0; i < count; ++i) store(k[p + i] + j, variance * correlation.value[i]);
        if (Functor::kSlopeIsValue || !slopes.data) continue;
#pragma GCC unroll 8
        for (int i = 0; i < count; ++i) store(slopes[p + i] + j, variance * correlation.slope[i]);
      }
    };
    constexpr std::integral_constant<int, kVectorRegisters == 32 ? 6 : 3> kTogether;
    Index p = 0;
    for (; p + kTogether <= rows; p += kTogether) rows_from(p, kTogether);
    for (; p < rows; ++p) rows_from(p, std::integral_constant<int, 1>());
  }

  // One vector's worth of inducing patches.
  void prepare(Index first, Index count) const {
    const Shape& s = call_.shape;
    for (Index i = first; i < first + count; ++i) {
      const T* given = call_.value.z + i * depth_;
      if (s.rounded)
        map(z[i], depth_, [](Vec<T> value) { return rounded(value); }, given);
      else
        map(z[i], depth_, [](Vec<T> a, Vec<T> b) { return a - b; }, given, centre + s.channels);
    }
    if (!multiplies_) return;
    const Matrix<T> panel = columns_.from(0, first);
    for (Index d = 0; count < kLanes<T> && d < depth_; ++d) store(panel[d], Vec<T>{});
    transpose(panel, z.from(first), count, depth_);
    const Strided<T> lanes{panel.data, 0, panel.pitch};
    Vec<T> norms;
    if (pairs) {
      for (Index c = 0, area = s.patch_h * s.patch_w; c < s.channels; c += 2)
        for (Index i = 0; i < area; ++i)
          store(panel[c / 2 * area + i],
                paired(load(panel[c * area + i]),
                       c + 1 < s.channels ? load(panel[(c + 1) * area + i]) : Vec<T>{}));
      squared_norms<PairDotOf<T>>(&norms, lanes, 1, images.paired_depth());
    } else {
      squared_norms(&norms, lanes, 1, depth_);
    }
    store(panel[depth_], norms);
  }

  const PerWorker<T> scratch_;
  const Index rows_;
  Matrix<T> columns_;  // (D + 1, M): Z^T, then its squared norms
};

// The gradient that arrives at one patch's kernel values: weight * row, zero in the padding.
template <class T>
struct Upstream {
  const T* row;
  T weight;
};

// With G = dk * variance * slope / lengthscale^2:
//   dz_m = sum_p G_pm (x_p - z_m),  dx_p = sum_m G_pm (z_m - x_p),
//   dlengthscale = sum G |x_p - z_m|^2 / lengthscale,  dvariance = sum dk * k / variance.
// For products of pairs, G is rounded as well.
template <class T>
class CovarianceGradient {
 public:
  const ImageGradient<T> pixels;

  CovarianceGradient(const Call<T>& call, const Tiling& tiling, const Covariance<T>& covariance)
      : pixels(call, tiling, covariance.images),
        call_(call),
        covariance_(covariance),
        m_(call.shape.m),
        depth_(call.shape.depth()),
        scalars_(*call.workspace, tiling.workers, 1, 2),
        sums_(*call.workspace, tiling.workers, 2, tiling.rows) {
    if (call.grad.z) dz_ = PerWorker<T>(*call.workspace, tiling.workers, depth_ + 1, m_);
    if (call.grad.x) z_rows_ = pixels.pack_rows(covariance.z, m_, covariance.pairs);
    if (!covariance.pairs) return;
    packed_ = PerWorker<T>(*call.workspace, tiling.workers, tiling.rows, m_);
    leaders_ = PerWorker<Index>(*call.workspace, tiling.workers, 1, tiling.rows);
  }

  void reset(Index worker) const {
    covariance_.reset(worker);
    dz_.reset(worker);
    scalars_.reset(worker);
  }

  // Adds one tile, given upstream(p) for each patch, and overwrites k's values. Between opening and
  // closing the pixels' gradient it calls more(). With Totals, returns each sum_m row_m * k_pm.
  template <bool Totals = false, class UpstreamOf, class More>
  const T* add_tile(const Tile& tile, Kernels<T> k, UpstreamOf upstream, More more) const {
    const Winograd<T>& winograd = covariance_.winograd;
    const Matrix<T> g = k.values;
    const T *g_sums = sums_[tile.worker][0], *totals = sums_[tile.worker][1];
    if (k.slopes.data)
      write_g<Totals, true>(tile, k, upstream);
    else
      write_g<Totals, false>(tile, k, upstream);
    if (call_.grad.z) pull_inducing(tile, g);
    if (call_.grad.x) {
      pixels.open(tile);
      if (!winograd.serves(tile)) pull_patches(tile, g);
      more();
      pixels.close(tile, g_sums);
    }
    if (winograd.serves(tile)) {
      copy(winograd.rows(tile).data, g.data, tile.count * g.pitch);
      if (tile.group.closes) winograd.add_gradients(tile);
    }
    return totals;
  }

  void finish() const {
    const Tensors<T>& grad = call_.grad;
    const double *scalars = scalars_.total(0), lengthscale = *call_.value.lengthscale;
    if (grad.lengthscale)
      *grad.lengthscale = scalars[0] / (lengthscale * lengthscale * lengthscale);
    if (grad.variance) *grad.variance = scalars[1] / *call_.value.variance;
    pixels.finish();
    if (!grad.z) return;
    if (covariance_.winograd.wanted) covariance_.winograd.finish(dz_[0]);
    const T* g_sums = dz_.total(depth_);
    const Index span = padded<T>(ceil_div(depth_, call_.threads));
    parallel_for(call_.threads, ceil_div(depth_, span), [&](Index part) {
      const Index begin = part * span, count = lesser(span, depth_ - begin);
      for (Index d = begin; d < begin + count; ++d) dz_.total(d);
      transpose(Matrix<T>{grad.z + begin, depth_}, dz_[0].from(begin), count, m_);
      for (Index i = 0; i < m_; ++i) {
        T* dz = grad.z + i * depth_ + begin;
        map(
            dz, count, [sum = g_sums[i]](Vec<T> pull, Vec<T> z) { return pull - sum * z; }, dz,
            covariance_.z[i] + begin);
      }
    });
  }

 private:
  // Puts G in place of k's values, and adds up what the scalars' gradients need.
  template <bool Totals, bool OwnSlopes, class UpstreamOf>
  DCGP_INLINE void write_g(const Tile& tile, Kernels<T> k, UpstreamOf upstream) const {
    const Matrix<T> g = k.values;
    const T inverse_square = 1 / (*call_.value.lengthscale * *call_.value.lengthscale);
    T *g_sums = sums_[tile.worker][0], *totals = sums_[tile.worker][1];
    const bool rounds = covariance_.pairs, by_patch = call_.grad.x;
    WideSum<T> all, moments;
    Vec<T> recent{}, recent_moment{};
    for (Index p = 0, m = m_, count = tile.count; p < count; ++p) {
      const Upstream<T> dk = upstream(p);
      const Vec<T> factor = splat(dk.weight * inverse_square);
      Vec<T> sum{}, moment{}, g_sum{};
      for (Index j = 0; j < m; j += kLanes<T>) {
        const Vec<T> of_value = load(dk.row + j) * load(g[p] + j);
        const Vec<T> of_slope = OwnSlopes ? load(dk.row + j) * load(k.slopes[p] + j) : of_value;
        const Vec<T> entry =
            kHasPairs<T> && rounds ? rounded(of_slope * factor) : of_slope * factor;
        sum += of_value, g_sum += entry;
        moment = multiply_add(of_slope, load(k.squared[p] + j), moment);
        store(g[p] + j, entry);
        __builtin_prefetch(k.squared[p + count] + j, 0, 2);  // the next tile's, if they were saved
      }
      recent = multiply_add(sum, splat(dk.weight), recent);
      recent_moment = multiply_add(moment, splat(dk.weight), recent_moment);
      if (p % 4 == 3 || p + 1 == count) {
        all.add(recent, 1), moments.add(recent_moment, 1);
        recent = recent_moment = Vec<T>{};
      }
      if constexpr (Totals) totals[p] = sum_lanes<T>(sum);
      if (by_patch) g_sums[p] = sum_lanes<T>(g_sum);
    }
    scalars_[tile.worker].data[0] += moments.total();
    scalars_[tile.worker].data[1] += all.total();
  }

  void pull_inducing(const Tile& tile, Matrix<T> g) const {
    const Matrix<T> dz = dz_[tile.worker];
    if (!covariance_.pairs) {
      const Gathered<T> x = covariance_.images.patches(tile);
      const Rows rows(covariance_.winograd.serves(tile) ? depth_ : 0, depth_ + 1);
      return product(dz, Gathered<T>{x.data, x.columns, x.rows}, g, rows, m_, tile.count, kAdd);
    }
    // A patch shares a word with the next if that is its neighbour to the right.
    const Gathered<T> x = covariance_.images.patches_beside_neighbours(tile);
    const Matrix<T> packed = packed_[tile.worker];
    Index *leaders = leaders_[tile.worker].data, count = 0;
    for (Index p = 0, m = m_; p < tile.count; ++p, ++count) {
      const bool both = p + 1 < tile.count && x.rows[p + 1] == x.rows[p] + call_.shape.stride_w;
      for (Index j = 0; j < m; j += kLanes<T>)
        store(packed[count] + j, paired(load(g[p] + j), both ? load(g[p + 1] + j) : Vec<T>{}));
      leaders[count] = x.rows[p], p += both;
    }
    product<PairDotOf<T>>(dz, Gathered<T>{x.data, x.columns, leaders}, packed, depth_ + 1, m_,
                          count, kAdd);
  }

  void pull_patches(const Tile& tile, Matrix<T> g) const {
    if (!covariance_.pairs) return pixels.add_product(tile, g, z_rows_, m_);
    const Matrix<T> packed = packed_[tile.worker];
    for (Index p = 0, m = m_, count = tile.count; p < count; ++p)
      for (Index j = 0; j < m; j += kLanes<T>) store_neighbours(packed[p] + j / 2, load(g[p] + j));
    pixels.template add_product<PairDotOf<T>>(tile, packed, z_rows_, ceil_div(m_, 2));
  }

  const Call<T>& call_;
  const Covariance<T>& covariance_;
  const Index m_, depth_;
  const PerWorker<double> scalars_;  // for the lengthscale and the variance
  const PerWorker<T> sums_;
  PerWorker<T> dz_;   // (D + 1, M): X^T G, then the column sums of G
  Matrix<T> z_rows_;  // as `pixels` takes them
  PerWorker<T> packed_;
  PerWorker<Index> leaders_;
};

}  // namespace dcgp::DCGP_ISA
