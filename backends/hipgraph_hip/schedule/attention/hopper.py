"""Scheduling attention on the Hopper loop."""

from functools import partial
from typing import NamedTuple

from hipgraph.tensor import Tensor
from hipgraph_hip.expression import write_staged_expression
from hipgraph_hip.kernel import Candidates, Kernel, kernel_name, write_source
from hipgraph_hip.memory import ceil_div, round_up
from hipgraph_hip.runtime.interface import Geometry
from hipgraph_hip.schedule.attention.flash import SHARED_FILES, Flash, Settings
from hipgraph_hip.schedule.copy_engine import (
    BARRIER_BYTES,
    LINE_BYTES,
    PANEL,
    TYPES,
    WARPGROUP_THREADS,
    Mapped,
    Staging,
    mapped,
)
from hipgraph_hip.target import Target

_MOST_STAGES = 8
_LEAST_STAGES = 4
"""Two tiles of keys and two of values, so that loads run ahead."""
_MOST_COLUMNS_WITH_WIDE_TILES = 128
"""Beyond this, the results take the registers that 128 scores a row would need."""


class Tile(NamedTuple):
    rows: int
    keys: int
    takes_turns: bool
    speed: float
    """Of its inner loop, beside the others."""


def why_not_hopper(flash: Flash) -> str | None:
    types = {flash.arrays[port].data_type for port in "qkv"}
    if types != {flash.element_type} or flash.element_type not in TYPES:
        return "its operands are not all float16 or all bfloat16"
    if not all(map(flash.is_plain, "qkv")):
        return "its operands are paged or ragged"
    if flash.fold > 1 and flash.sizes.queries > 1:
        return "its tiles hold several queries of several heads"
    if not all(_operand(flash, port, PANEL) for port in "qkv"):
        return "the copy engine needs contiguous rows that are aligned to 16 bytes"
    return None


def hopper_candidates(flash: Flash, target: Target) -> Candidates:
    def cost(tile: Tile) -> float:
        return ceil_div(flash.tile_count(tile.rows), target.processors) * tile.rows / tile.speed

    return [partial(_kernel, flash, target, tile) for tile in sorted(_tiles(flash), key=cost)]


def _tiles(flash: Flash) -> list[Tile]:
    widest = max(flash.sizes.head_size, flash.n)
    keys = 128 if widest <= _MOST_COLUMNS_WITH_WIDE_TILES else 64
    three_consumers = [Tile(192, keys, True, 1.15)] if widest <= PANEL else []
    return [Tile(128, keys, True, 1.0), *three_consumers, Tile(64, keys, False, 0.6)]


def _operand(flash: Flash, port: str, box_rows: int) -> Mapped | None:
    array, (batch, head, row, column) = flash.arrays[port], flash.strides(port)
    rows = (flash.fold, head) if port == "q" and flash.fold > 1 else (array.dims[2], row)
    planes = [(array.dims[0], batch), (array.dims[1], head)]
    return mapped(array, (array.dims[3], column), rows, planes, (PANEL, box_rows, 1))


def _scales_late(flash: Flash) -> bool:
    scale = flash.op.scale(flash.node)
    return not isinstance(scale, Tensor) and scale > 0 and "attn_mask" not in flash.arrays and not flash.op.alibi_mask


def _kernel(flash: Flash, target: Target, tile: Tile) -> Kernel:
    consumers, columns = tile.rows // PANEL, round_up(flash.n, PANEL)
    head_panels = ceil_div(flash.sizes.head_size, PANEL)
    query_bytes = head_panels * tile.rows * LINE_BYTES
    stage_bytes = max(head_panels, columns // PANEL) * tile.keys * LINE_BYTES
    staging = Staging.of(flash)
    fixed_bytes = staging.shared_memory(consumers) + BARRIER_BYTES
    room = target.shared_memory - fixed_bytes
    query_stages = 2 if 2 * query_bytes + _LEAST_STAGES * stage_bytes <= room else 1
    stages = min(_MOST_STAGES, (room - query_stages * query_bytes) // stage_bytes)

    arguments = flash.new_arguments()
    operands = {
        port: each for port in "qkv" if (each := _operand(flash, port, tile.rows if port == "q" else tile.keys))
    }
    for port, operand in operands.items():
        arguments.add(port, "TensorMap", operand.tensor_map)
        arguments.add(f"{port}_planes", "Index", operand.planes)
    settings: Settings = {
        **flash.add_shared(arguments, tile.rows, tile.keys, staging.width),
        **staging.add_to(arguments, spare=operands["q"]),
        "TILE_N": columns,
        "SLABS": 1,
        "STAGES": stages,
        "QUERY_STAGES": query_stages,
        "TAKES_TURNS": tile.takes_turns,
        "SCALES_LATE": _scales_late(flash),
    }
    name = kernel_name(flash.group)
    expression = write_staged_expression(flash.group, flash.space, staging.width, arguments, list(staging.arrays))
    family = ["platform/hopper", *SHARED_FILES, "matmul/hopper_pipeline", "matmul/hopper_epilogue", "attention/hopper"]
    source = write_source(target, name, settings, arguments, expression, family)
    geometry = Geometry(
        min(flash.tile_count(tile.rows), target.processors),
        (1 + consumers) * WARPGROUP_THREADS,
        query_stages * query_bytes + stages * stage_bytes + fixed_bytes,
    )
    method = f"Hopper attention loop, wgmma on {flash.element_type}, {tile.rows} x {tile.keys} tiles{flash.remarks}"
    return Kernel(name, source, geometry, arguments, method)
