// The matmul loop for any GPU. `Atom` is all that differs between them: `Mma` from mma/, or its fp8 or sparse form.
//
// A block computes TILE_M x TILE_N of the product, and each of its WAVES_M x WAVES_N waves keeps a part of
// that in registers. While a wave multiplies one tile of k from shared memory, its loads of the next are in
// flight. With two STAGES of shared memory that takes one barrier a tile, and with one it takes two.

constexpr int WAVE_M = TILE_M / WAVES_M, WAVE_N = TILE_N / WAVES_N;
constexpr int ATOMS_M = WAVE_M / Atom::M, ATOMS_N = WAVE_N / Atom::N, STEPS = ROW_CHUNKS / Atom::CHUNKS;
constexpr int A_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = A_BYTES + TILE_N * ROW_BYTES;

struct Wave {
  Atom::Sums sums[ATOMS_M][ATOMS_N] = {};
  const int lane = u32(thread_index()) % WAVE_SIZE, index = u32(thread_index()) / WAVE_SIZE;
  const int down = u32(index) / WAVES_N, across = u32(index) % WAVES_N;
  const decltype(Atom::a_cursor(0, 0)) a_cursor = Atom::a_cursor(down * WAVE_M, lane);
  const Cursor b_cursor = Atom::b_cursor(across * WAVE_N, lane);

  template <int FIRST_STEP, int END_STEP>
  DEVICE void multiply(const u8* stage) {
    const auto a_first = afresh(a_cursor);
    const Cursor b_first = afresh(b_cursor);
    UNROLL for (int step = FIRST_STEP; step < END_STEP; ++step) {
      decltype(Atom::load(stage, a_first)) a[ATOMS_M];
      UNROLL for (int i = 0; i < ATOMS_M; ++i) a[i] = Atom::load(stage, a_first.plus(i * Atom::M, step * Atom::CHUNKS));
      UNROLL for (int j = 0; j < ATOMS_N; ++j) {
        const auto b = Atom::load(stage + A_BYTES, b_first.plus(j * Atom::N, step * Atom::CHUNKS));
        UNROLL for (int i = 0; i < ATOMS_M; ++i) Atom::multiply(sums[i][j], a[i], b);
      }
      UNROLL for (int i = 0; i < ATOMS_M * ATOMS_N; ++i) compute_by_now(sums[i / ATOMS_N][i % ATOMS_N]);
    }
  }
};

// The sums leave through shared memory, STRIP_ROWS rows of each wave at a time. There they change from the
// matrix instruction's layout to whole runs of a row, which the epilogue loads and stores at full width.
constexpr int STRIP_ROWS = 16, STRIP_ATOMS = STRIP_ROWS / Atom::M, STRIPS = WAVE_M / STRIP_ROWS;
constexpr int ROW_RUNS = TILE_N / WIDTH, RUNS_PER_THREAD = WAVES_M * STRIP_ROWS * ROW_RUNS / THREADS;
constexpr int RUNS_IN_FLIGHT = RUNS_PER_THREAD < 2 ? 1 : 2;
constexpr int CHUNK_SUMS = CHUNK_BYTES / sizeof(Accumulator), SUMS_PER_READ = WIDTH < CHUNK_SUMS ? WIDTH : CHUNK_SUMS;
static_assert(RUNS_PER_THREAD > 0 && WAVES_M * STRIP_ROWS * TILE_N * sizeof(Accumulator) <= SHARED_BYTES);

// Lanes that write together are 1, 2, 4 or 8 rows apart, depending on the instruction, and lanes that read
// together are two chunks apart. The swizzle gives each of those its own banks, of 32 or of gfx950's 64.
DEVICE Accumulator* strip_address(int row, int column) {
  const int chunk = u32(column) / CHUNK_SUMS;
  const int flip = 8 * (row & 1) ^ 4 * ((row ^ row >> 2 ^ row >> 3) & 1) ^ (row & 2) ^ (chunk >> 3 & 1);
  return reinterpret_cast<Accumulator*>(shared_memory) + row * TILE_N + (column ^ flip * CHUNK_SUMS);
}

DEVICE void write_strip(const Wave& wave, int strip) {
  UNROLL for (int i = 0; i < ATOMS_M; ++i) {
    if (i / STRIP_ATOMS != strip) continue;  // Registers cannot be indexed at run time.
    UNROLL for (int j = 0; j < ATOMS_N; ++j) {
      UNROLL for (int v = 0; v < Atom::VALUES; ++v) {
        const int row = wave.down * STRIP_ROWS + i % STRIP_ATOMS * Atom::M + Atom::row(wave.lane, v);
        const int column = wave.across * WAVE_N + j * Atom::N + Atom::column(wave.lane, v);
        *strip_address(row, column) = Atom::value(wave.sums[i][j], v);
      }
    }
  }
}

