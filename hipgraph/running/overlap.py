"""Shared memory: an output may be an input that it is computed from element by element, or scattered into."""

from collections.abc import Mapping, Sequence

import numpy as np

from hipgraph import layout
from hipgraph.arrays import Description
from hipgraph.errors import BindingError
from hipgraph.ops import Batchnorm, BatchnormInference, BatchnormInferenceVariance, Elementwise, Node, Reshape, Scatter
from hipgraph.program import Program
from hipgraph.tensor import Tensor

# NumPy's exact test is exponential at worst. Past this effort, the arrays count as overlapping.
_MOST_OVERLAP_WORK = 100_000


def in_place_outputs(program: Program, found: Mapping[Tensor, Description]) -> list[tuple[Tensor, Tensor]]:
    """Each (output, input) pair that shares one array. Any other overlap with an output is an error."""
    pairs = []
    for output in program.outputs:
        for other, description in found.items():
            if other is output or not overlap(found[output], description):
                continue
            if other in program.producers or not _same_array(found[output], description):
                raise BindingError(f"the array of the output {output.label} overlaps that of {other.label}")
            if not _is_computed_element_by_element(program, output, other):
                raise BindingError(
                    f"the output {output.label} cannot be written over {other.label}, "
                    "because it is neither computed from it element by element nor scattered into it; "
                    "give it an array of its own"
                )
            pairs.append((output, other))
    return pairs


def is_only_scattered_into(program: Program, output: Tensor, source: Tensor) -> bool:
    """Whether nothing reads `source` but the scatter into it that writes `output`, so that no copy need be kept."""
    scatter = program.producers[output]
    reads = sum(node.operands.count(source) for node in program.live_nodes)
    return isinstance(scatter.op, Scatter) and scatter.inputs["x"] is source and reads == 1


def overlap(first: Description, second: Description) -> bool:
    if first.location != second.location:
        return False
    try:
        return np.shares_memory(first.as_numpy(None), second.as_numpy(None), max_work=_MOST_OVERLAP_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _same_array(first: Description, second: Description) -> bool:
    return (
        (first.address, first.dims, first.data_type.size) == (second.address, second.dims, second.data_type.size)
    ) and layout.same_layout(first.dims, first.strides, second.strides)


def _is_computed_element_by_element(program: Program, output: Tensor, source: Tensor) -> bool:
    """Whether `output` depends on `source`, and only through nodes that leave each element in its place."""
    aligned, mixed = {source}, set[Tensor]()
    for node in program.nodes:
        for port, result in node.outputs.items():
            kept, moved = _dependencies(node, port)
            if not mixed.isdisjoint((*kept, *moved)) or not aligned.isdisjoint(moved):
                mixed.add(result)
            elif not aligned.isdisjoint(kept):
                aligned.add(result)
        # Whatever its updates come from, a scatter leaves the rest of x in place.
        if isinstance(node.op, Scatter) and node.inputs["x"] in aligned:
            mixed.discard(node.result)
            aligned.add(node.result)
    return output in aligned


def _dependencies(node: Node, port: str) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The operands whose elements keep their place in the output at `port`, and those whose elements do not."""
    if isinstance(node.op, Elementwise | Reshape | BatchnormInference | BatchnormInferenceVariance):
        return node.operands, ()
    if isinstance(node.op, Batchnorm) and port.startswith("next_running"):
        return [node.inputs[port.replace("next", "prev")]], [node.inputs["x"]]
    return (), node.operands
