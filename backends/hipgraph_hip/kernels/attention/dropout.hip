// Dropout, by the formula in docs/attention.md. A draw serves a square of two rows by two keys, and in every loop a
// lane's scores come in pairs of neighbouring keys, whether they are transposed or not.

template <class T>
DEVICE i64 read_integer(const T* address) { return *address; }

struct Dropout {
  const Arguments& args;
  const i64 seed = HAS_SEED ? read_integer(args.seed) : i64(args.seed_value);
  const i64 offset = HAS_OFFSET ? read_integer(args.offset) : i64(args.offset_value);
  const Accumulator scale = HAS_DROPOUT_SCALE ? read_one(args.dropout_scale) : Accumulator(args.dropout_scale_value);

  // Multiplies a lane's COUNT values by their factors. Value n is in `row_of(n)`, at `key_of(n)`.
  template <int COUNT, class RowOf, class KeyOf>
  DEVICE void apply(Accumulator* values, RowOf row_of, KeyOf key_of) const {
    constexpr int BATCH = smaller(COUNT, 32);
    UNROLL for (int first = 0; HAS_DROPOUT && first < COUNT; first += BATCH) {
      // Unrolled, the draws would all run at once and take hundreds of registers.
      u32 kept = DRAWS ? 0 : ~0u;
      _Pragma("unroll 2") for (u32 n = 0; DRAWS && n < BATCH; n += 2) {
        kept |= kept_of_pair(row_of(first + n), key_of(first + n)) << n;
      }
      UNROLL for (int n = first; n < first + BATCH; ++n) {
        if constexpr (HAS_DROPOUT_MASK) values[n] *= mask_at(row_of(n), key_of(n));
        values[n] *= kept >> (n - first) & 1 ? scale : 0;
      }
    }
  }

  // A bit for `key`, which is even, and one for the next.
  DEVICE u32 kept_of_pair(const Row& row, Index key) const {
    constexpr int NEXT_ROW = IS_TRANSPOSED ? 1 : 2, NEXT_KEY = IS_TRANSPOSED ? 2 : 1;
    const i64* steps = args.square_steps;
    const Index query = row.work.query(row.row);
    const u64 first = row.work.batch * steps[0] + row.work.head(row.row) * steps[1] + (query >> 1) * steps[2];
    const Philox drawn(seed, offset, first + (key >> 1) * (IS_TRANSPOSED ? steps[3] : 1));
    auto keeps = [&](int word) { return u32(drawn.words[word] >= args.dropout_threshold); };
    const u32 upper = keeps(0) | keeps(NEXT_KEY) << 1, lower = keeps(NEXT_ROW) | keeps(NEXT_ROW + NEXT_KEY) << 1;
    return query & 1 ? lower : upper;
  }

  DEVICE Accumulator mask_at(const Row& row, Index key) const {
    if (row.row >= row.work.end_row() || key >= row.work.key_length) return 0;
    return read_one(args.dropout_mask + (row.offset(args.dropout_mask_strides) + key * args.dropout_mask_strides[3]));
  }
};
