"""The gradients of attention."""

from dataclasses import dataclass

from hipgraph.errors import GraphError
from hipgraph.ops.node import Node, Op


@dataclass(frozen=True)
class SdpaBackward(Op):
    kind = "sdpa_backward"
    table = "SdpaBackwardAttributes"
    input_ports = ("q", "k", "v", "o", "do", "stats")
    output_ports = ("dq", "dk", "dv")

    def check(self, node: Node) -> None:
        raise GraphError("this version cannot run it")
