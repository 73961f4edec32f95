"""The prune and compress cases, which check `hipgraph.sparse`. It runs on the host, whatever the backend."""

from collections.abc import Callable

import numpy as np

from benchmarks.hipsparselt import expected
from benchmarks.hipsparselt.case import Case
from benchmarks.hipsparselt.checks import Failure, require, require_equal
from benchmarks.hipsparselt.operands import Array, operand
from hipgraph import sparse

_SUM_ERROR = 2.0**-48  # of sixteen terms in float64, in any order


def check_prune(case: Case, backend: str) -> Callable[[int], None]:
    w, axis = _sparse_operand(case)
    algorithm = ("tile", "strip")[case.prune_algo]
    pruned = sparse.prune(w, axis=axis, algorithm=algorithm)
    before, after = _rows(w, axis), _rows(pruned, axis)
    if algorithm == "strip":
        require_equal("pruned elements", after, expected.strip_pruned(before))
    else:  # ties are unspecified, so sums are compared
        require((after == before) | (after == 0), "kept elements", after, before)
        tiles = expected.tiles(after)
        most = np.maximum(*(np.count_nonzero(tiles, axis=line) for line in (1, 2)))
        require(most <= 2, "non-zeros in a tile's rows and columns", most, np.minimum(most, 2))
        sums, best = np.abs(tiles).sum(axis=(1, 2), dtype=np.float64), expected.best_tile_sums(before)
        require(np.abs(sums - best) <= _SUM_ERROR * best, "sums of tiles", sums, best)
    was_pruned = np.count_nonzero(before.reshape(-1, 4), axis=1).max() <= 2
    if not sparse.is_pruned(pruned, axis=axis) or sparse.is_pruned(w, axis=axis) != was_pruned:
        raise Failure("is_pruned is wrong")
    return _repeating(lambda: sparse.prune(w, axis=axis, algorithm=algorithm))


def check_compress(case: Case, backend: str) -> Callable[[int], None]:
    w, axis = _sparse_operand(case)
    pruned = sparse.prune(w, axis=axis, algorithm=("tile", "strip")[case.prune_algo])
    values, metadata = sparse.compress(pruned, axis=axis)
    rows = _rows(pruned, axis)
    wanted_values, wanted_metadata = expected.compressed(rows)
    require_equal("values", _rows(values, axis), wanted_values)
    require_equal("metadata", metadata.swapaxes(axis, -1), wanted_metadata)
    require_equal("decompressed elements", _rows(sparse.decompress(values, metadata, axis=axis), axis), rows)
    return _repeating(lambda: sparse.compress(pruned, axis=axis))


def _sparse_operand(case: Case) -> tuple[Array, int]:
    return (operand(case, "b"), -2) if case.sparse_b else (operand(case, "a"), -1)


def _rows(array: Array, axis: int) -> Array:
    return np.ascontiguousarray(array.swapaxes(axis, -1)).astype(np.float32)


def _repeating(function: Callable[[], object]) -> Callable[[int], None]:
    def run(count: int) -> None:
        for _ in range(count):
            function()

    return run
