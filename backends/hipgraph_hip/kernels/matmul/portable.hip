// The matmul loop for any GPU. `Atom` is all that differs between them: `Mma` from mma/, or its fp8 or sparse form.
//
// A block computes TILE_M x TILE_N of the product, and each of its WAVES_M x WAVES_N waves keeps a part of
// that in registers. `multiply_tiles`, of staged_loop.hip or direct_loop.hip, takes them through k.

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

  // The last tile of k is the only one that can be partial. Taking it first leaves the loop with no guards.
  const Index last_k = (end_k - 1) / TILE_K * TILE_K;
  multiply_tiles(wave, a, b, last_k, end_k);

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
