// Nothing but independent multiply-adds in registers, as fast as a core can do them.

#if defined(__AVX512F__)
constexpr int LANES = 16, SUMS = 24;
#elif defined(__AVX__)
constexpr int LANES = 8, SUMS = 12;
#else
constexpr int LANES = 4, SUMS = 24;
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));

extern "C" int width() { return LANES * SUMS; }

// Does `width()` multiply-adds in each round, and gives by how much all sums have grown.
extern "C" double multiply_adds(int rounds, float factor, float addend) {
  Vector sums[SUMS];
  for (int i = 0; i < SUMS; ++i)
    for (int lane = 0; lane < LANES; ++lane) sums[i][lane] = i * LANES + lane;
  for (int round = 0; round < rounds; ++round) {
#pragma GCC unroll 24
    for (int i = 0; i < SUMS; ++i) sums[i] = sums[i] * factor + addend;
  }
  double growth = 0;
  for (int i = 0; i < SUMS; ++i)
    for (int lane = 0; lane < LANES; ++lane) growth += sums[i][lane] - (i * LANES + lane);
  return growth;
}
