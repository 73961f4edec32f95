// Dropout, by the formula in docs/attention.md. A draw serves a square of two rows by two keys, so it works on pairs
// of neighbouring keys: a lane holds those in every loop, whether the scores are transposed or not.

template <class T>
DEVICE i64 read_integer(const T* address) { return *address; }

struct Dropout {
  const Arguments& args;
  const i64 seed = HAS_SEED ? read_integer(args.seed) : i64(args.seed_value);
  const i64 offset = HAS_OFFSET ? read_integer(args.offset) : i64(args.offset_value);
  const Accumulator scale = HAS_DROPOUT_SCALE ? read_one(args.dropout_scale) : Accumulator(args.dropout_scale_value);

  // Multiplies a pair by its factors. The first is at `key`, which is even.
  DEVICE void apply(const Row& row, Index key, Accumulator* pair) const {
    const Work& work = row.work;
    const Index head = work.head(row.row), query = work.query(row.row);
    if constexpr (DRAWS) {
      const i64* steps = args.square_steps;
      const u64 first = work.batch * steps[0] + head * steps[1] + (query >> 1) * steps[2];
      const Philox drawn(seed, offset, first + (key >> 1) * (IS_TRANSPOSED ? steps[3] : 1));
      constexpr int NEXT_ROW = IS_TRANSPOSED ? 1 : 2, NEXT_KEY = IS_TRANSPOSED ? 2 : 1;
      UNROLL for (int i = 0; i < 2; ++i) {
        const u32 word = query & 1 ? drawn.words[NEXT_ROW + i * NEXT_KEY] : drawn.words[i * NEXT_KEY];
        pair[i] *= word >= args.dropout_threshold ? scale : 0;
      }
    } else if constexpr (HAS_DROPOUT_MASK) {
      const Index* strides = args.dropout_mask_strides;
      const Index start = work.batch * strides[0] + head * strides[1] + query * strides[2];
      UNROLL for (int i = 0; i < 2; ++i) {
        const bool is_real = row.row < work.end_row() && key + i < work.key_length;
        pair[i] *= is_real ? read_one(args.dropout_mask + (start + (key + i) * strides[3])) * scale : 0;
      }
    } else if constexpr (HAS_DROPOUT) {
      pair[0] *= scale, pair[1] *= scale;
    }
  }
};
