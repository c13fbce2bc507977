// The images of a worker's tile, padded and centred in its own memory, and their gradient.
#pragma once

#include "product.h"
#include "tiles.h"

namespace dcgp::DCGP_ISA {

// Calls body(channel, offset in an image, offset in a padded plane, length) for each stretch of an
// image that is unbroken in both.
template <class Body>
DCGP_INLINE void for_each_line(const Shape& s, Body body) {
  const Index lines = s.pad_w ? s.height : 1, length = s.height * s.width / lines;
  const Index step = s.padded_w(), first = s.pad_h * step + s.pad_w;
  for (Index c = 0, channels = s.channels; c < channels; ++c)
    for (Index y = 0; y < lines; ++y) body(c, (c * lines + y) * length, first + y * step, length);
}

// Each image has a slot of padded planes: its C channels, and a plane of ones. For products of
// pairs, the same again with each pixel beside the one a stride to its right, and then the channels
// two by two. Last comes the squared norm of the patch that starts at each pixel.
template <class T>
class Images {
 public:
  const Index plane;

  // `centre` has a value for each channel.
  Images(const Call<T>& call, const Tiling& tiling, const T* centre, bool with_norms)
      : plane(call.shape.padded_h() * call.shape.padded_w()),
        call_(call),
        tiling_(tiling),
        centre_(centre),
        pairs_(multiplies_pairs<T>(call.shape)),
        with_norms_(with_norms),
        beside_((call.shape.channels + 1) * plane),
        twos_(beside_ * (pairs_ && call.backward ? 2 : 1)),
        norms_(twos_ + (pairs_ && with_norms ? ceil_div(call.shape.channels, 2) * plane : 0)),
        slots_(*call.workspace, tiling.workers, tiling.slots, norms_ + plane + kLanes<T>),
        origins_(*call.workspace, tiling.workers, 1, tiling.rows),
        offsets_(call.workspace->template take<Index>(call.shape.depth() + 1)),
        starts_(call.workspace->template take<Index>(call.shape.positions())) {
    const Shape& s = call.shape;
    for (Index c = 0, d = 0; c < s.channels; ++c)
      for (Index i = 0; i < s.patch_h; ++i)
        for (Index j = 0; j < s.patch_w; ++j) offsets_[d++] = c * plane + i * s.padded_w() + j;
    offsets_[s.depth()] = s.channels * plane;
    if (!with_norms) return;
    // Patches whose corners lie within one vector's length share a vector of norms.
    for (Index y = 0, out_h = s.out_h(), out_w = s.out_w(); y < out_h; ++y) {
      for (Index x = 0; x < out_w; ++x) {
        const Index corner = y * s.stride_h * s.padded_w() + x * s.stride_w;
        if (!vectors_ || corner >= starts_[vectors_ - 1] + kLanes<T>) starts_[vectors_++] = corner;
      }
    }
    pending_ = PerWorker<Index>(*call.workspace, tiling.workers, 1, tiling.slots * vectors_);
  }

  void reset(Index worker) const {
    slots_.reset(worker);
    for (Index slot = 0; slot < tiling_.slots; ++slot) {
      T* to = slots_[worker][slot];
      for (Index c = 0, channels = call_.shape.channels; c <= channels; ++c)
        map(to + c * plane, plane,
            [value = c < channels ? -centre_[c] : 1] { return splat(value); });
    }
  }

  void load_tile(const Tile& tile) const {
    const Matrix<T> slots = slots_[tile.worker];
    Index *origins = origins_[tile.worker].data, *pending = pending_[tile.worker].data, count = 0;
    for (const Span& span : tile) {
      const Index base = span.slot * slots.pitch, *corners = tiling_.order.corners + span.position;
      for (Index p = 0, end = span.length, row = span.row; p < end; ++p)
        origins[row + p] = base + corners[p];
      if (!span.opens) continue;
      copy_image(slots[span.slot], call_.value.x + span.image * call_.shape.pixels());
      for (Index i = 0; i < vectors_; ++i) pending[count++] = base + starts_[i];
    }
    constexpr Index kGroup = 32;
    for (Index first = 0; first < count; first += kGroup) {
      Vec<T> norms[kGroup];
      const Index size = lesser(kGroup, count - first);
      const Gathered<T> rows{slots.data + (pairs_ ? twos_ : 0), pending + first, offsets_};
      if (pairs_)
        squared_norms<PairDotOf<T>>(norms, rows, size, paired_depth());
      else
        squared_norms(norms, rows, size, call_.shape.depth());
      for (Index i = 0; i < size; ++i) store(slots.data + pending[first + i] + norms_, norms[i]);
    }
  }

