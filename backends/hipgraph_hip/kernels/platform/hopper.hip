// Hopper's own instructions: barriers in shared memory, the copy engine (TMA), clusters and warpgroup MMA.
// Shared memory is named by 32-bit addresses here, as the instructions take them.

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The shuffle tells the compiler that a warp's lanes agree, which keeps what follows in uniform registers.
DEVICE int uniform_warp_index() { return __shfl_sync(~0u, thread_index() / 32, 0); }

DEVICE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// A barrier that completes a phase when its arrivals, and the bytes that they announced, are all in.
struct Barrier {
  static constexpr int BYTES = 8;
  u32 address;

  DEVICE void init(int arrivals) const {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(arrivals));
  }

  static DEVICE void publish_inits() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address) : "memory"); }

  DEVICE void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives at this barrier's twin in another block of the cluster.
  DEVICE void arrive_in(u32 rank) const {
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                 ::"r"(address), "r"(rank) : "memory");
  }

  // Waits until the phase of this parity is over. On a new barrier, parity 1 counts as over.
  DEVICE void wait(u32 parity) const {
    asm volatile("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra RETRY; }"
                 ::"r"(address), "r"(parity) : "memory");
  }
};

// Copies of one box of a three-dimensional array, at `x` along its contiguous axis. Loads fill what lies outside
// the array with zeros, and stores skip it.
namespace tma {

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void load(u32 to, const TensorMap& map, int x, int y, int z, Barrier done) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address) : "memory");
}

// The same box to the same address, and barrier, in each block whose bit is set in `blocks`.
DEVICE void multicast(u32 to, const TensorMap& map, int x, int y, int z, Barrier done, u16 blocks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(done.address), "h"(blocks) : "memory");
}

DEVICE void store(u32 from, const TensorMap& map, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];"
               ::"r"(from), "l"(&map), "r"(x), "r"(y), "r"(z) : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until this thread's stores have been read from shared memory.
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Orders this thread's ordinary accesses to shared memory before the copies that follow.
DEVICE void fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace tma

// Four 8 x 8 blocks of 16-bit elements, between rows of shared memory and the layout of the accumulators.
DEVICE void load_blocks(u32* pairs, u32 row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3]) : "r"(row_address) : "memory");
}

DEVICE void store_blocks(const u32* pairs, u32 row_address) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               ::"r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(row_address) : "memory");
}

namespace warpgroup {

constexpr int THREADS = 128, WARPS = 4;

template <int REGISTERS>
DEVICE void shrink_to() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

template <int REGISTERS>
DEVICE void grow_to() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

// A hand-over from one warpgroup to another, through one of the block's numbered barriers.
DEVICE void signal(int barrier) { asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(2 * THREADS) : "memory"); }
DEVICE void await(int barrier) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(2 * THREADS) : "memory"); }

DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
DEVICE void wait_for_multiplies() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The multiplies use registers in the background. This keeps the compiler from moving their uses past this point.
template <int N>
DEVICE void settle(float (&sums)[N]) {
  UNROLL for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

template <int N>
DEVICE void settle(u32 (&pairs)[N]) {
  UNROLL for (u32& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
}

// The instruction names every accumulator register, so each width is its own statement.
#define REGISTERS_0 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
                    "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_1 "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
                    "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_2 "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
                    "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define REGISTERS_3 "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, " \
                    "%112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS(n) SUMS_16(32 * n), SUMS_16(32 * n + 16)
#define FOR_EACH_WIDTH(FORM)                                                                                        \
  WITH_TYPES(FORM, 64, REGISTERS_0, "%32", "%33", "%34", "%35", "%36", SUMS(0))                                     \
  WITH_TYPES(FORM, 128, REGISTERS_0 ", " REGISTERS_1, "%64", "%65", "%66", "%67", "%68", SUMS(0), SUMS(1))          \
  WITH_TYPES(FORM, 192, REGISTERS_0 ", " REGISTERS_1 ", " REGISTERS_2, "%96", "%97", "%98", "%99", "%100",          \
             SUMS(0), SUMS(1), SUMS(2))                                                                             \
  WITH_TYPES(FORM, 256, REGISTERS_0 ", " REGISTERS_1 ", " REGISTERS_2 ", " REGISTERS_3,                             \
             "%128", "%129", "%130", "%131", "%132", SUMS(0), SUMS(1), SUMS(2), SUMS(3))
#define WITH_TYPES(FORM, width, ...)                                                                                \
  if constexpr (N == width && is_same<T, f16>) FORM("m64n" #width "k16.f32.f16.f16", __VA_ARGS__);                  \
  if constexpr (N == width && is_same<T, bf16>) FORM("m64n" #width "k16.f32.bf16.bf16", __VA_ARGS__);

// 64 x N sums, over 16 k, of the operands that the descriptors `a` and `b` locate in shared memory.
template <class T, int N, bool A_K_MAJOR, bool B_K_MAJOR>
DEVICE void multiply(float* sums, u64 a, u64 b, bool accumulate) {
#define FROM_SHARED(shape, registers, A, B, ADDS, A_TURNED, B_TURNED, ...)                                          \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " ADDS ", 0; wgmma.mma_async.sync.aligned." shape              \
               " {" registers "}, " A ", " B ", adds, 1, 1, " A_TURNED ", " B_TURNED "; }"                          \
               : __VA_ARGS__ : "l"(a), "l"(b), "r"(int(accumulate)), "n"(int(!A_K_MAJOR)), "n"(int(!B_K_MAJOR)))
  FOR_EACH_WIDTH(FROM_SHARED)
}

// The same, adding to the sums, with A held as four pairs in the sums' own layout and a B that is not K_MAJOR.
template <class T, int N>
DEVICE void multiply_held(float* sums, const u32* a, u64 b) {
#define FROM_REGISTERS(shape, registers, A0, A1, A2, A3, B, ...)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned." shape " {" registers "}, {" A0 ", " A1 ", " A2 ", " A3 "}, " B       \
               ", 1, 1, 1, 1;"                                                                                      \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
  FOR_EACH_WIDTH(FROM_REGISTERS)
}

}  // namespace warpgroup
