"""How attention is cut into blocks' work. Lowering and scheduling must agree on it."""

import math
from dataclasses import dataclass

from hipgraph.ops import Node, Sdpa
from hipgraph.ops.attention import Sizes

MOST_HEAD_SIZE = 256
"""A tile of wider keys does not fit in shared memory."""

_MOST_FOLDED_QUERIES = 64


@dataclass(frozen=True)
class SplitSdpa(Sdpa):
    """Attention over each of `parts` shares of the keys. o and stats have one more leading dim, for the part.

    Only the first part has the sink.
    """

    parts: int = 1

    def check(self, node: Node) -> None:
        """Only lowering makes these, from nodes that were checked."""


def folded_heads(sizes: Sizes) -> int:
    """How many query heads share a tile of rows, and so one pass over their keys. Long queries fill tiles alone."""
    sharing = math.gcd(sizes.query_heads // sizes.key_heads, sizes.query_heads // sizes.value_heads)
    return sharing if sizes.queries <= _MOST_FOLDED_QUERIES else 1
