"""Deciding what each kernel computes.

A matmul starts a group, and a pointwise node or view that uses its result joins that group as part of the
epilogue. Any other node waits. It is computed wherever it is used, in several kernels if need be, and gets a
kernel of its own only when it has to be in memory: as an output, or as a matmul's operand.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from hipgraph import layout
from hipgraph.layout import Strides
from hipgraph.ops import Matmul, Node, Permute, Pointwise, PointwiseMode, View
from hipgraph.tensor import Tensor
from hipgraph_hip.fusion.axes import Index, flatten, new_axes, project, recut
from hipgraph_hip.fusion.epilogue import Refusal, index_in_epilogue, start_product
from hipgraph_hip.fusion.group import Apply, Coordinate, Group, Load, Scalar, Store, Value
from hipgraph_hip.lower import copy_of, reads
from hipgraph_hip.memory import VECTOR_BYTES, WORKSPACE_SLOT, Array, Buffer, round_up

# These bound a kernel's compile time, and the size of its arguments.
_MOST_NODES = 200
_MOST_ARRAYS = 48
_MOST_VALUES = 4 * _MOST_NODES


@dataclass(frozen=True)
class FusionRules:
    fuses: bool
    needs_packing: Callable[[Node, Array], bool]
    """Whether to copy this operand of a matmul into an aligned layout first."""


def fuse(nodes: Sequence[Node], arrays: Mapping[Tensor, Array], rules: FusionRules) -> list[Group]:
    """The groups in running order. `arrays` has the caller's inputs and outputs."""
    copied_views: set[Node] = set()
    while True:
        try:
            return _Fuser(arrays, rules, copied_views).run(nodes)
        except _ViewNeedsCopyError as error:
            copied_views.add(error.view)


class _ViewNeedsCopyError(Exception):
    """A kernel cannot see through this view. That shows only late, and rarely, so fusion starts again."""

    def __init__(self, view: Node) -> None:
        self.view = view


class _Cone(NamedTuple):
    """What it takes to compute a tensor."""

    nodes: frozenset[Node]
    arrays: frozenset[Tensor]
    earliest: int
    """The first group that can."""

    @property
    def is_too_large(self) -> bool:
        return len(self.nodes) > _MOST_NODES or len(self.arrays) > _MOST_ARRAYS


