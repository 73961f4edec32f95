// Brings q, k and v from global memory, through registers, into shared memory. Whatever is not a real element
// arrives as 0: rows past a length, columns past the head size, and places outside a pool or a ragged array.
//
// In shared memory an operand is a series of panels, each a tile of matmul/shared_tile.hip. A panel of q or k has
// TILE_K of the columns of every row. One of v is transposed: it has a row of keys for each of TILE_K columns.

// One batch of an operand. PORT is its place in the arguments. It is ragged if Offset is not void, and paged if
// PAGE_ROWS is not 0. HAS_RUNS says that its rows are made of aligned chunks.
template <int PORT, class T, int COLUMNS, class Offset, int PAGE_ROWS, bool HAS_RUNS>
struct Operand {
  static constexpr bool IS_RAGGED = !is_same<Offset, void>;
  static constexpr int PANELS = (COLUMNS + TILE_K - 1) / TILE_K;
  using Position = Choose<IS_RAGGED, i64, Index>;

  const Arguments& args;
  const Index table_row;
  Position start = 0;

  DEVICE Operand(const Arguments& args, Index batch) : args(args), table_row(batch * args.table_strides[2 * PORT]) {
    if constexpr (IS_RAGGED) {
      start = op::mul(i64(static_cast<const Offset*>(args.tables[PORT])[table_row]), args.offset_units[PORT]);
    } else if constexpr (PAGE_ROWS == 0) {
      start = batch * stride(0);
    }
  }

  DEVICE const T* elements() const { return static_cast<const T*>(args.operands[PORT]); }
  DEVICE Index stride(int dim) const { return dim == 3 && HAS_RUNS ? 1 : args.operand_strides[4 * PORT + dim]; }
  DEVICE bool holds(Position at) const { return !IS_RAGGED || u64(at) < u64(args.operand_lengths[PORT]); }

  // The chunk from `column` on, of a row that is within the length.
  DEVICE Chunk read(Index head, Index row, int column) const {
    if (COLUMNS % TILE_K != 0 && column >= COLUMNS) return {};
    Index offset = head * stride(1) + column * stride(3);
    if constexpr (PAGE_ROWS > 0) {
      const Index slot = u32(row) / PAGE_ROWS;
      const int page = static_cast<const int*>(args.tables[PORT])[table_row + slot * args.table_strides[2 * PORT + 1]];
      if (page < 0 || page >= args.operand_lengths[PORT]) return {};
      offset += page * stride(0);
      row -= slot * PAGE_ROWS;
    }
    const Position at = op::add(start, Position(offset + row * stride(2)));
    const bool is_whole = COLUMNS % CHUNK_K == 0 || column + CHUNK_K <= COLUMNS;
    const bool is_run = !IS_RAGGED || (at % CHUNK_K == 0 && holds(at) && holds(at + CHUNK_K - 1));
    return widened(HAS_RUNS && is_whole && is_run ? read_run(at) : read_elements(at, COLUMNS - column));
  }

  DEVICE Run<T, CHUNK_K> read_run(Position at) const {
    Run<T, CHUNK_K> run;
    run.load(elements() + at);
    return run;
  }

  DEVICE Run<T, CHUNK_K> read_elements(Position first, int count) const {
    return Run<T, CHUNK_K>::of_bits([&](int i) {
      const Position at = op::add(first, Position(i * stride(3)));
      Run<T, 1> element = {};
      if ((COLUMNS % CHUNK_K == 0 || i < count) && holds(at)) element.load(elements() + at);
      return element.bits(0);
    });
  }

  static DEVICE Chunk widened(const Run<T, CHUNK_K>& run) {
    if constexpr (is_same<T, Element>) return run;
    else return Chunk::of_values([&](int i) { return Value<Element>(run[i]); });
  }
};

using QueryOperand = Operand<0, Q, HEAD_SIZE, QOffset, Q_PAGE_ROWS, Q_HAS_RUNS>;
using KeyOperand = Operand<1, K, HEAD_SIZE, KOffset, K_PAGE_ROWS, K_HAS_RUNS>;
using ValueOperand = Operand<2, V, VALUE_SIZE, VOffset, V_PAGE_ROWS, V_HAS_RUNS>;

// ROWS rows of an operand on their way. A thread's piece is one chunk of PIECE_ROWS consecutive rows. Neighbouring
// threads go along a panel's row, then down the panel, then to the next panel.
template <int ROWS, int PANELS, int PIECE_ROWS>
struct Staged {
  static constexpr int PIECES_DOWN = ROWS / PIECE_ROWS, PIECES = PANELS * PIECES_DOWN * ROW_CHUNKS;
  static constexpr int OWN_PIECES = (PIECES + THREADS - 1) / THREADS;

  Chunk chunks[OWN_PIECES][PIECE_ROWS];

  // Calls `visit(i, panel, first row, chunk)` for each of this thread's pieces.
  template <class Visit>
  static DEVICE void for_pieces(Visit visit) {
    const u32 thread = u32(afresh(thread_index())) % THREADS;
    UNROLL for (int i = 0; i < OWN_PIECES; ++i) {
      const u32 piece = i * THREADS + thread, line = piece / ROW_CHUNKS;
      if (PIECES % THREADS == 0 || piece < PIECES) {
        visit(i, line / PIECES_DOWN, line % PIECES_DOWN * PIECE_ROWS, piece % ROW_CHUNKS);
      }
    }
  }

  // Starts the loads. `read(row, column)` gives a chunk of one of the first `count` rows.
  template <class Read>
  DEVICE void fetch(Index count, Read read) {
    for_pieces([&](int i, int panel, int row, int chunk) {
      UNROLL for (int r = 0; r < PIECE_ROWS; ++r) {
        chunks[i][r] = row + r < count ? read(row + r, panel * TILE_K + chunk * CHUNK_K) : Chunk{};
      }
    });
  }

  template <class Place>
  DEVICE void commit(u8* panels, Place row_in_panel) const {
    static_assert(PIECE_ROWS == 1);
    for_pieces([&](int i, int panel, int row, int chunk) {
      chunks[i][0].store(panels + panel * ROWS * ROW_BYTES + Cursor::at(row_in_panel(row), chunk).offset);
    });
  }

  DEVICE void commit_transposed(u8* panels) const {
    for_pieces([&](int i, int panel, int row, int chunk) {
      u8* const place = panels + panel * TILE_K * ROW_BYTES + row % CHUNK_K * sizeof(Element);
      const Cursor cursor = Cursor::at(chunk * CHUNK_K, row / CHUNK_K);
      UNROLL for (int column = 0; column < CHUNK_K; ++column) {
        const auto run = Run<Element, PIECE_ROWS>::of_bits([&](int r) { return chunks[i][r].bits(column); });
        run.store(place + cursor.plus(column, 0).offset);
      }
    });
  }
};
