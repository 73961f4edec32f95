"""NumPy at BLAS speed: each node in its own arithmetic type, and pointwise nodes fused in cache."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from hipgraph.backend import Backend, Options
from hipgraph.ops import Elementwise, Node
from hipgraph.program import Program
from hipgraph.tensor import Tensor
from hipgraph_numpy.fused import FusedStep
from hipgraph_numpy.steps import Step, StepExecutable, WholeArrayStep


class CpuBackend(Backend):
    def describe(self) -> str:
        return f"the host, with NumPy {np.__version__}"

    def compile(self, program: Program, options: Options) -> StepExecutable:
        groups = _fused_groups(program.live_nodes) if options.fuse else [[node] for node in program.live_nodes]
        readers: dict[Tensor, list[list[Node]]] = defaultdict(list)
        for group in groups:
            for tensor in {tensor for node in group for tensor in node.operands}:
                readers[tensor].append(group)
        steps = [_step(group, readers) for group in groups]
        fusion = "pointwise nodes of equal dims are fused" if options.fuse else "fusion is off"
        return StepExecutable(f"cpu: {self.describe()}; matmuls run in BLAS; {fusion}", program, steps)


def _step(group: list[Node], readers: Mapping[Tensor, list[list[Node]]]) -> Step:
    if _is_fusable(group[0]):
        results = (node.result for node in group)
        return FusedStep(group, [t for t in results if not t.is_virtual or readers[t][-1] is not group])
    (node,) = group
    return WholeArrayStep(group, node.arithmetic_type, _epilogue_output(node.result, readers[node.result]))


def _epilogue_output(tensor: Tensor, readers: list[list[Node]]) -> Tensor | None:
    """An output in whose array `tensor` can wait: each block of it is read before that block is overwritten."""
    if not tensor.is_virtual or len(readers) != 1 or not _is_fusable(readers[0][0]):
        return None
    last = readers[0][-1].result
    return last if not last.is_virtual and last.dims == tensor.dims else None


def _is_fusable(node: Node) -> bool:
    # GEN_INDEX is a broadcast vector, so there is nothing to gain.
    return isinstance(node.op, Elementwise) and bool(node.op.data_operands(node.operands))


def _fused_groups(nodes: Sequence[Node]) -> list[list[Node]]:
    """In running order. A node may join the latest group that feeds it, or the last: neither runs too early."""
    groups: list[list[Node]] = []
    position: dict[Tensor, int] = {}
    for node in nodes:
        latest = max(position.get(tensor, -1) for tensor in node.operands)
        joinable = (at for at in (latest, len(groups) - 1) if at >= 0 and _can_join(node, groups[at][0]))
        chosen = next(joinable, len(groups))
        position |= dict.fromkeys(node.outputs.values(), chosen)
        if chosen == len(groups):
            groups.append([])
        groups[chosen].append(node)
    return groups


def _can_join(node: Node, member: Node) -> bool:
    return _is_fusable(node) and _is_fusable(member) and node.result.dims == member.result.dims
