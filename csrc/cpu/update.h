// The update. Every pass deals pieces of all parameters to the threads at once, and no result
// depends on which thread took which.
//
// Two Newton–Schulz steps share their products with Y, which is most often far longer than it is
// wide: with Q(G) = a + b G + c G², they are Y ← Y Q₀ Q(Q₀ G Q₀), where Q₀ = Q(G). All factors but
// Y are symmetric and commute. Four steps taken in this way would break the accuracy rule.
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
    for (Index i = 0; run.max_grad_norm && i < count_; ++i) {
      const T* g = each_[i].p.gradient;
      squares += total_of(each_[i].p.size, [&](Index k) { return double(g[k]) * g[k]; });
    }
    for (Index i = 0; i < count_; ++i) each_[i].move = each_[i].p.plan(run, squares);
    run.finish();
    if (!each_[0].move.finite) return;

    deal([](const Entry& e) { return e.p.muon() ? e.bands() : ceil_div(e.p.size, kPiece); },
         [](const Entry& e, Index piece) { e.p.muon() ? e.begin(piece) : e.adam(piece); });
    for (int pair = 0; pair < kPairs; ++pair) {
      for (int stage = 0; stage < kStages; ++stage)
        deal([](const Entry& e) { return ceil_div(e.side, kBand); },
             [&](const Entry& e, Index band) { e.symmetric(pair, stage, band); });
      deal([](const Entry& e) { return e.bands(); },
           [&](const Entry& e, Index band) { e.apply(pair, band); });
    }
  }

 private:
  // squares[result] = squares[left] squares[right], or Q of that square. -1 stands for Y.
  struct Stage {
    int result, left, right;
    bool polynomial;
  };
  static constexpr int kPairs = kNewtonSchulzSteps / 2, kStages = 6;
  static constexpr Stage kProgram[kStages] = {
      {0, -1, -1, false},  // G
      {1, 0, 0, true},     // Q₀
      {2, 0, 1, false},    // G Q₀
      {0, 2, 1, false},    // G Q₀ Q₀
      {2, 0, 0, true},     // Q₁
      {0, 1, 2, false},    // Q₀ Q₁
  };

  static constexpr Index kPiece = 4096;
  // Rows. Whole micro-kernels and whole vectors, so no product writes right of its band's end.
  static constexpr Index kBand = 48;

  struct Entry {
    Parameter<T> p;
    Move<T> move{};
    Index length = 0, side = 0;  // of Y; zero under Adam
    Matrix<T> y[2]{}, squares[3]{};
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
        for (int i = 0; i < 3; ++i) squares[i] = y[1].from(tall + i * side);
        band_squares = squares[2][side];
      }
      return (2 * tall + 3 * side) * pitch + round_up(bands(), kLine);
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
      double sum = 0;
      for (Index i = 0, pitch = p.columns(); i < w.rows; ++i) {
        T* row = w.values[i];
        sum += total_of(w.columns, [&](Index j) {
          row[j] = own.direction(w.first + i * pitch + j, how);
          return row[j] * row[j];
        });
      }
      band_squares[band] = sum;
      if (wide()) transpose(y[0].from(rows.begin), w.values, w.rows, w.columns);
      clear_padding(y[0].from(rows.begin), rows.end - rows.begin, side);
    }

    // Takes the band's part of the lower triangle, and mirrors it. The longest bands come first.
    void symmetric(int pair, int number, Index reversed) const {
      const Stage stage = kProgram[number];
      const Rows rows = band_of(ceil_div(side, kBand) - 1 - reversed, side);
      const bool gram = number == 0, last = number == kStages - 1;
      const Matrix<T> c = squares[stage.result], b = gram ? y[pair % 2] : squares[stage.right];
      product(c, gram ? transposed(b) : plain(squares[stage.left]), b, rows, rows.end,
              gram ? length : side, kLowerC);

      const auto of_band = [&](Index band) { return double(band_squares[band]); };
      const T scale = pair ? 1 : inverse_norm(T(total_of(bands(), of_band)));
      const T weight = stage.polynomial ? T(kMuonC) : gram ? scale * scale : last ? scale : 1;
      for (Index i = rows.begin; weight != 1 && i < rows.end; ++i) {
        for (Index j = 0; j <= i; j += kLanes<T>) {
          const Vec<T> linear = stage.polynomial ? T(kMuonB) * load(b[i] + j) : Vec<T>{};
          store(c[i] + j, multiply_add(splat(weight), load(c[i] + j), linear));
        }
        if (stage.polynomial) c[i][i] += T(kMuonA);
      }
      transpose(c.from(0, rows.begin), c.from(rows.begin), rows.end - rows.begin, rows.begin);
      for (Index i = rows.begin; i < rows.end; ++i)
        for (Index j = rows.begin; j < i; ++j) c[j][i] = c[i][j];
      clear_padding(c.from(rows.begin), rows.end - rows.begin, side);
    }

    void apply(int pair, Index band) const {
      const Rows rows = band_of(band, length);
      const Matrix<T> to = y[1 - pair % 2];
      product(to, plain(y[pair % 2]), squares[0], rows, side, side);
      if (pair < kPairs - 1) return;
      static_assert(kNewtonSchulzSteps % 4 == 0, "the last Y must be in y[0]");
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
