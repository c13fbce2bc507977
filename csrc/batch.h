// prepare_batch, for all back ends: move, mirror, standardise, whiten and cut out a square.
#pragma once

#include "params.h"

namespace dcgp {

constexpr int kZcaSide = 5;

// One axis of one image. A place is a row or column of the moved image, or of its repeated edge.
struct MovedAxis {
  int size, move;
  bool mirrored;
  int cut_begin, cut_end;

  DCGP_INLINE int inside(int place) const {
    return place < 0 ? 0 : place < size ? place : size - 1;
  }
  DCGP_INLINE int turned(int pixel) const { return mirrored ? size - 1 - pixel : pixel; }
  DCGP_INLINE int source(int place) const { return turned(inside(inside(place) + move)); }
  DCGP_INLINE bool cuts(int place) const { return place >= cut_begin && place < cut_end; }

  // The places from first_from(p) to before first_from(p + 1) show pixel turned(p).
  DCGP_INLINE int first_from(int pixel, int margin) const {
    if (inside(move) >= pixel) return -margin;
    return inside(size - 1 + move) < pixel ? size + margin : pixel - move;
  }
};

template <class T>
struct Batch {
  Index n;
  int channels, height, width, cutout;
  const T* reals;  // the pixels are these, or else `bytes`
  const uint8_t* bytes;
  const T *mean, *deviation, *zca, *flips, *cuts;
  const int64_t* moves;

  DCGP_INLINE explicit Batch(const Call<T>& call)
      : n(call.shape.n),
        channels(call.shape.channels),
        height(call.shape.height),
        width(call.shape.width),
        cutout(call.shape.cutout),
        reals(call.value.x),
        bytes(call.value.bytes),
        mean(call.value.mean),
        deviation(call.value.deviation),
        zca(call.value.filter),
        flips(call.value.flips),
        cuts(call.value.cuts),
        moves(call.value.moves) {}

  DCGP_INLINE int side() const { return zca ? kZcaSide : 1; }
  DCGP_INLINE Index plane(Index image, int channel) const {
    return (image * channels + channel) * height * width;
  }
  DCGP_INLINE const T* taps(int to, int from) const {
    return zca + (to * channels + from) * kZcaSide * kZcaSide;
  }

  DCGP_INLINE MovedAxis rows(Index image) const { return axis(image, height, false); }
  DCGP_INLINE MovedAxis columns(Index image) const {
    return axis(n + image, width, flips && flips[image] < T(0.5));
  }

  // A pixel's gradient: a sum over the places that show it, and the results that read each.
  DCGP_INLINE T gradient(const T* upstream, Index image, int channel, int row, int column) const {
    const MovedAxis down = rows(image), across = columns(image);
    const int margin = side() / 2, turned = across.turned(column);
    const int top = down.first_from(row, margin), bottom = down.first_from(row + 1, margin);
    const int left = across.first_from(turned, margin);
    const int right = across.first_from(turned + 1, margin);
    T sum = 0;
    for (int p = top; p < bottom; ++p) {
      for (int q = left; q < right; ++q) {
        T of_place = 0;
        for (int tap = 0; tap < side() * side(); ++tap) {
          const int i = p + margin - tap / kZcaSide, j = q + margin - tap % kZcaSide;
          if (i < 0 || i >= height || j < 0 || j >= width || (down.cuts(i) && across.cuts(j)))
            continue;
          if (!zca) of_place = upstream[plane(image, channel) + i * width + j];
          for (int to = 0; zca && to < channels; ++to)
            of_place += taps(to, channel)[tap] * upstream[plane(image, to) + i * width + j];
        }
        sum += of_place;
      }
    }
    return sum / deviation[channel];
  }

 private:
  DCGP_INLINE MovedAxis axis(Index entry, int size, bool mirrored) const {
    const int move = moves ? lesser(greater(moves[entry], -size), size) : 0;
    const int begin = cuts ? int(cuts[entry] * T(size)) - cutout / 2 : 0;
    return {size, move, mirrored, begin, cuts ? begin + cutout : 0};
  }
};

}  // namespace dcgp
