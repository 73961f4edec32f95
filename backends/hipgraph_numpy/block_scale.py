"""Block scaling."""

from collections.abc import Mapping

from hipgraph.data_types import DataType
from hipgraph.ops import Node
from hipgraph_numpy.conversion import Array


def block_scale(node: Node, inputs: Mapping[str, Array], arithmetic: DataType) -> dict[str, Array]:
    raise NotImplementedError
