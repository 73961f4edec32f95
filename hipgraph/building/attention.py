"""The builder's attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Unpack, overload

from hipgraph import layout
from hipgraph.building import arguments
from hipgraph.building.operations import NodeOptions, node_options
from hipgraph.building.shorthands import Shorthands
from hipgraph.data_types import DataType, DataTypeLike, as_number, round_number
from hipgraph.errors import GraphError
from hipgraph.ops import Node, PointwiseMode, Sdpa
from hipgraph.ops.attention import STATISTICS, DiagonalAlignment, check_offsets
from hipgraph.ops.node import node_label
from hipgraph.tensor import Ragged, Tensor

Alignment = Literal["top_left", "bottom_right"]

_LARGEST_COUNT = (1 << 31) - 128  # the largest int32 that a float32 parameter holds


@dataclass(frozen=True)
class Window:
    """Each query keeps `left` keys up to and including its diagonal's, and `right` after it. None is all of them."""

    left: int | None = None
    right: int | None = None
    alignment: Alignment | None = None
    """Which corner of the scores the diagonal touches, if `causal` does not say and the lengths differ."""


@dataclass(frozen=True)
class Paging:
    """Makes k, v or both a pool [pages, heads, page size, head size]. A table is [B, pages of a sequence]."""

    k_table: Tensor | None = None
    v_table: Tensor | None = None
    max_seq_len_kv: int | None = None
    """The most keys in a sequence, if fewer than the tables can list."""


class SdpaOptions(NodeOptions, total=False):
    scale: float | Tensor | None
    causal: bool | Alignment
    window: int | Window | None
    bias: Tensor | None
    seq_len_q: Tensor | None
    seq_len_kv: Tensor | None
    paging: Paging | None
    alibi: bool
    sinks: Tensor | None
    block_mask: Tensor | None


