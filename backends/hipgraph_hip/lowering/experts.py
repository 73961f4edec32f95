"""Lowering the grouped matmul and its gradient. Routing is a gather or a scatter around a node that has none."""

from dataclasses import dataclass

from hipgraph.data_types import DataType
from hipgraph.ops import GroupedMatmul, Node
from hipgraph.ops.experts import Routing
from hipgraph.ops.node import arithmetic_type
from hipgraph.tensor import Tensor
from hipgraph_hip.lowering.expansion import Expansion
from hipgraph_hip.lowering.primitives import Combine, ProductPrimitive


@dataclass(frozen=True)
class GroupedProduct(ProductPrimitive):
    """a @ b, where `offsets` cut a's rows into groups that each have their entry of b.

    If `along_k`, they cut k instead, and each group gives an entry of the result.
    """

    kind = "grouped_product"
    input_ports = ("a", "b", "offsets")

    along_k: bool

    def arithmetic_type(self, node: Node) -> DataType:
        return arithmetic_type(node, [node.inputs[port].data_type for port in "ab"], has_integer_form=True)


_NOTE = "it multiplies every row for every expert"


def grouped_matmul(g: Expansion, node: Node) -> dict[str, Tensor]:
    assert isinstance(node.op, GroupedMatmul)
    if node.op.mode is not Routing.NONE:
        return {"output": g._without_routing(node)}
    g.note = _NOTE
    token, weight = node.operands[:2]
    group, experts = _group_of_each_row(g, node), weight.dims[0]
    products = g.matmul(token, weight, compute_data_type=node.compute_data_type, data_type=node.result.data_type)
    expert = g.where(g.cmp_lt(group, 0), -1, group - group / experts * experts)
    return {"output": g.take(products, [expert, 1, 2], node.result.dims)}


def grouped_matmul_backward(g: Expansion, node: Node) -> dict[str, Tensor]:
    g.note = _NOTE
    is_own = g.cmp_eq(_group_of_each_row(g, node), g.counter(node.result.dims[0], 0, 3))
    doutput, token = (g.where(is_own, rows, 0, data_type=rows.data_type) for rows in node.operands[:2])
    return {"dweight": g.matmul(token.mT, doutput, compute_data_type=node.compute_data_type)}


def _group_of_each_row(g: Expansion, node: Node) -> Tensor:
    """[1, rows, 1]: the group before the first whose offset is past the row, which is -1 for a row in none."""
    offsets, rows = node.inputs["first_token_offset"], node.inputs["token"].dims[1]
    groups = offsets.dims[0]
    is_past = g.cmp_gt(offsets, g.counter(rows, 1, 3))
    return g.reduce(g.where(is_past, g.counter(groups, 0, 3), groups), Combine.MIN, [0]) - 1
