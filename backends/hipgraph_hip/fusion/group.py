"""The group: what one kernel computes at each point of its space, and what it loads and stores."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TypeAlias

from hipgraph.data_types import DataType
from hipgraph.ops import Node
from hipgraph.tensor import Tensor
from hipgraph_hip.fusion.axes import Axes, AxisStrides, Index, axis_strides, leaves, same_index
from hipgraph_hip.memory import Array, Buffer


@dataclass(frozen=True, eq=False)
class Access:
    """An array, lined up with the group's space."""

    array: Array
    index: Index

    @property
    def data_type(self) -> DataType:
        return self.array.data_type

    @property
    def strides(self) -> AxisStrides:
        return axis_strides(self.index, self.array.strides)


@dataclass(frozen=True, eq=False)
class Load(Access):
    pass


@dataclass(frozen=True, eq=False)
class Store(Access):
    value: Value


@dataclass(frozen=True, eq=False)
class Scalar:
    """A constant or a runtime scalar. Both are kernel arguments, so a new value never compiles."""

    tensor: Tensor

    @property
    def data_type(self) -> DataType:
        return self.tensor.data_type


@dataclass(frozen=True, eq=False)
class Coordinate:
    """How far the point is along one dim."""

    axes: Axes
    data_type = DataType.INT64

    @property
    def strides(self) -> AxisStrides:
        return axis_strides((self.axes,), (1,))


@dataclass(frozen=True, eq=False)
class Apply:
    """A pointwise node."""

    node: Node
    operands: tuple[Value, ...]

    @property
    def data_type(self) -> DataType:
        return self.node.result.data_type


@dataclass(eq=False)
class Product:
    """A matmul's result. Its operands' indices also use the `depth` axes, which are not part of the space."""

    node: Node
    a: Access
    b: Access
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes

    @property
    def data_type(self) -> DataType:
        return self.node.result.data_type


Value: TypeAlias = Load | Scalar | Coordinate | Apply | Product


@dataclass(eq=False)
class Group:
    position: int
    """Groups run in this order."""
    frame: tuple[Tensor, Index]
    """A tensor that covers the whole space."""
    axes: Axes
    """The space, in the order that its workspace arrays should have in memory."""
    product: Product | None = None
    values: list[Value] = field(default_factory=list)
    """Each after its operands."""
    stores: list[Store] = field(default_factory=list)
    nodes: dict[Node, None] = field(default_factory=dict)  # an ordered set
    known: dict[Tensor, list[tuple[Index, Value]]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """Why it is not larger or faster, for `explain`."""

    def find(self, tensor: Tensor, index: Index) -> Value | None:
        return next((value for other, value in self.known.get(tensor, ()) if same_index(other, index)), None)

    def remember(self, tensor: Tensor, index: Index, value: Value) -> None:
        self.known.setdefault(tensor, []).append((index, value))

    @property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @property
    def operands(self) -> list[Access]:
        return [self.product.a, self.product.b] if self.product else []

    @property
    def accesses(self) -> list[Access]:
        return [*self.operands, *self.loads, *self.stores]

    @property
    def strided(self) -> list[Access | Coordinate]:
        """All in its expression that has strides along the space."""
        return [*(value for value in self.values if isinstance(value, Load | Coordinate)), *self.stores]

    @property
    def main_store(self) -> Store:
        """The store that moves the most bytes, whose layout the kernel follows."""
        return max(self.stores, key=lambda store: (len(store.strides), store.data_type.size))

    def can_overwrite(self, source: Buffer, store: Store) -> bool:
        """Whether each element of `source` is read only by the thread that writes it through `store`."""
        if any(operand.array.buffer is source for operand in self.operands):
            return False
        readers = [load for load in self.loads if load.array.buffer is source]
        covers_space = len(store.strides) == len(leaves(self.axes))
        return all(covers_space and load.strides == store.strides for load in readers)
