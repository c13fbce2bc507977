// The operator `layer`: the conditional's tiles go straight on to the draw and the pooling, so the
// moments are never written. Vectors run along the outputs.
#pragma once

#include "conditional.h"
#include "normalise.h"

namespace dcgp::DCGP_ISA {

// After the conditional's part, `saved` has rows as wide as the outputs.
template <class T>
struct LayerSaved {
  using Integer = typename VectorTypes<T>::Integer;
  Index pitch;
  Index slopes;   // for each draw and block: the derivative of its value by its cell's variance
  Index winners;  // likewise, if blocks have several cells: which of them
  Index vars;     // for each patch, if cells have several: its variance, which may be clipped
  Index scales;   // one row, from the normalisation
  Index size;

  explicit LayerSaved(const Shape& s) : pitch(round_up(s.r, kSavedAlign)) {
    const Index each = s.draws * s.n * Pooling(s).blocks() * pitch;
    slopes = conditional_saved<T>(s);
    winners = slopes + each;
    vars = winners + (s.max_h * s.max_w > 1 ? each : 0);
    scales = vars + (s.pool_h * s.pool_w > 1 ? s.patches() * pitch : 0);
    size = scales + pitch;
  }
};

template <class T>
Index layer_saved(const Shape& s) {
  return LayerSaved<T>(s).size;
}

// The same call with the conditional's operands, from the parameters as a layer stores them. Their
// gradients go to the same memory, where `to_stored_parameters` then converts them.
template <class T>
Call<T> as_conditional(Call<T> call) {
  const Index count = call.shape.r * call.shape.m, below = call.shape.r * call.shape.lower;
  Tensors<T>&value = call.value, &grad = call.grad;
  T* values = call.workspace->template take<T>(count + 2 + below);
  value.q_diag = values, value.lengthscale = values + count, value.variance = values + count + 1;
  auto exponential = [](Vec<T> log) {
    const Vec<T> small = exp2_negative<T>((log < 0 ? log : -log) * T(1.44269504088896340736));
    return log < 0 ? small : 1 / small;
  };
  map(value.q_diag, count, exponential, value.log_q_diag);
  *value.lengthscale = __builtin_exp(*value.log_lengthscale);
  *value.variance = __builtin_exp(*value.log_variance);
  value.q_lower = value.raw_q_lower && below ? values + count + 2 : nullptr;
  for (Index i = 0; i < below; ++i) value.q_lower[i] = value.raw_q_lower[i] * T(kOffDiagonalScale);
  grad.lengthscale = grad.log_lengthscale, grad.variance = grad.log_variance;
  grad.q_diag = grad.log_q_diag, grad.q_lower = grad.raw_q_lower;
  if (!conditional_saved<T>(call.shape)) value.saved = nullptr;
  return call;
}

template <class T>
void to_stored_parameters(const Call<T>& call) {
  const Shape& s = call.shape;
  const Tensors<T>&value = call.value, &grad = call.grad;
  if (grad.lengthscale) *grad.lengthscale *= *value.lengthscale;
  if (grad.variance) *grad.variance *= *value.variance;
  if (grad.q_diag)
    map(
        grad.q_diag, s.r * s.m, [](Vec<T> d, Vec<T> q) { return d * q; }, grad.q_diag,
        value.q_diag);
  for (Index i = 0; grad.q_lower && i < s.r * s.lower; ++i) grad.q_lower[i] *= T(kOffDiagonalScale);
}

// The noise of a worker's present image, for each draw as (cells, R).
template <class T>
class ImageNoise {
 public:
  ImageNoise(const Call<T>& call, const Tiling& tiling)
      : call_(call),
        cells_(tiling.order.grid.cells()),
        values_(*call.workspace, tiling.workers, call.shape.draws,
                cells_ * call.shape.r + 2 * kLanes<T>),
        held_(*call.workspace, tiling.workers, 1, call.shape.draws) {}

  void reset(Index worker) const {
    held_.reset(worker);
    for (Index draw = 0; draw < call_.shape.draws; ++draw)
      clear(values_[worker][draw] + cells_ * call_.shape.r, 2 * kLanes<T>);
  }

