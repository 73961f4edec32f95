// What goes with one piece of an operand, and lies in an array of its own: scales, or the positions of sparse values.

DEVICE constexpr Lay lay_of(bool has_runs_along_k, bool has_runs_down_rows) {
  return has_runs_along_k ? Lay::BY_ROWS : has_runs_down_rows ? Lay::BY_COLUMNS : Lay::SCATTERED;
}

// ROWS x DEPTH elements, which move in the aligned runs that LAY promises.
template <class T, int ROWS, int DEPTH, Lay LAY>
struct Sidecar {
  static constexpr bool ALONG_K = LAY == Lay::BY_ROWS, DOWN_ROWS = LAY == Lay::BY_COLUMNS;
  static constexpr int RUN_DEPTH = ALONG_K ? DEPTH : 1, RUN_ROWS = DOWN_ROWS ? ROWS : 1;
  Run<T, RUN_ROWS * RUN_DEPTH> runs[ROWS / RUN_ROWS][DEPTH / RUN_DEPTH];

  template <class Function>
  DEVICE void load(Function address_of) {
    UNROLL for (int row = 0; row < ROWS; row += RUN_ROWS) {
      UNROLL for (int k = 0; k < DEPTH; k += RUN_DEPTH) runs[row / RUN_ROWS][k / RUN_DEPTH].load(address_of(row, k));
    }
  }

  DEVICE Bits<T> bits(int row, int k) const {
    return runs[row / RUN_ROWS][k / RUN_DEPTH].bits(row % RUN_ROWS + k % RUN_DEPTH);
  }

  DEVICE Value<T> at(int row, int k) const { return decode<T>(bits(row, k)); }

  // Of a row that fits in one word.
  DEVICE u32 row_bits(int row) const {
    if constexpr (ALONG_K) return runs[row][0].words[0];
    else return Run<T, DEPTH>::of_bits([&](int k) { return bits(row, k); }).words[0];
  }
};
