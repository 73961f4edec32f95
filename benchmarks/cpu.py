"""Times the `cpu` backend beside the same NumPy written by hand: `python -m benchmarks.cpu`.

A ratio above 1 means that hipgraph is faster. The hand-written forms work in place wherever NumPy lets them.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from rich.console import Console
from rich.table import Table

import hipgraph as hg

ROUNDS = 15
GELU_SCALE = math.sqrt(2 / math.pi)


class Workload(NamedTuple):
    name: str
    shapes: Sequence[tuple[int, ...]]
    build: Callable[..., hg.Tensor]
    by_hand: Callable[..., np.ndarray]
    dtype: Any = np.float32


def bias_relu(x, w, bias):
    y = x @ w
    y += bias
    return np.maximum(y, 0, out=y)


def bias_gelu(x, w, bias):
    y = x @ w
    y += bias
    gate = y * y
    gate *= 0.044715 * GELU_SCALE
    gate += GELU_SCALE
    gate *= y
    np.tanh(gate, out=gate)
    gate += 1
    y *= gate
    y *= 0.5
    return y


def chain(a, b, c):
    y = a * b
    y += c
    np.maximum(y, 0, out=y)
    y *= 0.5
    y -= a
    np.abs(y, out=y)
    np.sqrt(y, out=y)
    y *= b
    return y


def rows_as_one_matrix(x, w):
    return (x.reshape(-1, x.shape[-1]) @ w).reshape(*x.shape[:-1], -1)


def through_float32(result_type):
    return lambda x, w: (x.astype(np.float32) @ w.astype(np.float32)).astype(result_type)


LAYER = [(2048, 1024), (1024, 2048), (2048,)]
THIN_LAYER = [(8192, 64), (64, 2048), (2048,)]
SQUARE = (4096, 4096)
WORKLOADS = [
    Workload("matmul", LAYER[:2], lambda g, x, w: x @ w, np.matmul),
    Workload("matmul, bias, ReLU", LAYER, lambda g, x, w, b: g.relu(x @ w + b), bias_relu),
    Workload("matmul, bias, ReLU, K = 64", THIN_LAYER, lambda g, x, w, b: g.relu(x @ w + b), bias_relu),
    Workload("matmul, bias, tanh GELU", LAYER, lambda g, x, w, b: g.gelu(x @ w + b, "tanh"), bias_gelu),
    Workload("batched x @ w", [(256, 8, 1024), (1024, 2048)], lambda g, x, w: x @ w, rows_as_one_matrix),
    Workload("add", [SQUARE] * 2, lambda g, a, b: a + b, np.add),
    Workload("ReLU", [SQUARE], lambda g, x: g.relu(x), lambda x: np.maximum(x, 0)),
    Workload("chain of 8", [SQUARE] * 3, lambda g, a, b, c: g.sqrt(g.abs(g.relu(a * b + c) * 0.5 - a)) * b, chain),
    Workload("bf16 matmul", LAYER[:2], lambda g, x, w: x @ w, through_float32(ml_dtypes.bfloat16), ml_dtypes.bfloat16),
    Workload("fp16 matmul", LAYER[:2], lambda g, x, w: x @ w, through_float32(np.float16), np.float16),
    Workload("int8 matmul", LAYER[:2], lambda g, x, w: x @ w, through_float32(np.int32), np.int8),
]


def best_times(workload: Workload) -> list[float]:
    """Seconds for hipgraph and by hand. They take turns, so that a busy machine slows both alike."""
    numbers = np.random.default_rng(0)
    arrays = [numbers.standard_normal(shape, np.float32).astype(workload.dtype) for shape in workload.shapes]
    graph = hg.Graph()
    graph.output(workload.build(graph, *map(graph.tensor_like, arrays)))
    contenders = (graph.compile("cpu"), workload.by_hand)
    rounds = [[seconds(contender, arrays) for contender in contenders] for _ in range(ROUNDS)]
    return np.min(rounds, axis=0).tolist()


def seconds(function: Callable[..., Any], arrays: Sequence[np.ndarray]) -> float:
    start = time.perf_counter()
    function(*arrays)
    return time.perf_counter() - start


def main() -> None:
    table = Table("workload", "hipgraph, ms", "by hand, ms", "ratio")
    for workload in WORKLOADS:
        ours, theirs = best_times(workload)
        table.add_row(workload.name, f"{ours * 1e3:.1f}", f"{theirs * 1e3:.1f}", f"{theirs / ours:.2f}")
    Console().print(table)


if __name__ == "__main__":
    main()
