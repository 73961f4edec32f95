"""Scaled dot-product attention."""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple

from hipgraph import layout
from hipgraph.data_types import DataType
from hipgraph.errors import GraphError
from hipgraph.layout import Dims
from hipgraph.ops.node import Choice, Node, Op, arithmetic_type
from hipgraph.tensor import Tensor

MASK_TILE = 128
"""One bit of a block mask stands for this many queries by this many keys."""
STATISTICS = ("stats", "max", "sum_exp")
_RAGGED_PORTS = ("q", "k", "v", "o", *STATISTICS)


class DiagonalAlignment(Choice):
    TOP_LEFT = 0
    BOTTOM_RIGHT = 1


class AttentionImplementation(Choice):
    """A hint for hipDNN's engines, which a file keeps."""

    AUTO = 0
    COMPOSITE = 1
    UNIFIED = 2


class Sizes(NamedTuple):
    batch: int
    query_heads: int
    key_heads: int
    value_heads: int
    queries: int
    """Sq."""
    keys: int
    """Skv."""
    head_size: int
    """D, of q and k."""
    value_size: int
    """Dv, of v and o."""

    @property
    def of_scores(self) -> Dims:
        return (self.batch, self.query_heads, self.queries, self.keys)

    @property
    def of_result(self) -> Dims:
        return (self.batch, self.query_heads, self.queries, self.value_size)

    @property
    def of_statistics(self) -> Dims:
        return (self.batch, self.query_heads, self.queries, 1)


class Band(NamedTuple):
    """Query i keeps key j if d - left < j <= d + right. None is no bound.

    The diagonal d is i, plus (the batch's key length - its query length) if `is_bottom_right`.
    """

    left: int | None
    right: int | None
    is_bottom_right: bool


