// The update. Every pass deals pieces of all parameters to the threads at once, and no result
// depends on which thread took which.
#pragma once

#include "../update.h"
#include "product.h"

namespace dcgp::DCGP_ISA {

template <class T>
class Update {
 public:
  explicit Update(const Call<T>& first) : call_(first) {
    for (const Call<T>* call = &first; call; call = call->next) ++count_;
    each_ = first.workspace->template take<Entry>(count_);
    Index room = 0, i = 0;
    for (const Call<T>* call = &first; call; call = call->next, ++i) {
      each_[i] = Entry{Parameter<T>(*call)};
      room += each_[i].lay_out(nullptr);
    }
    T* memory = first.workspace->template take<T>(room);
    for (i = 0; i < count_; ++i) memory += each_[i].lay_out(memory);
  }

  void run() {
    const Run<T> run(call_);
    double squares = 0;
    for (Index i = 0; run.longest && i < count_; ++i) {
      const T* g = each_[i].p.gradient;
      squares += total_of(each_[i].p.size, [&](Index k) { return double(g[k]) * g[k]; });
    }
    for (Index i = 0; i < count_; ++i) each_[i].move = each_[i].p.plan(run, squares);
    run.finish();
    if (!each_[0].move.sound) return;

    deal([](const Entry& e) { return e.p.muon() ? e.bands() : ceil_div(e.p.size, kPiece); },
         [](const Entry& e, Index piece) { e.p.muon() ? e.begin(piece) : e.adam(piece); });
    for (int step = 0; step < kNewtonSchulzSteps; ++step) {
      for (Stage stage : {kGram, kPolynomial})
        deal([](const Entry& e) { return ceil_div(e.side, kBand); },
             [&](const Entry& e, Index band) { e.symmetric(stage, step, band); });
      deal([](const Entry& e) { return e.bands(); },
           [&](const Entry& e, Index band) { e.apply(step, band); });
    }
  }

 private:
  static constexpr Index kPiece = 4096;
  // Rows. Whole micro-kernels and whole vectors, so no product writes right of its band's end.
  static constexpr Index kBand = 48;

  struct Entry {
    Parameter<T> p;
    Move<T> move{};
    Index length = 0, side = 0;  // of Y; zero under Adam
    Matrix<T> y[2]{}, gram{}, polynomial{};
    T* band_squares = nullptr;

    Index bands() const { return ceil_div(length, kBand); }
    Rows band_of(Index band, Index rows) const {
      return {band * kBand, lesser(rows, (band + 1) * kBand)};
    }

    // Returns how many values it takes.
    Index lay_out(T* memory) {
      if (!p.muon()) return 0;
      length = p.longer(), side = p.shorter();
      constexpr Index kLine = 64 / sizeof(T);
      const Index pitch = (ceil_div(side, kLine) | 1) * kLine, tall = bands() * kBand;
      if (memory) {
        y[0] = {memory, pitch}, y[1] = y[0].from(tall);
        gram = y[1].from(tall), polynomial = gram.from(side);
        band_squares = polynomial[side];
      }
      return 2 * (tall + side) * pitch + round_up(bands(), kLine);
    }

    void adam(Index piece) const {
      const Parameter<T> own = p;
      const Move<T> how = move;
      const Index end = lesser(p.size, (piece + 1) * kPiece);
#pragma omp simd
      for (Index i = piece * kPiece; i < end; ++i) own.adam(i, how);
    }

    // A band of Y, laid out as the parameter has it. A wide one's borrows the same band of y[1].
    struct Window {
      Matrix<T> values;
      Index rows, columns, first;  // `first` counts the parameter's entries before it
    };
    bool wide() const { return p.rows < length; }
    Window window(Rows rows) const {
      const Index count = rows.end - rows.begin;
      if (wide()) return {{y[1][rows.begin], kBand}, side, count, rows.begin};
      return {y[0].from(rows.begin), count, side, rows.begin * side};
    }

    void begin(Index band) const {
      const Rows rows = band_of(band, length);
      const Window w = window(rows);
      const Parameter<T> own = p;
      const Move<T> how = move;
      double squares = 0;
      for (Index i = 0, pitch = p.columns(); i < w.rows; ++i) {
        T* row = w.values[i];
        squares += total_of(w.columns, [&](Index j) {
          row[j] = own.direction(w.first + i * pitch + j, how);
          return row[j] * row[j];
        });
      }
      band_squares[band] = squares;
      if (wide()) transpose(y[0].from(rows.begin), w.values, w.rows, w.columns);
      clear_padding(y[0].from(rows.begin), rows.end - rows.begin, side);
    }

    void weigh(Stage stage, int step, Matrix<T> c, Matrix<T> left, Rows rows, Index columns) const {
      const auto squares = [&](Index band) { return double(band_squares[band]); };
      const StageWeights<T> w(stage, step, total_of(bands(), squares));
      for (Index i = rows.begin; i < rows.end; ++i) {
        for (Index j = 0; j < (stage == kApply ? columns : i + 1); j += kLanes<T>) {
          const Vec<T> weighed = w.product * load(c[i] + j);
          store(c[i] + j, multiply_add(splat(w.addend), load(left[i] + j), weighed));
        }
      }
    }

    // Takes the band's part of the lower triangle, and mirrors it.
    void symmetric(Stage stage, int step, Index reversed) const {
      const Rows rows = band_of(ceil_div(side, kBand) - 1 - reversed, side);
      const Matrix<T> c = stage == kGram ? gram : polynomial,
                      b = stage == kGram ? y[step % 2] : gram;
      product(c, stage == kGram ? transposed(b) : plain(b), b, rows, rows.end,
              stage == kGram ? length : side, kLowerC);
      weigh(stage, step, c, b, rows, side);
      transpose(c.from(0, rows.begin), c.from(rows.begin), rows.end - rows.begin, rows.begin);
      for (Index i = rows.begin; i < rows.end; ++i)
        for (Index j = rows.begin; j < i; ++j) c[j][i] = c[i][j];
      clear_padding(c.from(rows.begin), rows.end - rows.begin, side);
    }

    void apply(int step, Index band) const {
      const Rows rows = band_of(band, length);
      const Matrix<T> from = y[step % 2], to = y[1 - step % 2];
      product(to, plain(from), polynomial, rows, side, side);
      weigh(kApply, step, to, from, rows, side);
      if (step < kNewtonSchulzSteps - 1) return;
      static_assert(kNewtonSchulzSteps % 2 == 0, "the last Y must be in y[0]");
      const Window w = window(rows);
      if (wide()) transpose(w.values, to.from(rows.begin), w.columns, w.rows);
      const T rate = move.rate;
      for (Index i = 0, pitch = p.columns(); i < w.rows; ++i) {
        T *value = p.value + w.first + i * pitch, *row = w.values[i];
#pragma omp simd
        for (Index j = 0; j < w.columns; ++j) value[j] -= rate * row[j];
      }
    }
  };

  // body(entry, piece) for each of every entry's pieces(entry).
  template <class Pieces, class Body>
  void deal(Pieces pieces, Body body) const {
    Index total = 0;
    for (Index i = 0; i < count_; ++i) total += pieces(each_[i]);
    parallel_for(call_.threads, total, [&](Index piece) {
      const Entry* entry = each_;
      while (piece >= pieces(*entry)) piece -= pieces(*entry++);
      body(*entry, piece);
    });
  }

  const Call<T>& call_;
  Entry* each_;
  Index count_ = 0;
};

template <class T>
void update(const Call<T>& call) {
  Update<T>(call).run();
}

}  // namespace dcgp::DCGP_ISA
