"""Roughly what a node costs to compile. A kernel inlines it once for each element that a thread holds."""

from hipgraph.data_types import DataType
from hipgraph.ops import Cos, Node, Pointwise, Pow, View
from hipgraph.ops import PointwiseMode as Mode

MOST_EFFORT = 512
MOST_EFFORT_IN_EPILOGUE = 160
"""Of a product, whose threads hold many more elements."""

_FUNCTION = 8
_LONG_FUNCTION = 32  # with a slow path for large arguments
_FUNCTIONS = ("ELU", "ERF", "EXP", "GELU", "LOG", "SIGMOID", "SOFTPLUS", "SWISH", "TANH")
_OF_MODES = {
    **{mode: _FUNCTION for mode in Mode if mode.name.partition("_")[0] in _FUNCTIONS},
    **dict.fromkeys((Mode.SIN, Mode.TAN), _LONG_FUNCTION),
}


def effort(node: Node) -> int:
    """In additions."""
    op = node.op
    if isinstance(op, Pointwise):
        single = _OF_MODES.get(op.mode, 1)
    else:
        single = _LONG_FUNCTION if isinstance(op, (Cos, Pow)) else int(not isinstance(op, View))
    return 2 * single if single > 1 and node.compute_data_type is DataType.DOUBLE else single
