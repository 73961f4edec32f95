"""Block scaling as pointwise work and a reduction."""

from hipgraph.ops import Node
from hipgraph.tensor import Tensor
from hipgraph_hip.lowering.expansion import Expansion


def quantize(g: Expansion, node: Node) -> dict[str, Tensor]:
    raise NotImplementedError


def dequantize(g: Expansion, node: Node) -> dict[str, Tensor]:
    raise NotImplementedError
