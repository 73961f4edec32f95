"""Attention through BLAS, a block of rows at a time, so that memory is linear in the sequence."""

from collections.abc import Mapping

import numpy as np

from hipgraph.data_types import DataType
from hipgraph.ops import Node, Sdpa
from hipgraph.tensor import Tensor
from hipgraph_numpy.conversion import Array, convert
from hipgraph_numpy.matmul import product
from hipgraph_numpy.sequences import Sequences


def attend(node: Node, arrays: Mapping[str, Array], arithmetic: DataType) -> dict[str, Array]:
    """`arrays` and the results are by port."""
    op, sequences, dtype = node.op, Sequences(node, arrays), arithmetic.numpy
    assert isinstance(op, Sdpa)
    q, k, v = (convert(sequences.padded(port, arrays[port]), arithmetic) for port in "qkv")
    scale = op.scale(node)
    factor = dtype.type(arrays["scale"].item() if isinstance(scale, Tensor) else scale)
    o, sums = np.zeros(sequences.sizes.of_result, dtype), np.zeros(sequences.sizes.of_statistics, dtype)
    sinks = np.broadcast_to(convert(arrays.get("sink_token", np.array(-np.inf)), arithmetic), sums.shape)
    maxima = sinks.copy()

    for block in sequences.blocks():
        scores = product(block.of_rows(q), block.of_keys(k).swapaxes(2, 3))
        scores *= factor
        if "attn_mask" in arrays:
            scores += convert(block.of_scores(arrays["attn_mask"]), arithmetic)
        if op.alibi_mask:
            scores += sequences.alibi(block)
        if (masked := sequences.masked(block)).any():
            np.copyto(scores, -np.inf, where=masked)
        largest = block.of_rows(maxima)
        np.maximum(largest, scores.max(axis=3, keepdims=True), out=largest)
        scores -= origin(largest)
        np.exp(scores, out=scores)
        block.of_rows(sums)[...] = scores.sum(axis=3, keepdims=True)
        block.of_rows(o)[...] = product(scores, block.of_keys(v))

    sums = np.where(sequences.live_rows, sums + np.exp(sinks - origin(maxima)), 0)
    maxima = np.where(sequences.live_rows, maxima, -np.inf)
    results = {"o": np.where(sums == 0, 0, o / sums), "stats": maxima + np.log(sums), "max": maxima, "sum_exp": sums}
    return {port: sequences.stored(port, results[port]) for port in node.outputs}


def origin(maxima: Array) -> Array:
    """What to subtract from each row's logits. A row that keeps nothing must give zeros, not NaN."""
    return np.where(maxima == -np.inf, 0, maxima)
