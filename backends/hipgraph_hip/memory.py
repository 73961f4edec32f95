"""Device memory as the compiler sees it, and packing intermediates into one workspace."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from hipgraph.data_types import DataType
from hipgraph.layout import Dims, Strides

VECTOR_BYTES = 16
"""The widest access that a thread can make, and the alignment that it needs."""

_SCRATCH_ALIGNMENT = 256
WORKSPACE_SLOT = -1


@dataclass(eq=False)
class Buffer:
    """A caller's array, or a part of the workspace."""

    slot: int
    """Which of the launcher's arguments has its address."""
    size: int
    alignment: int = VECTOR_BYTES
    offset: int = 0

    @property
    def is_scratch(self) -> bool:
        return self.slot == WORKSPACE_SLOT


@dataclass(frozen=True)
class Array:
    """A tensor's elements in a buffer."""

    buffer: Buffer
    data_type: DataType
    dims: Dims
    strides: Strides
    offset: int = 0
    """Of its first element in the buffer, in elements."""

    @property
    def displacement(self) -> int:
        """The bytes from the address in the buffer's slot to its first element."""
        return self.buffer.offset + self.offset * self.data_type.size

    @property
    def alignment(self) -> int:
        return math.gcd(self.buffer.alignment, self.offset * self.data_type.size)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def plan_workspace(lifetimes: Mapping[Buffer, tuple[int, int]]) -> int:
    """Sets the offsets of scratch buffers, given the first and last kernel that use each. Returns the total size."""
    live: list[Buffer] = []
    total = 0
    for buffer, (first, _) in sorted(lifetimes.items(), key=lambda item: (item[1][0], -item[0].size)):
        live = sorted((other for other in live if lifetimes[other][1] >= first), key=lambda other: other.offset)
        buffer.offset = 0
        for other in live:
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = round_up(other.offset + other.size, _SCRATCH_ALIGNMENT)
        live.append(buffer)
        total = max(total, buffer.offset + buffer.size)
    return total
