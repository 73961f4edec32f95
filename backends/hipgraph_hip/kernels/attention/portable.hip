// The attention loop for any GPU. `Mma` and `Step` are all that differs between them.
//
// A block takes TILE_ROWS rows of the result, and each wave keeps the sums of WAVE_ROWS of them in registers. For
// each tile of keys a wave computes scores, turns them into weights against the largest logit so far, and adds the
// weighted values. The values load during the first product and the next keys during the second, so one buffer for
// each is enough. Where even that is too much, they take turns in one: SHARES_BUFFER.

constexpr int WAVE_ROWS = TILE_ROWS / WAVES, ROW_ATOMS = WAVE_ROWS / Step::QUERIES;
constexpr int KEY_ATOMS = TILE_KEYS / Step::ACROSS, VALUE_ATOMS = (VALUE_SIZE + Step::ACROSS - 1) / Step::ACROSS;
constexpr int OWN_SCORES = KEY_ATOMS * Mma::VALUES, OWN_CHUNKS = OWN_SCORES / CHUNK_K;
constexpr int STEP_K = Mma::CHUNKS * CHUNK_K, PANEL_STEPS = TILE_K / STEP_K;
constexpr int HEAD_STEPS = (HEAD_SIZE + STEP_K - 1) / STEP_K, UNROLLED_STEPS = HOLDS_QUERIES ? HEAD_STEPS : 2;
static_assert(TILE_KEYS == TILE_K && OWN_SCORES % CHUNK_K == 0);

// Shared memory has the queries, the keys and the values. Queries that move on into registers give up their room.
constexpr int PANEL_BYTES = TILE_K * ROW_BYTES, QUERY_PANEL_BYTES = TILE_ROWS * ROW_BYTES;
constexpr int KEYS_AT = HOLDS_QUERIES ? 0 : QueryOperand::PANELS * QUERY_PANEL_BYTES;
constexpr int VALUES_AT = KEYS_AT + (SHARES_BUFFER ? 0 : KeyOperand::PANELS * PANEL_BYTES);
static_assert(VALUES_AT + ValueOperand::PANELS * PANEL_BYTES <= SHARED_BYTES);

// A thread transposes as many keys at once as leaves none idle.
constexpr int OWN_VALUE_CHUNKS = ValueOperand::PANELS * TILE_KEYS * ROW_CHUNKS / THREADS;
constexpr int TRANSPOSED_KEYS = OWN_VALUE_CHUNKS >= CHUNK_K ? CHUNK_K : OWN_VALUE_CHUNKS >= 4 ? 4 : 2;

// The result leaves through shared memory, where it changes from the instruction's layout to runs of a row. A strip
// is one atom of a wave's rows, by TILE_K columns. The padding spreads its rows over the banks.
constexpr int STRIP_ATOMS = TILE_K / Step::ACROSS, STRIP_PITCH = TILE_K + CHUNK_BYTES / sizeof(Accumulator);
static_assert(WAVES * Step::QUERIES * STRIP_PITCH * sizeof(Accumulator) <= SHARED_BYTES);

template <class Combine>
DEVICE Accumulator among_peers(Accumulator value, Combine combine) {
  UNROLL for (int distance = 1; distance < Step::PEERS; distance *= 2) {
    value = combine(value, exchanged(value, distance * Step::NEAREST_PEER));
  }
  return value;
}

template <class T>
DEVICE Run<T, CHUNK_K> rounded_weights(const Accumulator* weights) {
#ifndef HAS_BF16_PAIR
  // Ties may go up, and a NaN is in the row's total anyway. That saves most of the cost of rounding by hand.
  constexpr u32 HALF = 0x8000;
  if constexpr (is_same<T, bf16>) {
    return Run<T, CHUNK_K>::of_bits([&](int i) { return (bits_of(weights[i]) + HALF) >> 16; });
  }
#endif
  return Run<T, CHUNK_K>::of_values([&](int i) { return weights[i]; });
}

