"""One node on whole arrays. A new op gets its definition here, and with it runs on both host backends."""

from collections.abc import Sequence

import numpy as np

from hipgraph.data_types import DataType
from hipgraph.ops import Matmul, Node, Permute, Pointwise, PointwiseMode, Reshape
from hipgraph_numpy.conversion import Array, convert
from hipgraph_numpy.matmul import matmul
from hipgraph_numpy.pointwise import formula


def evaluate(node: Node, operands: Sequence[Array], arithmetic: DataType, out: Array | None = None) -> Array:
    """The node's result, in its declared dims and type. It may be a view of an operand, or `out` if one is offered."""
    match node.op:
        case Reshape(dims=dims):
            return operands[0].reshape(dims)
        case Permute(axes=axes):
            return operands[0].transpose(axes)
        case Matmul():
            is_final = node.result.data_type is arithmetic
            result = matmul(operands[0], operands[1], arithmetic, out if is_final else None)
        case Pointwise(mode=PointwiseMode.GEN_INDEX):
            result = convert(indices(node), arithmetic)
        case Pointwise() as op:
            data = [convert(operand, arithmetic) for operand in op.data_operands(operands)]
            result = formula(op, arithmetic)(*data, *operands[len(data) :])
    result = convert(result, node.result.data_type)
    return result if result.shape == node.result.dims else np.broadcast_to(result, node.result.dims)


def indices(node: Node) -> Array:
    """What a GEN_INDEX node counts, shaped to broadcast to its result."""
    assert isinstance(node.op, Pointwise) and node.op.axis is not None
    return np.indices(node.result.dims, np.int64, sparse=True)[node.op.axis]


def reference_arithmetic(node: Node) -> DataType:
    return DataType.DOUBLE if node.arithmetic_type.is_floating else node.arithmetic_type
