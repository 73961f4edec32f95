"""Choosing a loop for a matmul."""

from collections.abc import Sequence

from hipgraph.ops import Node, SparseMatmul
from hipgraph_hip.fusion.group import Group
from hipgraph_hip.kernel import Candidates
from hipgraph_hip.memory import VECTOR_BYTES, Array
from hipgraph_hip.policy import Policy
from hipgraph_hip.schedule.matmul import hopper, portable
from hipgraph_hip.schedule.matmul.gemm import MatrixGemm, depth_of
from hipgraph_hip.schedule.matmul.hopper_tiles import Wgmma

# Below this, a packing kernel's launch costs more than unaligned loads do. So does its traffic when a matmul
# uses each element of the operand only a few times.
_LEAST_MULTIPLIES_WORTH_PACKING = 1 << 24
_LEAST_DIM_WORTH_PACKING = 16


def packing_order(policy: Policy, node: Node, port: str, operand: Array) -> Sequence[int] | None:
    """An operand is copied if that opens the Hopper loop to a matmul that is worth it."""
    op, k, rank = node.op, depth_of(node), len(operand.dims)
    is_worth_it = (
        policy.uses_hopper
        and Wgmma.of(node)
        and node.result.element_count * k >= _LEAST_MULTIPLIES_WORTH_PACKING
        and min(dim for name, x in node.inputs.items() if name != "offsets" for dim in x.dims[-2:])
        >= _LEAST_DIM_WORTH_PACKING
    )
    if operand.data_type.size == 1:  # which the Hopper loop takes only along k
        inner = op.k_axis if isinstance(op, SparseMatmul) and port == "metadata" else -1 if port == "a" else -2
    else:  # so that the copy transposes nothing
        inner = min((-1, -2), key=lambda dim: abs(operand.strides[dim]))
    moving = [stride for dim, stride in zip(operand.dims, operand.strides, strict=True) if dim > 1]
    run = VECTOR_BYTES // operand.data_type.size
    is_mappable = (
        operand.alignment == VECTOR_BYTES
        and operand.strides[inner] == 1
        and 0 not in operand.strides[-2:]
        and sum(stride < 0 or stride % run != 0 for stride in moving) == 1
    )
    return None if is_mappable or not is_worth_it else sorted(range(rank), key=lambda dim: dim == rank + inner)


def candidates(policy: Policy, group: Group) -> Candidates:
    return loop_candidates(policy, MatrixGemm.of(group))


def loop_candidates(policy: Policy, gemm: MatrixGemm) -> Candidates:
    notes = policy.notes
    if policy.uses_hopper and gemm.element_type.size <= 2:
        obstacle = hopper.why_not_hopper(gemm)
        if not obstacle:
            return hopper.matrix_candidates(gemm, policy.target)
        notes += (f"it is not on the Hopper loop, because {obstacle}",)
    return portable.matrix_candidates(gemm, policy, notes)