struct Wave {
  const Arguments& args;
  const Work& work;
  const int lane = u32(thread_index()) % WAVE_SIZE, index = same_in_wave(u32(thread_index()) / WAVE_SIZE);
  const Index first_row = work.first_row + index * WAVE_ROWS;
  const Keys needed = work.keys_of_any(args, first_row, WAVE_ROWS);
  const Keys unmasked = work.keys_of_all(args, first_row, WAVE_ROWS);
  const Accumulator scale = logit_scale(args);

  Mma::Fragment queries[ROW_ATOMS][HOLDS_QUERIES ? HEAD_STEPS : 1];
  Chunk weights[ROW_ATOMS][OWN_CHUNKS];
  Mma::Sums sums[ROW_ATOMS][VALUE_ATOMS] = {};
  // For each of the lane's rows. Its peers have the same `largest`, and the rest of the total.
  Accumulator largest[ROW_ATOMS][Step::OWN_QUERIES], totals[ROW_ATOMS][Step::OWN_QUERIES] = {};
  Accumulator slopes[ROW_ATOMS][Step::OWN_QUERIES];

  DEVICE Wave(const Arguments& args, const Work& work) : args(args), work(work) {
    UNROLL for (int i = 0; i < ROW_ATOMS; ++i) {
      UNROLL for (int own = 0; own < Step::OWN_QUERIES; ++own) {
        largest[i][own] = -infinity();
        slopes[i][own] = HAS_ALIBI ? alibi_slope(args, work.head(row(i, own).row)) : 0;
      }
      UNROLL for (int step = 0; HOLDS_QUERIES && step < HEAD_STEPS; ++step) queries[i][step] = read_queries(i, step);
    }
  }

  DEVICE Row row(int i, int own) const { return {args, work, first_row + i * Step::QUERIES + Step::query(lane, own)}; }

  DEVICE Mma::Fragment read_queries(int i, int step) const {
    const Cursor cursor = Step::query_cursor(index * WAVE_ROWS, lane);
    return Mma::load(shared_memory + step / PANEL_STEPS * QUERY_PANEL_BYTES,
                     cursor.plus(i * Step::QUERIES, step % PANEL_STEPS * Mma::CHUNKS));
  }

  // The first product and the softmax: sets `weights` for the tile of keys in shared memory.
  DEVICE void weigh(Index first_key) {
    Mma::Sums scores[ROW_ATOMS][KEY_ATOMS] = {};
    const Cursor cursor = {afresh(Step::operand_cursor(lane).offset)};
    _Pragma("unroll UNROLLED_STEPS") for (int step = 0; step < HEAD_STEPS; ++step) {
      const u8* panel = shared_memory + KEYS_AT + step / PANEL_STEPS * PANEL_BYTES;
      Mma::Fragment q[ROW_ATOMS];
      UNROLL for (int i = 0; i < ROW_ATOMS; ++i) q[i] = HOLDS_QUERIES ? queries[i][step] : read_queries(i, step);
      UNROLL for (int j = 0; j < KEY_ATOMS; ++j) {
        const Mma::Fragment k = Mma::load(panel, cursor.plus(j * Step::ACROSS, step % PANEL_STEPS * Mma::CHUNKS));
        UNROLL for (int i = 0; i < ROW_ATOMS; ++i) Step::multiply(scores[i][j], q[i], k);
      }
      UNROLL for (int n = 0; n < ROW_ATOMS * KEY_ATOMS; ++n) compute_by_now(scores[n / KEY_ATOMS][n % KEY_ATOMS]);
    }
    UNROLL for (int i = 0; i < ROW_ATOMS; ++i) {
      Accumulator logits[OWN_SCORES];
      UNROLL for (int n = 0; n < OWN_SCORES; ++n) {
        const Accumulator score = Mma::value(scores[i][n / Mma::VALUES], n % Mma::VALUES);
        const int own = Step::own_query(n);
        logits[n] = row(i, own).logit(score, first_key + Step::key(lane, n), scale, slopes[i][own]);
      }
      if (!unmasked.has_all_of_tile(first_key)) mask(i, first_key, logits);
      UNROLL for (int own = 0; own < Step::OWN_QUERIES; ++own) exponentiate(i, own, logits);
      UNROLL for (int c = 0; c < OWN_CHUNKS; ++c) weights[i][c] = rounded_weights<Element>(logits + c * CHUNK_K);
    }
  }

