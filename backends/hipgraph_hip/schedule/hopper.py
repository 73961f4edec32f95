"""Scheduling a matmul on the Hopper loop."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from hipgraph.data_types import DataType
from hipgraph_hip.arguments import TensorMap
from hipgraph_hip.expression import C_TYPES, write_staged_expression
from hipgraph_hip.fusion.group import Access, Fetch, Load
from hipgraph_hip.kernel import Candidates, Kernel, kernel_name, write_source
from hipgraph_hip.memory import VECTOR_BYTES, ceil_div
from hipgraph_hip.runtime.interface import Geometry
from hipgraph_hip.schedule.gemm import Gemm, Matrix
from hipgraph_hip.schedule.space import is_aligned, longest_run
from hipgraph_hip.target import Target

TYPES = (DataType.HALF, DataType.BFLOAT16)

# These mirror the kernel files.
_THREADS = 384
_PANEL = 64
_PATCH = (64, 16, 1)
_STAGED_BYTES = 8 * 2048
"""One patch for each consumer warp."""
_BARRIER_BYTES = 256

_MOST_STAGES = 8
_MOST_STAGED_ARRAYS = 3
_MOST_UNROLLED_VALUES = 16
_BAND_ROWS = 2048
_MOST_COORDINATE = (1 << 31) - (1 << 16)
_MOST_BYTE_STRIDE = (1 << 40) - 1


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

# The cost model, in cycles of one multiprocessor, as fitted to an H100.
_MULTIPLIES_PER_CYCLE = 2048
_CYCLES_PER_VALUE = 0.04
_CYCLES_PER_UNSTAGED_ELEMENT = 0.15


class _Mapped(NamedTuple):
    """An array as the copy engine sees it. All its batch axes count along the map's third dim."""

    tensor_map: TensorMap
    planes: tuple[int, ...]
    """How many planes a step along each batch axis is."""


