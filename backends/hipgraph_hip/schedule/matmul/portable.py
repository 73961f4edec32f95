"""Scheduling a product on the portable loop."""

from functools import partial

from hipgraph.data_types import DataType
from hipgraph_hip.expression import C_TYPES, value_type, write_expression
from hipgraph_hip.kernel import Candidates, Kernel, kernel_name, write_source
from hipgraph_hip.memory import VECTOR_BYTES, ceil_div
from hipgraph_hip.policy import Policy
from hipgraph_hip.runtime.interface import Geometry
from hipgraph_hip.schedule.matmul.gemm import FieldSpec, Gemm, Matrix, MatrixGemm, Operands
from hipgraph_hip.schedule.matmul.portable_tiles import FMA, Instruction, Tile, matrix_instruction, tiles_for
from hipgraph_hip.schedule.space import is_aligned, longest_run
from hipgraph_hip.target import Target

_BAND_TILES = 8
_WIDEST_RUN = 8
_MOST_TRANSPOSED_ROWS = 8
_MOST_EPILOGUE_BYTES = 128
"""Of loads for one run, which share the registers with the sums."""


def portable_candidates(gemm: Gemm, operands: Operands, policy: Policy, notes: tuple[str, ...]) -> Candidates:
    target, element = policy.target, gemm.element_type
    instruction = matrix_instruction(target, element, tf32=policy.tf32)
    if instruction is FMA:
        would_tf32 = matrix_instruction(target, element, tf32=True) is not FMA
        notes += (f"it uses no matrix instruction for {element} on {target.chip}" + "; tf32=True would" * would_tf32,)
    if not policy.uses_matrix_cores:
        instruction = FMA
    if not operands.is_vector:
        notes += ("an operand loads element by element, because its rows are not whole, aligned 16-byte runs",)

    def cost(tile: Tile) -> float:
        return ceil_div(gemm.tile_count(tile.m, tile.n), target.processors) * tile.m * tile.n / tile.speed

    tiles = sorted(tiles_for(target, instruction, element, is_vector=operands.is_vector), key=cost)
    return [partial(_kernel, gemm, operands, target, instruction, tile, notes) for tile in tiles]


def matrix_loaders(gemm: MatrixGemm) -> Operands:
    settings: dict[str, int | bool | str] = {}
    fields: list[FieldSpec] = []
    for name, matrix in (("a", gemm.a), ("b", gemm.b)):
        c_type = C_TYPES[matrix.access.data_type]
        settings[name.upper()] = c_type
        settings[f"{name.upper()}_K_MAJOR"] = matrix.is_k_major
        settings[f"{name.upper()}_VECTOR"] = _is_vector(gemm, matrix)
        fields += [
            (name, f"const {c_type}*", matrix.access.array),
            (f"{name}_row_stride", "Index", matrix.row_stride),
            (f"{name}_k_stride", "Index", matrix.k_stride),
            (f"{name}_batch_strides", "Index", matrix.batch_strides),
        ]
    is_vector = _is_vector(gemm, gemm.a) and _is_vector(gemm, gemm.b)
    return Operands("matmul", ["matmul/portable_operands"], settings, fields, is_vector)


def _is_vector(gemm: Gemm, matrix: Matrix) -> bool:
    """VECTOR of matmul/loader.hip."""
    length = VECTOR_BYTES // gemm.element_type.size
    if matrix.is_k_major:
        along, extent, across = matrix.k_stride, gemm.k, matrix.row_stride
    else:
        along, extent, across, length = (
            matrix.row_stride,
            matrix.rows,
            matrix.k_stride,
            min(length, _MOST_TRANSPOSED_ROWS),
        )
    return (
        along == 1 and extent % length == 0 and is_aligned(matrix.access.array, [across, *matrix.batch_strides], length)
    )


def _width(gemm: Gemm) -> int:
    # The epilogue's swizzle suits runs of up to 32 bytes of sums.
    width = longest_run(gemm.space.extents[-1], _WIDEST_RUN // (2 if gemm.element_type.size == 8 else 1))
    while width > 1 and width * sum(load.data_type.size for load in gemm.group.loads) > _MOST_EPILOGUE_BYTES:
        width //= 2
    return width


def _kernel(
    gemm: Gemm, operands: Operands, target: Target, instruction: Instruction, tile: Tile, notes: tuple[str, ...]
) -> Kernel:
    element, width = gemm.element_type, _width(gemm)
    threads = tile.waves_m * tile.waves_n * target.wave_size
    sums_in_f16 = instruction is FMA and element is gemm.node.compute_data_type is DataType.HALF
    settings: dict[str, int | bool | str] = {
        **gemm.ranks,
        **operands.settings,
        "Element": C_TYPES[element],
        "Accumulator": value_type(element),
        "SUMS_IN_F16": sums_in_f16,
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "WAVES_M": tile.waves_m,
        "WAVES_N": tile.waves_n,
        "WAVE_SIZE": target.wave_size,
        "THREADS": threads,
        "STAGES": tile.stages,
        "SHARED_BYTES": tile.shared_memory(element),
        "BLOCKS_PER_PROCESSOR": tile.blocks_per_processor,
        "CHIPLETS": target.chiplets,
        "BAND_TILES": _BAND_TILES,
        "WIDTH": width,
    }
    arguments = gemm.new_arguments(operands)
    gemm.add_tiling(arguments, tile.m, tile.n)

    name = kernel_name(gemm.group)
    expression = write_expression(gemm.group, gemm.space, (1, width), arguments)
    family = ["matmul/tile_order", "matmul/shared_tile", f"mma/{instruction.file}", "matmul/loader"]
    source = write_source(target, name, settings, arguments, expression, [*family, *operands.files, "matmul/portable"])
    geometry = Geometry(gemm.tile_count(tile.m, tile.n), threads, tile.shared_memory(element))
    title = (
        "half2 FMA" if sums_in_f16 else "dot4" if (instruction, element) == (FMA, DataType.INT8) else instruction.title
    )
    method = f"portable {operands.title} loop, {title} on {element}, {tile.m} x {tile.n} tiles, {tile.stages}-stage"
    return Kernel(name, source, geometry, arguments, method, notes)
