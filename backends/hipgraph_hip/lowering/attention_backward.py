"""Lowering the gradients of attention."""

from hipgraph.ops import Node
from hipgraph.tensor import Tensor
from hipgraph_hip.lowering.expansion import Expansion


def attention_backward(g: Expansion, node: Node) -> dict[str, Tensor]:
    raise NotImplementedError