def _mapped(
    access: Access, inner: tuple[int, int], outer: tuple[int, int], gemm: Gemm, box: tuple[int, int, int]
) -> _Mapped | None:
    """`inner` and `outer` are each an extent and a stride. None if the copy engine cannot move this array."""
    size = access.data_type.size
    batch_strides = gemm.space.strides(access)[: gemm.batch_rank]
    plane_stride = math.gcd(*batch_strides) or VECTOR_BYTES
    planes = tuple(stride // plane_stride for stride in batch_strides)
    plane_count = 1 + sum(step * (extent - 1) for step, extent in zip(planes, gemm.space.extents, strict=False))
    line_stride = outer[1] if outer[0] > 1 else VECTOR_BYTES
    dims, strides = (inner[0], outer[0], plane_count), (line_stride * size, plane_stride * size)
    is_regular = inner[1] == 1 and line_stride > 0 and min(planes) >= 0
    is_in_range = max(dims) <= _MOST_COORDINATE and max(strides) <= _MOST_BYTE_STRIDE
    if not (is_regular and is_in_range and is_aligned(access.array, [line_stride, plane_stride], VECTOR_BYTES)):
        return None
    return _Mapped(TensorMap(access.array, dims, strides, box), planes)


def _mapped_operand(gemm: Gemm, matrix: Matrix) -> _Mapped | None:
    along_k, along_rows = (gemm.k, matrix.k_stride), (matrix.rows, matrix.row_stride)
    inner, outer = (along_k, along_rows) if matrix.is_k_major else (along_rows, along_k)
    return _mapped(matrix.access, inner, outer, gemm, (_PANEL, _PANEL, 1))


def _staged(gemm: Gemm) -> dict[Access, _Mapped]:
    """The epilogue's full-sized 16-bit arrays that the copy engine can move, inputs first."""
    if gemm.space.extents[-1] % 2:
        return {}
    staged: dict[Access, _Mapped] = {}
    for access in (*gemm.group.stores, *gemm.group.loads):
        moves = list(zip(gemm.space.extents, gemm.space.strides(access), strict=True))
        batch, rows = moves[: gemm.batch_rank], _as_one(moves[gemm.batch_rank :][: gemm.row_rank])
        columns = _as_one(moves[gemm.batch_rank + gemm.row_rank :])
        is_written_once = isinstance(access, Load) or all(stride or extent == 1 for extent, stride in batch)
        if access.data_type.size == 2 and not isinstance(access, Fetch) and rows and columns and is_written_once:
            mapped = _mapped(access, columns, rows, gemm, _PATCH)
            # A store writes whole 16-byte pieces, even the last of a row.
            is_exact = isinstance(access, Load) or gemm.n * 2 % VECTOR_BYTES == 0
            if mapped and is_exact and len(staged) < _MOST_STAGED_ARRAYS:
                staged[access] = mapped
    return dict(sorted(staged.items(), key=lambda item: not isinstance(item[0], Load)))


def _as_one(moves: Sequence[tuple[int, int]]) -> tuple[int, int] | None:
    """Several (extent, stride) as one, if they continue each other."""
    total, step = moves[-1]
    for extent, stride in reversed(moves[:-1]):
        if stride != total * step:
            return None
        total *= extent
    return total, step


def why_not_hopper(gemm: Gemm) -> str | None:
    if {gemm.a.access.data_type, gemm.b.access.data_type} != {gemm.element_type}:
        return "its operands are widened on the way"
    if not (_mapped_operand(gemm, gemm.a) and _mapped_operand(gemm, gemm.b)):
        return "the copy engine needs contiguous rows that are aligned to 16 bytes"
    return None


def hopper_candidates(gemm: Gemm, target: Target) -> Candidates:
    staged = _staged(gemm)
    tiles = sorted(_TILES, key=lambda tile: _cost(gemm, tile, target, staged))
    return [partial(_kernel, gemm, target, tile, staged) for tile in tiles]


def _cost(gemm: Gemm, tile: Tile, target: Target, staged: dict[Access, _Mapped]) -> float:
    """Roughly the cycles that the busiest multiprocessor takes."""
    rounds = ceil_div(gemm.tile_count(tile.m * tile.cluster, tile.n), target.processors // tile.cluster)
    elements = tile.m * tile.n
    math_time = elements * ceil_div(gemm.k, _PANEL) * _PANEL / _MULTIPLIES_PER_CYCLE / tile.speed
    unstaged = sum(store not in staged for store in gemm.group.stores)
    epilogue_time = elements * (_CYCLES_PER_VALUE * len(gemm.group.values) + _CYCLES_PER_UNSTAGED_ELEMENT * unstaged)
    if tile.takes_turns:
        return math_time + (rounds - 1) * max(math_time, epilogue_time) + 2 * epilogue_time
    return rounds * (math_time + epilogue_time)


def _kernel(gemm: Gemm, target: Target, tile: Tile, staged: dict[Access, _Mapped]) -> Kernel:
    inputs = sum(isinstance(access, Load) for access in staged)
    outputs = len(staged) - inputs
    fixed_bytes = len(staged) * _STAGED_BYTES + _BARRIER_BYTES
    stage_bytes = (tile.m + tile.n) * _PANEL * gemm.element_type.size
    stages = min(_MOST_STAGES, (target.shared_memory - fixed_bytes) // stage_bytes)
    width = longest_run(gemm.space.extents[-1], 2)
    settings: dict[str, int | bool | str] = {
        **gemm.ranks,
        "Element": C_TYPES[gemm.element_type],
        "Accumulator": "float",
        "TILE_M": tile.m,
        "TILE_N": tile.n,
        "TAKES_TURNS": tile.takes_turns,
        "CLUSTER": tile.cluster,
        "STAGES": stages,
        "BAND_TILES": _BAND_ROWS // (tile.m * tile.cluster),
        "A_K_MAJOR": gemm.a.is_k_major,
        "B_K_MAJOR": gemm.b.is_k_major,
        "WIDTH": width,
        "STAGED_INPUTS": inputs,
        "STAGED_OUTPUTS": outputs,
        "UNROLLS_EPILOGUE": len(gemm.group.values) <= _MOST_UNROLLED_VALUES,
    }
    a, b = _mapped_operand(gemm, gemm.a), _mapped_operand(gemm, gemm.b)
    assert a
    assert b
    listed = [*staged.values()] or [a]  # An array cannot be empty.
    arguments = gemm.new_arguments()
    arguments.add("a", "TensorMap", a.tensor_map)
    arguments.add("b", "TensorMap", b.tensor_map)
    arguments.add("staged", "TensorMap", [each.tensor_map for each in listed])
    arguments.add("a_batch_strides", "Index", a.planes)
    arguments.add("b_batch_strides", "Index", b.planes)
    arguments.add("staged_batch_strides", "Index", [step for each in listed for step in each.planes])
    gemm.add_tiling(arguments, tile.m * tile.cluster, tile.n)

    name = kernel_name(gemm.group)
    expression = write_staged_expression(gemm.group, gemm.space, width, arguments, list(staged))
    family = [
        "platform/hopper",
        "matmul/tile_order",
        "matmul/hopper_pipeline",
        "matmul/hopper_epilogue",
        "matmul/hopper",
    ]
    source = write_source(target, name, settings, arguments, expression, family)
    clusters = min(gemm.tile_count(tile.m * tile.cluster, tile.n), target.processors // tile.cluster)
    geometry = Geometry(clusters * tile.cluster, _THREADS, stages * stage_bytes + fixed_bytes)
    method = (
        f"Hopper matmul loop, wgmma on {gemm.element_type}, {tile.m} x {tile.n} tiles, {stages}-stage"
        + ", consumers take turns" * tile.takes_turns
        + f", clusters of {tile.cluster}" * (tile.cluster > 1)
    )
    return Kernel(name, source, geometry, arguments, method)
