// The flash attention loop for Hopper, on float16 and bfloat16.
//
// As in the matmul loop, a block stays on its multiprocessor, and one producer thread has the copy engine fill a
// ring of stages: here with tiles of K and V, in the order in which they are used. Each consumer warpgroup owns 64
// rows. It issues Q K^T for one tile together with P V for the tile before, and works out the softmax of the first
// while the second runs. The consumers also take turns to issue, so one's softmax runs during another's products.
//
// A tile is one panel of 128-byte lines for each 64 columns. A lane holds two rows of the scores, 8 apart: sum i is
// in its row i / 2 % 2, and that is also the layout in which `wgmma` takes P from registers.

constexpr int CONSUMERS = TILE_ROWS / PANEL, CONSUMER_WARPS = CONSUMERS * warpgroup::WARPS;
constexpr int THREADS = (1 + CONSUMERS) * warpgroup::THREADS;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 32, CONSUMER_REGISTERS = CONSUMERS == 2 ? 232 : 160;
constexpr int FIRST_TURN_BARRIER = 1;  // 0 is __syncthreads
constexpr int SCORES = TILE_KEYS / 2, RESULTS = TILE_N / 2, LANES_PER_ROW = 4;

constexpr int HEAD_PANELS = (HEAD_SIZE + PANEL - 1) / PANEL, VALUE_PANELS = TILE_N / PANEL;
constexpr int QUERY_PANEL_BYTES = TILE_ROWS * LINE_BYTES, KEY_PANEL_BYTES = TILE_KEYS * LINE_BYTES;
using QueryRing = RingOf<QUERY_STAGES, HEAD_PANELS * QUERY_PANEL_BYTES>;
using KeyRing = RingOf<STAGES, (HEAD_PANELS > VALUE_PANELS ? HEAD_PANELS : VALUE_PANELS) * KEY_PANEL_BYTES>;

// Shared memory holds the two rings' stages, the epilogue's buffers, the rings' barriers, and each warp's own.
constexpr int BUFFERS_OFFSET = QueryRing::BYTES + KeyRing::BYTES;
constexpr int BARRIERS_OFFSET = BUFFERS_OFFSET + CONSUMER_WARPS * WARP_BUFFER_BYTES;
constexpr int WARP_BARRIERS_OFFSET = BARRIERS_OFFSET + QueryRing::BARRIER_BYTES + KeyRing::BARRIER_BYTES;

// Every other round deals the work out backwards, which evens out the long and short tiles of a causal mask.
DEVICE u32 position_in(u32 round) { return round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x); }

// With lengths, tiles are laid so that the last one ends with the sequence. Whatever lies beyond it is then never
// loaded, and the copy engine gives zeros for what the first tile has before key 0.
DEVICE Keys key_tiles_of(const Arguments& args, const Work& work) {
  return work.key_tiles(args, HAS_SEQ_LEN_KV ? -work.key_length & (TILE_KEYS - 1) : 0);
}

template <int PANELS, int PANEL_SIZE, class Ring>
DEVICE void fetch_tile(Ring& ring, const TensorMap& map, int row, int plane) {
  ring.empty().wait(ring.parity ^ 1);
  ring.full().arrive_expecting(PANELS * PANEL_SIZE);
  UNROLL for (int i = 0; i < PANELS; ++i) {
    tma::load(ring.stage() + i * PANEL_SIZE, map, i * PANEL, row, plane, ring.full());
  }
  ring.advance();
}

DEVICE void produce(const Arguments& args, QueryRing queries, KeyRing ring) {
  for (u32 round = 0; position_in(round) < args.tiles; ++round) {
    const Work work(args, position_in(round));
    const Keys tiles = key_tiles_of(args, work);
    if (tiles.first == tiles.end) continue;
    auto plane = [&](const Index* steps, Index head) { return int(work.batch * steps[0] + head * steps[1]); };
    const int k_plane = plane(args.k_planes, work.key_head(args));
    const int v_plane = plane(args.v_planes, work.value_head(args));
    fetch_tile<HEAD_PANELS, QUERY_PANEL_BYTES>(queries, args.q, work.first_row, plane(args.q_planes, work.first_head));
    _Pragma("unroll 1") for (int key = tiles.first; key <= tiles.end; key += TILE_KEYS) {
      if (key < tiles.end) fetch_tile<HEAD_PANELS, KEY_PANEL_BYTES>(ring, args.k, key, k_plane);
      if (key > tiles.first) fetch_tile<VALUE_PANELS, KEY_PANEL_BYTES>(ring, args.v, key - TILE_KEYS, v_plane);
    }
  }
}

