// How attention uses `mma.sync`. queries_as_columns.hip describes the interface.
//
// The products are Q K^T and then P V. A lane has sums of two queries, 8 apart, and shares them with three
// neighbours. An atom's sums, rounded in pairs, already are a fragment of A, so keys keep their order.

struct Step {
  static constexpr int QUERIES = Mma::M, ACROSS = Mma::N, OWN_QUERIES = 2;
  static constexpr int PEERS = 4, NEAREST_PEER = 1;

  static DEVICE constexpr int own_query(int v) { return v / 2 % 2; }
  static DEVICE int query(int lane, int own) { return Mma::row(lane, 2 * own); }
  static DEVICE int across(int lane, int v) { return Mma::column(lane, v); }
  static DEVICE int peer(int lane) { return u32(lane) % PEERS; }

  static DEVICE int key(int lane, int n) { return n / Mma::VALUES * ACROSS + across(lane, n % Mma::VALUES); }
  static DEVICE int row_of_key(u32 key) { return key; }

  static DEVICE Cursor query_cursor(int first_row, int lane) { return Mma::a_cursor(first_row, lane); }
  static DEVICE Cursor operand_cursor(int lane) { return Mma::b_cursor(0, lane); }

  static DEVICE void multiply(Mma::Sums& sums, const Mma::Fragment& queries, const Mma::Fragment& operand) {
    Mma::multiply(sums, queries, operand);
  }

  static DEVICE void set(Mma::Sums& sums, int v, Accumulator value) { sums.values[v] = value; }

  static DEVICE Mma::Fragment weights(const Chunk* own, int step, int) {
    const u32* words = own[step].words;
    return {{words[0], words[1], words[2], words[3]}};
  }
};
