"""What each case should give, from hipSPARSELt's definitions and with no code of hipgraph's."""

import itertools
from collections.abc import Mapping

import numpy as np

from benchmarks.hipsparselt.case import Case
from benchmarks.hipsparselt.operands import Array

_PAIRS = np.array(list(itertools.combinations(range(4), 2)))
_PAIR_MASKS = (_PAIRS[:, :, None] == np.arange(4)).any(axis=1)
_TILES_AT_ONCE = 4096
_ACTIVATIONS = {
    "none": lambda x, first, second: x,
    "abs": lambda x, first, second: np.abs(x),
    "clippedrelu": lambda x, first, second: np.minimum(np.where(x > first, x, 0), second),
    "gelu": lambda x, first, second: first * 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x))),
    "leakyrelu": lambda x, first, second: np.where(x > 0, x, first * x),
    "relu": lambda x, first, second: np.where(x > 0, x, 0),
    "sigmoid": lambda x, first, second: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, first, second: second * np.tanh(first * x),
}


def spmm(case: Case, arrays: Mapping[str, Array]) -> Array:
    """D from the unpruned operands: sums in float64, the epilogue in float32, and one cast."""
    wide = {role: array.astype(np.float32) for role, array in arrays.items()}
    x = np.zeros(case.d.dims, np.float32)
    if case.reads_product:
        a = wide["a"] if case.sparse_b else strip_pruned(wide["a"])
        b = strip_pruned(wide["b"].swapaxes(1, 2)).swapaxes(1, 2) if case.sparse_b else wide["b"]
        x += wide.get("alpha_vector", case.alpha) * (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    if case.reads_c:
        x += case.beta * wide["c"]
    x += wide.get("bias", 0)
    dtype = case.d.data_type.numpy
    with np.errstate(over="ignore"):
        x = _ACTIVATIONS[case.activation_type](x, case.activation_arg1, case.activation_arg2)
        if case.gate_residual:
            x = wide["gate"] * x + wide["gate"]
        if dtype.kind == "i":
            x = np.rint(x, dtype=np.float64).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return x.astype(dtype)


def strip_pruned(rows: Array) -> Array:
    """Groups run along the last axis. `argmax` takes the first of equal pairs."""
    groups = rows.reshape(-1, 4)
    best = (np.abs(groups).astype(np.float64) @ _PAIR_MASKS.T.astype(np.float64)).argmax(axis=1)
    return (groups * _PAIR_MASKS[best]).reshape(rows.shape)


def tiles(rows: Array) -> Array:
    """The 4x4 blocks of a batch of matrices, completed with rows of zeros."""
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 4), (0, 0)])
    return padded.reshape(-1, 4, rows.shape[2] // 4, 4).swapaxes(1, 2).reshape(-1, 4, 4)


def best_tile_sums(rows: Array) -> Array:
    """For each block, the largest L1 sum of the 90 patterns with two in each row and column."""
    bits = (np.arange(1 << 16)[:, None] >> np.arange(16) & 1).reshape(-1, 4, 4)
    patterns = bits[((bits.sum(axis=1) == 2) & (bits.sum(axis=2) == 2)).all(axis=1)].reshape(90, 16)
    sizes = np.abs(tiles(rows)).reshape(-1, 16)
    parts = np.array_split(sizes, -(-len(sizes) // _TILES_AT_ONCE))
    return np.concatenate([(patterns.astype(np.float64) @ part.T).max(axis=0) for part in parts])


def compressed(rows: Array) -> tuple[Array, Array]:
    """The values and metadata of pruned rows."""
    groups = rows.reshape(-1, 4)
    slots = np.array([_slots([p for p in range(4) if mask >> p & 1]) for mask in range(16)], np.uint8)
    positions = slots[(groups != 0) @ np.array([1, 2, 4, 8], np.uint8)]
    values = np.take_along_axis(groups, positions, axis=1).reshape(*rows.shape[:-1], -1)
    positions = positions.reshape(values.shape)
    if positions.shape[-1] % 4:
        positions = np.concatenate([positions, np.broadcast_to(slots[0], (*rows.shape[:-1], 2))], axis=-1)
    return values, positions.reshape(*rows.shape[:-1], -1, 4) @ np.array([1, 4, 16, 64], np.uint8)


def _slots(non_zeros: list[int]) -> list[int]:
    if non_zeros in ([], [3]):
        return [2, 3]
    return [*non_zeros, 3][:2]
