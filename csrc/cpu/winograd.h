// The products of 3 x 3 patches with Z, and their two gradients, by Winograd's F(4 x 4, 3 x 3).
//
// A square of 4 x 4 patches covers 6 x 6 pixels d. In each channel, its dot products with one
// inducing patch z are
//
//   A^T [(B^T d B) * (G z G^T)] A,
//
// which takes 36 multiplications where the direct way takes 144. The sum over the channels is taken
// inside the brackets, so it is 36 matrix products: (squares, C) by (C, M). To make those tall
// enough, a worker transforms a group of images at a time, and the group's tiles then use its rows.
#pragma once

#include "product.h"
#include "tiles.h"

namespace dcgp::DCGP_ISA {

constexpr int kSquare = 4, kWindow = 6, kTerms = kWindow * kWindow;

struct Transform {
  int rows, columns;
  double at[kWindow][kWindow];

  constexpr Transform transposed() const {
    Transform result{columns, rows, {}};
    for (int i = 0; i < rows; ++i)
      for (int j = 0; j < columns; ++j) result.at[j][i] = at[i][j];
    return result;
  }
};

// The polynomials are evaluated at 0, +-a, +-b and infinity. Points on both sides of 1 round less
// than the usual 1 and 2, and these leave A and B exact in float32.
namespace points {
constexpr double a = 0.6875, b = 1.5, aa = a * a, bb = b * b;
constexpr double at_a = 1 / (2 * aa * (aa - bb)), at_b = 1 / (2 * bb * (bb - aa));

constexpr Transform kBt{6,
                        6,
                        {{aa * bb, 0, -aa - bb, 0, 1, 0},
                         {0, -a * bb, -bb, a, 1, 0},
                         {0, a * bb, -bb, -a, 1, 0},
                         {0, -b * aa, -aa, b, 1, 0},
                         {0, b * aa, -aa, -b, 1, 0},
                         {0, aa * bb, 0, -aa - bb, 0, 1}}};
constexpr Transform kG{6,
                       3,
                       {{1 / (aa * bb), 0, 0},
                        {at_a, at_a * a, at_a * aa},
                        {at_a, -at_a * a, at_a * aa},
                        {at_b, at_b * b, at_b * bb},
                        {at_b, -at_b * b, at_b * bb},
                        {0, 0, 1}}};
constexpr Transform kAt{4,
                        6,
                        {{1, 1, 1, 1, 1, 0},
                         {0, a, -a, b, -b, 0},
                         {0, aa, aa, bb, bb, 0},
                         {0, a * aa, -a * aa, b * bb, -b * bb, 1}}};
constexpr Transform kB = kBt.transposed(), kGt = kG.transposed(), kA = kAt.transposed();
}  // namespace points

// write(i, sum_j Q_ij read(j)). Once the loops are unrolled, nothing is left of Q's zeros.
template <const Transform& Q, class T, class Read, class Write>
DCGP_INLINE void transform_line(Read read, Write write) {
  Vec<T> values[Q.columns];
#pragma GCC unroll 6
  for (int j = 0; j < Q.columns; ++j) values[j] = read(j);
#pragma GCC unroll 6
  for (int i = 0; i < Q.rows; ++i) {
    Vec<T> sum{};
    bool started = false;
#pragma GCC unroll 6
    for (int j = Q.columns - 1; j >= 0; --j) {
      if (Q.at[i][j] == 0) continue;
      const Vec<T> factor = splat(T(Q.at[i][j]));
      sum = started ? multiply_add(factor, values[j], sum) : factor * values[j];
      started = true;
    }
    write(i, sum);
  }
}

// Q X Q^T for each of `width` columns, padding included. Entry i of X, counted row by row, is the
// line of values at from(i). That of the result goes to, or with Adds is added to, the one at
// to(i).
template <const Transform& Q, bool Adds = false, class From, class To>
void transform(Index width, From from, To to) {
  using T = std::remove_pointer_t<decltype(to(0))>;
  const T* sources[Q.columns * Q.columns];
  T* targets[Q.rows * Q.rows];
  for (int i = 0; i < Q.columns * Q.columns; ++i) sources[i] = from(i);
  for (int i = 0; i < Q.rows * Q.rows; ++i) targets[i] = to(i);
  for (Index left = 0; left < width; left += kLanes<T>) {
    Vec<T> half[Q.rows][Q.columns];
#pragma GCC unroll 1
    for (int j = 0; j < Q.columns; ++j)
      transform_line<Q, T>([&](int i) { return load(sources[i * Q.columns + j] + left); },
                           [&](int i, Vec<T> value) { half[i][j] = value; });
#pragma GCC unroll 1
    for (int i = 0; i < Q.rows; ++i)
      transform_line<Q, T>([&](int j) { return half[i][j]; },
                           [&](int j, Vec<T> value) {
                             T* const target = targets[i * Q.rows + j] + left;
                             store(target, Adds ? load(target) + value : value);
                           });
  }
}

inline Index squares_of(const Shape& s) {
  return ceil_div(s.out_h(), kSquare) * ceil_div(s.out_w(), kSquare);
}

// The images in a group, or zero where little would be gained: with few channels or inducing
// patches, with squares that are half empty, and with too few to repay Z's transform. The largest
// images are left out too, as their transforms would fit no cache. A layer that passes its means on
// does little else, so there less is enough.
template <class T>
Index winograd_group(const Call<T>& call) {
  constexpr Index kGroupSquares = 48, kMaxSquares = 1024;
  const Shape& s = call.shape;
  const Index squares = squares_of(s);
  const bool fits = s.patch_h == 3 && s.patch_w == 3 && s.stride_h == 1 && s.stride_w == 1;
  const bool wide = s.channels >= 16 && s.channels * s.m >= (s.means ? 768 : 2048);
  const bool filled = s.positions() >= (s.means ? 9 : 10) * squares && squares <= kMaxSquares;
  const bool many = s.n / call.threads * squares >= kGroupSquares;
  return fits && wide && filled && many && !s.rounded ? ceil_div(kGroupSquares, squares) : 0;
}

template <class T>
class Winograd {
 public:
  const bool wanted;