@dataclass(frozen=True)
class Sdpa(Op):
    """o = softmax(scale * q @ k.mT + attn_mask + ALiBi, over the kept keys) @ v.

    q is [B, Hq, Sq, D], k [B, Hk, Skv, D], v [B, Hv, Skv, Dv], of any floating types; o is [B, Hq, Sq, Dv], of any.
    Query head h reads head h // (Hq / Hk) of k, and of v likewise. Backends use the methods, not the fields.

    - `attn_mask` is floating and broadcasts to [B, Hq, Sq, Skv]. ALiBi adds slope * (j - d), with d as in `Band`.
    - `seq_len_q` and `seq_len_kv` are int32 [B, 1, 1, 1], and either may come alone. They are clamped to
      [0, Sq] and [0, Skv]. What lies beyond them never reaches a result, even if it is NaN.
    - `sink_token` is [1, Hq, 1, 1]: one more logit in each row, unscaled, with no row of v. All statistics have it.
    - `stats` = `max` + log(`sum_exp`), each [B, Hq, Sq, 1]. A row with no finite logit, or beyond `seq_len_q`,
      gives o = 0, stats = max = -inf and sum_exp = 0.
    - `block_mask` is uint8 [B, Hq, ceil(Sq / 128), ceil(Skv / 1024)]. A 0 bit, low bit first, masks its tile.
    - With `page_table_k`, int32 [B, 1, T, 1], k is a pool [pages, Hk, page size, D] and key j of batch b is row
      j % page size of page table[b, 0, j // page size, 0]. A page outside [0, pages) reads as zeros. So for v.
    - If q, k, v, o or a statistic has `.ragged`, that tensor is a contiguous flat array, and the input port
      `<port>_offsets` has an int32 or int64 for each batch along its axis 0. With r = tensor.ragged, element
      (b, h, s, d) is at offsets[b] * r.multiplier + (h, s, d) . r.strides[1:], in wrapping int64. A place outside
      [0, the array's length) reads as 0 and is not written. That length is `dims[0]`, or for an input maybe
      less: see `Placement.length`. A ragged output is 0 except for the rows within `seq_len_q`.
    """

    kind = "sdpa"
    table = "SdpaAttributes"
    input_ports = (
        *("q", "k", "v", "attn_mask", "scale", "seq_len_q", "seq_len_kv"),
        *("page_table_k", "page_table_v", "block_mask", "sink_token"),
        *(f"{port}_offsets" for port in _RAGGED_PORTS),
    )
    output_ports = ("o", *STATISTICS)
    takes_ragged = True

    attn_scale_value: float | None = None
    left_bound: int | None = None
    right_bound: int | None = None
    diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT
    alibi_mask: bool = False
    max_seq_len_kv: int | None = None
    # The rest add nothing that the fields above and the ports cannot say. A loaded graph keeps them.
    causal_mask: bool = False
    causal_mask_bottom_right: bool = False
    padding_mask: bool = False
    generate_stats: bool | None = None
    dropout_probability: float | None = None
    mma_core_mode: DataType | None = None
    implementation: AttentionImplementation = AttentionImplementation.AUTO

    @property
    def parameters(self) -> dict[str, object]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    @property
    def band(self) -> Band:
        left, right = (None if bound == -1 else bound for bound in (self.left_bound, self.right_bound))
        if right is None and (self.causal_mask or self.causal_mask_bottom_right):
            right = 0
        is_bottom_right = self.causal_mask_bottom_right or self.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT
        return Band(left, right, is_bottom_right)

    def sizes(self, node: Node) -> Sizes:
        q, k, v = (node.inputs[port].padded_dims for port in "qkv")
        return Sizes(q[0], q[1], k[1], v[1], q[2], self._key_count(node), q[3], v[3])

    def scale(self, node: Node) -> float | Tensor:
        """A number, or the one-element tensor that holds it: a runtime scalar or an array."""
        tensor = node.inputs.get("scale")
        if tensor is not None:
            return float(tensor.value or 0) if tensor.is_constant else tensor
        if self.attn_scale_value is None:
            return 1 / math.sqrt(node.inputs["q"].padded_dims[3])
        return self.attn_scale_value

    @staticmethod
    def alibi_slopes(heads: int) -> list[float]:
        whole = 1 << (heads.bit_length() - 1)
        first = [2 ** (-8 * (head + 1) / whole) for head in range(whole)]
        return first + [2 ** (-4 * (2 * extra + 1) / whole) for extra in range(heads - whole)]

    def arithmetic_type(self, node: Node) -> DataType:
        return arithmetic_type(node, [node.inputs[port].data_type for port in "qkv"], has_integer_form=False)

    def _key_count(self, node: Node) -> int:
        unpaged = [port for port in "kv" if f"page_table_{port}" not in node.inputs]
        if self.max_seq_len_kv is not None:
            return self.max_seq_len_kv
        if unpaged:
            return node.inputs[unpaged[0]].padded_dims[2]
        if "attn_mask" in node.inputs and node.inputs["attn_mask"].dims[-1] > 1:
            return node.inputs["attn_mask"].dims[-1]
        return min(node.inputs[f"page_table_{port}"].dims[2] * node.inputs[port].padded_dims[2] for port in "kv")

    def check(self, node: Node) -> None:
        for port in "qkv":
            self.check_operand(port, node.inputs[port])
        self._check_attributes(node)
        for port in ("page_table_k", "page_table_v"):
            if port in node.inputs and len(node.inputs[port].dims) != 4:
                raise GraphError(f"{port} must be [B, 1, pages of a sequence, 1], got {node.inputs[port]!r}")
        sizes = self.sizes(node)
        _check_cache(node, "k", sizes, sizes.head_size)
        _check_cache(node, "v", sizes, sizes.value_size)
        _check_options(node, sizes)
        _check_ragged(node, sizes)
        _expect("o", node.result, sizes.of_result, node.result.data_type)
        for port in STATISTICS:
            if port in node.outputs:
                _expect(port, node.outputs[port], sizes.of_statistics)

    @staticmethod
    def check_operand(port: str, tensor: Tensor) -> None:
        if len(tensor.padded_dims) != 4:
            raise GraphError(f"{port} must be [batch, heads, sequence, head size], got {tensor!r}")
        if not tensor.data_type.is_floating or tensor.is_scalar:
            raise GraphError(f"{port} must be a floating array, got {tensor!r}; convert it with g.cast")

    def _check_attributes(self, node: Node) -> None:
        left, right, _ = self.band
        if left is not None and not 1 <= left < 1 << 63:
            raise GraphError(f"the left bound counts keys from the diagonal's own, so is at least 1, got {left}")
        if right is not None and not 0 <= right < 1 << 63:
            raise GraphError(f"the right bound counts keys after the diagonal, so is at least 0, got {right}")
        if self.causal_mask and self.causal_mask_bottom_right:
            raise GraphError("it sets both causal_mask and causal_mask_bottom_right")
        if self.alibi_mask and right != 0:
            raise GraphError("ALiBi needs causal attention")
        if self.dropout_probability:
            raise GraphError("it sets dropout_probability, but this version has no dropout")
        if self.attn_scale_value is not None and "scale" in node.inputs:
            raise GraphError("it has both attn_scale_value and a scale tensor")
        if isinstance(scale := self.scale(node), float) and not math.isfinite(scale):
            raise GraphError(f"the scale cannot be {scale}")
        if self.padding_mask and not node.inputs.keys() & {"seq_len_q", "seq_len_kv"}:
            raise GraphError("it sets padding_mask, but has no seq_len_q and seq_len_kv")
        if self.generate_stats and "stats" not in node.outputs:
            raise GraphError("it sets generate_stats, but has no stats tensor")
        if self.max_seq_len_kv is not None and not node.inputs.keys() & {"page_table_k", "page_table_v"}:
            raise GraphError("it sets max_seq_len_kv, which is only for paged keys and values")
        if self.max_seq_len_kv is not None and not 1 <= self.max_seq_len_kv < 1 << 31:
            raise GraphError(f"max_seq_len_kv must be positive and below 2^31, got {self.max_seq_len_kv}")
        if not node.compute_data_type.is_floating:
            raise GraphError(f"it needs a floating compute type, got {node.compute_data_type}")


