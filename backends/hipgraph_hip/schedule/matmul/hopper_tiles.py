"""What the Hopper loop can multiply, its tiles, and what each costs."""

import math
from typing import NamedTuple

from hipgraph.data_types import DataType
from hipgraph.ops import Node, SparseMatmul
from hipgraph_hip.memory import ceil_div
from hipgraph_hip.schedule import copy_engine
from hipgraph_hip.schedule.copy_engine import BARRIER_BYTES, LINE_BYTES, PANEL, Staging
from hipgraph_hip.schedule.matmul.gemm import Gemm, depth_of, element_type
from hipgraph_hip.target import Target

CONSUMERS = 2
METADATA_LINE_BYTES = 16
K_PER_METADATA_BYTE = 8
_MOST_STAGES = 8
_FP8 = {DataType.FP8_E4M3, DataType.FP8_E5M2}


class Tile(NamedTuple):
    m: int
    n: int
    takes_turns: bool
    cluster: int
    splits: int = 1
    """How many blocks share the k of a tile."""


# A kernel's default tile comes from one of these lists, whatever its m. So no run of sequence lengths compiles it
# more than four times.
_TILES = [Tile(128, 256, False, 2), Tile(128, 192, False, 2), Tile(128, 128, True, 2), Tile(64, 128, True, 1)]
_NARROW_TILES = [Tile(128, 64, True, 1), Tile(64, 64, True, 1)]
# With fp8 or a sparse A, a consumer waits for each stage's multiplies, so both must be at work at once.
_WAITING_TILES = [Tile(256, 128, False, 2), Tile(128, 192, False, 2), Tile(128, 128, False, 2), Tile(128, 64, False, 1)]

# These are for autotuning, and for matmuls whose m is no sequence length.
_OTHER_TILES = [
    Tile(256, 128, False, 2),
    Tile(128, 256, False, 1),
    Tile(128, 128, True, 1),
    Tile(128, 128, False, 1, splits=2),
    Tile(128, 128, False, 1, splits=3),
    Tile(64, 64, True, 1),
]
_MOST_SPLITS = 4
_LEAST_STAGES_PER_SPLIT = 8
_BLOCKS_THAT_FILL_MEMORY = 64

# The cost model, in cycles of one multiprocessor, as fitted to an H100.
_CYCLES_PER_STAGE_AND_ELEMENT = 1 / 32
_COLUMNS_LOST = 4
"""To reading A, which takes as long for any width."""
_BYTES_PER_CYCLE = 40.5
_SAVED_BY_SHARING = 0.35
"""Of the time that it takes to fetch B."""
_CYCLES_PER_VALUE = 0.08
_CYCLES_PER_UNSTAGED_ELEMENT = 0.15
_CYCLES_TO_START_CLUSTERS = 3500
_CYCLES_TO_GATHER_SPLITS = 4000
_SHARE_FOR_LARGE_CLUSTERS = 0.9
"""Of the multiprocessors. A cluster stays within one processing cluster, which leaves some over."""
_NOT_HIDDEN_BY_TURNS = 0.1
_SLOWDOWN_WITH_TWO_STAGES = 1.15


class Wgmma(NamedTuple):
    """A form of the instruction. These mirror matmul/hopper_stage.hip."""

    a: DataType
    b: DataType
    is_sparse: bool = False

    @classmethod
    def of(cls, node: Node) -> "Wgmma | None":
        """The form that multiplies the node's operands as they are, if there is one."""
        a, b = (operand.data_type for operand in node.operands[:2])
        if a is b is DataType.INT8:
            suits = element_type(node, depth_of(node)) is DataType.INT8
        else:
            suits = node.arithmetic_type is DataType.FLOAT and ({a, b} <= _FP8 or (a is b and a in copy_engine.TYPES))
        return cls(a, b, isinstance(node.op, SparseMatmul)) if suits else None

    def __str__(self) -> str:
        return f"{'sparse ' * self.is_sparse}wgmma on {' and '.join(map(str, dict.fromkeys((self.a, self.b))))}"

    @property
    def stage_k(self) -> int:
        return LINE_BYTES // self.a.size * (1 + self.is_sparse)

    def stage_bytes(self, tile: Tile) -> int:
        metadata = self.is_sparse * self.stage_k // K_PER_METADATA_BYTE
        return tile.m * (LINE_BYTES + metadata) + tile.n * self.stage_k * self.b.size