  // `centre` has a value for each channel.
  Winograd(const Call<T>& call, const Tiling& tiling, const T* centre)
      : wanted(tiling.group),
        call_(call),
        centre_(centre),
        m_(call.shape.m),
        channels_(call.shape.channels),
        pixels_(call.shape.height * call.shape.width),
        positions_(call.shape.positions()),
        squares_(squares_of(call.shape)) {
    if (!wanted) return;
    Workspace& workspace = *call.workspace;
    const Index workers = tiling.workers, terms = tiling.group * squares_ * kTerms;
    serves_ = PerWorker<bool>(workspace, workers, 1, 1);
    image_ = PerWorker<T>(workspace, workers, pixels_ + 1, channels_);
    rows_ = PerWorker<T>(workspace, workers, tiling.group * positions_ + 1, m_);
    by_channel_ = PerWorker<T>(workspace, workers, terms, channels_);
    by_inducing_ = PerWorker<T>(workspace, workers, terms, m_);
    if (call.backward && call.grad.z)
      dz_ = PerWorker<T>(workspace, workers, kTerms * channels_, m_);
    if (call.backward && call.grad.x)
      planes_ = PerWorker<T>(workspace, workers, 1, call.shape.pixels());
    find_places(tiling.order);
  }

  // Transforms Z^T, (D, M), for `multiply`.
  void prepare_products(Matrix<T> columns) {
    z_columns_ = take_matrix<T>(*call_.workspace, kTerms * channels_, m_);
    parallel_bands(call_.threads, channels_, [&](Index begin, Index end) {
      for (Index c = begin; c < end; ++c)
        transform<points::kG>(
            m_, [&](int tap) { return columns[9 * c + tap]; },
            [&](int term) { return z_columns_[term * channels_ + c]; });
    });
  }