class _Fuser:
    def __init__(self, arrays: Mapping[Tensor, Array], rules: FusionRules, copied_views: set[Node]) -> None:
        self.arrays, self.rules, self.copied_views = arrays, rules, copied_views
        self.groups: list[Group] = []
        self.producers: dict[Tensor, Node] = {}
        self.cones: dict[Tensor, _Cone] = {}
        self.in_memory: dict[Tensor, tuple[Array, int]] = {}
        """Each with the first group that can load it."""
        self.epilogues: dict[Tensor, Group] = {}
        """The tensors that depend on a product, so that only its group can compute them."""
        self.last_seen: dict[Tensor, Group] = {}
        self.refusals: dict[Node, str] = {}

    def run(self, nodes: Sequence[Node]) -> list[Group]:
        results = [node.result for node in nodes]
        for tensor in self.arrays.keys() - set(results):
            self.in_memory[tensor] = (self.arrays[tensor], 0)
        for node in nodes:
            self._add(node)
        # Largest first, so that smaller outputs find a kernel to share.
        for output in sorted((t for t in results if t in self.arrays), key=lambda t: -t.element_count):
            self._materialize(output)
        for group in self.groups:
            group.notes += [self.refusals[node] for node in group.nodes if node in self.refusals]
        return self.groups

    def _add(self, node: Node) -> None:
        self.producers[node.result] = node
        if isinstance(node.op, Matmul):
            self._add_matmul(node)
        elif node in self.copied_views:
            self._add_copied_view(node)
        else:
            self._join_or_postpone(node)
        if not self.rules.fuses or (node.result in self.epilogues and node.result in self.arrays):
            self._materialize(node.result)

    def _add_matmul(self, node: Node) -> None:
        a, b = (self._matrix_operand(node, operand) for operand in node.operands)
        group = start_product(node, a, b, position=len(self.groups))
        self.groups.append(group)
        self._enter_epilogue(group, node.result)

    def _matrix_operand(self, node: Node, operand: Tensor) -> Array:
        array = self._materialize(operand, padded=True)
        if not self.rules.needs_packing(node, array):
            return array
        # The copy runs along the same axis as the operand, so that it transposes nothing.
        rank = len(array.dims)
        order = [*range(rank - 2), *sorted((rank - 2, rank - 1), key=lambda axis: -abs(array.strides[axis]))]
        return self._copy(operand, _padded(operand, order), f"the copy engine cannot read an operand of {node.label}")[
            1
        ]

    def _add_copied_view(self, node: Node) -> None:
        (source,) = node.operands
        copy, _ = self._copy(source, layout.row_major(source.dims), f"no strides can express a {node.label}")
        self._start_cones_at(copy, self.in_memory[copy][1])
        self.producers[node.result] = view = replace(node, inputs={"x": copy})
        self._postpone(view)

    def _copy(self, source: Tensor, strides: Strides, reason: str) -> tuple[Tensor, Array]:
        node = copy_of(source)
        self.producers[node.result] = node
        self._join_or_postpone(node)
        array = self._write(node.result, lambda order: strides)
        self.groups[self.in_memory[node.result][1] - 1].notes.append(f"it makes a copy, because {reason}")
        return node.result, array

    def _join_or_postpone(self, node: Node) -> None:
        if not (self.rules.fuses and self._join_epilogue(node)):
            self._postpone(node)

    def _cone_of(self, tensor: Tensor) -> _Cone:
        return self.cones.get(tensor) or _Cone(frozenset(), frozenset(() if tensor.is_scalar else {tensor}), 0)

    def _cone(self, node: Node, operands: Sequence[Tensor]) -> _Cone:
        cones = [self._cone_of(operand) for operand in operands]
        return _Cone(
            frozenset({node}).union(*(cone.nodes for cone in cones)),
            frozenset[Tensor]().union(*(cone.arrays for cone in cones)),
            max((cone.earliest for cone in cones), default=0),
        )

    def _postpone(self, node: Node) -> None:
        if self._cone(node, reads(node)).is_too_large:
            self.refusals[node] = "it starts from memory, because one kernel for all would be too large"
            for operand in reads(node):
                if not operand.is_scalar:
                    self._materialize(operand)
        self.cones[node.result] = self._cone(node, reads(node))
        source = node.operands[0]
        if node.result not in self.arrays and source in self.in_memory and (view := self._view_of(node)):
            self.in_memory[node.result] = (view, self.in_memory[source][1])
            self.cones[node.result] = self._cone_of(source)._replace(arrays=frozenset({node.result}))

    def _join_epilogue(self, node: Node) -> bool:
        hosts = [self.epilogues[operand] for operand in reads(node) if operand in self.epilogues]
        if not hosts:
            return False
        group = max(hosts, key=lambda host: host.position)
        members = [operand for operand in reads(node) if self.epilogues.get(operand) is group]
        others = self._cone(node, [operand for operand in reads(node) if operand not in members])
        if others.earliest > group.position:
            index: Index | Refusal = Refusal("another of its inputs is not ready by then")
        elif not _has_room(group, others):
            index = Refusal("the kernel would be too large")
        else:
            index = index_in_epilogue(group, node, members)
        if isinstance(index, Refusal):
            self.refusals[node] = f"{node.label} is not fused into the matmul before it, because {index.reason}"
            return False
        self._compute(group, node.result, index)
        self._enter_epilogue(group, node.result)
        return True

    def _enter_epilogue(self, group: Group, tensor: Tensor) -> None:
        self.epilogues[tensor] = self.last_seen[tensor] = group
        self._start_cones_at(tensor, group.position + 1)

    def _compute(self, group: Group, tensor: Tensor, index: Index) -> Value:
        """The value of `tensor` at `index`, adding to the group whatever that takes."""
        if value := group.find(tensor, index):
            return value
        if tensor.is_scalar:
            value = Scalar(tensor)
        elif array := self._loadable(tensor, group.position):
            value = Load(array, index)
        else:
            node = self.producers[tensor]
            value = (
                self._through_view(group, node, index) if isinstance(node.op, View) else self._apply(group, node, index)
            )
            group.nodes[node] = None
        if value not in group.values:
            group.values.append(value)
        group.remember(tensor, index, value)
        self.last_seen[tensor] = group
        return value

    def _apply(self, group: Group, node: Node, index: Index) -> Value:
        assert isinstance(node.op, Pointwise)
        operands: list[Value] = []
        if node.op.mode is PointwiseMode.GEN_INDEX:
            operands.append(Coordinate(index[node.op.axis or 0]))
            group.values += operands
        for operand in reads(node):
            operands.append(self._compute(group, operand, project(index, operand.dims)))
        return Apply(node, tuple(operands))

    def _through_view(self, group: Group, node: Node, index: Index) -> Value:
        (source,) = node.operands
        if isinstance(node.op, Permute):
            source_index: Index | None = tuple(axes for _, axes in sorted(zip(node.op.axes, index, strict=True)))
        else:
            source_index = recut(index, source.dims)
        # Views that cross again and again can ask for one tensor at ever more indices.
        if source_index is None or (len(group.values) > _MOST_VALUES and node not in self.copied_views):
            raise _ViewNeedsCopyError(node)
        return self._compute(group, source, source_index)

    def _loadable(self, tensor: Tensor, position: int) -> Array | None:
        """Where the group at `position` can load `tensor` from, if that takes no new kernel."""
        if tensor in self.in_memory:
            array, ready = self.in_memory[tensor]
            return array if ready <= position else None
        node = self.producers.get(tensor)
        is_earlier_result = tensor in self.epilogues and self.epilogues[tensor].position < position
        if node and isinstance(node.op, View):
            (source,) = node.operands
            # An epilogue stores a reshape as it is, in whatever layout suits it, unless its source is there anyway.
            stores_itself = is_earlier_result and source not in self.in_memory and not isinstance(node.op, Permute)
            if not stores_itself and (base := self._loadable(source, position)) and (view := _viewed(node, base)):
                return view
        return self._write(tensor, lambda order: layout.dense(tensor.dims, order)) if is_earlier_result else None

    def _view_of(self, node: Node) -> Array | None:
        return _viewed(node, self.in_memory[node.operands[0]][0]) if isinstance(node.op, View) else None

    def _materialize(self, tensor: Tensor, *, padded: bool = False) -> Array:
        """Puts `tensor` in memory. A `padded` one has aligned rows."""
        if tensor in self.in_memory:
            return self.in_memory[tensor][0]
        node = self.producers[tensor]
        if tensor not in self.arrays and isinstance(node.op, View) and not node.operands[0].is_scalar:
            (source,) = node.operands
            if isinstance(node.op, Permute):
                self._materialize(source, padded=padded)
            if source in self.in_memory and (view := self._view_of(node)):
                self.in_memory[tensor] = (view, self.in_memory[source][1])
                self._start_cones_at(tensor, self._cone_of(source).earliest)
                return view
        return self._write(tensor, lambda order: _padded(tensor, order) if padded else layout.dense(tensor.dims, order))

    def _write(self, tensor: Tensor, strides_in: Callable[[Sequence[int]], Strides]) -> Array:
        """Has a group store `tensor`. `strides_in` lays out an intermediate, given the group's order of its dims."""
        group, index = self._host(tensor)
        value = self._compute(group, tensor, index)
        array = self.arrays.get(tensor) or _scratch(tensor, strides_in(_order_in(group, index)))
        group.stores.append(Store(array, index, value))
        self.in_memory[tensor] = (array, group.position + 1)
        if tensor not in self.epilogues:
            # The group that stores it can still compute it, so that a pointwise subgraph stays one kernel.
            self._start_cones_at(tensor, group.position)
        return array

    def _start_cones_at(self, tensor: Tensor, earliest: int) -> None:
        self.cones[tensor] = _Cone(frozenset(), frozenset({tensor}), earliest)

    def _host(self, tensor: Tensor) -> tuple[Group, Index]:
        """The group that will store `tensor`: one that has it, one that reads the same arrays, or a new one."""
        group = self.epilogues.get(tensor) or self.last_seen.get(tensor)
        if group and (self.rules.fuses or tensor in self.epilogues):
            return group, group.known[tensor][0][0]
        cone = self.cones[tensor]
        neighbours = {self.last_seen[array] for array in cone.arrays if array in self.last_seen and self.rules.fuses}
        for group in sorted(neighbours, key=lambda neighbour: neighbour.position):
            frame, index = group.frame
            fits = layout.broadcast([frame.dims, tensor.dims]) == frame.dims
            if fits and not group.product and group.position >= cone.earliest and _has_room(group, cone):
                return group, project(index, tensor.dims)
        index = tuple(new_axes(dim) for dim in tensor.dims)
        order = sorted(range(len(index)), key=lambda dim: -layout.dense_like(tensor.dims, tensor.strides)[dim])
        self.groups.append(Group(len(self.groups), (tensor, index), flatten(index[dim] for dim in order)))
        return self.groups[-1], index


