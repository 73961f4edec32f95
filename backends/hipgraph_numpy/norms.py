"""The definitions of layernorm, RMSNorm and batchnorm."""

from collections.abc import Sequence

import numpy as np

from hipgraph.data_types import DataType
from hipgraph.ops import BatchnormInference, BatchnormInferenceVariance, Node, Norm, RMSNorm
from hipgraph_numpy.conversion import Array, convert
from hipgraph_numpy.reduction import mean, term_count


def normalise(node: Node, operands: Sequence[Array], arithmetic: DataType) -> dict[str, Array]:
    """Each of the node's outputs by port, in the type of the arithmetic."""
    op = node.op
    assert isinstance(op, Norm)
    ports = [port for port in op.input_ports if port in node.inputs]
    given = {
        port: convert(array, arithmetic).reshape(op.broadcast_dims(node, port))
        for port, array in zip(ports, operands, strict=True)
    }
    x, axes = given["x"], op.axes(node)
    match op:
        case BatchnormInference():
            results = {"y": (x - given["mean"]) * given["inv_variance"]}
        case BatchnormInferenceVariance():
            results = {"y": (x - given["mean"]) / np.sqrt(given["variance"] + given["epsilon"])}
        case RMSNorm():
            inv_rms = 1 / np.sqrt(mean(np.square(x), axes) + given["epsilon"])
            results = {"y": x * inv_rms, "inv_rms": inv_rms}
        case _:
            results = _standardised(given, axes)
    results["y"] *= given["scale"]
    if "bias" in given:
        results["y"] += given["bias"]
    return {port: results[port].reshape(tensor.dims) for port, tensor in node.outputs.items()}


def _standardised(given: dict[str, Array], axes: tuple[int, ...]) -> dict[str, Array]:
    """Two passes, because the mean square minus the squared mean cancels when the mean is large."""
    centre = mean(given["x"], axes)
    y = given["x"] - centre
    variance = mean(np.square(y), axes)
    inv_variance = 1 / np.sqrt(variance + given["epsilon"])
    y *= inv_variance
    results = {"y": y, "mean": centre, "inv_variance": inv_variance}
    if "prev_running_mean" in given:
        momentum, count = given["momentum"], term_count(y, axes)
        for name, value in (("mean", centre), ("variance", variance * (count / (count - 1)))):
            results[f"next_running_{name}"] = (1 - momentum) * given[f"prev_running_{name}"] + momentum * value
    return results