  // Transforms Z, (M, D), for `add_pixel_gradients`.
  void prepare_pixel_gradients(Matrix<T> z) {
    z_rows_ = take_matrix<T>(*call_.workspace, kTerms * m_, channels_);
    const Matrix<T> taps = take_matrix<T>(*call_.workspace, 9 * m_, channels_);
    parallel_bands(call_.threads, m_, [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        transpose<T>(taps.from(9 * i), {z[i], 9}, channels_, 9);
        clear_padding(taps.from(9 * i), 9, channels_);
        transform<points::kG>(
            channels_, [&](int tap) { return taps[9 * i + tap]; },
            [&](int term) { return z_rows_[term * m_ + i]; });
      }
    });
  }

  void reset(Index worker) const { dz_.reset(worker); }

  // Whether the worker's present group goes this way.
  bool serves(const Tile& tile) const { return wanted && *serves_[tile.worker].data; }

  // Transforms the pixels of the group that this tile opens. A pixel's rounding error reaches all
  // patches of its squares, even those that do not cover it. So a group with a pixel that lies many
  // lengthscales out, or is not finite, is left to the direct products.
  void open(const Tile& tile) const {
    const Matrix<T> image = image_[tile.worker], terms = by_channel_[tile.worker];
    bool& serves = *serves_[tile.worker].data;
    for (Index i = 0; i < tile.group.images; ++i) {
      if (!(serves = load_image(image, tile.group.first + i))) return;
      for (Index square = 0; square < squares_; ++square)
        transform<points::kBt>(
            channels_, [&](int at) { return image[pixel_places_[square * kTerms + at]]; },
            [&](int term) { return terms[(i * squares_ + square) * kTerms + term]; });
    }
  }

  // The tile's part of a matrix with a row for each patch of the group, and M columns.
  Matrix<T> rows(const Tile& tile) const {
    return rows_[tile.worker].from(1 + tile.first - tile.group.first * positions_);
  }

  // Fills the group's rows with the dot products.
  void multiply(const Tile& tile) const {
    const Matrix<T> pixels = by_channel_[tile.worker], sums = by_inducing_[tile.worker];
    const Index count = tile.group.images * squares_;
    for (int term = 0; term < kTerms; ++term)
      product(of_term(sums, term), plain(of_term(pixels, term)), z_columns_.from(term * channels_),
              count, m_, channels_);
    for (Index square = 0; square < count; ++square)
      transform<points::kAt>(
          m_, [&](int term) { return sums[square * kTerms + term]; }, rows_of(tile, square));
  }

  // Takes the group's rows for the gradients of the dot products, and passes them on to Z and x.
  // That of x is added to what the tiles have written.
  void add_gradients(const Tile& tile) const {
    const Matrix<T> pixels = by_channel_[tile.worker], dsums = by_inducing_[tile.worker];
    const Index count = tile.group.images * squares_;
    clear(rows_[tile.worker].data, padded<T>(m_));
    for (Index square = 0; square < count; ++square)
      transform<points::kA>(m_, rows_of(tile, square),
                            [&](int term) { return dsums[square * kTerms + term]; });
    for (int term = 0; term < kTerms; ++term) {
      const Matrix<T> own = of_term(pixels, term), upstream = of_term(dsums, term);
      if (call_.grad.z)
        product(dz_[tile.worker].from(term * channels_), transposed(own), upstream, channels_, m_,
                count, kAdd);
      for (Index i = 0; call_.grad.x && i < m_; i += kShortSum)
        product(own, plain(upstream.from(0, i)), z_rows_.from(term * m_ + i), count, channels_,
                lesser(kShortSum, m_ - i), i ? unsigned(kAdd) : 0);
    }
    for (Index i = 0; call_.grad.x && i < tile.group.images; ++i)
      add_pixel_gradients(tile.worker, pixels.from(i * squares_ * kTerms), tile.group.first + i);
  }

  // Adds all workers' gradients of Z^T to a (D, M) matrix.
  void finish(Matrix<T> dz) const {
    parallel_bands(call_.threads, channels_, [&](Index begin, Index end) {
      for (Index c = begin; c < end; ++c)
        transform<points::kGt, true>(
            m_, [&](int term) { return dz_.total(term * channels_ + c); },
            [&](int tap) { return dz[9 * c + tap]; });
    });
  }

 private:
  static constexpr T kMaxLengthscales = 2;
  // The transform back to the pixels magnifies rounding errors about six times. Sums of so few
  // terms at a time keep their gradient within the accuracy rule.
  static constexpr Index kShortSum = 16;

