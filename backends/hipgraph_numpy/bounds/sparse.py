"""The bounds of a sparse matmul."""

from collections.abc import Mapping

from hipgraph.agreement import Bounds
from hipgraph.ops import Node


def sparse_matmul_bounds(node: Node, inputs: Mapping[str, Bounds], *, tf32: bool) -> Bounds:
    raise NotImplementedError
