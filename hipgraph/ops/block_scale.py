"""Quantising and dequantising with one scale for each block."""

from dataclasses import dataclass

from hipgraph.errors import GraphError
from hipgraph.ops.node import Node, Op


@dataclass(frozen=True)
class BlockScaleQuantize(Op):
    kind = "block_scale_quantize"
    table = "BlockScaleQuantizeAttributes"
    input_ports = ("x",)
    output_ports = ("y", "scale")

    def check(self, node: Node) -> None:
        raise GraphError("this version cannot run it")


@dataclass(frozen=True)
class BlockScaleDequantize(Op):
    kind = "block_scale_dequantize"
    table = "BlockScaleDequantizeAttributes"
    input_ports = ("x", "scale")
    output_ports = ("y",)

    def check(self, node: Node) -> None:
        raise GraphError("this version cannot run it")
