"""The builder's convolution and pooling."""

import enum
from collections.abc import Sequence
from typing import Literal, TypeAlias, TypeVar, Unpack, overload

from hipgraph import layout
from hipgraph.building import arguments
from hipgraph.building.operations import NodeOptions, Operations, node_options
from hipgraph.errors import GraphError
from hipgraph.layout import Dims, Strides
from hipgraph.ops import Convolution, Node, Pooling
from hipgraph.ops.convolution import ConvolutionMode
from hipgraph.ops.node import node_label
from hipgraph.ops.pooling import PaddingMode, ResampleMode
from hipgraph.ops.windows import spatial_rank
from hipgraph.tensor import Tensor

PerAxis: TypeAlias = int | Sequence[int]
"""One number for every spatial axis, or one for each."""
Padding: TypeAlias = int | Sequence[int | tuple[int, int]]
"""Likewise, and an axis may have a pair: before and after."""

_Mode = TypeVar("_Mode", bound=enum.Enum)


class PoolOptions(NodeOptions, total=False):
    stride: PerAxis | None
    """By default, the window's size."""
    padding: Padding


class SlidingWindows(Operations):
    def conv_fprop(
        self,
        x: Tensor,
        w: Tensor,
        *,
        padding: Padding = 0,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        mode: Literal["cross_correlation", "convolution"] = "cross_correlation",
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Convolves x [N, C, spatial...] with w [K, C / groups, taps...]. The result has the layout of x.

        The default mode is PyTorch's; "convolution" flips the filter.
        """
        draft, types = self._draft, self._draft.types
        with draft.step(node_label("conv_fprop", options.get("name"))):
            rank = spatial_rank(draft.own(x))
            op = Convolution(
                *_paddings(padding, rank),
                _per_axis(stride, rank, "stride"),
                _per_axis(dilation, rank, "dilation"),
                _mode(ConvolutionMode, mode, "mode"),
            )
            dims = op.result_dims(x, draft.own(w))
            operands = [self._matrix_operand(x, w, len(dims)), self._matrix_operand(w, x, len(dims))]
            compute = self._compute(options, operands, has_integer_form=True)
            natural = types.natural_result(compute, [x], [w])
            return self._add(op, operands, dims, _in_order_of(x, dims), compute, compute, natural, options)

    @overload
    def resample(
        self,
        x: Tensor,
        window: PerAxis,
        *,
        mode: str,
        padding_mode: str | None = None,
        indices: Literal[False] = False,
        **options: Unpack[PoolOptions],
    ) -> Tensor: ...

    @overload
    def resample(
        self,
        x: Tensor,
        window: PerAxis,
        *,
        mode: str,
        padding_mode: str | None = None,
        indices: Literal[True],
        **options: Unpack[PoolOptions],
    ) -> tuple[Tensor, Tensor]: ...

    def resample(
        self,
        x: Tensor,
        window: PerAxis,
        *,
        mode: str,
        padding_mode: str | None = None,
        indices: bool = False,
        **options: Unpack[PoolOptions],
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Pools x [N, C, spatial...]: "maxpool", "avgpool_include_padding" or "avgpool_exclude_padding".

        A maximum skips the padding, unless `padding_mode` is "zero_pad".
        """
        return self._pool(x, window, mode, padding_mode, indices, options)

    @overload
    def max_pool(
        self, x: Tensor, window: PerAxis, *, indices: Literal[False] = False, **options: Unpack[PoolOptions]
    ) -> Tensor: ...

    @overload
    def max_pool(
        self, x: Tensor, window: PerAxis, *, indices: Literal[True], **options: Unpack[PoolOptions]
    ) -> tuple[Tensor, Tensor]: ...

    def max_pool(
        self, x: Tensor, window: PerAxis, *, indices: bool = False, **options: Unpack[PoolOptions]
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Each window's maximum and, if asked, its row-major position in the spatial axes of x."""
        return self._pool(x, window, "maxpool", None, indices, options)

    def avg_pool(
        self, x: Tensor, window: PerAxis, *, count_include_pad: bool = True, **options: Unpack[PoolOptions]
    ) -> Tensor:
        counts_padding = arguments.flag(count_include_pad, "count_include_pad")
        mode = "avgpool_include_padding" if counts_padding else "avgpool_exclude_padding"
        return self.resample(x, window, mode=mode, **options)

    def _pool(
        self, x: Tensor, window: PerAxis, mode: str, padding_mode: str | None, has_index: bool, options: PoolOptions
    ) -> Tensor | tuple[Tensor, Tensor]:
        draft, types = self._draft, self._draft.types
        with draft.step(node_label(str(mode), options.get("name"))):
            rank = spatial_rank(draft.own(x))
            resample_mode = _mode(ResampleMode, mode, "mode")
            usual = "neg_inf_pad" if resample_mode is ResampleMode.MAXPOOL else "zero_pad"
            taps, stride = _per_axis(window, rank, "window"), options.get("stride")
            op = Pooling(
                *_paddings(options.get("padding", 0), rank),
                taps if stride is None else _per_axis(stride, rank, "stride"),
                taps,
                resample_mode,
                _mode(PaddingMode, usual if padding_mode is None else padding_mode, "padding_mode"),
                generate_index=arguments.flag(has_index, "indices") or None,
            )
            dims = op.result_dims(x)
            strides = _in_order_of(x, dims)
            compute = self._compute(options, [x], has_integer_form=op.is_max)
            shared = node_options(options, PoolOptions)
            outputs = {"y": self._result(dims, strides, compute, types.natural_result(compute, [x]), shared)}
            if has_index:
                outputs["index"] = draft.add_tensor(op.index_type(x), dims, strides, is_virtual=True)
            draft.record(Node(op, {"x": x}, outputs, compute, outputs["y"].name))
            return (outputs["y"], outputs["index"]) if has_index else outputs["y"]


def _in_order_of(x: Tensor, dims: Dims) -> Strides:
    """Dense strides. One channel has no place of its own, so it is innermost only if its stride says so."""
    spatial = range(2, len(dims))
    if x.strides[1] == 1 and x.strides[0] == max(x.strides) and any(x.strides[axis] > 1 for axis in spatial):
        return layout.dense(dims, (0, *sorted(spatial, key=lambda axis: -x.strides[axis]), 1))
    order = layout.dense_like(x.dims, x.strides)
    return layout.dense(dims, sorted(range(len(dims)), key=lambda axis: -order[axis]))


def _per_axis(value: PerAxis, rank: int, what: str) -> tuple[int, ...]:
    return arguments.integers(value if isinstance(value, Sequence) else [value] * rank, what)


def _paddings(padding: Padding, rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(padding, str):
        raise GraphError(f"padding must be a number, or a number or a (before, after) pair per axis, got {padding!r}")
    pairs = [_per_axis(each, 2, "padding") for each in (padding if isinstance(padding, Sequence) else [padding] * rank)]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise GraphError(f"padding needs a number or a (before, after) pair for each of {rank} axes, got {padding!r}")
    return tuple(before for before, _ in pairs), tuple(after for _, after in pairs)


def _mode(modes: type[_Mode], spelling: object, what: str) -> _Mode:
    name = str(spelling).upper()
    if name not in modes.__members__:
        raise GraphError(f"{what} must be one of {', '.join(repr(str(mode)) for mode in modes)}, got {spelling!r}")
    return modes[name]