def _has_room(group: Group, cone: _Cone) -> bool:
    nodes, arrays = group.nodes.keys() | cone.nodes, len(group.loads) + len(cone.arrays - group.known.keys())
    return len(nodes) <= _MOST_NODES and arrays <= _MOST_ARRAYS


def _viewed(node: Node, source: Array) -> Array | None:
    assert isinstance(node.op, View)
    strides = node.op.result_strides(source.dims, source.strides)
    return None if strides is None else replace(source, dims=node.result.dims, strides=strides)


def _order_in(group: Group, index: Index) -> list[int]:
    """The dims of a tensor, from the one that changes most slowly in the group's space."""
    space = flatten([group.axes])
    return sorted(range(len(index)), key=lambda dim: max(map(space.index, flatten([index[dim]])), default=-1))


def _padded(tensor: Tensor, order: Sequence[int]) -> Strides:
    dims = list(tensor.dims)
    run = VECTOR_BYTES // tensor.data_type.size
    if dims[order[-1]] > run and math.prod(dims) > dims[order[-1]]:
        dims[order[-1]] = round_up(dims[order[-1]], run)
    return layout.dense(tuple(dims), order)


def _scratch(tensor: Tensor, strides: Strides) -> Array:
    size = layout.span(tensor.dims, strides) * tensor.data_type.size
    return Array(Buffer(WORKSPACE_SLOT, size), tensor.data_type, tensor.dims, strides)
