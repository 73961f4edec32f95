"""Choosing a tile for the Hopper loop."""

import math
from functools import partial

from hipgraph_hip.memory import ceil_div
from hipgraph_hip.schedule.copy_engine import PANEL, Staging
from hipgraph_hip.schedule.matmul.gemm import Gemm
from hipgraph_hip.schedule.matmul.hopper_tiles import Tile, Wgmma, stage_count
from hipgraph_hip.target import Target

# A kernel's default tile comes from one of these lists, whatever its m. So no run of sequence lengths compiles it
# more than four times.
_TILES = [Tile(128, 256, False, 2), Tile(128, 192, False, 2), Tile(128, 128, True, 2), Tile(64, 128, True, 1)]
_NARROW_TILES = [Tile(128, 64, True, 1), Tile(64, 64, True, 1)]
# Consumers that wait for each stage's multiplies cannot take turns.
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


def ranked_tiles(gemm: Gemm, wgmma: Wgmma, target: Target, staging: Staging, *, m_may_vary: bool) -> list[Tile]:
    """The default first."""
    most_splits = max(1, ceil_div(gemm.k, wgmma.stage_k) // _LEAST_STAGES_PER_SPLIT)

    def suits(tile: Tile) -> bool:
        has_whole_panels = tile.n % (PANEL * gemm.group.product_count) == 0
        return has_whole_panels and tile.splits <= most_splits and stage_count(wgmma, tile, target, staging) > 1

    listed = _WAITING_TILES if wgmma.waits else _NARROW_TILES if gemm.n <= PANEL else _TILES
    tiles, others = [*filter(suits, listed)], [*filter(suits, _OTHER_TILES if listed is _TILES else ())]
    cost = partial(_cycles, gemm, wgmma, target, staging)
    if not m_may_vary:
        return sorted([*tiles, *others], key=cost)
    # The last tile is for few rows. It splits k if one row of such tiles would leave most of the GPU idle.
    *larger, smallest = tiles
    wanted_splits = max(1, _BLOCKS_THAT_FILL_MEMORY // gemm.tile_columns(smallest.n))
    split = smallest._replace(splits=min(wanted_splits, most_splits, _MOST_SPLITS))
    return list(dict.fromkeys([*sorted([*larger, split], key=cost), smallest, *others]))


def _cycles(gemm: Gemm, wgmma: Wgmma, target: Target, staging: Staging, tile: Tile) -> float:
    """Roughly what the busiest multiprocessor takes. One that idles leaves L2 to the others."""
    blocks = tile.cluster * tile.splits
    clusters = max(1, int(target.processors * (_SHARE_FOR_LARGE_CLUSTERS if blocks > 2 else 1)) // blocks)
    rounds = gemm.tile_count(tile.m * tile.cluster, tile.n) / clusters

    saved_bytes = _SAVED_BY_SHARING * (tile.cluster > 1) * tile.n * wgmma.stage_k * wgmma.b.size
    fetching = rounds * (wgmma.stage_bytes(tile) - saved_bytes) / _BYTES_PER_CYCLE
    multiplying = math.ceil(rounds) * tile.m * (tile.n + _COLUMNS_LOST) * _CYCLES_PER_STAGE_AND_ELEMENT
    loop = ceil_div(gemm.k, wgmma.stage_k * tile.splits) * max(fetching, multiplying)
    loop *= _SLOWDOWN_WITH_TWO_STAGES if stage_count(wgmma, tile, target, staging) == 2 else 1

    group = gemm.group
    unstaged = sum(store not in staging.arrays for store in group.stores)
    per_element = _CYCLES_PER_VALUE * len(group.values) + _CYCLES_PER_UNSTAGED_ELEMENT * unstaged
    epilogue = tile.m * tile.n // group.product_count * per_element
    epilogues = math.ceil(rounds) * epilogue
    if tile.splits > 1:
        return loop + epilogues + math.ceil(rounds) * _CYCLES_TO_GATHER_SPLITS
    hidden = tile.takes_turns * (1 - _NOT_HIDDEN_BY_TURNS) * min(loop, epilogues - epilogue)
    return loop + epilogues - hidden + _CYCLES_TO_START_CLUSTERS * (tile.cluster > 1)
