"""Lowering attention: to what the flash loops run, or for the rarest options to primitives."""

from dataclasses import fields

from hipgraph.data_types import DataType
from hipgraph.ops import Node, Sdpa
from hipgraph.tensor import Tensor
from hipgraph_hip.lowering import attention_primitives
from hipgraph_hip.lowering.attention_primitives import ragged_positions, shift_for
from hipgraph_hip.lowering.attention_shape import MOST_HEAD_SIZE, SplitSdpa, folded_heads
from hipgraph_hip.lowering.expansion import Expansion
from hipgraph_hip.lowering.primitives import Combine, Put
from hipgraph_hip.memory import ceil_div
from hipgraph_hip.target import Target

# Keys are split when the rows are too few to fill the GPU, and a share of the keys is still worth a block.
_ROWS_PER_BLOCK = 64
_LEAST_KEYS_PER_PART = 256
_DECODING_BLOCKS_PER_PROCESSOR = 3
"""Decoding waits for memory. Without a copy engine, it takes several blocks to keep a processor's loads going."""


def attention(g: Expansion, node: Node) -> dict[str, Tensor] | None:
    assert isinstance(node.op, Sdpa)
    if any(tensor.ragged for tensor in node.outputs.values()):
        return _with_ragged_results(g, node, node.op)
    if obstacle := _why_not_flash(node, node.op):
        g.note = f"attention keeps all its scores in memory, because the flash loop {obstacle}"
        return attention_primitives.attention(g, node, node.op)
    parts = _parts(node, node.op, g.target)
    return _split(g, node, node.op, parts) if parts > 1 else None


def _why_not_flash(node: Node, op: Sdpa) -> str | None:
    sizes = op.sizes(node)
    if "block_mask" in node.inputs:
        return "takes no block mask"
    if node.outputs.keys() & {"max", "sum_exp"}:
        return "gives no statistic but the log-sum-exp"
    if max(sizes.head_size, sizes.value_size) > MOST_HEAD_SIZE:
        return f"takes head sizes up to {MOST_HEAD_SIZE}"
    return None


def _parts(node: Node, op: Sdpa, target: Target) -> int:
    sizes, band = op.sizes(node), op.band
    fold, keys = folded_heads(sizes), sizes.keys
    row_blocks = ceil_div(sizes.queries * fold, _ROWS_PER_BLOCK)
    if band.right is not None and not band.is_bottom_right:
        keys = min(keys, sizes.queries + band.right)
    if band.left is not None and (band.right is not None or band.is_bottom_right):
        keys = min(keys, band.left + sizes.queries + (band.right or 0))
    is_16_bit_array = node.inputs["k"].data_type.size == 2 and not node.inputs.keys() & {"page_table_k", "k_offsets"}
    has_copy_engine = target.arch == "sm_90a" and is_16_bit_array
    room = target.processors * (_DECODING_BLOCKS_PER_PROCESSOR if row_blocks == 1 and not has_copy_engine else 1)
    return min(room // (sizes.batch * sizes.query_heads // fold * row_blocks), keys // _LEAST_KEYS_PER_PART)


def _split(g: Expansion, node: Node, op: Sdpa, parts: int) -> dict[str, Tensor]:
    """Each part's result counts by its share of the row's sum of exponentials."""
    sizes, data_type = op.sizes(node), node.arithmetic_type
    o, stats = (g.result(data_type, (parts, *dims)) for dims in (sizes.of_result, sizes.of_statistics))
    split = SplitSdpa(**{field.name: getattr(op, field.name) for field in fields(op)}, parts=parts)
    g.add_node(Node(split, node.inputs, {"o": o, "stats": stats}, node.compute_data_type))
    # With the dims of o, all three reductions have the same rows and make one kernel.
    spread = g.broadcast_to(stats, o.dims)
    shift = shift_for(g, g.reduce(spread, Combine.MAX, [0]))
    weights = g.exp(spread - shift)
    total = g.reduce(weights, Combine.SUM, [0])
    merged = g.reduce(weights * o, Combine.SUM, [0]) / g.where(total, total, 1)
    return {"o": merged, "stats": (shift + g.log(total))[..., :1]}


def _with_ragged_results(g: Expansion, node: Node, op: Sdpa) -> dict[str, Tensor]:
    """The results are computed padded, and their rows within the lengths are then put in place."""
    g.note = "its ragged results pass through padded ones"
    values = {port: g.result(tensor.data_type, tensor.padded_dims) for port, tensor in node.outputs.items()}
    g.add_node(Node(op, node.inputs, dict(values), node.compute_data_type))
    for port, tensor in node.outputs.items():
        if tensor.ragged:
            is_real = g.cmp_lt(g.counter(tensor.padded_dims[2], 2, 4), node.inputs["seq_len_q"])
            positions = g.where(is_real, ragged_positions(g, node, port), g.full((1,), -1, data_type=DataType.INT64))
            operands = [g.full(tensor.dims, 0, data_type=tensor.data_type), positions, values[port]]
            values[port] = g.primitive(Put(0), [g.reshape(each, (-1,)) for each in operands], tensor)
    return values
