"""The element-by-element functions that hipDNN has no pointwise mode for. They are saved as custom ops."""

from dataclasses import dataclass

from hipgraph.ops.elementwise import Elementwise


@dataclass(frozen=True)
class Cos(Elementwise):
    kind = "cos"
    table = "CosPayload"
    input_ports = ("in_0",)


@dataclass(frozen=True)
class Pow(Elementwise):
    """in_0 to the power of in_1, with the special cases of C's `pow`."""

    kind = "pow"
    table = "PowPayload"
    input_ports = ("in_0", "in_1")
