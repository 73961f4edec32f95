"""The bounds of block scaling."""

from collections.abc import Mapping

from hipgraph.agreement import Bounds
from hipgraph.ops import Node


def block_scale_bounds(node: Node, inputs: Mapping[str, Bounds]) -> dict[str, Bounds]:
    raise NotImplementedError
