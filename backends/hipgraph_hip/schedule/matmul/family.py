"""Choosing a loop for a matmul."""

from collections.abc import Sequence

from hipgraph.data_types import DataType
from hipgraph.ops import Node
from hipgraph_hip.fusion.group import Group
from hipgraph_hip.kernel import Candidates
from hipgraph_hip.memory import VECTOR_BYTES, Array
from hipgraph_hip.policy import Policy
from hipgraph_hip.schedule import copy_engine
from hipgraph_hip.schedule.matmul import hopper
from hipgraph_hip.schedule.matmul.gemm import MatrixGemm
from hipgraph_hip.schedule.matmul.portable import matrix_loaders, portable_candidates

# Below this, a packing kernel's launch costs more than unaligned loads do. So does its traffic when a matmul
# uses each element of the operand only a few times.
_LEAST_MULTIPLIES_WORTH_PACKING = 1 << 24
_LEAST_DIM_WORTH_PACKING = 16


def packing_order(policy: Policy, node: Node, port: str, operand: Array) -> Sequence[int] | None:
    """An operand is copied if that opens the Hopper loop to a matmul that is worth it."""
    a, b = node.operands
    is_worth_it = (
        policy.uses_hopper
        and a.data_type is b.data_type
        and a.data_type in copy_engine.TYPES
        and node.arithmetic_type is DataType.FLOAT
        and node.result.element_count * a.dims[-1] >= _LEAST_MULTIPLIES_WORTH_PACKING
        and min(*a.dims[-2:], *b.dims[-2:]) >= _LEAST_DIM_WORTH_PACKING
    )
    moving = [stride for dim, stride in zip(operand.dims, operand.strides, strict=True) if dim > 1]
    run = VECTOR_BYTES // operand.data_type.size
    is_mappable = (
        operand.alignment == VECTOR_BYTES
        and 1 in operand.strides[-2:]
        and 0 not in operand.strides[-2:]
        and sum(stride < 0 or stride % run != 0 for stride in moving) == 1
    )
    if is_mappable or not is_worth_it:
        return None
    # The copy runs along the same dim as the operand, so that it transposes nothing.
    rank = len(operand.dims)
    return [*range(rank - 2), *sorted((rank - 2, rank - 1), key=lambda dim: -abs(operand.strides[dim]))]


def candidates(policy: Policy, group: Group) -> Candidates:
    gemm, notes = MatrixGemm.of(group), policy.notes
    if policy.uses_hopper and gemm.element_type in copy_engine.TYPES:
        obstacle = hopper.why_not_hopper(gemm)
        if not obstacle:
            return hopper.hopper_candidates(gemm, hopper.matrix_panels(gemm), policy.target)
        notes += (f"it is not on the Hopper loop, because {obstacle}",)
    return portable_candidates(gemm, matrix_loaders(gemm), policy, notes)
