"""The rule on shared memory: an output may be an input that it is computed from element by element."""

from collections.abc import Mapping

import numpy as np

from hipgraph import layout
from hipgraph.arrays import Description
from hipgraph.errors import BindingError
from hipgraph.ops import Elementwise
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
                    "because it is not computed from it element by element; give it an array of its own"
                )
            pairs.append((output, other))
    return pairs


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
    """Whether `output` depends on `source`, and only through pointwise nodes."""
    aligned, mixed = {source}, set[Tensor]()
    for node in program.nodes:
        if not mixed.isdisjoint(node.operands):
            mixed.update(node.outputs.values())
        elif not aligned.isdisjoint(node.operands):
            (aligned if isinstance(node.op, Elementwise) else mixed).update(node.outputs.values())
    return output in aligned
