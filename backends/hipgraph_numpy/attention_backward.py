"""The gradients of attention."""

from collections.abc import Mapping

from hipgraph.data_types import DataType
from hipgraph.ops import Node
from hipgraph_numpy.conversion import Array


def attend_backward(node: Node, inputs: Mapping[str, Array], arithmetic: DataType) -> dict[str, Array]:
    raise NotImplementedError