def _check_cache(node: Node, port: str, sizes: Sizes, size: int) -> None:
    tensor, table = node.inputs[port], node.inputs.get(f"page_table_{port}")
    first, heads, rows, _ = tensor.padded_dims
    if sizes.query_heads % heads:
        raise GraphError(
            f"the {heads} heads of {port}, {tensor!r}, must divide the {sizes.query_heads} of q; "
            "heads are axis 1 in every layout, which strides alone give"
        )
    if table is None:
        _expect(port, tensor, (sizes.batch, heads, sizes.keys, size))
        return
    _expect(port, tensor, (first, heads, rows, size))
    _expect(f"page_table_{port}", table, (sizes.batch, 1, table.dims[2], 1), DataType.INT32)
    if table.dims[2] * rows < sizes.keys:
        raise GraphError(f"{table!r} lists {table.dims[2]} pages of {rows} rows, too few for {sizes.keys} keys")
    if tensor.ragged:
        raise GraphError(f"{port} cannot be both paged and ragged")
    if "seq_len_kv" not in node.inputs:
        raise GraphError(f"a paged {port} needs seq_len_kv")


def _check_options(node: Node, sizes: Sizes) -> None:
    row_tiles, mask_bytes = -(-sizes.queries // MASK_TILE), -(-sizes.keys // (8 * MASK_TILE))
    forms = {
        "seq_len_q": ((sizes.batch, 1, 1, 1), DataType.INT32),
        "seq_len_kv": ((sizes.batch, 1, 1, 1), DataType.INT32),
        "block_mask": ((sizes.batch, sizes.query_heads, row_tiles, mask_bytes), DataType.UINT8),
        "sink_token": ((1, sizes.query_heads, 1, 1), None),
    }
    for port, (dims, data_type) in forms.items():
        if port in node.inputs:
            _expect(port, node.inputs[port], dims, data_type)
    scale, bias = node.inputs.get("scale"), node.inputs.get("attn_mask")
    if scale and (scale.element_count != 1 or not scale.data_type.is_floating):
        raise GraphError(f"the scale must be one floating number, got {scale!r}")
    if bias and (bias.is_scalar or not bias.data_type.is_floating):
        raise GraphError(f"the bias is added to the scores, so must be a floating array, got {bias!r}")
    if bias and layout.broadcast([bias.dims, sizes.of_scores]) != sizes.of_scores:
        raise GraphError(f"the bias {bias!r} does not broadcast to the scores, {list(sizes.of_scores)}")


def _check_ragged(node: Node, sizes: Sizes) -> None:
    for port, tensor in {**node.inputs, **node.outputs}.items():
        if not tensor.ragged:
            continue
        if port not in _RAGGED_PORTS:
            raise GraphError(f"its {port} cannot be ragged, got {tensor!r}")
        lengths, offsets = "seq_len_kv" if port in ("k", "v") else "seq_len_q", node.inputs[f"{port}_offsets"]
        if lengths not in node.inputs:
            raise GraphError(f"a ragged {port} needs {lengths}")
        check_offsets(offsets, sizes.batch)


def check_offsets(offsets: Tensor, batch: int) -> None:
    is_list = offsets.dims[0] == offsets.element_count and offsets.dims[0] in (batch, batch + 1)
    is_array = not (offsets.is_virtual or offsets.is_scalar or offsets.ragged)
    if not (is_list and is_array and offsets.data_type in (DataType.INT32, DataType.INT64)):
        raise GraphError(f"ragged offsets must be an int32 or int64 input of {batch} or {batch + 1}, got {offsets!r}")


def _expect(port: str, tensor: Tensor, dims: Dims, data_type: DataType | None = None) -> None:
    """With no `data_type`, any floating one will do."""
    has_type = tensor.data_type is data_type if data_type else tensor.data_type.is_floating
    if tensor.padded_dims != dims or not has_type or tensor.is_scalar:
        raise GraphError(f"{port} must be {data_type or 'floating'} with dims {list(dims)}, got {tensor!r}")
