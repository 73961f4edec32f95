"""The ops: for each, its attributes and the rule for its shapes and types."""

from hipgraph.ops.matmul import Matmul
from hipgraph.ops.node import Node, Op
from hipgraph.ops.pointwise import Pointwise
from hipgraph.ops.pointwise_modes import PointwiseMode
from hipgraph.ops.views import Permute, Reshape, View

OPS: tuple[type[Op], ...] = (Matmul, Pointwise, Reshape, Permute)

__all__ = ["OPS", "Matmul", "Node", "Op", "Permute", "Pointwise", "PointwiseMode", "Reshape", "View"]