// The running softmax of a lane's two rows. Each of a row's lanes keeps its own share of the total.
struct Softmax {
  const Arguments& args;
  const Work& work;
  const Index first_row;
  const Keys unmasked;
  const int first_column = thread_index() % LANES_PER_ROW * 2;
  const float scale = logit_scale(args);
  float largest[2] = {-infinity(), -infinity()}, total[2] = {}, rescale[2];

  DEVICE Row row(int half) const { return {args, work, first_row + 8 * half}; }
  static DEVICE int half_of(int i) { return i / 2 % 2; }
  static DEVICE int column_of(int i) { return i / 4 * 8 + i % 2; }

  // Turns a tile's products into weights. Earlier sums must then be multiplied by `rescale`.
  DEVICE void weigh(float (&scores)[SCORES], Index first_key) {
    const Index key = first_key + first_column;
    if constexpr (!SCALES_LATE) {
      UNROLL for (int i = 0; i < SCORES; ++i) {
        const float slope = HAS_ALIBI ? slopes[half_of(i)] : 0;
        scores[i] = row(half_of(i)).logit(scores[i], larger(key + column_of(i), Index(0)), scale, slope);
      }
    }
    if (!unmasked.has_all_of_tile(first_key)) {
      const Keys kept[2] = {row(0).keys(), row(1).keys()};
      UNROLL for (int i = 0; i < SCORES; ++i) {
        const bool is_early = (HAS_LEFT || HAS_SEQ_LEN_KV) && column_of(i) < kept[half_of(i)].first - key;
        if (is_early || column_of(i) >= kept[half_of(i)].end - key) scores[i] = -infinity();
      }
    }
    // A positive scale keeps the order, so it can wait for the multiply-add that shifts the logits.
    const float factor = SCALES_LATE ? scale : 1.0f;
    float shift[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      float most = -infinity();
      UNROLL for (int i = 2 * half; i < SCORES; i += 4) most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
      UNROLL for (int mask = 1; mask < LANES_PER_ROW; mask *= 2) most = fmaxf(most, exchanged(most, mask));
      most = fmaxf(most * factor, largest[half]);
      shift[half] = shift_for(most);
      rescale[half] = weight_of(largest[half] - shift[half]);
      largest[half] = most;
      total[half] *= rescale[half];
    }
    UNROLL for (int i = 0; i < SCORES; ++i) {
      scores[i] = weight_of(scores[i] * factor - shift[half_of(i)]);
      total[half_of(i)] += scores[i];
    }
  }

  DEVICE void normalize(float (&results)[RESULTS]) {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int mask = 1; mask < LANES_PER_ROW; mask *= 2) total[half] += exchanged(total[half], mask);
      const Normalizer normalized = row(half).finish(largest[half], total[half], first_column == 0);
      UNROLL for (int i = 0; i < RESULTS; ++i) {
        if (half_of(i) == half) results[i] = normalized(results[i]);
      }
    }
  }

  const float slopes[2] = {alibi_slope(args, work.head(first_row)), alibi_slope(args, work.head(first_row + 8))};
};

struct Consumer {
  QueryRing queries;
  KeyRing ring;
  const int index, lane = thread_index() % 32;
  float scores[SCORES], results[1][RESULTS];
  u32 weights[SCORES / 2];

  DEVICE void await_turn() const {
    if constexpr (TAKES_TURNS) warpgroup::await(FIRST_TURN_BARRIER + index);
  }

  DEVICE void pass_turn() const {
    if constexpr (TAKES_TURNS) warpgroup::signal(FIRST_TURN_BARRIER + (index + 1) % CONSUMERS);
  }

  DEVICE void release(Barrier empty) const {
    if (lane == 0) empty.arrive();
  }

  // Each of these two starts a product with the ring's next stage, and returns the barrier that frees the stage.
  DEVICE Barrier start_scores() {
    constexpr int PANEL_STEPS = PANEL / STEP_K;
    ring.full().wait(ring.parity);
    warpgroup::begin_multiplies();
    UNROLL for (int step = 0; step * STEP_K < HEAD_SIZE; ++step) {
      const u32 q = queries.stage() + step / PANEL_STEPS * QUERY_PANEL_BYTES + index * PANEL_BYTES;
      const u32 k = ring.stage() + step / PANEL_STEPS * KEY_PANEL_BYTES;
      const u64 a = descriptor<true>(q, step % PANEL_STEPS), b = descriptor<true>(k, step % PANEL_STEPS);
      warpgroup::multiply<Element, TILE_KEYS, true, true>(scores, a, b, step > 0);
    }
    return committed();
  }

