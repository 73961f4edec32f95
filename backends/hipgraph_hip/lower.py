"""From a program to the primitives that the fuser knows: matmuls, pointwise nodes and views."""

from dataclasses import replace

from hipgraph.building.draft import copy_node
from hipgraph.ops import Node, Pointwise, PointwiseMode
from hipgraph.program import Program
from hipgraph.tensor import Tensor


def reads(node: Node) -> tuple[Tensor, ...]:
    """The operands whose values it uses."""
    uses_only_dims = isinstance(node.op, Pointwise) and node.op.mode is PointwiseMode.GEN_INDEX
    return () if uses_only_dims else node.operands


def lower(program: Program) -> list[Node]:
    """The nodes whose values reach an output, in running order."""
    needed = set(program.outputs)
    nodes = []
    for node in reversed(program.nodes):
        if node.result in needed:
            needed.update(reads(node))
            nodes.append(node)
    return nodes[::-1]


def copy_of(source: Tensor) -> Node:
    return copy_node(source, replace(source, is_virtual=True, is_runtime_scalar=False, value=None))
