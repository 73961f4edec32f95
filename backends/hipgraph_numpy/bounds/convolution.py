"""The bounds of a convolution: those of the matmul of its filters and its patches."""

import numpy as np

from hipgraph import layout
from hipgraph.agreement import Bounds
from hipgraph.data_types import DataType
from hipgraph.layout import Dims
from hipgraph.ops import Matmul, Node
from hipgraph.tensor import Tensor
from hipgraph_numpy.bounds.matmul import matmul_bounds
from hipgraph_numpy.convolution import Geometry


def convolution_bounds(node: Node, x: Bounds, w: Bounds, *, tf32: bool) -> Bounds:
    geometry, y = Geometry(node), node.result
    windows, filters = x.rearranged(geometry.windows), w.rearranged(geometry.filters)
    low, high, may_be_nan = (np.empty(y.dims, dtype) for dtype in (y.data_type.numpy, y.data_type.numpy, np.bool_))
    is_exact = True
    for piece in geometry.pieces():
        patches = windows.rearranged(lambda array, piece=piece: geometry.patches(array, piece))  # type: ignore[misc]
        part = matmul_bounds(_as_matmul(node, filters.low.shape, patches.low.shape), filters, patches, tf32=tf32)
        for whole, values in ((low, part.low), (high, part.high), (may_be_nan, part.may_be_nan)):
            whole[piece] = values.reshape(whole[piece].shape)
        is_exact &= part.is_exact
    return Bounds.exactly(low) if is_exact else Bounds(low, high, may_be_nan)


def _as_matmul(node: Node, filter_dims: Dims, patch_dims: Dims) -> Node:
    a, b = _matrix(node.inputs["w"].data_type, filter_dims), _matrix(node.inputs["x"].data_type, patch_dims)
    c = _matrix(node.result.data_type, Matmul.result_dims(a, b))
    return Node(Matmul(), {"a": a, "b": b}, {"c": c}, node.compute_data_type)


def _matrix(data_type: DataType, dims: Dims) -> Tensor:
    return Tensor(0, "", data_type, dims, layout.row_major(dims))