  Matrix<T> operator()(Index worker, Index draw, Index image) const {
    const Shape& s = call_.shape;
    const Matrix<T> values{values_[worker][draw], s.r};
    Index source = draw * s.n + image;
    if (call_.value.noise) source /= s.draws * s.n / s.noises;
    if (held_[worker].data[draw] == source + 1) return values;
    held_[worker].data[draw] = source + 1;
    if (call_.value.noise)
      transpose<T>(values, {call_.value.noise + source * s.r * cells_, cells_}, s.r, cells_);
    else
      generate(values.data, ceil_div(cells_ * s.r, 2), source);
    return values;
  }

 private:
  __attribute__((noinline)) void generate(T* __restrict values, Index pairs, uint32_t image) const {
    const Noise<T> noise(call_.value.key);
    constexpr Index kChunk = 256;
    for (Index first = 0; first < pairs; first += kChunk, values += 2 * kChunk) {
      const uint32_t count = padded<T>(lesser(kChunk, pairs - first));
      alignas(64) uint32_t a[kChunk], b[kChunk];
      alignas(64) T squares[kChunk];
#pragma omp simd
      for (uint32_t i = 0; i < count; ++i) noise.scramble(a[i] = first + i, b[i] = image);
#pragma omp simd
      for (uint32_t i = 0; i < count; ++i) squares[i] = noise.squared_radius(a[i]);
#pragma omp simd
      for (Index i = 0; i < count; ++i) {
        values[2 * i] = noise.turned(root(squares[i]), b[i]).first;
        values[2 * i + 1] = noise.turned(root(squares[i]), b[i]).second;
      }
    }
  }

  const Call<T>& call_;
  const Index cells_;
  const PerWorker<T> values_;
  const PerWorker<Index> held_;  // one more than the number of each draw's noise
};

// What the two passes know of a layer's output.
template <class T>
struct LayerPass {
  const Shape& s;
  T* const saved;
  const LayerSaved<T> parts;
  const Call<T> call;
  const Tiling tiling;
  const Order& order = tiling.order;
  const Index blocks = order.grid.blocks();
  const bool averages = s.pool_h * s.pool_w > 1, competes = s.max_h * s.max_w > 1;
  const Normalising<T> normalising{call, blocks};

  explicit LayerPass(const Call<T>& given)
      : s(given.shape),
        saved(given.value.saved),
        parts(s),
        call(as_conditional(given)),
        tiling(call, winograd_group(call)) {}

  // A span's blocks in one draw: as rows of a part of `saved`, and as planes of an array like
  // `out`.
  Matrix<T> saved_blocks(Index part, const Span& span, Index draw) const {
    return Matrix<T>{saved + part, parts.pitch}.from((draw * s.n + span.image) * blocks +
                                                     span.block);
  }
  Matrix<T> planes(T* array, const Span& span, Index draw) const {
    return {array + (draw * s.n + span.image) * s.r * blocks + span.block, blocks};
  }
  Matrix<T> saved_vars(const Tile& tile) const {
    return Matrix<T>{saved + parts.vars, parts.pitch}.from(tile.first);
  }

  // Calls body(the cell's row among the span's, its first patch's, its number of patches).
  template <class Body>
  DCGP_INLINE void for_each_cell(const Span& span, Body body) const {
    const Index first = order.block_starts[span.block], *starts = order.cell_starts + first;
    for (Index i = 0, end = order.block_starts[span.block + span.blocks] - first; i < end; ++i)
      body(i, starts[i] - starts[0], starts[i + 1] - starts[i]);
  }
};

template <class T>
class LayerForward : LayerPass<T> {
  using Base = LayerPass<T>;
  using Base::s, Base::call, Base::tiling, Base::order, Base::parts, Base::saved;

