"""A bundle's tensors: finding them, and comparing results with the golden ones."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph import agreement
from hipgraph.agreement import Bounds, Mismatch
from hipgraph.cli.inputs import completed
from hipgraph.errors import FormatError
from hipgraph.format import files
from hipgraph.format.bundles import Case, memory_files
from hipgraph.graph import Graph
from hipgraph.tensor import Tensor

Arrays = Mapping[Tensor, NDArray[Any]]


def data_of(case: Case, graph: Graph, seed: int, random_missing: bool) -> tuple[list[Any], Arrays]:
    """The inputs in order, and the golden outputs. A case that is only a graph gets random inputs and has none."""
    paths = {tensor: case.tensor_path(tensor) for tensor in (*graph.inputs, *graph.outputs)}
    arrays = {tensor: memory_files.read(path, tensor) for tensor, path in paths.items() if files.exists(path)}
    missing = [tensor for tensor in paths if tensor not in arrays and tensor.value is None]
    if missing and (arrays or case.is_in_dvc):
        problem = f"there is no {str(paths[missing[0]])!r} for {missing[0].label}"
        if not random_missing:
            fix = "fetch the bundle's tensors with `dvc pull`, or " if case.is_in_dvc else ""
            raise FormatError(f"{problem}; {fix}pass --random-missing to run without it")
        warnings.warn(f"{problem}; the golden tensors that need it are not compared", stacklevel=1)
    has_inputs = set(missing).isdisjoint(graph.inputs)
    golden = {tensor: arrays[tensor] for tensor in graph.outputs if tensor in arrays and has_inputs}
    return completed(graph, {tensor: arrays[tensor] for tensor in graph.inputs if tensor in arrays}, seed), golden


def mismatches(graph: Graph, values: Sequence[Any], outputs: Arrays, golden: Arrays) -> list[Mismatch]:
    """A golden tensor is one more implementation's result, so the two match where both are in the allowed range."""
    found = []
    for tensor, bounds in zip(graph.outputs, agreement.allowed(graph, values), strict=True):
        if tensor in golden:
            failed = ~(bounds.contain(outputs[tensor]) & _rounded_either_way(tensor, bounds).contain(golden[tensor]))
            if failed.any():
                found.append(Mismatch.of(tensor, outputs[tensor], golden[tensor], bounds, failed))
    return found


def _rounded_either_way(tensor: Tensor, bounds: Bounds) -> Bounds:
    """One step wider, since nothing says how a golden tensor was rounded to its type."""
    if not tensor.data_type.is_floating:
        return bounds
    down, up = np.array([-np.inf, np.inf], tensor.data_type.numpy)
    with np.errstate(all="ignore"):
        return Bounds(np.nextafter(bounds.low, down), np.nextafter(bounds.high, up), bounds.may_be_nan)