  Index paired_depth() const {
    return ceil_div(call_.shape.channels, 2) * call_.shape.patch_h * call_.shape.patch_w;
  }

  // A row for each patch of the tile. Its column D holds a one.
  Gathered<T> patches(const Tile& tile) const { return patches_at(tile, 0); }
  Gathered<T> patches_beside_neighbours(const Tile& tile) const {
    return patches_at(tile, beside_);
  }
  Gathered<T> patches_of_paired_channels(const Tile& tile) const { return patches_at(tile, twos_); }
  Gathered<T> norms(const Tile& tile) const { return patches_at(tile, norms_); }

  const T* planes(const Tile& tile, const Span& span) const {
    return slots_[tile.worker][span.slot];
  }

 private:
  Gathered<T> patches_at(const Tile& tile, Index offset) const {
    return {slots_[tile.worker].data + offset, origins_[tile.worker].data, offsets_};
  }

  void copy_image(T* to, const T* from) const {
    const Shape& s = call_.shape;
    auto copy_as = [&, plane = plane, centre = centre_](auto convert) {
      for_each_line(s, [&](Index c, Index source, Index place, Index length) {
        const T middle = centre[c];
        map(
            to + c * plane + place, length, [&](Vec<T> x) { return convert(x, middle); },
            from + source);
      });
    };
    if (s.rounded)
      copy_as([](Vec<T> x, T) { return rounded(x); });
    else
      copy_as([](Vec<T> x, T middle) { return x - middle; });
    if (!pairs_) return;
    if (call_.backward) {
      // Where a patch has no neighbour, what lies beside it is multiplied by zero.
      const Index step = lesser(s.stride_w, plane), count = beside_ - step;
      map(to + beside_, count, paired, to, to + step);
      map(to + beside_ + count, step, [](Vec<T> x) { return paired(x, Vec<T>{}); }, to + count);
    }
    for (Index c = 0; with_norms_ && c < s.channels; c += 2) {
      const T *first = to + c * plane, kept = c + 1 < s.channels;
      map(
          to + twos_ + c / 2 * plane, plane,
          [=](Vec<T> x, Vec<T> y) { return paired(x, y * kept); }, first, first + plane);
    }
  }

  const Call<T>& call_;
  const Tiling& tiling_;
  const T* const centre_;
  const bool pairs_, with_norms_;
  const Index beside_, twos_, norms_;  // where these planes start in a slot
  const PerWorker<T> slots_;
  const PerWorker<Index> origins_;  // of a tile's patches among the slots
  Index* const offsets_;            // of each value in a patch, from its origin
  Index* const starts_;             // of each vector of norms
  Index vectors_ = 0;
  PerWorker<Index> pending_;
};

// With the channels last, each row of a patch is one stretch of an image. So a product adds the
// patches' gradients straight into an image that is kept in this order.
template <class T>
class ImageGradient {
 public:
  ImageGradient(const Call<T>& call, const Tiling& tiling, const Images<T>& images)
      : call_(call),
        tiling_(tiling),
        images_(images),
        stretch_(call.shape.patch_w * call.shape.channels),
        cover_(call.shape.channels * images.plane + kLanes<T>),
        dx_(*call.workspace, tiling, call.grad.x, call.shape.pixels()) {
    if (!call.grad.x) return;
    slots_ = PerWorker<T>(*call.workspace, tiling.workers, tiling.slots + 1, cover_ + images.plane);
    places_ = PerWorker<Index>(*call.workspace, tiling.workers, 1, tiling.rows);
  }

