"""Norms."""

from collections.abc import Sequence

import torch

from hipgraph.tensor import Tensor
from hipgraph.torch.converters.builder import Builder, converts, require
from hipgraph.torch.nodes import aten


def _or_filled(g: Builder, parameter: Tensor | None, dims: Sequence[int], value: float) -> Tensor:
    return g.filled(dims, value, g.out.data_type) if parameter is None else parameter


@converts(aten.native_layer_norm.default)
def layer_norm(
    g: Builder, x: Tensor, shape: Sequence[int], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> Sequence[Tensor]:
    return g.layernorm(g.before_widening(x), _or_filled(g, scale, shape, 1), bias, epsilon=epsilon, stats=True)


@converts(aten._fused_rms_norm.default)
def fused_rms_norm(
    g: Builder, x: Tensor, shape: Sequence[int], scale: Tensor | None, epsilon: float | None
) -> Sequence[Tensor]:
    if epsilon is None:
        epsilon = torch.finfo(torch.promote_types(g.out.dtype, torch.float32)).eps
    return g.rmsnorm(g.before_widening(x), _or_filled(g, scale, shape, 1), epsilon=epsilon, stats=True)


@converts(aten.rms_norm.default)
def rms_norm(g: Builder, x: Tensor, shape: Sequence[int], scale: Tensor | None, epsilon: float | None) -> Tensor:
    return fused_rms_norm(g, x, shape, scale, epsilon)[0]


@converts(aten.native_group_norm.default)
def group_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    positions: int,
    groups: int,
    epsilon: float,
) -> Sequence[Tensor]:
    group = (channels // groups, positions)
    rows = g.reshape(g.before_widening(x), (batch, groups, *group))
    y, *statistics = g.layernorm(rows, _or_filled(g, None, group, 1), epsilon=epsilon, stats=True)
    y = g.reshape(y, x.dims)
    y = y if scale is None else y * g.along(scale, 1, len(x.dims))
    return [y if bias is None else y + g.along(bias, 1, len(x.dims)), *statistics]


@converts(aten.native_batch_norm.default, aten._native_batch_norm_legit_functional.default)
def batch_norm(
    g: Builder,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    is_training: bool,
    momentum: float,
    epsilon: float,
) -> Sequence[Tensor]:
    """y, the mean and inverse deviation that it used, and the next running mean and variance."""
    scale, bias = _or_filled(g, scale, x.dims[1:2], 1), _or_filled(g, bias, x.dims[1:2], 0)
    if mean is None or variance is None:
        return g.batchnorm(x, scale, bias, epsilon=epsilon, stats=True)
    if is_training:
        require(g.node.target is not aten.native_batch_norm.default, "it writes into its running statistics")
        return g.batchnorm(x, scale, bias, epsilon=epsilon, stats=True, running=(mean, variance), momentum=momentum)
    y = g.batchnorm_inference_variance_ext(x, mean, variance, scale, bias, epsilon=epsilon)
    return y, mean, g.rsqrt(variance + epsilon), mean, variance


@converts(aten._native_batch_norm_legit_no_training.default)
def batch_norm_inference(
    g: Builder,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> Sequence[Tensor]:
    return batch_norm(g, x, scale, bias, mean, variance, False, momentum, epsilon)


@converts(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_running_statistics(
    g: Builder, x: Tensor, scale: Tensor | None, bias: Tensor | None, is_training: bool, momentum: float, epsilon: float
) -> Sequence[Tensor]:
    return batch_norm(g, x, scale, bias, None, None, is_training, momentum, epsilon)
