"""The cone: what it takes to compute a tensor that is not in memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from hipgraph.ops import Node
from hipgraph.tensor import Tensor
from hipgraph_hip.fusion.group import Group

# These bound a kernel's compile time.
MOST_NODES = 200
_MOST_ARRAYS = 48


class Cone(NamedTuple):
    nodes: frozenset[Node]
    arrays: frozenset[Tensor]
    earliest: int
    """The first group that can compute it."""

    @classmethod
    def starting_at(cls, tensor: Tensor, earliest: int = 0) -> Cone:
        return cls(frozenset(), frozenset(() if tensor.is_scalar else {tensor}), earliest)

    @classmethod
    def of(cls, node: Node, operands: Iterable[Cone]) -> Cone:
        nodes, arrays, earliest = frozenset({node}), frozenset[Tensor](), 0
        for cone in operands:
            nodes, arrays, earliest = nodes | cone.nodes, arrays | cone.arrays, max(earliest, cone.earliest)
        return cls(nodes, arrays, earliest)

    def is_too_large(self, most_nodes: int) -> bool:
        return len(self.nodes) > most_nodes or len(self.arrays) > _MOST_ARRAYS

    def fits_in(self, group: Group, most_nodes: int) -> bool:
        nodes, arrays = group.nodes.keys() | self.nodes, len(group.loads) + len(self.arrays - group.known.keys())
        return self.earliest <= group.position and len(nodes) <= most_nodes and arrays <= _MOST_ARRAYS
