// What one stage of the Hopper matmul loop holds, and how a consumer multiplies it.
//
// A stage is the panels of A, for PANEL_K, and then those of B. If A IS_SPARSE, its panels have only the kept values,
// so B is two LAYERS of panels deep, and A's metadata follows: a 16-byte line for each row and 128 k.

constexpr int A_PANELS = TILE_M / PANEL, B_PANELS = TILE_N / PANEL, LAYERS = IS_SPARSE ? 2 : 1;
constexpr int STAGE_K = LAYERS * PANEL_K, STEPS = PANEL_K / STEP_K;
constexpr int METADATA_LINE_BYTES = 16, METADATA_K = 128, METADATA_LAYERS = IS_SPARSE ? STAGE_K / METADATA_K : 0;
constexpr int B_OFFSET = A_PANELS * PANEL_BYTES, METADATA_OFFSET = B_OFFSET + LAYERS * B_PANELS * PANEL_BYTES;
constexpr int STAGE_BYTES = METADATA_OFFSET + METADATA_LAYERS * TILE_M * METADATA_LINE_BYTES;

// The matrix units keep only about 14 bits of a sum of fp8 products, so each stage's sum is added to the total apart.
// Those sums need registers too, so a wide tile takes them in two parts.
constexpr bool PROMOTES = is_minifloat<Element>;
constexpr int PART_N = PROMOTES && TILE_N == 256 ? 128 : TILE_N;

// Whether a stage's multiplies can stay in flight while the next are issued. If not, the other consumer fills the gaps.
constexpr bool OVERLAPS_STAGES = !PROMOTES && !IS_SPARSE;

struct Stage {
  const u32 address;

  DEVICE u32 a(int panel) const { return address + panel * PANEL_BYTES; }
  DEVICE u32 b(int layer, int panel) const { return address + B_OFFSET + (layer * B_PANELS + panel) * PANEL_BYTES; }
  DEVICE u32 metadata(int layer, int row) const {
    return address + METADATA_OFFSET + (layer * TILE_M + row) * METADATA_LINE_BYTES;
  }

  // Each four lanes describe the two rows, 8 apart, whose sums they hold. With 16-bit types a lane has 16 k of both
  // rows, and its word serves two steps. With 8-bit types it has 32 k of one row.
  DEVICE u32 lane_metadata(int panel, int step) const {
    const int lane = thread_index() % 32, of_four = lane % 4;
    const int row = panel * PANEL + thread_index() / 32 % warpgroup::WARPS * 16 + lane / 4;
    u32 word;
    if constexpr (sizeof(Element) == 2) {
      const int offset = (step / 2 * 4 + of_four) * sizeof(u16);
      word = shared_at<u16>(metadata(0, row) + offset) | shared_at<u16>(metadata(0, row + 8) + offset) << 16;
    } else {
      word = shared_at<u32>(metadata(step / 2, row + of_four % 2 * 8) + (step % 2 * 2 + of_four / 2) * sizeof(u32));
    }
    // Past the matrix the copy engine gives zeros, which name one position twice. This makes the second at least 1.
    return word | (~word >> 1 & 0x44444444);
  }

  // Starts the multiplies of one panel of A by the PART_N columns of B from `b_panel` on.
  template <int STEP>
  DEVICE void issue_step(Accumulator* sums, int a_panel, int b_panel, bool accumulate, u32 metadata) const {
    constexpr int B_STEP = STEP * LAYERS;
    const u64 of_a = descriptor<A_K_MAJOR>(a(a_panel), STEP);
    const u64 of_b = descriptor<B_K_MAJOR>(b(B_STEP / STEPS, b_panel), B_STEP % STEPS);
    if constexpr (IS_SPARSE) {
      constexpr int HALF = sizeof(Element) == 2 ? STEP % 2 : 0;
      warpgroup::multiply_sparse<Element, PART_N, A_K_MAJOR, B_K_MAJOR, BElement, HALF>(
          sums, of_a, of_b, accumulate, metadata);
    } else {
      warpgroup::multiply<Element, PART_N, A_K_MAJOR, B_K_MAJOR, BElement>(sums, of_a, of_b, accumulate);
    }
  }

  // All steps of COUNT panels of A, as one group.
  template <int COUNT>
  DEVICE void issue(Accumulator (*sums)[PART_N / 2], int a_panel, int b_panel, bool accumulate) const {
    static_assert(STEPS == 4);
    u32 words[COUNT][STEPS] = {};
    if constexpr (IS_SPARSE) {
      UNROLL for (int i = 0; i < COUNT; ++i) {
        UNROLL for (int step = 0; step < STEPS; ++step) words[i][step] = lane_metadata(a_panel + i, step);
      }
    }
    warpgroup::begin_multiplies();
    UNROLL for (int i = 0; i < COUNT; ++i) issue_step<0>(sums[i], a_panel + i, b_panel, accumulate, words[i][0]);
    UNROLL for (int i = 0; i < COUNT; ++i) issue_step<1>(sums[i], a_panel + i, b_panel, true, words[i][1]);
    UNROLL for (int i = 0; i < COUNT; ++i) issue_step<2>(sums[i], a_panel + i, b_panel, true, words[i][2]);
    UNROLL for (int i = 0; i < COUNT; ++i) issue_step<3>(sums[i], a_panel + i, b_panel, true, words[i][3]);
    warpgroup::commit_multiplies();
  }

  // Multiplies SLABS panels of A by all of B. The last multiplies are still in flight, unless it PROMOTES.
  template <int N>
  DEVICE void multiply(Accumulator (&sums)[SLABS][N], int first_panel, bool is_first) const {
    if constexpr (!PROMOTES) {
      issue<SLABS>(sums, first_panel, 0, !is_first);
    } else {
      UNROLL for (int slab = 0; slab < SLABS; ++slab) {
        UNROLL for (int column = 0; column < TILE_N; column += PART_N) {
          Accumulator part[PART_N / 2];
          issue<1>(&part, first_panel + slab, column / PANEL, false);
          warpgroup::wait_for_multiplies<0>();
          warpgroup::settle(part);
          UNROLL for (int i = 0; i < PART_N / 2; ++i) sums[slab][column / 2 + i] += part[i];
        }
      }
    }
  }
};
