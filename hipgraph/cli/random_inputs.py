"""Seeded inputs that suit what the graph does with them, so that its results are finite and worth checking."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipgraph.arrays.numpy_arrays import empty
from hipgraph.data_types import DataType
from hipgraph.graph import Graph
from hipgraph.ops import (
    Concat,
    Convolution,
    Cumsum,
    Gather,
    Matmul,
    Node,
    Norm,
    Pointwise,
    Pow,
    Reduction,
    ReductionMode,
    Scatter,
    Sdpa,
    View,
)
from hipgraph.ops import PointwiseMode as Mode
from hipgraph.tensor import Tensor


class _Role(NamedTuple):
    """How values are drawn. Of the roles that its consumers give a tensor, the greatest applies."""

    priority: int
    floats: tuple[float, float] | None
    """The range of a floating type, or None for whole numbers."""
    integers: tuple[int, int] = (-4, 4)
    step: int = 0
    """If set, nothing is drawn: the values count up from 0 by this much."""


_ANY = _Role(0, (-1.0, 1.0))
_MASK = _Role(2, None, (0, 1))
_POSITIVE = _Role(3, (0.5, 1.5), (1, 4))


def _weight(term_count: int) -> _Role:
    """Keeps a sum of products as large as its other factors, so that a deep graph does not overflow."""
    bound = math.sqrt(3 / term_count)
    return _Role(1, (-bound, bound))


def _factor(count: int) -> _Role:
    """Keeps a product of `count` factors near 1."""
    spread = 0.5 / math.sqrt(count)
    return _Role(4, (1 - spread, 1 + spread), (1, 2))


_NORM_ROLES = {
    **dict.fromkeys(("scale", "variance", "inv_variance", "prev_running_variance"), _POSITIVE),
    "epsilon": _Role(4, (1e-5, 1e-3), (1, 1)),
    "momentum": _Role(4, (0.05, 0.2), (0, 1)),
}
_OPERAND_ROLES = {
    **dict.fromkeys((Mode.LOG, Mode.SQRT, Mode.RSQRT, Mode.RECIPROCAL), (_POSITIVE,)),
    **dict.fromkeys((Mode.LOGICAL_AND, Mode.LOGICAL_OR, Mode.LOGICAL_NOT), (_MASK, _MASK)),
    Mode.DIV: (_ANY, _POSITIVE),
    Mode.BINARY_SELECT: (_ANY, _ANY, _MASK),
}
_POSITIVE_IF_OPERANDS_ARE = {
    *(Mode.ADD, Mode.ADD_SQUARE, Mode.MUL, Mode.DIV, Mode.MAX_OP, Mode.MIN_OP, Mode.BINARY_SELECT, Mode.CEIL),
    *(Mode.RELU_FWD, Mode.ELU_FWD, Mode.GELU_FWD, Mode.GELU_APPROX_TANH_FWD, Mode.SWISH_FWD),
    *(Mode.TANH_FWD, Mode.ERF, Mode.SIN),
}


def random_inputs(graph: Graph, wanted: Sequence[Tensor], seed: int) -> dict[Tensor, NDArray[Any]]:
    """Arrays with the declared strides. Each is the same whichever others are wanted."""
    roles = {tensor: _POSITIVE for tensor in graph.inputs if tensor.is_runtime_scalar}
    for node in reversed(graph.nodes):
        for operand, role in _operand_roles(node, roles.get(node.result, _ANY)):
            roles[operand] = max(roles.get(operand, _ANY), role)
    position = {tensor: index for index, tensor in enumerate(graph.inputs)}
    return {t: _draw(t, roles.get(t, _ANY), np.random.default_rng([seed, position[t]])) for t in wanted}


def _operand_roles(node: Node, result_role: _Role) -> Iterator[tuple[Tensor, _Role]]:
    match node.op:
        case View() | Pointwise(mode=Mode.IDENTITY):
            yield node.operands[0], result_role
        case Matmul() if result_role is _POSITIVE:
            yield from ((operand, _POSITIVE) for operand in node.operands)
        case Matmul():
            yield node.inputs["b"], _weight(node.inputs["b"].dims[-2])
        case Convolution():
            yield node.inputs["w"], _weight(math.prod(node.inputs["w"].dims[1:]))
        case Sdpa() as op:
            yield from _attention_roles(op, node)
        case Norm():
            yield from ((tensor, _NORM_ROLES[port]) for port, tensor in node.inputs.items() if port in _NORM_ROLES)
        case Gather(axis=axis) | Scatter(axis=axis):
            yield node.inputs["indices"], _Role(9, None, (0, node.inputs["x"].dims[axis] - 1))
            yield from ((tensor, result_role) for port, tensor in node.inputs.items() if port != "indices")
        case Concat():
            yield from ((operand, result_role) for operand in node.operands)
        case Reduction(mode=ReductionMode.MUL | ReductionMode.MUL_NO_ZEROS):
            yield node.operands[0], _factor(node.operands[0].element_count // node.result.element_count)
        case Reduction() | Cumsum() if result_role is _POSITIVE:
            yield node.operands[0], _POSITIVE
        case Pow():
            yield node.operands[0], _POSITIVE
        case Pointwise(mode=mode):
            yield from zip(node.operands, _OPERAND_ROLES.get(mode, ()), strict=False)
            if result_role is _POSITIVE and mode in _POSITIVE_IF_OPERANDS_ARE:
                yield from ((operand, _POSITIVE) for operand in node.op.data_operands(node.operands))


def _attention_roles(op: Sdpa, node: Node) -> Iterator[tuple[Tensor, _Role]]:
    sizes, tensors = op.sizes(node), {**node.inputs, **node.outputs}
    ranges = {
        "seq_len_q": (1, sizes.queries),
        "seq_len_kv": (1, sizes.keys),
        "page_table_k": (0, tensors["k"].dims[0] - 1),
        "page_table_v": (0, tensors["v"].dims[0] - 1),
        "block_mask": (0, 255),
    }
    # Small queries would average v to nearly 0, where a fault hides among the roundings.
    yield tensors["q"], _Role(1, (-6.0, 6.0))
    for port, tensor in tensors.items():
        if port in ranges:
            yield tensor, _Role(9, None, ranges[port])
        if tensor.ragged:
            step = max(1, tensor.ragged.capacity // sizes.batch // tensor.ragged.multiplier)
            yield tensors[f"{port}_offsets"], _Role(9, None, step=step)


def _draw(tensor: Tensor, role: _Role, generator: np.random.Generator) -> NDArray[Any]:
    array = empty(tensor)
    if role.step:
        array[...] = role.step * np.arange(array.size).reshape(array.shape)
        return array
    if tensor.data_type.is_floating and role.floats:
        array[...] = generator.uniform(*role.floats, tensor.dims)
        return array
    low, high = role.integers
    if tensor.data_type.numpy.kind in "ub":
        low, high = max(low, 0), 1 if tensor.data_type is DataType.BOOLEAN else high
    if tensor.data_type.is_integer:  # indices may be declared narrower than the axis that they index
        high = min(high, np.iinfo(array.dtype).max)
    array[...] = generator.integers(low, high, tensor.dims, endpoint=True)
    return array