  DEVICE void mask(int i, Index first_key, Accumulator* logits) const {
    // A lane's keys are constants apart, so moving the bounds instead makes each test one comparison.
    const Index origin = first_key + afresh(Step::key(lane, 0));
    UNROLL for (int n = 0; n < OWN_SCORES; ++n) {
      const Keys kept = row(i, Step::own_query(n)).keys();
      const int key = Step::key(0, n);
      if ((HAS_LEFT && key < kept.first - origin) || key >= kept.end - origin) logits[n] = -infinity();
    }
  }

  // Replaces one row's logits by weights. If the row has a new largest logit, its sums so far shrink to match.
  DEVICE void exponentiate(int i, int own, Accumulator* logits) {
    const Accumulator before = largest[i][own];
    Accumulator now = before;
    UNROLL for (int n = 0; n < OWN_SCORES; ++n) {
      if (Step::own_query(n) == own) now = math::fmax(now, logits[n]);
    }
    largest[i][own] = now = among_peers(now, [](Accumulator a, Accumulator b) { return math::fmax(a, b); });
    if (now != before) {
      const Accumulator factor = weight_of(before - now);
      totals[i][own] *= factor;
      change_sums(i, own, [&](Accumulator sum) { return sum * factor; });
    }
    const Accumulator shift = shift_for(now);
    UNROLL for (int n = 0; n < OWN_SCORES; ++n) {
      if (Step::own_query(n) == own) totals[i][own] += logits[n] = weight_of(logits[n] - shift);
    }
  }

  template <class Change>
  DEVICE void change_sums(int i, int own, Change change) {
    UNROLL for (int j = 0; j < VALUE_ATOMS; ++j) {
      UNROLL for (int v = 0; v < Mma::VALUES; ++v) {
        if (Step::own_query(v) == own) Step::set(sums[i][j], v, change(Mma::value(sums[i][j], v)));
      }
    }
  }

  // The second product.
  DEVICE void add_values() {
    const Cursor cursor = {afresh(Step::operand_cursor(lane).offset)};
    UNROLL for (int step = 0; step < PANEL_STEPS; ++step) {
      Mma::Fragment p[ROW_ATOMS];
      UNROLL for (int i = 0; i < ROW_ATOMS; ++i) p[i] = Step::weights(weights[i], step, lane);
      UNROLL for (int j = 0; j < VALUE_ATOMS; ++j) {
        const u8* panel = shared_memory + VALUES_AT + j / STRIP_ATOMS * PANEL_BYTES;
        const Mma::Fragment v = Mma::load(panel, cursor.plus(j % STRIP_ATOMS * Step::ACROSS, step * Mma::CHUNKS));
        UNROLL for (int i = 0; i < ROW_ATOMS; ++i) Step::multiply(sums[i][j], p[i], v);
      }
      UNROLL for (int n = 0; n < ROW_ATOMS * VALUE_ATOMS; ++n) compute_by_now(sums[n / VALUE_ATOMS][n % VALUE_ATOMS]);
    }
  }

  DEVICE void finish() {
    UNROLL for (int i = 0; i < ROW_ATOMS; ++i) {
      UNROLL for (int own = 0; own < Step::OWN_QUERIES; ++own) {
        const Accumulator total = among_peers(totals[i][own], [](Accumulator a, Accumulator b) { return a + b; });
        change_sums(i, own, row(i, own).finish(largest[i][own], total, Step::peer(lane) == 0));
      }
    }
    Accumulator* strip = reinterpret_cast<Accumulator*>(shared_memory) + index * Step::QUERIES * STRIP_PITCH;
    _Pragma("unroll 1") for (int number = 0; number < ROW_ATOMS * ValueOperand::PANELS; ++number) {
      sync_block();
      write_strip(strip, number);
      sync_block();
      const int atom = number / ValueOperand::PANELS, panel = number % ValueOperand::PANELS;
      finish_strip(strip, first_row + atom * Step::QUERIES, panel * TILE_K);
    }
  }

