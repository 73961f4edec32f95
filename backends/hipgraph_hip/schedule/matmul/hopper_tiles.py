"""What the Hopper loop can multiply, its tiles, and what each costs."""

from typing import NamedTuple

from hipgraph.data_types import DataType
from hipgraph.ops import Matmul, Node, SparseMatmul
from hipgraph_hip.memory import ceil_div
from hipgraph_hip.schedule import copy_engine
from hipgraph_hip.schedule.copy_engine import BARRIER_BYTES, LINE_BYTES, Staging
from hipgraph_hip.schedule.matmul.gemm import Gemm, element_type
from hipgraph_hip.target import Target

CONSUMERS = 2
METADATA_LINE_BYTES = 16
K_PER_METADATA_BYTE = 8
_LEAST_STAGES = 3
_MOST_STAGES = 8
_FP8 = {DataType.FP8_E4M3, DataType.FP8_E5M2}


class Tile(NamedTuple):
    m: int
    n: int
    takes_turns: bool
    cluster: int
    speed: float
    """Of its inner loop, beside the others of its list."""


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

# With fp8 or a sparse A, a consumer waits for each stage's multiplies, so both must be at work at once.
_WAITING_TILES = [
    Tile(256, 128, False, 2, 1.0),
    Tile(128, 128, False, 2, 0.8),
    Tile(128, 64, False, 1, 0.5),
]

# The cost model, in cycles of one multiprocessor, as fitted to an H100.
_CYCLES_PER_STAGE_AND_ELEMENT = 1 / 32
_CYCLES_PER_VALUE = 0.04
_CYCLES_PER_UNSTAGED_ELEMENT = 0.15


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
            assert isinstance(node.op, Matmul)
            suits = element_type(node, node.op.depth(node)) is DataType.INT8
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


def ranked_tiles(gemm: Gemm, wgmma: Wgmma, target: Target, staging: Staging) -> list[Tile]:
    def cost(tile: Tile) -> float:
        """Roughly the cycles that the busiest multiprocessor takes."""
        rounds = ceil_div(gemm.tile_count(tile.m * tile.cluster, tile.n), target.processors // tile.cluster)
        elements = tile.m * tile.n
        math = elements * ceil_div(gemm.k, wgmma.stage_k) * _CYCLES_PER_STAGE_AND_ELEMENT / tile.speed
        unstaged = sum(store not in staging.arrays for store in gemm.group.stores)
        epilogue = elements * (_CYCLES_PER_VALUE * len(gemm.group.values) + _CYCLES_PER_UNSTAGED_ELEMENT * unstaged)
        if tile.takes_turns:
            return math + (rounds - 1) * max(math, epilogue) + 2 * epilogue
        return rounds * (math + epilogue)

    tiles = _WAITING_TILES if wgmma.is_sparse or wgmma.a in _FP8 else _TILES
    return sorted((tile for tile in tiles if stage_count(wgmma, tile, target, staging) >= _LEAST_STAGES), key=cost)
