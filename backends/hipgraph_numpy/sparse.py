"""The 2:4 sparse matmul."""

from collections.abc import Mapping

from hipgraph.data_types import DataType
from hipgraph.ops import Node
from hipgraph_numpy.conversion import Array


def sparse_matmul(node: Node, inputs: Mapping[str, Array], arithmetic: DataType) -> Array:
    raise NotImplementedError
