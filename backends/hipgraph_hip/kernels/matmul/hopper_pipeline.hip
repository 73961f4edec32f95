// The Hopper loop's operand tiles in shared memory.
//
// Everything moves as panels of 64 x 64 elements: 64 lines of 128 bytes, under the copy engine's 128-byte
// swizzle. A line holds consecutive k if the operand is K_MAJOR, else consecutive rows, and `wgmma` reads
// either. A stage is the panels of A and then those of B, for 64 k.

constexpr int PANEL = 64, LINE_BYTES = 128, PANEL_BYTES = PANEL * LINE_BYTES, STEP_K = 16;
constexpr int A_PANELS = TILE_M / PANEL, B_PANELS = TILE_N / PANEL, STAGE_BYTES = (A_PANELS + B_PANELS) * PANEL_BYTES;

// Each consumer multiplies SLABS panels of A by all of B.
constexpr int CONSUMERS = 2, CONSUMERS_PER_TILE = TAKES_TURNS ? 1 : CONSUMERS, SLABS = A_PANELS / CONSUMERS_PER_TILE;

// Tells `wgmma` where the `step`-th 16 k of the panels at `address` are.
template <bool K_MAJOR>
DEVICE u64 descriptor(u32 address, int step) {
  constexpr u64 SWIZZLE_128 = 1ull << 62, EIGHT_LINES = 8 * LINE_BYTES / 16, NEXT_PANEL = K_MAJOR ? 1 : PANEL_BYTES / 16;
  constexpr u32 IN_THIS_BLOCK = 0x3ffff;
  const u32 start = (address & IN_THIS_BLOCK) / 16 + step * STEP_K * (K_MAJOR ? sizeof(Element) : LINE_BYTES) / 16;
  return SWIZZLE_128 | EIGHT_LINES << 32 | (start | u32(NEXT_PANEL << 16));
}

// One thread's place in the ring of stages. The producer waits for `empty` and the consumers for `full`.
struct Ring {
  const u32 stages, barriers;
  u32 index = 0, parity = 0;

  DEVICE u32 stage() const { return stages + index * STAGE_BYTES; }
  DEVICE Barrier full() const { return {barriers + index * Barrier::BYTES}; }
  DEVICE Barrier empty() const { return {barriers + (STAGES + index) * Barrier::BYTES}; }

  DEVICE void advance() {
    if (++index == STAGES) index = 0, parity ^= 1;
  }

  DEVICE void skip(u32 count) {
    parity ^= (index + count) / STAGES % 2;
    index = (index + count) % STAGES;
  }
};
