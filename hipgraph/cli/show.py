"""`hipgraph show`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict

import numpy as np

from hipgraph import layout
from hipgraph.cli import options, tensor_files, terminal
from hipgraph.data_types import DataType
from hipgraph.graph import Graph, load
from hipgraph.ops import Node
from hipgraph.ops.node import node_label
from hipgraph.tensor import Tensor


def show(file: options.GraphFile) -> None:
    """Print a graph's tensors and nodes."""
    graph = load(file)
    program = graph._program
    counts = {"input": len(graph.inputs), "node": len(graph.nodes), "output": len(graph.outputs)}
    terminal.say(
        f"{node_label('graph', graph.name)}: {', '.join(terminal.counted(n, noun) for noun, n in counts.items())}"
    )
    for setting, value in asdict(program.header).items():
        if setting != "name" and value is not None:
            terminal.say(f"  {setting}: {value}")

    labels, outputs = _labels(graph), set(graph.outputs)
    terminal.table(
        ("tensor", "uid", "role", "type", "dims", "strides", "value"),
        [_tensor_row(tensor, labels[tensor], tensor in outputs) for tensor in program.tensors],
    )
    terminal.table(
        ("node", "computes", "compute type", "name"), [_node_row(*pair, labels) for pair in enumerate(graph.nodes)]
    )


def _labels(graph: Graph) -> dict[Tensor, str]:
    """A tensor's name where no other has it, else its uid after a #."""
    tensors, keys = graph._program.tensors, tensor_files.keys(graph)
    counts = Counter(tensor.name for tensor in tensors)
    is_named = {t: t.name == keys[t] if t in keys else t.name and counts[t.name] == 1 for t in tensors}
    return {tensor: tensor.name if is_named[tensor] else f"#{tensor.uid}" for tensor in tensors}


def _tensor_row(tensor: Tensor, label: str, is_output: bool) -> tuple[object, ...]:
    dims, strides = tensor.padded_dims, (tensor.ragged or tensor).strides
    order = "row-major" if layout.same_layout(dims, strides, layout.row_major(dims)) else list(strides)
    return (
        label,
        tensor.uid,
        "output" if is_output else _role(tensor),
        tensor.data_type,
        list(dims),
        f"{order}, ragged by #{tensor.ragged.offsets_uid}" if tensor.ragged else order,
        "" if tensor.value is None else tensor.value if tensor.data_type is DataType.DOUBLE else _short(tensor.value),
    )


def _role(tensor: Tensor) -> str:
    if tensor.is_scalar:
        return "constant" if tensor.is_constant else "scalar input"
    return "intermediate" if tensor.is_virtual else "input"


def _node_row(index: int, node: Node, labels: Mapping[Tensor, str]) -> tuple[object, ...]:
    def listed(tensors: Iterable[Tensor]) -> list[str]:
        return [labels[tensor] for tensor in tensors]

    parameters = [f"{name}={_short(value)}" for name, value in node.op.parameters.items()]
    call = f"{node.op.title}({', '.join(listed(node.operands) + parameters)})"
    return index, f"{', '.join(listed(node.outputs.values()))} = {call}", node.compute_data_type, node.name


def _short(value: object) -> str:
    """A float32 in the fewest digits that tell it apart."""
    if isinstance(value, float):
        return str(np.float32(value))
    return str(list(value) if isinstance(value, tuple) else value)