 public:
  explicit LayerForward(const Call<T>& given)
      : Base(given),
        conditional_(call, tiling, s.means && !saved && !call.value.level),
        noise_(call, tiling),
        drawn_(*call.workspace, tiling.workers, tiling.rows, s.r) {
    if (!call.value.filter) return;
    // The images are centred, so their column of ones puts the centre's share back.
    const Index depth = s.depth();
    const T* centre = conditional_.covariance.centre + s.channels;
    filter_ = take_matrix<T>(*call.workspace, depth + 1, s.r);
    clear_padding(filter_, depth + 1, s.r);
    transpose<T>(filter_, {call.value.filter, depth}, s.r, depth);
    for (Index r = 0; r < s.r; ++r)
      filter_[depth][r] =
          total_of(depth, [&](Index d) { return double(filter_[d][r]) * centre[d]; });
  }

  void run() const {
    auto start = [&](Index worker) {
      conditional_.covariance.reset(worker);
      noise_.reset(worker);
    };
    tiling.run(start, [&](const Tile& tile) {
      const Moments<T> all = conditional_(tile);
      if (filter_.data)
        product(all.mean, conditional_.covariance.images.patches(tile), filter_, tile.count, s.r,
                s.depth() + 1, kAdd);
      for (Index p = 0; this->averages && saved && p < tile.count; ++p)
        map(this->saved_vars(tile)[p], padded<T>(s.r), [](Vec<T> var) { return var; }, all.var[p]);
      for (const Span& span : tile) {
        const Moments<T> cells{all.mean.from(span.row), all.var.from(span.row)};
        if (this->averages) average(span, cells.mean, false);
        if (this->averages && !conditional_.means_only) average(span, cells.var, true);
        if (call.value.level) write_level(span, cells.var);
        if (!conditional_.means_only) find_deviations(span, cells.var);
        for (Index draw = 0; draw < s.draws; ++draw) {
          const Matrix<T> drawn = drawn_[tile.worker];
          if (conditional_.means_only)
            take_largest(span, cells.mean, drawn);
          else if (saved)
            draw_blocks<true>(span, draw, cells, noise_(tile.worker, draw, span.image), drawn);
          else
            draw_blocks<false>(span, draw, cells, noise_(tile.worker, draw, span.image), drawn);
          transpose(this->planes(call.value.out, span, draw), drawn, span.blocks, s.r);
        }
      }
    });
    if (this->normalising.wanted) this->normalising.forward(saved ? saved + parts.scales : nullptr);
  }

 private:
  // Patches are drawn independently, so averaging the moments is averaging the draws. In place.
  void average(const Span& span, Matrix<T> rows, bool are_variances) const {
    this->for_each_cell(span, [&, outputs = s.r](Index cell, Index first, Index count) {
      const T inverse_area = T(1) / count,
              factor = inverse_area * (are_variances ? inverse_area : 1);
      for (Index r = 0; r < outputs; r += kLanes<T>) {
        Vec<T> sum{};
        for (Index p = first; p < first + count; ++p) sum += load(rows[p] + r);
        store(rows[cell] + r, sum * factor);
      }
    });
  }

  void write_level(const Span& span, Matrix<T> var) const {
    T* level = call.value.level + span.image * order.grid.cells();
    const Index* places = order.cell_places + order.block_starts[span.block];
    this->for_each_cell(span, [&, outputs = s.r](Index cell, Index, Index) {
      Vec<T> sum{};
      for (Index r = 0; r < outputs; r += kLanes<T>)
        sum += load(var[cell] + r, lesser(kLanes<T>, outputs - r));
      level[places[cell]] = sum_lanes<T>(sum) / outputs;
    });
  }

  // In place. That of a clipped variance gets a minus sign.
  void find_deviations(const Span& span, Matrix<T> var) const {
    this->for_each_cell(span, [=, outputs = s.r](Index cell, Index, Index) {
      for (Index r = 0; r < outputs; r += kLanes<T>) {
        const Vec<T> value = load(var[cell] + r), sd = square_root(value + T(kDrawFloor));
        store(var[cell] + r, value == 0 ? -sd : sd);
      }
    });
  }

  void take_largest(const Span& span, Matrix<T> cells, Matrix<T> largest) const {
    const Index* starts = order.block_starts + span.block;
    for (Index block = 0, outputs = s.r, count = span.blocks; block < count; ++block) {
      const Index first = starts[block] - starts[0], end = starts[block + 1] - starts[0];
      for (Index r = 0; r < outputs; r += kLanes<T>) {
        Vec<T> best = load(cells[first] + r);
        for (Index cell = first + 1; cell < end; ++cell)
          best = beats(load(cells[cell] + r), best) ? load(cells[cell] + r) : best;
        store(largest[block] + r, best);
      }
    }
  }

