"""Lowering norms. The fuser puts the pieces together again, with their neighbours.

Variance is the mean square of the centred values, which stays accurate when the mean is large.
"""

import math

from hipgraph import layout
from hipgraph.ops import Batchnorm, Layernorm, Node, RMSNorm
from hipgraph.tensor import Tensor
from hipgraph_hip.lowering.expansion import Expansion
from hipgraph_hip.lowering.reductions import mean


def layernorm(g: Expansion, node: Node) -> dict[str, Tensor]:
    assert isinstance(node.op, Layernorm)
    x, axes = _widened(g, node, "x"), node.op.axes(node)
    average = mean(g, x, axes)
    centred = x - average
    inverse = _inverse_root(g, node, mean(g, centred * centred, axes))
    return {"y": _affine(g, node, centred * inverse, axes), "mean": average, "inv_variance": inverse}


def rmsnorm(g: Expansion, node: Node) -> dict[str, Tensor]:
    assert isinstance(node.op, RMSNorm)
    x, axes = _widened(g, node, "x"), node.op.axes(node)
    inverse = _inverse_root(g, node, mean(g, x * x, axes))
    return {"y": _affine(g, node, x * inverse, axes), "inv_rms": inverse}


def batchnorm_inference(g: Expansion, node: Node) -> dict[str, Tensor]:
    if "variance" in node.inputs:
        inverse = _inverse_root(g, node, _along(g, node, "variance", (1,)))
    else:
        inverse = _along(g, node, "inv_variance", (1,))
    return {"y": _affine(g, node, (_widened(g, node, "x") - _along(g, node, "mean", (1,))) * inverse, (1,))}


def batchnorm(g: Expansion, node: Node) -> dict[str, Tensor]:
    assert isinstance(node.op, Batchnorm)
    x, axes = _widened(g, node, "x"), node.op.axes(node)
    average = mean(g, x, axes)
    centred = x - average
    variance = mean(g, centred * centred, axes)
    inverse = _inverse_root(g, node, variance)
    values = {"y": _affine(g, node, centred * inverse, (1,)), "mean": average, "inv_variance": inverse}
    if "momentum" in node.inputs:
        momentum, count = _number(g, node, "momentum"), math.prod(x.dims[axis] for axis in axes)
        for name, current in (("mean", average), ("variance", variance * (count / (count - 1)))):
            previous = _along(g, node, f"prev_running_{name}", (1,))
            values[f"next_running_{name}"] = (1 - momentum) * previous + momentum * current
    return values


def _widened(g: Expansion, node: Node, port: str) -> Tensor:
    return g.cast(node.inputs[port], node.arithmetic_type)


def _number(g: Expansion, node: Node, port: str) -> Tensor:
    return g.reshape(_widened(g, node, port), (1,))


def _along(g: Expansion, node: Node, port: str, axes: tuple[int, ...]) -> Tensor:
    """A parameter that varies along `axes` of x, with dims that broadcast to it."""
    parameter, dims = _widened(g, node, port), node.inputs["x"].dims
    wanted = tuple(size if axis in axes else 1 for axis, size in enumerate(dims))
    return parameter if layout.with_rank(parameter.dims, len(dims)) == wanted else g.reshape(parameter, wanted)


def _inverse_root(g: Expansion, node: Node, variance: Tensor) -> Tensor:
    return g.rsqrt(variance + _number(g, node, "epsilon"))


def _affine(g: Expansion, node: Node, normalised: Tensor, axes: tuple[int, ...]) -> Tensor:
    scaled = normalised * _along(g, node, "scale", axes)
    return scaled + _along(g, node, "bias", axes) if "bias" in node.inputs else scaled