class Attention(Shorthands):
    def ragged_tensor(
        self,
        dims: Sequence[int],
        data_type: DataTypeLike | None = None,
        *,
        offsets: Tensor,
        name: str | None = None,
        uid: int | None = None,
    ) -> Tensor:
        """Declares a q, k or v of at most [B, H, S, D] whose sequences are packed as [tokens, H, D].

        `offsets` has each sequence's first token. A call passes the packed array flattened, of any length
        up to B * S * H * D.
        """
        draft = self._draft
        with draft.step(node_label("ragged_tensor", name)):
            padded = arguments.integers(dims, "dims")
            if len(padded) != 4:
                raise GraphError(f"dims must be [batch, heads, longest sequence, head size], got {list(padded)}")
            check_offsets(draft.own(offsets), padded[0])
            strides = layout.dense(padded, (0, 2, 1, 3))
            ragged = Ragged(padded, strides, offsets.uid, multiplier=strides[2])
            declared = draft.types.input(arguments.optional_type(data_type))
            return draft.add_tensor(declared, (ragged.capacity,), (1,), name=name, uid=uid, ragged=ragged)

    @overload
    def sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, *, stats: Literal[False] = False, **options: Unpack[SdpaOptions]
    ) -> Tensor: ...

    @overload
    def sdpa(
        self, q: Tensor, k: Tensor, v: Tensor, *, stats: Literal[True, "all"], **options: Unpack[SdpaOptions]
    ) -> tuple[Tensor, ...]: ...

    def sdpa(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        stats: bool | Literal["all"] = False,
        **options: Unpack[SdpaOptions],
    ) -> Tensor | tuple[Tensor, ...]:
        """Attention of q [B, Hq, Sq, D] over k [B, Hk, Skv, D] and v [B, Hv, Skv, Dv]. Hk and Hv divide Hq.

        - `scale` is a number or a one-element tensor, by default 1 / sqrt(D).
        - `causal` is "top_left", "bottom_right", or True when the lengths are equal.
        - `window` is a `Window`, or the number of keys that a query keeps up to and including its own.
        - `bias` is added to the scaled scores. A boolean one keeps where true.
        - `seq_len_q` and `seq_len_kv` are integers, [B]. `sinks` is [Hq]: one more logit in each row.
        - `stats=True` gives (o, log-sum-exp), and "all" adds each row's maximum and sum of exponentials.
        """
        draft, types = self._draft, self._draft.types
        with draft.step(node_label("sdpa", options.get("name"))):
            if not isinstance(stats, int | str) or stats not in (False, True, "all"):
                raise GraphError(f"stats must be False, True or 'all', got {stats!r}")
            for port, tensor in zip("qkv", (q, k, v), strict=True):
                Sdpa.check_operand(port, draft.own(tensor))
            natural = types.natural_of(q)
            inputs = {
                port: self._matrix_operand(x, other, len(x.dims))
                for port, x, other in (("q", q, k), ("k", k, q), ("v", v, q))
            }
            compute = self._compute(options, list(inputs.values()), has_integer_form=False)
            inputs |= self._optional_inputs(inputs, options)
            if compute is DataType.DOUBLE and "scale" not in inputs:  # the attribute holds only float32
                inputs["scale"] = draft.add_tensor(compute, (1,), (1,), value=_scale(options, q, compute))
            op = _sdpa_op(inputs, options, wants_stats=bool(stats))

            batch, heads, queries, _ = q.padded_dims
            dims = (batch, heads, queries, v.padded_dims[3])
            strides = layout.dense_like(dims, q.ragged.strides if q.ragged else q.strides)
            outputs = {"o": self._result(dims, strides, compute, natural, node_options(options, SdpaOptions))}
            exact = DataType.DOUBLE if compute is DataType.DOUBLE else DataType.FLOAT
            for port in STATISTICS[: {False: 0, True: 1, "all": 3}[stats]]:
                row = (*dims[:3], 1)
                outputs[port] = draft.add_tensor(exact, row, layout.row_major(row), is_virtual=True)
            node = Node(op, inputs, outputs, compute, outputs["o"].name)
            _check_diagonal_is_clear(op, node, options)
            draft.record(node)
            return tuple(outputs.values()) if stats else outputs["o"]

    def _optional_inputs(self, operands: dict[str, Tensor], options: SdpaOptions) -> dict[str, Tensor]:
        draft = self._draft
        batch, heads = operands["q"].padded_dims[:2]
        paging = _paging(options)
        inputs = {}
        shaped = {
            "seq_len_q": (self._as_int32(options.get("seq_len_q")), (batch, 1, 1, 1)),
            "seq_len_kv": (self._as_int32(options.get("seq_len_kv")), (batch, 1, 1, 1)),
            "sink_token": (options.get("sinks"), (1, heads, 1, 1)),
        }
        for port, (tensor, dims) in shaped.items():
            if tensor is not None:
                inputs[port] = self.reshape(tensor, dims) if draft.own(tensor).dims == (math.prod(dims),) else tensor
        for port, given in (("page_table_k", paging.k_table), ("page_table_v", paging.v_table)):
            if (table := self._as_int32(given)) is not None:
                is_plain = len(draft.own(table).dims) == 2
                inputs[port] = self.reshape(table, (table.dims[0], 1, table.dims[1], 1)) if is_plain else table
        if (bias := options.get("bias")) is not None:
            if draft.own(bias).data_type is DataType.BOOLEAN:
                narrow = operands["q"].data_type
                bias = self.pointwise(0.0, -math.inf, bias, mode=PointwiseMode.BINARY_SELECT, data_type=narrow)
            inputs["attn_mask"] = bias
        if (block_mask := options.get("block_mask")) is not None:
            inputs["block_mask"] = draft.own(block_mask)
        if isinstance(scale := options.get("scale"), Tensor):
            inputs["scale"] = draft.own(scale)
        for port, tensor in operands.items():
            if tensor.ragged:
                uid = tensor.ragged.offsets_uid
                inputs[f"{port}_offsets"] = next(
                    t for t in draft.tensors if t.uid == uid and not (t.is_virtual or t.is_scalar)
                )
        return inputs

    def _as_int32(self, counts: Tensor | None) -> Tensor | None:
        """hipDNN's lengths and page numbers are int32. One that is out of range must stay so, and not wrap."""
        if counts is None or self._draft.own(counts).data_type is DataType.INT32 or not counts.data_type.is_integer:
            return counts
        return self.clamp(counts, -1, _LARGEST_COUNT, data_type=DataType.INT32)


