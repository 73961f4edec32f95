"""A matmul's space, and where the nodes after it lie in that space."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hipgraph.ops import Node, Permute, Reshape
from hipgraph.tensor import Tensor
from hipgraph_hip.fusion.axes import Axes, Index, flatten, leaves, new_axes, project, recut, same_index
from hipgraph_hip.fusion.group import Access, Group, Product
from hipgraph_hip.memory import Array, round_up

# An epilogue that broadcasts the product to a larger result repeats the matmul for each copy. That beats a
# second kernel while the multiplies hide behind the result's own stores, or while they are few in all.
_HIDDEN_MULTIPLIES_PER_ELEMENT = 512
_FEW_MULTIPLIES = 1 << 32
_LEAST_TILE = 64


@dataclass(frozen=True)
class Refusal:
    reason: str


def start_product(node: Node, a: Array, b: Array, position: int) -> Group:
    *batch_dims, m, n = node.result.dims
    # Where one operand's entries repeat in runs, the dim is an axis for the entry and one for the repeat.
    entries = [new_axes(min(sizes)) for sizes in zip(a.dims[:-2], b.dims[:-2], strict=True)]
    batch = [
        entry + new_axes(dim // math.prod(axis.extent for axis in entry))
        for entry, dim in zip(entries, batch_dims, strict=True)
    ]
    rows, columns, depth = new_axes(m), new_axes(n), new_axes(a.dims[-1])

    def access(array: Array, *matrix: Axes) -> Access:
        choices = zip(array.dims, batch_dims, batch, entries, strict=False)
        return Access(array, (*(whole if own == dim else entry for own, dim, whole, entry in choices), *matrix))

    product = Product(node, access(a, rows, depth), access(b, depth, columns), flatten(batch), rows, columns, depth)
    index = (*batch, rows, columns)
    group = Group(position, (node.result, index), flatten(index), product, values=[product], nodes={node: None})
    group.remember(node.result, index, product)
    return group


def index_in_epilogue(group: Group, node: Node, members: Sequence[Tensor]) -> Index | Refusal:
    """The index of `node`'s result in the group, whose epilogue already has the operands `members`."""
    indices = [group.known[member][0][0] for member in members]
    dims = node.result.dims
    if isinstance(node.op, Permute):
        return tuple(indices[0][axis] for axis in node.op.axes)
    if isinstance(node.op, Reshape):
        return recut(indices[0], dims) or Refusal("its dims cut across the product's")

    aligned = [((),) * (len(dims) - len(index)) + index for index in indices]
    index = tuple(max(choices, key=len) for choices in zip(*aligned, strict=True))
    frame, frame_index = group.frame
    is_stretched = any(dim > 1 and not axes for dim, axes in zip(dims, index, strict=True))
    if is_stretched and dims == frame.dims:
        index, is_stretched = frame_index, False
    agrees = all(same_index(project(index, member.dims), own) for member, own in zip(members, indices, strict=True))
    used = flatten(index)
    if not agrees or len(set(used)) < len(used):
        return Refusal("it needs the product in two different orders")
    return _grow(group, node.result, index) if is_stretched else index


def _grow(group: Group, result: Tensor, index: Index) -> Index | Refusal:
    """Adds batch axes for the dims of `result` that `index` lacks."""
    product = group.product
    assert product
    if len(flatten(index)) < len(leaves(group.axes)):
        return Refusal("it broadcasts the product in a second way")
    *batch, m, n = product.node.result.dims
    padded_elements = math.prod(batch) * round_up(m, _LEAST_TILE) * round_up(n, _LEAST_TILE)
    repeats = result.element_count // product.node.result.element_count
    multiplies = repeats * padded_elements * product.a.array.dims[-1]
    if multiplies > max(_FEW_MULTIPLIES, _HIDDEN_MULTIPLIES_PER_ELEMENT * result.element_count):
        return Refusal(f"repeating the matmul for {repeats} broadcast copies would be slower")
    grown = tuple(axes or new_axes(dim) for axes, dim in zip(index, result.dims, strict=True))
    added = flatten(new for new, old in zip(grown, index, strict=True) if not old)
    product.batch = added + product.batch
    group.axes, group.frame = added + group.axes, (result, grown)
    return grown