  DEVICE void write_strip(Accumulator* strip, int number) const {
    UNROLL for (int i = 0; i < ROW_ATOMS; ++i) {
      UNROLL for (int j = 0; j < VALUE_ATOMS; ++j) {
        if (i * ValueOperand::PANELS + j / STRIP_ATOMS != number) continue;  // Registers cannot be indexed at run time.
        UNROLL for (int v = 0; v < Mma::VALUES; ++v) {
          const int column = j % STRIP_ATOMS * Step::ACROSS + Step::across(lane, v);
          strip[Step::query(lane, Step::own_query(v)) * STRIP_PITCH + column] = Mma::value(sums[i][j], v);
        }
      }
    }
  }

  DEVICE void finish_strip(const Accumulator* strip, Index strip_row, int strip_column) const {
    constexpr int PER_READ = smaller(WIDTH, int(CHUNK_BYTES / sizeof(Accumulator)));
    const Point plane = batch_point(args, work.plane);
    _Pragma("unroll 1") for (u32 run = lane; run < Step::QUERIES * TILE_K / WIDTH; run += WAVE_SIZE) {
      const int down = run * WIDTH / TILE_K, along = run * WIDTH % TILE_K;
      if (!is_inside(args, strip_row + down, strip_column + along)) continue;
      const Point at = product_point(args, plane, strip_row + down, strip_column + along);
      Expression<1, WIDTH> epilogue;
      epilogue.load(args, at);
      Accumulator product[WIDTH];
      UNROLL for (int read = 0; read < WIDTH; read += PER_READ) {
        Run<Accumulator, PER_READ> piece;
        piece.load(strip + down * STRIP_PITCH + along + read);
        UNROLL for (int j = 0; j < PER_READ; ++j) product[read + j] = piece[j];
      }
      epilogue.finish(args, at, product);
    }
  }
};

DEVICE void load_queries(const Arguments& args, const Work& work) {
  const QueryOperand q(args, work.batch);
  Staged<TILE_ROWS, QueryOperand::PANELS, 1> staged;
  staged.fetch(work.end_row() - work.first_row, [&](int row, int column) {
    return q.read(work.head(work.first_row + row), work.query(work.first_row + row), column);
  });
  staged.commit(shared_memory, [](int row) { return row; });
  sync_block();
}

KERNEL(THREADS, BLOCKS_PER_PROCESSOR) ENTRY(KERNEL_ARGUMENT Arguments args) {
  const Work work(args, position_of_block<CHIPLETS>(args.tiles));
  const Keys tiles = work.key_tiles(args);
  const KeyOperand k(args, work.batch);
  const ValueOperand v(args, work.batch);
  const Index key_head = work.key_head(args), value_head = work.value_head(args);
  const Index end_key = smaller(tiles.end, work.key_length);
  Staged<TILE_KEYS, KeyOperand::PANELS, 1> keys;
  auto fetch_keys = [&](Index first) {
    keys.fetch(end_key - first, [&](int row, int column) { return k.read(key_head, first + row, column); });
  };

  fetch_keys(tiles.first);
  load_queries(args, work);
  Wave wave(args, work);
  if constexpr (HOLDS_QUERIES) sync_block();

  _Pragma("unroll 1") for (Index first = tiles.first; first < tiles.end; first += TILE_KEYS) {
    // A wave whose rows keep none of these keys only helps to load them.
    const bool is_needed = wave.needed.has_any_of_tile(first);
    Staged<TILE_KEYS, ValueOperand::PANELS, TRANSPOSED_KEYS> values;
    if constexpr (SHARES_BUFFER) sync_block();
    keys.commit(shared_memory + KEYS_AT, [](int key) { return Step::row_of_key(key); });
    values.fetch(end_key - first, [&](int row, int column) { return v.read(value_head, first + row, column); });
    sync_block();
    if (is_needed) wave.weigh(first);

    if constexpr (SHARES_BUFFER) sync_block();
    values.commit_transposed(shared_memory + VALUES_AT);
    fetch_keys(first + TILE_KEYS);
    sync_block();
    if (is_needed) wave.add_values();
  }
  wave.finish();
}