def fixed_bytes(staging: Staging) -> int:
    """The shared memory that is not stages."""
    return staging.shared_memory(CONSUMERS) + BARRIER_BYTES


def stage_count(wgmma: Wgmma, tile: Tile, target: Target, staging: Staging) -> int:
    return min(_MOST_STAGES, (target.shared_memory - fixed_bytes(staging)) // wgmma.stage_bytes(tile))


def _resident_clusters(tile: Tile, target: Target) -> int:
    size = tile.cluster * tile.splits
    return max(1, int(target.processors * (_SHARE_FOR_LARGE_CLUSTERS if size > 2 else 1)) // size)


def ranked_tiles(gemm: Gemm, wgmma: Wgmma, target: Target, staging: Staging, *, m_may_vary: bool) -> list[Tile]:
    """The default first."""
    all_stages = ceil_div(gemm.k, wgmma.stage_k)
    unstaged = sum(store not in staging.arrays for store in gemm.group.stores)
    epilogue_per_element = _CYCLES_PER_VALUE * len(gemm.group.values) + _CYCLES_PER_UNSTAGED_ELEMENT * unstaged
    epilogue_per_sum = epilogue_per_element / gemm.group.product_count

    def cost(tile: Tile) -> float:
        """Roughly the cycles that the busiest multiprocessor takes. One that idles leaves L2 to the others."""
        rounds = gemm.tile_count(tile.m * tile.cluster, tile.n) / _resident_clusters(tile, target)
        stages, epilogue = ceil_div(all_stages, tile.splits), tile.m * tile.n * epilogue_per_sum
        saved = _SAVED_BY_SHARING * (tile.cluster > 1) * tile.n * wgmma.stage_k * wgmma.b.size
        multiplying = math.ceil(rounds) * tile.m * (tile.n + _COLUMNS_LOST) * _CYCLES_PER_STAGE_AND_ELEMENT
        loop = stages * max(multiplying, rounds * (wgmma.stage_bytes(tile) - saved) / _BYTES_PER_CYCLE)
        loop *= _SLOWDOWN_WITH_TWO_STAGES if stage_count(wgmma, tile, target, staging) == 2 else 1
        epilogues = math.ceil(rounds) * epilogue
        if tile.splits > 1:
            return loop + epilogues + math.ceil(rounds) * _CYCLES_TO_GATHER_SPLITS
        hidden = tile.takes_turns * (1 - _NOT_HIDDEN_BY_TURNS) * min(loop, epilogues - epilogue)
        return loop + epilogues - hidden + _CYCLES_TO_START_CLUSTERS * (tile.cluster > 1)

    if wgmma.is_sparse or wgmma.a in _FP8:
        tiles, others = [tile for tile in _WAITING_TILES if stage_count(wgmma, tile, target, staging) > 1], []
    else:
        tiles, others = (_NARROW_TILES, []) if gemm.n <= PANEL else (_TILES, _OTHER_TILES)
    tiles, others = ([t for t in each if t.n % (PANEL * gemm.group.product_count) == 0] for each in (tiles, others))
    others = [tile for tile in others if all_stages >= tile.splits * _LEAST_STAGES_PER_SPLIT or tile.splits == 1]
    if not m_may_vary:
        return sorted([*tiles, *others], key=cost)
    # The last tile is for few rows. It splits k if one row of such tiles would leave most of the GPU idle.
    *larger, smallest = tiles
    busy = _BLOCKS_THAT_FILL_MEMORY // gemm.tile_columns(smallest.n)
    splits = max(1, min(_MOST_SPLITS, busy, all_stages // _LEAST_STAGES_PER_SPLIT))
    return list(dict.fromkeys([*sorted([*larger, smallest._replace(splits=splits)], key=cost), smallest, *others]))