  template <bool Saves>
  void draw_blocks(const Span& span, Index draw, Moments<T> cells, Matrix<T> noise,
                   Matrix<T> drawn) const {
    const Index *starts = order.block_starts + span.block, *places = order.cell_places + *starts;
    const Matrix<T> slopes = this->saved_blocks(parts.slopes, span, draw);
    const Matrix<T> winners = this->saved_blocks(parts.winners, span, draw);
    const Bits<T> sign = Bits<T>(splat(T(-0.0)));
    const bool competes = this->competes;
    for (Index block = 0, outputs = s.r, count = span.blocks; block < count; ++block) {
      const Index first = starts[block] - starts[0], end = starts[block + 1] - starts[0];
      for (Index r = 0; r < outputs; r += kLanes<T>) {
        Vec<T> best, best_noise, best_sd;
        auto take = [&](Index cell, Vec<T>& value, Vec<T>& normal, Vec<T>& sd) {
          normal = load(noise[places[cell]] + r), sd = load(cells.var[cell] + r);
          value = multiply_add(Vec<T>(Bits<T>(sd) & ~sign), normal, load(cells.mean[cell] + r));
        };
        take(first, best, best_noise, best_sd);
        Bits<T> winner{}, rival{};
        for (Index cell = first + 1; cell < end; ++cell) {
          Vec<T> value, normal, sd;
          take(cell, value, normal, sd);
          const auto wins = beats(value, best);
          best = wins ? value : best, rival += 1;
          if constexpr (Saves) {
            best_noise = wins ? normal : best_noise, best_sd = wins ? sd : best_sd;
            winner = wins ? rival : winner;
          }
        }
        store(drawn[block] + r, best);
        if constexpr (Saves) {
          store(slopes[block] + r, best_sd < 0 ? Vec<T>{} : T(0.5) * best_noise / best_sd);
          if (competes) store(winners[block] + r, Vec<T>(winner));
        }
      }
    }
  }

  const Conditional<T> conditional_;
  const ImageNoise<T> noise_;
  const PerWorker<T> drawn_;
  Matrix<T> filter_;  // (D + 1, R)
};

template <class T>
class LayerBackward : LayerPass<T> {
  using Base = LayerPass<T>;
  using Base::s, Base::call, Base::tiling, Base::order, Base::parts, Base::saved;
  using Integer = typename VectorTypes<T>::Integer;

 public:
  explicit LayerBackward(const Call<T>& given)
      : Base(given),
        gradient_(call, tiling),
        rows_(*call.workspace, tiling.workers, 4 * tiling.rows, s.r) {
    if (call.value.filter && call.grad.x)
      filter_ = gradient_.kernel.pixels.pack_rows({call.value.filter, s.depth()}, s.r, false);
  }

  void run() const {
    if (this->normalising.wanted) this->normalising.start_backward(saved + parts.scales);
    // Only a block's winner has a gradient.
    const bool sparse = s.max_h * s.max_w >= 4 && s.draws == 1 && !this->averages &&
                        !call.value.q_lower && !filter_.data;
    auto start = [&](Index worker) {
      gradient_.reset(worker);
      rows_.reset(worker);
    };
    tiling.run(start, [&](const Tile& tile) {
      if (sparse) return gradient_.add_tile(tile, by_block(tile), [] {});
      const Moments<T> upstream = by_patch(tile);
      gradient_.add_tile(tile, upstream, [&] {
        if (filter_.data) gradient_.kernel.pixels.add_product(tile, upstream.mean, filter_, s.r);
      });
    });
    gradient_.finish();
    to_stored_parameters(call);
  }

 private:
  Matrix<T> part(const Tile& tile, Index which) const {
    return rows_[tile.worker].from(which * tiling.rows);
  }

