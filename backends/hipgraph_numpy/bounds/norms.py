"""A norm may err as much as its definition does when it is spelled out in reductions and pointwise nodes.

The variance is that of the centred values, so the one-pass formula, which cancels, does not agree.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from hipgraph import layout
from hipgraph.data_types import DataType, round_number
from hipgraph.layout import Dims
from hipgraph.ops import Node, Norm, Op, Pointwise, Reduction, ReductionMode, Reshape, RMSNorm
from hipgraph.ops import PointwiseMode as Mode
from hipgraph.program import Program
from hipgraph.tensor import Operand, Tensor


def without_norms(program: Program) -> Program:
    """A program with the same inputs and outputs, in which each norm is spelled out."""
    taken = {tensor.uid for tensor in program.tensors}
    uids = (uid for uid in itertools.count() if uid not in taken)
    nodes: list[Node] = []
    for node in program.nodes:
        nodes += _Spelling(node, uids).nodes if isinstance(node.op, Norm) else [node]
    tensors = dict.fromkeys((*program.tensors, *(t for node in nodes for t in (*node.operands, node.result))))
    return replace(program, tensors=tuple(tensors), nodes=tuple(nodes))


class _Spelling:
    """The `nodes` that compute one norm's outputs."""

    def __init__(self, norm: Node, uids: Iterator[int]) -> None:
        assert isinstance(norm.op, Norm)
        self.nodes: list[Node] = []
        self._uids, self._arithmetic, self._statistic_dims = uids, norm.arithmetic_type, norm.op.statistic_dims(norm)
        given = {
            port: self._apply(Mode.IDENTITY, self._reshaped(tensor, norm.op.broadcast_dims(norm, port)))
            for port, tensor in norm.inputs.items()
        }
        results = self._outputs(given, is_centred=not isinstance(norm.op, RMSNorm))
        for port, tensor in norm.outputs.items():
            self._add(Pointwise(Mode.IDENTITY), [self._reshaped(results[port], tensor.dims)], tensor)

    def _outputs(self, given: dict[str, Tensor], *, is_centred: bool) -> dict[str, Tensor]:
        x, results = given["x"], {}
        if is_centred:
            results["mean"] = given.get("mean") or self._mean(x)
            x = self._apply(Mode.SUB, x, results["mean"])
        if "inv_variance" in given:
            inverse = given["inv_variance"]
        else:
            variance = given.get("variance") or self._mean(self._apply(Mode.ADD_SQUARE, 0, x))
            inverse = self._apply(Mode.RSQRT, self._apply(Mode.ADD, variance, given["epsilon"]))
        y = self._apply(Mode.MUL, self._apply(Mode.MUL, x, inverse), given["scale"])
        results["y"] = self._apply(Mode.ADD, y, given["bias"]) if "bias" in given else y
        results["inv_variance" if is_centred else "inv_rms"] = inverse
        if "prev_running_mean" in given:
            count, momentum = x.element_count // math.prod(self._statistic_dims), given["momentum"]
            unbiased = self._apply(Mode.MUL, variance, count / (count - 1))
            for name, value in (("mean", results["mean"]), ("variance", unbiased)):
                kept = self._apply(Mode.MUL, self._apply(Mode.SUB, 1, momentum), given[f"prev_running_{name}"])
                results[f"next_running_{name}"] = self._apply(Mode.ADD, kept, self._apply(Mode.MUL, momentum, value))
        return results

    def _apply(self, mode: Mode, *operands: Operand) -> Tensor:
        tensors = [x if isinstance(x, Tensor) else self._constant(x) for x in operands]
        return self._add(Pointwise(mode), tensors, self._virtual(Pointwise.result_dims(tensors), self._arithmetic))

    def _mean(self, x: Tensor) -> Tensor:
        return self._add(Reduction(ReductionMode.AVG), [x], self._virtual(self._statistic_dims, self._arithmetic))

    def _reshaped(self, x: Tensor, dims: Dims) -> Tensor:
        return x if x.dims == dims else self._add(Reshape(dims), [x], self._virtual(dims, x.data_type))

    def _constant(self, value: float) -> Tensor:
        return Tensor(next(self._uids), "", self._arithmetic, (1,), (1,), value=round_number(value, self._arithmetic))

    def _virtual(self, dims: Dims, data_type: DataType) -> Tensor:
        return Tensor(next(self._uids), "", data_type, dims, layout.row_major(dims), is_virtual=True)

    def _add(self, op: Op, operands: list[Tensor], result: Tensor) -> Tensor:
        inputs = dict(zip(op.input_ports, operands, strict=False))
        self.nodes.append(Node(op, inputs, {op.output_ports[0]: result}, self._arithmetic))
        return result
