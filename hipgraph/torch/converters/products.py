"""Matmul, convolution and pooling."""

from collections.abc import Sequence
from typing import Any

from hipgraph.tensor import Tensor
from hipgraph.torch.converters.builder import Builder, converts, require
from hipgraph.torch.converters.pointwise import scaled
from hipgraph.torch.nodes import aten


@converts(aten.mm.default, aten.bmm.default, aten._int_mm.default)
def matmul(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return g.matmul(a, b, data_type=g.out.data_type)


@converts(aten.addmm.default, aten.baddbmm.default)
def addmm(g: Builder, bias: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any) -> Tensor:
    product = scaled(g, g.matmul(a, b), alpha)
    return g.add(product, scaled(g, bias, beta), data_type=g.out.data_type) if beta else product


def _per_axis(values: Sequence[int], rank: int) -> list[int]:
    return list(values) * (rank // len(values))


@converts(aten.convolution.default)
def convolution(
    g: Builder,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    _output_padding: Sequence[int],
    _groups: int,
) -> Tensor:
    require(not is_transposed, "it is transposed")
    stride, padding, dilation = (_per_axis(each, len(x.dims) - 2) for each in (stride, padding, dilation))
    y = g.conv_fprop(x, w, padding=padding, stride=stride, dilation=dilation)
    return y if bias is None else y + g.along(bias, 1, len(y.dims))


def _batched(g: Builder, x: Tensor, rank: int) -> Tensor:
    return x if len(x.dims) == rank + 2 else x[None]


def _windows(
    g: Builder, x: Tensor, rank: int, window: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> dict[str, Any]:
    """The keywords for pooling. With `ceil_mode` a last window may hang over the edge, which takes more padding."""
    window, stride, padding = (_per_axis(each, rank) for each in (window, stride or window, padding))
    axes = zip(x.dims[-rank:], g.out.dims[-rank:], window, stride, padding, strict=True)
    pairs = [(pad, max(pad, (count - 1) * step + taps - size - pad)) for size, count, taps, step, pad in axes]
    return {"window": window, "stride": stride, "padding": pairs}


def _pooled_rank(g: Builder) -> int:
    return 3 if "3d" in str(g.node.target) else 2


@converts(aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
def max_pool(
    g: Builder, x: Tensor, window: Any, stride: Any, padding: Any, dilation: Sequence[int], _ceil_mode: bool
) -> Sequence[Tensor]:
    require(set(dilation) == {1}, "its window is dilated")
    rank = _pooled_rank(g)
    x, windows = _batched(g, x, rank), _windows(g, x, rank, window, stride, padding)
    return g.max_pool(x, indices=True, **windows) if g.uses_result(1) else [g.max_pool(x, **windows)]


@converts(aten.avg_pool2d.default, aten.avg_pool3d.default)
def avg_pool(
    g: Builder, x: Tensor, window: Any, stride: Any, padding: Any, _ceil_mode: bool, counts_padding: bool, divisor: Any
) -> Tensor:
    require(divisor is None and x.data_type.is_floating, "it has its own divisor, or averages integers")
    rank = _pooled_rank(g)
    windows = _windows(g, x, rank, window, stride, padding)
    counts_padding = counts_padding and any(padding)
    hangs_over = any(after > before for before, after in windows["padding"])
    require(not (counts_padding and hangs_over), "it counts only a part of its padding")
    return g.avg_pool(_batched(g, x, rank), count_include_pad=counts_padding, **windows)


@converts(aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default)
def adaptive_avg_pool(g: Builder, x: Tensor, counts: Sequence[int]) -> Tensor:
    windows = [divmod(size, count) for size, count in zip(x.dims[-len(counts) :], counts, strict=True)]
    require(not any(rest for _, rest in windows), "its windows differ in size")
    return g.avg_pool(_batched(g, x, len(counts)), [taps for taps, _ in windows])
