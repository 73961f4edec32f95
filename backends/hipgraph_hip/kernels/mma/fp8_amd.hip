// The matmul's step for fp8 operands A and B on AMD: FNUZ on gfx942, and OCP on gfx950 and gfx12. It follows mfma.hip
// or wmma_gfx12.hip, with their layout for int8. AMD calls e4m3 fp8, and e5m2 bf8.

struct Fp8Mma : Mma {
  static DEVICE void multiply(Sums& sums, const Chunk& a, const Chunk& b) {
    UNROLL for (int i = 0; i < 2; ++i) {
#if defined(__GFX12__)
      const Vector<int, 2> x = {int(a.words[2 * i]), int(a.words[2 * i + 1])};
      const Vector<int, 2> y = {int(b.words[2 * i]), int(b.words[2 * i + 1])};
#define FP8_STEP(forms) sums = __builtin_amdgcn_wmma_f32_16x16x16_##forms##_w32_gfx12(x, y, sums)
#else
      const long x = __builtin_bit_cast(Vector<long, 2>, a)[i], y = __builtin_bit_cast(Vector<long, 2>, b)[i];
#define FP8_STEP(forms) sums = __builtin_amdgcn_mfma_f32_16x16x32_##forms(x, y, sums, 0, 0, 0)
#endif
      if constexpr (is_e4m3<A> && is_e4m3<B>) FP8_STEP(fp8_fp8);
      else if constexpr (is_e4m3<A>) FP8_STEP(fp8_bf8);
      else if constexpr (is_e4m3<B>) FP8_STEP(bf8_fp8);
      else FP8_STEP(bf8_bf8);
    }
  }
};
