"""Running a graph on host arrays, and summarising what comes out."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.cli import tensor_files, terminal
from hipgraph.graph import Graph
from hipgraph.plan import Plan
from hipgraph.tensor import Tensor


def outputs_of(graph: Graph, plan: Plan, values: Sequence[Any]) -> dict[Tensor, NDArray[Any]]:
    results = plan(*values)
    return dict(zip(graph.outputs, results if isinstance(results, tuple) else [results], strict=True))


def summarise(graph: Graph, outputs: Mapping[Tensor, NDArray[Any]]) -> None:
    keys = tensor_files.keys(graph)
    terminal.table(
        ("output", "type", "dims", "min", "mean", "max", "not finite"),
        [(keys[tensor], tensor.data_type, list(tensor.dims), *_figures(array)) for tensor, array in outputs.items()],
    )


def _figures(array: NDArray[Any]) -> tuple[str, ...]:
    """The least, mean and greatest of the finite elements, and how many others there are."""
    with np.errstate(all="ignore"):
        array = array.astype(np.float32) if array.itemsize == 1 else array  # the narrowest types cannot be summed
        finite = array[np.isfinite(array)]
        figures = (finite.min(), finite.mean(dtype=np.float64), finite.max()) if finite.size else (np.nan,) * 3
    others = array.size - finite.size
    return (*(f"{float(figure):.6g}" for figure in figures), f"{others:,}" if others else "")
