"""Lowering the gradients of norms: one pass over the rows for dx, and one over the columns for dscale and dbias."""

import math

from hipgraph.ops import BatchnormBackward, Node, NormBackward, RMSNormBackward
from hipgraph.ops.norms_backward import DEFAULT_EPSILON
from hipgraph.tensor import Tensor
from hipgraph_hip.lowering.expansion import Expansion
from hipgraph_hip.lowering.norms import widened
from hipgraph_hip.lowering.primitives import Combine
from hipgraph_hip.lowering.reductions import mean


def norm_backward(g: Expansion, node: Node) -> dict[str, Tensor]:
    op = node.op
    assert isinstance(op, NormBackward)
    dy, x, scale = (widened(g, node, port) for port in ("dy", "x", "scale"))
    axes, summed, (average, inverse) = op.axes(node), op.summed_axes(node), _statistics(g, node, x)

    def normalised(average: Tensor | None, inverse: Tensor) -> Tensor:
        return (x - average if average else x) * inverse

    # From memory, or the kernel that computed the statistics would also normalise x, and store all of it.
    stored = (average and g.from_memory(average), g.from_memory(inverse))
    if isinstance(op, BatchnormBackward):
        count, unit = math.prod(x.dims[axis] for axis in axes), normalised(*stored)
        dscale, dbias = g.reduce(dy * unit, Combine.SUM, summed), g.reduce(dy, Combine.SUM, summed)
        dx = (dy - dbias / count - unit * (dscale / count)) * (stored[1] * scale)
        return {"dx": dx, "dscale": dscale, "dbias": dbias}

    if node.inputs.keys() & {"inv_variance", "inv_rms"}:
        average, inverse = stored
    scaled, unit = dy * scale, normalised(average, inverse)
    centred = scaled - mean(g, scaled, axes) if average else scaled
    dx = (centred - unit * mean(g, scaled * unit, axes)) * inverse
    dscale, dbias = g.reduce(dy * normalised(*stored), Combine.SUM, summed), g.reduce(dy, Combine.SUM, summed)
    return {"dx": dx, "dscale": dscale, "dbias": dbias}


def _statistics(g: Expansion, node: Node, x: Tensor) -> tuple[Tensor | None, Tensor]:
    """The mean, if x is centred, and the inverse deviation."""
    assert isinstance(node.op, NormBackward)
    if isinstance(node.op, RMSNormBackward):
        return None, widened(g, node, "inv_rms")
    if "mean" in node.inputs:
        return widened(g, node, "mean"), widened(g, node, "inv_variance")
    average = mean(g, x, node.op.axes(node))
    centred, epsilon = x - average, widened(g, node, "epsilon") if "epsilon" in node.inputs else DEFAULT_EPSILON
    return average, g.rsqrt(mean(g, centred * centred, node.op.axes(node)) + epsilon)
