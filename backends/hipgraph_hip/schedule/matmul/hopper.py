"""Scheduling a product on the Hopper loop."""

from functools import partial
from typing import NamedTuple

from hipgraph_hip.arguments import TensorMap
from hipgraph_hip.expression import C_TYPES, write_staged_expression
from hipgraph_hip.kernel import Candidates, Kernel, kernel_name, write_source
from hipgraph_hip.memory import ceil_div
from hipgraph_hip.runtime.interface import Geometry
from hipgraph_hip.schedule.copy_engine import BARRIER_BYTES, PANEL, WARPGROUP_THREADS, Mapped, Staging, mapped
from hipgraph_hip.schedule.matmul.gemm import Gemm, Matrix, MatrixGemm, Operands
from hipgraph_hip.target import Target

_CONSUMERS = 2
_MOST_STAGES = 8
_BAND_ROWS = 2048


class Tile(NamedTuple):
    m: int
    n: int
    takes_turns: bool
    cluster: int
    speed: float
    """Of its inner loop, beside the others."""


_TILES = [
    Tile(128, 256, False, 2, 1.0),
    Tile(128, 256, False, 1, 0.97),
    Tile(128, 192, False, 2, 0.97),
    Tile(128, 128, True, 2, 0.93),
    Tile(128, 128, True, 1, 0.8),
    Tile(128, 128, False, 1, 0.8),
    Tile(64, 128, True, 1, 0.55),
    Tile(64, 64, True, 1, 0.4),
]

# The cost model, in cycles of one multiprocessor, as fitted to an H200.
_MULTIPLIES_PER_CYCLE = 2048
_CYCLES_PER_VALUE = 0.04
_CYCLES_PER_UNSTAGED_ELEMENT = 0.15


def _mapped_operand(gemm: Gemm, matrix: Matrix) -> Mapped | None:
    along_k, along_rows = (gemm.k, matrix.k_stride), (matrix.rows, matrix.row_stride)
    inner, outer = (along_k, along_rows) if matrix.is_k_major else (along_rows, along_k)
    batch = list(zip(gemm.space.extents, matrix.batch_strides, strict=False))
    return mapped(matrix.access.array, inner, outer, batch, (PANEL, PANEL, 1))


def why_not_hopper(gemm: MatrixGemm) -> str | None:
    if {gemm.a.access.data_type, gemm.b.access.data_type} != {gemm.element_type}:
        return "its operands are widened on the way"
    if not (_mapped_operand(gemm, gemm.a) and _mapped_operand(gemm, gemm.b)):
        return "the copy engine needs contiguous rows that are aligned to 16 bytes"
    return None


def matrix_panels(gemm: MatrixGemm) -> Operands:
    a, b = _mapped_operand(gemm, gemm.a), _mapped_operand(gemm, gemm.b)
    assert a
    assert b
    return Operands(
        "matmul",
        ["matmul/hopper_operands"],
        {"A_K_MAJOR": gemm.a.is_k_major, "B_K_MAJOR": gemm.b.is_k_major},
        [
            ("a", "TensorMap", a.tensor_map),
            ("b", "TensorMap", b.tensor_map),
            ("a_batch_strides", "Index", a.planes),
            ("b_batch_strides", "Index", b.planes),
        ],
    )


def hopper_candidates(gemm: Gemm, operands: Operands, target: Target) -> Candidates:
    staging = Staging.of(gemm)
    tiles = sorted(_TILES, key=lambda tile: _cost(gemm, tile, target, staging))
    return [partial(_kernel, gemm, operands, target, tile, staging) for tile in tiles]


def _cost(gemm: Gemm, tile: Tile, target: Target, staging: Staging) -> float:
    """Roughly the cycles that the busiest multiprocessor takes."""
    rounds = ceil_div(gemm.tile_count(tile.m * tile.cluster, tile.n), target.processors // tile.cluster)
    elements = tile.m * tile.n
    math_time = elements * ceil_div(gemm.k, PANEL) * PANEL / _MULTIPLIES_PER_CYCLE / tile.speed
    unstaged = sum(store not in staging.arrays for store in gemm.group.stores)
    epilogue_time = elements * (_CYCLES_PER_VALUE * len(gemm.group.values) + _CYCLES_PER_UNSTAGED_ELEMENT * unstaged)
    if tile.takes_turns:
        return math_time + (rounds - 1) * max(math_time, epilogue_time) + 2 * epilogue_time
    return rounds * (math_time + epilogue_time)


def _kernel(gemm: Gemm, operands: Operands, target: Target, tile: Tile, staging: Staging) -> Kernel:
    fixed_bytes = staging.shared_memory(_CONSUMERS) + BARRIER_BYTES
    stage_bytes = (tile.m + tile.n) * PANEL * gemm.element_type.size
    stages = min(_MOST_STAGES, (target.shared_memory - fixed_bytes) // stage_bytes)
    settings: dict[str, int | bool | str] = {
        **gemm.ranks,
        **operands.settings,
        "Element": C_TYPES[gemm.element_type],
        "Accumulator": "float",
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "SLABS": tile.m // PANEL // (1 if tile.takes_turns else _CONSUMERS),
        "TAKES_TURNS": tile.takes_turns,
        "CLUSTER": tile.cluster,
        "STAGES": stages,
        "BAND_TILES": _BAND_ROWS // (tile.m * tile.cluster),
        "WIDTH": staging.width,
    }
    arguments = gemm.new_arguments(operands)
    any_map = next(content for _, _, content in operands.fields if isinstance(content, TensorMap))
    settings |= staging.add_to(arguments, spare=Mapped(any_map, (0,)))
    gemm.add_tiling(arguments, tile.m * tile.cluster, tile.n)

    name = kernel_name(gemm.group)
    expression = write_staged_expression(gemm.group, gemm.space, staging.width, arguments, list(staging.arrays))
    family = [
        "platform/hopper",
        "matmul/tile_order",
        "matmul/hopper_pipeline",
        "matmul/hopper_epilogue",
        *operands.files,
        "matmul/hopper",
    ]
    source = write_source(target, name, settings, arguments, expression, family)
    clusters = min(gemm.tile_count(tile.m * tile.cluster, tile.n), target.processors // tile.cluster)
    geometry = Geometry(
        clusters * tile.cluster, (1 + _CONSUMERS) * WARPGROUP_THREADS, stages * stage_bytes + fixed_bytes
    )
    method = (
        f"Hopper {operands.title} loop, wgmma on {gemm.element_type}, {tile.m} x {tile.n} tiles, {stages}-stage"
        + ", consumers take turns" * tile.takes_turns
        + f", clusters of {tile.cluster}" * (tile.cluster > 1)
    )
    return Kernel(name, source, geometry, arguments, method)
