"""Views: the same elements under other dims. hipDNN has no such nodes, so they are saved as custom ops."""

import math
from abc import abstractmethod
from dataclasses import dataclass

from hipgraph import layout
from hipgraph.errors import GraphError
from hipgraph.layout import Dims, Strides
from hipgraph.ops.node import Node, Op, check_result_dims
from hipgraph.tensor import Tensor


@dataclass(frozen=True)
class View(Op):
    input_ports = ("x",)
    output_ports = ("y",)

    def check(self, node: Node) -> None:
        (x,) = node.operands
        check_result_dims(node, self.result_dims(x))
        if node.result.data_type is not x.data_type:
            raise GraphError(f"a view keeps its type, but {x!r} becomes {node.result!r}")

    @abstractmethod
    def result_dims(self, x: Tensor) -> Dims: ...

    @abstractmethod
    def result_strides(self, dims: Dims, strides: Strides) -> Strides | None:
        """The strides that show this view of an array with no copy, if there are any."""


@dataclass(frozen=True)
class Reshape(View):
    """The elements in logical row-major order, cut into `dims`."""

    kind = "reshape"
    table = "ReshapePayload"

    dims: Dims

    def result_dims(self, x: Tensor) -> Dims:
        if min(self.dims, default=0) < 1 or math.prod(self.dims) != x.element_count:
            raise GraphError(f"the {x.element_count} elements of {x!r} cannot take dims {list(self.dims)}")
        return self.dims

    def result_strides(self, dims: Dims, strides: Strides) -> Strides | None:
        return layout.reshaped(dims, strides, self.dims)


@dataclass(frozen=True)
class Permute(View):
    """Axis i of the result is axis `axes[i]` of the input."""

    kind = "permute"
    table = "PermutePayload"

    axes: tuple[int, ...]

    def result_dims(self, x: Tensor) -> Dims:
        if sorted(self.axes) != list(range(len(x.dims))):
            raise GraphError(f"axes {list(self.axes)} must name each axis of {x!r} once")
        return tuple(x.dims[axis] for axis in self.axes)

    def result_strides(self, dims: Dims, strides: Strides) -> Strides:
        return tuple(strides[axis] for axis in self.axes)
