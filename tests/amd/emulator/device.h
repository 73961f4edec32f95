// What a kernel's source finds on an AMD GPU, for compiling it for the host. It is included before that source.
// Operand types and their order are those of clang's AMDGPU builtins; the work is done in the emulator's library.

#include "interface.h"

namespace emulator {

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <class Operand, class Accumulator>
UNCHECKED Accumulator multiply(Layout layout, Element element, int depth, Operand a, Operand b, Accumulator c) {
    matrix_multiply({layout, element, depth, &a, &b, &c});
    return c;
}

template <class Parameters>
UNCHECKED constexpr Kernel describe(void (*entry)(Parameters)) {
    return {reinterpret_cast<void (*)()>(entry), sizeof(Parameters), [](void (*entry)(), const void* parameters) {
                reinterpret_cast<void (*)(Parameters)>(entry)(*static_cast<const Parameters*>(parameters));
            }};
}

}  // namespace emulator

// The stand-in reads the limit from the real code object.
#define amdgpu_flat_work_group_size(least, most)

#define asm(...) static_assert(#__VA_ARGS__[1] == '"', "only empty assembly is modelled")

// The command line has the answer that clang gives for the GPU.
#define __has_builtin(name) __amdgpu_has_##name

#define __builtin_amdgcn_workitem_id_x emulator::thread_index
#define __builtin_amdgcn_workgroup_id_x emulator::block_index
#define __builtin_amdgcn_s_barrier emulator::barrier
#define __builtin_amdgcn_wave_barrier emulator::wave_barrier
#define __builtin_amdgcn_fence(order, scope, ...) emulator::fence(order, scope)
#define __builtin_amdgcn_sched_barrier(mask) ((void)0)
#define __builtin_amdgcn_ds_bpermute emulator::backward_permute
#define __builtin_amdgcn_readfirstlane(value) int(emulator::backward_permute(0, value))
#define __builtin_amdgcn_perm emulator::permute_bytes
#define __builtin_amdgcn_exp2f emulator::hardware_exp2
#define __builtin_amdgcn_rcpf emulator::hardware_reciprocal
#define __builtin_amdgcn_sdot4(a, b, c, clamp) emulator::dot4(true, a, true, b, c, clamp)
#define __builtin_amdgcn_sudot4 emulator::dot4

// The last three operands broadcast blocks and lanes, which these models leave out.
#define MFMA(name, element, depth, Operand, Sum)                                                                    \
    UNCHECKED inline emulator::Vector<Sum, 4> __builtin_amdgcn_mfma_##name(                                         \
        Operand a, Operand b, emulator::Vector<Sum, 4> c, int cbsz, int abid, int blgp) {                           \
        if (cbsz || abid || blgp) emulator::fault("an MFMA with broadcasts is not modelled");                       \
        return emulator::multiply(emulator::Layout::mfma, emulator::Element::element, depth, a, b, c);              \
    }
#define WMMA(name, layout, element, Operand)                                                                        \
    UNCHECKED inline emulator::Vector<float, 8> __builtin_amdgcn_wmma_##name(Operand a, Operand b,                  \
                                                                             emulator::Vector<float, 8> c) {        \
        return emulator::multiply(emulator::Layout::layout, emulator::Element::element, 16, a, b, c);               \
    }
#define WMMA_INTEGER(name, layout, Operand)                                                                         \
    UNCHECKED inline emulator::Vector<int, 8> __builtin_amdgcn_wmma_##name(                                         \
        bool a_is_signed, Operand a, bool b_is_signed, Operand b, emulator::Vector<int, 8> c, bool clamp) {         \
        if (a_is_signed != b_is_signed || clamp) emulator::fault("a mixed or clamping WMMA is not modelled");       \
        auto element = a_is_signed ? emulator::Element::int8 : emulator::Element::uint8;                            \
        return emulator::multiply(emulator::Layout::layout, element, 16, a, b, c);                                  \
    }
#define OF(T, N) emulator::Vector<T, N>

MFMA(f32_16x16x4f32, float32, 4, float, float)
MFMA(f32_16x16x16f16, float16, 16, OF(_Float16, 4), float)
MFMA(f32_16x16x16bf16_1k, bfloat16, 16, OF(short, 4), float)
MFMA(f32_16x16x32_f16, float16, 32, OF(_Float16, 8), float)
MFMA(f32_16x16x32_bf16, bfloat16, 32, OF(__bf16, 8), float)
MFMA(i32_16x16x16i8, int8, 16, int, int)
MFMA(i32_16x16x32_i8, int8, 32, long, int)
MFMA(i32_16x16x64_i8, int8, 64, OF(int, 4), int)
WMMA(f32_16x16x16_f16_w32, wmma_gfx11, float16, OF(_Float16, 16))
WMMA(f32_16x16x16_bf16_w32, wmma_gfx11, bfloat16, OF(short, 16))
WMMA_INTEGER(i32_16x16x16_iu8_w32, wmma_gfx11, OF(int, 4))
WMMA(f32_16x16x16_f16_w32_gfx12, wmma_gfx12, float16, OF(_Float16, 8))
WMMA(f32_16x16x16_bf16_w32_gfx12, wmma_gfx12, bfloat16, OF(short, 8))
WMMA_INTEGER(i32_16x16x16_iu8_w32_gfx12, wmma_gfx12, OF(int, 2))

#undef MFMA
#undef WMMA
#undef WMMA_INTEGER
#undef OF
#undef UNCHECKED
