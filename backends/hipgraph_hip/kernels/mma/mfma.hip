// The matrix step on AMD's CDNA chips (gfx90a, gfx942, gfx950): 16 x 16 MFMA on a wave of 64.
// fma.hip describes the interface.
//
// Lane l supplies row l % 16 of each operand, and the (l / 16)-th run of k. A lane reads a whole chunk, which
// may be several instructions' worth. That hands the instructions k out of order, but in the same order for
// A and B, so the sum is the same.

struct Mma {
  static constexpr int M = 16, N = 16, CHUNKS = 4, VALUES = 4;
  using Fragment = Chunk;
  using Sums = Vector<Accumulator, VALUES>;

  static DEVICE int row(int lane, int v) { return 4 * (lane / 16) + v; }
  static DEVICE int column(int lane, int) { return lane % 16; }
  static DEVICE Cursor a_cursor(int first_row, int lane) { return Cursor::at(first_row + lane % 16, lane / 16); }
  static DEVICE Cursor b_cursor(int first_row, int lane) { return a_cursor(first_row, lane); }
  static DEVICE Fragment load(const u8* tile, Cursor cursor) { return cursor.read(tile); }
  static DEVICE Accumulator value(const Sums& sums, int v) { return sums[v]; }

  template <class Operand>
  struct Parts { Operand parts[CHUNK_BYTES / sizeof(Operand)]; };

  // Runs the instruction once for each part of the chunks that has the size of its operand type.
#define MFMA(name, ...)                                                                                \
  {                                                                                                    \
    const auto x = __builtin_bit_cast(Parts<__VA_ARGS__>, a), y = __builtin_bit_cast(Parts<__VA_ARGS__>, b); \
    UNROLL for (int i = 0; i < CHUNK_BYTES / int(sizeof(__VA_ARGS__)); ++i) {                          \
      sums = __builtin_amdgcn_mfma_##name(x.parts[i], y.parts[i], sums, 0, 0, 0);                      \
    }                                                                                                  \
  }

  template <class Sum, class T>
  static DEVICE void multiply(Sum& sums, const Run<T, CHUNK_K>& a, const Run<T, CHUNK_K>& b) {
    if constexpr (is_same<T, float>) MFMA(f32_16x16x4f32, float)
#if defined(__gfx950__)
    if constexpr (is_same<T, f16>) MFMA(f32_16x16x32_f16, Vector<_Float16, 8>)
    if constexpr (is_same<T, bf16>) MFMA(f32_16x16x32_bf16, Vector<__bf16, 8>)
    if constexpr (is_same<T, i8>) MFMA(i32_16x16x64_i8, Vector<int, 4>)
#else
    if constexpr (is_same<T, f16>) MFMA(f32_16x16x16f16, Vector<_Float16, 4>)
    if constexpr (is_same<T, bf16>) MFMA(f32_16x16x16bf16_1k, Vector<short, 4>)
#if defined(__gfx90a__)
    if constexpr (is_same<T, i8>) MFMA(i32_16x16x16i8, int)
#else
    if constexpr (is_same<T, i8>) {
      // Through a struct of two longs, LLVM would read half of the chunk from LDS twice.
      const auto x = __builtin_bit_cast(Vector<long, 2>, a), y = __builtin_bit_cast(Vector<long, 2>, b);
      UNROLL for (int i = 0; i < 2; ++i) sums = __builtin_amdgcn_mfma_i32_16x16x32_i8(x[i], y[i], sums, 0, 0, 0);
    }
#endif
#endif
  }
};

// An MFMA never sinks, and pinning its sums would copy them out of the accumulation registers.
DEVICE void compute_by_now(const Mma::Sums&) {}