  // Patches (count, C, h, w) as `add_product` takes them. With `pairs`, each two make one row.
  Matrix<T> pack_rows(Matrix<T> patches, Index count, bool pairs) const {
    const Shape& s = call_.shape;
    const Index area = s.patch_h * s.patch_w, width = s.patch_h * padded<T>(stretch_);
    const Matrix<T> rows = take_matrix<T>(*call_.workspace, count + 1, width);
    parallel_bands(call_.threads, count, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        T* row = rows[i];
        transpose<T>({row, s.channels}, {patches[i], area}, s.channels, area);
        for (Index y = s.patch_h - 1; y >= 0 && stretch_ % kLanes<T>; --y) {
          __builtin_memmove(row + y * padded<T>(stretch_), row + y * stretch_,
                            stretch_ * sizeof(T));
          clear_padding<T>({row + y * padded<T>(stretch_), 0}, 1, stretch_);
        }
      }
      if (end == count) clear(rows[count], width);
      for (Index i = begin; pairs && i < end; i += 2)
        map(rows[i], width, paired, rows[i], rows[i + 1]);
    });
    return {rows.data, rows.pitch * (pairs ? 2 : 1)};
  }

  void open(const Tile& tile) const {
    const Matrix<T> slots = slots_[tile.worker];
    Index* places = places_[tile.worker].data;
    for (const Span& span : tile) {
      if (span.opens) clear(slots[span.slot], slots.pitch);
      const Index* corners = tiling_.order.corners + span.position;
      for (Index p = 0; p < span.length; ++p)
        places[span.row + p] = span.slot * slots.pitch + corners[p] * call_.shape.channels;
    }
  }

  // Patch p gains sum_k left[p][k] rows[k].
  template <class Dot = RealDot>
  void add_product(const Tile& tile, Matrix<T> left, Matrix<T> rows, Index depth) const {
    const Shape& s = call_.shape;
    for (Index y = 0; y < s.patch_h; ++y) {
      T* first = slots_[tile.worker].data + y * s.padded_w() * s.channels;
      product<Dot>(Target<T>{first, 0, places_[tile.worker].data}, plain(left),
                   rows.from(0, y * padded<T>(stretch_)), tile.count, stretch_, depth, kAdd);
    }
  }

  // Patch p loses shares[p] times itself. Then the images that are complete are written.
  void close(const Tile& tile, const T* weights) const {
    const Shape s = call_.shape;
    const Matrix<T> slots = slots_[tile.worker], planes{slots[tiling_.slots], images_.plane};
    for (const Span& span : tile) {
      T* cover = slots[span.slot] + cover_;
      const Index* corners = tiling_.order.corners + span.position;
      for (Index y = 0; y < s.patch_h; ++y)
        for (Index x = 0; x < s.patch_w; ++x)
          for (Index p = 0; p < span.length; ++p)
            cover[corners[p] + y * s.padded_w() + x] += weights[span.row + p];
      if (!span.closes) continue;
      transpose<T>(planes, {slots[span.slot], s.channels}, planes.pitch, s.channels);
      const T* image = images_.planes(tile, span);
      T* dx = dx_.row(tile.worker, span.image);
      for_each_line(s, [&](Index c, Index target, Index place, Index length) {
        map(
            dx + target, length,
            [](Vec<T> pull, Vec<T> weight, Vec<T> x) { return multiply_add(-weight, x, pull); },
            planes[c] + place, cover + place, image + c * planes.pitch + place);
      });
    }
  }

  void finish() const { dx_.finish(); }

 private:
  const Call<T>& call_;
  const Tiling& tiling_;
  const Images<T>& images_;
  const Index stretch_;
  const Index cover_;  // where, in a slot, each pixel's sum of `weights` starts
  const ImageSums<T> dx_;
  PerWorker<T> slots_;
  PerWorker<Index> places_;
};

}  // namespace dcgp::DCGP_ISA