DEVICE void finish_strip(const Arguments& args, const Point& batch, Span stored, Index first_row, Index first_column) {
  _Pragma("unroll 1") for (int first = 0; first < RUNS_PER_THREAD; first += RUNS_IN_FLIGHT) {
    auto strip_row = [&](int i) { return int(u32((first + i) * THREADS + thread_index()) / ROW_RUNS); };
    auto strip_column = [&](int i) { return int(u32((first + i) * THREADS + thread_index()) % ROW_RUNS * WIDTH); };
    auto row = [&](int i) { return first_row + strip_row(i) / STRIP_ROWS * WAVE_M + strip_row(i) % STRIP_ROWS; };
    auto column = [&](int i) { return first_column + strip_column(i); };

    Expression<1, WIDTH> work[RUNS_IN_FLIGHT];
    UNROLL for (int i = 0; i < RUNS_IN_FLIGHT; ++i) work[i].load(args, product_point(args, batch, row(i), column(i)));
    UNROLL for (int i = 0; i < RUNS_IN_FLIGHT; ++i) {
      Accumulator product[WIDTH];
      UNROLL for (int read = 0; read < WIDTH; read += SUMS_PER_READ) {
        Run<Accumulator, SUMS_PER_READ> sums;
        sums.load(strip_address(strip_row(i), strip_column(i) + read));
        UNROLL for (int j = 0; j < SUMS_PER_READ; ++j) product[read + j] = sums[j];
      }
      const Point at = product_point(args, batch, row(i), column(i));
      if (stored.has(row(i)) && column(i) < args.n) work[i].finish(args, at, product);
    }
  }
}

KERNEL(THREADS, BLOCKS_PER_PROCESSOR) ENTRY(KERNEL_ARGUMENT Arguments args) {
  await_earlier_kernels();
  const u32 tile_rows = Share<TILE_M>::tile_rows(args), tiles = Share<TILE_M>::tiles(args, tile_rows);
  if (tiles < args.tiles && block_index() >= tiles) return;
  const TileIndex tile = tile_at(position_of_block<CHIPLETS>(tiles), tile_rows, args.tile_columns);
  const Share<TILE_M> share(args, tile);
  const Point batch = batch_point(args, tile.batch);
  const Index first_row = share.first_row, first_column = tile.column * TILE_N, end_k = share.is_zero ? 0 : share.k;
  auto a = a_loader(args, tile.batch, first_row);
  auto b = b_loader(args, tile.batch, first_column);
  share.aim(a, b);
  Wave wave;

  auto fetch = [&](Index k) INLINED { a.fetch<false>(k, end_k), b.fetch<false>(k, end_k), keep_issue_order(); };
  auto commit = [&](int stage) INLINED {
    a.commit<false>(shared_memory + stage), b.commit<false>(shared_memory + stage + A_BYTES);
  };

  // The last tile of k is the only one that can be partial. Taking it first leaves the loop with no guards.
  const Index last_k = (end_k - 1) / TILE_K * TILE_K;
  a.fetch<true>(last_k, end_k);
  b.fetch<true>(last_k, end_k);
  a.commit<true>(shared_memory);
  b.commit<true>(shared_memory + A_BYTES);
  sync_block();

  if constexpr (STAGES == 1) {
    _Pragma("unroll 1") for (Index k = 0; k < last_k; k += TILE_K) {
      fetch(k);
      wave.multiply<0, STEPS>(shared_memory);
      keep_issue_order();
      sync_block();
      commit(0);
      sync_block();
    }
    wave.multiply<0, STEPS>(shared_memory);
  } else {
    // The next tile goes into the other stage halfway through the math, which hides the writes. A turn starts one
    // step into a tile, so that the barrier has math on both sides to overlap with the reads that follow it.
    constexpr int HALFWAY = (STEPS + 1) / 2;
    int stage = 0;
    if (last_k > 0) fetch(0);
    wave.multiply<0, 1>(shared_memory);
    _Pragma("unroll 1") for (Index k = 0; k < last_k; k += TILE_K) {
      wave.multiply<1, HALFWAY>(shared_memory + stage);
      keep_issue_order();
      commit(STAGE_BYTES - stage);
      fetch(smaller(k + TILE_K, last_k - TILE_K));  // The last turn fetches a tile again, and drops it.
      wave.multiply<HALFWAY, STEPS>(shared_memory + stage);
      sync_block();
      stage = STAGE_BYTES - stage;
      wave.multiply<0, 1>(shared_memory + stage);
    }
    wave.multiply<1, STEPS>(shared_memory + stage);
  }

  _Pragma("unroll 1") for (int strip = 0; strip < STRIPS; ++strip) {
    sync_block();
    write_strip(wave, strip);
    sync_block();
    finish_strip(args, batch, share.stored_rows, first_row + strip * STRIP_ROWS, first_column);
    // Where the epilogue broadcasts the product, further entries of the batch are copies of this one.
    for (Index copy = tile.batch + args.tiled_batches; HAS_COPIES && copy < args.batches; copy += args.tiled_batches) {
      finish_strip(args, batch_point(args, copy), share.stored_rows, first_row + strip * STRIP_ROWS, first_column);
    }
  }
}