  // Calls body(block, r, the gradient of its mean, that of its variance, its winner) on vectors.
  // It reads through the last two parts of the worker's rows, from row `at`.
  template <class Body>
  DCGP_INLINE void for_each_winner(const Tile& tile, const Span& span, Index draw, Index at,
                                   Body body) const {
    const Matrix<T> dy = part(tile, 2).from(at), y = part(tile, 3);
    transpose(dy, this->planes(call.grad.out, span, draw), s.r, span.blocks);
    if (s.by_batch) transpose(y, this->planes(call.value.out, span, draw), s.r, span.blocks);
    const Matrix<T> slopes = this->saved_blocks(parts.slopes, span, draw);
    const Matrix<T> winners = this->saved_blocks(parts.winners, span, draw);
    const bool normalises = this->normalising.wanted, competes = this->competes;
    for (Index block = 0, outputs = s.r, count = span.blocks; block < count; ++block) {
      for (Index r = 0; r < outputs; r += kLanes<T>) {
        const Index lanes = lesser(kLanes<T>, outputs - r);
        Vec<T> dmean = load(dy[block] + r, lanes);
        if (normalises) dmean = this->normalising.backward(dmean, load(y[block] + r), r);
        body(block, r, dmean, dmean * load(slopes[block] + r, lanes),
             competes ? Bits<T>(load(winners[block] + r, lanes)) : Bits<T>{});
      }
    }
  }

  SparseMoments<T> by_block(const Tile& tile) const {
    const Matrix<T> dmeans = part(tile, 0), dvars = part(tile, 1), winners = part(tile, 2);
    Index groups = 0;
    for (const Span& span : tile) {
      const Index *starts = order.block_starts + span.block, offset = span.row - *starts;
      for_each_winner(tile, span, 0, groups,
                      [=](Index block, Index r, Vec<T> dmean, Vec<T> dvar, Bits<T> winner) {
                        store(dmeans[groups + block] + r, dmean),
                            store(dvars[groups + block] + r, dvar);
                        winner += Integer(starts[block] + offset);
                        __builtin_memcpy(winners[groups + block] + r, &winner, sizeof winner);
                      });
      groups += span.blocks;
    }
    return {dmeans, dvars, {reinterpret_cast<Integer*>(winners.data), winners.pitch}, groups};
  }

  Moments<T> by_patch(const Tile& tile) const {
    for (const Span& span : tile) {
      const Matrix<T> dmeans = part(tile, 0).from(span.row), dvars = part(tile, 1).from(span.row);
      const Matrix<T> vars = this->saved_vars(tile).from(span.row);
      const Index *starts = order.block_starts + span.block, *patches = order.cell_starts;
      const bool averages = this->averages;
      for (Index draw = 0; draw < s.draws; ++draw) {
        for_each_winner(
            tile, span, draw, 0,
            [=, position = span.position](Index block, Index r, Vec<T> dmean, Vec<T> dvar,
                                          Bits<T> winner) {
              for (Index cell = starts[block]; cell < starts[block + 1]; ++cell, winner -= 1) {
                Vec<T> mean = winner == 0 ? dmean : Vec<T>{}, var = winner == 0 ? dvar : Vec<T>{};
                if (averages) {
                  const T inverse_area = T(1) / (patches[cell + 1] - patches[cell]);
                  mean *= inverse_area, var *= inverse_area * inverse_area;
                }
                for (Index p = patches[cell] - position; p < patches[cell + 1] - position; ++p) {
                  const Vec<T> own = averages ? through_clip(var, load(vars[p] + r)) : var;
                  store(dmeans[p] + r, draw ? mean + load(dmeans[p] + r) : mean);
                  store(dvars[p] + r, draw ? own + load(dvars[p] + r) : own);
                }
              }
            });
      }
    }
    return {part(tile, 0), part(tile, 1)};
  }

  const ConditionalGradient<T> gradient_;
  const PerWorker<T> rows_;
  Matrix<T> filter_;
};

template <class T>
void layer_forward(const Call<T>& call) {
  LayerForward<T>(call).run();
}

template <class T>
void layer_backward(const Call<T>& call) {
  LayerBackward<T>(call).run();
}

}  // namespace dcgp::DCGP_ISA
