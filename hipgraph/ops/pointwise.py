"""Element-by-element operations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hipgraph import layout
from hipgraph.data_types import DataType, fits_integer
from hipgraph.errors import GraphError
from hipgraph.layout import Dims
from hipgraph.ops.node import Node, Op, arithmetic_type
from hipgraph.ops.pointwise_modes import PointwiseMode
from hipgraph.tensor import Tensor

_T = TypeVar("_T")


@dataclass(frozen=True)
class Pointwise(Op):
    """One mode with its parameters. The inputs broadcast as in NumPy."""

    kind = "pointwise"
    table = "PointwiseAttributes"
    input_ports = ("in_0", "in_1", "in_2")
    output_ports = ("out_0",)

    mode: PointwiseMode = field(metadata={"stored_as": "operation"})
    relu_lower_clip: float | None = None
    relu_upper_clip: float | None = None
    relu_lower_clip_slope: float | None = None
    swish_beta: float | None = None
    elu_alpha: float | None = None
    softplus_beta: float | None = None
    axis: int | None = field(default=None, metadata={"stored_as": "axis_tensor_uid"})

    @property
    def title(self) -> str:
        return str(self.mode)

    @property
    def parameters(self) -> dict[str, object]:
        return {name: value for name, value in super().parameters.items() if name != "mode"}

    @property
    def arguments(self) -> tuple[float, ...]:
        """The mode's float parameters in the order of `mode.defaults`, with the defaults filled in."""
        given = {name: getattr(self, name) for name in self.mode.defaults}
        return tuple(self.mode.defaults[name] if value is None else value for name, value in given.items())

    @property
    def has_integer_form(self) -> bool:
        whole = all(math.isinf(value) or fits_integer(value, DataType.INT32) for value in self.arguments)
        return self.mode.has_integer_form and whole

    def data_operands(self, operands: Sequence[_T]) -> Sequence[_T]:
        """The operands whose values enter the arithmetic: neither a mask nor one that only gives dims."""
        return () if self.mode is PointwiseMode.GEN_INDEX else operands[:2]

    def arithmetic_type(self, node: Node) -> DataType:
        types = [operand.data_type for operand in self.data_operands(node.operands)]
        return arithmetic_type(node, types, has_integer_form=self.has_integer_form)

    def check(self, node: Node) -> None:
        self.check_arity(len(node.inputs))
        if set(node.inputs) != set(self.input_ports[: self.mode.arity]):
            raise GraphError(f"its inputs must start at in_0 with no gap, got {', '.join(node.inputs)}")
        dims = node.result.dims
        if layout.broadcast([self.result_dims(node.operands), dims]) != dims:
            raise GraphError(f"{_listed(node.operands)} cannot broadcast to the result {node.result!r}")
        self._check_parameters(len(dims))
        if node.compute_data_type.is_integer and node.arithmetic_type.is_floating:
            raise GraphError(
                f"on {_listed(node.operands)} it needs a floating compute type, got {node.compute_data_type}"
            )

    def check_arity(self, count: int) -> None:
        if count != self.mode.arity:
            raise GraphError(f"it takes {self.mode.arity} input{'s' * (self.mode.arity > 1)}, got {count}")

    def _check_parameters(self, rank: int) -> None:
        if self.mode is PointwiseMode.GEN_INDEX and (self.axis is None or not 0 <= self.axis < rank):
            raise GraphError(f"it needs an axis of its rank-{rank} result, got axis={self.axis}")
        for name, value in zip(self.mode.defaults, self.arguments, strict=True):
            if math.isnan(value) or (math.isinf(value) and not name.endswith("_clip")):
                raise GraphError(f"{name} cannot be {value}")
            if name == "softplus_beta" and value == 0:
                raise GraphError("softplus_beta cannot be 0, because the result is divided by it")

    @staticmethod
    def result_dims(operands: Sequence[Tensor]) -> Dims:
        dims = layout.broadcast([(1,), *(operand.dims for operand in operands)])
        if dims is None:
            raise GraphError(f"{_listed(operands)} do not broadcast: from the right, dims must match or be 1")
        return dims


def _listed(tensors: Sequence[Tensor]) -> str:
    return " and ".join(map(repr, tensors))