  DEVICE Barrier start_results() {
    ring.full().wait(ring.parity);
    warpgroup::settle(results[0]);
    warpgroup::settle(weights);
    warpgroup::begin_multiplies();
    UNROLL for (int step = 0; step < TILE_KEYS / STEP_K; ++step) {
      const u64 b = descriptor<false, KEY_PANEL_BYTES>(ring.stage(), step);
      warpgroup::multiply_held<Element, TILE_N>(results[0], weights + 4 * step, b);
    }
    return committed();
  }

  DEVICE Barrier committed() {
    warpgroup::commit_multiplies();
    const Barrier empty = ring.empty();
    ring.advance();
    return empty;
  }

  template <int PENDING, int N>
  DEVICE void complete(float (&sums)[N], Barrier empty) {
    warpgroup::wait_for_multiplies<PENDING>();
    warpgroup::settle(sums);
    release(empty);
  }

  DEVICE void round_weights() {
    UNROLL for (int i = 0; i < SCORES / 2; ++i) weights[i] = pair_of<Element>(scores[2 * i], scores[2 * i + 1]);
  }

  DEVICE void attend(Softmax& softmax, Keys tiles) {
    queries.full().wait(queries.parity);
    complete<0>(scores, start_scores());
    softmax.weigh(scores, tiles.first);
    round_weights();
    _Pragma("unroll 1") for (Index key = tiles.first + TILE_KEYS; key < tiles.end; key += TILE_KEYS) {
      await_turn();
      const Barrier keys = start_scores(), values = start_results();
      pass_turn();
      complete<1>(scores, keys);
      softmax.weigh(scores, key);
      // Waiting for the next stage is a loop, and the compiler moves the wait for P V before anything else.
      warpgroup::settle(scores);
      ring.full().wait(ring.parity);
      complete<0>(results[0], values);
      UNROLL for (int i = 0; i < RESULTS; ++i) results[0][i] *= softmax.rescale[Softmax::half_of(i)];
      round_weights();
    }
    release(queries.empty());
    queries.advance();
    complete<0>(results[0], start_results());
  }
};

DEVICE void consume(const Arguments& args, QueryRing queries, KeyRing ring, int warp) {
  const u32 base = queries.stages;
  Consumer consumer{queries, ring, warp / warpgroup::WARPS};
  Epilogue epilogue{args, base + BUFFERS_OFFSET + warp * WARP_BUFFER_BYTES,
                    {base + WARP_BARRIERS_OFFSET + warp * Barrier::BYTES}};
  if (consumer.index == CONSUMERS - 1) consumer.pass_turn();

  for (u32 round = 0; position_in(round) < args.tiles; ++round) {
    const Work work(args, position_in(round));
    const Keys tiles = key_tiles_of(args, work);
    const Index first_row = work.first_row + warp * PATCH_ROWS;
    const Keys unmasked = work.keys_of_all(args, work.first_row + consumer.index * PANEL, PANEL);
    Softmax softmax{args, work, first_row + consumer.lane / LANES_PER_ROW, unmasked};
    epilogue.begin(batch_point(args, work.plane), first_row, 0);
    UNROLL for (float& result : consumer.results[0]) result = 0;
    if (tiles.first < tiles.end) consumer.attend(softmax, tiles);
    softmax.normalize(consumer.results[0]);
    epilogue.finish(consumer.results);
  }
  if (STAGED_OUTPUTS > 0 && consumer.lane == 0) tma::wait_for_stores();
}

KERNEL(THREADS, 1) ENTRY(KERNEL_ARGUMENT Arguments args) {
  const u32 base = shared_address(shared_memory);
  const QueryRing queries{base, base + BARRIERS_OFFSET};
  const KeyRing ring{base + QueryRing::BYTES, base + BARRIERS_OFFSET + QueryRing::BARRIER_BYTES};
  const int warp = uniform_warp_index();

  if (thread_index() == 0) {
    queries.init(CONSUMER_WARPS);
    ring.init(CONSUMER_WARPS);
    for (int i = 0; i < CONSUMER_WARPS; ++i) Barrier{base + WARP_BARRIERS_OFFSET + i * Barrier::BYTES}.init(1);
    Barrier::publish_inits();
  }
  sync_block();

  // With one consumer, every thread already has all the registers that it can use.
  if (warp < warpgroup::WARPS) {
    if constexpr (CONSUMERS > 1) warpgroup::shrink_to<PRODUCER_REGISTERS>();
    if (thread_index() == 0) produce(args, queries, ring);
  } else {
    if constexpr (CONSUMERS > 1) warpgroup::grow_to<CONSUMER_REGISTERS>();
    consume(args, queries, ring, warp - warpgroup::WARPS);
  }
}