  // One term's row of each square.
  static Matrix<T> of_term(Matrix<T> terms, int term) {
    return {terms[term], kTerms * terms.pitch};
  }

  // A function from a patch's place in a square of the group to its row. Row 0 stands for the
  // patches beyond the image's edge.
  auto rows_of(const Tile& tile, Index square) const {
    const Index* places = patch_places_ + square % squares_ * kSquare * kSquare;
    return [=, rows = rows_[tile.worker], first = 1 + square / squares_ * positions_](int at) {
      return rows[places[at] < 0 ? 0 : first + places[at]];
    };
  }

  void find_places(const Order& order) {
    const Shape& s = call_.shape;
    const Index across = ceil_div(s.out_w(), kSquare), patches = squares_ * kSquare * kSquare;
    pixel_places_ = call_.workspace->template take<Index>(squares_ * kTerms);
    patch_places_ = call_.workspace->template take<Index>(patches);
    for (Index i = 0; i < squares_ * kTerms; ++i) {
      const Index square = i / kTerms, at = i % kTerms;
      const Index y = square / across * kSquare + at / kWindow - s.pad_h;
      const Index x = square % across * kSquare + at % kWindow - s.pad_w;
      pixel_places_[i] =
          y >= 0 && y < s.height && x >= 0 && x < s.width ? y * s.width + x : pixels_;
    }
    for (Index i = 0; i < patches; ++i) patch_places_[i] = -1;
    for (Index p = 0; p < positions_; ++p) {
      const Index y = order.corners[p] / s.padded_w(), x = order.corners[p] % s.padded_w();
      const Index square = y / kSquare * across + x / kSquare;
      patch_places_[(square * kSquare + y % kSquare) * kSquare + x % kSquare] = p;
    }
  }

  // Centres an image with its channels last, and a pixel of padding after the others. Tells whether
  // all of them are near enough.
  bool load_image(Matrix<T> image, Index number) const {
    transpose<T>(image, {call_.value.x + number * channels_ * pixels_, pixels_}, channels_,
                 pixels_);
    clear_padding(image, pixels_, channels_);
    clear(image[pixels_], padded<T>(channels_));
    const T reach = kMaxLengthscales * *call_.value.lengthscale;
    Bits<T> near = ~Bits<T>{};
    for (Index c = 0; c < channels_; c += kLanes<T>) {
      const Vec<T> centre = load(centre_ + c, lesser(kLanes<T>, channels_ - c));
      for (Index p = 0, last = pixels_; p <= last; ++p) {
        const Vec<T> value = load(image[p] + c) - centre;
        store(image[p] + c, value);
        near &= value * value < reach * reach;
      }
    }
    for (int lane = 0; lane < kLanes<T>; ++lane)
      if (!near[lane]) return false;
    return true;
  }

  void add_pixel_gradients(Index worker, Matrix<T> terms, Index number) const {
    const Matrix<T> image = image_[worker];
    image_.reset(worker);
    for (Index square = 0; square < squares_; ++square)
      transform<points::kB, true>(
          channels_, [&](int term) { return terms[square * kTerms + term]; },
          [&](int at) { return image[pixel_places_[square * kTerms + at]]; });
    transpose<T>({planes_[worker].data, pixels_}, image, pixels_, channels_);
    add(call_.grad.x + number * channels_ * pixels_, planes_[worker].data, channels_ * pixels_);
  }

  const Call<T>& call_;
  const T* const centre_;
  const Index m_, channels_, pixels_, positions_, squares_;  // the last three of one image
  Index* pixel_places_ = nullptr;  // for each square: the rows of its window in `image_`
  Index* patch_places_ = nullptr;  // and its patches' places in the tiles' order, or -1
  Matrix<T> z_columns_, z_rows_;   // (36 C, M) and (36 M, C)
  PerWorker<bool> serves_;
  PerWorker<T> image_, planes_, rows_;
  PerWorker<T> by_channel_, by_inducing_;  // a row for each term of each square of the group
  PerWorker<T> dz_;                        // (36 C, M)
};

}  // namespace dcgp::DCGP_ISA
