"""NumPy at BLAS speed: each node in its own arithmetic type, and pointwise nodes fused in cache."""

from collections.abc import Sequence

import numpy as np

from hipgraph.backend import Backend, Options
from hipgraph.ops import Node, Pointwise, PointwiseMode
from hipgraph.program import Program
from hipgraph.tensor import Tensor
from hipgraph_numpy.fused import FusedStep
from hipgraph_numpy.steps import StepExecutable, WholeArrayStep


class CpuBackend(Backend):
    def describe(self) -> str:
        return f"the host, with NumPy {np.__version__}"

    def compile(self, program: Program, options: Options) -> StepExecutable:
        groups = _fused_groups(program.live_nodes) if options.fuse else [[node] for node in program.live_nodes]
        last_reader = {tensor: group for group in groups for node in group for tensor in node.operands}

        def leaving(group: list[Node]) -> list[Tensor]:
            results = (node.result for node in group)
            return [tensor for tensor in results if not tensor.is_virtual or last_reader[tensor] is not group]

        steps = [
            FusedStep(group, leaving(group))
            if _is_fusable(group[0])
            else WholeArrayStep(group, group[0].arithmetic_type)
            for group in groups
        ]
        fusion = "pointwise nodes of equal dims are fused" if options.fuse else "fusion is off"
        return StepExecutable(f"cpu: {self.describe()}; matmuls run in BLAS; {fusion}", program, steps)


def _is_fusable(node: Node) -> bool:
    # GEN_INDEX is a broadcast vector, so there is nothing to gain.
    return isinstance(node.op, Pointwise) and node.op.mode is not PointwiseMode.GEN_INDEX


def _fused_groups(nodes: Sequence[Node]) -> list[list[Node]]:
    """In running order. A node may join the latest group that feeds it, or the last: neither runs too early."""
    groups: list[list[Node]] = []
    position: dict[Tensor, int] = {}
    for node in nodes:
        latest = max(position.get(tensor, -1) for tensor in node.operands)
        joinable = (at for at in (latest, len(groups) - 1) if at >= 0 and _can_join(node, groups[at][0]))
        position[node.result] = chosen = next(joinable, len(groups))
        if chosen == len(groups):
            groups.append([])
        groups[chosen].append(node)
    return groups


def _can_join(node: Node, member: Node) -> bool:
    return _is_fusable(node) and _is_fusable(member) and node.result.dims == member.result.dims