def _sdpa_op(inputs: dict[str, Tensor], options: SdpaOptions, *, wants_stats: bool) -> Sdpa:
    alignment, window, causal = _alignment(options), _window(options), options.get("causal", False)
    if causal and window.right:
        raise GraphError(f"causal attention keeps no key after the diagonal, but the window has right={window.right}")
    most_keys = _paging(options).max_seq_len_kv
    return Sdpa(
        attn_scale_value=None if "scale" in inputs else _scale(options, inputs["q"], DataType.FLOAT),
        left_bound=_bound(window.left, "left", least=1),
        right_bound=0 if causal else _bound(window.right, "right", least=0),
        diagonal_alignment=alignment or DiagonalAlignment.TOP_LEFT,
        alibi_mask=arguments.flag(options.get("alibi", False), "alibi"),
        max_seq_len_kv=None if most_keys is None else arguments.integer(most_keys, "max_seq_len_kv"),
        padding_mask="seq_len_q" in inputs or "seq_len_kv" in inputs,
        generate_stats=wants_stats or None,
    )


def _scale(options: SdpaOptions, q: Tensor, data_type: DataType) -> float:
    scale = options.get("scale")
    number = 1 / math.sqrt(q.padded_dims[3]) if scale is None else as_number(scale)
    if number is None:
        raise GraphError(f"scale must be a number or a one-element tensor, got {scale!r}")
    return round_number(number, data_type)


def _paging(options: SdpaOptions) -> Paging:
    paging = options.get("paging")
    if not isinstance(paging, Paging | None):
        raise GraphError(f"paging must be a hipgraph.Paging, got {paging!r}")
    return paging or Paging()


def _window(options: SdpaOptions) -> Window:
    window = options.get("window")
    if isinstance(window, Window | None):
        return window or Window()
    return Window(left=arguments.integer(window, "a window that is not a hipgraph.Window"))


def _bound(value: int | None, side: str, least: int) -> int | None:
    if value is not None and arguments.integer(value, f"the window's {side}") < least:
        raise GraphError(f"the window's {side} must be at least {least}, or None for no bound, got {value}")
    return None if value is None else int(value)


def _alignment(options: SdpaOptions) -> DiagonalAlignment | None:
    causal, by_name = options.get("causal", False), {str(each): each for each in DiagonalAlignment}
    named = [name for name in (causal, _window(options).alignment) if not isinstance(name, bool | None)]
    for name in named:
        if not isinstance(name, str) or name not in by_name:
            raise GraphError(f"the diagonal is aligned 'top_left' or 'bottom_right', got {name!r}")
    if len(set(named)) > 1:
        raise GraphError(f"causal is {named[0]!r}, but the window is aligned {named[1]!r}")
    return by_name[named[0]] if named else None


def _check_diagonal_is_clear(op: Sdpa, node: Node, options: SdpaOptions) -> None:
    """Libraries disagree on the default, and the wrong one gives plausible numbers."""
    sizes, (left, right, _) = op.sizes(node), op.band
    if (left, right) != (None, None) and sizes.queries != sizes.keys and _alignment(options) is None:
        fix = "causal=" if options.get("causal") else "Window(alignment=)"
        raise GraphError(
            f"with {sizes.queries} queries and {sizes.keys} keys, say where the diagonal is: give {fix} "
            "'bottom_right' if the queries are the last tokens, as with a KV cache, or else 'top_left'"
        )
