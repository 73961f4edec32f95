"""The bounds of attention's gradients."""

from collections.abc import Mapping

from hipgraph.agreement import Bounds
from hipgraph.ops import Node


def attention_backward_bounds(node: Node, inputs: Mapping[str, Bounds], *, tf32: bool) -> dict[str, Bounds]:
    raise NotImplementedError
